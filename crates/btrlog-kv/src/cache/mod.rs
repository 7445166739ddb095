//! A fixed number of frames for nodes.
//!
//! A hit takes the frame's latch and no other lock. All else goes through the pool's mutex, which may be taken with a
//! latch held; so its holder only ever *tries* a latch. Nobody does I/O under it, or waits for a frame while holding a
//! latch. Only the one thread that changes the tree waits for a frame while it has others pinned.

mod memory;
mod table;
mod write_back;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};
use std::time::Duration;

use memory::Memory;
use parking_lot::{Condvar, Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};
use table::Table;
pub use write_back::PageCopies;

use crate::error::Health;
use crate::page::{Page, PageId};
use crate::storage::{Storage, WriteCosts};
use crate::{Error, Options, Result, Stats};

/// How many sweeps of the clock hand an inner node survives unused. A leaf survives one.
const INNER_USAGE: u8 = 8;
/// The most changed pages that a checkpoint copies while commits wait.
const COPIES_MAX: usize = 32;

/// The fields are in this order so that a hit reads one line of the processor's cache.
#[derive(Debug, Default)]
#[repr(C, align(64))]
pub struct Frame {
    pins: AtomicU32,
    usage: AtomicU8,
    /// The page changed again while it waited to be written, so it is passed over once.
    is_hot: AtomicBool,
    latch: RwLock<Body>,
}

#[derive(Debug, Default)]
#[repr(C)]
pub struct Body {
    /// This is `None` until the page has been read or built in full.
    pub id: Option<PageId>,
    /// No later commit has changed it, so a view from here on can ignore the history.
    pub version: u64,
    pub page: Page,
    costs: WriteCosts,
    is_dirty: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Activity {
    is_loading: bool,
    is_queued: bool,
    is_writing: bool,
}

#[derive(Debug)]
struct Pool {
    activities: Vec<Activity>,
    /// Frames from here on have no memory yet.
    frames_used: usize,
    hand: usize,
    /// Changed frames, oldest first.
    dirty: VecDeque<usize>,
    loads_in_flight: usize,
    writes_in_flight: usize,
    /// Nothing may be written while a checkpoint takes down where the pages are.
    is_paused: bool,
    /// This page's old slots are being released, so it must not be written.
    releasing: Option<PageId>,
    counts: Stats,
}

#[derive(Debug)]
pub struct Cache {
    frames: Box<[Frame]>,
    memory: Mutex<Memory>,
    table: Table,
    pool: Mutex<Pool>,
    changed: Condvar,
    /// The length of the pool's `dirty` list, which commits read without its mutex.
    dirty_count: AtomicUsize,
    /// The same, with those that are being written.
    unwritten_count: AtomicUsize,
    /// With more changed pages than this, commits write pages back themselves.
    dirty_max: AtomicUsize,
    /// Counts freed nodes, so that a reader can tell whether a page id from a moment ago is still good.
    discards: AtomicU64,
    /// The version of the commit that is changing the tree, or last did.
    version: AtomicU64,

    storage: Arc<Storage>,
    health: Arc<Health>,
}

pub enum Lookup<'a> {
    Found(&'a Frame, RwLockReadGuard<'a, Body>),
    Latched(&'a Frame),
    Absent,
}

/// Keeps a page in its frame.
#[derive(Debug)]
pub struct Pin<'a> {
    pub frame: &'a Frame,
    pub id: PageId,
}

impl Drop for Pin<'_> {
    fn drop(&mut self) {
        self.frame.pins.fetch_sub(1, Release);
    }
}

impl Frame {
    pub fn read(&self) -> RwLockReadGuard<'_, Body> {
        self.latch.read()
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, Body> {
        self.latch.write()
    }

    /// The caller holds its latch, or the pool's mutex.
    pub fn pin(&self, id: PageId) -> Pin<'_> {
        self.pins.fetch_add(1, Acquire);
        Pin { frame: self, id }
    }
}

