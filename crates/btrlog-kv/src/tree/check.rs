//! Verifying a checkpoint on the disk, past the cache.

use super::{ROOT, Tree, misplaced};
use crate::page::{Page, PageId};
use crate::storage::{LargeValue, Stored, Superblock};
use crate::{Checked, Error, Result};

struct Walk<'a> {
    stored: Stored<'a>,
    found: Checked,
}

impl Tree {
    /// No later checkpoint may commit meanwhile.
    pub fn check(&self, superblock: &Superblock) -> Result<Checked> {
        let mut walk = Walk { stored: Stored::read(&self.storage, superblock)?, found: Checked::default() };
        walk.visit(ROOT, None, (&[], None))?;
        walk.stored.finish().map(|()| walk.found)
    }
}

impl Walk<'_> {
    fn visit(&mut self, id: PageId, level: Option<u8>, (low, high): (&[u8], Option<&[u8]>)) -> Result<()> {
        let mut page = Page::zeroed(self.stored.page_size);
        self.stored.take_node(id, &mut page)?;
        self.found.pages += 1;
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
        self.stored.take_value(&large, &mut Vec::new())?;
        self.found.pages += large.runs.iter().map(|run| u64::from(run.count)).sum::<u64>();
        Ok(large.size)
    }
}
