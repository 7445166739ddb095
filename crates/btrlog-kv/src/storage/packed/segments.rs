//! What each segment holds, and when it is free again.

use std::collections::BTreeSet;
use std::ops::Range;

use super::table::Place;

pub type SegmentId = u32;

#[derive(Clone, Copy, Debug, Default)]
struct Segment {
    /// The bytes of records that the table names.
    live: u32,
    /// The bytes that cleaning would gain. The end that no record fitted into is not among them.
    dead: u32,
    /// While it is filled, written or cleaned, or has chunks of the table, it is neither free nor a victim.
    holds: u32,
    /// The higher this is, the sooner its records die by themselves, and the longer cleaning waits for that.
    patience: u8,
    /// Cleaning has failed to read it.
    is_stuck: bool,
    /// The part that was never written may have lost its space: it was cut off, or a power cut came before this opening.
    may_have_holes: bool,
    /// Once nothing in it is live, only checkpoints from the first to the last can name it.
    first_epoch: u64,
    last_epoch: u64,
}

#[derive(Debug, Default)]
pub struct Segments {
    pub size: u64,
    all: Vec<Segment>,
    /// The segments that could be cleaned, by their rank. No checkpoint names the fresh ones.
    fresh: BTreeSet<(u32, SegmentId)>,
    named: BTreeSet<(u32, SegmentId)>,
    /// The empty segments that a checkpoint still names, by the last that does.
    pinned: BTreeSet<(u64, SegmentId)>,
    /// The free segments: those that have their space on the disk, those that may have, and those that have not.
    pub ready: BTreeSet<SegmentId>,
    pub unknown: BTreeSet<SegmentId>,
    pub holes: BTreeSet<SegmentId>,
    pub live: u64,
    /// The dead bytes of the segments that could be cleaned.
    pub dead: u64,
    /// Counts the segments that have been freed, so that a reader can tell whether a place may have been used again.
    pub frees: u64,
    /// The last checkpoint that has been captured, and the last that is durable.
    captured: u64,
    durable: u64,
}

impl Segments {
    /// `records` are those of checkpoint `epoch`. Each segment is held until [`Segments::start`].
    pub fn new(size: u64, count: u32, epoch: u64, records: impl Iterator<Item = Place>) -> Segments {
        let held =
            Segment { dead: size as u32, holds: 1, first_epoch: epoch, may_have_holes: true, ..Segment::default() };
        let mut segments =
            Segments { size, all: vec![held; count as usize], captured: epoch, durable: epoch, ..Segments::default() };
        for place in records {
            let segment = &mut segments.all[(place.offset() / size) as usize];
            segment.live = segment.live.saturating_add(place.size() as u32);
            segment.dead = segment.dead.saturating_sub(place.size() as u32);
            segments.live += place.size() as u64;
        }
        segments
    }

    /// Takes up a segment again at `offset`, unless all in it is dead.
    pub fn resume(&mut self, offset: u64) -> bool {
        let left = (self.size - offset % self.size) as u32;
        let Some(segment) = self.all.get_mut((offset / self.size) as usize).filter(|it| it.live > 0) else {
            return false;
        };
        segment.holds += 1;
        segment.dead = segment.dead.saturating_sub(left);
        true
    }

    pub fn start(&mut self) {
        for id in 0..self.count() {
            if self.all[id as usize].live > 0 {
                self.let_go(id);
            } else {
                self.all[id as usize] = Segment::default();
                self.unknown.insert(id);
            }
        }
    }

    pub fn count(&self) -> u32 {
        self.all.len() as u32
    }

    pub fn used_count(&self) -> u32 {
        self.count() - (self.ready.len() + self.unknown.len() + self.holes.len()) as u32
    }

    pub fn at(&self, offset: u64) -> SegmentId {
        (offset / self.size) as SegmentId
    }

    pub fn range(&self, ids: Range<SegmentId>) -> Range<u64> {
        u64::from(ids.start) * self.size..u64::from(ids.end) * self.size
    }

    pub fn live_in(&self, id: SegmentId) -> u64 {
        self.all[id as usize].live.into()
    }

    /// What cleaning the segment at this offset would gain.
    pub fn gain_at(&self, offset: u64) -> u64 {
        Some(self.all[self.at(offset) as usize]).filter(|it| it.may_be_cleaned()).map_or(0, |it| it.dead.into())
    }

    pub fn pinned_size(&self) -> u64 {
        self.pinned.len() as u64 * self.size
    }

    /// Adds segments at the end, as holes.
    pub fn extend(&mut self, count: u32) {
        self.holes.extend(self.count()..self.count() + count);
        self.all.resize(self.all.len() + count as usize, Segment::default());
    }

    /// Drops the holes at the end.
    pub fn shorten(&mut self) {
        while self.count().checked_sub(1).is_some_and(|last| self.holes.remove(&last)) {
            self.all.pop();
        }
    }

