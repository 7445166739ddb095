//! A node's journal: a pre-written ring of 4 KiB blocks that carries a stream of entries.
//!
//! Each write starts a fresh block and pads its last one, so no sector that holds acknowledged data is written
//! twice in one lap. Two *witness* blocks in front of the ring take turns to record how far it is durable, which
//! lets recovery tell damage to the newest blocks from a torn write.

mod block;
mod census;
mod entry;
mod fill;
mod queue;
mod recovery;

use std::time::Duration;

pub use block::{BLOCK_SIZE, Geometry, HEAD_SIZE, Label, format, has_magic, is_head, newer_version, owner};
use block::{Header, Kind, PAYLOAD_SIZE};
pub use census::{Census, Holding};
pub use entry::{Entry, LogState};
pub use fill::{fill, region_size_for};
pub use recovery::{Findings, Recovered, Recovery};

use crate::Instant;
use crate::buffer::Loan;

/// The size of the driver's write buffer.
pub const WRITE_SIZE_MAX: usize = 1 << 20;
/// A witness is written once the journal has been idle this long,
const WITNESS_IDLE: Duration = Duration::from_millis(50);
/// and this often if it never is.
const WITNESS_INTERVAL: Duration = Duration::from_secs(1);

/// A point in the stream of entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark(u64);

/// The first `size` bytes of the buffer belong at `offset`, and must be synced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Write {
    pub offset: u64,
    pub size: usize,
}

/// What becomes true when the write in flight completes.
#[derive(Clone, Copy, Debug)]
struct InFlight {
    kind: Kind,
    mark: Mark,
    checkpoint: u64,
}

/// Blocks are known by sequence numbers, which never wrap. One write is in flight at a time.
#[derive(Debug)]
pub struct Journal {
    geometry: Geometry,
    /// Counts starts, so that the leftovers of a torn write never pass for a continuation of later ones.
    generation: u64,
    queue: queue::Queue,
    durable_mark: Mark,
    /// The next block to write.
    head: u64,
    /// Every block below this is durable.
    durable: u64,
    /// No block below this is needed. New blocks say so.
    checkpoint: u64,
    /// A checkpoint that holds once the entries before the mark are durable.
    release: Option<(Mark, u64)>,
    /// A checkpoint that is on disk: blocks below it may be overwritten.
    reusable: u64,
    in_flight: Option<InFlight>,
    witness_count: u64,
    /// When the next witness is due if nothing else is written, and when regardless.
    witness_at: Option<(Instant, Instant)>,
    is_hurried: bool,
    /// Bytes that are promised to entries to come.
    set_aside: u64,
}

impl Journal {
    /// An empty one, whose next block is `head`.
    fn at(geometry: Geometry, head: u64) -> Journal {
        Journal {
            geometry,
            generation: 0,
            queue: Default::default(),
            durable_mark: Mark(0),
            head,
            durable: head,
            checkpoint: head,
            release: None,
            reusable: head,
            in_flight: None,
            witness_count: 0,
            witness_at: None,
            is_hurried: false,
            set_aside: 0,
        }
    }

    /// Queues an entry, and returns the block in which it starts. The caller has checked [`free`](Self::free).
    pub fn push(&mut self, entry: &Entry<'_>) -> u64 {
        self.push_lent(entry, None)
    }

    /// With a loan of the entry's records, they are copied only once, into their blocks.
    pub(crate) fn push_lent(&mut self, entry: &Entry<'_>, loan: Option<Loan>) -> u64 {
        let block = self.head + (self.queued() / PAYLOAD_SIZE) as u64;
        self.queue.push(entry, loan);
        block
    }

    /// The bytes of entries that wait for a write.
    pub fn queued(&self) -> usize {
        self.queue.size()
    }

    /// The end of everything that has been pushed.
    pub fn mark(&self) -> Mark {
        Mark(self.queue.back())
    }

    pub fn is_durable(&self, mark: Mark) -> bool {
        mark <= self.durable_mark
    }

    pub fn head(&self) -> u64 {
        self.head
    }

    /// Every later recovery finds a head at least this far on, unless the disk has lost something.
    pub fn position(&self) -> u64 {
        self.durable
    }

    pub fn checkpoint(&self) -> u64 {
        self.checkpoint
    }

    fn used_blocks(&self) -> u64 {
        self.head + self.queued().div_ceil(PAYLOAD_SIZE) as u64 - self.reusable
    }

    /// The bytes of the ring that cannot be overwritten.
    pub fn used(&self) -> u64 {
        self.used_blocks() * BLOCK_SIZE as u64
    }

