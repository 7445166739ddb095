//! Reading a journal back, and telling a torn write from damage.
//!
//! The first pass reads every block for the newest checkpoint and the highest claim of durability. The second
//! replays from the checkpoint, and judges each block that is not what it should be:
//!
//! | The block is                          | It is     | Recovery                                            |
//! |---------------------------------------|-----------|-----------------------------------------------------|
//! | older than the node's identity        | forgiven  | skips it                                            |
//! | below some block's claim of durability | damaged  | skips it; the node must take a new identity         |
//! | anything else                         | torn      | ends there: nothing from there on was acknowledged  |
//!
//! Having no witness at all is damage too, since only one of the two is ever being written. A block of a newer
//! version is none of these: nothing may be concluded from a journal that has one.

use std::ops::Range;

use super::Journal;
use super::block::{self, BLOCK_SIZE, Geometry, HEAD_SIZE, Header, Kind};
use super::entry::{self, Entry};
use crate::format::record;
use crate::rules::Rule;
use crate::{Instant, RangeSet};

/// Further runs of damaged blocks are only counted.
const DAMAGED_RANGES_MAX: usize = 100;

#[derive(Debug)]
pub struct Recovered {
    pub journal: Journal,
    /// Something that may have been acknowledged is unreadable. Before it serves, the node must durably take a new
    /// identity that trusts the journal from [`Journal::head`] on.
    pub is_damaged: bool,
    /// The version of a block that a newer btrlog wrote. If there is one, all else here is void, and the journal must
    /// be left as it is.
    pub newer_version: Option<u8>,
    pub findings: Findings,
}

/// What recovery met, for people to read. Blocks are given by their sequence numbers.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// How many of the two witnesses are intact.
    pub witnesses: u8,
    pub replayed: Range<u64>,
    /// Blocks that are still needed lie more than a lap behind the newest.
    pub is_overrun: bool,
    pub damaged: RangeSet<u64>,
    pub damaged_count: u64,
    pub forgiven_count: u64,
    /// The blocks from the first torn one to the last intact one behind it. Empty if there is no such intact one.
    pub torn: Range<u64>,
}

#[derive(Debug)]
enum Pass {
    Survey { offset: u64 },
    Replay { next: u64 },
}

#[derive(Debug)]
pub struct Recovery {
    geometry: Geometry,
    trusted_from: u64,
    pass: Pass,
    witness_count: Option<u64>,
    checkpoint: u64,
    durable: u64,
    /// No block from here on is worth reading.
    end: u64,
    /// The latest generation seen anywhere, and a block from which on no earlier one counts.
    newest: (u64, u64),
    /// The generation of the last block that was replayed.
    generation: u64,
    /// The start of an entry that goes on in the next block, and the block in which it began.
    partial: Option<(Vec<u8>, u64)>,
    is_damaged: bool,
    newer_version: Option<u8>,
    findings: Findings,
}

impl Recovery {
    /// Blocks below `trusted_from` were written under an earlier identity.
    pub fn new(geometry: Geometry, trusted_from: u64) -> Recovery {
        Recovery {
            geometry,
            trusted_from,
            pass: Pass::Survey { offset: 0 },
            witness_count: None,
            checkpoint: 0,
            durable: 0,
            end: trusted_from,
            newest: (0, 0),
            generation: 0,
            partial: None,
            is_damaged: false,
            newer_version: None,
            findings: Findings::default(),
        }
    }

    /// The offset and size of the next read, at most `size_max` bytes, or `None` when it is time to finish.
    pub fn poll_read(&self, size_max: usize) -> Option<(u64, usize)> {
        let (offset, size) = match self.pass {
            Pass::Survey { offset } => (offset, self.geometry.size() - offset),
            Pass::Replay { next } => {
                let count = self.end.saturating_sub(next).min(self.geometry.blocks_before_wrap(next));
                (self.geometry.offset(next), count * BLOCK_SIZE as u64)
            }
        };
        (size > 0).then(|| (offset, size.min((size_max - size_max % BLOCK_SIZE) as u64) as usize))
    }

