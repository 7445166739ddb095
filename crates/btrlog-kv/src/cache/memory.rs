//! The memory of the frames. It is taken as the cache fills, in parts that are soon large enough for huge pages.

use bytes::BytesMut;

use crate::page::Page;

/// Without this gap, the headers of all pages would compete for the same few places in the processor's caches.
pub const GAP: usize = 64;
/// Between these, each part has as many pages as all before it.
const PART_PAGES_MIN: usize = 8;
const PART_PAGES_MAX: usize = 16 << 10;

#[derive(Debug)]
pub struct Memory {
    /// What is left of the last part.
    rest: BytesMut,
    page_size: usize,
    taken: usize,
    count: usize,
}

impl Memory {
    pub fn new(count: usize, page_size: usize) -> Memory {
        Memory { rest: BytesMut::new(), page_size, taken: 0, count }
    }

    pub fn take(&mut self) -> Page {
        let stride = self.page_size + GAP;
        if self.rest.is_empty() {
            let count = self.taken.clamp(PART_PAGES_MIN, PART_PAGES_MAX).min(self.count.saturating_sub(self.taken));
            self.rest = BytesMut::zeroed(count.max(1) * stride);
            btrlog_io::prefer_huge_pages(&self.rest);
        }
        self.taken += 1;
        let mut bytes = self.rest.split_to(stride);
        bytes.truncate(self.page_size);
        Page::of_zeros(bytes)
    }
}
