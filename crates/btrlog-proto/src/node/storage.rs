//! A thread's logs, in memory and in the journal, and the limits on their size.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::ops::Range;

use super::capacity::Capacity;
use super::reclaim::Rounds;
use super::replica::Replica;
use super::tenants::{Share, Tenant};
use crate::buffer::{Draft, Loan};
use crate::format::record::Run;
use crate::journal::{BLOCK_SIZE, Entry, Journal, LogState, Mark};
use crate::rules::Rule;
use crate::{LogId, Lsn, Map, Pool};

/// What a pin, or a stretch of records between holes, costs beyond its records.
const PIECE_CHARGE: usize = 96;

/// Records that the journal holds from `block` on, within one band.
#[derive(Clone, Debug)]
pub(super) struct Pin {
    pub block: u64,
    pub lsns: Range<Lsn>,
}

/// A replica, and the parts of the journal that it still needs.
#[derive(Debug)]
pub(super) struct Stored {
    pub replica: Replica,
    /// The oldest pin comes first.
    pub pins: VecDeque<Pin>,
    /// The state must be written again before this block is given up.
    pub state_block: u64,
    /// The epoch and the seal are durable once this is.
    pub state_mark: Mark,
    /// Its last append is durable once this is.
    records_mark: Mark,
    /// The floor, the watermark or the closing is newer than the journal's. Losing that is safe.
    pub is_unsaved: bool,
    /// Where the next housekeeping can start.
    pub tidy_from: Lsn,
    /// What its appends have cost since the thread last looked for work to give away, in about the time that a byte takes.
    pub work: u64,
    /// `None` if no quota applies to it.
    pub share: Option<Share>,
    /// Its shares of `live_size` and `state_size`.
    charged: (u64, u64),
    is_charged_as_closed: bool,
}

impl Stored {
    pub fn new(replica: Replica, pins: VecDeque<Pin>, state_block: u64) -> Stored {
        Stored {
            replica,
            pins,
            state_block,
            state_mark: Mark::default(),
            records_mark: Mark::default(),
            is_unsaved: false,
            tidy_from: Lsn(0),
            work: 0,
            share: None,
            charged: (0, 0),
            is_charged_as_closed: false,
        }
    }

    pub fn size(&self) -> u64 {
        self.charged.0
    }

    pub fn name(&self) -> &str {
        self.replica.state.assignment.name.as_str()
    }

    pub fn tenant(&self) -> Option<&Tenant> {
        self.share.as_ref().map(|share| &*share.tenant)
    }

    /// Whether `lsns` go on with the oldest batch that has not committed, which all later ones wait for.
    pub fn continues_oldest_batch(&self, lsns: &Range<Lsn>) -> bool {
        let Replica { state, records } = &self.replica;
        let next = records.held().first_missing(state.commit + 1);
        lsns.contains(&next) && records.last_batch_end(state.commit, next - 1) == state.commit
    }

    /// Uncommitted records cannot be archived. If they take all the room, only the rest of the oldest batch helps. If
    /// that is what `lsns` bring, this returns how much of the batch is here already.
    ///
    /// A limit leaves that part out, so a batch that is begun is admitted whole. Of several logs, the one that was
    /// admitted last can always go on, and the limit is passed by one batch at most.
    pub fn begun_size(&self, lsns: &Range<Lsn>, capacity: &Capacity) -> Option<u64> {
        let records = &self.replica.records;
        if self.replica.has_committed_records() || !self.continues_oldest_batch(lsns) {
            return None;
        }
        let next = records.held().first_missing(self.replica.state.commit + 1);
        Some((records.size() - records.size_from(next)) as u64).filter(|&size| size < capacity.batch_size())
    }
}

pub(super) fn add_pin(pins: &mut VecDeque<Pin>, pin: Pin, band_blocks: u64) {
    let band_start = pin.block - pin.block % band_blocks;
    match pins.back_mut().filter(|last| last.block >= band_start && last.lsns.end == pin.lsns.start) {
        Some(last) => last.lsns.end = pin.lsns.end,
        None => pins.push_back(pin),
    }
}

/// The journal and the totals. Apart from the logs, so that both can be borrowed at once.
#[derive(Debug)]
pub(super) struct Space {
    pub capacity: Capacity,
    /// `None` on a memory-only node.
    pub journal: Option<Journal>,
    pub live_size: u64,
    pub state_size: u64,
    /// The part of that which closed logs take.
    pub closed_size: u64,
    pub rounds: Rounds,
    pub pool: Pool,
    /// Reclaiming has no room to copy records, so they must be archived.
    pub is_stuck: bool,
    /// Room that is kept for logs on their way from another thread.
    promised_size: u64,
    /// Logs have left for another thread, and these blocks are still their only durable copy.
    pub is_frozen: bool,
}

#[derive(Debug)]
pub(super) struct Storage {
    pub logs: Map<LogId, Stored>,
    pub space: Space,
}