    /// `replay` gets each entry, with the block in which it starts.
    pub fn handle_read(&mut self, bytes: &[u8], mut replay: impl FnMut(Entry<'_>, u64)) {
        self.newer_version = self.newer_version.or_else(|| block::newer_version(bytes));
        for block in bytes.chunks_exact(BLOCK_SIZE) {
            let block = Header::read(block).filter(|(header, _)| header.journal == self.geometry.nonce);
            match self.pass {
                Pass::Survey { offset } => self.survey(offset, block.map(|(header, _)| header)),
                Pass::Replay { next } if next < self.end => {
                    self.pass = Pass::Replay { next: next + 1 };
                    self.replay(next, block, &mut replay);
                }
                Pass::Replay { .. } => {}
            }
        }
    }

    fn survey(&mut self, offset: u64, header: Option<Header>) {
        if let Some(header) = header {
            match header.kind {
                Kind::Witness if offset < HEAD_SIZE as u64 => {
                    self.witness_count = self.witness_count.max(Some(header.sequence));
                    self.findings.witnesses += 1;
                }
                Kind::Witness => {}
                Kind::Ring => self.end = self.end.max(header.sequence + 1),
            }
            self.checkpoint = self.checkpoint.max(header.checkpoint);
            self.durable = self.durable.max(header.durable);
            self.newest = self.newest.max((header.generation, header.durable));
        }
        self.pass = Pass::Survey { offset: offset + BLOCK_SIZE as u64 };
        if offset + BLOCK_SIZE as u64 == self.geometry.size() {
            self.end = self.end.max(self.durable);
            let oldest = self.end.saturating_sub(self.geometry.blocks);
            self.findings.is_overrun = oldest > self.checkpoint.max(self.trusted_from);
            self.is_damaged = self.witness_count.is_none() || self.findings.is_overrun;
            self.checkpoint = self.checkpoint.max(oldest);
            self.pass = Pass::Replay { next: self.checkpoint };
        }
    }

    fn replay(&mut self, sequence: u64, block: Option<(Header, &[u8])>, replay: &mut impl FnMut(Entry<'_>, u64)) {
        let is_forgiven = sequence < self.trusted_from;
        let generation_min = if sequence >= self.newest.1 { self.newest.0 } else { self.generation };
        let is_next = |header: &Header| {
            header.kind == Kind::Ring && header.sequence == sequence && header.generation >= generation_min
        };
        match block.filter(|(header, _)| is_next(header)) {
            Some((header, payload)) => {
                self.generation = header.generation;
                if !self.parse(sequence, payload.split_at(header.continued), replay) {
                    self.lose(sequence);
                }
            }
            None if is_forgiven || (sequence < self.durable && Rule::DamageIsNotTear.holds()) || self.is_damaged => {
                self.partial = None;
                self.lose(sequence);
            }
            None => (self.findings.torn, self.end) = (sequence..self.end, sequence),
        }
    }

    fn lose(&mut self, sequence: u64) {
        if sequence < self.trusted_from {
            self.findings.forgiven_count += 1;
            return;
        }
        self.is_damaged = true;
        self.findings.damaged_count += 1;
        if self.findings.damaged.ranges().len() < DAMAGED_RANGES_MAX {
            self.findings.damaged.insert(sequence..sequence + 1);
        }
    }

    /// Returns false if an entry makes no sense.
    fn parse(
        &mut self,
        sequence: u64,
        (continued, mut rest): (&[u8], &[u8]),
        replay: &mut impl FnMut(Entry<'_>, u64),
    ) -> bool {
        let mut is_sound = true;
        let mut emit = |bytes: &[u8], block| match Entry::decode(bytes) {
            Some(entry) => replay(entry, block),
            None => is_sound = false,
        };
        // With nothing to continue it, a partial entry was cut short by a crash.
        if let Some((mut bytes, block)) = self.partial.take().filter(|_| !continued.is_empty()) {
            bytes.extend_from_slice(continued);
            match entry::encoded_size(&bytes) {
                Some(size) if size > Entry::RECORDS_SIZE + record::ENCODED_SIZE_MAX || size < bytes.len() => {
                    return false;
                }
                Some(size) if size == bytes.len() => emit(&bytes, block),
                _ => self.partial = Some((bytes, block)),
            }
        }
        while let Some(bytes) = entry::encoded_size(rest).and_then(|size| rest.split_off(..size)) {
            emit(bytes, sequence);
        }
        if !rest.is_empty() {
            self.partial = Some((rest.to_vec(), sequence));
        }
        is_sound
    }

    pub fn finish(self) -> Recovered {
        let trusted_from = if self.is_damaged { self.end } else { self.trusted_from };
        // Damage can make the ring look full. Giving up the oldest remains leaves room to reclaim the rest.
        let spare = (self.geometry.blocks / 128).max(4);
        let checkpoint = self.checkpoint.max(trusted_from.min((self.end + spare).saturating_sub(self.geometry.blocks)));
        let journal = Journal {
            generation: self.newest.0 + 1,
            checkpoint,
            reusable: checkpoint,
            witness_count: self.witness_count.unwrap_or(0),
            // What was replayed is about to be acknowledged, so it must not look torn if it is damaged later.
            witness_at: Some((Instant(0), Instant(0))),
            ..Journal::at(self.geometry, self.end)
        };
        let findings = Findings { replayed: self.checkpoint..self.end, ..self.findings };
        Recovered { journal, is_damaged: self.is_damaged, newer_version: self.newer_version, findings }
    }
}
