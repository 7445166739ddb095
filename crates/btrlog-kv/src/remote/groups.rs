//! Reading a log group by group, for replicas and feeds.

use std::task::{Poll, ready};
use std::time::{Duration, Instant, SystemTime};

use btrlog::blocking::{Canceller, Scan};

use super::Source;
use crate::redo::{Assembler, Batch, Position};
use crate::{ErrorKind, Result};

/// Commits that reached the log together.
#[derive(Debug)]
pub struct Group {
    pub batch: Batch,
    pub end: Position,
    pub time: Option<SystemTime>,
}

/// As with a [`Scan`], the item after `Unavailable` is another try.
#[derive(Debug)]
pub struct Groups {
    source: Source,
    records: Scan,
    pub assembler: Assembler,
    has_begun: bool,
}

impl Groups {
    /// `records` must begin right after `start`.
    pub fn new(source: &Source, start: Position, records: Scan) -> Groups {
        Groups { source: source.clone(), records, assembler: Assembler::new(start), has_begun: false }
    }

    pub fn canceller(&self) -> Canceller {
        self.records.canceller()
    }

    /// Without a deadline it is never `Pending`.
    pub fn next_before(&mut self, deadline: Option<Instant>) -> Poll<Option<Result<Group>>> {
        loop {
            let timeout = deadline.map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now()));
            let Some(record) = ready!(self.records.next_timeout(timeout)) else { return Poll::Ready(None) };
            if let Some(group) = self.take(&record?).transpose() {
                return Poll::Ready(Some(group));
            }
        }
    }

    fn take(&mut self, record: &btrlog::Record) -> Result<Option<Group>> {
        let is_start = !std::mem::replace(&mut self.has_begun, true);
        if is_start && self.source.tag.decode(record)?.is_some_and(|(_, fragment)| !fragment.is_first()) {
            let problem = format!(
                "is in the middle of a commit after record {}: use a position that the database has given",
                record.lsn() - 1
            );
            return Err(self.source.refuse(ErrorKind::Invalid, &problem));
        }
        let batch = self.source.assemble(record, &mut self.assembler)?;
        Ok(batch.map(|batch| Group { batch, end: self.assembler.whole, time: record.time() }))
    }
}

impl Iterator for Groups {
    type Item = Result<Group>;

    fn next(&mut self) -> Option<Result<Group>> {
        match self.next_before(None) {
            Poll::Ready(item) => item,
            Poll::Pending => unreachable!("there is no deadline"),
        }
    }
}
