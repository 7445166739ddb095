//! When a node should upload a log's records, and when it should close the epoch in its writer's stead.
//!
//! All members run the same clock. They act in the order of their rank, and whoever acts first spares the others.

use std::time::Duration;

use super::Settings;
use super::leases::Bond;
use super::peers::{Health, Peers};
use super::replica::Replica;
use super::replies::Caller;
use crate::rules::Rule;
use crate::{Instant, Lsn};

/// The most that one flush takes on, so that the floor keeps moving through a backlog.
const FLUSH_SEGMENTS_MAX: usize = 8;
/// How soon a log that is being written is looked at again.
pub(super) const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

/// A scan that waits asks again well within this time.
const SCAN_MEMORY: Duration = Duration::from_secs(2);

/// What a node remembers about an open epoch for the sake of timing. The safety of its records needs none of it.
#[derive(Debug)]
pub(super) struct Agenda {
    pub review_at: Instant,
    pub writer: Option<Caller>,
    pub writer_heard_at: Instant,
    pub bond: Bond,
    pub probed_at: Instant,
    /// When a scan last waited for the fate of its last records.
    pub scanned_at: Option<Instant>,
    /// When to read the manifest again, after a look that has failed.
    pub look_at: Option<Instant>,
    /// A floor that a peer has announced, until this node's store has been asked about it.
    pub claimed_floor: Option<Lsn>,
    /// When the oldest unarchived record was noticed.
    pub oldest_at: Option<Instant>,
    /// When a flush became due, or the floor last rose while one was.
    due_since: Option<Instant>,
    /// The watermark, and since when records have waited above it.
    stuck: Option<(Lsn, Instant)>,
    /// An append was refused for lack of room.
    pub is_pressed: bool,
    pub refused_at: Option<Instant>,
    pub is_flushing: bool,
    /// When the flush began to run or to wait for its turn.
    pub flushing_since: Option<Instant>,
    pub is_closing: bool,
    pub flushed_at: Instant,
    pub flush_not_before: Instant,
    pub close_not_before: Instant,
    pub alarm_not_before: Instant,
    /// This node had to upload for the leader, and goes on doing so until the leader is heard from.
    pub is_acting: bool,
    /// The store may hold records that the floor does not show.
    pub must_look: bool,
    pub small_flushes: u32,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct FlushPlan {
    pub at: Instant,
    pub through: Lsn,
    pub lists: bool,
    pub is_whole: bool,
}

/// The members in the order in which they flush this log. It differs between logs, to share the work.
pub(super) fn ranking(replica: &Replica) -> impl Iterator<Item = crate::NodeId> {
    let members = &replica.state.assignment.open.members;
    let leader = (replica.state.log.0 % members.len().max(1) as u64) as usize;
    members[leader..].iter().chain(&members[..leader]).map(|member| member.id)
}

/// How many healthy members come before this one.
pub(super) fn rank(replica: &Replica, peers: &Peers) -> u32 {
    ranking(replica).take_while(|&id| id != replica.state.member).filter(|&id| peers.health(id) == Health::Up).count()
        as u32
}

impl Agenda {
    pub fn new(now: Instant, is_replayed: bool) -> Agenda {
        Agenda {
            review_at: Instant::NEVER,
            writer: None,
            writer_heard_at: now,
            bond: Bond::new(now, is_replayed),
            probed_at: now,
            scanned_at: None,
            look_at: None,
            claimed_floor: None,
            oldest_at: None,
            due_since: None,
            stuck: None,
            is_pressed: false,
            refused_at: None,
            is_flushing: false,
            flushing_since: None,
            is_closing: false,
            flushed_at: now,
            flush_not_before: now,
            close_not_before: now,
            alarm_not_before: now,
            is_acting: false,
            must_look: is_replayed,
            small_flushes: 0,
        }
    }

    pub fn is_due(&self) -> bool {
        self.due_since.is_some()
    }

    /// A peer is at it.
    pub fn postpone(&mut self, now: Instant) {
        self.due_since = self.due_since.map(|_| now);
    }

    pub fn note_archived(&mut self) {
        self.oldest_at = None;
        self.due_since = None;
        self.is_pressed = false;
    }

