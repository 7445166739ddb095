//! A restore that keeps nothing: it reads the same objects and records, with no directory and no right to write.

use btrlog::blocking::Log;

use super::{HOLD, Snapshot, Source};
use crate::redo::{Ops, Replay};
use crate::{ErrorKind, Result, SnapshotInfo};

/// Further problems are only counted.
const PROBLEMS_MAX: usize = 100;
const ATTEMPTS_MAX: usize = 5;

/// What a restore would meet.
#[derive(Clone, Debug, Default)]
pub struct Verified {
    /// The snapshot that it would start from.
    pub snapshot: Option<SnapshotInfo>,
    /// Each names its cause and the next step.
    pub problems: Vec<String>,
    /// How many problems there are, including those that are not listed.
    pub problem_count: u64,
}

impl Verified {
    /// Damage is a finding. Any other error leaves the question open.
    fn note<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if error.kind() == ErrorKind::Corrupt => {
                self.problem_count += 1;
                self.problems.extend((self.problems.len() < PROBLEMS_MAX).then(|| error.to_string()));
                Ok(None)
            }
            result => result.map(Some),
        }
    }
}

/// Reads all that a restore of the log's database needs. `None` if it holds no database.
pub fn verify(log: &Log) -> Result<Option<Verified>> {
    if log.check_single_writer().is_err() {
        return Ok(None);
    }
    let source = Source::new(log.clone());
    for _ in 0..ATTEMPTS_MAX {
        let mut verified = Verified::default();
        let snapshot = match verified.note(source.catalog())? {
            Some(Some(catalog)) => catalog.snapshot,
            Some(None) if !source.has_had_catalog()? => return Ok(None),
            Some(None) => return verified.note::<()>(Err(source.missing())).map(|_| Some(verified)),
            None => return Ok(Some(verified)),
        };
        source.check_restore(snapshot.as_ref(), &mut verified)?;
        // A newer snapshot removes this one, and the records after it.
        if verified.problem_count == 0 || source.newest_snapshot()? == snapshot {
            return Ok(Some(verified));
        }
    }
    Err(source.outrun())
}

impl Source {
    fn check_restore(&self, snapshot: Option<&Snapshot>, verified: &mut Verified) -> Result<()> {
        verified.snapshot = snapshot.map(Snapshot::info);
        if let Some(snapshot) = snapshot {
            self.download(snapshot, |ops| verified.note(ops).map(drop))?;
            if verified.note(self.check_snapshot(snapshot))?.is_none() {
                return Ok(());
            }
        }
        let start = snapshot.map(Snapshot::start).unwrap_or_default();
        let discard = |_: Ops<'_>| Ok(());
        let replayed = self.replay(self.log.scan(start.lsn + 1..), &mut Replay::new(start, &discard));
        let replayed = replayed.map_err(|error| match error.kind() {
            ErrorKind::Trimmed | ErrorKind::NotFound | ErrorKind::Corrupt => ErrorKind::Corrupt.because(format!(
                "a restore needs every record after {}, and cannot have them ({error}): take a new snapshot on the primary",
                start.lsn
            )),
            _ => error,
        });
        verified.note(replayed).map(drop)
    }

    /// Whether a database has left other traces.
    fn has_had_catalog(&self) -> Result<bool> {
        if !self.attachments.list("snapshot/", None, 1)?.is_empty() {
            return Ok(true);
        }
        // Anybody may give a hold that name, so a record has to bear it out.
        if !self.log.info()?.holds.contains_key(HOLD) {
            return Ok(false);
        }
        let first = self.log.scan(..).next().and_then(Result::ok);
        Ok(first.is_some_and(|record| !matches!(self.tag.decode(&record), Ok(None))))
    }
}
