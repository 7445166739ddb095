//! One leaf's worth of a range, copied out so that no latch is held between two entries.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use crate::Result;
use crate::keys::Key;
use crate::page::{LeafValue, Node, PageId};
use crate::span::{End, Span};
use crate::tree::{Tree, View};
use crate::workspace::Workspace;

/// A chunk takes at most this many changes that are not in its leaf, and about this many bytes of them. The rest is
/// left for the next chunk.
const OVERLAY_COUNT_MAX: usize = 256;
const OVERLAY_SIZE_MAX: usize = 64 << 10;

/// Where a key and then its value are in a buffer.
#[derive(Clone, Copy, Debug)]
pub struct Row {
    pub at: u32,
    pub value_size: u32,
    pub key_size: u16,
    pub is_large: bool,
}

impl Row {
    fn new(at: usize, key: &[u8], LeafValue { bytes, is_large }: LeafValue<'_>) -> Row {
        Row { at: at as u32, key_size: key.len() as u16, value_size: bytes.len() as u32, is_large }
    }

    #[inline]
    pub fn key(self, bytes: &[u8]) -> &[u8] {
        &bytes[self.at as usize..][..self.key_size.into()]
    }

    #[inline]
    pub fn value(self, bytes: &[u8]) -> &[u8] {
        &bytes[self.at as usize + usize::from(self.key_size)..][..self.value_size as usize]
    }
}

#[derive(Debug)]
pub struct Chunk {
    pub bytes: Arc<Vec<u8>>,
    pub rows: VecDeque<Row>,
    /// The addresses of the next leaf that have not been prefetched. Its cells are at the end.
    ahead: Range<usize>,
}

struct Draft {
    bytes: Vec<u8>,
    rows: VecDeque<Row>,
    /// The keys that it answers for.
    span: Span,
    end: End,
    ahead: Range<usize>,
}

impl Chunk {
    /// Takes the entries at one end of `rest`, which is not empty and shrinks by as much.
    pub fn fetch(view: &View<'_>, workspace: Option<&Workspace>, rest: &mut Span, end: End) -> Result<Chunk> {
        let tree = view.tree()?;
        let mut uncleared = None;
        let is_cleared = workspace.is_some_and(|workspace| workspace.narrow(uncleared.insert(rest.clone()), end));
        let span = uncleared.as_ref().unwrap_or(rest);
        let mut draft = match tree.root(span.space).filter(|_| !is_cleared) {
            Some(root) => Draft::read(tree, root, view.version, span, end)?,
            None => Draft { bytes: Vec::new(), rows: VecDeque::new(), span: span.clone(), end, ahead: 0..0 },
        };
        if let Some(workspace) = workspace {
            draft.overlay(workspace.writes_in(&draft.span).map(|(key, value)| (key, value.map(LeafValue::plain))));
        }
        match (end, draft.span.end) {
            (End::Front, Some(end)) => rest.start = end,
            (End::Front, None) => rest.end = Some(Vec::new()),
            (End::Back, _) => rest.end = Some(draft.span.start),
        }
        Ok(Chunk { bytes: Arc::new(draft.bytes), rows: draft.rows, ahead: draft.ahead })
    }

    /// With each row it asks for a little of the next leaf, whose copy then need not wait for the memory.
    #[inline]
    pub fn pop(&mut self, end: End) -> Option<Row> {
        if self.ahead.start < self.ahead.end {
            self.ahead.end -= 128;
            [self.ahead.end, self.ahead.end + 64].into_iter().for_each(btrlog_io::prefetch);
        }
        if end == End::Front { self.rows.pop_front() } else { self.rows.pop_back() }
    }

    /// Leaves the table's name out of the keys.
    pub fn strip(&mut self, size: usize) {
        for row in &mut self.rows {
            (row.at, row.key_size) = (row.at + size as u32, row.key_size - size as u16);
        }
    }
}

impl Draft {
    #[inline]
    fn read(tree: &Tree, root: PageId, version: u64, rest: &Span, end: End) -> Result<Draft> {
        let (draft, leaf_version) = Draft::copy_leaf(tree, root, rest, end)?;
        if tree.history.may_differ(leaf_version, version) { draft.turn_back(tree, version) } else { Ok(draft) }
    }