impl Cache {
    pub fn new(options: &Options, storage: Arc<Storage>, health: Arc<Health>) -> Cache {
        let pages = options.cache_size / Cache::frame_footprint(storage.page_size);
        let count = options.tuning.cache_pages.unwrap_or(pages - copies_max(pages));
        let pool = Pool {
            activities: vec![Activity::default(); count],
            frames_used: 0,
            hand: 0,
            dirty: VecDeque::with_capacity(count),
            loads_in_flight: 0,
            writes_in_flight: 0,
            is_paused: false,
            releasing: None,
            counts: Stats::default(),
        };
        let mut frames = Vec::with_capacity(count);
        btrlog_io::prefer_huge_pages(frames.spare_capacity_mut());
        frames.resize_with(count, Frame::default);
        Cache {
            frames: frames.into(),
            memory: Mutex::new(Memory::new(count, storage.page_size)),
            table: Table::new(count),
            pool: Mutex::new(pool),
            changed: Condvar::new(),
            dirty_count: AtomicUsize::new(0),
            unwritten_count: AtomicUsize::new(0),
            dirty_max: AtomicUsize::new(count / 2),
            discards: AtomicU64::new(0),
            version: AtomicU64::new(0),

            storage,
            health,
        }
    }

    fn frame_footprint(page_size: usize) -> usize {
        Page::footprint(page_size) + memory::GAP + size_of::<(Frame, Activity, usize)>() + Table::FRAME_FOOTPRINT
    }

    pub fn frame_count(&self) -> usize {
        self.frames.len()
    }

    pub fn stats(&self) -> Stats {
        let pool = self.pool.lock();
        Stats { cache_bytes: pool.frames_used * Cache::frame_footprint(self.storage.page_size), ..pool.counts }
    }

    /// How many changed pages have not reached the storage.
    pub fn unwritten_count(&self) -> u64 {
        self.unwritten_count.load(Relaxed) as u64
    }

    /// Asks the processor for a page's frame, header and offsets all at once. Returns where its bytes may be.
    #[inline]
    pub fn prefetch(&self, id: PageId) -> usize {
        let (index, address) = self.table.guess(id);
        if let Some(frame) = self.frames.get(index) {
            [std::ptr::from_ref(frame).addr(), address, address + 64, address + 128]
                .into_iter()
                .for_each(btrlog_io::prefetch);
        }
        address
    }

