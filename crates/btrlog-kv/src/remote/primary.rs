//! Becoming a log's primary, and what only the primary does to the catalog.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use btrlog::blocking::Writer;
use btrlog::{Lsn, Mode, Nonce};

use super::catalog::{CATALOG, Catalog, Opening, Owner};
use super::source::Found;
use super::{HOLD, Home, RemoteLog, Snapshot, Source};
use crate::codec::random;
use crate::redo::Replay;
use crate::start::Start;
use crate::storage::Superblock;
use crate::{Error, ErrorKind, Result};

/// This keeps the catalog within the 8 MiB that a store reads of a document.
const OBJECTS_MAX: usize = 300_000;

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
    /// Brings a reader's tree up to the log's end.
    pub fn catch_up(&self, reader: &Candidate, replay: &mut Replay<'_>) -> Result<()> {
        let catalog = self.catalog()?.ok_or_else(|| self.missing())?;
        self.check_directory(replay.position, &catalog, reader.is_primary(&catalog.owner))?;
        self.replay(self.log.scan(replay.position.lsn + 1..), replay)
    }

    /// Fails unless the catalog lets this directory have the log.
    fn check_claim(&self, candidate: &Candidate, catalog: Option<&Catalog>) -> Result<()> {
        let Some(Catalog { owner, snapshot, .. }) = catalog else { return self.check_first_claim(candidate) };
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
            _ if !candidate.is_new() && snapshot.as_ref().is_some_and(|it| it.lsn > candidate.superblock.lsn) => {
                Err(self.trimmed())
            }
            _ => Ok(()),
        }
    }

    fn check_first_claim(&self, candidate: &Candidate) -> Result<()> {
        if !candidate.is_new() {
            return Err(self.missing());
        }
        let info = self.log.info()?;
        match candidate.start {
            _ if info.committed_lsn == 0 && !info.open => Ok(()),
            Start::Open => Err(self.refuse(ErrorKind::InUse, "has other records or a writer: use a new log")),
            _ => Err(self.refuse(ErrorKind::NotFound, "holds no database: check its name")),
        }
    }

    fn fenced(&self) -> Error {
        let problem = "has been taken over by another directory: use that one, or take the log back with \
                       `Options::take_over`";
        self.refuse(ErrorKind::Fenced, problem)
    }
}

#[derive(Debug)]
pub struct Primary {
    pub source: Source,
    candidate: Candidate,
    opening: Opening,
    /// The snapshot has commits that the log has lost, though the directory has none of them.
    pub has_lost_snapshot: bool,
    /// The newest snapshot's `log_bytes`.
    covered_bytes: AtomicU64,
    /// Set by `recover`.
    writer: OnceLock<Arc<Writer>>,
}

impl Primary {
    /// Decides whether the directory may have the log, and changes nothing.
    pub fn admit(source: Source, candidate: Candidate) -> Result<Primary> {
        let catalog = source.catalog()?;
        let at = candidate.superblock.position();
        source.check_claim(&candidate, catalog.as_ref())?;
        let mut has_lost_snapshot = false;
        if let Some(catalog) = catalog.as_ref().filter(|_| !candidate.is_new()) {
            source.check_directory(at, catalog, candidate.is_primary(&catalog.owner))?;
            if let Some(snapshot) = catalog.snapshot.as_ref().filter(|snapshot| snapshot.until > at.lsn) {
                has_lost_snapshot = source.find(snapshot.until, snapshot.until_session.0)? == Found::Other;
            }
        }
        let counted = catalog.and_then(|catalog| catalog.owner.opening).map_or(0, |last| last.count);
        let opening = Opening {
            count: counted.max(candidate.superblock.openings) + 1,
            session: Nonce(random()?.max(1)),
            home: candidate.home.clone(),
        };
        let (covered_bytes, writer) = Default::default();
        Ok(Primary { source, candidate, opening, has_lost_snapshot, covered_bytes, writer })
    }

    /// The superblock must have it before `recover`, or a crash would make the directory look like a copy.
    pub fn openings(&self) -> u64 {
        self.opening.count
    }

    pub fn covered_bytes(&self) -> u64 {
        self.covered_bytes.load(Relaxed)
    }

    /// Claims the log, brings the tree up to its end, and becomes its writer.
    ///
    /// After the claim the old primary can publish no snapshot, so neither that one nor the log after it will go away.
    pub fn recover(&self, replay: &mut Replay<'_>) -> Result<RemoteLog> {
        let mut previous = None;
        let claimed = self.update(|catalog| {
            if !catalog.as_ref().is_some_and(|catalog| self.owns(catalog)) {
                self.source.check_claim(&self.candidate, catalog.as_ref())?;
                previous = catalog.as_ref().map(|it| it.owner.clone()).filter(|it| !self.candidate.is_primary(it));
            }
            let (revision, snapshot) = catalog.map_or((0, None), |catalog| (catalog.revision, catalog.snapshot));
            let owner = Owner { id: Nonce(self.candidate.superblock.id), opening: Some(self.opening.clone()) };
            Ok(Catalog { revision, owner, snapshot })
        })?;
        self.catch_up(claimed.snapshot, previous.is_some(), replay).inspect_err(|error| {
            // The claim came to nothing, and the old primary must still be able to publish snapshots and restart.
            if let Some(owner) = previous.filter(|_| error.kind() != ErrorKind::Unavailable) {
                let _ = self.update(|catalog| Ok(Catalog { owner: owner.clone(), ..self.owned(catalog)? }));
            }
        })
    }

