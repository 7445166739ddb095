//! The commands on logs, in every mode.

pub mod commands;
pub mod errors;
pub mod interruptions;
pub mod modes;
pub mod paths;
pub mod streams;
pub mod whole_reads;
