//! Verifying a checkpoint on the disk, past the cache.

use super::{ROOT, Tree, misplaced};
use crate::page::{Page, PageId};
use crate::storage::{LargeValue, MapEntry, Storage, Superblock};
use crate::{Checked, Error, Result};

struct Walk<'a> {
    storage: &'a Storage,
    epoch: u64,
    /// A page is cleared when it is reached, so a second visit fails, and what is left has leaked.
    map: Vec<u8>,
    found: Checked,
}

impl Tree {
    /// No later checkpoint may commit meanwhile.
    pub fn check(&self, superblock: &Superblock) -> Result<Checked> {
        let map = self.storage.read_map(superblock)?;
        let epoch = superblock.epoch;
        let mut walk = Walk { storage: &self.storage, epoch, map, found: Checked::default() };
        walk.visit(ROOT, None, (&[], None))?;
        match walk.map.iter().position(|&entry| !MapEntry(entry).is_free()) {
            Some(id) => Err(Error::damaged(format!("page {id} is in the map and not in the tree"))),
            None => Ok(walk.found),
        }
    }
}

impl Walk<'_> {
    fn take(&mut self, id: PageId) -> MapEntry {
        self.found.pages += 1;
        MapEntry(self.map.get_mut(id as usize).map_or(0, std::mem::take))
    }

    fn visit(&mut self, id: PageId, level: Option<u8>, (low, high): (&[u8], Option<&[u8]>)) -> Result<()> {
        let mut page = Page::zeroed(self.storage.page_size);
        self.storage.load(id, self.take(id), self.epoch, &mut page)?;
        let node = page.node();
        if level.is_some_and(|level| level != node.level()) {
            return Err(misplaced(id));
        }
        self.found.depth = self.found.depth.max(usize::from(node.level()) + 1);
        let keys: Vec<_> = node.cells().skip(usize::from(node.level() > 0)).map(|cell| cell.key).collect();
        let is_within = |key: &&[u8]| low <= *key && high.is_none_or(|high| *key < high);
        if !keys.is_sorted_by(|a, b| a < b) || !keys.iter().all(is_within) {
            return Err(Error::damaged(format!("page {id} has keys out of order")));
        }
        for (index, cell) in node.cells().enumerate() {
            if let Some(level) = node.level().checked_sub(1) {
                let bounds = (if index == 0 { low } else { cell.key }, keys.get(index).copied().or(high));
                self.visit(node.child(index), Some(level), bounds)?;
                continue;
            }
            let size = if cell.value.is_large { self.visit_value(cell.value.bytes)? } else { cell.value.bytes.len() };
            self.found.entries += 1;
            self.found.bytes += (cell.key.len() + size) as u64;
        }
        Ok(())
    }

    fn visit_value(&mut self, reference: &[u8]) -> Result<usize> {
        let large = LargeValue::decode(reference)?;
        if let Some(id) = large.runs.iter().flat_map(|run| run.ids()).find(|&id| !self.take(id).is_value()) {
            return Err(Error::damaged(format!("page {id} holds a value, and the map says otherwise")));
        }
        self.storage.read_value(&large, &mut Vec::new()).map(|()| large.size)
    }
}
