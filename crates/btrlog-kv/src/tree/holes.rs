//! Living with holes in the sparse layout's file of pages, which shrinking and [`Release::Trim`] make.
//!
//! A write into a hole needs room on the disk, and a changed page that cannot be written stops the database and its
//! recovery alike. So a node is **claimed** before it changes: its holes get their space, which it keeps until a
//! checkpoint has the change. Free pages are written in full before they are used.
//!
//! On a full disk, deletes take that space from a **reserve** of free pages, and the old copies of the nodes that they
//! have changed fill the reserve again.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::Tree;
use super::allocate::growth_step;
use crate::error::found_room;
use crate::keys::Key;
use crate::page::PageId;
use crate::redo::{Op, Ops};
use crate::span::Span;
use crate::storage::{Run, Sparse};
use crate::{Release, Result};

/// One page of the reserve is enough for a node, unless somebody else takes the space first.
const DRAWS_MAX: usize = 2;
/// A full disk is slow to refuse a write, so the reserve is not tried after every node.
const TRIMS_PER_REFILL: usize = 16;

/// How much of its stride a page has on the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fill {
    Unknown,
    /// Only the slots that the maps name have space.
    Trimmed,
    Whole,
    /// It is whole, and must stay so until the round ends.
    Claimed,
}

#[derive(Debug, Default)]
pub struct Holes {
    /// Rises whenever the claims lapse. It is 0 while the file has no holes, and then nothing here costs anything.
    round: AtomicU64,
    /// Held while a page's holes change.
    fills: Mutex<Fills>,
}

#[derive(Debug, Default)]
struct Fills(Vec<Fill>);

impl Fills {
    /// The file grows by whole pages.
    fn of(&mut self, run: Run) -> &mut [Fill] {
        let end = run.ids().end as usize;
        self.0.resize(self.0.len().max(end), Fill::Whole);
        &mut self.0[run.start as usize..end]
    }

    fn at(&mut self, id: PageId) -> &mut Fill {
        &mut self.of(Run { start: id, count: 1 })[0]
    }
}

impl Holes {
    #[inline]
    pub fn round(&self) -> u64 {
        self.round.load(Relaxed)
    }

    #[inline]
    pub fn may_exist(&self) -> bool {
        self.round() > 0
    }

    /// Nobody may be changing the tree, and a checkpoint must follow before anything is trimmed.
    pub fn expect(&self, page_count: u32) {
        if !self.may_exist() {
            *self.fills.lock() = Fills(vec![Fill::Unknown; page_count as usize]);
            self.round.store(1, Relaxed);
        }
    }

    /// Nobody may be changing the tree, and a checkpoint of it as it is must be durable before anything is trimmed.
    pub fn end_round(&self) {
        if self.may_exist() {
            let mut fills = self.fills.lock();
            fills.0.iter_mut().filter(|fill| **fill == Fill::Claimed).for_each(|fill| *fill = Fill::Whole);
            self.round.fetch_add(1, Relaxed);
        }
    }
}

impl Tree {
    fn sparse(&self) -> &Sparse {
        self.storage.sparse().expect("only the sparse layout has holes among its pages")
    }

    /// Learns what earlier openings have left.
    pub fn find_holes(&self) -> Result<()> {
        let Some(Sparse { release, .. }) = self.storage.sparse() else { return Ok(()) };
        let page_count = self.space.lock().page_count;
        let is_expected = *release == Release::Trim || self.holes.may_exist();
        if !is_expected && self.sparse().pages.next_hole(0)? >= self.sparse().offset(page_count) {
            return Ok(());
        }
        self.holes.expect(page_count);
        let free = std::mem::take(&mut self.space.lock().free);
        free.into_runs().try_for_each(|run| self.give_as_found(run))
    }

    /// Before a replay that has found no room: gives back all that the checkpoint does not need, so that the replay
    /// takes one slot for each page, where its commits had claimed them all. [`Tree::find_holes`] must follow the replay.
    pub(super) fn give_all_back(&self) -> Result<()> {
        let Some(sparse) = self.storage.sparse() else { return Ok(()) };
        let (page_count, mut free) = {
            let space = self.space.lock();
            (space.page_count, space.free.clone())
        };
        let capacity = self.storage.page_capacity()?;
        if capacity > page_count {
            free.give(Run { start: page_count, count: capacity - page_count });
        }
        sparse.avoid_deltas(true);
        (0..page_count).try_for_each(|id| sparse.release_superseded(id, Release::Trim).map(drop))?;
        free.into_runs().try_for_each(|run| self.storage.release_run(run, Release::Trim))?;
        self.holes.expect(capacity);
        Ok(())
    }

