//! Reading a log commit by commit.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::task::Poll;
use std::time::Duration;

use btrlog::blocking::{Canceller, Scan};
use btrlog::{ErrorKind, Record};

use super::record::{Fragment, Position, runs};
use crate::error::{Error, Result};
use crate::image::{Image, Target};

/// The records of a commit before its last. They wait on disk, since a commit may be as large as the database.
#[derive(Debug, Default)]
struct Spool {
    file: Option<File>,
    lengths: Vec<u32>,
    size: u64,
    log_bytes: u64,
}

#[derive(Debug)]
pub struct Commit {
    pub position: Position,
    spool: Spool,
    last: Record,
}

impl Commit {
    /// `target` must have the size of the state before it.
    pub fn apply(&self, target: &mut impl Target) -> Result<()> {
        let last = Fragment::parse(self.last.data())?.expect("it has been parsed before");
        if last.after.size != last.before.size {
            target.resize(last.after.size)?;
        }
        let mut write = |bytes: &[u8]| runs(bytes).try_for_each(|(offset, run)| target.write(offset, run));
        let (mut offset, mut bytes) = (0, Vec::new());
        for (file, length) in self.spool.file.iter().cycle().zip(&self.spool.lengths) {
            bytes.resize(*length as usize, 0);
            file.read(offset, &mut bytes)?;
            write(&bytes)?;
            offset += u64::from(*length);
        }
        write(last.runs)
    }
}

/// It drops a commit whose writer did not finish it. As with a [`Scan`], the item after `Unavailable` is another try.
#[derive(Debug)]
pub struct Commits {
    records: Scan,
    log_name: String,
    /// After the last commit that was returned.
    pub position: Position,
    spool: Spool,
    directory: PathBuf,
}

impl Commits {
    /// `records` must begin right after `from`. Temporary files go in `directory`.
    pub(super) fn new(records: Scan, log_name: &str, from: Position, directory: &Path) -> Commits {
        let (log_name, directory) = (log_name.into(), directory.into());
        Commits { records, log_name, position: from, spool: Spool::default(), directory }
    }

    pub fn canceller(&self) -> Canceller {
        self.records.canceller()
    }

    /// `None` at the end, or if no record comes within `timeout`.
    pub fn next_within(&mut self, timeout: Duration) -> Result<Option<Commit>> {
        while let Poll::Ready(Some(record)) = self.records.next_timeout(timeout) {
            let record = record?;
            let lsn = record.lsn();
            let about = |error: Error, name: &str| error.about(format_args!("log {name:?}: record {lsn}"));
            if let Some(commit) = self.take(record).map_err(|error| about(error, &self.log_name))? {
                return Ok(Some(commit));
            }
        }
        Ok(None)
    }

    /// `None` unless it needs no waiting.
    pub fn next_fetched(&mut self) -> Result<Option<Commit>> {
        if self.records.is_ready() { self.next_within(Duration::ZERO) } else { Ok(None) }
    }

    /// Applies all that are left to `target`, which must have the size of the current state.
    pub fn apply_all(
        mut self,
        target: &mut impl Target,
        mut seen: impl FnMut(&Position) -> Result<()>,
    ) -> Result<Position> {
        while let Some(commit) = self.next_within(Duration::MAX)? {
            commit.apply(target)?;
            seen(&commit.position)?;
        }
        Ok(self.position)
    }

    fn take(&mut self, record: Record) -> Result<Option<Commit>> {
        let Some(fragment) = Fragment::parse(record.data())? else { return Ok(None) };
        if fragment.index == 0 {
            self.spool = Spool::default();
        }
        if fragment.before != self.position.state || fragment.index as usize != self.spool.lengths.len() {
            let problem = "it does not follow from the database before it, so this is not the log that it was: check \
                           the store, or restore a copy from before that record";
            return Err(Error::new(ErrorKind::Corrupt, problem));
        }
        self.spool.log_bytes += record.data().len() as u64;
        if fragment.is_last {
            let spool = std::mem::take(&mut self.spool);
            let log_bytes = self.position.log_bytes + spool.log_bytes;
            self.position = Position { lsn: record.lsn(), state: fragment.after, is_wal: fragment.is_wal, log_bytes };
            return Ok(Some(Commit { position: self.position, spool, last: record }));
        }
        if self.spool.file.is_none() {
            let file = tempfile::tempfile_in(&self.directory);
            self.spool.file = Some(file.map_err(Error::file("make a temporary file in", &self.directory))?);
        }
        self.spool.file.as_mut().expect("it has just been made").write(self.spool.size, fragment.runs)?;
        self.spool.lengths.push(fragment.runs.len() as u32);
        self.spool.size += fragment.runs.len() as u64;
        Ok(None)
    }
}
