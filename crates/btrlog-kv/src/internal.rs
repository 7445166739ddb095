//! For btrlog's own command, tests and benchmarks. Not part of the stable API.

use std::path::Path;
use std::sync::Arc;

pub use crate::disk::{Directory, Disk, File, RealFile, names};
pub use crate::remote::{Verified, verify};
use crate::start::Start;
use crate::{Db, ErrorKind, Options, Result};

/// What only tests and benchmarks change.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// Of a new local log: a multiple of 16 KiB.
    pub redo_segment_size: usize,
    /// A new local log packs its records, and so writes its last block again and again: the paper's baseline.
    pub packed_redo: bool,
    /// Without threads, commits take the checkpoints, and one caller always causes the same I/O.
    pub threads: bool,
    /// Replaces the number of pages that the cache's size allows: 24 or more.
    pub cache_pages: Option<usize>,
    /// The bytes of entries in each object of a snapshot.
    pub snapshot_object_size: usize,
    /// The least growth of a remote log that leads to a snapshot.
    pub snapshot_after: u64,
}

impl Default for Tuning {
    fn default() -> Tuning {
        Tuning {
            redo_segment_size: 2 << 20,
            packed_redo: false,
            threads: true,
            cache_pages: None,
            snapshot_object_size: 8 << 20,
            snapshot_after: 256 << 20,
        }
    }
}

pub trait OptionsExt {
    /// All I/O goes to `disk`, and the directory is only looked at to tell a log's primary from its copies.
    fn disk(self, disk: Arc<dyn Disk>) -> Options;

    fn tuning(self, tuning: Tuning) -> Options;

    /// Fails unless `open` could create a database in `directory`, for a log `name` that does not exist yet.
    fn check_new(&self, directory: &Path, name: &str) -> Result<()>;

    /// Fails if `directory` holds a database, whose log then cannot be a `name` that does not exist. It creates nothing.
    fn check_empty(&self, directory: &Path, name: &str) -> Result<()>;
}

impl OptionsExt for Options {
    fn disk(self, disk: Arc<dyn Disk>) -> Options {
        Options { disk: Some(disk), ..self }
    }

    fn tuning(self, tuning: Tuning) -> Options {
        Options { tuning, ..self }
    }

    fn check_new(&self, directory: &Path, name: &str) -> Result<()> {
        self.check_new_log(directory, name, Start::Open)
    }

    fn check_empty(&self, directory: &Path, name: &str) -> Result<()> {
        match self.check_new_log(directory, name, Start::Read) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            checked => checked,
        }
    }
}

/// Rises as each checkpoint begins and ends, so it is odd during one.
pub fn checkpoint_phase(db: &Db) -> u64 {
    db.engine.checkpoint_phase()
}

/// The nearest kind, which decides the `btrlog` command's exit code.
pub fn nearest_kind(kind: ErrorKind) -> btrlog::ErrorKind {
    match kind {
        ErrorKind::Other | ErrorKind::DiskFull => btrlog::ErrorKind::Other,
        ErrorKind::Invalid => btrlog::ErrorKind::Invalid,
        ErrorKind::Conflict | ErrorKind::InUse => btrlog::ErrorKind::Conflict,
        ErrorKind::Corrupt => btrlog::ErrorKind::Corrupt,
        ErrorKind::NotFound => btrlog::ErrorKind::NotFound,
        ErrorKind::Fenced => btrlog::ErrorKind::Fenced,
        ErrorKind::Unavailable => btrlog::ErrorKind::Unavailable,
        ErrorKind::Trimmed => btrlog::ErrorKind::Trimmed,
        ErrorKind::Unauthorized => btrlog::ErrorKind::Unauthorized,
    }
}