    #[inline(never)]
    fn turn_back(mut self, tree: &Tree, version: u64) -> Result<Draft> {
        let past = tree.history.past(self.span, self.end, version)?;
        match &past.cut {
            Some(cut) => self = Draft::copy_leaf(tree, cut.root, &past.span, self.end)?.0,
            None => {
                self.span = past.span.clone();
                self.drop_rows_beyond();
            }
        }
        self.overlay(past.values(&self.span));
        Ok(self)
    }

    fn copy_leaf(tree: &Tree, root: PageId, rest: &Span, end: End) -> Result<(Draft, u64)> {
        let next_leaf = Cell::new(0);
        let (leaf, boundary) = tree.find_with_bound(root, 0, end, |node| {
            let child = match end {
                End::Front => node.route(&rest.start),
                End::Back => count_below(node, rest.end.as_deref()).saturating_sub(1),
            };
            let next = if end == End::Front { child + 1 } else { child.wrapping_sub(1) };
            if node.level() == 1 && next < node.count() {
                next_leaf.set(tree.cache.prefetch(node.child(next)));
            }
            child
        })?;
        let ahead = Some(next_leaf.get())
            .filter(|&start| start > 0)
            .map_or(0..0, |start| start..start + tree.storage.page_size);
        let span = match (end, boundary) {
            (End::Front, Some(boundary)) if rest.end.as_ref().is_none_or(|end| boundary < *end) => {
                Span { space: rest.space, start: rest.start.clone(), end: Some(boundary) }
            }
            (End::Back, Some(boundary)) if boundary > rest.start => {
                Span { space: rest.space, start: boundary, end: rest.end.clone() }
            }
            _ => rest.clone(),
        };
        let node = leaf.body.page.node();
        // The copy comes first: it streams the page into the processor's cache.
        let bytes = leaf.body.page.bytes()[node.heap()..].to_vec();
        // A scan begins within its first leaf, and at the start of all others.
        let starts_within = node.count() > 0 && node.cell(0).key < &rest.start[..];
        let indexes = if starts_within { count_below(node, Some(&rest.start)) } else { 0 }
            ..count_below(node, rest.end.as_deref());
        let rows = node.extents(indexes).map(|(at, key_size, value_size, is_large)| Row {
            at: at as u32,
            key_size: key_size as u16,
            value_size: value_size as u32,
            is_large,
        });
        Ok((Draft { bytes, rows: Vec::from_iter(rows).into(), span, end, ahead }, leaf.body.version))
    }

    /// Puts changes within its span on top of the rows.
    fn overlay<'a>(&mut self, mut changes: impl DoubleEndedIterator<Item = (&'a [u8], Option<LeafValue<'a>>)>) {
        let size_max = self.bytes.len() + OVERLAY_SIZE_MAX;
        let mut count = 0;
        while let Some((key, value)) = self.end.take(&mut changes) {
            if count == OVERLAY_COUNT_MAX || self.bytes.len() > size_max {
                self.span.stop_before(key, self.end);
                return self.drop_rows_beyond();
            }
            let place = self.rows.binary_search_by(|row| row.key(&self.bytes).cmp(key));
            count += 1;
            let row = value.map(|value| Row::new(self.bytes.len(), key, value));
            value.into_iter().flat_map(|value| [key, value.bytes]).for_each(|it| self.bytes.extend_from_slice(it));
            match (place, row) {
                (Ok(index), Some(row)) => self.rows[index] = row,
                (Ok(index), None) => drop(self.rows.remove(index)),
                (Err(index), Some(row)) => self.rows.insert(index, row),
                (Err(_), None) => {}
            }
        }
    }

    /// Follows a shortening of its span.
    fn drop_rows_beyond(&mut self) {
        let below = |key: Key<'_>| self.rows.partition_point(|row| row.key(&self.bytes) < key.bytes);
        match self.end {
            End::Front => self.rows.truncate(below(self.span.limit())),
            End::Back => drop(self.rows.drain(..below(self.span.first()))),
        }
    }
}

/// How many of the node's keys are less than `key`; `None` is beyond all.
fn count_below(node: Node<'_>, key: Option<&[u8]>) -> usize {
    key.map_or(node.count(), |key| node.search(key).unwrap_or_else(|index| index))
}
