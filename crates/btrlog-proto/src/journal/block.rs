//! The journal's blocks, and where they lie.

use bytes::BufMut;

use crate::Nonce;
use crate::format::codec::{self, Input};

pub const BLOCK_SIZE: usize = 4096;
/// The two witnesses.
pub const HEAD_SIZE: usize = 2 * BLOCK_SIZE;
const HEADER_SIZE: usize = 52;
pub(super) const PAYLOAD_SIZE: usize = BLOCK_SIZE - HEADER_SIZE;
const TAGS: [[u8; 4]; 2] = [*b"bLJ\x02", *b"bLM\x02"];
/// Keeps arithmetic on sequence numbers from overflowing.
const SEQUENCE_MAX: u64 = 1 << 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// Drawn at formatting, so that no block of an earlier journal on this disk passes for one of ours.
    pub nonce: Nonce,
    /// The number of blocks in the ring.
    pub blocks: u64,
}

impl Geometry {
    pub fn new(nonce: Nonce, size: u64) -> Geometry {
        Geometry { nonce, blocks: (size - HEAD_SIZE as u64) / BLOCK_SIZE as u64 }
    }

    /// Region `index` of a journal that `count` threads share, and the offset at which it starts.
    pub fn region(nonce: Nonce, size: u64, count: usize, index: usize) -> (u64, Geometry) {
        let geometry =
            Geometry::new(Nonce(nonce.0.wrapping_add(index as u64)), Geometry::scratch_offset(size) / count as u64);
        (geometry.size() * index as u64, geometry)
    }

    /// A journal's last block belongs to no region. It is for timing writes.
    pub fn scratch_offset(size: u64) -> u64 {
        (size / BLOCK_SIZE as u64 - 1) * BLOCK_SIZE as u64
    }

    pub fn size(&self) -> u64 {
        HEAD_SIZE as u64 + self.blocks * BLOCK_SIZE as u64
    }

    /// Where a ring block lies within its region.
    pub fn offset(&self, sequence: u64) -> u64 {
        HEAD_SIZE as u64 + sequence % self.blocks * BLOCK_SIZE as u64
    }

    pub(super) fn blocks_before_wrap(&self, sequence: u64) -> u64 {
        self.blocks - sequence % self.blocks
    }

    pub(super) fn witness_offset(count: u64) -> u64 {
        count % 2 * BLOCK_SIZE as u64
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Ring,
    Witness,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    pub kind: Kind,
    pub journal: Nonce,
    /// Witnesses are counted separately.
    pub sequence: u64,
    pub generation: u64,
    /// Every ring block below this was durable before this one was written.
    pub durable: u64,
    pub checkpoint: u64,
    /// How many bytes of the payload belong to an entry that began in an earlier block.
    pub continued: usize,
}

impl Header {
    /// Completes a block that has its payload in place.
    pub fn write(&self, payload_size: usize, block: &mut [u8]) {
        let mut out = &mut *block;
        out.put_slice(&TAGS[self.kind as usize]);
        out.put_u32_le(0);
        out.put_u16_le(payload_size as u16);
        out.put_u16_le(self.continued as u16);
        for word in [self.journal.0, self.sequence, self.generation, self.durable, self.checkpoint] {
            out.put_u64_le(word);
        }
        out[payload_size..].fill(0);
        codec::write_checksum(&mut block[..HEADER_SIZE + payload_size]);
    }

    pub fn read(block: &[u8]) -> Option<(Header, &[u8])> {
        // Version 1 has the same blocks, and fewer kinds of entry.
        let is_tagged =
            |tag: &[u8; 4]| block.starts_with(&tag[..3]) && block.get(3).is_some_and(|it| (1..=tag[3]).contains(it));
        let kind = [Kind::Ring, Kind::Witness][TAGS.iter().position(is_tagged)?];
        let mut input = codec::checked(checked_part(block)?)?;
        let size = usize::from(input.u16()?);
        let continued = usize::from(input.u16()?);
        let journal = Nonce(input.u64()?);
        let mut number = || input.u64().filter(|&number| number < SEQUENCE_MAX);
        let sequence = number()?;
        let generation = number()?;
        let durable = number()?;
        let checkpoint = number()?;
        let header = Header { kind, journal, sequence, generation, durable, checkpoint, continued };
        (continued <= size && checkpoint <= durable).then_some((header, input.0))
    }
}

/// What the checksum covers, in every version.
fn checked_part(block: &[u8]) -> Option<&[u8]> {
    block.get(..HEADER_SIZE + usize::from(Input(block.get(codec::CHECKED_FROM..)?).u16()?))
}

/// Where an intact block says that it belongs.
#[derive(Clone, Copy, Debug)]
pub struct Label {
    /// The nonce of its region.
    pub nonce: Nonce,
    pub is_witness: bool,
    pub sequence: u64,
    /// Every ring block below this had been written.
    pub durable: u64,
}

impl Label {
    pub fn read(block: &[u8]) -> Option<Label> {
        let (Header { kind, journal, sequence, durable, .. }, _) = Header::read(block)?;
        Some(Label { nonce: journal, is_witness: kind == Kind::Witness, sequence, durable })
    }
}

/// Whether `bytes` start like a block, intact or not.
pub fn has_magic(bytes: &[u8]) -> bool {
    TAGS.iter().any(|tag| bytes.starts_with(&tag[..3]))
}

/// The version of the first of these blocks that is intact, and newer than this code.
pub fn newer_version(blocks: &[u8]) -> Option<u8> {
    let version = |block| TAGS.iter().find_map(|tag| codec::newer_version(checked_part(block)?, *tag));
    blocks.chunks_exact(BLOCK_SIZE).find_map(version)
}

/// Fills the first [`HEAD_SIZE`] bytes of a new journal.
pub fn format(journal: Nonce, head: &mut [u8]) {
    for (sequence, block) in (0..2).zip(head.chunks_exact_mut(BLOCK_SIZE)) {
        Header { kind: Kind::Witness, journal, sequence, generation: 0, durable: 0, checkpoint: 0, continued: 0 }
            .write(0, block);
    }
}

/// Whether these are the first [`HEAD_SIZE`] bytes of that journal.
pub fn is_head(journal: Nonce, head: &[u8]) -> bool {
    let mut headers = head.chunks_exact(BLOCK_SIZE).filter_map(Header::read);
    headers.any(|(header, _)| header.kind == Kind::Witness && header.journal == journal)
}

/// Which journal these blocks belong to, if any.
pub fn owner(blocks: &[u8]) -> Option<Nonce> {
    blocks.chunks_exact(BLOCK_SIZE).find_map(|block| Some(Header::read(block)?.0.journal))
}
