//! The files that hold a checkpoint.
//!
//! Everything rests on one rule: nothing overwrites or releases a slot that the last durable checkpoint names.

mod image;
mod map;
mod space;
mod superblock;
mod value;

use std::ops::Range;
use std::sync::Arc;

pub use image::{Image, WriteCosts};
pub use map::{MapEntry, Maps, Slot, Slots};
pub use space::{MapChanges, Run, Space};
pub use superblock::{Redo, Superblock};
pub use value::LargeValue;

use crate::codec::{BLOCK, crc32, with_buffer};
use crate::disk::{Disk, NamedFile, names};
use crate::page::PageId;
use crate::{Error, Release, Result};

#[derive(Debug)]
pub struct Storage {
    pub pages: NamedFile,
    pub maps: [NamedFile; 2],
    pub page_size: usize,
    /// It goes into every page's checksum, so that no other database's page passes.
    salt: u32,
    /// Holds the directory's lock.
    _disk: Arc<dyn Disk>,
}

impl Storage {
    pub fn new(disk: Arc<dyn Disk>, pages: NamedFile, superblock: &Superblock) -> Result<Storage> {
        let maps = [NamedFile::open(&*disk, names::MAPS[0])?, NamedFile::open(&*disk, names::MAPS[1])?];
        Ok(Storage { pages, maps, page_size: superblock.page_size, salt: superblock.id as u32, _disk: disk })
    }

    /// What a page takes in the file: `[base 0][delta 0][delta 1][base 1]`, so that a load is always one read.
    pub fn stride(&self) -> usize {
        2 * (self.page_size + BLOCK)
    }

    pub fn offset(&self, id: PageId) -> u64 {
        u64::from(id) * self.stride() as u64
    }

    /// Where a slot lies within its page's stride.
    fn span(&self, slot: Slot) -> Range<usize> {
        let (start, size) = match slot {
            Slot::Base(side) => (usize::from(side) * (self.page_size + 2 * BLOCK), self.page_size),
            Slot::Delta(side) => (self.page_size + usize::from(side) * BLOCK, BLOCK),
        };
        start..start + size
    }

    pub fn map_of(&self, epoch: u64) -> &NamedFile {
        &self.maps[(epoch % 2) as usize]
    }

    /// Reads and verifies the checkpoint's map, in whole blocks.
    pub fn read_map(&self, superblock: &Superblock) -> Result<Vec<u8>> {
        let file = self.map_of(superblock.epoch);
        let mut map = Vec::new();
        file.read_into(0, (superblock.page_count as usize).next_multiple_of(BLOCK), &mut map)?;
        if crc32(&map) != superblock.map_crc {
            return Err(Error::damaged(format!("the file {} has a wrong checksum", file.name())));
        }
        if self.page_capacity()? < superblock.page_count {
            return Err(Error::damaged(format!("the file {} has been cut short", names::PAGES)));
        }
        Ok(map)
    }

    pub fn page_capacity(&self) -> Result<u32> {
        Ok((self.pages.size()? / self.stride() as u64).min((PageId::MAX - 1).into()) as u32)
    }

    /// Makes room for `count` pages, in the maps too. On a full disk it may get part of the way.
    pub fn grow(&self, count: u32) -> Result<()> {
        self.maps.iter().try_for_each(|map| map.grow(u64::from(count).next_multiple_of(BLOCK as u64)))?;
        self.pages.grow(self.offset(count))
    }

    /// Writes free pages in full, as growing does.
    pub fn fill_run(&self, run: Run) -> Result<()> {
        self.pages.fill(self.offset(run.start)..self.offset(run.ids().end), btrlog_io::FILLER)
    }

    pub fn release_slots(&self, id: PageId, slots: Slots, release: Release) -> Result<()> {
        let mut spans: Vec<Range<usize>> = Vec::new();
        for span in slots.iter().map(|slot| self.span(slot)) {
            match spans.last_mut() {
                Some(last) if last.end == span.start => last.end = span.end,
                _ => spans.push(span),
            }
        }
        spans.into_iter().try_for_each(|span| self.release(self.offset(id) + span.start as u64, span.len(), release))
    }

    pub fn release_run(&self, run: Run, release: Release) -> Result<()> {
        self.release(self.offset(run.start), run.count as usize * self.stride(), release)
    }

    fn release(&self, offset: u64, size: usize, release: Release) -> Result<()> {
        match release {
            Release::Keep => Ok(()),
            Release::Zero => self.pages.fill(offset..offset + size as u64, 0),
            Release::Trim => self.pages.trim(offset, size as u64),
        }
    }

    /// Lends a buffer for an [`Image`].
    pub fn with_image_buffer<T>(&self, body: impl FnOnce(&mut [u8]) -> T) -> T {
        with_buffer(self.page_size, body)
    }
}
