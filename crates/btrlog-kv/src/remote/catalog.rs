//! The document that names a log's primary and its newest snapshot.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use btrlog::Lsn;
use btrlog::blocking::Log;
use btrlog::internal::{Attachments, LogExt};
use btrlog_proto::Nonce;
use btrlog_proto::format::document::{Document, Revised};
use serde::{Deserialize, Serialize};

use crate::engine::Start;
use crate::storage::Superblock;
use crate::{Error, ErrorKind, Result};

/// Keeps anybody from trimming what a restore needs.
const HOLD: &str = "kv";
const CATALOG: &str = "catalog";
/// So that the catalog stays within the 8 MiB that a store reads of a document.
const OBJECTS_MAX: usize = 300_000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Catalog {
    /// So that no two versions have the same bytes.
    revision: u64,
    /// The id of the primary's directory.
    owner: Nonce,
    snapshot: Option<Snapshot>,
}

/// Each key as it was at some point from `lsn` to `until`. Replaying the records after `lsn` makes that exact.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub lsn: Lsn,
    pub until: Lsn,
    /// The size of the log up to `lsn`.
    pub log_bytes: u64,
    pub id: Nonce,
    pub entries: u64,
    /// The size and checksum of each.
    pub objects: Vec<(u64, u32)>,
}

impl Document for Catalog {
    const KIND: &'static str = "kv-catalog";
    const VERSION: u8 = 1;

    fn is_consistent(&self) -> bool {
        let is_sound = |it: &Snapshot| it.lsn <= it.until && it.until.max(it.log_bytes) < 1 << 62;
        self.revision < 1 << 62 && self.snapshot.as_ref().is_none_or(is_sound)
    }
}

impl Revised for Catalog {
    fn revision_mut(&mut self) -> &mut u64 {
        &mut self.revision
    }
}

#[derive(Debug)]
pub struct Claim {
    /// The one to start from.
    pub(super) snapshot: Option<Snapshot>,
    /// The directory holds nothing yet.
    pub(super) is_new: bool,
    /// The other directory that had the log, if one did.
    pub(super) previous: Option<Nonce>,
}

#[derive(Debug)]
pub struct Remote {
    pub(super) log: Log,
    owner: Nonce,
    pub(super) attachments: Attachments,
    /// The newest snapshot's `log_bytes`.
    covered_bytes: AtomicU64,
}

impl Remote {
    pub fn new(log: Log, owner: u64) -> Remote {
        let attachments = log.attachments("kv");
        Remote { log, owner: Nonce(owner), attachments, covered_bytes: AtomicU64::new(0) }
    }

    pub fn covered_bytes(&self) -> u64 {
        self.covered_bytes.load(Relaxed)
    }

    /// Makes this directory the owner.
    ///
    /// From here on the old primary can publish no snapshot, so neither that one nor the log after it will go away.
    pub fn claim(&self, superblock: &Superblock, start: Start) -> Result<Claim> {
        let is_new = superblock.epoch == 0;
        let mut previous = None;
        let catalog = self.update(|catalog| {
            let Some(catalog) = catalog else { return self.found(is_new, start) };
            let is_own = catalog.owner == self.owner;
            previous = if is_own { previous } else { Some(catalog.owner) };
            match start {
                Start::Open if !is_own && is_new => Err(self.refuse(
                    ErrorKind::InUse,
                    "already holds a database: open its directory, or restore it into this one",
                )),
                Start::Open if !is_own => Err(self.fenced()),
                _ if !is_new && catalog.snapshot.as_ref().is_some_and(|it| it.lsn > superblock.lsn) => Err(self
                    .refuse(
                        ErrorKind::Trimmed,
                        "has been trimmed beyond what this directory has: restore into an empty one",
                    )),
                // The log has since given those LSNs to other commits.
                _ if !is_own && !is_new && self.log.info()?.forced_ends.iter().any(|end| *end < superblock.lsn) => {
                    Err(self.refuse(
                        ErrorKind::Corrupt,
                        "was closed by force, and may have lost commits that this directory has: restore into an \
                         empty one",
                    ))
                }
                _ => Ok(Catalog { owner: self.owner, ..catalog }),
            }
        })?;
        Ok(Claim { snapshot: catalog.snapshot.filter(|_| is_new), is_new, previous })
    }

    /// Undoes a claim that came to nothing, so that the old primary can still publish snapshots and restart.
    pub(super) fn give_back(&self, previous: Nonce) -> Result<()> {
        self.update(|catalog| Ok(Catalog { owner: previous, ..self.owned(catalog)? })).map(drop)
    }

    /// The first catalog of a log.
    fn found(&self, is_new: bool, start: Start) -> Result<Catalog> {
        if !is_new {
            return Err(self.missing());
        }
        let info = self.log.info()?;
        match start {
            _ if info.committed_lsn == 0 && !info.open => {
                Ok(Catalog { revision: 0, owner: self.owner, snapshot: None })
            }
            Start::Open => Err(self.refuse(ErrorKind::InUse, "has other records or a writer: use a new log")),
            _ => Err(self.refuse(ErrorKind::NotFound, "holds no database: check its name")),
        }
    }

    /// Returns the newest snapshot.
    pub fn check_owner(&self) -> Result<Option<Snapshot>> {
        Ok(self.update(|catalog| self.owned(catalog))?.snapshot)
    }

    /// Returns the newest snapshot, which is this one unless another reaches as far.
    pub fn publish(&self, snapshot: Snapshot) -> Result<Snapshot> {
        if snapshot.objects.len() > OBJECTS_MAX {
            let problem = format!("cannot have a snapshot of more than {OBJECTS_MAX} objects: split the database");
            return Err(self.refuse(ErrorKind::Invalid, &problem));
        }
        let catalog = self.update(|catalog| {
            let catalog = self.owned(catalog)?;
            let newer = catalog.snapshot.filter(|known| known.lsn >= snapshot.lsn);
            Ok(Catalog { snapshot: Some(newer.unwrap_or_else(|| snapshot.clone())), ..catalog })
        })?;
        Ok(catalog.snapshot.unwrap_or(snapshot))
    }

    pub(super) fn hold_after(&self, lsn: Lsn) -> Result<()> {
        Ok(self.log.hold(HOLD, lsn + 1)?)
    }

    fn owned(&self, catalog: Option<Catalog>) -> Result<Catalog> {
        Some(catalog.ok_or_else(|| self.missing())?).filter(|it| it.owner == self.owner).ok_or_else(|| self.fenced())
    }

    fn update(&self, change: impl FnMut(Option<Catalog>) -> Result<Catalog>) -> Result<Catalog> {
        let catalog = self.attachments.update(CATALOG, change)?;
        self.covered_bytes.fetch_max(catalog.snapshot.as_ref().map_or(0, |it| it.log_bytes), Relaxed);
        Ok(catalog)
    }

    fn missing(&self) -> Error {
        let key = self.attachments.key(CATALOG);
        let problem = format!("has lost {key}: if the log was not deleted, put that object back from a backup");
        self.refuse(ErrorKind::Corrupt, &problem)
    }

    fn fenced(&self) -> Error {
        self.refuse(
            ErrorKind::Fenced,
            "has been taken over by another directory: use that one, or take the log back over",
        )
    }

    fn refuse(&self, kind: ErrorKind, problem: &str) -> Error {
        kind.because(format!("log {:?} {problem}", self.log.name()))
    }
}