    fn catch_up(&self, newest: Option<Snapshot>, is_takeover: bool, replay: &mut Replay<'_>) -> Result<RemoteLog> {
        let (source, log) = (&self.source, &self.source.log);
        let covered = newest.as_ref().map_or(0, |snapshot| snapshot.lsn);
        let snapshot = newest.filter(|_| self.candidate.is_new());
        let caught_up = (|| {
            self.keep_hold_after(covered)?;
            if let Some(snapshot) = &snapshot {
                source.check_snapshot(snapshot)?;
                source.download(snapshot, |ops| replay.apply(ops?))?;
                replay.position = snapshot.start();
            }
            // The old primary serves until the fence, so as little as possible is left for after it. A restore that
            // is run again has the claim already, and may still have somebody to fence.
            if is_takeover || self.candidate.start.may_fence() {
                source.replay(log.scan_partial(replay.position.lsn + 1..), replay)?;
            }
            Ok(())
        })();
        // A third directory's claim explains a failure, and must not be fenced by this one.
        self.check_owner().and(caught_up)?;
        let writer = Arc::new(log.take_over()?);
        self.check_owner()?;
        let needed = snapshot.map_or(replay.position.lsn, |snapshot| snapshot.until.max(replay.position.lsn));
        if writer.next_lsn() <= needed {
            return Err(Error::damaged(format!("log {:?} ends before record {needed}", log.name())));
        }
        source.replay(log.scan(replay.position.lsn + 1..writer.next_lsn()), replay)?;
        if replay.position.lsn + 1 != writer.next_lsn() {
            return Err(source.refuse(ErrorKind::Unavailable, "could not be read to its end: try again"));
        }
        // A store takes long enough that commits should not wait for those before them.
        let groups_in_flight_max = if log.info()?.active_mode == Mode::Quorum { 2 } else { 8 };
        self.writer.set(writer.clone()).expect("it recovers once");
        Ok(RemoteLog { writer, tag: source.tag, session: self.opening.session.0, groups_in_flight_max })
    }

    /// Fails if another directory has claimed the catalog. Otherwise it returns the newest snapshot.
    pub fn check_owner(&self) -> Result<Option<Snapshot>> {
        Ok(self.update(|catalog| self.owned(catalog))?.snapshot)
    }

    /// Returns the newest snapshot, which is this one unless another reaches as far.
    pub fn publish(&self, snapshot: Snapshot) -> Result<Snapshot> {
        if snapshot.objects.len() > OBJECTS_MAX {
            let problem = format!("cannot have a snapshot of more than {OBJECTS_MAX} objects: split the database");
            return Err(self.source.refuse(ErrorKind::Invalid, &problem));
        }
        let catalog = self.update(|catalog| {
            let catalog = self.owned(catalog)?;
            let newer = catalog.snapshot.filter(|known| known.lsn >= snapshot.lsn);
            Ok(Catalog { snapshot: Some(newer.unwrap_or_else(|| snapshot.clone())), ..catalog })
        })?;
        Ok(catalog.snapshot.unwrap_or(snapshot))
    }

    /// Places the hold, or puts it back if it has been released or moved ahead.
    fn keep_hold_after(&self, lsn: Lsn) -> Result<()> {
        loop {
            let info = self.source.log.info()?;
            let needed = info.first_lsn.max(lsn + 1);
            if info.holds.get(HOLD).is_some_and(|&held| held <= needed) {
                return Ok(());
            }
            match self.source.log.hold(HOLD, needed) {
                // A trim has come between.
                Err(error) if error.kind() == btrlog::ErrorKind::Trimmed => {}
                outcome => return Ok(outcome?),
            }
        }
    }

    /// Moves the hold, and trims up to it. `lsn` is that of a published snapshot, so a move that comes after a fence
    /// frees nothing that the successor needs.
    pub(super) fn trim_through(&self, lsn: Lsn) -> Result<()> {
        let writer = self.writer.get().expect("it has recovered");
        writer.confirm()?;
        self.source.log.hold(HOLD, lsn + 1)?;
        Ok(writer.trim(lsn + 1).map(drop)?)
    }

    fn owns(&self, catalog: &Catalog) -> bool {
        catalog.owner.opening.as_ref() == Some(&self.opening)
    }

    fn owned(&self, catalog: Option<Catalog>) -> Result<Catalog> {
        let catalog = catalog.ok_or_else(|| self.source.missing())?;
        if self.owns(&catalog) { Ok(catalog) } else { Err(self.source.fenced()) }
    }

    fn update(&self, change: impl FnMut(Option<Catalog>) -> Result<Catalog>) -> Result<Catalog> {
        let catalog = self.source.attachments.update(CATALOG, change)?;
        self.covered_bytes.fetch_max(catalog.snapshot.as_ref().map_or(0, |it| it.log_bytes), Relaxed);
        Ok(catalog)
    }
}
