//! What only the primary does: writing the log, and changing the catalog and the hold.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use btrlog::blocking::Writer;
use btrlog::{LogInfo, Lsn, Mode};

use super::catalog::{CATALOG, Catalog, OBJECTS_MAX, Opening};
use super::{HOLD, Snapshot, Source};
use crate::{ErrorKind, Result};

#[derive(Debug)]
pub struct Primary {
    pub source: Source,
    /// It always has a lease.
    pub writer: Arc<Writer>,
    pub(super) opening: Opening,
    pub(super) groups_in_flight_max: usize,
    /// The newest snapshot's `log_bytes`.
    covered_bytes: AtomicU64,
}

impl Primary {
    pub(super) fn new(source: Source, opening: Opening, writer: Arc<Writer>, mode: Mode, catalog: &Catalog) -> Primary {
        // A store takes long enough that commits should not wait for those before them.
        let groups_in_flight_max = if mode == Mode::Quorum { 2 } else { 8 };
        Primary { source, writer, opening, groups_in_flight_max, covered_bytes: catalog.covered_bytes().into() }
    }

    pub fn covered_bytes(&self) -> u64 {
        self.covered_bytes.load(Relaxed)
    }

    /// Fails if another directory has claimed the catalog. Otherwise it strikes out the snapshots that have expired.
    pub fn review(&self) -> Result<Catalog> {
        self.revise(|_| {})
    }

    /// Makes this the newest snapshot, unless another reaches as far.
    pub fn publish(&self, snapshot: Snapshot) -> Result<Catalog> {
        self.revise(|catalog| catalog.add(&snapshot))
    }

    fn revise(&self, change: impl Fn(&mut Catalog)) -> Result<Catalog> {
        let catalog = self.source.update(|catalog| {
            let mut catalog = self.source.owned(catalog, &self.opening)?;
            change(&mut catalog);
            catalog.expire(SystemTime::now());
            if catalog.object_count() > OBJECTS_MAX {
                let problem = format!("cannot have snapshots of more than {OBJECTS_MAX} objects: split the database");
                return Err(self.source.refuse(ErrorKind::Invalid, &problem));
            }
            Ok(catalog)
        })?;
        self.covered_bytes.fetch_max(catalog.covered_bytes(), Relaxed);
        Ok(catalog)
    }

    /// Moves the hold, and trims up to it. `lsn` is that of a published snapshot, so a move that comes after a fence
    /// frees nothing that the successor needs.
    pub(super) fn trim_through(&self, lsn: Lsn) -> Result<()> {
        self.writer.confirm()?;
        match self.source.log.hold(HOLD, lsn + 1) {
            // Somebody has trimmed what was to be retained, which must not stop new snapshots.
            Err(error) if error.kind() == btrlog::ErrorKind::Trimmed => self.source.keep_hold_after(lsn).map(drop),
            held => Ok(held.and_then(|()| self.writer.trim(lsn + 1)).map(drop)?),
        }
    }
}

impl Source {
    /// Places the hold, or puts it back if it has been released or moved ahead.
    pub(super) fn keep_hold_after(&self, lsn: Lsn) -> Result<LogInfo> {
        loop {
            let info = self.log.info()?;
            let needed = info.first_lsn.max(lsn + 1);
            if info.holds.get(HOLD).is_some_and(|&held| held <= needed) {
                return Ok(info);
            }
            match self.log.hold(HOLD, needed) {
                // A trim has come between.
                Err(error) if error.kind() == btrlog::ErrorKind::Trimmed => {}
                outcome => return Ok(outcome.map(|()| info)?),
            }
        }
    }

    pub(super) fn owned(&self, catalog: Option<Catalog>, opening: &Opening) -> Result<Catalog> {
        let catalog = catalog.ok_or_else(|| self.missing())?;
        if catalog.is_of(opening) { Ok(catalog) } else { Err(self.fenced()) }
    }

    pub(super) fn update(&self, change: impl FnMut(Option<Catalog>) -> Result<Catalog>) -> Result<Catalog> {
        self.attachments.update(CATALOG, change)
    }
}