    /// Claims the nodes that these changes cannot do without. Only the holder of the commit lock may draw on the
    /// reserve, since a commit counts on the free pages from then on.
    #[inline]
    pub fn claim(&self, ops: Ops<'_>, may_draw: bool) -> Result<()> {
        if self.holes.may_exist() { self.claim_paths(ops, may_draw) } else { Ok(()) }
    }

    fn claim_paths(&self, mut ops: Ops<'_>, may_draw: bool) -> Result<()> {
        ops.try_for_each(|op| match op {
            // A put may split every node on its way.
            Op::Set(key, value) => self.claim_path(key, value.is_some(), may_draw),
            Op::Clear(start, end) => {
                let span = Span::between(start, end);
                [span.first(), span.limit()].into_iter().try_for_each(|key| self.claim_path(key, true, may_draw))
            }
        })
    }

    /// Claims every node on the way to a key, or only its leaf if that has the key.
    fn claim_path(&self, Key { space, bytes: key }: Key<'_>, is_whole: bool, may_draw: bool) -> Result<()> {
        let Some(root) = self.root(space) else { return Ok(()) };
        let mut path = Vec::new();
        let leaf = self.descend(root, |node, is_root| {
            if is_root {
                path.clear();
            }
            let index = node.route(key);
            path.push(node.child(index));
            index
        })?;
        let id = leaf.body.id.unwrap_or(root);
        let is_present = leaf.body.page.node().search(key).is_ok();
        drop(leaf);
        if is_whole {
            path.into_iter().chain([root]).try_for_each(|id| self.claim_node(id, may_draw))
        } else if is_present {
            self.claim_node(id, may_draw)
        } else {
            Ok(())
        }
    }

    /// Claims the nodes of a merge. Returns false if there is no room, and then the merge is left out.
    pub(super) fn try_claim(&self, ids: &[PageId], may_draw: bool) -> Result<bool> {
        // A replay repeats what its commits have claimed.
        if !self.holes.may_exist() || self.cache.is_replaying() {
            return Ok(true);
        }
        found_room(ids.iter().try_for_each(|&id| self.claim_node(id, may_draw)))
    }

    fn claim_node(&self, id: PageId, may_draw: bool) -> Result<()> {
        let mut filled = self.fill_node(id);
        if !may_draw || found_room(filled.clone())? {
            return filled;
        }
        for _ in 0..DRAWS_MAX {
            let Some(run) = self.space.lock().free.take(1, 1) else { break };
            self.punch(run)?;
            filled = self.fill_node(id);
            if found_room(filled.clone())? {
                break;
            }
        }
        // Takes back what the node has left over, before another program does.
        self.refill_reserve()?;
        filled
    }

    fn fill_node(&self, id: PageId) -> Result<()> {
        let mut fills = self.holes.fills.lock();
        let fill = fills.at(id);
        if matches!(fill, Fill::Unknown | Fill::Trimmed) {
            // A failure may have got part of the way.
            *fill = Fill::Unknown;
            self.sparse().pages.allocate(self.sparse().offset(id), self.storage.stride() as u64)?;
        }
        *fill = Fill::Claimed;
        Ok(())
    }

    fn reserve_lacking(&self) -> u32 {
        let space = self.space.lock();
        growth_step(space.page_count).saturating_sub(space.free.count())
    }

    /// Brings the reserve back to its size, as far as the disk allows.
    pub(super) fn refill_reserve(&self) -> Result<()> {
        if self.holes.may_exist() {
            let _growth = self.growth.lock();
            let is_whole = found_room(self.grow_by(self.reserve_lacking()))?;
            // A delta would stay beside its base, and so the node would give back less than it has drawn.
            self.sparse().avoid_deltas(!is_whole);
        }
        Ok(())
    }

    /// Trims nodes until the reserve is whole. It must follow a checkpoint.
    pub fn regain_reserve(&self, page_count: u32) -> Result<()> {
        let mut trimmed = 0usize;
        for wanted in [Fill::Whole, Fill::Unknown] {
            for id in (0..page_count).take_while(|_| self.reserve_lacking() > 0) {
                if self.trim_node(id, &[wanted])? {
                    trimmed += 1;
                    if trimmed.is_multiple_of(TRIMS_PER_REFILL) {
                        self.refill_reserve()?;
                    }
                }
            }
        }
        self.refill_reserve()
    }

