//! Rebuilding a node's logs from its journal's entries, in whatever order reclaiming left them.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};

use super::capacity::Capacity;
use super::replica::Replica;
use super::storage::{Pin, Space, Storage, Stored, add_pin};
use crate::journal::{Entry, Journal, LogState};
use crate::rules::Rule;
use crate::{Epoch, LogId, Lsn, Pool, RangeSet, RecordBuffer};

#[derive(Debug, Default)]
struct Found {
    epoch: Epoch,
    /// The log's state, with the block of its last copy.
    state: Option<(LogState, u64)>,
    commit: Lsn,
    records: RecordBuffer,
    pins: VecDeque<Pin>,
}

/// A log as a worker would start with it, and so all that a new journal needs of it.
#[derive(Debug)]
pub struct Kept<'a> {
    pub state: LogState,
    pub held: RangeSet<Lsn>,
    records: &'a RecordBuffer,
}

impl Kept<'_> {
    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        let runs = self.held.ranges().iter().flat_map(|held| {
            let run_from = |first| self.records.run(first..held.end, usize::MAX);
            std::iter::successors(run_from(held.start), move |run| run_from(run.end()))
        });
        let records = runs.map(|run| Entry::Records { stamp: self.state.stamp(), commit: self.state.commit, run });
        // The state comes first, so that what is left of a journal that is cut short still counts.
        std::iter::once(Entry::State(Cow::Borrowed(&self.state))).chain(records)
    }

    pub fn entries_size(&self) -> u64 {
        self.entries().map(|entry| entry.size() as u64).sum()
    }
}

#[derive(Debug)]
pub struct Replay {
    capacity: Capacity,
    logs: BTreeMap<LogId, Found>,
    /// Says which other region has each of the remaining logs. Only the first region has any.
    pub(super) elsewhere: BTreeMap<LogId, usize>,
}

impl Replay {
    pub fn new(capacity: Capacity) -> Replay {
        Replay { capacity, logs: BTreeMap::new(), elsewhere: BTreeMap::new() }
    }

    /// Leaves each log in one of a node's regions. A move leaves a stale copy behind, or half a new one.
    pub fn reconcile(regions: &mut [Replay]) {
        let mut owners = BTreeMap::new();
        for (index, region) in regions.iter().enumerate() {
            for (state, _) in region.logs.values().filter_map(|found| found.state.as_ref()) {
                let claim = (state.stamp().epoch, state.moves * u32::from(Rule::LatestMoveWins.holds()), index);
                owners.entry(state.log).and_modify(|best| *best = claim.max(*best)).or_insert(claim);
            }
        }
        let mut owners: BTreeMap<_, _> = owners.into_iter().map(|(log, (.., index))| (log, index)).collect();
        for (index, region) in regions.iter_mut().enumerate() {
            region.logs.retain(|log, _| owners.get(log) == Some(&index));
        }
        owners.retain(|_, index| *index > 0);
        regions[0].elsewhere = owners;
    }

    pub fn add(&mut self, entry: Entry<'_>, block: u64) {
        let stamp = entry.stamp();
        if matches!(entry, Entry::Erased(_)) {
            self.logs.remove(&stamp.log);
            return;
        }
        let found = self.logs.entry(stamp.log).or_default();
        if stamp.epoch < found.epoch {
            return;
        }
        if stamp.epoch > found.epoch {
            *found = Found { epoch: stamp.epoch, ..Found::default() };
        }
        match entry {
            Entry::Erased(_) => {}
            Entry::State(state) => {
                found.records.evict_through(if state.closed { Lsn::MAX } else { state.floor });
                found.state = Some((state.into_owned(), block));
            }
            Entry::Records { commit, run, .. } => {
                found.commit = found.commit.max(commit);
                found.records.insert(&mut Pool::default(), run);
                add_pin(&mut found.pins, Pin { block, lsns: run.lsns() }, self.capacity.band_blocks());
            }
        }
    }

    /// The logs that a [reconciled](Self::reconcile) region keeps.
    pub fn kept(&self) -> impl Iterator<Item = Kept<'_>> {
        self.logs.values().filter_map(|Found { state, commit, records, .. }| {
            let mut state = state.as_ref()?.0.clone();
            let mut held = records.held().clone();
            state.commit = state.commit.max(*commit);
            held.remove_below(if state.closed { Lsn::MAX } else { state.floor + 1 });
            Some(Kept { state, held, records })
        })
    }

    pub(super) fn finish(self, journal: Option<Journal>) -> Storage {
        let mut space = Space::new(self.capacity, journal);
        // Records without a state are remains of a damaged journal.
        let logs = self.logs.into_iter().filter_map(|(id, Found { state, commit, mut records, pins, .. })| {
            let (mut state, state_block) = state?;
            state.sealed &= Rule::SealIsJournaled.holds();
            records.evict_through(if state.closed { Lsn::MAX } else { state.floor });
            let pins = newest_pins(pins, &records);
            let mut stored = Stored::new(Replica { state, records }, pins, state_block);
            stored.replica.raise_commit(commit);
            space.recharge(&mut stored);
            Some((id, stored))
        });
        Storage { logs: logs.collect(), space }
    }
}

/// Pins each record once. A crash between copying a record and releasing its old block leaves both in the journal.
fn newest_pins(all: VecDeque<Pin>, records: &RecordBuffer) -> VecDeque<Pin> {
    let mut pinned = RangeSet::default();
    let mut pins = VecDeque::new();
    for Pin { block, lsns } in all.into_iter().rev() {
        for held in records.held().from(lsns.start).iter().take_while(|held| held.start < lsns.end) {
            for lsns in pinned.gaps(held.start.max(lsns.start)..held.end.min(lsns.end)) {
                pins.push_front(Pin { block, lsns });
            }
        }
        pinned.insert(lsns);
    }
    pins
}
