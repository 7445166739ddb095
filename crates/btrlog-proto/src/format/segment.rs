//! Segment objects: consecutive records of one log. Tail objects have the same format.
//!
//! The bytes depend on nothing but the records, so every node that uploads a range uploads the same object. The
//! header has a checksum and each record has its own, which lets an upload lend its records without reading them.

use std::ops::Range;

use bytes::{BufMut, Bytes};

use super::codec::{self, Input};
use super::newer;
use super::record::{self, Record, Run, Stamp};
use crate::{Epoch, ErrorKind, LogId, Lsn, Result};

/// Records are checked in stretches, because the processor then works on several checksums at once.
const CHECKED_SIZE: usize = 16 << 10;
const TAG: [u8; 4] = *b"bLS\x01";
/// More than the largest merge has records. Each takes far more memory than bytes.
const SECTIONS_MAX: u32 = 1 << 20;
const FIXED_SIZE: usize = 28;
const SECTION_SIZE: usize = 24;

/// Consecutive records of one epoch, on their way into an object.
#[derive(Debug)]
pub struct Section {
    pub epoch: Epoch,
    pub count: u64,
    pub parts: Vec<Bytes>,
}

pub fn encode(log: LogId, first: Lsn, sections: Vec<Section>) -> Vec<Bytes> {
    let mut header = Vec::with_capacity(FIXED_SIZE + SECTION_SIZE * sections.len());
    header.put_slice(&TAG);
    header.put_u32_le(0);
    header.put_u32_le(sections.len() as u32);
    header.put_u64_le(log.0);
    header.put_u64_le(first.0);
    for section in &sections {
        header.put_u64_le(section.epoch.0);
        header.put_u64_le(section.count);
        header.put_u64_le(section.parts.iter().map(|part| part.len() as u64).sum());
    }
    codec::write_checksum(&mut header);
    std::iter::once(header.into()).chain(sections.into_iter().flat_map(|section| section.parts)).collect()
}

/// What an object says about itself. `start` is any part of the object from its first byte on.
#[derive(Clone, Debug)]
pub struct Header {
    pub log: LogId,
    pub lsns: Range<Lsn>,
    pub sections: Vec<Extent>,
    /// The size of the whole object.
    pub size: u64,
    /// Whether the tag and the checksum are right. If not, any field may be wrong.
    pub is_intact: bool,
}

/// Where a section lies.
#[derive(Clone, Debug)]
pub struct Extent {
    pub epoch: Epoch,
    pub lsns: Range<Lsn>,
    pub bytes: Range<u64>,
}

impl Header {
    /// It is not checked.
    pub fn claimed_size(start: &[u8]) -> Option<usize> {
        let count = Input(start.get(codec::CHECKED_FROM..)?).u32()? as usize;
        count.checked_mul(SECTION_SIZE)?.checked_add(FIXED_SIZE)
    }

    fn bytes(start: &[u8]) -> Option<&[u8]> {
        start.get(..Header::claimed_size(start)?)
    }

    /// Whether it is a segment of any version, even one with a damaged tag.
    pub fn is_recognised(start: &[u8]) -> bool {
        start.starts_with(&TAG[..3]) || Header::bytes(start).is_some_and(|bytes| codec::was_tagged(bytes, TAG))
    }

    /// `None` if it is cut short or out of range.
    pub fn parse(start: &[u8]) -> Option<Header> {
        let bytes = Header::bytes(start)?;
        let mut input = Input(&bytes[codec::CHECKED_FROM..]);
        let count = input.u32().filter(|&count| count <= SECTIONS_MAX)?;
        let log = LogId(input.u64()?);
        let first = input.record_lsn()?;
        let mut sections = Vec::with_capacity(count as usize);
        let mut next = first;
        let mut at = bytes.len() as u64;
        for _ in 0..count {
            let epoch = Epoch(input.u64()?);
            let end = Some(next + input.lsn()?.0).filter(|&end| end <= Lsn::MAX)?;
            let stop = at.checked_add(input.u64()?)?;
            sections.push(Extent { epoch, lsns: next..end, bytes: at..stop });
            next = end;
            at = stop;
        }
        let is_intact = bytes.starts_with(&TAG) && codec::checked(bytes).is_some();
        Some(Header { log, lsns: first..next, sections, size: at, is_intact })
    }
}

