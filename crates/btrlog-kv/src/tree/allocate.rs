//! Finding pages: growing the file ahead of need, and placing large values.

use super::Tree;
use crate::cache::Pin;
use crate::keys::Key;
use crate::page::{PageId, fits_leaf};
use crate::redo::{Op, Ops};
use crate::storage::{LargeValue, Run};
use crate::{ErrorKind, Result};

/// This many pages are enough for one split of every level.
const SPLIT_RESERVE: usize = 16;
/// Each put may split a full leaf. Reserving for more than these would let one transaction double the file.
const LEAF_SPLITS_MAX: usize = 4096;

/// A commit's large values, which are written before it takes the commit lock. Those that it does not use are free
/// again.
#[derive(Debug)]
pub struct Staged<'a> {
    tree: &'a Tree,
    /// The values are in reverse order, so that each is popped when it is needed.
    values: Vec<LargeValue>,
    /// A generous guess at the pages that its splits will take.
    pub nodes: u32,
    /// It changes at most this many leaves.
    pub(super) leaves: u64,
    /// The pages that its new cells would fill.
    filled: u64,
    /// How many ranges it deletes, and the pages that their cuts take.
    pub(super) clears: usize,
    pub(super) cuts: u32,
    /// The packed layout lacked the room, and so has to be asked for more. Most commits find it there.
    has_missed_room: bool,
}

impl Staged<'_> {
    pub(super) fn next(&mut self) -> LargeValue {
        let value = self.values.pop().expect("every large value has been staged");
        self.tree.storage.packed().into_iter().for_each(|packed| value.runs.iter().for_each(|&run| packed.expect(run)));
        self.tree.space.lock().changes.values.extend(value.runs.iter().map(|run| (run.start, *run)));
        value
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        for &run in self.values.iter().flat_map(|value| &value.runs) {
            self.tree.storage.packed().into_iter().for_each(|packed| packed.forget(run));
            self.tree.space.lock().free.give(run);
        }
    }
}

impl Tree {
    /// A failure here has changed nothing.
    pub fn stage(&self, ops: Ops<'_>) -> Result<Staged<'_>> {
        let mut staged = Staged {
            tree: self,
            values: Vec::new(),
            nodes: 0,
            leaves: 0,
            filled: 0,
            clears: 0,
            cuts: 0,
            has_missed_room: false,
        };
        let (mut puts, mut bytes) = (0, 0);
        for op in ops {
            let is_clear = matches!(op, Op::Clear(..));
            staged.clears += usize::from(is_clear);
            staged.leaves += 1 + u64::from(is_clear);
            let Op::Set(Key { bytes: key, .. }, Some(value)) = op else { continue };
            puts += 1;
            bytes = bytes + key.len() + 32;
            if fits_leaf(self.storage.page_size, key, value) {
                bytes += value.len();
                continue;
            }
            staged.values.push(LargeValue::new(value));
            let large = staged.values.last_mut().expect("just pushed");
            self.place(large)?;
            self.storage.write_value(large, value)?;
        }
        staged.values.reverse();
        staged.filled = (bytes / self.storage.page_size) as u64;
        if puts > 0 {
            let leaves = usize::min(puts, self.space.lock().used_count() as usize).min(LEAF_SPLITS_MAX);
            staged.nodes = (SPLIT_RESERVE + leaves + 2 * bytes / self.storage.page_size) as u32;
        }
        Ok(staged)
    }

    fn place(&self, large: &mut LargeValue) -> Result<()> {
        let mut left = large.size.div_ceil(self.storage.stride()) as u32;
        let piece = left.div_ceil(LargeValue::RUNS_MAX);
        while left > 0 {
            let run = self.allocate(piece.min(left), left)?;
            large.runs.push(run);
            left -= run.count;
        }
        Ok(())
    }

    pub(super) fn new_node(&self) -> Result<Pin<'_>> {
        self.cache.create(self.allocate(1, 1)?.start)
    }

    fn allocate(&self, count_min: u32, count_max: u32) -> Result<Run> {
        let take = || self.space.lock().free.take(count_min, count_max);
        if let Some(run) = take() {
            return Ok(run);
        }
        let _growth = self.growth.lock();
        let mut grown = Ok(());
        loop {
            if let Some(run) = take() {
                return Ok(run);
            }
            grown?;
            grown = self.grow(count_max);
        }
    }

    /// Views from before `version` may still read these pages.
    pub(super) fn free(&self, version: u64, run: Run) {
        // A replay takes no checkpoints, however long it is, and nobody reads meanwhile.
        if self.cache.is_replaying() && self.is_taken(run) && self.storage.try_forget(run) {
            let mut space = self.space.lock();
            space.changes.values.remove(&run.start);
            space.free.give(run);
        } else {
            self.free_later(version, run);
        }
    }

    /// Frees pages through the next checkpoint.
    pub(super) fn free_later(&self, version: u64, run: Run) {
        if self.is_taken(run) {
            self.storage.packed().into_iter().for_each(|packed| packed.expect(run));
            self.space.lock().free(version, run);
        }
    }

