//! One open `quorum` epoch, seen from its writer: send to all members, commit at a quorum, publish the watermark.

mod archive;
mod explain;
mod feed;
mod quorum_watch;
mod search;
mod send;
mod throttle;

use std::task::Poll;
use std::time::Duration;

use archive::Archive;
use feed::Feed;
use quorum_watch::QuorumWatch;
use search::Search;

use crate::epoch::{Exit, Tail};
use crate::format::keys::LogRef;
use crate::format::manifest::NextEpoch;
use crate::format::manifest::OpenEpoch;
use crate::format::settings::LogSettings;
use crate::limits::REPLICAS_MAX;
use crate::rules::Rule;
use crate::runtime::Context;
use crate::wire::{Assignment, Body, Refusal};
use crate::{Instant, Lsn, NodeId, RangeSet, TaskId};

/// The watermark rides on the next append, unless none comes within this time.
const IDLE_DELAY: Duration = Duration::from_millis(1);
/// A client with this many writers is slow to come back to each, and their timers would cost more than their appends.
const WRITERS_MANY: usize = 16;
/// Its delay is four commits' time, up to this.
const IDLE_DELAY_MAX: Duration = Duration::from_millis(8);
const PROMPT_LONGEST: Duration = Duration::from_millis(500);
/// An idle writer has no hurry to reach a member that is down.
const PROMPT_LONGEST_IDLE: Duration = Duration::from_secs(30);
/// A record that arrived but is not acknowledged by then is sent again: the node may have restarted.
const STALL_MIN: Duration = Duration::from_millis(100);
/// How long a closing writer leaves full segments to the nodes, so that each is uploaded once.
const ARCHIVE_PATIENCE: Duration = Duration::from_secs(1);

/// The highest LSN such that each batch after `commit`, up to it, is whole in at least `quorum` of the sets. So there is
/// always a member that can archive a batch by itself.
///
/// `last_batch_end` is as [`RecordBuffer::last_batch_end`](crate::RecordBuffer::last_batch_end).
pub fn commit_point<'a>(
    mut commit: Lsn,
    acks: impl Iterator<Item = &'a RangeSet<Lsn>> + Clone,
    quorum: usize,
    last_batch_end: impl Fn(Lsn, Lsn) -> Lsn,
) -> Lsn {
    let quorum = if Rule::WriteQuorum.holds() { quorum } else { 1 };
    loop {
        let mut reaches = [Lsn(0); REPLICAS_MAX];
        let mut count = 0;
        for (reach, acked) in reaches.iter_mut().zip(acks.clone()) {
            count += 1;
            let last = acked.ranges().last().filter(|_| !Rule::CommitInOrder.holds());
            *reach = last.map_or(acked.first_missing(commit + 1), |last| last.end) - 1;
        }
        reaches[..count].sort_unstable_by(|a, b| b.cmp(a));
        let reach = reaches[quorum - 1];
        let reach = if Rule::CommitEndsBatch.holds() { last_batch_end(commit, reach) } else { reach };
        if reach <= commit {
            return commit;
        }
        commit = reach;
    }
}

#[derive(Debug)]
pub(crate) struct Replication {
    task: TaskId,
    assignment: Assignment,
    settings: LogSettings,
    feeds: Vec<Feed>,
    /// For each member outside the writer's zone, another member of its zone.
    twins: Vec<Option<usize>>,
    /// When the commit point or the floor last moved.
    moved_at: Instant,
    archive: Archive,
    search: Search,
    quorum_watch: QuorumWatch,
    /// Whether the writer's lease holds, if it has one. If not, it misses a quorum even with nothing to commit.
    pub has_lease: Option<bool>,
}

impl Replication {
    pub fn new(cx: &Context<'_>, log: &LogRef, open: OpenEpoch, settings: LogSettings) -> Replication {
        let members = &open.members;
        let twin = |index: usize| {
            let zone = members[index]
                .zone
                .as_ref()
                .filter(|&zone| cx.settings.zone.as_ref().is_some_and(|own| own != zone))?;
            (0..members.len()).find(|&other| other != index && members[other].zone.as_ref() == Some(zone))
        };
        Replication {
            task: cx.task,
            feeds: members.iter().map(|member| Feed::new(member.clone(), log.id, open.first, cx.now)).collect(),
            twins: (0..members.len()).map(twin).collect(),
            assignment: Assignment { name: log.name.clone(), open },
            settings,
            moved_at: cx.now,
            archive: Archive::new(log.clone()),
            search: Search::new(cx.now),
            quorum_watch: QuorumWatch::default(),
            has_lease: None,
        }
    }

    pub fn has_quorum(&self) -> bool {
        self.feeds.iter().filter(|feed| feed.is_open).count() >= self.assignment.open.write_quorum
    }

