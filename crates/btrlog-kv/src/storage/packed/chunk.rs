//! The table on the disk: a chain of **chunks**, each of which has some changed entries and names the chunk before.

use super::table::{PLACE_SIZE, Place, Role, Table};
use crate::codec::{put_at, u16_at, u32_at};
use crate::page::PageId;

const LINK_SIZE: usize = PLACE_SIZE + 4;
const ENTRY_HEADER: usize = 7;
pub const ENTRY_SIZE_MAX: usize = ENTRY_HEADER + 3 * PLACE_SIZE;
const ALL_SLOTS: u8 = 0b111;
/// The table is locked while a chunk is filled, so that looks at no more entries than this at a time.
const STEPS_MAX: usize = 8192;

/// A chunk's place and checksum. With the checksum, a chunk that the drive lost cannot pass for an older one.
pub type Link = (Place, u32);

/// Walks through the table, and puts its changes or all of it into chunks.
pub struct Writer {
    next: u64,
    is_whole: bool,
    chunk: Vec<u8>,
    size_max: usize,
}

impl Writer {
    pub fn new(is_whole: bool, size_max: usize) -> Writer {
        Writer { next: 0, is_whole, chunk: vec![0; LINK_SIZE], size_max }
    }

    /// Goes on for a while. Returns true once the chunk is full, or the walk is done.
    pub fn fill(&mut self, table: &mut Table) -> bool {
        for _ in 0..STEPS_MAX {
            if !self.is_whole {
                self.next = table.skip_unchanged(self.next);
            }
            if self.is_done(table) || self.chunk.len() + ENTRY_SIZE_MAX > self.size_max {
                return true;
            }
            let id = self.next as PageId;
            self.next += 1;
            match table.take_changed(id) {
                _ if self.is_whole && table.get(id).public().role() != Role::Free => self.push(id, table, ALL_SLOTS),
                slots if !self.is_whole && slots != 0 => self.push(id, table, slots),
                _ => {}
            }
        }
        false
    }

    pub fn is_done(&self, table: &Table) -> bool {
        self.next >= table.end()
    }

    fn push(&mut self, id: PageId, table: &Table, slots: u8) {
        let entry = table.get(id).public();
        let present = || (0..3).filter(|&slot| slots >> slot & 1 == 1 && entry.places[slot].exists());
        self.chunk.extend(id.to_le_bytes());
        self.chunk.push(present().fold(slots, |bits, slot| bits | 8 << slot));
        self.chunk.extend(entry.mark.to_le_bytes());
        self.chunk.extend(present().flat_map(|slot| entry.places[slot].encode()));
    }

    /// Takes the chunk, unless it is empty.
    pub fn take(&mut self, (place, checksum): Link) -> Option<Vec<u8>> {
        put_at(&mut self.chunk, 0, &place.encode());
        put_at(&mut self.chunk, PLACE_SIZE, &checksum.to_le_bytes());
        (self.chunk.len() > LINK_SIZE).then(|| std::mem::replace(&mut self.chunk, vec![0; LINK_SIZE]))
    }
}

/// Adds what a chunk has and no later one had, and returns the link to the one before. What has been seen is noted as
/// the table's changes.
pub fn read(mut chunk: &[u8], page_count: u32, table: &mut Table) -> Option<Link> {
    let link = chunk.split_off(..LINK_SIZE)?;
    while !chunk.is_empty() {
        let header = chunk.split_off(..ENTRY_HEADER)?;
        let id = Some(u32_at(header, 0)).filter(|&id| id < page_count)?;
        let (slots, present) = (header[4] & ALL_SLOTS, header[4] >> 3);
        let seen = table.note_changed(id, slots);
        let mut entry = table.get(id);
        if seen == 0 {
            entry.mark = u16_at(header, 5) as u16;
        }
        for slot in (0..3).filter(|slot| present >> slot & 1 == 1) {
            let place = Place::decode(chunk.split_off(..PLACE_SIZE)?);
            if seen >> slot & 1 == 0 {
                entry.places[slot] = place;
            }
        }
        table.put(id, entry);
    }
    Some((Place::decode(link), u32_at(link, PLACE_SIZE)))
}
