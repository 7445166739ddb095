//! The commands that measure, price and diagnose.

pub mod bench;
pub mod bench_kv;
pub mod completions;
pub mod cost;
pub mod doctor;
pub mod inspect;
pub mod inspect_journal;
