//! Running a node, and watching it.

pub mod addresses;
pub mod dashboards;
pub mod journal;
pub mod local;
pub mod log;
pub mod monitoring;
pub mod options;
pub mod resize;
pub mod threads;
pub mod watch;
