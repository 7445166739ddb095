//! Reading a database's log, and finding out whether it still has the history of a directory or a snapshot.
//!
//! An LSN does not say that: after a restore of the store or a forced close, the log gives it to another commit. So each
//! opening draws a **session**, which all its records carry. A session begins only where its directory agrees with the
//! log, and never uses an LSN twice. Two histories with the same session at one LSN are therefore the same up to there.

use btrlog::Lsn;
use btrlog::blocking::{Attachments, Log, Scan};

use super::catalog::{CATALOG, Catalog, Snapshot};
use super::record::Tag;
use crate::redo::{Position, Replay};
use crate::{Error, ErrorKind, Result};

/// A log and what the database keeps beside it. Reading them disturbs no writer.
#[derive(Debug)]
pub struct Source {
    pub(super) log: Log,
    pub(super) attachments: Attachments,
    pub(super) tag: Tag,
}

/// What the log has at an LSN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Found {
    Same,
    /// Another session's record, or none yet.
    Other,
    Trimmed,
}

impl Source {
    pub fn new(log: Log) -> Source {
        Source { attachments: log.attachments("kv"), tag: Tag::of(&log), log }
    }

    pub(super) fn catalog(&self) -> Result<Option<Catalog>> {
        Ok(self.attachments.load(CATALOG)?)
    }

    pub(super) fn replay(&self, records: Scan, replay: &mut Replay<'_>) -> Result<()> {
        for record in records {
            let record = record?;
            match self.tag.decode(&record)? {
                Some((session, fragment)) => {
                    replay.take(fragment)?;
                    replay.position.session = session;
                }
                // A stray `append` to the wrong log is no commit, and must not cost the database.
                None => {
                    let log = self.log.name();
                    let lsn = record.lsn();
                    tracing::warn!(log, lsn, "skipping a record that the database did not write");
                    replay.position = Position { lsn, session: 0, ..replay.position };
                }
            }
        }
        Ok(())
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
            Ok(Found::Trimmed) => match snapshot.filter(|snapshot| snapshot.lsn == at.lsn) {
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
    pub(super) fn check_snapshot(&self, snapshot: &Snapshot) -> Result<()> {
        if self.find(snapshot.until, snapshot.until_session.0)? != Found::Other {
            return Ok(());
        }
        let problem = format!(
            "no longer has the commits up to record {} that its snapshot holds, as after a restore of the store or a \
             forced close: take a new snapshot on the primary, or put the store back from a backup that is whole",
            snapshot.until
        );
        Err(self.refuse(ErrorKind::Corrupt, &problem))
    }

    pub(super) fn find(&self, lsn: Lsn, session: u64) -> Result<Found> {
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

    pub(super) fn trimmed(&self) -> Error {
        let problem = "has been trimmed beyond what this directory has: restore into an empty one, or read this one's \
                       older data with `Options::open_without_log`";
        self.refuse(ErrorKind::Trimmed, problem)
    }

    pub(super) fn missing(&self) -> Error {
        let key = self.attachments.key(CATALOG);
        let problem = format!("has lost {key}: if the log was not deleted, put that object back from a backup");
        self.refuse(ErrorKind::Corrupt, &problem)
    }

    pub(super) fn refuse(&self, kind: ErrorKind, problem: &str) -> Error {
        kind.because(format!("log {:?} {problem}", self.log.name()))
    }
}

#[cfg(test)]
mod tests {
    use btrlog::Nonce;
    use btrlog::blocking::Client;

    use super::*;
    use crate::redo::Fragment;
    use crate::remote::catalog::Owner;

    #[test]
    fn a_checkpoint_of_version_1_must_match_the_size_and_the_version_of_the_records() {
        let store = tempfile::tempdir().unwrap();
        let log = Client::connect(store.path().to_str().unwrap()).unwrap().create("shop", Default::default()).unwrap();
        let (writer, source) = (log.open().unwrap(), Source::new(log));
        let new = source.tag.encode(7, Fragment { lsn: 3, flags: 0, bytes: b"12345" });
        let old = [&new[..6], &[1, 0], b"12345"].concat();
        [&old, &old, &new].into_iter().for_each(|record| _ = writer.append(record).unwrap());
        writer.close().unwrap();

        let catalog = Catalog { revision: 1, owner: Owner { id: Nonce(1), opening: None }, snapshot: None };
        for is_primary in [false, true] {
            let check = |lsn, bytes| source.check_directory(Position { lsn, bytes, session: 0 }, &catalog, is_primary);
            check(2, 10).unwrap();
            for (lsn, bytes) in [(2, 11), (3, 15), (4, 20)] {
                assert_eq!(check(lsn, bytes).unwrap_err().kind(), ErrorKind::Corrupt);
            }
        }
    }
}