    pub fn has_joined(&self, node: NodeId) -> bool {
        self.index(node).is_some_and(|index| self.feeds[index].is_open)
    }

    fn index(&self, node: NodeId) -> Option<usize> {
        self.feeds.iter().position(|feed| feed.member.id == node)
    }

    /// The records from `first` on have been appended.
    pub fn handle_append(&mut self, cx: &mut Context<'_>, tail: &Tail, first: Lsn) {
        for feed in &mut self.feeds {
            feed.ask_for_turn(self.task, cx.contacts);
        }
        if tail.commit + 1 == first {
            cx.wake_at(cx.now + STALL_MIN);
        }
    }

    pub fn poll(&mut self, cx: &mut Context<'_>, tail: &mut Tail, progress_at: Instant) -> Option<Exit> {
        if let Some(reply) = cx.take_reply(tail.stamp) {
            let index = self.index(reply.node).filter(|_| reply.is_genuine);
            // The usual acknowledgement brings no deadline nearer, apart from the one that `advance` sets.
            let is_usual = matches!(reply.body, Body::Ack { .. }) && index.is_some_and(|it| self.feeds[it].is_open);
            let exit = index.and_then(|index| self.handle_reply(cx, index, &reply.body, tail, progress_at));
            if is_usual && !self.archive.is_due(tail) || exit.is_some() {
                return exit;
            }
        }
        if self.archive.poll(cx, &self.assignment.open, tail) {
            self.feeds.iter_mut().for_each(|feed| feed.acked.remove_below(tail.floor + 1));
            self.moved_at = cx.now;
            tail.shrink(cx.pool, cx.settings.tail_size);
        }
        let progress_at = progress_at.max(self.moved_at);
        for index in 0..self.feeds.len() {
            self.prompt(cx, index, tail);
            self.unstall(cx, index, tail, progress_at);
        }
        let log = LogRef { name: self.assignment.name.clone(), id: tail.stamp.log };
        let lacks_lease = self.has_lease == Some(false);
        if let Some(exit) = self.quorum_watch.poll(cx, &log, &mut self.feeds, &self.settings, tail, lacks_lease) {
            return Some(exit);
        }
        self.search.takes_turns =
            self.has_lease.is_some() && !tail.has_pending() && cx.now.since(progress_at) > STALL_MIN;
        self.search.poll(cx, &self.feeds, self.settings, tail, progress_at).map(NextEpoch::Quorum).map(Exit::Move)
    }

    fn handle_reply(
        &mut self,
        cx: &mut Context<'_>,
        index: usize,
        body: &Body<'_>,
        tail: &mut Tail,
        progress_at: Instant,
    ) -> Option<Exit> {
        let feed = &mut self.feeds[index];
        match *body {
            Body::Ack { floor, commit, ref held } => {
                let was_missing = feed.acked.first_missing(tail.commit + 1);
                held.iter().for_each(|range| feed.acked.insert(Lsn(range.start)..Lsn(range.end).min(tail.next)));
                if feed.acked.first_missing(tail.commit + 1) > was_missing {
                    feed.head_sent_at = cx.now;
                    feed.busy_backoff.reset();
                    feed.stalled_since = None;
                }
                feed.commit = feed.commit.max(commit);
                feed.has_answered = true;
                if feed.busy_until.is_none() && feed.throttle.hear_ack(feed.cursor.lsn) {
                    feed.ask_for_turn(self.task, cx.contacts);
                }
                if !std::mem::replace(&mut feed.is_open, true) {
                    feed.stalled_since = None;
                    feed.is_foreign = false;
                    feed.prompt_backoff.reset();
                    feed.prompt_at = cx.now;
                    feed.ask_for_turn(self.task, cx.contacts);
                }
                self.archive.hear_floor(floor);
                self.advance(cx, tail, progress_at);
            }
            Body::Refused(Refusal::Busy(lsn)) => {
                cx.counters.busy_replies += 1;
                feed.stalled_since.get_or_insert(cx.now);
                feed.pause(cx, lsn, Duration::ZERO);
            }
            Body::Refused(Refusal::Limited { lsn, limit, wait }) => {
                cx.counters.limited_replies += 1;
                // Any other node would say the same.
                feed.stalled_since = None;
                let wait = feed.throttle.hear_limit(cx.now, limit, lsn.min(feed.cursor.lsn), wait);
                feed.pause(cx, lsn, wait);
            }
            Body::Refused(Refusal::Denied) => feed.throttle.is_denied = true,
            Body::Refused(Refusal::Foreign) => (feed.is_foreign, feed.is_open) = (true, false),
            Body::Refused(Refusal::Sealed | Refusal::Superseded) => return Some(Exit::Sealed),
            Body::Refused(Refusal::Unknown) if feed.is_open => (feed.is_open, feed.prompt_at) = (false, cx.now),
            _ => {}
        }
        None
    }