impl Space {
    pub fn new(capacity: Capacity, journal: Option<Journal>) -> Space {
        Space {
            capacity,
            journal,
            live_size: Default::default(),
            state_size: Default::default(),
            closed_size: 0,
            rounds: Default::default(),
            pool: Default::default(),
            is_stuck: false,
            promised_size: Default::default(),
            is_frozen: false,
        }
    }

    /// The share of its limits that is in use, in thousandths.
    pub fn fill(&self) -> u64 {
        self.capacity.fill(self.live_size, self.state_size)
    }

    /// The free space at which a thread can take logs from another, beyond its reserve.
    pub fn free_for_move(&self) -> u64 {
        self.capacity.band_size() + 2 * self.capacity.move_size_max()
    }

    /// What logs from another thread could have, if there is plenty of room: in all, and for their states.
    pub fn room_for_move(&self) -> Option<(u64, u64)> {
        let size = self.capacity.move_size_max();
        let states_size = self.capacity.states_max().saturating_sub(self.state_size).min(size / 4);
        let has_room =
            self.live_size + size <= self.capacity.live_size_max() / 4 * 3 && self.has_free(self.free_for_move());
        (has_room && self.promised_size == 0 && states_size >= size / 64).then_some((size, states_size))
    }

    pub fn set_promised(&mut self, size: u64) {
        self.promised_size = size;
        self.journal.iter_mut().for_each(|journal| journal.set_aside(size + size / 2));
    }

    /// Reclaiming one band may have to copy that band, a record that starts in it, and every state.
    pub fn reserve(&self) -> u64 {
        self.capacity.band_size() + (self.capacity.record_size + self.state_size) * 33 / 32 + 2 * BLOCK_SIZE as u64
    }

    fn has_free(&self, size: u64) -> bool {
        self.journal.as_ref().is_none_or(|journal| journal.free() >= self.reserve() + size)
    }

    /// States get a band that appends cannot take.
    pub fn has_room_for_state(&self) -> bool {
        self.has_free(0)
    }

    /// A seal may take the room for copying records too, since closing an epoch is a way to be rid of those.
    pub fn has_room_for_seal(&self) -> bool {
        self.journal.as_ref().is_none_or(|journal| journal.free() >= self.state_size * 33 / 32 + 4 * BLOCK_SIZE as u64)
    }

    /// An epoch that was opened just as the node filled up can still be closed.
    pub fn has_room_for_log(&self, is_to_seal: bool) -> bool {
        self.state_size < self.capacity.states_max() * if is_to_seal { 8 } else { 7 } / 7
    }

    pub fn admits(&self, stored: &Stored, lsns: Range<Lsn>, size: usize) -> bool {
        let size = size as u64;
        let live_size_max = self.capacity.live_size_max() - self.promised_size;
        let is_within_limits =
            self.live_size + size <= live_size_max && stored.size() + size <= self.capacity.log_size_max();
        let others_max = live_size_max + self.capacity.record_size / 4;
        let unblocks =
            || stored.begun_size(&lsns, &self.capacity).is_some_and(|own| self.live_size - own <= others_max);
        (is_within_limits || unblocks()) && self.has_free(self.capacity.band_size() + size)
    }

    /// Whether so much waits for the disk that this log should not add to it. A log with nothing waiting always may,
    /// so it is the heavy writers who are held back.
    pub fn is_congested_for(&self, stored: &Stored, backlog_size_max: usize) -> bool {
        self.journal
            .as_ref()
            .is_some_and(|journal| journal.queued() > backlog_size_max && !journal.is_durable(stored.records_mark))
    }

    pub fn is_pressed(&self) -> bool {
        self.is_stuck || self.live_size > self.capacity.live_size_max() / 4 * 3
    }

    /// Whether a log should be archived before its segment is full. The larger logs go first.
    pub fn presses_on(&self, stored: &Stored, log_count: usize) -> bool {
        self.is_stuck
            || stored.share.as_ref().is_some_and(Share::is_pressed)
            || stored.size() > self.capacity.log_size_max() / 4 * 3
            || (self.is_pressed() && 2 * stored.size() * log_count as u64 >= self.live_size - self.state_size)
    }

    pub fn mark(&self) -> Mark {
        self.journal.as_ref().map_or(Mark::default(), Journal::mark)
    }

    pub fn is_durable(&self, mark: Mark) -> bool {
        self.journal.as_ref().is_none_or(|journal| journal.is_durable(mark))
    }

    pub fn recharge(&mut self, stored: &mut Stored) {
        let Replica { state, records } = &stored.replica;
        let pieces = stored.pins.len() + records.held().ranges().len();
        let charge = ((records.size() + pieces * PIECE_CHARGE + state.entry_size()) as u64, state.entry_size() as u64);
        self.rounds.evicted_size += stored.charged.0.saturating_sub(charge.0);
        self.live_size = self.live_size + charge.0 - stored.charged.0;
        self.state_size = self.state_size + charge.1 - stored.charged.1;
        let was_closed = std::mem::replace(&mut stored.is_charged_as_closed, state.closed);
        self.closed_size =
            self.closed_size + u64::from(state.closed) * charge.1 - u64::from(was_closed) * stored.charged.1;
        stored.charged = charge;
        if let Some(share) = &mut stored.share {
            share.set(!state.closed, charge.0 - charge.1, charge.1);
        }
    }