    /// Takes the lowest segment that is ready, and holds it.
    pub fn open(&mut self, patience: u8) -> Option<SegmentId> {
        let id = self.ready.pop_first()?;
        self.all[id as usize] = Segment { holds: 1, patience, first_epoch: self.captured + 1, ..Segment::default() };
        Some(id)
    }

    pub fn hold(&mut self, id: SegmentId) {
        self.change(id, |segment| segment.holds += 1);
    }

    pub fn let_go(&mut self, id: SegmentId) {
        self.change(id, |segment| segment.holds -= 1);
    }

    pub fn add(&mut self, place: Place) {
        self.live += place.size() as u64;
        self.change(self.at(place.offset()), |segment| segment.live += place.size() as u32);
    }

    pub fn remove(&mut self, place: Place) {
        self.live -= place.size() as u64;
        self.change(self.at(place.offset()), |segment| {
            segment.live -= place.size() as u32;
            segment.dead += place.size() as u32;
        });
    }

    pub fn waste(&mut self, id: SegmentId, size: u64) {
        self.change(id, |segment| segment.dead += size as u32);
    }

    /// No later checkpoint will name this record. It must come before the record's removal.
    pub fn unpublish(&mut self, place: Place) {
        let id = self.at(place.offset());
        self.all[id as usize].last_epoch = self.captured;
    }

    pub fn expect_holes(&mut self, id: SegmentId) {
        self.all[id as usize].may_have_holes = true;
    }

    pub fn give_up_on(&mut self, id: SegmentId) {
        self.change(id, |segment| segment.is_stuck = true);
    }

    fn change(&mut self, id: SegmentId, change: impl FnOnce(&mut Segment)) {
        if let Some((victims, rank)) = self.listing(id) {
            victims.remove(&(rank, id));
            self.dead -= u64::from(self.all[id as usize].dead);
        }
        change(&mut self.all[id as usize]);
        let Segment { live, dead, holds, first_epoch, last_epoch, .. } = self.all[id as usize];
        if let Some((victims, rank)) = self.listing(id) {
            victims.insert((rank, id));
            self.dead += u64::from(dead);
        } else if live == 0 && holds == 0 {
            if last_epoch < first_epoch.max(self.durable) {
                self.free(id);
            } else {
                self.pinned.insert((last_epoch, id));
            }
        }
    }

    /// The set that has this segment, if it could be cleaned, and its rank.
    fn listing(&mut self, id: SegmentId) -> Option<(&mut BTreeSet<(u32, SegmentId)>, u32)> {
        let segment = self.all[id as usize];
        let victims = if segment.first_epoch > self.captured { &mut self.fresh } else { &mut self.named };
        segment.may_be_cleaned().then_some((victims, segment.rank(self.size)))
    }

    fn free(&mut self, id: SegmentId) {
        if self.all[id as usize].may_have_holes { &mut self.unknown } else { &mut self.ready }.insert(id);
        self.frees += 1;
    }

    /// The dead bytes of the segment that is most worth cleaning, and that segment.
    pub fn emptiest(&self, may_be_named: bool) -> Option<(u64, SegmentId)> {
        let named = self.named.last().filter(|_| may_be_named);
        self.fresh.last().max(named).map(|&(_, id)| (self.all[id as usize].dead.into(), id))
    }

    /// The last segment from `first` on that could be cleaned. A fresh one would be free at once, and could get the same
    /// records back, so it waits for a checkpoint.
    pub fn last_from(&self, first: SegmentId) -> Option<SegmentId> {
        let is_fit = |segment: Segment| segment.may_be_cleaned() && segment.first_epoch <= self.captured;
        (first..self.count()).rev().find(|&id| is_fit(self.all[id as usize]))
    }

    /// All that is live now goes into a checkpoint.
    pub fn capture(&mut self) {
        self.captured += 1;
        self.named.extend(std::mem::take(&mut self.fresh));
    }

    pub fn commit(&mut self) {
        self.durable = self.captured;
        while let Some(&(_, id)) = self.pinned.first().filter(|(last_epoch, _)| *last_epoch < self.durable) {
            self.pinned.pop_first();
            self.free(id);
        }
    }
}

impl Segment {
    /// Its dead bytes, of which patience discounts those beyond an eighth. Up to there all segments compare alike, so
    /// the first in rank has that many if any has.
    fn rank(self, size: u64) -> u32 {
        let (dead, least) = (u64::from(self.dead), size / 8);
        let beyond = (0..self.patience).fold(dead.saturating_sub(least), |beyond, _| beyond * beyond / (size - least));
        (dead.min(least) + beyond) as u32
    }

    fn may_be_cleaned(self) -> bool {
        self.live > 0 && self.holds == 0 && !self.is_stuck
    }
}
