//! A record of the log: a run of WAL bytes, and where they belong.
//!
//! A switch of segments fills the rest of one with zeros, so a record holds only their number.

use std::iter;
use std::ops::Range;

use btrlog::{ErrorKind, Record};

use crate::{Error, Position, Result};

const MAGIC: &[u8; 3] = b"wal";
const VERSION: u8 = 2;
/// The most WAL that a record can stand for.
const RUN_SIZE_MAX: u64 = 16 << 20;
/// Zeros are looked for in blocks of this size, so other WAL costs one comparison for each.
const BLOCK_SIZE: usize = 64;
static ZEROS: [u8; 16 << 10] = [0; _];

/// A record that is being made.
#[derive(Debug, Default)]
pub struct Draft {
    record: Vec<u8>,
    /// Where the last piece begins, and the sizes that it begins with.
    piece_at: usize,
    bytes: u32,
    zeros: u32,
}

impl Draft {
    /// Adds the WAL at `start`, which follows any that it has. All together must be at most 16 MiB.
    pub fn push(&mut self, timeline: u32, start: Position, mut wal: &[u8]) {
        if self.record.is_empty() {
            self.record.extend(MAGIC);
            self.record.push(VERSION);
            self.record.extend(timeline.to_le_bytes());
            self.record.extend(start.0.to_le_bytes());
            self.begin_piece();
        }
        while !wal.is_empty() {
            let blocks = wal.as_chunks::<BLOCK_SIZE>().0;
            let is_zero = |block: &[u8; BLOCK_SIZE]| *block == [0; BLOCK_SIZE];
            let first = blocks.iter().position(is_zero);
            let zeros = first.map_or(0, |first| blocks[first..].iter().take_while(|it| is_zero(it)).count());
            let (bytes, rest) = wal.split_at(first.map_or(wal.len(), |first| first * BLOCK_SIZE));
            self.add(bytes, zeros * BLOCK_SIZE);
            wal = &rest[zeros * BLOCK_SIZE..];
        }
    }

    fn begin_piece(&mut self) {
        self.piece_at = self.record.len();
        (self.bytes, self.zeros) = (0, 0);
        self.record.extend([0; 8]);
    }

    fn add(&mut self, bytes: &[u8], zeros: usize) {
        if self.zeros > 0 && !bytes.is_empty() {
            self.begin_piece();
        }
        self.record.extend_from_slice(bytes);
        self.bytes += bytes.len() as u32;
        self.zeros += zeros as u32;
        let sizes = [self.bytes, self.zeros].map(u32::to_le_bytes);
        self.record[self.piece_at..][..8].copy_from_slice(sizes.as_flattened());
    }

    pub fn record(&self) -> &[u8] {
        &self.record
    }

    pub fn clear(&mut self) {
        self.record.clear();
    }
}

/// Bytes, and the number of zeros that follow them.
type Piece<'a> = (&'a [u8], u32);

/// `None` if `body` does not begin with a whole piece.
fn take_piece<'a>(body: &mut &'a [u8]) -> Option<Piece<'a>> {
    let (size, rest) = body.split_first_chunk()?;
    let (zeros, rest) = rest.split_first_chunk()?;
    let (bytes, rest) = rest.split_at_checked(u32::from_le_bytes(*size) as usize)?;
    *body = rest;
    Some((bytes, u32::from_le_bytes(*zeros)))
}

#[derive(Debug)]
pub struct Run<'a> {
    pub timeline: u32,
    pub start: Position,
    pub end: Position,
    /// A record of version 1 has its WAL here, as it is. One of version 2 has it in `pieces`.
    plain: &'a [u8],
    pieces: &'a [u8],
}

impl<'a> Run<'a> {
    pub fn of(record: &Record) -> Result<Run<'_>> {
        Run::parse(record.data()).map_err(|error| error.about(format_args!("record {}", record.lsn())))
    }

    fn parse(record: &[u8]) -> Result<Run<'_>> {
        let foreign = || Error::new(ErrorKind::Corrupt, "it is no WAL: only `btrlog pg stream` may write to this log");
        let (&version, rest) = record.strip_prefix(MAGIC).and_then(<[u8]>::split_first).ok_or_else(foreign)?;
        if !(1..=VERSION).contains(&version) {
            return Err(if version > VERSION { Error::newer("it", version) } else { foreign() });
        }
        let (timeline, rest) = rest.split_first_chunk().ok_or_else(foreign)?;
        let (start, body) = rest.split_first_chunk().ok_or_else(foreign)?;
        let start = Position::new(u64::from_le_bytes(*start)).ok_or_else(foreign)?;
        let (plain, pieces) = body.split_at(if version == 1 { body.len() } else { 0 });
        let (mut size, mut rest) = (plain.len() as u64, pieces);
        while let Some((bytes, zeros)) = take_piece(&mut rest) {
            size += bytes.len() as u64 + u64::from(zeros);
        }
        if !rest.is_empty() || size > RUN_SIZE_MAX {
            return Err(foreign());
        }
        Ok(Run { timeline: u32::from_le_bytes(*timeline), start, end: start + size, plain, pieces })
    }

    /// What it has of the WAL in `range`, in order. No part is empty, and none is allocated.
    pub fn parts(&self, range: Range<Position>) -> impl Iterator<Item = &'a [u8]> {
        let (mut rest, mut next) = (self.pieces, self.start);
        let spelled_out = iter::from_fn(move || take_piece(&mut rest)).flat_map(|(bytes, zeros)| {
            let (whole, left) = (zeros as usize / ZEROS.len(), zeros as usize % ZEROS.len());
            iter::once(bytes).chain(iter::repeat_n(&ZEROS[..], whole)).chain([&ZEROS[..left]])
        });
        iter::once(self.plain).chain(spelled_out).filter_map(move |part| {
            let start = next;
            next = start + part.len() as u64;
            let (from, until) = (range.start.max(start), range.end.min(next));
            (from < until).then(|| &part[(from - start) as usize..(until - start) as usize])
        })
    }
}

#[cfg(test)]
mod tests;