    /// Releases the old copies that a checkpoint has left, as the settings say.
    pub fn release_old_copies(&self, page_count: u32) -> Result<()> {
        match self.storage.release() {
            Release::Keep => Ok(()),
            Release::Zero => (0..page_count)
                .try_for_each(|id| self.cache.release_superseded(self.sparse(), id, Release::Zero).map(drop)),
            Release::Trim => self.trim_nodes(page_count, false),
        }
    }

    /// Trims the nodes that have changed since they last were, or all. It must follow a checkpoint.
    pub fn trim_nodes(&self, page_count: u32, all: bool) -> Result<()> {
        let wanted: &[Fill] = if all { &[Fill::Whole, Fill::Unknown] } else { &[Fill::Whole] };
        (0..page_count).try_for_each(|id| self.trim_node(id, wanted).map(drop))
    }

    fn trim_node(&self, id: PageId, wanted: &[Fill]) -> Result<bool> {
        let mut fills = self.holes.fills.lock();
        let fill = fills.at(id);
        if !wanted.contains(fill) {
            return Ok(false);
        }
        let before = std::mem::replace(fill, Fill::Unknown);
        let is_node = self.cache.release_superseded(self.sparse(), id, Release::Trim)?;
        *fill = if is_node { Fill::Trimmed } else { before };
        Ok(is_node)
    }

    /// Turns the free pages beyond the reserve into holes. `commit_lock` is let go once they are out of every commit's
    /// reach.
    pub fn trim_free<Guard>(&self, commit_lock: Guard) -> Result<()> {
        // Whoever finds no page meanwhile waits here, and does not grow the file.
        let _growth = self.growth.lock();
        let surplus = {
            let space = &mut *self.space.lock();
            let reserve = space.free.take_lowest(growth_step(space.page_count));
            std::mem::replace(&mut space.free, reserve)
        };
        drop(commit_lock);
        // Each run is tried, even after a failure, so that none is lost.
        surplus.into_runs().map(|run| self.punch(run)).fold(Ok(()), Result::and)
    }

    /// Frees pages that nobody needs any more, in a file that may have holes.
    pub(super) fn release_among_holes(&self, run: Run, release: Release) -> Result<()> {
        if release == Release::Trim {
            return self.punch(run);
        }
        self.split_at_holes(run)?.into_iter().try_for_each(|(part, is_whole)| match is_whole {
            true => self.storage.release_run(part, release).map(|()| self.space.lock().free.give(part)),
            false => self.punch(part),
        })
    }

    fn punch(&self, run: Run) -> Result<()> {
        let mut fills = self.holes.fills.lock();
        fills.of(run).fill(Fill::Trimmed);
        let trimmed = self.storage.release_run(run, Release::Trim);
        self.space.lock().free_with_holes.give(run);
        trimmed
    }

    /// Makes up to `count` free pages with holes fit for use, and returns how many. The caller holds `growth`.
    pub(super) fn fill_free_pages(&self, count: u32) -> Result<u32> {
        let mut filled = 0;
        while filled < count {
            let Some(run) = self.space.lock().free_with_holes.take(1, count - filled) else { break };
            let written = self.sparse().fill_run(run);
            self.holes.fills.lock().of(run).fill(if written.is_ok() { Fill::Whole } else { Fill::Unknown });
            self.give_as_found(run).and(written)?;
            filled += run.count;
        }
        Ok(filled)
    }

    fn give_as_found(&self, run: Run) -> Result<()> {
        let parts = self.split_at_holes(run).inspect_err(|_| self.space.lock().free_with_holes.give(run))?;
        let space = &mut *self.space.lock();
        for (part, is_whole) in parts {
            if is_whole { space.free.give(part) } else { space.free_with_holes.give(part) }
        }
        Ok(())
    }

    /// Cuts a run into parts, and says of each whether its pages are whole.
    fn split_at_holes(&self, run: Run) -> Result<Vec<(Run, bool)>> {
        let mut fills = self.holes.fills.lock();
        let mut parts = Vec::<(Run, bool)>::new();
        let mut hole = None;
        for (id, fill) in run.ids().zip(fills.of(run)) {
            if *fill == Fill::Unknown {
                let start = self.sparse().offset(id);
                let next =
                    hole.filter(|&hole| hole >= start).map_or_else(|| self.sparse().pages.next_hole(start), Ok)?;
                hole = Some(next);
                if next >= self.sparse().offset(id + 1) {
                    *fill = Fill::Whole;
                }
            }
            let is_whole = matches!(fill, Fill::Whole | Fill::Claimed);
            match parts.last_mut() {
                Some((part, is_part_whole)) if *is_part_whole == is_whole => part.count += 1,
                _ => parts.push((Run { start: id, count: 1 }, is_whole)),
            }
        }
        Ok(parts)
    }
}
