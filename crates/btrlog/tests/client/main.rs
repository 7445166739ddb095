//! The public API against real nodes, which run as threads of the test.

mod admin;
mod asynchronous;
mod attachments;
mod cases;
mod cluster;
mod conformance;
mod consumers;
mod errors;
mod leases;
mod modes;
mod reading;
mod records;
mod retention;
mod stats;
mod testing;
mod writing;
