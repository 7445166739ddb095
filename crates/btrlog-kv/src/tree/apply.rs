//! Putting a commit into the leaves. Recovery and restore come the same way.

use super::reshape::is_underfull;
use super::{Leaf, Staged, Tree};
use crate::Result;
use crate::page::{Cell, LeafValue, fits_leaf};
use crate::redo::Ops;
use crate::storage::LargeValue;

impl Tree {
    /// Only one thread at a time may call it, with rising versions. A failure may leave it half done.
    pub fn apply(&self, version: u64, ops: Ops<'_>, mut staged: Staged<'_>) -> Result<()> {
        self.cache.begin(version);
        // Splits count on the free pages.
        let may_draw = staged.nodes == 0;
        for (index, (key, value)) in ops.enumerate() {
            if index > 0 {
                self.cache.write_back_excess()?;
            }
            let is_underfull = match value {
                Some(value) if !fits_leaf(self.storage.page_size, key, value) => {
                    self.change(version, key, Some(LeafValue { bytes: &staged.next().encode(), is_large: true }))?
                }
                _ => self.change(version, key, value.map(LeafValue::plain))?,
            };
            if is_underfull {
                self.merge(key, may_draw)?;
            }
        }
        Ok(())
    }

    /// Applies changes during recovery. They get version 0, since no view can be older.
    pub fn replay(&self, ops: Ops<'_>) -> Result<()> {
        self.cache.write_back_excess()?;
        self.apply(0, ops.clone(), self.stage(ops)?)
    }

    /// Brings a commit's leaves into the cache, so that it is unlikely to wait for the disk while others wait for it.
    pub fn prefetch(&self, ops: Ops<'_>, staged: &mut Staged<'_>) -> Result<()> {
        self.health.check()?;
        let mut last = None;
        for (key, _) in ops.take(self.cache.frame_count() / 8) {
            let id = self.find(key)?.body.id;
            staged.leaves -= u64::from(std::mem::replace(&mut last, id) == id);
        }
        Ok(())
    }

    /// Returns whether the leaf has shrunk so far that it should be merged.
    fn change(&self, version: u64, key: &[u8], value: Option<LeafValue<'_>>) -> Result<bool> {
        let (frame, mut body) = loop {
            let Leaf { frame, body } = self.find(key)?;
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
        self.history.record(version, key, old);
        if let Some(old) = old.filter(|old| old.is_large) {
            LargeValue::decode(old.bytes)?.runs.into_iter().for_each(|run| self.free(version, run));
        }
        let used = node.used();
        match (value, place) {
            (Some(value), _) if !body.page.put(place, Cell { key, value }) => {
                drop(body);
                return self.split(Cell { key, value }).map(|()| false);
            }
            (None, Ok(index)) => body.page.remove(index),
            _ => {}
        }
        self.cache.mark_dirty(frame, &mut body);
        Ok(body.page.node().used() < used && is_underfull(&body.page))
    }
}
