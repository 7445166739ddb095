//! The layout of a node: a header, the cells' offsets in key order, and a heap of cells that grows down.
//!
//! An inner node's values are page ids, and its first key is empty. Nodes have no pointers to siblings, since those
//! would make a split write a third page.

use std::cmp::Ordering;
use std::ops::Range;

use super::{Page, PageId};
use crate::codec::{put_at, u16_at, u32_at};
use crate::keys::STORED_KEY_SIZE_MAX;

const LEVEL_AT: usize = 16;
const COUNT_AT: usize = 18;
const HEAP_AT: usize = 20;
const DEAD_AT: usize = 22;
const OFFSETS_AT: usize = 24;
/// A cell starts with the sizes of its key and its value.
const CELL_HEADER: usize = 4;
/// This bit of a value's size marks a reference to a large value.
const LARGE: usize = 1 << 15;

/// A value as a leaf has it.
#[derive(Clone, Copy, Debug)]
pub struct LeafValue<'a> {
    pub bytes: &'a [u8],
    /// The bytes are a [`LargeValue`](crate::storage::LargeValue).
    pub is_large: bool,
}

impl<'a> LeafValue<'a> {
    pub fn plain(bytes: &'a [u8]) -> LeafValue<'a> {
        LeafValue { bytes, is_large: false }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Cell<'a> {
    pub key: &'a [u8],
    pub value: LeafValue<'a>,
}

impl Cell<'_> {
    /// The bytes that the cell takes in a node, with its offset.
    pub fn size(&self) -> usize {
        2 + self.heap_size()
    }

    fn heap_size(&self) -> usize {
        CELL_HEADER + self.key.len() + self.value.bytes.len()
    }

    fn header(&self) -> [u8; CELL_HEADER] {
        let value = self.value.bytes.len() | if self.value.is_large { LARGE } else { 0 };
        ((value << 16 | self.key.len()) as u32).to_le_bytes()
    }
}

/// The bytes that a node has for its cells.
pub fn capacity(page_size: usize) -> usize {
    page_size - OFFSETS_AT
}

/// With cells of up to half a page, any page that overflows can be split in two.
pub fn fits_leaf(page_size: usize, key: &[u8], value: &[u8]) -> bool {
    Cell { key, value: LeafValue::plain(value) }.size() <= capacity(page_size) / 2
}

#[derive(Clone, Copy, Debug)]
pub struct Node<'a>(&'a [u8]);

impl<'a> Node<'a> {
    #[inline]
    pub(super) fn new(bytes: &'a [u8]) -> Node<'a> {
        Node(bytes)
    }

    /// Leaves are at level 0.
    #[inline]
    pub fn level(self) -> u8 {
        self.0[LEVEL_AT]
    }

    #[inline]
    pub fn count(self) -> usize {
        u16_at(self.0, COUNT_AT)
    }

    /// Where the cells begin.
    pub fn heap(self) -> usize {
        u16_at(self.0, HEAP_AT)
    }

    fn dead(self) -> usize {
        u16_at(self.0, DEAD_AT)
    }

    /// The size of all cells.
    pub fn used(self) -> usize {
        2 * self.count() + self.0.len() - self.heap() - self.dead()
    }

    #[inline]
    fn offset(self, index: usize) -> usize {
        u16_at(self.0, OFFSETS_AT + 2 * index)
    }

    #[inline]
    pub fn cell(self, index: usize) -> Cell<'a> {
        let at = self.offset(index);
        let (key, rest) = self.0[at + CELL_HEADER..].split_at(u16_at(self.0, at));
        let size = u16_at(self.0, at + 2);
        Cell { key, value: LeafValue { bytes: &rest[..size & !LARGE], is_large: size & LARGE != 0 } }
    }

