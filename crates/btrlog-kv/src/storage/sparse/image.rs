//! A node as it is stored: a whole **base**, and perhaps a **delta** of all the segments that have changed since.

use std::sync::atomic::Ordering::Relaxed;

use super::file::Sparse;
use super::map::{MapEntry, Slot};
use crate::codec::{BLOCK, crc32, put_at, u16_at, u32_at, u64_at, with_buffer};
use crate::page::{GRAIN, Page, PageId, STAMP_SIZE};
use crate::{Error, Policy, Result};

const BITMAP_AT: usize = 32;

/// What has been written since a page's last base, in bytes that are not zero: a guess at their size once compressed.
#[derive(Clone, Copy, Debug, Default)]
pub struct WriteCosts {
    base_cost: u16,
    deltas: u16,
    deltas_cost: u32,
}

impl WriteCosts {
    /// A delta repeats all before it, so there comes a point where it costs more than the average write since the base.
    fn is_worth(self, cost: usize) -> bool {
        let total = u64::from(self.base_cost) + u64::from(self.deltas_cost);
        self.deltas < u16::MAX && cost as u64 * (u64::from(self.deltas) + 1) <= total
    }
}

/// A write that is ready in a buffer.
#[derive(Clone, Copy, Debug)]
pub struct Image {
    id: PageId,
    /// The page's entry in the map once it is written.
    entry: MapEntry,
    slot: Slot,
}

impl Image {
    pub fn is_base(self) -> bool {
        matches!(self.slot, Slot::Base(_))
    }
}

impl Sparse {
    /// Fills `buffer` for a slot that the last checkpoint does not name. Later writes in the same epoch go to the same
    /// slots, where a tear is harmless.
    pub fn encode(&self, id: PageId, page: &mut Page, costs: &mut WriteCosts, buffer: &mut [u8]) -> Image {
        let (committed, working) = {
            let maps = self.maps.lock();
            (maps.committed(id), maps.working(id))
        };
        let slot = match working.base() {
            Some(base) if encode_delta(page, costs, self.policy(), &mut buffer[..BLOCK]) => {
                Slot::Delta(committed.delta().map_or(base, |side| 1 - side))
            }
            _ => {
                buffer[..self.page_size].copy_from_slice(page.bytes());
                *costs = WriteCosts { base_cost: cost(page.bytes()) as u16, ..WriteCosts::default() };
                page.forget_changes();
                Slot::Base(committed.base().map_or(0, |side| 1 - side))
            }
        };
        assert!(!committed.names(slot), "nothing overwrites a slot of the last durable checkpoint");
        let entry = working.after(slot);
        let block = &mut buffer[..self.span(slot).len()];
        put_at(block, 4, &[entry.count(), kind(slot), 0, 0]);
        put_at(block, 8, &self.epoch.load(Relaxed).to_le_bytes());
        let checksum = self.checksum(id, block);
        put_at(block, 0, &checksum.to_le_bytes());
        Image { id, entry, slot }
    }

    pub fn write(&self, image: Image, buffer: &[u8]) -> Result<()> {
        let span = self.span(image.slot);
        self.pages.write(self.offset(image.id) + span.start as u64, &buffer[..span.len()])?;
        self.maps.lock().set(image.id, image.entry);
        Ok(())
    }

    pub fn load(&self, id: PageId, page: &mut Page) -> Result<WriteCosts> {
        let entry = self.maps.lock().working(id);
        self.load_stored(id, entry, self.epoch.load(Relaxed), page)
    }

