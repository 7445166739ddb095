//! Workloads for btrlog-kv, and a meter of what a compressing drive would write. **Internal: this crate has no stable
//! API.**

mod buffered;
mod engine;
mod records;
mod scratch;
pub mod write_amp;
pub mod ycsb;

pub use btrlog_bench::{Error, Result};
pub use engine::{Engine, load_db};
pub use records::{Key, Records};
pub use scratch::ScratchDirectory;

use btrlog_bench::require;

const THREADS_MAX: usize = 512;

fn check_threads(threads: usize) -> Result<()> {
    require((1..=THREADS_MAX).contains(&threads), format!("--threads must be from 1 to {THREADS_MAX}"))
}

/// For `map_err`.
pub fn kv_error(error: btrlog_kv::Error) -> Error {
    Error::new(btrlog_kv::internal::nearest_kind(error.kind()), error.to_string())
}

fn wrong_data(what: impl std::fmt::Display) -> Error {
    Error::new(btrlog::ErrorKind::Corrupt, format!("the database does not hold what was written: {what}"))
}
