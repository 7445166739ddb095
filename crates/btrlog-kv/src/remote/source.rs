//! Reading a database's log, and finding out whether it still has the history of a directory or a snapshot.
//!
//! An LSN does not say that: after a restore of the store or a forced close, the log gives it to another commit. So each
//! opening draws a **session**, which all its records carry. A session begins only where its directory agrees with the
//! log, and never uses an LSN twice. Two histories with the same session at one LSN are therefore the same up to there.

use btrlog::blocking::{Attachments, Log, Scan};
use btrlog::{Lsn, Record};

use super::catalog::{CATALOG, Catalog, Snapshot};
use super::record::Tag;
use crate::redo::{Assembler, Batch, Position, Replay};
use crate::{Error, ErrorKind, Result};

/// A log and what the database keeps beside it. Reading them disturbs no writer.
#[derive(Clone, Debug)]
pub struct Source {
    pub log: Log,
    pub(super) attachments: Attachments,
    pub(super) tag: Tag,
}

/// What the log has at an LSN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Found {
    Same,
    /// Another session's record, or none yet.
    Other,
    Trimmed,
}

impl Source {
    pub fn new(log: Log) -> Source {
        Source { attachments: log.attachments("kv"), tag: Tag::of(&log), log }
    }

    /// Fails for a log that can hold no database.
    pub fn of(log: &Log) -> Result<Source> {
        log.check_single_writer()?;
        Ok(Source::new(log.clone()))
    }

    pub(super) fn catalog(&self) -> Result<Option<Catalog>> {
        Ok(self.attachments.load(CATALOG)?)
    }

    pub(super) fn existing_catalog(&self) -> Result<Catalog> {
        self.catalog()?.ok_or_else(|| self.no_database())
    }

    pub fn newest_snapshot(&self) -> Result<Option<Snapshot>> {
        Ok(self.catalog()?.and_then(|catalog| catalog.snapshot))
    }

    /// Fails if the log has records and no database. One that is still unused may get one.
    pub fn check_database(&self) -> Result<()> {
        // The first primary writes the catalog before any record, and may come between the first two looks.
        if self.catalog()?.is_some() || self.log.info()?.committed_lsn == 0 {
            return Ok(());
        }
        self.existing_catalog().map(drop)
    }

    /// Returns the group that this record completes.
    pub(super) fn assemble(&self, record: &Record, assembler: &mut Assembler) -> Result<Option<Batch>> {
        let Some((session, fragment)) = self.tag.decode(record)? else {
            // A stray `append` to the wrong log is no commit, and must not cost the database.
            let (log, lsn) = (self.log.name(), record.lsn());
            tracing::warn!(log, lsn, "skipping a record that the database did not write");
            return Ok(Some(assembler.skip(lsn)));
        };
        assembler.take(fragment, session)
    }

    pub(super) fn replay(&self, records: Scan, replay: &mut Replay<'_>) -> Result<()> {
        for record in records {
            if let Some(group) = self.assemble(&record?, &mut replay.assembler)? {
                replay.apply(group.ops())?;
            }
        }
        Ok(())
    }

    /// Fills an empty tree with a snapshot.
    pub(super) fn load(&self, snapshot: &Snapshot, replay: &mut Replay<'_>) -> Result<()> {
        self.check_snapshot(snapshot)?;
        self.download(snapshot, |ops| replay.apply(ops?))?;
        replay.move_to(snapshot.start());
        Ok(())
    }

    /// Fails unless the log has the history that a replica has applied. That usually takes one read.
    pub fn check_follower(&self, at: Position) -> Result<()> {
        if at.lsn == 0 || at.session != 0 && self.find(at.lsn, at.session)? == Found::Same {
            return Ok(());
        }
        self.check_directory(at, &self.catalog()?.ok_or_else(|| self.missing())?, false)
    }

    /// Fails unless the log has the history that led to a directory's checkpoint.
    ///
    /// Nobody else has written since the primary did. So it may go on without its last record, if that was trimmed or
    /// is damaged, and can then take the snapshot that makes up for it.
    pub(super) fn check_directory(&self, at: Position, catalog: &Catalog, is_primary: bool) -> Result<()> {
        let snapshot = catalog.snapshot.as_ref();
        let found = self.find(at.lsn, at.session).and_then(|found| match found {
            Found::Same if at.session == 0 && at.lsn > 0 => self.find_without_session(at, snapshot, is_primary),
            found => Ok(found),
        });
        let is_same = match found {
            Ok(Found::Trimmed) => match catalog.snapshots().find(|snapshot| snapshot.lsn == at.lsn) {
                Some(snapshot) => snapshot.start() == at,
                None if is_primary => true,
                None => return Err(self.trimmed()),
            },
            Err(error) if error.kind() == ErrorKind::Corrupt && is_primary => {
                return if self.log.info()?.committed_lsn >= at.lsn { Ok(()) } else { Err(error) };
            }
            found => found? == Found::Same,
        };
        if is_same {
            return Ok(());
        }
        let problem = format!(
            "no longer has this directory's commits up to record {}, as after a restore of the store or a forced \
             close: restore into an empty directory, and read what this one has with `Options::open_without_log`",
            at.lsn
        );
        Err(self.refuse(ErrorKind::Corrupt, &problem))
    }