    pub fn cells(self) -> impl Iterator<Item = Cell<'a>> {
        (0..self.count()).map(move |index| self.cell(index))
    }

    /// For each of these cells: where its key is from the heap's start on, the sizes of key and value, and whether that
    /// is large.
    #[inline]
    pub fn extents(self, indexes: Range<usize>) -> impl Iterator<Item = (usize, usize, usize, bool)> {
        let heap = self.heap();
        let offsets = self.0[OFFSETS_AT..].as_chunks().0.get(indexes).unwrap_or_default();
        offsets.iter().map(move |&offset| {
            let at = usize::from(u16::from_le_bytes(offset));
            let sizes = u32_at(self.0, at) as usize;
            (at + CELL_HEADER - heap, sizes & 0xffff, sizes >> 16 & !LARGE, sizes >> 16 & LARGE != 0)
        })
    }

    #[inline]
    pub fn child(self, index: usize) -> PageId {
        u32_at(self.cell(index).value.bytes, 0)
    }

    /// Finds a key, with the result of [`slice::binary_search`].
    #[inline]
    pub fn search(self, key: &[u8]) -> Result<usize, usize> {
        let mut low = 0;
        let mut high = self.count();
        let wanted = head(key, key.len());
        let mut steps_ready = 0;
        while low < high {
            if steps_ready == 0 {
                self.prefetch_three_steps(low, high);
                steps_ready = 3;
            }
            steps_ready -= 1;
            let middle = (low + high) / 2;
            let at = self.offset(middle);
            let size = u16_at(self.0, at);
            let rest = &self.0[at + CELL_HEADER..];
            if high - low <= 3 {
                // This may well be the cell, and its value be wanted next.
                [64, 128].into_iter().for_each(|further| btrlog_io::prefetch(rest.as_ptr().addr() + further));
            }
            match head(rest, size).cmp(&wanted).then_with(|| rest[..size].cmp(key)) {
                Ordering::Less => low = middle + 1,
                Ordering::Greater => high = middle,
                Ordering::Equal => return Ok(middle),
            }
        }
        Err(low)
    }

    /// Asks for the seven cells that a search may look at next, so that it waits for the memory once and not thrice.
    #[inline]
    fn prefetch_three_steps(self, low: usize, high: usize) {
        let halves = |(low, high): (usize, usize)| {
            let middle = (low + high) / 2;
            btrlog_io::prefetch(self.0.as_ptr().addr() + self.offset(middle));
            [(low, middle), (middle + 1, high)]
        };
        for half in halves((low, high)) {
            for quarter in halves(half) {
                halves(quarter);
            }
        }
    }

    /// The index of the child that covers `key`.
    #[inline]
    pub fn route(self, key: &[u8]) -> usize {
        self.search(key).unwrap_or_else(|index| index.saturating_sub(1))
    }

    /// Whether the last key was also the last to arrive.
    pub fn is_ascending(self) -> bool {
        self.count() > 0 && self.offset(self.count() - 1) == self.heap()
    }

    /// Whether the other methods are safe to call. The order of keys is left to a full check.
    pub fn is_sound(self) -> bool {
        let size = self.0.len();
        let heap = self.heap();
        let is_leaf = self.level() == 0;
        if OFFSETS_AT + 2 * self.count() > heap || heap > size {
            return false;
        }
        let mut total = self.dead();
        for at in (0..self.count()).map(|index| self.offset(index)) {
            if at < heap || at + CELL_HEADER > size {
                return false;
            }
            let key = u16_at(self.0, at);
            let value = u16_at(self.0, at + 2);
            let cell = CELL_HEADER + key + (value & !LARGE);
            if at + cell > size || key > STORED_KEY_SIZE_MAX || 2 + cell > capacity(size) / 2 || !is_leaf && value != 4
            {
                return false;
            }
            total += cell;
        }
        total == size - heap && (is_leaf || self.count() > 0 && self.cell(0).key.is_empty())
    }
}

/// The first eight of `size` bytes as a number, which orders most keys without a call to compare them.
#[inline]
fn head(bytes: &[u8], size: usize) -> u64 {
    match bytes.first_chunk() {
        Some(&word) if size >= 8 => u64::from_be_bytes(word),
        Some(&word) => u64::from_be_bytes(word) & !(u64::MAX >> (8 * size)),
        None => bytes[..size].iter().zip((0..8).rev()).fold(0, |head, (&byte, at)| head | u64::from(byte) << (8 * at)),
    }
}

impl Page {
    /// Its bytes without the zeros between the offsets and the heap. LZ4 is slow to inflate a long run.
    pub fn without_gap(&self) -> Vec<u8> {
        let (node, bytes) = (self.node(), self.bytes());
        let gap = &bytes[OFFSETS_AT + 2 * node.count()..node.heap()];
        let is_zero = gap.iter().fold(0, |bits, byte| bits | byte) == 0;
        [&bytes[..node.heap() - if is_zero { gap.len() } else { 0 }], &bytes[node.heap()..]].concat()
    }

