//! Freeing the journal's oldest blocks. What is still needed there is copied forward from memory first, so that an
//! idle log neither loses a record nor holds up the ring.

use std::ops::Range;

use super::storage::{Pin, Space, Storage, Stored, add_pin};
use crate::journal::{BLOCK_SIZE, Entry};
use crate::rules::Rule;

/// Without need, states are copied only if that frees this many times their size.
const GAIN_MIN: u64 = 16;

/// A round looks at every log, so it runs only when it may gain something.
#[derive(Debug, Default)]
pub(super) struct Rounds {
    /// The journal's head at the last round.
    head: u64,
    /// The bytes that have been evicted since.
    pub evicted_size: u64,
    has_gained: bool,
}

impl Storage {
    /// With `has_siblings`, it also keeps room for logs from other threads.
    pub fn reclaim(&mut self, has_siblings: bool) {
        let space = &mut self.space;
        let band_blocks = space.capacity.band_blocks();
        let band_size = space.capacity.band_size();
        // Only a region that is far from full takes logs, and there copying is cheap.
        let for_move = if has_siblings && space.fill() < 500 { space.free_for_move() } else { 0 };
        let free_wanted = space.reserve() + space.capacity.record_size.max(for_move) + 3 * band_size;
        let is_frozen = space.is_frozen && Rule::OldCopyOutlivesMove.holds();
        let Some(journal) = space.journal.as_mut().filter(|_| !is_frozen) else { return };
        let head = journal.head();
        let checkpoint = journal.checkpoint();
        let free = journal.free();
        // Appends will soon be refused, and there is dead space to be had.
        let is_tight = free < free_wanted && journal.used() > space.live_size * 33 / 32 + band_size;
        space.is_stuck &= is_tight;
        if journal.is_releasing() {
            if is_tight {
                journal.hurry();
            }
            return;
        }
        let last = &space.rounds;
        let has_changed = head > last.head || last.evicted_size > 0 || last.has_gained;
        if !(is_tight && has_changed || head >= last.head + band_blocks || last.evicted_size >= band_size) {
            return;
        }

        let target = self.choose_target(checkpoint..head, free, is_tight);
        let mut needed = head;
        for stored in self.logs.values_mut() {
            self.space.copy_records(stored, target);
            if stored.state_block < target {
                self.space.save_state(stored);
            }
            needed = stored.pins.front().map_or(needed, |pin| needed.min(pin.block)).min(stored.state_block);
        }
        self.space.journal.iter_mut().for_each(|journal| journal.release(needed, is_tight));
        self.space.rounds = Rounds { head, evicted_size: 0, has_gained: needed > checkpoint };
    }

    /// The block below which everything is to be copied forward, or 0 for nothing.
    ///
    /// Records are copied only when room is tight, and then one band of them. States are small, and are also copied
    /// when that frees enough.
    fn choose_target(&mut self, used: Range<u64>, free: u64, is_tight: bool) -> u64 {
        let logs = self.logs.values();
        let band_blocks = self.space.capacity.band_blocks();
        let oldest_records =
            logs.clone().filter_map(|it| it.pins.front()).fold(used.end, |block, pin| block.min(pin.block));
        let oldest = logs.clone().fold(oldest_records, |block, it| block.min(it.state_block)).max(used.start);
        let must_copy = is_tight && oldest < used.start + band_blocks;
        let band_end = ((oldest / band_blocks + 1) * band_blocks).min(used.end);
        let target = if must_copy { band_end.max(oldest_records) } else { oldest_records };

        let records_size: u64 = logs.clone().map(|stored| stored.pinned_size(target)).sum();
        self.space.is_stuck = records_size > 0 && records_size + self.space.state_size + 2 * BLOCK_SIZE as u64 > free;
        let target = if self.space.is_stuck { oldest_records } else { target };
        let states = logs.filter(|stored| stored.state_block < target);
        let states_size: u64 = states.map(|stored| stored.replica.state.entry_size() as u64).sum();
        let gain = target.saturating_sub(oldest) * BLOCK_SIZE as u64;
        if gain > 0 && states_size <= free && (must_copy || states_size * GAIN_MIN <= gain) { target } else { 0 }
    }
}

impl Stored {
    /// The size of the entries that would copy the records pinned below `block`.
    fn pinned_size(&self, block: u64) -> u64 {
        let mut size = 0;
        for pin in self.pins.iter().take_while(|pin| pin.block < block) {
            let mut lsns = pin.lsns.clone();
            while let Some(run) = self.replica.records.run(lsns.clone(), usize::MAX) {
                size += Entry::RECORDS_SIZE + run.bytes.len();
                lsns.start = run.end();
            }
        }
        size as u64
    }
}

impl Space {
    pub(super) fn copy_records(&mut self, stored: &mut Stored, below: u64) {
        let Some(journal) = &mut self.journal else { return };
        let (state, records) = (&stored.replica.state, &stored.replica.records);
        for _ in 0..stored.pins.iter().take_while(|pin| pin.block < below).count() {
            let Some(Pin { mut lsns, .. }) = stored.pins.pop_front() else { break };
            if !Rule::ReclaimCopies.holds() {
                continue;
            }
            while let Some(run) = records.run(lsns.clone(), usize::MAX) {
                let block = journal.push(&Entry::Records { stamp: state.stamp(), commit: state.commit, run });
                add_pin(&mut stored.pins, Pin { block, lsns: run.lsns() }, self.capacity.band_blocks());
                lsns.start = run.end();
            }
            assert!(lsns.is_empty(), "pinned records are in memory");
        }
        self.recharge(stored);
    }
}
