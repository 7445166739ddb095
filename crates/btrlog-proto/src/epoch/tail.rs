//! The writer's records: those that wait for a quorum, and a bounded number of committed ones.

use std::ops::Range;
use std::time::Duration;

use crate::format::content::Content;
use crate::format::record::{Marks, Stamp};
use crate::rules::Rule;
use crate::{Epoch, Instant, LogId, Lsn, Nonce, Pool, RecordBuffer, Time};

/// Kept for rollbacks even when it is archived.
const RECENT_SIZE: usize = 1 << 20;
/// How long a record waits for company on its way to the store, unless somebody waits for its commit.
const LINGER: Duration = Duration::from_millis(1);

/// What a live writer knows about its own epoch, which spares it the probing.
#[derive(Debug)]
pub(crate) struct OwnEnding {
    pub epoch: Epoch,
    pub records: RecordBuffer,
    /// Committed records, up to the end, that may not be in the store.
    pub unarchived: Range<Lsn>,
    /// None of the epoch's records is later.
    pub time: Time,
    /// In mode `bucket`, the first slot that has not been confirmed. It may hold records that a follower has read.
    pub slot: Option<u64>,
}

#[derive(Debug)]
pub(crate) struct Tail {
    pub stamp: Stamp,
    pub nonce: Nonce,
    /// Consecutive records up to `next`. Those of earlier epochs are only there to be read.
    pub records: RecordBuffer,
    pub next: Lsn,
    pub commit: Lsn,
    /// No record so far is later, and none will be earlier.
    pub time: Time,
    /// The furthest that a quorum has come within a batch, in any epoch.
    pub reach: Lsn,
    /// The last record of the last batch that has several.
    batched: Lsn,
    /// The first LSN of each epoch that `records` may have some of.
    epochs: Vec<(Lsn, Epoch)>,
    /// The writer's own store has shown every record up to here. Never above `commit`.
    pub floor: Lsn,
    /// If set, no record is dropped before it is archived, and appends wait while this many bytes are not.
    pub guarded_size_max: Option<usize>,
    /// Somebody waits for the commit of the records below this.
    pub awaited: Lsn,
    /// The first record that has been appended since then or since the last wait ran out, and when that was.
    lingering: (Lsn, Instant),
    /// In mode `bucket`, the slot after the last committed one.
    pub slot: Option<u64>,
    pending_size: usize,
    segment_size: u64,
    segment_filled: u64,
}

impl Tail {
    pub fn new(log: LogId) -> Tail {
        Tail {
            stamp: Stamp { log, epoch: Epoch(0) },
            nonce: Nonce(0),
            records: RecordBuffer::default(),
            next: Lsn::FIRST,
            commit: Lsn(0),
            time: Time::NONE,
            reach: Lsn(0),
            batched: Lsn(0),
            epochs: Vec::new(),
            floor: Lsn(0),
            guarded_size_max: None,
            awaited: Lsn(0),
            lingering: (Lsn(0), Instant(0)),
            slot: None,
            pending_size: 0,
            segment_size: 0,
            segment_filled: 0,
        }
    }

    pub fn has_pending(&self) -> bool {
        self.commit + 1 < self.next
    }

    /// The size of the records above the floor that are still here.
    pub fn unarchived_size(&self) -> usize {
        self.records.size_from(self.floor + 1)
    }

    /// The epoch of a record that is still here.
    pub fn epoch_of(&self, lsn: Lsn) -> Epoch {
        self.epochs.iter().rfind(|(first, _)| *first <= lsn).map_or(self.stamp.epoch, |(_, epoch)| *epoch)
    }

    /// Whether a batch of several records has yet to commit.
    #[inline]
    pub fn has_pending_batch(&self) -> bool {
        self.batched > self.commit
    }

    /// The last record up to `last` that ends a batch, or else `after`, which is no lower than the commit point.
    #[inline]
    pub fn last_batch_end(&self, after: Lsn, last: Lsn) -> Lsn {
        if last >= self.batched { last } else { self.records.last_batch_end(after, last) }
    }

    /// An empty window takes any batch, so that a small one cannot block a large batch for ever.
    pub fn has_room(&self, encoded_size: usize, window_size: usize) -> bool {
        let is_full = |size_max| self.records.size() >= size_max && self.unarchived_size() >= size_max;
        (self.pending_size == 0 || self.pending_size.saturating_add(encoded_size) <= window_size)
            && !self.guarded_size_max.is_some_and(is_full)
    }

