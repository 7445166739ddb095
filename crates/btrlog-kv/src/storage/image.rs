//! A node as it is stored: a whole **base**, and perhaps a **delta** of all the segments that have changed since.

use super::{PageId, Place, Slot, Storage};
use crate::codec::{BLOCK, crc32, put_at, u16_at, u32_at, u64_at, with_buffer};
use crate::tree::{GRAIN, Page};
use crate::{Error, Policy, Result};

/// Checksum, write count, kind and epoch. In memory these bytes of a page are zero, so they are never a change.
pub const STAMP_SIZE: usize = 16;
const BITMAP_AT: usize = 32;

/// What has been written since a page's last base, in bytes that are not zero: a guess at their size once compressed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cycle {
    base_cost: u16,
    deltas: u16,
    deltas_cost: u32,
}

impl Cycle {
    /// A delta repeats all before it, so there comes a point where it costs more than the cycle's average write.
    fn is_worth(self, cost: usize) -> bool {
        let total = u64::from(self.base_cost) + u64::from(self.deltas_cost);
        self.deltas < u16::MAX && cost as u64 * (u64::from(self.deltas) + 1) <= total
    }
}

/// A write that is ready in a buffer.
#[derive(Clone, Copy, Debug)]
pub struct Image {
    pub id: PageId,
    /// The page's place once it is written.
    pub place: Place,
    pub slot: Slot,
}

impl Storage {
    /// Fills `buffer` for a slot that `committed` does not name. Later writes in the same epoch go to the same slots,
    /// where a tear is harmless.
    pub fn encode(
        &self,
        (id, committed, working): (PageId, Place, Place),
        (page, cycle): (&mut Page, &mut Cycle),
        (policy, epoch): (Policy, u64),
        buffer: &mut [u8],
    ) -> Image {
        let slot = match working.base() {
            Some(base) if encode_delta(page, cycle, policy, &mut buffer[..BLOCK]) => {
                Slot::Delta(committed.delta().map_or(base, |side| 1 - side))
            }
            _ => {
                buffer[..self.page_size].copy_from_slice(page.bytes());
                *cycle = Cycle { base_cost: cost(page.bytes()) as u16, ..Cycle::default() };
                page.forget_changes();
                Slot::Base(committed.base().map_or(0, |side| 1 - side))
            }
        };
        let (place, block) = (working.after(slot), &mut buffer[..self.span(slot).len()]);
        put_at(block, 4, &[place.count(), kind(slot), 0, 0]);
        put_at(block, 8, &epoch.to_le_bytes());
        let checksum = self.checksum(id, block);
        put_at(block, 0, &checksum.to_le_bytes());
        Image { id, place, slot }
    }

    pub fn write(&self, image: Image, buffer: &[u8]) -> Result<()> {
        let span = self.span(image.slot);
        self.pages.write(self.offset(image.id) + span.start as u64, &buffer[..span.len()])
    }

    /// Reads and verifies a node, which no epoch after `epoch` can have written.
    pub fn load(&self, id: PageId, place: Place, epoch: u64, page: &mut Page) -> Result<Cycle> {
        let damaged = |why: &str| Error::damaged(format!("page {id} {why}"));
        let base = Slot::Base(place.base().ok_or_else(|| damaged("is in the tree and not in the map"))?);
        let last = place.delta().map_or(base, Slot::Delta);
        let (start, end) =
            (self.span(base).start.min(self.span(last).start), self.span(base).end.max(self.span(last).end));
        with_buffer(end - start, |buffer| {
            self.pages.read(self.offset(id) + start as u64, buffer)?;
            let verified = |slot| {
                let block = &buffer[self.span(slot).start - start..self.span(slot).end - start];
                if u32_at(block, 0) != self.checksum(id, block) || block[5] != kind(slot) {
                    return Err(damaged("has a wrong checksum"));
                }
                if u64_at(block, 8) > epoch || slot == last && block[4] != place.count() {
                    return Err(damaged("is not the copy that the map names"));
                }
                Ok(block)
            };
            page.load(verified(base)?);
            let cycle = match last {
                Slot::Base(_) => Cycle { base_cost: cost(page.bytes()) as u16, ..Cycle::default() },
                Slot::Delta(_) => patch(page, verified(last)?).ok_or_else(|| damaged("has another base's delta"))?,
            };
            if page.node().is_sound() { Ok(cycle) } else { Err(damaged("is malformed")) }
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

/// False if the policy wants a base.
fn encode_delta(page: &Page, cycle: &mut Cycle, policy: Policy, block: &mut [u8]) -> bool {
    let (segment_size, threshold) = match policy {
        Policy::Adaptive => (GRAIN, BLOCK),
        Policy::Paper { threshold, segment_size } => (segment_size, threshold),
        Policy::FullPage => return false,
    };
    block.fill(0);
    let start = BITMAP_AT + page.bytes().len() / segment_size / 8;
    let mut end = start;
    for segment in page.changed_grains().map(|grain| grain * GRAIN / segment_size) {
        let (at, bit) = (BITMAP_AT + segment / 8, 1 << (segment % 8));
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
    if policy == Policy::Adaptive && !cycle.is_worth(cost) {
        return false;
    }
    cycle.deltas = cycle.deltas.saturating_add(1);
    cycle.deltas_cost = cycle.deltas_cost.saturating_add(cost as u32);
    put_at(block, 16, &crc32(page.bytes()).to_le_bytes());
    put_at(block, 20, &cycle.base_cost.to_le_bytes());
    put_at(block, 22, &cycle.deltas.to_le_bytes());
    put_at(block, 24, &cycle.deltas_cost.to_le_bytes());
    block[28] = segment_size.ilog2() as u8;
    true
}

/// The checksum of the result ties a delta to its base.
fn patch(page: &mut Page, block: &[u8]) -> Option<Cycle> {
    let segment_size = (4..=10).contains(&block[28]).then(|| 1usize << block[28])?;
    let (bitmap, segments) = block[BITMAP_AT..].split_at(page.bytes().len() / segment_size / 8);
    let mut segments = segments.chunks_exact(segment_size);
    for (index, &byte) in bitmap.iter().enumerate().filter(|(_, byte)| **byte != 0) {
        for bit in (0..8).filter(|bit| byte & 1 << bit != 0) {
            page.write((index * 8 + bit) * segment_size, segments.next()?);
        }
    }
    let (base_cost, deltas) = (u16_at(block, 20) as u16, u16_at(block, 22) as u16);
    (crc32(page.bytes()) == u32_at(block, 16)).then(|| Cycle { base_cost, deltas, deltas_cost: u32_at(block, 24) })
}