    /// A page that is freed twice would be handed out twice.
    fn is_taken(&self, run: Run) -> bool {
        let is_taken = self.space.lock().is_taken(run);
        if !is_taken {
            tracing::warn!(page = run.start, "the tree names a page that is free: run a check of the database");
        }
        is_taken
    }

    fn has_free(&self, count: u32) -> bool {
        count == 0 || self.space.lock().free.count() >= count
    }

    /// A generous guess at the pages that will wait to be written, once this commit is in the tree. Each leaf may split
    /// or merge, and some nodes above it. A cut changes its new root and its old parent.
    fn changed_after(&self, staged: &Staged<'_>) -> u64 {
        let leaves = staged.leaves.min(self.space.lock().used_count().into());
        self.cache.unwritten_count() + 2 * (leaves + staged.filled + 2) + 2 * u64::from(staged.cuts)
    }

    /// Sets room aside for a commit. A failure has changed nothing.
    pub fn reserve(&self, staged: &Staged<'_>) -> Result<()> {
        self.reserve_nodes(staged.nodes + staged.cuts)?;
        let packed = self.storage.packed().filter(|_| staged.has_missed_room && self.may_change(staged));
        packed.map_or(Ok(()), |packed| packed.reserve(self.changed_after(staged), staged.nodes > 0))
    }

    /// Makes that room the commit's own, or returns false if it is not there. It needs the commit lock.
    pub fn take_room(&self, staged: &mut Staged<'_>) -> bool {
        if !self.has_free(staged.nodes + staged.cuts) {
            return false;
        }
        let Some(packed) = self.storage.packed().filter(|_| staged.leaves > 0) else { return true };
        // A delete draws on the reserve only after it has asked the disk for more.
        let may_draw = staged.nodes == 0 && staged.has_missed_room;
        let has_room = packed.promise(self.changed_after(staged), may_draw) || !self.may_change(staged);
        staged.has_missed_room |= !has_room;
        has_room
    }

    /// An empty database has no reserve, and a delete needs none there.
    fn may_change(&self, staged: &Staged<'_>) -> bool {
        staged.nodes > 0 || !self.is_empty()
    }

    /// Leaves to others what a commit has taken and not needed. It needs the commit lock.
    pub fn return_room(&self) {
        self.storage.packed().into_iter().for_each(|packed| packed.owe(self.cache.unwritten_count()));
    }

    /// Makes sure that `count` pages are free. One caller grows the file early, so that the others need not wait.
    fn reserve_nodes(&self, count: u32) -> Result<()> {
        let (free, step) = {
            let space = self.space.lock();
            (space.free.count(), growth_step(space.page_count))
        };
        if count == 0 || free >= count + step / 4 {
            return Ok(());
        }
        let Some(_growth) = (if free < count { Some(self.growth.lock()) } else { self.growth.try_lock() }) else {
            return Ok(());
        };
        let free = self.space.lock().free.count();
        let grown = if free < count + step / 4 { self.grow(count.saturating_sub(free)) } else { Ok(()) };
        grown.or_else(
            |error| if error.kind() == ErrorKind::DiskFull && self.has_free(count) { Ok(()) } else { Err(error) },
        )
    }

    fn grow(&self, count: u32) -> Result<()> {
        let step = growth_step(self.space.lock().page_count);
        self.grow_by(count.max(step))
    }

    /// Adds free pages: those with holes first, and then new ones. The caller holds `growth`.
    pub(super) fn grow_by(&self, count: u32) -> Result<()> {
        let count = count - self.fill_free_pages(count)?;
        if count == 0 {
            return Ok(());
        }
        let wanted = self.space.lock().page_count.checked_add(count).filter(|&count| count < PageId::MAX);
        let full = || ErrorKind::DiskFull.because("the database has the most pages that it can: delete some data");
        let grown = self.storage.grow(wanted.ok_or_else(full)?);
        self.adopt_growth()?;
        grown
    }

    /// Takes whatever the file has room for.
    pub(super) fn adopt_growth(&self) -> Result<()> {
        let page_count = self.storage.page_capacity()?;

        self.space.lock().grow(page_count);
        Ok(())
    }

    /// Frees the pages that no checkpoint names and no view can read any more.
    pub fn reclaim(&self) -> Result<()> {
        let release = self.storage.release();
        let reusable = self.history.with_reusable(|is_reusable| self.space.lock().take_reusable(is_reusable));
        reusable.into_iter().filter(|&run| self.is_taken(run)).try_for_each(|run| {
            if self.holes.may_exist() {
                return self.release_among_holes(run, release);
            }
            self.storage.release_run(run, release)?;
            self.space.lock().free.give(run);
            Ok(())
        })?;
        self.refill_reserve()
    }
}

/// The file grows by an eighth, but never more than the disk writes in a few milliseconds.
pub(super) fn growth_step(page_count: u32) -> u32 {
    (page_count / 8).clamp(32, 128)
}
