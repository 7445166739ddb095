//! What a log and its store hold of a server: WAL in the log, and beside it a catalog, an index and base backups.

mod catalog;
mod index;
mod manifest;
mod meaning;
mod objects;
mod packs;
mod patches;
mod pins;
mod probe;
mod read;
pub mod record;
mod segments;
mod standbys;
mod walk;

use btrlog::ErrorKind;
use btrlog::blocking::{Attachments, Log};
pub use catalog::{Backup, Branch, Catalog, Content, Pin, Reservation, System, Tar, Timeline, Upload};
pub use manifest::{CHUNK_SIZE, Chunk, Entry, ListWriter, Need};
pub use meaning::{Meaning, NewTablespace};
pub use packs::{Folder, PACK_SIZE, Pack, READS_MAX, Run, runs};
pub use patches::Patches;
pub use pins::Lease;
pub use probe::Probe;
pub use read::End;
pub use segments::Segments;
pub use standbys::{STANDBY_EXPIRY, Standby, random_password};
pub use walk::{Walker, starts_segment};

use crate::{Error, Result};

const CATALOG: &str = "catalog";
/// Keeps retention and `btrlog trim` from what a restore needs.
const HOLD: &str = "pg";

#[derive(Clone, Debug)]
pub struct Archive {
    pub(crate) log: Log,
    attachments: Attachments,
}

impl Archive {
    pub fn new(log: Log) -> Result<Archive> {
        log.check_single_writer()?;
        Ok(Archive { attachments: log.attachments("pg"), log })
    }

    pub(crate) fn refuse(&self, kind: ErrorKind, problem: impl std::fmt::Display) -> Error {
        Error::new(kind, problem).about(format_args!("log {:?}", self.log.name()))
    }

    /// The `cluster_name` of a server that `restore --copy` has made from this log.
    pub(crate) fn name_of_copies(&self) -> String {
        format!("btrlog copy of {:016x}", self.log.id())
    }

    /// `None` until a server has been streamed.
    pub(crate) fn load(&self) -> Result<Option<Catalog>> {
        Ok(self.attachments.load(CATALOG)?)
    }

    pub fn catalog(&self) -> Result<Catalog> {
        self.load()?.ok_or_else(|| self.missing())
    }

    /// `None` if the log is not a server's. It is an error if only the catalog is gone.
    pub(crate) fn catalog_if_expected(&self) -> Result<Option<Catalog>> {
        // Read first, since a bridge stores the catalog before it appends.
        let info = self.log.info()?;
        match self.load()? {
            None if info.holds.contains_key(HOLD) && info.term > 0 && info.committed_lsn > 0 => {
                let problem = format!("{} is missing: put it back from a backup", self.attachments.key(CATALOG));
                Err(self.refuse(ErrorKind::Corrupt, problem))
            }
            catalog => Ok(catalog),
        }
    }

    fn missing(&self) -> Error {
        let key = self.attachments.key(CATALOG);
        let advice = "check its name, or start `btrlog pg stream`";
        self.refuse(ErrorKind::NotFound, format!("it holds no PostgreSQL server (there is no {key}): {advice}"))
    }

    /// Stores the first catalog, unless another bridge has been quicker.
    pub(crate) fn create_catalog(&self, catalog: &Catalog) -> Result<()> {
        self.log.hold(HOLD, 1)?;
        self.attachments.update(CATALOG, |known| Ok(known.unwrap_or_else(|| catalog.clone()))).map(drop)
    }

    /// Puts the hold back if it has been released or moved ahead. Only `clean` moves it ahead.
    pub(crate) fn keep_hold(&self, catalog: &Catalog) -> Result<()> {
        loop {
            let info = self.log.info()?;
            let needed = catalog.timelines[0].first_lsn.max(info.first_lsn);
            if info.holds.get(HOLD).is_some_and(|&held| held <= needed) {
                return Ok(());
            }
            match self.log.hold(HOLD, needed) {
                // A trim has come between.
                Err(error) if error.kind() == ErrorKind::Trimmed => {}
                outcome => return Ok(outcome?),
            }
        }
    }

    /// `change` may run again on its own result.
    pub(crate) fn update(&self, mut change: impl FnMut(&mut Catalog) -> Result<()>) -> Result<Catalog> {
        self.attachments.update(CATALOG, |catalog| {
            let mut catalog = catalog.ok_or_else(|| self.missing())?;
            change(&mut catalog)?;
            Ok(catalog)
        })
    }

    /// Removes what the catalog no longer names. Returns the log's first LSN.
    pub(crate) fn clean(&self, catalog: &Catalog) -> Result<btrlog::Lsn> {
        let oldest = &catalog.timelines[0];
        match self.log.hold(HOLD, oldest.first_lsn) {
            // Another prune has gone further.
            Err(error) if error.kind() == ErrorKind::Trimmed => {}
            outcome => outcome?,
        }
        let first_lsn = self.log.trim(oldest.first_lsn)?;
        self.sweep_index(oldest)?;
        catalog.kept_from.into_iter().try_for_each(|start| self.sweep_backups(start))?;
        Ok(first_lsn)
    }
}
