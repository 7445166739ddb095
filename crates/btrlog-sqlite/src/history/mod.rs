//! A database's past: its commits in the log, and its snapshots beside that.

mod catalog;
mod commits;
mod draft;
mod parts;
mod record;

use std::fmt::Display;
use std::ops::Bound;
use std::path::Path;

use btrlog::blocking::{Attachments, Log, Writer};
use btrlog::{ErrorKind, Lsn};
pub use catalog::{Catalog, Home, Snapshot, VERSION, position};
pub use commits::Commits;
pub use record::{Position, RECORD_SIZE_MAX, encode};

use crate::error::{Error, Result};

/// Of the folder beside the log, and of the hold on it.
pub const NAME: &str = "sqlite";

#[derive(Clone, Debug)]
pub struct History {
    pub log: Log,
    attachments: Attachments,
}

impl History {
    pub fn of(log: Log) -> Result<History> {
        log.check_single_writer()?;
        Ok(History { attachments: log.attachments(NAME), log })
    }

    pub fn refuse(&self, kind: ErrorKind, problem: impl Display) -> Error {
        Error::new(kind, format!("log {:?}: {problem}", self.log.name()))
    }

    /// `None` if the log has never had a database.
    pub fn find_catalog(&self) -> Result<Option<Catalog>> {
        self.check(self.attachments.catalog()?)
    }

    pub fn catalog(&self) -> Result<Catalog> {
        self.find_catalog()?.ok_or_else(|| self.no_database())
    }

    pub fn no_database(&self) -> Error {
        self.refuse(ErrorKind::NotFound, "it holds no SQLite database: check its name, or start the primary first")
    }

    pub fn lost_catalog(&self) -> Error {
        self.refuse(
            ErrorKind::Corrupt,
            "its SQLite catalog is missing: put it back, or give the primary's file a new log",
        )
    }

    /// Fails if the log ends before a commit that a file or a snapshot has.
    pub fn check_reach(&self, had: Lsn, last: Lsn) -> Result<()> {
        let problem =
            || format!("it ends before commit {had}, which it has had: check the store, and run `btrlog repair`");
        if last < had { Err(self.refuse(ErrorKind::Corrupt, problem())) } else { Ok(()) }
    }

    pub fn restore_advice(&self) -> String {
        format!("move the file away and run `btrlog sqlite restore` for log {:?}", self.log.name())
    }

    pub fn not_primary(&self, catalog: &Catalog) -> Error {
        let problem = format!(
            "its primary is another file, {:?}. To follow that one, open this with role=replica or role=standby. To \
             replace it, {}",
            catalog.primary.place,
            self.restore_advice()
        );
        self.refuse(ErrorKind::Fenced, problem)
    }

    /// After this no earlier writer can change it.
    pub fn claim_catalog(&self, writer: &Writer) -> Result<Option<Catalog>> {
        self.check(self.attachments.claim_catalog(writer)?)
    }

    pub fn publish(&self, writer: &Writer, catalog: &Catalog) -> Result<()> {
        Ok(self.attachments.publish_catalog(writer, catalog)?)
    }

    fn check(&self, catalog: Option<Catalog>) -> Result<Option<Catalog>> {
        match &catalog {
            Some(Catalog { version, .. }) if *version > VERSION => {
                let problem =
                    format!("its SQLite catalog has format {version}, which is newer than this btrlog: upgrade");
                Err(self.refuse(ErrorKind::Other, problem))
            }
            Some(it) if it.snapshots.is_empty() || !it.snapshots.is_sorted_by_key(|it| it.position.lsn) => {
                Err(self.refuse(ErrorKind::Corrupt, "its SQLite catalog is malformed: restore it from a backup"))
            }
            _ => Ok(catalog),
        }
    }

    /// Those after `from`, up to `last` or the log's end. Temporary files go in `directory`.
    pub fn commits(&self, from: Position, last: Option<Lsn>, directory: &Path) -> Commits {
        let range = (Bound::Included(from.lsn + 1), last.map_or(Bound::Unbounded, Bound::Included));
        Commits::new(self.log.scan(range), self.log.name(), from, directory)
    }

    /// Those after `from` that can be had without waiting for a dead writer's nodes.
    pub fn known_commits(&self, from: Position, directory: &Path) -> Commits {
        Commits::new(self.log.scan_partial(from.lsn + 1..), self.log.name(), from, directory)
    }

    pub fn follow(&self, from: Position, directory: &Path) -> Commits {
        Commits::new(self.log.follow(from.lsn + 1..), self.log.name(), from, directory)
    }
}
