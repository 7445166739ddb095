//! The file of pages, and the two files of the map.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;

use super::map::{Maps, Slot, Slots};
use crate::codec::{BLOCK, crc32};
use crate::disk::{Disk, NamedFile, names};
use crate::error::Health;
use crate::page::PageId;
use crate::storage::space::{Kind, MapChanges, Run, Space};
use crate::storage::superblock::{Index, Superblock};
use crate::storage::value::stride;
use crate::{Error, Options, Policy, Release, Result};

#[derive(Debug)]
pub struct Sparse {
    pub pages: NamedFile,
    map_files: [NamedFile; 2],
    pub(super) maps: Mutex<Maps>,
    /// The epoch of the next checkpoint, which every write is stamped with.
    pub(super) epoch: AtomicU64,
    opened_page_count: u32,
    pub(super) page_size: usize,
    /// It goes into every page's checksum, so that no other database's page passes.
    pub(super) salt: u32,
    policy: Policy,
    avoids_deltas: AtomicBool,
    pub release: Release,
    health: Arc<Health>,
}

impl Sparse {
    pub fn open(disk: &dyn Disk, superblock: &Superblock, options: &Options, health: Arc<Health>) -> Result<Sparse> {
        let sparse = Sparse {
            pages: NamedFile::open(disk, names::PAGES)?,
            map_files: [NamedFile::open(disk, names::MAPS[0])?, NamedFile::open(disk, names::MAPS[1])?],
            maps: Mutex::default(),
            epoch: (superblock.epoch + 1).into(),
            opened_page_count: superblock.page_count,
            page_size: superblock.page_size,
            salt: superblock.id as u32,
            policy: options.policy.unwrap_or_default(),
            avoids_deltas: false.into(),
            release: options.release.unwrap_or_default(),
            health,
        };
        *sparse.maps.lock() = Maps::new(sparse.read_map(superblock)?);
        Ok(sparse)
    }

    /// What a page takes in the file: `[base 0][delta 0][delta 1][base 1]`, so that a load is always one read.
    pub fn stride(&self) -> usize {
        stride(self.page_size)
    }

    pub fn offset(&self, id: PageId) -> u64 {
        u64::from(id) * self.stride() as u64
    }

    /// Where a slot lies within its page's stride.
    pub(super) fn span(&self, slot: Slot) -> Range<usize> {
        let (start, size) = match slot {
            Slot::Base(side) => (usize::from(side) * (self.page_size + 2 * BLOCK), self.page_size),
            Slot::Delta(side) => (self.page_size + usize::from(side) * BLOCK, BLOCK),
        };
        start..start + size
    }

    pub fn size(&self) -> u64 {
        self.pages.size().unwrap_or_default()
    }

    pub fn avoid_deltas(&self, should_avoid: bool) {
        self.avoids_deltas.store(should_avoid, Relaxed);
    }

    pub(super) fn policy(&self) -> Policy {
        if self.avoids_deltas.load(Relaxed) { Policy::FullPage } else { self.policy }
    }

    fn map_of(&self, epoch: u64) -> &NamedFile {
        &self.map_files[(epoch % 2) as usize]
    }

    /// Reads and verifies the checkpoint's map, in whole blocks.
    pub fn read_map(&self, superblock: &Superblock) -> Result<Vec<u8>> {
        let file = self.map_of(superblock.epoch);
        let mut map = Vec::new();
        file.read_into(0, (superblock.page_count as usize).next_multiple_of(BLOCK), &mut map)?;
        if superblock.index != (Index::Sparse { map_crc: crc32(&map) }) {
            return Err(Error::damaged(format!("the file {} has a wrong checksum", file.name())));
        }
        if self.page_capacity()? < superblock.page_count {
            return Err(Error::damaged(format!("the file {} has been cut short", names::PAGES)));
        }
        Ok(map)
    }

    pub fn space(&self) -> Space {
        let maps = self.maps.lock();
        Space::new(self.opened_page_count, |id| maps.committed(id).kind())
    }

    pub fn kind(&self, id: PageId) -> Kind {
        self.maps.lock().working(id).kind()
    }

    pub fn committed_kind(&self, id: PageId) -> Kind {
        self.maps.lock().committed(id).kind()
    }