    pub fn plan_flush(
        &mut self,
        now: Instant,
        replica: &Replica,
        peers: &Peers,
        is_pressed: bool,
        settings: &Settings,
    ) -> FlushPlan {
        if !replica.has_committed_records() {
            self.note_archived();
            // In case the news of a close was lost: a look at the manifest, ever more rarely.
            let silence = self.flushed_at.since(self.writer_heard_at);
            let at = self.flushed_at.max(self.writer_heard_at)
                + settings.flush_age.max(silence).max(settings.janitor_patience);
            return FlushPlan { at, through: replica.state.floor, lists: true, is_whole: false };
        }
        let (state, open) = (&replica.state, &replica.state.assignment.open);
        let ends = std::iter::successors(replica.records.segment_end(state.floor + 1), |&end| {
            replica.records.segment_end(end + 1)
        });
        let whole = ends.take_while(|&end| end <= state.commit).take(FLUSH_SEGMENTS_MAX).last();
        let down = peers.count_down(state);
        let is_degraded = peers.is_degraded(state);
        let age_max = if is_degraded { settings.degraded_flush_age } else { settings.flush_age };
        let is_pressed = is_pressed || self.is_pressed;
        let aged_at = *self.oldest_at.get_or_insert(now) + age_max;
        let through = whole.unwrap_or(if Rule::ArchiveOnlyCommitted.holds() { state.commit } else { replica.last() });
        if whole.is_none() && !is_pressed && now < aged_at {
            self.due_since = None;
            return FlushPlan { at: aged_at, through, lists: true, is_whole: false };
        }
        let has_hole = replica.records.held().first_missing(state.floor + 1) <= through;
        let rank = rank(replica, peers);
        let turn = match (has_hole, self.is_acting) {
            (true, _) => rank + (open.members.len() - down) as u32,
            (false, true) => 0,
            (false, false) => rank,
        };
        let stagger = if is_pressed || is_degraded { settings.stagger / 4 } else { settings.stagger };
        let at = (*self.due_since.get_or_insert(now) + stagger * turn).max(self.flush_not_before);
        let lists = self.must_look || has_hole || rank > 0 || whole.is_none();
        FlushPlan { at, through, lists, is_whole: whole.is_some() }
    }

    /// When to close the epoch, if things stay as they are. The writer, if it lives, opens the next one.
    pub fn plan_closing(
        &mut self,
        now: Instant,
        replica: &Replica,
        peers: &Peers,
        settings: &Settings,
    ) -> Option<Instant> {
        let (state, patience) = (&replica.state, settings.janitor_patience);
        self.stuck = (replica.last() > state.commit)
            .then(|| self.stuck.filter(|(commit, _)| *commit == state.commit).unwrap_or((state.commit, now)));
        // A recovery began and never finished, or we missed its end.
        let abandoned = state.sealed.then(|| self.probed_at + patience / 2);
        // The writer is gone, and readers cannot see its last records.
        // Or it lives, but is refused for lack of room that no flush can make.
        let is_deadlocked =
            !replica.has_committed_records() && self.refused_at.is_some_and(|at| now.since(at) < REVIEW_INTERVAL);
        if let Some((_, since)) = self.stuck.as_mut().filter(|_| !is_deadlocked) {
            *since = self.writer_heard_at.max(*since);
        }
        // A scan cannot end before the epoch does. If the writer lives after all, this costs it only a pause.
        let is_awaited = self.scanned_at.is_some_and(|at| now.since(at) < SCAN_MEMORY) && self.stuck.is_some();
        let stuck = self.stuck.map(|(_, since)| since + if is_awaited { patience / 10 } else { patience });
        let stagger = if is_awaited { settings.stagger / 4 } else { settings.stagger };
        // With one more member lost, nobody could find the end any more. A writer that is busy, or has a lease, sees
        // to this itself.
        let heard_at = self.writer_heard_at.max(self.bond.heard_at());
        let weakened = state.assignment.open.members.iter().filter_map(|member| match peers.health(member.id) {
            Health::Up => None,
            Health::Down { since } => Some(since.max(heard_at) + patience),
            Health::Replaced { since } => Some(since.max(heard_at) + (patience / 10).max(self.bond.gap_max())),
        });
        let at = weakened.chain(abandoned).chain(stuck).min()?;
        Some((at + stagger * rank(replica, peers)).max(self.close_not_before))
    }
}
