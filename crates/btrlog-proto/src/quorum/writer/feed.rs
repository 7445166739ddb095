//! Feeding one member: what it has, what it is owed, and how that is cut into frames.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use super::throttle::Throttle;
use crate::epoch::Tail;
use crate::format::manifest::Member;
use crate::format::record::Record;
use crate::net::{BytePosition, Contacts, Piece, Sender};
use crate::runtime::Context;
use crate::wire::{Body, Frame};
use crate::{Backoff, Instant, LogId, Lsn, RangeSet, TaskId};

/// A smaller fragment is not worth its header.
const FRAGMENT_SIZE_MIN: usize = 128;
/// A frame of records carries the watermark, and is sent again if it is lost. So no `Commit` follows it for this long.
const CARRIED_PATIENCE: Duration = Duration::from_millis(100);
/// A member that is merely overloaded takes some record well within this time.
const STALL_MAX: Duration = Duration::from_secs(5);
const BUSY_FIRST: Duration = Duration::from_millis(2);
const BUSY_LONGEST: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(super) struct Feed {
    pub member: Member,
    log: LogId,
    /// The member has confirmed the epoch. Until then it gets no records.
    pub is_open: bool,
    /// Durable on the member.
    pub acked: RangeSet<Lsn>,
    /// Everything before this has been sent once, or skipped.
    pub cursor: BytePosition,
    /// Lost pieces, oldest first. No more than were in flight.
    pub lost: VecDeque<Range<BytePosition>>,
    /// The watermark that the member has confirmed.
    pub commit: Lsn,
    /// When to send `Open` or `Commit` next.
    pub prompt_at: Instant,
    pub prompt_backoff: Backoff,
    pub busy_until: Option<Instant>,
    pub busy_backoff: Backoff,
    /// When it began to lack room, or to stay out of the epoch.
    pub stalled_since: Option<Instant>,
    /// Its store does not have this epoch.
    pub is_foreign: bool,
    /// When a piece of the oldest uncommitted record that it lacks was last sent, or it last acknowledged that record.
    pub head_sent_at: Instant,
    /// It has acknowledged something since the quorum watch last looked.
    pub has_answered: bool,
    pub throttle: Throttle,
    has_turn: bool,
}

impl Feed {
    pub fn new(member: Member, log: LogId, first: Lsn, now: Instant) -> Feed {
        Feed {
            member,
            log,
            is_open: false,
            acked: RangeSet::default(),
            cursor: first.into(),
            lost: VecDeque::new(),
            commit: first - 1,
            prompt_at: now,
            prompt_backoff: Backoff::default(),
            busy_until: None,
            busy_backoff: Backoff::default(),
            stalled_since: Some(now),
            is_foreign: false,
            head_sent_at: now,
            has_answered: false,
            throttle: Throttle::default(),
            has_turn: false,
        }
    }

    /// It may answer pings, but is of no use to this log. Its store may hang, or be another.
    pub fn is_ailing(&self, now: Instant) -> bool {
        self.is_foreign || self.stalled_since.is_some_and(|since| now.since(since) >= STALL_MAX)
    }

    pub fn takes_records(&self) -> bool {
        self.is_open && self.busy_until.is_none()
    }

    pub fn ask_for_turn(&mut self, task: TaskId, contacts: &mut Contacts) {
        if self.takes_records() && !std::mem::replace(&mut self.has_turn, true) {
            contacts.enqueue(&self.member, task, self.log);
        }
    }

    pub fn end_turn(&mut self) {
        self.has_turn = false;
    }

    pub fn add_lost(&mut self, range: Range<BytePosition>) {
        if range.start < self.cursor {
            self.lost.insert(self.lost.partition_point(|lost| lost.start < range.start), range);
        }
    }

    /// Goes on from `lsn`, which may lie behind the cursor or ahead of it.
    pub fn seek(&mut self, lsn: Lsn) {
        let is_ahead = lsn > self.cursor.lsn;
        self.lost.retain(|lost| !is_ahead && lost.start.lsn < lsn);
        self.cursor = lsn.into();
    }

    /// The member had no room for `lsn`, and will have none for as long as `wait`.
    pub fn pause(&mut self, cx: &mut Context<'_>, lsn: Lsn, wait: Duration) {
        if lsn <= self.cursor.lsn {
            self.seek(lsn);
        }
        if self.busy_until.is_none() {
            self.busy_until = Some(cx.now + wait.max(self.busy_backoff.next(BUSY_FIRST, BUSY_LONGEST, cx.rng)));
        }
    }

    /// Sends as much of `range` as the contact takes, and moves its start along. Returns whether that was all.
    pub fn send(
        &mut self,
        now: Instant,
        task: TaskId,
        range: &mut Range<BytePosition>,
        sender: &mut Sender<'_>,
        tail: &Tail,
    ) -> bool {
        loop {
            // A straggler is fed from the tail for as long as that lasts, and then skips ahead.
            let oldest = tail.records.first().unwrap_or(tail.next).max(tail.floor + 1);
            range.start = range.start.max(self.acked.first_missing(range.start.lsn.max(oldest)).into());
            if range.start >= range.end {
                return true;
            }
            let Some(room) = sender.room() else { return false };
            let Some((body, end)) = self.cut(range, room, sender.room_when_fresh(), tail) else {
                sender.finish_full();
                continue;
            };
            let head = self.acked.first_missing(tail.commit + 1);
            if range.start.lsn <= head && BytePosition::from(head) < end {
                self.head_sent_at = now;
            }
            let piece = Piece { task, epoch: tail.stamp.epoch, range: range.start..end };
            sender.push(&Frame { task: task.0, stamp: tail.stamp, body }, piece);
            range.start = end;
            self.prompt_at = now + CARRIED_PATIENCE;
        }
    }

    /// The next frame of `range` and where it ends, or `None` if it is better off in the next datagram.
    fn cut<'a>(
        &self,
        range: &Range<BytePosition>,
        room: usize,
        room_when_fresh: usize,
        tail: &'a Tail,
    ) -> Option<(Body<'a>, BytePosition)> {
        let BytePosition { lsn, offset } = range.start;
        let acked_next = self.acked.from(lsn).first().map_or(Lsn::MAX, |acked| acked.start);
        let run =
            tail.records.run(lsn..range.end.lsn.min(acked_next).max(lsn + 1), room.saturating_sub(Body::APPEND_SIZE));
        let run = run.expect("the tail holds every record from its first to the last");
        if offset == 0 && Body::APPEND_SIZE + run.bytes.len() <= room {
            return Some((
                Body::Append { nonce: tail.nonce, commit: tail.commit, first: lsn, records: run.bytes },
                run.end().into(),
            ));
        }
        let record = Record::parse(run.bytes).expect("the run starts with it").encoded();
        let fits_next = offset == 0 && Body::APPEND_SIZE + record.len() <= room_when_fresh;
        if fits_next || room < Body::FRAGMENT_SIZE + FRAGMENT_SIZE_MIN {
            return None;
        }
        let wanted = if range.end.lsn == lsn { range.end.offset as usize } else { record.len() };
        let stop = wanted.min(offset as usize + room - Body::FRAGMENT_SIZE);
        let size = record.len() as u32;
        let bytes = &record[offset as usize..stop];
        let end = if stop == record.len() { (lsn + 1).into() } else { BytePosition { lsn, offset: stop as u32 } };
        Some((Body::Fragment { nonce: tail.nonce, commit: tail.commit, lsn, size, offset, bytes }, end))
    }
}
