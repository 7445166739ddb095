//! A record is encoded once, by its writer. The same bytes cross the wire and rest in journals and segments.

use std::ops::Range;

use bytes::BufMut;

use super::codec::{Crc, Input};
use crate::limits::RECORD_SIZE_MAX;
use crate::{Epoch, LogId, Lsn};

pub const HEADER_SIZE: usize = 8;
pub const ENCODED_SIZE_MAX: usize = HEADER_SIZE + RECORD_SIZE_MAX;
const ENDS_SEGMENT: u32 = 1 << 31;

/// One epoch of one log. A record's checksum covers its stamp and LSN, so a record cannot pass for another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Stamp {
    pub log: LogId,
    pub epoch: Epoch,
}

#[inline]
fn checksum(crc: &mut Crc, stamp: Stamp, lsn: Lsn, word: u32, payload: &[u8]) -> u32 {
    let context = [stamp.log.0, stamp.epoch.0, lsn.0, u64::from(word)].map(u64::to_le_bytes);
    crc.of(context.as_flattened(), payload)
}

pub fn encode(stamp: Stamp, lsn: Lsn, payload: &[u8], ends_segment: bool, out: &mut Vec<u8>) {
    assert!(payload.len() <= RECORD_SIZE_MAX);
    let word = payload.len() as u32 | if ends_segment { ENDS_SEGMENT } else { 0 };
    out.put_u32_le(word);
    out.put_u32_le(checksum(&mut Crc::new(), stamp, lsn, word, payload));
    out.put_slice(payload);
}

/// The encoded size of the record that starts `bytes`, if its first four bytes are there. It is not checked.
#[inline]
pub fn claimed_size(bytes: &[u8]) -> Option<usize> {
    Some(HEADER_SIZE + (Input(bytes).u32()? & !ENDS_SEGMENT) as usize)
}

/// One whole encoded record, whose checksum may or may not have been checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a>(&'a [u8]);

impl<'a> Record<'a> {
    /// The record that starts `bytes`, if it is all there.
    pub fn parse(bytes: &'a [u8]) -> Option<Record<'a>> {
        bytes.get(..claimed_size(bytes).filter(|&size| size <= ENCODED_SIZE_MAX)?).map(Record)
    }

    fn field(self, at: usize) -> u32 {
        u32::from_le_bytes(std::array::from_fn(|index| self.0[at + index]))
    }

    pub fn encoded(self) -> &'a [u8] {
        self.0
    }

    pub fn payload(self) -> &'a [u8] {
        &self.0[HEADER_SIZE..]
    }

    pub fn ends_segment(self) -> bool {
        self.field(0) & ENDS_SEGMENT != 0
    }

    pub fn is_intact(self, stamp: Stamp, lsn: Lsn) -> bool {
        self.passes(&mut Crc::new(), stamp, lsn)
    }

    #[inline]
    fn passes(self, crc: &mut Crc, stamp: Stamp, lsn: Lsn) -> bool {
        self.field(4) == checksum(crc, stamp, lsn, self.field(0), self.payload())
    }
}

/// Whole records with consecutive LSNs, back to back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run<'a> {
    pub first: Lsn,
    pub count: u64,
    pub bytes: &'a [u8],
}

impl<'a> Run<'a> {
    /// The longest intact run at the start of `bytes`. It may be empty.
    pub fn intact_prefix(stamp: Stamp, first: Lsn, bytes: &'a [u8]) -> Run<'a> {
        let mut count = 0;
        let mut size = 0;
        let mut crc = Crc::new();
        while let Some(record) = Record::parse(&bytes[size..])
            && first + count < Lsn::MAX
            && record.passes(&mut crc, stamp, first + count)
        {
            count += 1;
            size += record.0.len();
        }
        Run { first, count, bytes: &bytes[..size] }
    }

    /// `bytes` as a run, if they are one or more intact records and nothing else.
    pub fn verify(stamp: Stamp, first: Lsn, bytes: &'a [u8]) -> Option<Run<'a>> {
        Some(Run::intact_prefix(stamp, first, bytes)).filter(|run| run.count > 0 && run.bytes.len() == bytes.len())
    }

    /// The LSN after the last record.
    pub fn end(&self) -> Lsn {
        self.first + self.count
    }

    pub fn lsns(&self) -> Range<Lsn> {
        self.first..self.end()
    }

    pub fn records(&self) -> impl Iterator<Item = (Lsn, Record<'a>)> + use<'a> {
        let mut rest = self.bytes;
        (self.first.0..self.end().0).map_while(move |lsn| {
            let record = Record::parse(rest)?;
            rest = &rest[record.0.len()..];
            Some((Lsn(lsn), record))
        })
    }

    /// The first `count` records.
    #[inline]
    pub fn take(self, count: u64) -> Run<'a> {
        if count >= self.count {
            return self;
        }
        let rest = self.skip_to(self.first + count);
        Run { count, bytes: &self.bytes[..self.bytes.len() - rest.bytes.len()], ..self }
    }

    /// The records from `first` on.
    pub fn skip_to(self, first: Lsn) -> Run<'a> {
        let first = first.clamp(self.first, self.end());
        let skipped = self.records().take((first.0 - self.first.0) as usize);
        let size: usize = skipped.map(|(_, record)| record.0.len()).sum();
        Run { first, count: self.end().0 - first.0, bytes: &self.bytes[size..] }
    }
}