    /// Fails unless the log has every commit that a snapshot may have seen.
    pub fn check_snapshot(&self, snapshot: &Snapshot) -> Result<()> {
        if !self.has_lost(snapshot)? {
            return Ok(());
        }
        let problem = format!(
            "no longer has the commits up to record {} that its snapshot holds, as after a restore of the store or a \
             forced close: take a new snapshot on the primary, or put the store back from a backup that is whole",
            snapshot.until
        );
        Err(self.refuse(ErrorKind::Corrupt, &problem))
    }

    /// Whether the log lacks commits that the snapshot may have seen.
    pub fn has_lost(&self, snapshot: &Snapshot) -> Result<bool> {
        Ok(self.find(snapshot.until, snapshot.until_session.0)? == Found::Other)
    }

    fn find(&self, lsn: Lsn, session: u64) -> Result<Found> {
        if lsn == 0 {
            return Ok(Found::Same);
        }
        match self.log.scan(lsn..=lsn).next().transpose() {
            Ok(Some(record)) if self.tag.decode(&record)?.map_or(0, |(found, _)| found) == session => Ok(Found::Same),
            Ok(_) => Ok(Found::Other),
            Err(error) if error.kind() == btrlog::ErrorKind::NotFound => Ok(Found::Other),
            Err(error) if error.kind() == btrlog::ErrorKind::Trimmed => Ok(Found::Trimmed),
            Err(error) => Err(error.into()),
        }
    }

    /// Version 1 has no sessions, so the size of its records has to stand in for them.
    fn find_without_session(&self, at: Position, snapshot: Option<&Snapshot>, is_primary: bool) -> Result<Found> {
        let start = snapshot.map(Snapshot::start).unwrap_or_default();
        let info = self.log.info()?;
        if !is_primary && info.forced_ends.iter().any(|&end| end < at.lsn) {
            return Ok(Found::Other);
        }
        if start.lsn > at.lsn || info.first_lsn > start.lsn + 1 {
            return Ok(Found::Trimmed);
        }
        let mut bytes = start.bytes;
        for record in self.log.scan(start.lsn + 1..=at.lsn) {
            bytes += self.tag.decode(&record?)?.map_or(0, |(_, fragment)| fragment.bytes.len() as u64);
        }
        Ok(if bytes == at.bytes { Found::Same } else { Found::Other })
    }

    /// Fails if the log holds a database.
    pub fn check_unused(&self) -> Result<()> {
        self.catalog()?.map_or(Ok(()), |_| Err(self.in_use()))
    }

    pub(super) fn in_use(&self) -> Error {
        self.refuse(ErrorKind::InUse, "already holds a database: open its directory, or restore it into this one")
    }

    pub(super) fn no_database(&self) -> Error {
        self.refuse(ErrorKind::NotFound, "holds no database: check its name")
    }

    pub(super) fn fenced(&self) -> Error {
        let problem = "has its primary in another directory: use that one, follow it with `Options::open_replica`, or \
                       take the log with `Options::take_over`";
        self.refuse(ErrorKind::Fenced, problem)
    }

    pub fn trimmed_past_snapshot(&self) -> Error {
        let problem = "has been trimmed past this replica, and no snapshot makes up for it: take one on the primary, \
                       and open the replica again";
        self.refuse(ErrorKind::Trimmed, problem)
    }

    pub fn outrun(&self) -> Error {
        self.refuse(ErrorKind::Unavailable, "gets new snapshots faster than they can be read: try again")
    }

    pub(super) fn trimmed(&self) -> Error {
        let problem = "has been trimmed beyond what this directory has: restore into an empty one, bring this one up \
                       to date with `Options::open_replica`, or read its older data with `Options::open_without_log`";
        self.refuse(ErrorKind::Trimmed, problem)
    }

    pub fn missing(&self) -> Error {
        let key = self.attachments.key(CATALOG);
        let problem = format!("has lost {key}: if the log was not deleted, put that object back from a backup");
        self.refuse(ErrorKind::Corrupt, &problem)
    }

    pub fn refuse(&self, kind: ErrorKind, problem: &str) -> Error {
        kind.because(format!("log {:?} {problem}", self.log.name()))
    }
}

#[cfg(test)]
mod tests {
    use btrlog::blocking::Client;

    use super::*;
    use crate::redo::Fragment;

    #[test]
    fn a_checkpoint_of_version_1_must_match_the_size_and_the_version_of_the_records() {
        let store = tempfile::tempdir().unwrap();
        let log = Client::connect(store.path().to_str().unwrap()).unwrap().create("shop", Default::default()).unwrap();
        let (writer, source) = (log.open().unwrap(), Source::new(log));
        let new = source.tag.encode(7, Fragment { lsn: 3, flags: 0, bytes: b"12345" });
        let old = [&new[..6], &[1, 0], b"12345"].concat();
        [&old, &old, &new].into_iter().for_each(|record| _ = writer.append(record).unwrap());
        writer.close().unwrap();

        let catalog = Catalog::default();
        for is_primary in [false, true] {
            let check = |lsn, bytes| source.check_directory(Position { lsn, bytes, session: 0 }, &catalog, is_primary);
            check(2, 10).unwrap();
            for (lsn, bytes) in [(2, 11), (3, 15), (4, 20)] {
                assert_eq!(check(lsn, bytes).unwrap_err().kind(), ErrorKind::Corrupt);
            }
        }
    }
}
