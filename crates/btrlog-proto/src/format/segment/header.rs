//! What an object says about itself: which epochs its records are of, and where its blocks lie.

use std::ops::Range;
use std::sync::Arc;

use bytes::{BufMut, Bytes};

use super::batch::{Batch, damaged};
use super::columns;
use crate::format::codec::{self, Input};
use crate::format::record::{self, ENCODED_SIZE_MAX, Stamp};
use crate::limits::OBJECT_SIZE_MAX;
use crate::{Epoch, LogId, Lsn, Result, Time};

const TAG: [u8; 4] = *b"bLS\x02";
const TAG_1: [u8; 4] = *b"bLS\x01";
const FIXED_SIZE: usize = 28;
/// Every version counts the rest of its header in rows, so that an older one can tell it from damage.
const ROW_SIZE: usize = 24;
/// More than the largest merge needs. Each takes far more memory than bytes.
const ROWS_MAX: u32 = 1 << 20;

#[derive(Clone, Debug)]
pub struct Header {
    pub version: u8,
    pub log: LogId,
    pub lsns: Range<Lsn>,
    pub sections: Vec<Extent>,
    /// In version 1, each section is a block.
    pub blocks: Vec<Block>,
    /// The size of the whole object.
    pub size: u64,
    /// Whether the tag and the checksum are right. If not, any field may be wrong.
    pub is_intact: bool,
}

/// The records of one epoch.
#[derive(Clone, Debug)]
pub struct Extent {
    pub epoch: Epoch,
    pub lsns: Range<Lsn>,
}

/// Records that can be read without the rest of the object.
#[derive(Clone, Debug)]
pub struct Block {
    pub lsns: Range<Lsn>,
    /// Where it lies in the object.
    pub bytes: Range<u64>,
    /// The size of its encoded records. If it takes less, it is compressed.
    pub records_size: u64,
    /// Of its bytes, if it is compressed.
    pub checksum: u32,
    /// That of its last record.
    pub time: Time,
}

impl Block {
    pub fn is_compressed(&self) -> bool {
        self.bytes.end - self.bytes.start < self.records_size
    }
}

fn count(lsns: &Range<Lsn>) -> u64 {
    lsns.end.0 - lsns.start.0
}

/// The next `count` records, from `next` on.
fn advance(next: &mut Lsn, count: u64) -> Option<Range<Lsn>> {
    let end = Some(*next + count).filter(|&end| end <= Lsn::MAX)?;
    Some(std::mem::replace(next, end)..end)
}

/// What a header takes at most in any version.
pub(super) fn size_max(sections: usize, blocks: usize) -> usize {
    FIXED_SIZE + ROW_SIZE * (1 + sections + blocks)
}

/// Only the sizes of the blocks' `bytes` count.
pub(super) fn encode(log: LogId, first: Lsn, sections: &[(Epoch, u64)], blocks: &[Block]) -> Bytes {
    let rows = (8 + 12 * sections.len() + 24 * blocks.len()).div_ceil(ROW_SIZE);
    let mut header = Vec::with_capacity(FIXED_SIZE + ROW_SIZE * rows);
    header.put_slice(&TAG);
    header.put_u32_le(0);
    header.put_u32_le(rows as u32);
    header.put_u64_le(log.0);
    header.put_u64_le(first.0);
    header.put_u32_le(sections.len() as u32);
    header.put_u32_le(blocks.len() as u32);
    for (epoch, count) in sections {
        header.put_u64_le(epoch.0);
        header.put_u32_le(*count as u32);
    }
    for block in blocks {
        header.put_u32_le(count(&block.lsns) as u32);
        header.put_u32_le(block.records_size as u32);
        header.put_u32_le((block.bytes.end - block.bytes.start) as u32);
        header.put_u32_le(block.checksum);
        header.put_u64_le(block.time.0);
    }
    header.resize(FIXED_SIZE + ROW_SIZE * rows, 0);
    codec::write_checksum(&mut header);
    header.into()
}

/// `start` is any part of an object from its first byte on.
impl Header {
    /// It is not checked.
    pub fn claimed_size(start: &[u8]) -> Option<usize> {
        let rows = Input(start.get(codec::CHECKED_FROM..)?).u32()? as usize;
        rows.checked_mul(ROW_SIZE)?.checked_add(FIXED_SIZE)
    }

    fn bytes(start: &[u8]) -> Option<&[u8]> {
        start.get(..Header::claimed_size(start)?)
    }

    /// Whether it is a segment of any version, even one with a damaged tag.
    pub fn is_recognised(start: &[u8]) -> bool {
        let was_tagged = |bytes| codec::was_tagged(bytes, TAG) || codec::was_tagged(bytes, TAG_1);
        start.starts_with(&TAG[..3]) || Header::bytes(start).is_some_and(was_tagged)
    }

    pub(crate) fn newer_version(start: &[u8]) -> Option<u8> {
        codec::newer_version(Header::bytes(start)?, TAG)
    }

