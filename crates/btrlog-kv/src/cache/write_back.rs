//! Writing changed pages, between checkpoints and for them.
//!
//! A write goes to slots that no checkpoint names, so it needs no sync and does not wait for the log.

use std::sync::atomic::Ordering::Relaxed;

use btrlog_io::AlignedBuffer;
use parking_lot::MutexGuard;

use super::{Cache, NONE, Pool, cut_pages};
use crate::codec::BLOCK;
use crate::storage::{Image, PageId, Place, Slot};
use crate::{Policy, Release, Result};

/// A frame that one thread has undertaken to write.
#[derive(Clone, Copy, Debug)]
struct Claim {
    index: usize,
    /// The page, and its committed and working places. `None` if it has left the tree.
    places: Option<(PageId, Place, Place)>,
    epoch: u64,
}

/// The pages that were still changed at a checkpoint's moment, as they were then.
#[derive(Debug)]
pub struct Cut {
    images: Vec<(usize, Option<Image>)>,
    buffer: AlignedBuffer,
}

impl Cache {
    /// Makes a writer pay for the pages that it changes, so that readers always find clean frames.
    #[inline]
    pub fn relieve(&self) -> Result<()> {
        if self.dirty_count.load(Relaxed) > self.dirty_max.load(Relaxed) {
            let mut pool = self.pool.lock();
            while pool.dirty.len() > self.dirty_max.load(Relaxed) {
                self.write_one_or_wait(&mut pool)?;
            }
        }
        Ok(())
    }

    pub fn new_cut(&self) -> Cut {
        let buffer = AlignedBuffer::zeroed(cut_pages(self.frames.len()) * self.storage.page_size);
        Cut { images: Vec::new(), buffer }
    }

    /// Writes until few changed pages are left. The limit follows their number down, so writers cannot outrun it.
    pub fn drain(&self) -> Result<()> {
        let (mut pool, target) = (self.pool.lock(), cut_pages(self.frames.len()) / 2);
        while pool.dirty.len() > target {
            self.write_one_or_wait(&mut pool)?;
            self.dirty_max.fetch_min(pool.dirty.len().max(target), Relaxed);
            MutexGuard::bump(&mut pool);
        }
        Ok(())
    }

    /// Copies the changed pages and pauses all other writing. Nobody may be changing the tree.
    pub fn cut(&self, cut: &mut Cut) -> Result<()> {
        let mut pool = self.pool.lock();
        while pool.dirty.len() > cut_pages(self.frames.len()) {
            self.write_one_or_wait(&mut pool)?;
        }
        pool.is_paused = true;
        while pool.writes_in_flight > 0 {
            self.wait(&mut pool)?;
        }
        // A write that failed has left its page looking clean.
        self.health.check()?;
        let claims: Vec<_> =
            std::iter::from_fn(|| pool.dirty.pop_front().map(|index| self.claim(&mut pool, index))).collect();
        self.dirty_max.store(self.frames.len() / 2, Relaxed);
        drop(pool);
        let copies = claims.into_iter().zip(cut.buffer.chunks_mut(self.storage.page_size));
        cut.images = copies.map(|(claim, buffer)| (claim.index, self.encode(claim, buffer))).collect();
        Ok(())
    }

    pub fn write_cut(&self, cut: &Cut) -> Result<()> {
        for (&(index, image), buffer) in cut.images.iter().zip(cut.buffer.chunks(self.storage.page_size)) {
            image.map_or(Ok(()), |image| self.storage.write(image, buffer))?;
            self.finish(&mut self.pool.lock(), index, image);
        }
        Ok(())
    }

    /// The checkpoint is durable, so the slots of the one before may be written.
    pub fn resume(&self, page_count: u32) {
        for block in 0..(page_count as usize).div_ceil(BLOCK) {
            self.pool.lock().maps.commit_block(block);
        }
        let mut pool = self.pool.lock();
        (pool.is_paused, pool.epoch) = (false, pool.epoch + 1);
        pool.counts.checkpoints += 1;
        self.changed.notify_all();
    }

    pub fn avoid_deltas(&self, should_avoid: bool) {
        self.avoids_deltas.store(should_avoid, Relaxed);
    }

    /// Releases a node's slots that no map names, and returns whether it had any. Zeros go only to those that have been
    /// written since their last release.
    pub fn release_superseded(&self, id: PageId, release: Release) -> Result<bool> {
        let mut pool = self.pool.lock();
        // The map does not yet name the slot that a write in flight goes to.
        while self.table.find(id).is_some_and(|index| pool.activities[index].is_writing) {
            self.wait(&mut pool)?;
        }
        let Some(slots) = pool.maps.take_superseded(id, release == Release::Trim) else { return Ok(false) };
        pool.releasing = Some(id);
        let released = MutexGuard::unlocked(&mut pool, || self.storage.release_slots(id, slots, release));
        pool.releasing = None;
        self.changed.notify_all();
        released.map(|()| true)
    }

    pub(super) fn write_one_or_wait(&self, pool: &mut MutexGuard<'_, Pool>) -> Result<()> {
        self.health.check()?;
        let Some(index) = self.next_dirty(pool) else { return self.wait(pool) };
        let claim = self.claim(pool, index);
        let write = |buffer: &mut [u8]| {
            self.encode(claim, buffer).map(|image| self.storage.write(image, buffer).map(|()| image)).transpose()
        };
        // After a failure the frame stays claimed: it must not be dropped for the older copy on the disk.
        let image = MutexGuard::unlocked(pool, || self.health.guard(|| self.storage.with_image_buffer(write)))?;
        self.finish(pool, index, image);
        Ok(())
    }

    fn next_dirty(&self, pool: &mut Pool) -> Option<usize> {
        for _ in 0..if pool.is_paused { 0 } else { 2 * pool.dirty.len() } {
            let index = pool.dirty.pop_front()?;
            let is_busy = pool.activities[index].is_writing || pool.releasing == Some(self.table.id_in(index));
            if !is_busy && !self.frames[index].is_hot.swap(false, Relaxed) {
                return Some(index);
            }
            pool.dirty.push_back(index);
        }
        None
    }

    fn claim(&self, pool: &mut Pool, index: usize) -> Claim {
        (pool.activities[index].is_queued, pool.activities[index].is_writing) = (false, true);
        pool.writes_in_flight += 1;
        self.dirty_count.store(pool.dirty.len(), Relaxed);
        let id = Some(self.table.id_in(index)).filter(|&id| id != NONE);
        Claim { index, places: id.map(|id| (id, pool.maps.committed(id), pool.maps.working(id))), epoch: pool.epoch }
    }

    fn encode(&self, claim: Claim, buffer: &mut [u8]) -> Option<Image> {
        let body = &mut *self.frames[claim.index].write();
        body.is_dirty = false;
        let places = claim.places.filter(|_| body.id.is_some())?;
        let policy = if self.avoids_deltas.load(Relaxed) { Policy::FullPage } else { self.policy };
        Some(self.storage.encode(places, (&mut body.page, &mut body.cycle), (policy, claim.epoch), buffer))
    }

    fn finish(&self, pool: &mut Pool, index: usize, image: Option<Image>) {
        if let Some(image) = image {
            pool.maps.set(image.id, image.place);
            match image.slot {
                Slot::Base(_) => pool.counts.bases_written += 1,
                Slot::Delta(_) => pool.counts.deltas_written += 1,
            }
        }
        pool.activities[index].is_writing = false;
        pool.writes_in_flight -= 1;
        self.changed.notify_all();
    }
}
