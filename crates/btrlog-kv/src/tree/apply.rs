//! Putting a commit into the leaves. Recovery and restore come the same way.

use super::reshape::is_underfull;
use super::{Leaf, Staged, Tree};
use crate::Result;
use crate::keys::Key;
use crate::page::{Cell, LeafValue, PageId, fits_leaf};
use crate::redo::{Op, Ops};
use crate::span::{End, Span};
use crate::storage::LargeValue;

impl Tree {
    /// Only one thread at a time may call it, with rising versions. A failure may leave it half done.
    pub fn apply(&self, version: u64, ops: Ops<'_>, mut staged: Staged<'_>) -> Result<()> {
        self.cache.begin(version);
        // Splits count on the free pages, and so do the cuts that are still to come.
        let (has_no_puts, mut clears_left) = (staged.nodes == 0, staged.clears);
        for (index, op) in ops.enumerate() {
            if index > 0 {
                self.cache.write_back_excess()?;
            }
            clears_left -= usize::from(matches!(op, Op::Clear(..)));
            let may_draw = has_no_puts && clears_left == 0;
            match op {
                Op::Set(key, value) => self.set(version, key, value, &mut staged, may_draw)?,
                Op::Clear(start, end) => self.clear(version, &Span::between(start, end), may_draw)?,
            }
        }
        Ok(())
    }

    #[inline]
    fn set(
        &self,
        version: u64,
        key: Key<'_>,
        value: Option<&[u8]>,
        staged: &mut Staged<'_>,
        may_draw: bool,
    ) -> Result<()> {
        let root = match self.root(key.space) {
            Some(root) => root,
            None if value.is_none() => return Ok(()),
            None => self.plant_named_root()?,
        };
        let is_underfull = match value {
            Some(value) if !fits_leaf(self.storage.page_size, key.bytes, value) => {
                self.change(version, root, key, Some(LeafValue { bytes: &staged.next().encode(), is_large: true }))?
            }
            _ => self.change(version, root, key, value.map(LeafValue::plain))?,
        };
        self.history.make_room();
        if is_underfull { self.merge(root, key.bytes, false, may_draw) } else { Ok(()) }
    }

    /// Applies changes during recovery. They get version 0, since no view can be older.
    pub fn replay(&self, ops: Ops<'_>) -> Result<()> {
        self.cache.write_back_excess()?;
        self.apply(0, ops.clone(), self.stage(ops.clone())?)?;
        // What cannot be freed must not keep the database from opening.
        self.collect(self.share_of_garbage(&ops), true).or_else(|_| self.health.check())
    }

    /// How many nodes of deleted ranges make up for those that these changes may add.
    pub fn share_of_garbage(&self, ops: &Ops<'_>) -> usize {
        4 + 4 * ops.size() / self.storage.page_size
    }

    /// Brings a commit's leaves into the cache, so that it is unlikely to wait for the disk while others wait for it.
    /// It also counts them, since room is set aside for each.
    pub fn prefetch(&self, ops: Ops<'_>, staged: &mut Staged<'_>) -> Result<()> {
        self.health.check()?;
        let mut keys = ops.sets().map(|(key, _)| key).peekable();
        let mut loads_left = self.cache.frame_count() / 8;
        while let Some(first) = keys.next() {
            let Some(root) = self.root(first.space) else {
                staged.leaves -= std::iter::from_fn(|| keys.next_if(|key| key.space == first.space)).count() as u64;
                continue;
            };
            // More leaves would evict each other, so for those their parents have to do.
            let level = u8::from(loads_left == 0);
            loads_left = loads_left.saturating_sub(1);
            if keys.peek().is_none() && level == 0 {
                return self.find(root, first.bytes).map(drop);
            }
            let end = self.find_with_bound(root, level, End::Front, |node| node.route(first.bytes))?.1;
            let is_in_leaf = |key: &Key<'_>| {
                key.space == first.space && key.bytes >= first.bytes && end.as_deref().is_none_or(|end| key.bytes < end)
            };
            staged.leaves -= std::iter::from_fn(|| keys.next_if(is_in_leaf)).count() as u64;
        }
        Ok(())
    }

    /// Returns whether the leaf has shrunk so far that it should be merged.
    pub(super) fn change(
        &self,
        version: u64,
        root: PageId,
        stored: Key<'_>,
        value: Option<LeafValue<'_>>,
    ) -> Result<bool> {
        let key = stored.bytes;
        let (frame, mut body) = loop {
            let Leaf { frame, body } = self.find(root, key)?;
            let id = body.id;
            drop(body);
            // Nobody else changes the tree, but the leaf may have been evicted.
            let body = frame.write();
            if body.id == id {
                break (frame, body);
            }
        };
        let node = body.page.node();
        let place = node.search(key);
        let old = place.ok().map(|index| node.cell(index).value);
        if old.is_none() && value.is_none() {
            return Ok(false);
        }
        self.history.record(version, stored, old);
        if let Some(old) = old.filter(|old| old.is_large) {
            LargeValue::decode(old.bytes)?.runs.into_iter().for_each(|run| self.free(version, run));
        }
        let used = node.used();
        match (value, place) {
            (Some(value), _) if !body.page.put(place, Cell { key, value }) => {
                drop(body);
                return self.split(root, Cell { key, value }).map(|()| false);
            }
            (None, Ok(index)) => body.page.remove(index),
            _ => {}
        }
        self.cache.mark_dirty(frame, &mut body);
        Ok(body.page.node().used() < used && is_underfull(&body.page))
    }
}
