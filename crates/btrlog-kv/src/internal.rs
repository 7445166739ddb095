//! For btrlog's own command, tests and benchmarks. Not part of the stable API.

use std::path::Path;
use std::sync::Arc;

pub use crate::disk::{Directory, Disk, File, RealFile, names};
use crate::keys::Scope;
pub use crate::options::Tuning;
pub use crate::remote::{Past, Verified, past, verify};
use crate::start::Start;
use crate::{Db, ErrorKind, Options, Result};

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

/// Rises as checkpoints and cleaning begin and end, so it is odd during either.
pub fn checkpoint_phase(db: &Db) -> u64 {
    db.engine.checkpoint_phase()
}

/// Fails as [`Db::table`] would.
pub fn check_table_name(name: &str) -> Result<()> {
    Scope::named(name).map(drop)
}

/// Frees what range deletes have left, for a process that is about to end.
pub fn free_deleted(db: &Db) -> Result<()> {
    db.engine.collect_all()
}

/// Closes the log under a handle that other threads are using, for a process that is about to end.
pub fn hand_over(db: &Db) -> Result<()> {
    db.engine.hand_over()
}

/// Runs `body` while a replica does not follow its log.
pub fn while_not_following<T>(db: &Db, body: impl FnOnce() -> T) -> T {
    let _paused = db.engine.pause_following();
    body()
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
