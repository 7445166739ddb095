//! Which pages are free.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::{PageId, Place};

/// Consecutive pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub start: PageId,
    pub count: u32,
}

impl Run {
    pub fn ids(self) -> Range<PageId> {
        self.start..self.start + self.count
    }
}

/// What the next checkpoint has to enter in the map.
#[derive(Debug, Default)]
pub struct Changes {
    /// By their starts.
    pub values: BTreeMap<PageId, Run>,
    /// With the version that freed each.
    pub freed: Vec<(u64, Run)>,
    pub freed_count: u64,
}

/// A freed page is used again only when no checkpoint names it and no view can read it.
#[derive(Debug, Default)]
pub struct Space {
    /// The count of each run, by its start. Runs never touch.
    free: BTreeMap<PageId, u32>,
    pub free_count: u32,
    pub page_count: u32,
    pub changes: Changes,
    /// Free in the last checkpoint, oldest first.
    retired: VecDeque<(u64, Run)>,
}

impl Space {
    pub fn new(map: &[u8], page_count: u32) -> Space {
        let mut space = Space { page_count, ..Space::default() };
        let mut start = 0;
        for same in map[..page_count as usize].chunk_by(|&a, &b| Place(a).is_free() == Place(b).is_free()) {
            if Place(same[0]).is_free() {
                space.give(Run { start, count: same.len() as u32 });
            }
            start += same.len() as u32;
        }
        space
    }

    pub fn used_count(&self) -> u32 {
        self.page_count - self.free_count
    }

    pub fn grow(&mut self, page_count: u32) {
        if page_count > self.page_count {
            self.give(Run { start: self.page_count, count: page_count - self.page_count });
            self.page_count = page_count;
        }
    }

    pub fn give(&mut self, Run { mut start, mut count }: Run) {
        self.free_count += count;
        count += self.free.remove(&(start + count)).unwrap_or(0);
        if let Some((&before, &size)) = self.free.range(..start).next_back()
            && before + size == start
        {
            (start, count) = (before, count + size);
        }
        self.free.insert(start, count);
    }

    /// Up to `count_max` pages, from the lowest run that has `count_min`.
    pub fn take(&mut self, count_min: u32, count_max: u32) -> Option<Run> {
        let (&start, &size) = self.free.iter().find(|(_, size)| **size >= count_min)?;
        let count = size.min(count_max);
        self.free.remove(&start);
        if count < size {
            self.free.insert(start + count, size - count);
        }
        self.free_count -= count;
        Some(Run { start, count })
    }

    pub fn free(&mut self, version: u64, run: Run) {
        self.changes.freed.push((version, run));
        self.changes.freed_count += u64::from(run.count);
    }

    /// The checkpoint with these changes is durable.
    pub fn retire(&mut self, changes: Changes) {
        self.retired.extend(changes.freed);
    }

    /// A run that no view from `floor` on can read. The caller gives it back.
    pub fn take_retired(&mut self, floor: u64) -> Option<Run> {
        self.retired.front().filter(|(version, _)| *version <= floor)?;
        self.retired.pop_front().map(|(_, run)| run)
    }
}
