//! Splits and merges. Each is worked out on copies, with its pages pinned, and then shown to readers in one step.

use super::{Tree, misplaced};
use crate::Result;
use crate::cache::Pin;
use crate::page::{Cell, LeafValue, Page, PageId, capacity, with_cell};
use crate::storage::Run;

/// A page and its new contents, or `None` if it leaves the tree.
type Edit<'a> = (Pin<'a>, Option<Page>);

pub fn is_underfull(page: &Page) -> bool {
    page.node().used() < capacity(page.bytes().len()) / 4
}

impl Tree {
    /// Puts a cell that its leaf has no room for.
    pub(super) fn split(&self, root: PageId, cell: Cell<'_>) -> Result<()> {
        let mut path = self.pin_path(root, cell.key)?;
        let mut edits = Vec::new();
        let mut raised: Option<(Vec<u8>, [u8; 4])> = None;
        while let Some(pin) = path.pop() {
            let cell = raised.as_ref().map_or(cell, |(key, child)| Cell { key, value: LeafValue::plain(child) });
            let mut page = copy(&pin);
            let place = page.node().search(cell.key);
            if page.put(place, cell) {
                edits.push((pin, Some(page)));
                break;
            }
            let (left, separator, right) = halve(&page, place, cell);
            let right_pin = self.new_node()?;
            let right_id = right_pin.id.to_le_bytes();
            edits.push((right_pin, Some(right)));
            if path.is_empty() {
                let left_pin = self.new_node()?;
                let left_id = left_pin.id.to_le_bytes();
                let children = [(&[][..], &left_id), (&separator, &right_id)];
                let cells = children.map(|(key, child)| Cell { key, value: LeafValue::plain(child) });
                let root = Page::build(self.storage.page_size, page.node().level() + 1, &cells);
                edits.extend([(left_pin, Some(left)), (pin, Some(root))]);
            } else {
                edits.push((pin, Some(left)));
            }
            raised = Some((separator, right_id));
        }
        self.install(edits);
        Ok(())
    }

    /// Merges the underfull nodes on the way to `key` with their siblings, from the leaf up, as far as the disk has room.
    /// It stops at the first that stays as it is, unless it `is_thorough`.
    pub(super) fn merge(&self, root: PageId, key: &[u8], is_thorough: bool, may_draw: bool) -> Result<()> {
        let mut path = self.pin_path(root, key)?;
        while let (Some(child), Some(parent)) = (path.pop(), path.last()) {
            if !is_underfull(&child.frame.read().page) {
                if is_thorough {
                    continue;
                }
                break;
            }
            let page = copy(parent);
            let index = page.node().route(key);
            let count = page.node().count();
            let is_merged = index > 0 && self.join(parent.id, &page, index, may_draw)?
                || index + 1 < count && self.join(parent.id, &page, index + 1, may_draw)?;
            // An only child gets siblings once its parent is merged.
            if !is_merged && count > 1 && !is_thorough {
                break;
            }
        }
        loop {
            let root = self.pin(root)?;
            let page = copy(&root);
            if page.node().level() == 0 || page.node().count() > 1 || !self.try_claim(&[root.id], may_draw)? {
                return Ok(());
            }
            let child = self.pin_child(&page, 0)?;
            self.install(vec![(root, Some(copy(&child))), (child, None)]);
        }
    }

    /// Merges the child at `index` into the one before, unless the result would soon have to be split again.
    fn join(&self, parent_id: PageId, parent: &Page, index: usize, may_draw: bool) -> Result<bool> {
        let pins = [self.pin_child(parent, index - 1)?, self.pin_child(parent, index)?];
        let [left, right] = pins.each_ref().map(copy);
        let level = left.node().level();
        let boundary = left.node().count();
        let mut cells: Vec<_> = left.node().cells().chain(right.node().cells()).collect();
        if level > 0 {
            cells[boundary].key = parent.node().cell(index).key;
        }
        let is_one_empty = boundary.min(right.node().count()) <= usize::from(level > 0);
        let size_max = capacity(self.storage.page_size) * if is_one_empty { 4 } else { 3 } / 4;
        if cells.iter().map(Cell::size).sum::<usize>() > size_max
            || !self.try_claim(&[parent_id, pins[0].id], may_draw)?
        {
            return Ok(false);
        }
        let joined = Page::build(self.storage.page_size, level, &cells);
        let mut parent = parent.clone();
        parent.remove(index);
        let [left, right] = pins;
        self.install(vec![(self.pin(parent_id)?, Some(parent)), (left, Some(joined)), (right, None)]);
        Ok(true)
    }