    /// Whether it holds committed records that it may not drop.
    pub fn is_guarding(&self) -> bool {
        self.guarded_size_max.is_some() && self.floor < self.commit
    }

    /// Notes that `lsn` has been appended, for the modes that commit to the store.
    pub fn linger(&mut self, lsn: Lsn, now: Instant) {
        if self.lingering.0 < self.awaited || now >= self.lingering.1 + LINGER {
            self.lingering = (lsn, now);
        }
    }

    /// When the records from `first` on should leave.
    pub fn due_at(&self, first: Lsn) -> Instant {
        if first < self.awaited.max(self.lingering.0) { Instant(0) } else { self.lingering.1 + LINGER }
    }

    /// The batch at `first`, and as many of the next as fit `size_max` in all.
    pub fn batches_from(&self, first: Lsn, size_max: usize) -> Range<Lsn> {
        let (mut end, mut size) = (first, 0);
        while let Some(run) = self.records.run(end..self.next, size_max.saturating_sub(size))
            && (size == 0 || size + run.bytes.len() <= size_max)
        {
            end = run.end();
            size += run.bytes.len();
        }
        if !Rule::SlotEndsBatch.holds() {
            return first..end;
        }
        match self.last_batch_end(first - 1, end - 1) + 1 {
            whole if whole > first => first..whole,
            _ => first..self.records.first_batch_start(end..self.next),
        }
    }

    /// Appends the records as one batch. Those without a time get `clock`.
    #[inline]
    pub fn append<'a>(&mut self, pool: &mut Pool, clock: Time, contents: impl Iterator<Item = Content<'a>>) {
        for (content, marks) in Marks::of_batch(contents) {
            let content = content.timed(clock, &mut self.time);
            self.push(pool, content, marks);
        }
    }

    #[inline]
    fn push(&mut self, pool: &mut Pool, content: Content<'_>, marks: Marks) {
        let size = content.encoded_size();
        self.segment_filled += size as u64;
        let ends_segment = self.segment_filled >= self.segment_size && !marks.has_next;
        if ends_segment {
            self.segment_filled = 0;
        }
        if marks.has_previous {
            self.batched = self.next;
        }
        self.records.push(pool, self.stamp, self.next, content, Marks { ends_segment, ..marks });
        self.pending_size += size;
        self.next = self.next + 1;
    }

    pub fn commit_through(&mut self, last: Lsn) {
        assert!(last < self.next, "only a record that has been appended can commit");
        while let Some(run) = self.records.run(self.commit + 1..last + 1, usize::MAX) {
            self.pending_size -= run.bytes.len();
            self.commit = run.end() - 1;
        }
    }

    /// Keeps the committed records within `tail_size`, and fewer of them once they are archived.
    pub fn shrink(&mut self, pool: &mut Pool, tail_size: usize) {
        assert!(self.floor <= self.commit, "a record that has not committed must stay, since it may be sent again");
        self.records.shrink(pool, self.pending_size + tail_size.min(RECENT_SIZE), self.floor);
        if self.guarded_size_max.is_none() {
            self.records.shrink(pool, self.pending_size + tail_size, self.commit);
        }
    }

    /// Everything below `first` is committed. The rest is appended again, at the same LSNs, with the new stamp.
    pub fn begin_epoch(&mut self, epoch: Epoch, first: Lsn, segment_size: u64) {
        let pending = self.records.split_off(first - 1);
        self.stamp.epoch = epoch;
        let oldest = self.records.first().unwrap_or(first);
        self.epochs.retain(|(earlier, _)| *earlier < first);
        self.epochs.drain(..self.epochs.partition_point(|(earlier, _)| *earlier <= oldest).saturating_sub(1));
        self.epochs.push((first, epoch));
        self.next = first;
        self.commit = first - 1;
        self.floor = first - 1;
        self.pending_size = 0;
        self.segment_size = segment_size;
        self.segment_filled = 0;
        while let Some(record) = pending.record(self.next) {
            self.push(&mut Pool::default(), record.content(), record.marks());
        }
    }

    /// Lets the epoch be closed without asking any node, if all that the store lacks is still here.
    ///
    /// In mode `quorum` it ends at `commit`: nothing later has been acknowledged or shown to a reader, and nothing more will be.
    pub fn own_ending(&self) -> Option<OwnEnding> {
        let unarchived = self.floor + 1..self.commit + 1;
        (self.records.held().first_missing(unarchived.start) >= unarchived.end).then(|| OwnEnding {
            epoch: self.stamp.epoch,
            records: self.records.clone(),
            unarchived,
            time: self.time,
            slot: self.slot,
        })
    }
}
