//! Verifying a checkpoint on the disk, past the cache.

use super::garbage::first_left;
use super::{ROOT, Tree, misplaced};
use crate::keys::{Key, Keyspace};
use crate::page::{Page, PageId};
use crate::storage::{LEVELS_MAX, LargeValue, Roots, Stored, Superblock};
use crate::{Checked, Error, Result};

struct Walk<'a> {
    stored: Stored<'a>,
    found: Checked,
    /// The tree that it is in, or `None` among the subtrees of deleted ranges.
    space: Option<Keyspace>,
    last_table: String,
}

impl Tree {
    /// No later checkpoint may commit meanwhile.
    pub fn check(&self, superblock: &Superblock) -> Result<Checked> {
        let stored = Stored::read(&self.storage, superblock)?;
        let mut walk = Walk { stored, found: Checked::default(), space: None, last_table: String::new() };
        walk.visit_all(&superblock.roots)?;
        walk.stored.finish().map(|()| walk.found)
    }
}

impl Walk<'_> {
    fn visit_all(&mut self, roots: &Roots) -> Result<()> {
        let mut cut = roots.last_cut;
        for older in (0..roots.cut_count).rev() {
            cut = self.visit_rest(cut, None, if older == 0 { &roots.freed } else { &[0; LEVELS_MAX] })?;
        }
        self.space = Some(Keyspace::Unnamed);
        self.visit(ROOT, None, (&[], None))?;
        self.space = Some(Keyspace::Named);
        if roots.named == ROOT { Ok(()) } else { self.visit(roots.named, None, (&[], None)) }
    }

    fn load(&mut self, id: PageId, level: Option<u8>) -> Result<Page> {
        let mut page = Page::zeroed(self.stored.page_size);
        self.stored.take_node(id, &mut page)?;
        self.found.pages += 1;
        if level.is_some_and(|level| level != page.node().level()) { Err(misplaced(id)) } else { Ok(page) }
    }

    /// Visits what has not been freed of a subtree that was cut off, and returns its first child.
    fn visit_rest(&mut self, id: PageId, level: Option<u8>, freed: &[u16; LEVELS_MAX]) -> Result<PageId> {
        let page = self.load(id, level)?;
        let node = page.node();
        let (first, below) = (first_left(id, node, level.is_none(), freed)?, node.level() - 1);
        for index in first..node.count() {
            match index == first && below > 0 {
                true => self.visit_rest(node.child(index), Some(below), freed).map(drop)?,
                false => self.visit(node.child(index), Some(below), (&[], None))?,
            }
        }
        Ok(node.child(0))
    }

    fn visit(&mut self, id: PageId, level: Option<u8>, (low, high): (&[u8], Option<&[u8]>)) -> Result<()> {
        let page = self.load(id, level)?;
        let node = page.node();
        if self.space.is_some() {
            self.found.depth = self.found.depth.max(usize::from(node.level()) + 1);
        }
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
            let Some(space) = self.space else { continue };
            let nameless = || Error::damaged(format!("page {id} has a key without a table"));
            let (table, key) = Key { space, bytes: cell.key }.split().ok_or_else(nameless)?;
            if let Some(table) = table.filter(|table| *table != self.last_table) {
                table.clone_into(&mut self.last_table);
                self.found.tables += 1;
            }
            self.found.entries += 1;
            self.found.bytes += (key.len() + size) as u64;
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
