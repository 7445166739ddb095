//! A record is encoded once, by its writer. The same bytes cross the wire and rest in journals and slots.

use std::ops::Range;

use bytes::BufMut;

use super::codec::{Crc, Input};
use super::content::{Content, TIME_SIZE};
use crate::limits::RECORD_SIZE_MAX;
use crate::{Epoch, LogId, Lsn, Time};

pub const HEADER_SIZE: usize = 8;
/// What a record takes beyond its data and its headers.
pub const OVERHEAD: usize = HEADER_SIZE + TIME_SIZE;
pub const ENCODED_SIZE_MAX: usize = OVERHEAD + RECORD_SIZE_MAX;

const ENDS_SEGMENT: u32 = 1 << 31;
const HAS_NEXT: u32 = 1 << 30;
const HAS_PREVIOUS: u32 = 1 << 29;
pub(super) const HAS_TIME: u32 = 1 << 28;
const HAS_HEADERS: u32 = 1 << 27;
const SIZE_MASK: u32 = HAS_HEADERS - 1;

/// One epoch of one log. A record's checksum covers its stamp and LSN, so a record cannot pass for another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Stamp {
    pub log: LogId,
    pub epoch: Epoch,
}

/// Where a record stands among its neighbours. By default it is a batch by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    /// Its batch has earlier records.
    pub has_previous: bool,
    /// Its batch has later records.
    pub has_next: bool,
    pub ends_segment: bool,
}

impl Marks {
    /// Gives each item of a batch its marks.
    pub fn of_batch<T>(items: impl Iterator<Item = T>) -> impl Iterator<Item = (T, Marks)> {
        let (mut items, mut has_previous) = (items.peekable(), false);
        std::iter::from_fn(move || {
            let item = items.next()?;
            let has_previous = std::mem::replace(&mut has_previous, true);
            Some((item, Marks { has_previous, has_next: items.peek().is_some(), ends_segment: false }))
        })
    }
}

#[inline]
pub(super) fn checksum(crc: &mut Crc, stamp: Stamp, lsn: Lsn, word: u32, body: &[u8]) -> u32 {
    let context = [stamp.log.0, stamp.epoch.0, lsn.0, u64::from(word)].map(u64::to_le_bytes);
    crc.of(context.as_flattened(), body)
}

/// How many bytes follow the header of a record that starts with `word`.
#[inline]
pub(super) fn body_size(word: u32) -> usize {
    (word & SIZE_MASK) as usize
}

pub fn encode(stamp: Stamp, lsn: Lsn, content: Content<'_>, marks: Marks, out: &mut Vec<u8>) {
    assert!(content.encoded_size() <= ENCODED_SIZE_MAX);
    let flag = |is_set: bool, bit: u32| if is_set { bit } else { 0 };
    let word = (content.encoded_size() - HEADER_SIZE) as u32
        | flag(marks.ends_segment, ENDS_SEGMENT)
        | flag(marks.has_next, HAS_NEXT)
        | flag(marks.has_previous, HAS_PREVIOUS)
        | flag(content.time != Time::NONE, HAS_TIME)
        | flag(!content.headers.is_empty(), HAS_HEADERS);
    let start = out.len();
    out.put_u64_le(word.into());
    content.encode(out);
    let checksum = checksum(&mut Crc::new(), stamp, lsn, word, &out[start + HEADER_SIZE..]);
    out[start + 4..start + HEADER_SIZE].copy_from_slice(&checksum.to_le_bytes());
}

/// The encoded size of the record that starts `bytes`, if its first four bytes are there. It is not checked.
#[inline]
pub fn claimed_size(bytes: &[u8]) -> Option<usize> {
    Some(HEADER_SIZE + body_size(Input(bytes).u32()?))
}

/// The records that lie back to back in `bytes`, as far as their sizes can be followed.
pub fn records(mut bytes: &[u8]) -> impl Iterator<Item = Record<'_>> + Clone {
    std::iter::from_fn(move || Record::parse(bytes).inspect(|record| bytes = &bytes[record.0.len()..]))
}

/// One whole encoded record, whose checksum may or may not have been checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a>(&'a [u8]);

impl<'a> Record<'a> {
    /// The record that starts `bytes`, if it is all there.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Record<'a>> {
        bytes.get(..claimed_size(bytes).filter(|&size| size <= ENCODED_SIZE_MAX)?).map(Record)
    }

    #[inline]
    fn field(self, at: usize) -> u32 {
        u32::from_le_bytes(std::array::from_fn(|index| self.0[at + index]))
    }

    /// Its size and its flags.
    #[inline]
    pub(super) fn word(self) -> u32 {
        self.field(0)
    }

    pub(super) fn checksum(self) -> u32 {
        self.field(4)
    }

    pub fn encoded(self) -> &'a [u8] {
        self.0
    }

    #[inline]
    fn parse_content(self) -> Option<Content<'a>> {
        Content::decode(&self.0[HEADER_SIZE..], self.word() & HAS_TIME != 0, self.word() & HAS_HEADERS != 0)
    }

    /// It is empty if the record is too short for what its flags announce, which no intact one is.
    #[inline]
    pub fn content(self) -> Content<'a> {
        self.parse_content().unwrap_or_default()
    }

    #[inline]
    pub fn marks(self) -> Marks {
        let has = |bit| self.word() & bit != 0;
        Marks { has_previous: has(HAS_PREVIOUS), has_next: has(HAS_NEXT), ends_segment: has(ENDS_SEGMENT) }
    }

    /// Whether it is long enough for what its flags announce.
    #[inline]
    pub(super) fn is_well_formed(self) -> bool {
        self.parse_content().is_some()
    }

    pub fn is_intact(self, stamp: Stamp, lsn: Lsn) -> bool {
        self.passes(&mut Crc::new(), stamp, lsn)
    }

    #[inline]
    fn passes(self, crc: &mut Crc, stamp: Stamp, lsn: Lsn) -> bool {
        self.checksum() == checksum(crc, stamp, lsn, self.word(), &self.0[HEADER_SIZE..]) && self.is_well_formed()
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