    fn advance(&mut self, cx: &mut Context<'_>, tail: &mut Tail, progress_at: Instant) {
        let acks = self.feeds.iter().map(|feed| &feed.acked);
        let quorum = self.assignment.open.write_quorum;
        if tail.has_pending_batch() {
            tail.reach = tail.reach.max(commit_point(tail.commit, acks.clone(), quorum, |_, last| last));
        }
        let last_batch_end = |after, last| tail.last_batch_end(after, last);
        let commit =
            if tail.has_pending() { commit_point(tail.commit, acks, quorum, last_batch_end) } else { tail.commit };
        if commit == tail.commit {
            return;
        }
        let delay_max = if cx.writer_count >= WRITERS_MANY { IDLE_DELAY_MAX } else { IDLE_DELAY };
        let prompt_at = cx.now + (4 * cx.now.since(progress_at)).clamp(IDLE_DELAY, delay_max);
        for feed in self.feeds.iter_mut().filter(|feed| feed.is_open) {
            feed.prompt_at = prompt_at;
            feed.prompt_backoff.reset();
        }
        cx.wake_at(prompt_at);
        self.moved_at = cx.now;
        tail.commit_through(commit);
        tail.shrink(cx.pool, cx.settings.tail_size);
    }

    /// Sends `Open` until the member confirms the epoch, then `Commit` until it confirms the watermark.
    fn prompt(&mut self, cx: &mut Context<'_>, index: usize, tail: &Tail) {
        if self.feeds[index].is_open && self.feeds[index].commit >= tail.commit {
            return;
        }
        let is_needed = tail.has_pending() || self.has_lease == Some(false) || !self.has_quorum();
        let longest = if is_needed { PROMPT_LONGEST } else { PROMPT_LONGEST_IDLE };
        let feed = &mut self.feeds[index];
        feed.prompt_at = feed.prompt_at.min(cx.now + 2 * longest);
        if cx.sleep_until(feed.prompt_at).is_ready() {
            let body = if feed.is_open {
                Body::Commit { nonce: tail.nonce, commit: tail.commit }
            } else {
                Body::Open(self.assignment.clone())
            };
            cx.send(&feed.member, tail.stamp, body);
            feed.prompt_at = cx.now
                + feed.prompt_backoff.next(cx.contacts.patience(feed.member.id, tail.stamp.log), longest, cx.rng);
            cx.wake_at(feed.prompt_at);
        }
    }

    pub fn publish(&mut self, cx: &mut Context<'_>, tail: &Tail) {
        for feed in self.feeds.iter().filter(|feed| feed.is_open && feed.commit < tail.commit) {
            cx.send(&feed.member, tail.stamp, Body::Commit { nonce: tail.nonce, commit: tail.commit });
        }
    }

    /// Ends a member's pause, and points it at what it lacks of the oldest uncommitted batch if the log is waiting for that.
    fn unstall(&mut self, cx: &mut Context<'_>, index: usize, tail: &Tail, progress_at: Instant) {
        let feed = &mut self.feeds[index];
        let head = feed.acked.first_missing(tail.commit + 1);
        if feed.busy_until.take_if(|until| cx.sleep_until(*until).is_ready()).is_some() {
            feed.ask_for_turn(self.task, cx.contacts);
        }
        if !tail.has_pending() || tail.last_batch_end(tail.commit, head - 1) > tail.commit {
            return;
        }
        let since = progress_at.max(feed.head_sent_at);
        if cx.sleep_until(since + STALL_MIN).is_pending() {
            return;
        }
        let patience = STALL_MIN.max(2 * cx.contacts.patience(feed.member.id, tail.stamp.log));
        if cx.sleep_until(since + patience).is_ready() {
            let is_under_way = feed.cursor.lsn == head || feed.lost.iter().any(|lost| lost.start.lsn == head);
            if !is_under_way {
                feed.seek(head);
            }
            feed.throttle.release(head);
            feed.head_sent_at = cx.now;
            feed.ask_for_turn(self.task, cx.contacts);
            cx.wake_at(cx.now + patience);
        }
    }

    /// Pending while the nodes are about to archive a full segment that closing would upload too.
    pub fn poll_archived(&self, cx: &mut Context<'_>, tail: &Tail) -> Poll<()> {
        let has_full_segment = tail.records.segment_end(tail.floor + 1).is_some_and(|end| end <= tail.commit);
        if has_full_segment { cx.sleep_until(self.moved_at + ARCHIVE_PATIENCE) } else { Poll::Ready(()) }
    }
}
