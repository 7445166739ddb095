//! Becoming a log's primary.

use std::sync::Arc;

use btrlog::blocking::Writer;
use btrlog::{Nonce, WriterOptions};

use super::catalog::{Catalog, Opening, Owner};
use super::{Home, Primary, Source};
use crate::codec::random;
use crate::redo::Replay;
use crate::start::Start;
use crate::storage::Superblock;
use crate::{Error, ErrorKind, Options, Result};

/// A directory as it was found, and how it is being opened.
#[derive(Debug)]
pub struct Candidate {
    pub superblock: Superblock,
    pub home: Home,
    pub start: Start,
}

impl Candidate {
    /// Whether the directory holds nothing yet.
    fn is_new(&self) -> bool {
        self.superblock.epoch == 0
    }

    fn is_primary(&self, Owner { id, opening }: &Owner) -> bool {
        let is_original = |last: &Opening| self.superblock.openings >= last.count && self.home.is(&last.home);
        id.0 == self.superblock.id && opening.as_ref().is_none_or(is_original)
    }
}

impl Source {
    /// Brings a reader's tree up to the log's last whole group.
    pub fn catch_up(&self, reader: &Candidate, replay: &mut Replay<'_>) -> Result<()> {
        let Some(catalog) = self.catalog_for(reader)? else { return Ok(()) };
        self.check_directory(replay.position(), &catalog, reader.is_primary(&catalog.owner))?;
        self.replay(self.log.scan(replay.position().lsn + 1..), replay)?;
        replay.move_to(replay.assembler.whole);
        Ok(())
    }

    /// `None` if neither the log nor the directory has anything yet, as when replicas start before the first primary.
    fn catalog_for(&self, candidate: &Candidate) -> Result<Option<Catalog>> {
        if let Some(catalog) = self.catalog()? {
            return Ok(Some(catalog));
        }
        if candidate.superblock.lsn == 0 && self.log.info()?.committed_lsn == 0 {
            return Ok(None);
        }
        // The first primary may have come between.
        self.catalog()?.map(Some).ok_or_else(|| if candidate.is_new() { self.no_database() } else { self.missing() })
    }

    /// Fails unless the catalog lets this directory have the log.
    fn check_claim(&self, candidate: &Candidate, catalog: Option<&Catalog>) -> Result<()> {
        let Some(catalog @ Catalog { owner, .. }) = catalog else { return self.check_first_claim(candidate) };
        let is_refused = !candidate.start.may_fence() && !candidate.is_primary(owner);
        match &owner.opening {
            _ if is_refused && candidate.is_new() => Err(self.in_use()),
            Some(Opening { home, .. }) if is_refused && owner.id.0 == candidate.superblock.id => {
                let problem = format!(
                    "has its primary in another copy of this directory, last opened as {:?}: use that one, or make this \
                     one the primary with `Options::take_over`",
                    home.path
                );
                Err(self.refuse(ErrorKind::Fenced, &problem))
            }
            _ if is_refused => Err(self.fenced()),
            _ if !candidate.is_new() && catalog.needs_records_after() > candidate.superblock.lsn => Err(self.trimmed()),
            _ => Ok(()),
        }
    }

    fn check_first_claim(&self, candidate: &Candidate) -> Result<()> {
        if candidate.superblock.lsn > 0 {
            return Err(self.missing());
        }
        let info = self.log.info()?;
        match candidate.start {
            _ if info.committed_lsn == 0 && !info.open => Ok(()),
            _ if !candidate.is_new() => Err(self.missing()),
            Start::Open => Err(self.used_otherwise()),
            _ => Err(self.no_database()),
        }
    }

    fn used_otherwise(&self) -> Error {
        self.refuse(ErrorKind::InUse, "has other records or a writer: use a new log")
    }
}

/// A directory that may become the primary: at once, or as a replica that stands by.
#[derive(Debug)]
pub struct Claimant {
    source: Source,
    candidate: Candidate,
    opening: Opening,
    writer_options: WriterOptions,
    retain_ms: Option<u64>,
    has_lost_snapshot: bool,
}

impl Claimant {
    /// Decides whether the directory may have the log, or follow it, and changes nothing.
    pub fn admit(source: Source, candidate: Candidate, options: &Options) -> Result<Claimant> {
        let is_replica = candidate.start == Start::Replica;
        let catalog = if is_replica { source.catalog_for(&candidate)? } else { source.catalog()? };
        let at = candidate.superblock.position();
        let mut has_lost_snapshot = false;
        if !is_replica {
            source.check_claim(&candidate, catalog.as_ref())?;
            if let Some(catalog) = catalog.as_ref().filter(|_| !candidate.is_new()) {
                source.check_directory(at, catalog, candidate.is_primary(&catalog.owner))?;
                if let Some(snapshot) = catalog.snapshot.as_ref().filter(|snapshot| snapshot.until > at.lsn) {
                    has_lost_snapshot = source.has_lost(snapshot)?;
                }
            }
        }
        let counted = catalog.and_then(|catalog| catalog.owner.opening).map_or(0, |last| last.count);
        let opening = Opening {
            count: counted.max(candidate.superblock.openings) + 1,
            session: Nonce(random()?.max(1)),
            home: candidate.home.clone(),
        };
        let writer_options = options.writer_options();
        let retain_ms = options.retain.map(|time| time.as_micros().div_ceil(1000) as u64);
        Ok(Claimant { source, candidate, opening, writer_options, retain_ms, has_lost_snapshot })
    }

