//! One leaf's worth of a range, copied out so that no latch is held between two entries.

use std::collections::VecDeque;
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
    pub fn new(at: usize, key: &[u8], LeafValue { bytes, is_large }: LeafValue<'_>) -> Row {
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
}

struct Draft {
    bytes: Vec<u8>,
    rows: VecDeque<Row>,
    /// The keys that it answers for.
    span: Span,
    end: End,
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
            None => Draft { bytes: Vec::new(), rows: VecDeque::new(), span: span.clone(), end },
        };
        if let Some(workspace) = workspace {
            draft.overlay(workspace.writes_in(&draft.span).map(|(key, value)| (key, value.map(LeafValue::plain))));
        }
        match (end, draft.span.end) {
            (End::Front, Some(end)) => rest.start = end,
            (End::Front, None) => rest.end = Some(Vec::new()),
            (End::Back, _) => rest.end = Some(draft.span.start),
        }
        Ok(Chunk { bytes: Arc::new(draft.bytes), rows: draft.rows })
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
        // The leaf's own bound on the far side is the closest separator on the way down.
        let mut boundary = Vec::new();
        let mut has_boundary = false;
        let leaf = tree.descend(root, |node, is_root| {
            has_boundary &= !is_root;
            let child = match end {
                End::Front => node.route(&rest.start),
                End::Back => count_below(node, rest.end.as_deref()).saturating_sub(1),
            };
            let separator = child + usize::from(end == End::Front);
            if (1..node.count()).contains(&separator) {
                node.cell(separator).key.clone_into(&mut boundary);
                has_boundary = true;
            }
            child
        })?;
        // If the root has just become a leaf, the boundary is from an earlier attempt.
        let boundary = (has_boundary && leaf.body.id != Some(root)).then_some(boundary);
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
        let indexes = count_below(node, Some(&rest.start))..count_below(node, rest.end.as_deref());
        let rows = node.extents(indexes).map(|(at, key_size, value_size, is_large)| Row {
            at: at as u32,
            key_size: key_size as u16,
            value_size: value_size as u32,
            is_large,
        });
        Ok((Draft { bytes, rows: Vec::from_iter(rows).into(), span, end }, leaf.body.version))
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
