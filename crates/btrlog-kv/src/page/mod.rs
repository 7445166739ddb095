//! A page in memory. Its bytes are private, so that no change can escape the record of changes.

mod node;

use std::ops::Range;

use bytes::BytesMut;
pub use node::{Cell, LeafValue, Node, capacity, fits_leaf, with_cell};

pub type PageId = u32;

/// Each slot starts with a stamp: its checksum, write count, kind and epoch. In memory these bytes of a page are zero,
/// so they are never a change.
pub const STAMP_SIZE: usize = 16;
/// Changes are recorded in pieces of this size.
pub const GRAIN: usize = 16;

#[derive(Clone, Debug, Default)]
#[repr(C)]
pub struct Page {
    bytes: BytesMut,
    /// A bit for each grain that may differ from the stored base.
    changed: Box<[u64]>,
    /// The same for what has changed since [`Page::forget_recent_changes`].
    recent: Box<[u64]>,
}

impl Page {
    pub fn zeroed(size: usize) -> Page {
        Page::of_zeros(BytesMut::zeroed(size))
    }

    pub fn of_zeros(bytes: BytesMut) -> Page {
        let changed: Box<[u64]> = vec![0; bytes.len() / GRAIN / 64].into();
        Page { bytes, recent: changed.clone(), changed }
    }

    /// A page's bytes and its records of changes, with the allocator's overhead for those.
    pub fn footprint(size: usize) -> usize {
        size + 2 * size / GRAIN / 8 + 32
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    #[inline]
    pub fn node(&self) -> Node<'_> {
        Node::new(&self.bytes)
    }

    pub fn load(&mut self, base: &[u8]) {
        self.load_with(|bytes| bytes.copy_from_slice(base));
    }

    /// `fill` writes all of a base.
    pub fn load_with<T>(&mut self, fill: impl FnOnce(&mut [u8]) -> T) -> T {
        let output = fill(&mut self.bytes);
        self.bytes[..STAMP_SIZE].fill(0);
        self.forget_changes();
        output
    }

    pub fn forget_changes(&mut self) {
        self.changed.fill(0);
        self.forget_recent_changes();
    }

    pub fn forget_recent_changes(&mut self) {
        self.recent.fill(0);
    }

    /// Only bytes that differ count as changed.
    pub fn write(&mut self, at: usize, bytes: &[u8]) {
        let (head, rest) = bytes.split_at(bytes.len().min(at.next_multiple_of(GRAIN) - at));
        let (grains, tail) = rest.as_chunks::<GRAIN>();
        let first = (at + head.len()) / GRAIN;
        let tail_at = at + bytes.len() - tail.len();
        for (grain, new) in (first..).zip(grains) {
            if self.bytes[grain * GRAIN..][..GRAIN] != *new {
                self.mark(grain);
            }
        }
        for (at, part) in [(at, head), (tail_at, tail)] {
            if !part.is_empty() && self.bytes[at..at + part.len()] != *part {
                self.mark(at / GRAIN);
            }
        }
        self.bytes[at..at + bytes.len()].copy_from_slice(bytes);
    }

    /// Dead bytes are cleared at once: they would be stored, and cost as much as live ones.
    pub fn clear(&mut self, range: Range<usize>) {
        self.write(range.start, &[0; 8192][..range.len()]);
    }

    pub fn shift(&mut self, from: Range<usize>, to: usize) {
        if !from.is_empty() {
            (to / GRAIN..(to + from.len()).div_ceil(GRAIN)).for_each(|grain| self.mark(grain));
            self.bytes.copy_within(from, to);
        }
    }

    /// Yields the grains that may have changed since the base, in ascending order.
    pub fn changed_grains(&self) -> impl Iterator<Item = usize> {
        set_bits(&self.changed)
    }

    pub fn recent_grains(&self) -> impl Iterator<Item = usize> {
        set_bits(&self.recent)
    }

    fn mark(&mut self, grain: usize) {
        self.changed[grain / 64] |= 1 << (grain % 64);
        self.recent[grain / 64] |= 1 << (grain % 64);
    }
}

fn set_bits(words: &[u64]) -> impl Iterator<Item = usize> {
    words.iter().enumerate().flat_map(|(index, &word)| {
        let rests = std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)));
        rests.take_while(|&rest| rest != 0).map(move |rest| index * 64 + rest.trailing_zeros() as usize)
    })
}
