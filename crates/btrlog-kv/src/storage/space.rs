//! Which pages are free.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::page::PageId;

/// What a page number stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Free,
    Node,
    /// Part of a large value.
    Value,
}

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

/// A set of pages.
#[derive(Clone, Debug, Default)]
pub struct Runs {
    /// The count of each run, by its start. Runs never touch.
    runs: BTreeMap<PageId, u32>,
    count: u32,
}

impl Runs {
    pub fn count(&self) -> u32 {
        self.count
    }

    fn overlaps(&self, run: Run) -> bool {
        self.runs.range(..run.ids().end).next_back().is_some_and(|(start, count)| start + count > run.start)
    }

    pub fn give(&mut self, Run { mut start, mut count }: Run) {
        self.count += count;
        count += self.runs.remove(&(start + count)).unwrap_or(0);
        if let Some((&before, &size)) = self.runs.range(..start).next_back()
            && before + size == start
        {
            start = before;
            count += size;
        }
        self.runs.insert(start, count);
    }

    /// Takes up to `count_max` pages, from the lowest run that has `count_min`.
    pub fn take(&mut self, count_min: u32, count_max: u32) -> Option<Run> {
        let (&start, &size) = self.runs.iter().find(|(_, size)| **size >= count_min)?;
        let count = size.min(count_max);
        self.runs.remove(&start);
        if count < size {
            self.runs.insert(start + count, size - count);
        }
        self.count -= count;
        Some(Run { start, count })
    }

    /// Takes up to `count` pages, the lowest first.
    pub fn take_lowest(&mut self, count: u32) -> Runs {
        let mut taken = Runs::default();
        while taken.count < count
            && let Some(run) = self.take(1, count - taken.count)
        {
            taken.give(run);
        }
        taken
    }

    pub fn into_runs(self) -> impl Iterator<Item = Run> {
        self.runs.into_iter().map(|(start, count)| Run { start, count })
    }
}

/// What the next checkpoint has to enter in the map.
#[derive(Debug, Default)]
pub struct MapChanges {
    /// The runs of new large values, by their first pages.
    pub values: BTreeMap<PageId, Run>,
    /// The runs that were freed, each with the version that freed it.
    pub freed: Vec<(u64, Run)>,
    pub freed_count: u64,
}

/// A freed page is used again only when no checkpoint names it and no view can read it.
#[derive(Debug, Default)]
pub struct Space {
    /// The free pages that have their space on the disk.
    pub free: Runs,
    /// The free pages that have holes, and must be written in full before they are used.
    pub free_with_holes: Runs,
    pub page_count: u32,
    pub changes: MapChanges,
    /// The runs that are free in the last checkpoint, but that a view may still read.
    awaiting_views: Vec<(u64, Run)>,
}

impl Space {
    pub fn new(page_count: u32, kind: impl Fn(PageId) -> Kind) -> Space {
        let mut space = Space { page_count, ..Space::default() };
        let mut start = 0;
        for id in (0..page_count).filter(|&id| kind(id) != Kind::Free).chain([page_count]) {
            if id > start {
                space.free.give(Run { start, count: id - start });
            }
            start = id.saturating_add(1);
        }
        space
    }

    pub fn used_count(&self) -> u32 {
        self.page_count - self.free.count - self.free_with_holes.count
    }

    /// Whether these pages exist, and none of them is free. A malformed tree can name any.
    pub fn is_taken(&self, run: Run) -> bool {
        run.ids().end <= self.page_count && !self.free.overlaps(run) && !self.free_with_holes.overlaps(run)
    }

    pub fn grow(&mut self, page_count: u32) {
        if page_count > self.page_count {
            self.free.give(Run { start: self.page_count, count: page_count - self.page_count });
            self.page_count = page_count;
        }
    }

    pub fn free(&mut self, version: u64, run: Run) {
        self.changes.freed.push((version, run));
        self.changes.freed_count += u64::from(run.count);
    }

    /// The checkpoint with these changes is durable.
    pub fn note_checkpointed(&mut self, changes: MapChanges) {
        self.awaiting_views.extend(changes.freed);
    }

    /// Takes the runs that no view can read, by the versions that freed them. The caller adds them to the free pages.
    pub fn take_reusable(&mut self, mut is_reusable: impl FnMut(u64, Run) -> bool) -> Vec<Run> {
        self.awaiting_views.extract_if(.., |(version, run)| is_reusable(*version, *run)).map(|(_, run)| run).collect()
    }
}