    /// Reads and verifies a node, which no epoch after `epoch` can have written.
    pub fn load_stored(&self, id: PageId, entry: MapEntry, epoch: u64, page: &mut Page) -> Result<WriteCosts> {
        let damaged = |why: &str| Error::damaged(format!("page {id} {why}"));
        let base = Slot::Base(entry.base().ok_or_else(|| Error::unmapped(id))?);
        let last = entry.delta().map_or(base, Slot::Delta);
        let start = self.span(base).start.min(self.span(last).start);
        let end = self.span(base).end.max(self.span(last).end);
        with_buffer(end - start, |buffer| {
            self.pages.read(self.offset(id) + start as u64, buffer)?;
            let verified = |slot| {
                let block = &buffer[self.span(slot).start - start..self.span(slot).end - start];
                if u32_at(block, 0) != self.checksum(id, block) || block[5] != kind(slot) {
                    return Err(damaged("has a wrong checksum"));
                }
                if u64_at(block, 8) > epoch || slot == last && block[4] != entry.count() {
                    return Err(damaged("is not the copy that the map names"));
                }
                Ok(block)
            };
            page.load(verified(base)?);
            let costs = match last {
                Slot::Base(_) => WriteCosts { base_cost: cost(page.bytes()) as u16, ..WriteCosts::default() },
                Slot::Delta(_) => patch(page, verified(last)?).ok_or_else(|| damaged("has another base's delta"))?,
            };
            if page.node().is_sound() { Ok(costs) } else { Err(damaged("is malformed")) }
        })
    }

    fn checksum(&self, id: PageId, block: &[u8]) -> u32 {
        crc32(&block[4..]) ^ id ^ self.salt
    }
}

fn kind(slot: Slot) -> u8 {
    if matches!(slot, Slot::Base(_)) { 1 } else { 2 }
}

fn cost(bytes: &[u8]) -> usize {
    // Sums that fit a byte let the compiler count a whole register at a time.
    let count = |chunk: &[u8]| chunk.iter().fold(0u8, |count, &byte| count.wrapping_add(u8::from(byte != 0)));
    bytes.chunks(128).map(|chunk| usize::from(count(chunk))).sum()
}

/// Fills `block` with the page's delta, or returns false if the policy wants a base.
fn encode_delta(page: &Page, costs: &mut WriteCosts, policy: Policy, block: &mut [u8]) -> bool {
    let (segment_size, threshold) = match policy {
        Policy::Adaptive => (GRAIN, BLOCK),
        Policy::Paper { threshold, segment_size } => (segment_size, threshold),
        Policy::FullPage => return false,
    };
    block.fill(0);
    let start = BITMAP_AT + page.bytes().len() / segment_size / 8;
    let mut end = start;
    for segment in page.changed_grains().map(|grain| grain * GRAIN / segment_size) {
        let at = BITMAP_AT + segment / 8;
        let bit = 1 << (segment % 8);
        if block[at] & bit == 0 {
            if end + segment_size > BLOCK.min(start + threshold) {
                return false;
            }
            block[at] |= bit;
            put_at(block, end, &page.bytes()[segment * segment_size..][..segment_size]);
            end += segment_size;
        }
    }
    // A header has about as many bytes that are not zero as its stamp is long.
    let cost = STAMP_SIZE + cost(&block[..end]);
    if policy == Policy::Adaptive && !costs.is_worth(cost) {
        return false;
    }
    costs.deltas = costs.deltas.saturating_add(1);
    costs.deltas_cost = costs.deltas_cost.saturating_add(cost as u32);
    put_at(block, 16, &crc32(page.bytes()).to_le_bytes());
    put_at(block, 20, &costs.base_cost.to_le_bytes());
    put_at(block, 22, &costs.deltas.to_le_bytes());
    put_at(block, 24, &costs.deltas_cost.to_le_bytes());
    block[28] = segment_size.ilog2() as u8;
    true
}

/// Applies a delta, or returns `None` if it does not belong to this page. The checksum of the result ties a delta to
/// its base.
fn patch(page: &mut Page, block: &[u8]) -> Option<WriteCosts> {
    let segment_size = (4..=10).contains(&block[28]).then(|| 1usize << block[28])?;
    let (bitmap, segments) = block[BITMAP_AT..].split_at(page.bytes().len() / segment_size / 8);
    let mut segments = segments.chunks_exact(segment_size);
    for (index, &byte) in bitmap.iter().enumerate().filter(|(_, byte)| **byte != 0) {
        for bit in (0..8).filter(|bit| byte & 1 << bit != 0) {
            page.write((index * 8 + bit) * segment_size, segments.next()?);
        }
    }
    let base_cost = u16_at(block, 20) as u16;
    let deltas = u16_at(block, 22) as u16;
    (crc32(page.bytes()) == u32_at(block, 16)).then(|| WriteCosts { base_cost, deltas, deltas_cost: u32_at(block, 24) })
}