    /// Never waits, so the caller may hold the parent's latch.
    #[inline]
    pub fn look_up(&self, id: PageId) -> Lookup<'_> {
        self.prefetch(id);
        let Some(frame) = self.table.find(id).map(|index| &self.frames[index]) else { return Lookup::Absent };
        let Some(body) = frame.latch.try_read() else { return Lookup::Latched(frame) };
        if body.id != Some(id) {
            return Lookup::Absent;
        }
        let usage = if body.page.node().level() == 0 { 1 } else { INNER_USAGE };
        if frame.usage.load(Relaxed) != usage {
            frame.usage.store(usage, Relaxed);
        }
        Lookup::Found(frame, body)
    }

    pub fn discards(&self) -> u64 {
        self.discards.load(Acquire)
    }

    /// `discards` is the count from when the page was known to be in the tree. `None` if it may have left since.
    pub fn load(&self, id: PageId, discards: u64) -> Result<Option<Pin<'_>>> {
        // The table marks an empty frame with this id, so it would seem to be there, and never be found.
        if id == PageId::MAX {
            return Err(Error::unmapped(id));
        }
        let mut pool = self.pool.lock();
        let index = loop {
            if self.discards() != discards {
                return Ok(None);
            }
            match self.table.find(id) {
                Some(index) if pool.activities[index].is_loading => self.wait(&mut pool)?,
                Some(index) => return Ok(Some(self.frames[index].pin(id))),
                // More at once would evict each other's way from the root.
                None if pool.loads_in_flight >= self.frames.len() / 8 => self.wait(&mut pool)?,
                None => match self.evict(&mut pool)? {
                    Some(index) => break index,
                    None => continue,
                },
            }
        };
        let pin = self.frames[index].pin(id);

        self.table.insert(id, index);
        pool.activities[index].is_loading = true;
        pool.loads_in_flight += 1;
        pool.counts.pages_read += 1;
        // The pin and `is_loading` keep the frame ours while the pool is let go for the read.
        let loaded = MutexGuard::unlocked(&mut pool, || {
            let mut page = self.take_page(&pin);
            let costs = self.storage.load(id, &mut page);
            let id = costs.is_ok().then_some(id);
            let version = self.version.load(Acquire);
            *pin.frame.write() = Body { id, page, version, costs: costs.clone().unwrap_or_default(), is_dirty: false };
            costs
        });
        pool.activities[index].is_loading = false;
        pool.loads_in_flight -= 1;
        if loaded.is_err() {
            self.table.remove(index);
        }
        self.changed.notify_all();
        drop(pool);
        loaded.map(|_| Some(pin)).map_err(|error| self.health.explain(error))
    }

    /// Returns a frame for a page that is new to the tree. The caller fills it.
    pub fn create(&self, id: PageId) -> Result<Pin<'_>> {
        let mut pool = self.pool.lock();
        let index = loop {
            if let Some(index) = self.evict(&mut pool)? {
                break index;
            }
        };
        let pin = self.frames[index].pin(id);
        self.table.insert(id, index);
        drop(pool);
        let page = self.take_page(&pin);
        *pin.frame.write() = Body { id: Some(id), page, ..Body::default() };
        pin.frame.usage.store(1, Relaxed);
        Ok(pin)
    }

    /// Announces the commit that the next changes belong to.
    pub fn begin(&self, version: u64) {
        self.version.store(version, Release);
    }

    pub fn is_replaying(&self) -> bool {
        self.version.load(Relaxed) == 0
    }

    /// Queues a page to be written. It must follow each change to the page, under the same latch.
    pub fn mark_dirty(&self, frame: &Frame, body: &mut Body) {
        body.version = self.version.load(Relaxed);
        if body.is_dirty {
            return frame.is_hot.store(true, Relaxed);
        }
        body.is_dirty = true;
        let mut pool = self.pool.lock();
        let index = self.index_of(frame);
        pool.activities[index].is_queued = true;
        pool.dirty.push_back(index);
        self.unwritten_count.fetch_add(1, Relaxed);
        self.dirty_count.store(pool.dirty.len(), Relaxed);
    }

    /// The page has left the tree. The caller holds its parent's latch too.
    pub fn discard(&self, frame: &Frame, body: &mut Body) {
        let _pool = self.pool.lock();
        body.id = None;
        frame.usage.store(0, Relaxed);
        self.table.remove(self.index_of(frame));
        self.discards.fetch_add(1, Release);
    }

    /// A page that cannot be read leaves the tree. Returns false, with nothing changed, if another thread is trying it.
    pub fn discard_if_absent(&self, id: PageId) -> bool {
        let _pool = self.pool.lock();
        let is_absent = self.table.find(id).is_none();
        self.discards.fetch_add(is_absent.into(), Release);
        is_absent
    }

    fn index_of(&self, frame: &Frame) -> usize {
        (std::ptr::from_ref(frame).addr() - self.frames.as_ptr().addr()) / size_of::<Frame>()
    }

    fn take_page(&self, pin: &Pin<'_>) -> Page {
        let page = std::mem::take(&mut pin.frame.write().page);
        let page = if page.bytes().is_empty() { self.memory.lock().take() } else { page };
        self.table.note_address(pin.id, page.bytes());
        page
    }

    /// Empties a frame. Returns `None` if it had to let go of the pool, so that the caller must look again.
    fn evict(&self, pool: &mut MutexGuard<'_, Pool>) -> Result<Option<usize>> {
        if pool.frames_used < self.frames.len() {
            pool.frames_used += 1;
            return Ok(Some(pool.frames_used - 1));
        }
        // After this many steps every usage count is zero, so the frames that are left are changed or pinned.
        for _ in 0..self.frames.len() * (usize::from(INNER_USAGE) + 1) {
            let index = pool.hand;
            pool.hand = if index + 1 == self.frames.len() { 0 } else { index + 1 };
            let frame = &self.frames[index];
            if pool.activities[index] != Activity::default() {
                continue;
            }
            if let Some(usage) = frame.usage.load(Relaxed).checked_sub(1) {
                frame.usage.store(usage, Relaxed);
            } else if let Some(mut body) = frame.latch.try_write()
                && frame.pins.load(Acquire) == 0
            {
                body.id = None;
                self.table.remove(index);
                return Ok(Some(index));
            }
        }
        self.write_one_or_wait(pool).map(|()| None)
    }

    /// Waits for a change to the pool, or for a moment: dropping a pin and failing send no signal.
    fn wait(&self, pool: &mut MutexGuard<'_, Pool>) -> Result<()> {
        self.health.check()?;
        self.changed.wait_for(pool, Duration::from_millis(2));
        Ok(())
    }
}

fn copies_max(frames: usize) -> usize {
    COPIES_MAX.min(frames / 16).max(2)
}