    /// Undoes [`Page::without_gap`]. `fill` writes those bytes, and returns their size.
    pub fn load_without_gap(&mut self, fill: impl FnOnce(&mut [u8]) -> Option<usize>) -> Option<()> {
        self.load_with(|bytes| {
            let size = fill(bytes).filter(|&size| size >= OFFSETS_AT)?;
            let heap = Some(Node(bytes).heap()).filter(|&heap| heap <= bytes.len())?;
            let gap = heap.checked_sub(bytes.len() - size).filter(|&start| start >= OFFSETS_AT)?..heap;
            bytes.copy_within(gap.start..size, heap);
            bytes[gap].fill(0);
            Some(())
        })
    }

    /// Builds a node from cells in key order, which must fit.
    pub fn build(page_size: usize, level: u8, cells: &[Cell<'_>]) -> Page {
        let (mut bytes, mut heap) = (vec![0; page_size], page_size);
        assert!(cells.iter().map(Cell::size).sum::<usize>() <= capacity(page_size), "the cells overflow their node");
        for (index, cell) in cells.iter().enumerate() {
            heap -= cell.heap_size();
            put_at(&mut bytes, OFFSETS_AT + 2 * index, &(heap as u16).to_le_bytes());
            put_at(&mut bytes, heap, &cell.header());
            put_at(&mut bytes, heap + CELL_HEADER, cell.key);
            put_at(&mut bytes, heap + CELL_HEADER + cell.key.len(), cell.value.bytes);
        }
        bytes[LEVEL_AT] = level;
        put_at(&mut bytes, COUNT_AT, &(cells.len() as u16).to_le_bytes());
        put_at(&mut bytes, HEAP_AT, &(heap as u16).to_le_bytes());
        let mut page = Page::zeroed(page_size);
        page.load(&bytes);
        page
    }

    /// Inserts or replaces a cell at `place`, which a search for its key gave. Returns false, with nothing changed, if
    /// there is no room.
    pub fn put(&mut self, place: Result<usize, usize>, cell: Cell<'_>) -> bool {
        let node = self.node();
        let page_size = self.bytes().len();
        let old = place.ok().map(|index| (node.offset(index), node.cell(index).heap_size()));
        if let Some((at, size)) = old.filter(|&(_, size)| size >= cell.heap_size()) {
            self.write_cell(at, cell);
            self.mark_dead(at + cell.heap_size(), size - cell.heap_size());
            return true;
        }
        if node.used() + cell.size() > capacity(page_size) + old.map_or(0, |(_, size)| 2 + size) {
            return false;
        }
        let count = node.count() + usize::from(old.is_none());
        let heap = node.heap();
        if OFFSETS_AT + 2 * count + cell.heap_size() > heap {
            let compacted = Page::build(page_size, node.level(), &with_cell(node, place, cell));
            self.write(0, compacted.bytes());
            return true;
        }
        let (Ok(index) | Err(index)) = place;
        let offset_at = OFFSETS_AT + 2 * index;
        match old {
            Some((at, size)) => self.mark_dead(at, size),
            None => self.shift(offset_at..OFFSETS_AT + 2 * (count - 1), offset_at + 2),
        }
        let at = heap - cell.heap_size();
        self.write_cell(at, cell);
        [(offset_at, at), (COUNT_AT, count), (HEAP_AT, at)].into_iter().for_each(|(at, value)| self.set(at, value));
        true
    }

    pub fn remove(&mut self, index: usize) {
        let node = self.node();
        let at = node.offset(index);
        let size = node.cell(index).heap_size();
        let count = node.count();
        self.mark_dead(at, size);
        self.shift(OFFSETS_AT + 2 * (index + 1)..OFFSETS_AT + 2 * count, OFFSETS_AT + 2 * index);
        self.set(OFFSETS_AT + 2 * (count - 1), 0);
        self.set(COUNT_AT, count - 1);
    }

    fn write_cell(&mut self, at: usize, cell: Cell<'_>) {
        self.write(at, &cell.header());
        self.write(at + CELL_HEADER, cell.key);
        self.write(at + CELL_HEADER + cell.key.len(), cell.value.bytes);
    }

    fn mark_dead(&mut self, at: usize, size: usize) {
        if size > 0 {
            self.clear(at..at + size);
            self.set(DEAD_AT, self.node().dead() + size);
        }
    }

    fn set(&mut self, at: usize, value: usize) {
        self.write(at, &(value as u16).to_le_bytes());
    }
}

/// The node's cells, with `cell` put at `place`.
pub fn with_cell<'a>(node: Node<'a>, place: Result<usize, usize>, cell: Cell<'a>) -> Vec<Cell<'a>> {
    let mut cells: Vec<_> = node.cells().collect();
    match place {
        Ok(index) => cells[index] = cell,
        Err(index) => cells.insert(index, cell),
    }
    cells
}