    /// The bytes of entries that fit if they are written together.
    pub fn free(&self) -> u64 {
        (self.geometry.blocks.saturating_sub(self.used_blocks()) * PAYLOAD_SIZE as u64).saturating_sub(self.set_aside)
    }

    /// Leaves `size` bytes out of [`free`](Self::free), until the next call.
    pub fn set_aside(&mut self, size: u64) {
        self.set_aside = size;
    }

    /// Gives up the blocks below `checkpoint`, once everything pushed so far is durable.
    pub fn release(&mut self, checkpoint: u64, hurry: bool) {
        if checkpoint > self.checkpoint {
            self.release = Some((self.mark(), checkpoint));
            self.is_hurried |= hurry;
        }
    }

    pub fn is_releasing(&self) -> bool {
        self.release.is_some() || self.reusable < self.checkpoint
    }

    /// Has the next witness written as soon as nothing else waits.
    pub fn hurry(&mut self) {
        self.is_hurried = true;
    }

    /// Whether everything is durable and witnessed.
    pub fn is_settled(&self) -> bool {
        self.in_flight.is_none() && self.queued() == 0 && self.witness_at.is_none()
    }

    pub fn poll_timeout(&self) -> Instant {
        self.witness_at.filter(|_| self.in_flight.is_none()).map_or(Instant::NEVER, |(idle, latest)| idle.min(latest))
    }

    /// Fills `buffer` with whatever is waiting. There is no timer: the write in flight is the only batching.
    pub fn poll_write(&mut self, now: Instant, buffer: &mut [u8]) -> Option<Write> {
        if self.in_flight.is_some() {
            return None;
        }
        if let Some((_, checkpoint)) = self.release.take_if(|(mark, _)| *mark <= self.durable_mark) {
            self.checkpoint = checkpoint;
            self.need_witness(now);
        }
        let room = (self.reusable + self.geometry.blocks - self.head).min(self.geometry.blocks_before_wrap(self.head));
        let count = self.queued().div_ceil(PAYLOAD_SIZE).min(buffer.len() / BLOCK_SIZE).min(room as usize);
        let is_due = |(idle, latest)| now >= latest || (count == 0 && (now >= idle || self.is_hurried));
        let (kind, offset, size) = if self.witness_at.is_some_and(is_due) {
            self.witness_at = None;
            self.is_hurried = false;
            self.witness_count += 1;
            self.header(Kind::Witness, self.witness_count, 0).write(0, &mut buffer[..BLOCK_SIZE]);
            (Kind::Witness, Geometry::witness_offset(self.witness_count), BLOCK_SIZE)
        } else if count > 0 {
            let offset = self.geometry.offset(self.head);
            buffer.chunks_exact_mut(BLOCK_SIZE).take(count).for_each(|block| self.fill(block));
            self.queue.compact();
            (Kind::Ring, offset, count * BLOCK_SIZE)
        } else {
            return None;
        };
        assert!(self.head <= self.reusable + self.geometry.blocks, "a block that is still needed is never overwritten");
        let mark = Mark(self.queue.front());
        self.in_flight = Some(InFlight { kind, mark, checkpoint: self.checkpoint });
        Some(Write { offset, size })
    }

    fn header(&self, kind: Kind, sequence: u64, continued: usize) -> Header {
        let (journal, generation, durable, checkpoint) =
            (self.geometry.nonce, self.generation, self.durable, self.checkpoint);
        Header { kind, journal, sequence, generation, durable, checkpoint, continued }
    }

    fn fill(&mut self, block: &mut [u8]) {
        let size = self.queued().min(PAYLOAD_SIZE);
        let continued = self.queue.take(&mut block[BLOCK_SIZE - PAYLOAD_SIZE..][..size]);
        self.header(Kind::Ring, self.head, continued).write(size, block);
        self.head += 1;
    }

    fn need_witness(&mut self, now: Instant) {
        let latest = self.witness_at.map_or(now + WITNESS_INTERVAL, |(_, latest)| latest);
        self.witness_at = Some((now + WITNESS_IDLE, latest));
    }

    /// The write from [`poll_write`](Self::poll_write) is synced. After a failed one, the journal must not be used.
    pub fn handle_written(&mut self, now: Instant) {
        let InFlight { kind, mark, checkpoint } = self.in_flight.take().expect("a write was in flight");
        assert!(mark >= self.durable_mark && checkpoint >= self.reusable, "writes complete in order");
        self.durable_mark = mark;
        self.durable = self.head;
        self.reusable = checkpoint;
        if kind == Kind::Ring {
            self.is_hurried &= self.is_releasing();
            self.need_witness(now);
        }
    }
}