    /// Readers wait for no latch while they hold one, so these may be taken in any order.
    pub(super) fn install(&self, edits: Vec<Edit<'_>>) {
        let mut bodies: Vec<_> = edits.iter().map(|(pin, _)| pin.frame.write()).collect();
        for ((pin, page), body) in edits.iter().zip(&mut bodies) {
            match page {
                Some(page) => {
                    body.page.write(0, page.bytes());
                    self.cache.mark_dirty(pin.frame, body);
                }
                None => {
                    self.cache.discard(pin.frame, body);
                    // No view reads an old node, so only the checkpoint keeps it.
                    self.free(0, Run { start: pin.id, count: 1 });
                }
            }
        }
    }

    /// Pins every node from the root to the leaf that covers `key`.
    fn pin_path(&self, root: PageId, key: &[u8]) -> Result<Vec<Pin<'_>>> {
        let mut path = vec![self.pin(root)?];
        loop {
            let body = path[path.len() - 1].frame.read();
            let node = body.page.node();
            let Some(level) = node.level().checked_sub(1) else { return Ok(path) };
            let child = node.child(node.route(key));
            drop(body);
            path.push(self.pin_at(child, level)?);
        }
    }

    pub(super) fn pin_child(&self, parent: &Page, index: usize) -> Result<Pin<'_>> {
        self.pin_at(parent.node().child(index), parent.node().level() - 1)
    }

    pub(super) fn pin_at(&self, id: PageId, level: u8) -> Result<Pin<'_>> {
        Some(self.pin(id)?).filter(|pin| pin.frame.read().page.node().level() == level).ok_or_else(|| misplaced(id))
    }

    /// Nobody else may be able to free the page.
    pub(super) fn pin(&self, id: PageId) -> Result<Pin<'_>> {
        loop {
            if let Some(pin) = self.cache.load(id, self.cache.discards())? {
                return Ok(pin);
            }
        }
    }
}

pub(super) fn copy(pin: &Pin<'_>) -> Page {
    pin.frame.read().page.clone()
}

/// The two halves of a node with one more cell, and the least key of the right one.
fn halve(page: &Page, place: Result<usize, usize>, cell: Cell<'_>) -> (Page, Vec<u8>, Page) {
    let node = page.node();
    let page_size = page.bytes().len();
    let mut cells = with_cell(node, place, cell);
    let middle = if place == Err(node.count()) && node.is_ascending() {
        // Keys that arrive in order leave full pages behind. One old cell moves too, and takes the gap after it along:
        // keys that then descend into that gap would otherwise get a page each.
        cells.len() - 2
    } else {
        let total = cells.iter().map(Cell::size).sum::<usize>();
        let mut left = 0;
        let larger_half = |&middle: &usize| {
            left += cells[middle - 1].size();
            usize::max(left, total - left)
        };
        (1..cells.len()).min_by_key(larger_half).expect("a full node has two cells")
    };
    let separator = match node.level() {
        0 => {
            let (before, after) = (cells[middle - 1].key, cells[middle].key);
            let shared = before.iter().zip(after).take_while(|(a, b)| a == b).count();
            &after[..after.len().min(shared + 1)]
        }
        _ => std::mem::take(&mut cells[middle].key),
    };
    let build = |cells| Page::build(page_size, node.level(), cells);
    (build(&cells[..middle]), separator.to_vec(), build(&cells[middle..]))
}
