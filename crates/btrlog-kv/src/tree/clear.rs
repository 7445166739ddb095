//! Deleting a range. The leaves at its two ends lose their keys one by one, and all between them is cut off unread.
//!
//! The paths to those two leaves stay, and cover the gap afterwards. So no other node changes, whatever the range holds.

use std::ops::Range;

use super::garbage::FIRST_KEY;
use super::reshape::copy;
use super::{ROOT, Staged, Tree};
use crate::Result;
use crate::keys::Key;
use crate::page::{Cell, LeafValue, Page, PageId};
use crate::redo::Ops;
use crate::span::Span;

/// The merges after one range delete may change what the next one cuts.
const SPARE_PAGES: u32 = 2;

/// An inner node on the way to a key, and the child that the way takes.
#[derive(Debug)]
struct Step {
    id: PageId,
    index: usize,
    count: usize,
    /// The keys that the child covers.
    covered: Span,
}

/// Children of one node that lie wholly in the range.
#[derive(Debug)]
struct Gap {
    parent: PageId,
    children: Range<usize>,
    covered: Span,
}

impl Tree {
    /// Counts the free pages that a commit's range deletes take, as the tree is now, and brings their paths into the cache.
    #[inline]
    pub fn plan_cuts(&self, ops: Ops<'_>, staged: &mut Staged<'_>) -> Result<()> {
        if staged.clears > 0 {
            let count = ops.clears().map(|span| Ok(self.gaps(&span)?.len() as u32)).sum::<Result<u32>>()?;
            staged.cuts = if count == 0 { 0 } else { count + SPARE_PAGES };
        }
        Ok(())
    }

    pub(super) fn clear(&self, version: u64, span: &Span, may_draw: bool) -> Result<()> {
        let Some(root) = self.root(span.space) else { return Ok(()) };
        let gaps = self.gaps(span)?;
        let has_cut = !gaps.is_empty();
        for gap in gaps {
            self.cut(version, gap)?;
            self.cache.write_back_excess()?;
        }
        let ends = [span.first(), span.limit()];
        let mut has_shrunk = false;
        for end in ends {
            let page = self.find(root, end.bytes)?.body.page.clone();
            let keys = page.node().cells().map(|cell| Key { bytes: cell.key, ..end });
            for key in keys.filter(|&key| span.contains(key)) {
                has_shrunk |= self.change(version, root, key, None)?;
                self.history.make_room();
            }
        }
        if has_cut {
            // A node that has lost its siblings gets others only once its parent has been merged.
            let depth = copy(&self.pin(root)?).node().level();
            (0..depth).flat_map(|_| ends).try_for_each(|end| self.merge(root, end.bytes, true, may_draw))?;
        } else if has_shrunk {
            ends.into_iter().try_for_each(|end| self.merge(root, end.bytes, false, may_draw))?;
        }
        Ok(())
    }

    /// Moves the children to a new node, which is the root of a tree that never changes.
    fn cut(&self, version: u64, Gap { parent, children, covered }: Gap) -> Result<()> {
        let parent = self.pin(parent)?;
        let page = copy(&parent);
        let build = |cells: &[Cell<'_>]| Page::build(self.storage.page_size, page.node().level(), cells);
        let mut kept: Vec<_> = page.node().cells().collect();
        let link = self.garbage.lock().last_root().unwrap_or(ROOT).to_le_bytes();
        // The link fits, since a child stays behind.
        let mut gone = vec![Cell { key: &[], value: LeafValue::plain(&link) }];
        gone.extend(kept.drain(children));
        (gone[1].key, kept[0].key) = (FIRST_KEY, &[]);
        let top = self.new_node()?;
        let root = top.id;
        self.install(vec![(top, Some(build(&gone)))]);
        let cut = self.history.record_cut(version, covered, root);
        self.garbage.lock().push(root, version, cut);
        self.install(vec![(parent, Some(build(&kept)))]);
        Ok(())
    }

    /// Without the commit lock the two paths may be of different moments, and the result is only a guess.
    fn gaps(&self, span: &Span) -> Result<Vec<Gap>> {
        let Some(root) = self.root(span.space) else { return Ok(Vec::new()) };
        let (left, right) = (self.path(root, span.first())?, self.path(root, span.limit())?);
        let mut gaps = Vec::new();
        let mut above: Option<(&Step, &Step)> = None;
        for (left, right) in left.iter().zip(&right) {
            let mut add = |parent, children: Range<usize>, start: Option<&Vec<u8>>, end: Option<&Vec<u8>>| {
                let start = start.filter(|_| !children.is_empty()).cloned();
                let covered = start.map(|start| Span { space: span.space, start, end: end.cloned() });
                gaps.extend(covered.map(|covered| Gap { parent, children, covered }));
            };
            let (after_left, before_right) = (left.covered.end.as_ref(), Some(&right.covered.start));
            match above.filter(|_| left.id != right.id) {
                None => add(left.id, left.index + 1..right.index, after_left, before_right),
                Some((above_left, above_right)) => {
                    add(left.id, left.index + 1..left.count, after_left, above_left.covered.end.as_ref());
                    add(right.id, 0..right.index, Some(&above_right.covered.start), before_right);
                }
            }
            above = Some((left, right));
        }
        Ok(gaps)
    }

    fn path(&self, root: PageId, key: Key<'_>) -> Result<Vec<Step>> {
        let (mut path, mut id) = (Vec::<Step>::new(), root);
        self.descend(root, |node, is_root| {
            if is_root {
                path.clear();
                id = root;
            }
            let (index, count) = (node.route(key.bytes), node.count());
            let mut covered = path.last().map_or(Span::all(key.space), |above| above.covered.clone());
            if index > 0 {
                covered.start = node.cell(index).key.to_vec();
            }
            if index + 1 < count {
                covered.end = Some(node.cell(index + 1).key.to_vec());
            }
            path.push(Step { id: std::mem::replace(&mut id, node.child(index)), index, count, covered });
            index
        })?;
        Ok(path)
    }
}