    /// The superblock must have it before any claim, or a crash would make the directory look like a copy.
    pub fn openings(&self) -> u64 {
        self.opening.count
    }

    /// The snapshot has commits that the log has lost, though the directory has none of them.
    pub fn has_lost_snapshot(&self) -> bool {
        self.has_lost_snapshot
    }

    /// Claims the log, brings the tree up to its end, and becomes its writer.
    ///
    /// After the claim the old primary can publish no snapshot, so neither that one nor the log after it will go away.
    pub fn recover(&self, replay: &mut Replay<'_>) -> Result<Primary> {
        let mut previous = None;
        let claimed = self.source.update(|catalog| {
            if !catalog.as_ref().is_some_and(|catalog| catalog.is_of(&self.opening)) {
                self.source.check_claim(&self.candidate, catalog.as_ref())?;
                previous = catalog.as_ref().map(|it| it.owner.clone()).filter(|it| !self.candidate.is_primary(it));
            }
            Ok(Catalog { owner: self.owner(), ..catalog.unwrap_or_default() })
        })?;
        self.catch_up(claimed, previous.is_some(), replay).inspect_err(|error| {
            // The claim came to nothing, and the old primary must still be able to publish snapshots and restart.
            if let Some(owner) = previous.filter(|_| error.kind() != ErrorKind::Unavailable) {
                let give_back = |it| Ok(Catalog { owner: owner.clone(), ..self.source.owned(it, &self.opening)? });
                let _ = self.source.update(give_back);
            }
        })
    }

    fn catch_up(&self, claimed: Catalog, is_takeover: bool, replay: &mut Replay<'_>) -> Result<Primary> {
        let (source, log) = (&self.source, &self.source.log);
        let snapshot = claimed.snapshot.as_ref().filter(|_| self.candidate.is_new());
        let caught_up = (|| {
            source.keep_hold_after(claimed.needs_records_after())?;
            if let Some(snapshot) = snapshot {
                source.load(snapshot, replay)?;
            }
            // The old primary serves until the fence, so as little as possible is left for after it. A restore that
            // is run again has the claim already, and may still have somebody to fence.
            if is_takeover || self.candidate.start.may_fence() {
                source.replay(log.scan_partial(replay.position().lsn + 1..), replay)?;
            }
            Ok(())
        })();
        // A third directory's claim explains a failure, and must not be fenced by this one.
        source.update(|catalog| source.owned(catalog, &self.opening)).and(caught_up)?;
        // It returns once the old primary's lease is over, and with it that one's reads.
        let writer = Arc::new(log.take_over_with(&self.writer_options)?);
        let needed = snapshot.map_or(0, |snapshot| snapshot.until).max(replay.position().lsn);
        source.check_reach(&writer, needed)?;
        let primary = self.assume(&writer)?;
        source.replay(log.scan(replay.position().lsn + 1..writer.next_lsn()), replay)?;
        source.check_read(&writer, replay.position().lsn)?;
        Ok(primary)
    }

    /// Waits until the log has no live writer, and becomes its writer.
    pub fn stand_by_while(&self, keep_waiting: impl FnMut() -> bool) -> Result<Option<Writer>> {
        Ok(self.source.log.stand_by_while(&self.writer_options, keep_waiting)?)
    }

    /// Makes the catalog name the directory that has the log's writer, whichever it named. Otherwise two directories
    /// that start at once could get one each, and both fail.
    pub fn assume(&self, writer: &Arc<Writer>) -> Result<Primary> {
        let catalog = self.source.update(|catalog| {
            // This comes after the catalog was read, so a successor's claim is either seen here or fails the swap.
            if !writer.has_lease() {
                writer.confirm()?;
            }
            let catalog = match catalog {
                None if writer.next_lsn() == 1 => Catalog::default(),
                None if self.candidate.superblock.lsn == 0 => return Err(self.source.used_otherwise()),
                found => found.ok_or_else(|| self.source.missing())?,
            };
            Ok(Catalog { owner: self.owner(), retain_ms: self.retain_ms.unwrap_or(catalog.retain_ms), ..catalog })
        })?;
        let mode = self.source.keep_hold_after(catalog.needs_records_after())?.active_mode;
        Ok(Primary::new(self.source.clone(), self.opening.clone(), writer.clone(), mode, &catalog))
    }

    fn owner(&self) -> Owner {
        Owner { id: Nonce(self.candidate.superblock.id), opening: Some(self.opening.clone()) }
    }
}

impl Source {
    /// Fails if the log, which a new writer has closed, lacks a record that the directory has.
    pub fn check_reach(&self, writer: &Writer, needed: btrlog::Lsn) -> Result<()> {
        if writer.next_lsn() <= needed {
            return Err(Error::damaged(format!("log {:?} ends before record {needed}", self.log.name())));
        }
        Ok(())
    }

    /// Fails unless `last` is the last record before a new writer's own.
    pub fn check_read(&self, writer: &Writer, last: btrlog::Lsn) -> Result<()> {
        if last + 1 != writer.next_lsn() {
            return Err(self.refuse(ErrorKind::Unavailable, "could not be read to its end: try again"));
        }
        Ok(())
    }
}