    /// `None` if it is cut short or out of range.
    pub fn parse(start: &[u8]) -> Option<Header> {
        let bytes = Header::bytes(start)?;
        let is_first = codec::was_tagged(bytes, TAG_1) || bytes.starts_with(&TAG_1) && !codec::was_tagged(bytes, TAG);
        let tag = if is_first { TAG_1 } else { TAG };
        let mut input = Input(&bytes[codec::CHECKED_FROM..]);
        let rows = input.u32().filter(|&rows| rows <= ROWS_MAX)?;
        let log = LogId(input.u64()?);
        let first = input.record_lsn()?;
        let mut header = Header {
            version: tag[3],
            log,
            lsns: first..first,
            sections: Vec::new(),
            blocks: Vec::new(),
            size: bytes.len() as u64,
            is_intact: bytes.starts_with(&tag) && codec::checked(bytes).is_some(),
        };
        if is_first { header.parse_version_1(input, rows) } else { header.parse_version_2(input) }?;
        Some(header)
    }

    fn parse_version_1(&mut self, mut input: Input<'_>, rows: u32) -> Option<()> {
        for _ in 0..rows {
            let epoch = Epoch(input.u64()?);
            let lsns = advance(&mut self.lsns.end, input.lsn()?.0)?;
            let records_size = input.u64()?;
            let bytes = self.size..self.size.checked_add(records_size)?;
            self.size = bytes.end;
            self.sections.push(Extent { epoch, lsns: lsns.clone() });
            self.blocks.push(Block { lsns, bytes, records_size, checksum: 0, time: Time::NONE });
        }
        Some(())
    }

    fn parse_version_2(&mut self, mut input: Input<'_>) -> Option<()> {
        let (sections, blocks) = (input.u32()?, input.u32()?);
        for _ in 0..sections {
            let epoch = Epoch(input.u64()?);
            self.sections.push(Extent { epoch, lsns: advance(&mut self.lsns.end, input.u32()?.into())? });
        }
        let mut next = self.lsns.start;
        for _ in 0..blocks {
            let lsns = advance(&mut next, input.u32()?.into())?;
            let (records_size, size) = (u64::from(input.u32()?), u64::from(input.u32()?));
            let bytes = self.size..self.size + size;
            let block = Block { lsns, bytes, records_size, checksum: input.u32()?, time: Time(input.u64()?) };
            // These bound what a reader allocates, whoever wrote the object.
            let is_bounded = !block.is_compressed() || records_size <= ENCODED_SIZE_MAX as u64;
            let has_room = (1..=records_size / record::HEADER_SIZE as u64).contains(&count(&block.lsns));
            self.size = block.bytes.end;
            self.blocks.push((is_bounded && has_room && size <= records_size).then_some(block)?);
        }
        (next == self.lsns.end && self.records_size() <= OBJECT_SIZE_MAX).then_some(())
    }

    /// What its records take once they are inflated.
    pub fn records_size(&self) -> u64 {
        self.blocks.iter().map(|block| block.records_size).sum()
    }

    /// The places among the blocks of those that have any of these records.
    pub fn blocks_with(&self, lsns: &Range<Lsn>) -> Range<usize> {
        let first = self.blocks.partition_point(|block| block.lsns.end <= lsns.start);
        first..self.blocks.partition_point(|block| block.lsns.start < lsns.end).max(first)
    }

    /// Inflates a block if it is compressed, and returns a batch for each epoch in it. `stored` is its bytes, and
    /// `source` names the object.
    pub fn batches(&self, block: &Block, stored: Bytes, source: &Arc<str>) -> Result<Vec<Batch>> {
        let sections = &self.sections[self.sections.partition_point(|it| it.lsns.end <= block.lsns.start)..];
        let sections = sections.iter().take_while(|it| it.lsns.start < block.lsns.end).map(|it| {
            let lsns = it.lsns.start.max(block.lsns.start)..it.lsns.end.min(block.lsns.end);
            (Stamp { log: self.log, epoch: it.epoch }, lsns)
        });
        let mut records = if !block.is_compressed() {
            Ok(stored)
        } else if crc_fast::crc32_iscsi(&stored) != block.checksum {
            Err("a block's checksum is wrong")
        } else {
            let places =
                sections.clone().flat_map(|(stamp, lsns)| (lsns.start.0..lsns.end.0).map(move |it| (stamp, Lsn(it))));
            columns::inflate(&stored, places, count(&block.lsns) as usize, block.records_size as usize).map(Bytes::from)
        }
        .map_err(|problem| damaged(format_args!("{source} ({problem})"), block.lsns.clone()))?;
        let batch = |(stamp, lsns): (Stamp, Range<Lsn>)| {
            // A wrong size fails the check of its record, and of all later ones.
            let size = match lsns.end < block.lsns.end {
                true => record::records(&records).take(count(&lsns) as usize).map(|it| it.encoded().len()).sum(),
                false => records.len(),
            };
            Batch::new(stamp, lsns, records.split_to(size), source.clone()).checked(block.is_compressed())
        };
        Ok(sections.map(batch).collect())
    }
}
