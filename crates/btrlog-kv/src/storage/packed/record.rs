//! A record: its checksum, page, size and form, and then its payload.

use super::table::{ALIGNMENT, Slot};
use crate::codec::{crc32, put_at, u16_at, u32_at};
use crate::page::PageId;

pub const HEADER_SIZE: usize = 11;
const COMPRESSED: u8 = 4;
/// The page number of the table's chunks.
pub const TABLE: PageId = PageId::MAX;

/// What a record takes in a segment.
pub fn footprint(payload_size: usize) -> usize {
    (HEADER_SIZE + payload_size).next_multiple_of(ALIGNMENT)
}

/// Puts `bytes` into `buffer`, compressed if that makes them shorter. Returns their size there, and whether it did.
pub fn compress(bytes: &[u8], buffer: &mut [u8]) -> (usize, bool) {
    let compressed = lz4_flex::block::compress(bytes);
    let is_compressed = compressed.len() < bytes.len();
    let payload = if is_compressed { &compressed } else { bytes };
    put_at(buffer, 0, payload);
    (payload.len(), is_compressed)
}

/// A record that has no place yet.
pub struct Draft(Vec<u8>);

impl Draft {
    pub fn new(id: PageId, slot: Slot, payload: &[u8], is_compressed: bool) -> Draft {
        let mut bytes = vec![0; footprint(payload.len())];
        put_at(&mut bytes, 4, &id.to_le_bytes());
        put_at(&mut bytes, 8, &(payload.len() as u16).to_le_bytes());
        bytes[10] = slot as u8 | if is_compressed { COMPRESSED } else { 0 };
        put_at(&mut bytes, HEADER_SIZE, payload);
        let checksum = crc32(&bytes[4..]);
        put_at(&mut bytes, 0, &checksum.to_le_bytes());
        Draft(bytes)
    }

    /// Compresses `bytes` into a base.
    pub fn of(id: PageId, bytes: &[u8]) -> Draft {
        let mut payload = vec![0; bytes.len()];
        let (size, is_compressed) = compress(bytes, &mut payload);
        Draft::new(id, Slot::Base, &payload[..size], is_compressed)
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// Appends it as it must be at `offset`.
    pub fn append_to(&self, output: &mut Vec<u8>, salt: u32, offset: u64) {
        output.extend((u32_at(&self.0, 0) ^ seal(salt, offset)).to_le_bytes());
        output.extend_from_slice(&self.0[4..]);
    }
}

/// With this in its checksum, a record passes in no other place or database, and no value can pose as one.
fn seal(salt: u32, offset: u64) -> u32 {
    salt ^ offset as u32 ^ (offset >> 32) as u32
}

/// A record whose checksum is right.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub id: PageId,
    pub slot: Slot,
    payload: &'a [u8],
    is_compressed: bool,
}

impl<'a> Record<'a> {
    /// Finds the record at the start of `bytes`, which were read from `offset`.
    pub fn parse(bytes: &'a [u8], salt: u32, offset: u64) -> Option<Record<'a>> {
        let size = u16_at(bytes.get(..HEADER_SIZE)?, 8);
        let bytes = bytes.get(..footprint(size))?;
        let slot = *[Slot::Base, Slot::Long, Slot::Short].get(usize::from(bytes[10] & !COMPRESSED))?;
        (u32_at(bytes, 0) == crc32(&bytes[4..]) ^ seal(salt, offset)).then(|| Record {
            id: u32_at(bytes, 4),
            slot,
            payload: &bytes[HEADER_SIZE..][..size],
            is_compressed: bytes[10] & COMPRESSED != 0,
        })
    }

    pub fn size(self) -> usize {
        footprint(self.payload.len())
    }

    pub fn to_draft(self) -> Draft {
        Draft::new(self.id, self.slot, self.payload, self.is_compressed)
    }

    /// Puts its contents at the start of `output`, and returns their size.
    pub fn inflate(self, output: &mut [u8]) -> Option<usize> {
        if self.is_compressed {
            return lz4_flex::block::decompress_into(self.payload, output).ok();
        }
        output.get_mut(..self.payload.len())?.copy_from_slice(self.payload);
        Some(self.payload.len())
    }
}
