//! Workloads for btrlog-kv, and meters of what they write.

mod buffered;
mod engine;
mod lag;
mod records;
mod scratch;
mod table;
mod usage;
pub mod write_amp;
pub mod ycsb;

pub use engine::{Engine, age_db, load_db};
pub use lag::{LagReport, LagWorkload};
pub use records::{Key, Records};
pub use scratch::ScratchDirectory;
pub use table::Table;
pub use usage::{Footprint, KernelCount, memory_peak};

use crate::{Error, Result, require};

const THREADS_MAX: usize = 512;

fn check_threads(threads: usize) -> Result<()> {
    require((1..=THREADS_MAX).contains(&threads), format!("--threads must be from 1 to {THREADS_MAX}"))
}

fn wrong_data(what: impl std::fmt::Display) -> Error {
    Error::new(btrlog::ErrorKind::Corrupt, format!("the database does not hold what was written: {what}"))
}
