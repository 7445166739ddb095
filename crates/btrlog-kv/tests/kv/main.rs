//! The engine against a `BTreeMap`, mostly on a simulated disk.
//!
//! `BTRLOG_KV_SEEDS` gives the random tests one seed (`4711`) or more of them (`0..5000`).

mod cleaning;
mod conversions;
mod copies;
mod crashes;
mod damage;
mod dice;
mod disk;
mod failures;
mod file;
mod forgery;
mod histories;
mod holes;
mod hooked;
mod leases;
mod malformed;
mod model;
mod on_a_log;
mod ranges;
mod reading;
mod redo_space;
mod refusals;
mod remote_faults;
mod replicas;
mod resources;
mod shop;
mod tables;
mod tally;
mod threads;
mod transactions;
mod views;
mod workload;