    /// Gives back the room of a log that leaves for another thread, or is forgotten.
    pub fn discharge(&mut self, stored: &Stored) {
        self.rounds.evicted_size += stored.charged.0;
        self.live_size -= stored.charged.0;
        self.state_size -= stored.charged.1;
        self.closed_size -= u64::from(stored.is_charged_as_closed) * stored.charged.1;
    }

    /// Voids what the journal has of these logs, if there is room to say so.
    pub fn erase(&mut self, logs: &[LogId]) -> bool {
        let has_room = self.has_free((logs.len() * Entry::ERASED_SIZE) as u64);
        if let Some(journal) = self.journal.as_mut().filter(|_| has_room) {
            logs.iter().for_each(|&log| _ = journal.push(&Entry::Erased(log)));
        }
        has_room
    }

    /// Journals a log that comes from another thread. It is this one's for good once `state_mark` is durable.
    pub fn adopt(&mut self, replica: Replica, share: Option<Share>) -> Stored {
        let pins = replica.records.held().ranges().iter().map(|lsns| Pin { block: 0, lsns: lsns.clone() });
        let pins = pins.filter(|_| self.journal.is_some()).collect();
        let mut stored = Stored { share, ..Stored::new(replica, pins, 0) };
        if !Rule::StateEndsMove.holds() {
            self.save_state(&mut stored);
        }
        self.copy_records(&mut stored, u64::MAX);
        self.save_state(&mut stored);
        stored.state_mark = self.mark();
        self.recharge(&mut stored);
        stored
    }

    pub fn save_state(&mut self, stored: &mut Stored) {
        stored.is_unsaved = false;
        if let Some(journal) = &mut self.journal {
            stored.state_block = journal.push(&Entry::State(Cow::Borrowed(&stored.replica.state)));
        }
    }

    /// Starts a new epoch in place of the old one.
    pub fn replace(&mut self, stored: &mut Stored, replica: Replica) {
        assert!(replica.epoch() >= stored.replica.epoch(), "a node never goes back to an earlier epoch");
        stored.replica = replica;
        stored.pins = VecDeque::new();
        self.save_state(stored);
        stored.state_mark = self.mark();
        self.recharge(stored);
    }

    /// Takes effect at once, in order with appends. It may be reported once `state_mark` is durable.
    pub fn seal(&mut self, stored: &mut Stored) {
        stored.replica.state.sealed = true;
        self.save_state(stored);
        stored.state_mark = self.mark();
    }

    pub fn append(&mut self, stored: &mut Stored, run: Run<'_>) {
        self.journal_run(&stored.replica.state, &mut stored.pins, run, None);
        stored.records_mark = self.mark();
        stored.replica.records.insert(&mut self.pool, run);
        self.recharge(stored);
    }

    /// Appends one record that has been verified, and is not held yet.
    pub fn append_draft(&mut self, stored: &mut Stored, lsn: Lsn, draft: Draft) {
        let Replica { state, records } = &mut stored.replica;
        let loan = records.insert_draft(&mut self.pool, lsn, draft);
        self.journal_run(state, &mut stored.pins, records.run(lsn..lsn + 1, 0).expect("it was just added"), loan);
        stored.records_mark = self.mark();
        self.recharge(stored);
    }

    fn journal_run(&mut self, state: &LogState, pins: &mut VecDeque<Pin>, run: Run<'_>, loan: Option<Loan>) {
        assert!(!state.sealed, "a sealed epoch takes no record");
        assert!(run.first > state.floor, "a record that has been archived is not journaled again");
        if let Some(journal) = &mut self.journal {
            let block = journal.push_lent(&Entry::Records { stamp: state.stamp(), commit: state.commit, run }, loan);
            add_pin(pins, Pin { block, lsns: run.lsns() }, self.capacity.band_blocks());
        }
    }

    /// Lets go of the journal's copies of evicted records. The state that justifies that inherits their place, so
    /// it reaches the disk before their blocks are reused.
    pub fn unpin(&mut self, stored: &mut Stored) {
        let (state, mut oldest) = (&stored.replica.state, stored.state_block);
        stored.pins.retain_mut(|pin| {
            let first = if state.closed { Lsn::MAX } else { state.floor + 1 };
            if pin.lsns.start < first {
                oldest = oldest.min(pin.block);
                pin.lsns.start = first;
            }
            pin.lsns.start < pin.lsns.end
        });
        if stored.pins.is_empty() {
            stored.pins = VecDeque::new();
        }
        stored.state_block = oldest;
        stored.is_unsaved = true;
        self.recharge(stored);
    }
}
