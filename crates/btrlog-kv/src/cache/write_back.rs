//! Writing changed pages, between checkpoints and for them.
//!
//! A write goes to a place that no checkpoint names, so it needs no sync and does not wait for the log.

use std::sync::atomic::Ordering::Relaxed;

use btrlog_io::AlignedBuffer;
use parking_lot::MutexGuard;

use super::{Cache, Pool, copies_max};
use crate::page::PageId;
use crate::storage::{Image, Sparse};
use crate::{Release, Result};

/// The pages that were still changed at a checkpoint's moment, as they were then.
#[derive(Debug)]
pub struct PageCopies {
    images: Vec<(usize, Option<Image>)>,
    buffer: AlignedBuffer,
}

impl Cache {
    /// Makes a writer pay for the pages that it changes, so that readers always find clean frames.
    #[inline]
    pub fn write_back_excess(&self) -> Result<()> {
        if self.dirty_count.load(Relaxed) > self.dirty_max.load(Relaxed) {
            let mut pool = self.pool.lock();
            while pool.dirty.len() > self.dirty_max.load(Relaxed) {
                self.write_one_or_wait(&mut pool)?;
            }
        }
        Ok(())
    }

    pub fn new_copies(&self) -> PageCopies {
        let buffer = AlignedBuffer::zeroed(copies_max(self.frames.len()) * self.storage.page_size);
        PageCopies { images: Vec::new(), buffer }
    }

    /// Writes until few changed pages are left. The limit follows their number down, so writers cannot outrun it.
    pub fn drain(&self) -> Result<()> {
        let mut pool = self.pool.lock();
        let target = copies_max(self.frames.len()) / 2;
        while pool.dirty.len() > target {
            self.write_one_or_wait(&mut pool)?;
            self.dirty_max.fetch_min(pool.dirty.len().max(target), Relaxed);
            MutexGuard::bump(&mut pool);
        }
        Ok(())
    }

    /// Copies the changed pages and pauses all other writing. Nobody may be changing the tree.
    pub fn copy_and_pause(&self, copies: &mut PageCopies) -> Result<()> {
        let mut pool = self.pool.lock();
        while pool.dirty.len() > copies_max(self.frames.len()) {
            self.write_one_or_wait(&mut pool)?;
        }
        pool.is_paused = true;
        // A write changes the map only when it ends, and the checkpoint's map must have it.
        while pool.writes_in_flight > 0 {
            self.wait(&mut pool)?;
        }
        // A write that failed has left its page looking clean.
        self.health.check()?;
        assert!(pool.dirty.len() <= copies_max(self.frames.len()), "every changed page gets a copy");
        let indexes: Vec<_> = pool.dirty.drain(..).collect();
        indexes.iter().for_each(|&index| self.begin_write(&mut pool, index));
        self.dirty_max.store(self.frames.len() / 2, Relaxed);
        drop(pool);
        let buffered = indexes.into_iter().zip(copies.buffer.chunks_mut(self.storage.page_size));
        copies.images = buffered.map(|(index, buffer)| (index, self.encode(index, buffer))).collect();
        Ok(())
    }

    pub fn write_copies(&self, copies: &PageCopies) -> Result<()> {
        for (&(index, image), buffer) in copies.images.iter().zip(copies.buffer.chunks(self.storage.page_size)) {
            image.map_or(Ok(()), |image| self.storage.write(image, buffer))?;
            self.finish_write(&mut self.pool.lock(), index, image);
        }
        Ok(())
    }

    pub fn resume(&self) {
        let mut pool = self.pool.lock();
        assert!(pool.is_paused && pool.writes_in_flight == 0, "no page is written during the pause");
        pool.is_paused = false;
        self.changed.notify_all();
    }

    /// [`Sparse::release_superseded`], with the node kept from being written.
    pub fn release_superseded(&self, sparse: &Sparse, id: PageId, release: Release) -> Result<bool> {
        let mut pool = self.pool.lock();
        // The map does not yet name the slot that a write in flight goes to.
        while self.table.find(id).is_some_and(|index| pool.activities[index].is_writing) {
            self.wait(&mut pool)?;
        }
        pool.releasing = Some(id);
        let released = MutexGuard::unlocked(&mut pool, || sparse.release_superseded(id, release));
        pool.releasing = None;
        self.changed.notify_all();
        released
    }

    pub(super) fn write_one_or_wait(&self, pool: &mut MutexGuard<'_, Pool>) -> Result<()> {
        self.health.check()?;
        let Some(index) = self.next_dirty(pool) else { return self.wait(pool) };
        self.begin_write(pool, index);
        let write = |buffer: &mut [u8]| {
            self.encode(index, buffer).map(|image| self.storage.write(image, buffer).map(|()| image)).transpose()
        };
        // After a failure the frame stays marked as being written: it must not be dropped for the older copy on the
        // disk.
        let image = MutexGuard::unlocked(pool, || self.health.guard(|| self.storage.with_image_buffer(write)))?;
        self.finish_write(pool, index, image);
        Ok(())
    }

    fn next_dirty(&self, pool: &mut Pool) -> Option<usize> {
        // The first lap clears every hot mark, so the second finds a page unless all are busy.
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

    fn begin_write(&self, pool: &mut Pool, index: usize) {
        pool.activities[index].is_queued = false;
        pool.activities[index].is_writing = true;
        pool.writes_in_flight += 1;
        self.dirty_count.store(pool.dirty.len(), Relaxed);
    }

    /// Returns `None` if the page has left the tree, or needs no write.
    fn encode(&self, index: usize, buffer: &mut [u8]) -> Option<Image> {
        let body = &mut *self.frames[index].write();
        body.is_dirty = false;
        self.storage.encode(body.id?, &mut body.page, &mut body.costs, buffer)
    }

    fn finish_write(&self, pool: &mut Pool, index: usize, image: Option<Image>) {
        match image {
            Some(image) if image.is_base() => pool.counts.bases_written += 1,
            Some(_) => pool.counts.deltas_written += 1,
            None => {}
        }
        pool.activities[index].is_writing = false;
        pool.writes_in_flight -= 1;
        self.unwritten_count.fetch_sub(1, Relaxed);
        self.changed.notify_all();
    }
}
