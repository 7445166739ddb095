//! Which parts of the local log's file are in use. The file is cut into segments of one size, of which the last may be
//! short. So a small file takes small records, and a large record only needs it to grow.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use btrlog::Lsn;

use crate::codec::BLOCK;

/// Room that has been needed is kept until this many periods have passed without that need.
const PERIODS_KEPT: usize = 3;

#[derive(Clone, Debug)]
pub struct Segments {
    segment_size: u64,
    /// The size of the file, as far as it is durable and has its space.
    size: u64,
    free: BTreeSet<u64>,
    /// The segments in use with their last LSNs, oldest first. The last is being filled.
    used: VecDeque<(u64, Lsn)>,
    /// Where the next record goes, while a segment is in use.
    tail: u64,
    /// For a segment that has grown without filler, the offset from which it has never been written.
    unwritten: BTreeMap<u64, u64>,
    /// The most segments that were in use in each of the last periods, the current one first.
    peaks: [u64; PERIODS_KEPT],
}

impl Segments {
    /// They are all free.
    pub fn new(segment_size: u64, size: u64) -> Segments {
        Segments {
            segment_size,
            size,
            free: (0..size.div_ceil(segment_size)).collect(),
            used: VecDeque::new(),
            tail: 0,
            unwritten: BTreeMap::new(),
            peaks: [0; PERIODS_KEPT],
        }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    fn span(&self, segment: u64) -> Range<u64> {
        segment * self.segment_size..self.size.min((segment + 1) * self.segment_size)
    }

    /// The bytes that are left in the segment that is being filled.
    fn left(&self) -> u64 {
        self.used.back().map_or(0, |&(segment, _)| self.span(segment).end - self.tail)
    }

    pub fn room(&self) -> u64 {
        let missing = self.free.last().map_or(0, |&last| (last + 1) * self.segment_size - self.span(last).end);
        self.left() + self.free.len() as u64 * self.segment_size - missing
    }

    /// The size to grow to for `more` bytes. It doubles within the first segment, and then takes whole ones.
    pub fn size_for(&self, more: u64) -> u64 {
        let size = self.size + more;
        size.next_power_of_two().min(size.next_multiple_of(self.segment_size))
    }

    pub fn grow_to(&mut self, size: u64, is_written: bool) {
        let (old, count) = (self.size, size.div_ceil(self.segment_size));
        self.free.extend(old.div_ceil(self.segment_size)..count);
        self.size = size;
        if !is_written {
            for segment in old / self.segment_size..count {
                self.unwritten.entry(segment).or_insert(old.max(segment * self.segment_size));
            }
        }
    }

    /// Takes room for a record of `size` bytes and returns its offset, or `None` if there is none. The lowest free
    /// segment comes first, so that the file's end falls out of use when it is not needed.
    pub fn place(&mut self, lsn: Lsn, size: u64) -> Option<u64> {
        if self.left() < size {
            let span = Some(self.span(*self.free.first()?)).filter(|span| span.end - span.start >= size)?;
            self.used.push_back((self.free.pop_first()?, lsn));
            self.tail = span.start;
        }
        self.used.back_mut()?.1 = lsn;
        self.peaks[0] = self.peaks[0].max(self.used.len() as u64);
        self.tail += size;
        Some(self.tail - size)
    }

    /// Notes that the record just placed gets written. If it reaches blocks that never were, this returns up to `ahead`
    /// bytes of those behind it, which the caller must fill.
    pub fn note_written(&mut self, ahead: u64) -> Range<u64> {
        let (segment, _) = *self.used.back().expect("a record has been placed");
        let (start, limit) = (self.tail.next_multiple_of(BLOCK as u64), self.span(segment).end);
        if self.unwritten.get(&segment).is_none_or(|&from| from >= start) {
            return start..start;
        }
        let end = limit.min(start + ahead);
        if end < limit {
            self.unwritten.insert(segment, end);
        } else {
            self.unwritten.remove(&segment);
        }
        start..end
    }

    /// Frees the segments that have no record after `lsn`. That may be the one being filled, so a checkpoint makes room
    /// even in a file of one segment.
    pub fn release(&mut self, lsn: Lsn) {
        while let Some(&(segment, _)) = self.used.front().filter(|&&(_, last)| last <= lsn) {
            self.used.pop_front();
            self.free.insert(segment);
        }
    }

    /// Begins a new period, and returns the size that is worth keeping. It is twice what has lately been in use, so that
    /// a steady load does not have the file shrink and grow by turns.
    pub fn end_period(&mut self) -> u64 {
        let peak = self.peaks.into_iter().max().unwrap_or(0);
        self.peaks.rotate_right(1);
        self.peaks[0] = 0;
        2 * peak * self.segment_size
    }

    /// Gives up free space at the end, down to a size of `least`, as long as `room` is left.
    pub fn cut(&mut self, least: u64, room: u64) {
        while self.size > least {
            let last = (self.size - 1) / self.segment_size;
            let start = last * self.segment_size;
            let size = least.max(start);
            if !self.free.contains(&last) || self.room() - (self.size - size) < room {
                return;
            }
            self.size = size;
            if size == start {
                self.free.remove(&last);
            }
            if self.unwritten.get(&last).is_some_and(|&from| from >= size) {
                self.unwritten.remove(&last);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SEGMENT: u64 = 2 << 20;
    const LEAST: u64 = 128 << 10;
    const RECORD: u64 = BLOCK as u64;

    /// Runs a period for each count of records, whose checkpoint misses the last few. Returns the sizes after each.
    fn sizes(counts: impl IntoIterator<Item = u64>) -> Vec<u64> {
        let (mut segments, mut lsn) = (Segments::new(SEGMENT, LEAST), 0);
        let period = |count: u64| {
            for _ in 0..count {
                lsn += 1;
                while segments.place(lsn, RECORD).is_none() {
                    segments.grow_to(segments.size_for(1), true);
                }
            }
            segments.release(lsn - count % 3);
            let kept = segments.end_period();
            segments.cut(kept.max(LEAST), RECORD);
            segments.size()
        };
        counts.into_iter().map(period).collect()
    }

    #[test]
    fn a_steady_load_never_shrinks_the_file() {
        for load in [1u64, 7, 40, 300, 511, 2000, 16_000] {
            let sizes = sizes((0..200).map(|period| load + period * 7919 % load.div_ceil(2)));
            assert!(sizes.is_sorted() && sizes[199] <= 2 * load * RECORD + 2 * SEGMENT, "{load}: {sizes:?}");
        }
    }

    #[test]
    fn the_room_of_a_burst_is_kept_for_a_while_and_then_given_up() {
        let burst = 20 * SEGMENT / RECORD;
        assert_eq!(sizes([burst, 0, 0, 0]), [20 * SEGMENT, 20 * SEGMENT, 20 * SEGMENT, LEAST]);
        let under_load = sizes([burst].into_iter().chain([100; 20]));
        assert!(under_load[20] <= 4 * SEGMENT, "{under_load:?}");
    }

    #[test]
    fn a_cut_spares_records_and_promised_room() {
        let mut segments = Segments::new(SEGMENT, 10 * SEGMENT);
        (1..=3).for_each(|lsn| assert_eq!(segments.place(lsn, SEGMENT), Some((lsn - 1) * SEGMENT)));
        segments.release(2);
        segments.cut(LEAST, 4 * SEGMENT);
        assert_eq!(segments.size(), 5 * SEGMENT);
        segments.cut(LEAST, 0);
        assert_eq!(segments.size(), 3 * SEGMENT);
    }
}