pub(super) fn newer_version(start: &[u8]) -> Option<u8> {
    codec::newer_version(Header::bytes(start)?, TAG)
}

/// Checks the header against what the object's key promises, and returns one batch for each epoch.
pub fn decode(key: &str, object: &Bytes, log: LogId, lsns: Range<Lsn>) -> Result<Vec<Batch>> {
    newer::check_object(key, object)?;
    sections(key, object, log, lsns.clone()).ok_or_else(|| damaged(key, lsns))
}

/// Checks the header and every record.
pub fn check(key: &str, object: &Bytes, log: LogId, lsns: Range<Lsn>) -> Result<()> {
    decode(key, object, log, lsns)?.into_iter().try_for_each(|batch| batch.into_section().map(drop))
}

/// Decodes an object whose key does not give its LSNs, and which has records of one epoch.
pub(super) fn decode_single(key: &str, object: &Bytes, stamp: Stamp) -> Option<Batch> {
    let mut header = Input(object.get(FIXED_SIZE - 8..)?);
    let first = header.record_lsn()?;
    let epoch = header.u64()?;
    let count = header.record_lsn()?.0;
    let mut batches = sections(key, object, stamp.log, first..Some(first + count).filter(|&end| end < Lsn::MAX)?)?;
    batches.pop().filter(|_| batches.is_empty() && epoch == stamp.epoch.0)
}

fn sections(key: &str, object: &Bytes, log: LogId, lsns: Range<Lsn>) -> Option<Vec<Batch>> {
    let header = Header::parse(object)?;
    if !header.is_intact || header.log != log || header.lsns != lsns || header.size != object.len() as u64 {
        return None;
    }
    let source = std::sync::Arc::<str>::from(key);
    let batch = |Extent { epoch, lsns, bytes }| {
        Batch::new(Stamp { log, epoch }, lsns, object.slice(bytes.start as usize..bytes.end as usize), source.clone())
    };
    Some(header.sections.into_iter().map(batch).collect())
}

fn damaged(source: &str, lsns: Range<Lsn>) -> crate::Error {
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
    wanted: Range<Lsn>,
    source: std::sync::Arc<str>,
}

impl Batch {
    pub fn new(stamp: Stamp, lsns: Range<Lsn>, bytes: Bytes, source: std::sync::Arc<str>) -> Batch {
        Batch { stamp, wanted: lsns.clone(), checked_end: lsns.start, lsns, bytes, taken: 0, source }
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

    /// The next record's LSN, and where its payload lies in [`bytes`](Self::bytes). Only after
    /// [`check_next`](Self::check_next) has said that there is one.
    #[inline]
    pub fn take_next(&mut self) -> (Lsn, Range<usize>) {
        assert!(self.lsns.start < self.checked_end, "only a record that has been checked is taken");
        let (lsn, start) = (self.lsns.start, self.taken);
        self.taken += record::claimed_size(&self.bytes[start..]).expect("it has been checked");
        self.lsns.start = lsn + 1;
        self.wanted.start = lsn + 1;
        (lsn, start + record::HEADER_SIZE..self.taken)
    }

    /// All its bytes, with the records that have been taken and those that have not been checked.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// The next record's LSN and payload.
    pub fn next_record(&mut self) -> Option<Result<(Lsn, Bytes)>> {
        let next = self.check_next().map(|has_next| has_next.then(|| self.take_next())).transpose()?;
        Some(next.map(|(lsn, at)| (lsn, self.bytes.slice(at))))
    }

    /// Checks the wanted records, for copying into another object.
    pub fn into_section(mut self) -> Result<Section> {
        let (mut count, mut size) = (0, 0);
        while self.check_next()? {
            count += 1;
            size += record::HEADER_SIZE + self.take_next().1.len();
        }
        Ok(Section { epoch: self.stamp.epoch, count, parts: vec![self.bytes.slice(self.taken - size..self.taken)] })
    }
}
