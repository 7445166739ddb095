//! The key-value engine.

pub mod copies;
pub mod faults;
pub mod local;
pub mod log;
pub mod reading;
pub mod replicas;
pub mod snapshots;
pub mod tables;
