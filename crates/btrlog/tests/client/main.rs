//! The public API against real nodes, which run as threads of the test.

mod admin;
mod asynchronous;
mod attachments;
mod cluster;
mod conformance;
mod errors;
mod modes;
mod reading;
mod stats;
mod testing;
mod writing;