    pub fn page_capacity(&self) -> Result<u32> {
        Ok((self.pages.size()? / self.stride() as u64).min((PageId::MAX - 1).into()) as u32)
    }

    /// Takes over the room that the file has beyond the checkpoint.
    pub fn confirm_growth(&self) -> Result<()> {
        self.pages.confirm_growth(self.offset(self.opened_page_count), |_| true)?;
        // A crash may have kept the pages' growth and lost the maps'.
        self.grow(self.page_capacity()?)
    }

    pub fn grow(&self, count: u32) -> Result<()> {
        self.map_files.iter().try_for_each(|map| map.grow(u64::from(count).next_multiple_of(BLOCK as u64)))?;
        let grown = self.pages.grow(self.offset(count));
        let capacity = self.page_capacity()?;
        self.maps.lock().grow(capacity);
        grown
    }

    /// Writes free pages in full, as growing does.
    pub fn fill_run(&self, run: Run) -> Result<()> {
        self.pages.fill(self.offset(run.start)..self.offset(run.ids().end), btrlog_io::FILLER)
    }

    /// A large value never changes, so it needs no second slot and fills whole strides.
    pub fn write_run(&self, run: Run, bytes: &[u8]) -> Result<()> {
        self.pages.write_from(self.offset(run.start), bytes)
    }

    pub fn read_run(&self, run: Run, size: usize, output: &mut Vec<u8>) -> Result<()> {
        self.pages.read_into(self.offset(run.start), size, output)
    }

    pub fn forget(&self, run: Run) {
        let mut maps = self.maps.lock();
        run.ids().for_each(|id| maps.set_free(id));
    }

    /// Releases a node's slots that no map names, and returns whether it had any. Zeros go only to those that have been
    /// written since their last release. The node must not be written meanwhile.
    pub fn release_superseded(&self, id: PageId, release: Release) -> Result<bool> {
        let slots = self.maps.lock().take_superseded(id, release == Release::Trim);
        slots.map_or(Ok(false), |slots| self.release_slots(id, slots, release).map(|()| true))
    }

    fn release_slots(&self, id: PageId, slots: Slots, release: Release) -> Result<()> {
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

    /// Writing pauses for the next sync, so this one leaves it little to do.
    pub fn prepare(&self) -> Result<()> {
        self.health.guard_sync(|| self.pages.sync())
    }

    pub fn enter(&self, MapChanges { values, freed, .. }: &MapChanges) {
        for run in values.values() {
            let mut maps = self.maps.lock();
            run.ids().for_each(|id| maps.set_value(id));
        }
        freed.iter().for_each(|(_, run)| self.forget(*run));
    }

    /// Writes the next checkpoint's map where it differs from its file, and returns its checksum.
    pub fn write_map(&self, page_count: u32) -> Result<u32> {
        const BLOCKS_AT_ONCE: usize = 64;
        let epoch = self.epoch.load(Relaxed);
        let blocks = (page_count as usize).div_ceil(BLOCK);
        let mut part = Vec::new();
        let mut checksum = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi);
        for first in (0..blocks).step_by(BLOCKS_AT_ONCE) {
            part.clear();
            let stale: Vec<_> = {
                let mut maps = self.maps.lock();
                (first..blocks.min(first + BLOCKS_AT_ONCE))
                    .filter(|&at| maps.take_block(at, epoch, &mut part))
                    .collect()
            };
            checksum.update(&part);
            for run in stale.chunk_by(|a, b| a + 1 == *b) {
                let bytes = &part[(run[0] - first) * BLOCK..][..run.len() * BLOCK];
                self.map_of(epoch).write_from((run[0] * BLOCK) as u64, bytes)?;
            }
        }
        Ok(checksum.finalize() as u32)
    }

    pub fn sync(&self) -> Result<()> {
        self.prepare()?;
        self.map_of(self.epoch.load(Relaxed)).sync()
    }

    pub fn commit(&self) {
        // The mutex is taken for each block, so that a large map does not hold up cache misses.
        let blocks = self.maps.lock().block_count();
        (0..blocks).for_each(|block| self.maps.lock().commit_block(block));
        self.epoch.fetch_add(1, Relaxed);
    }
}
