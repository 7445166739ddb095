//! Consecutive records of one epoch, on their way into an object or out of one.

use std::ops::Range;

use bytes::Bytes;

use crate::format::record::{self, Record, Run, Stamp};
use crate::{Epoch, Error, ErrorKind, Lsn, Result};

/// Records are checked in stretches, because the processor then works on several checksums at once.
const CHECKED_SIZE: usize = 16 << 10;

/// Records on their way into an object. Each part has whole records.
#[derive(Clone, Debug)]
pub struct Section {
    pub epoch: Epoch,
    pub count: u64,
    pub parts: Vec<Bytes>,
}

pub(super) fn damaged(source: impl std::fmt::Display, lsns: Range<Lsn>) -> Error {
    let (first, last) = (lsns.start, lsns.end - 1);
    ErrorKind::Corrupt.because(format!(
        "records {first}..{last} are damaged in {source}: restore that object from a backup, or read from LSN {}",
        lsns.end
    ))
}

/// Records on their way to a reader. They are checked just before they are taken, which puts that work on the
/// reader's thread.
#[derive(Clone, Debug)]
pub struct Batch {
    stamp: Stamp,
    /// What `bytes[taken..]` holds.
    lsns: Range<Lsn>,
    bytes: Bytes,
    taken: usize,
    /// From `lsns.start` up to here, records are wanted and intact.
    checked_end: Lsn,
    /// All its records have been checked together, as they were inflated.
    is_checked: bool,
    wanted: Range<Lsn>,
    source: std::sync::Arc<str>,
}

impl Batch {
    pub fn new(stamp: Stamp, lsns: Range<Lsn>, bytes: Bytes, source: std::sync::Arc<str>) -> Batch {
        Batch { stamp, wanted: lsns.clone(), checked_end: lsns.start, is_checked: false, lsns, bytes, taken: 0, source }
    }

    pub(super) fn checked(self, is_checked: bool) -> Batch {
        Batch { is_checked, ..self }
    }

    /// The records that are still to be taken.
    pub fn wanted(&self) -> Range<Lsn> {
        self.wanted.clone()
    }

    /// The object that it comes from.
    pub(crate) fn source(&self) -> &str {
        &self.source
    }

    pub fn epoch(&self) -> Epoch {
        self.stamp.epoch
    }

    pub fn size(&self) -> usize {
        self.bytes.len() - self.taken
    }

    /// Leaves out the records outside `range`. `None` if that is all of them.
    pub fn clip(mut self, range: Range<Lsn>) -> Option<Batch> {
        self.wanted = self.wanted.start.max(range.start)..self.wanted.end.min(range.end);
        self.checked_end = self.lsns.start;
        (self.wanted.start < self.wanted.end).then_some(self)
    }

    /// Checks at least the next wanted record. After an error, every call gives the same error.
    fn check_ahead(&mut self) -> Result<()> {
        // A skipped record is not checked. If its length is wrong, the first wanted one fails.
        while self.lsns.start < self.wanted.start
            && let Some(record) = Record::parse(&self.bytes[self.taken..])
        {
            self.taken += record.encoded().len();
            self.lsns.start = self.lsns.start + 1;
        }
        if self.is_checked {
            self.checked_end = self.wanted.end;
            return Ok(());
        }
        let rest = &self.bytes[self.taken..];
        let size = record::claimed_size(rest).unwrap_or(0).max(CHECKED_SIZE).min(rest.len());
        let run = Run::intact_prefix(self.stamp, self.lsns.start, &rest[..size]);
        if run.count == 0 {
            return Err(damaged(&self.source, self.wanted.start..self.lsns.end));
        }
        self.checked_end = run.end().min(self.wanted.end);
        Ok(())
    }

    /// Checks the next record, and returns false if there is none.
    #[inline]
    pub fn check_next(&mut self) -> Result<bool> {
        if self.lsns.start >= self.checked_end {
            if self.wanted.is_empty() {
                return Ok(false);
            }
            self.check_ahead()?;
        }
        Ok(true)
    }

    /// The next record's LSN, and where it lies in [`bytes`](Self::bytes). Only after
    /// [`check_next`](Self::check_next) has said that there is one.
    #[inline]
    pub fn take_next(&mut self) -> (Lsn, Range<usize>) {
        assert!(self.lsns.start < self.checked_end, "only a record that has been checked is taken");
        let (lsn, start) = (self.lsns.start, self.taken);
        self.taken += record::claimed_size(&self.bytes[start..]).expect("it has been checked");
        self.lsns.start = lsn + 1;
        self.wanted.start = lsn + 1;
        (lsn, start..self.taken)
    }

    /// All its bytes, with the records that have been taken and those that have not been checked.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// Checks the next record and takes it.
    pub fn next_record(&mut self) -> Result<Option<(Lsn, Record<'_>)>> {
        let next = self.check_next()?.then(|| self.take_next());
        Ok(next.and_then(|(lsn, at)| Some((lsn, Record::parse(&self.bytes[at])?))))
    }

    /// Checks the wanted records, for copying into another object.
    pub fn into_section(mut self) -> Result<Section> {
        let (mut count, mut size) = (0, 0);
        while self.check_next()? {
            count += 1;
            size += self.take_next().1.len();
        }
        Ok(Section { epoch: self.stamp.epoch, count, parts: vec![self.bytes.slice(self.taken - size..self.taken)] })
    }
}
