//! Object stores, and the commands that judge them.

pub mod bench;
pub mod check;
pub mod faults;
pub mod providers;
