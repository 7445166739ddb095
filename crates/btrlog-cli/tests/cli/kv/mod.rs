//! The key-value engine.

pub mod faults;
pub mod local;
pub mod log;
pub mod reading;
pub mod snapshots;
