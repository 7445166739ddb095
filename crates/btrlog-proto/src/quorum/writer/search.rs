//! Looking for healthier members while appends go on, and choosing when to move to them.

use std::task::Poll;
use std::time::Duration;

use super::{Feed, STALL_MIN};
use crate::epoch::{Placement, Tail};
use crate::format::manifest::Member;
use crate::format::settings::LogSettings;
use crate::runtime::{Context, Machine};
use crate::{Backoff, Instant, Lsn};

/// With more than this unarchived, a busy writer waits for the next flush before it changes members, but not for long.
const MOVE_SIZE: usize = 1 << 20;
const MOVE_PATIENCE: Duration = Duration::from_millis(1500);
const SEARCH_FIRST: Duration = Duration::from_millis(500);
const SEARCH_LONGEST: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct Search {
    placement: Option<Placement>,
    start_at: Instant,
    backoff: Backoff,
    /// The result, with the floor and the time when it came.
    found: Option<(Vec<Member>, Lsn, Instant)>,
    /// The writer is idle, and awake only for its lease. A client may have thousands of those.
    pub takes_turns: bool,
}

impl Search {
    pub fn new(now: Instant) -> Search {
        Search {
            placement: None,
            start_at: now + SEARCH_FIRST,
            backoff: Backoff::default(),
            found: None,
            takes_turns: false,
        }
    }

    /// The members to move to now.
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        feeds: &[Feed],
        settings: LogSettings,
        tail: &Tail,
        progress_at: Instant,
    ) -> Option<Vec<Member>> {
        if self.found.is_none() {
            let is_stalled = tail.has_pending() && cx.now.since(progress_at) > SEARCH_FIRST;
            self.found = self.find(cx, feeds, settings, is_stalled).map(|members| (members, tail.floor, cx.now));
        }
        // Appends pause while the writer uploads what is not archived, and there is least of that just after a flush.
        let is_time = |(_, floor, since): &mut (_, Lsn, Instant)| {
            tail.floor > *floor
                || tail.unarchived_size() <= MOVE_SIZE
                || cx.sleep_until(*since + MOVE_PATIENCE).is_ready()
                || cx.sleep_until(progress_at + STALL_MIN).is_ready()
        };
        self.found.take_if(is_time).map(|(members, ..)| members)
    }

    /// A set of members with more healthy ones than this epoch has, if the epoch is short of some.
    fn find(
        &mut self,
        cx: &mut Context<'_>,
        feeds: &[Feed],
        settings: LogSettings,
        is_stalled: bool,
    ) -> Option<Vec<Member>> {
        let is_healthy =
            |cx: &Context<'_>, feed: &Feed| !cx.contacts.is_down(cx.now, feed.member.id) && !feed.is_ailing(cx.now);
        let healthy = |cx: &Context<'_>| feeds.iter().filter(|feed| is_healthy(cx, feed)).count();
        if self.placement.is_none() {
            if is_stalled {
                self.backoff.reset();
                self.start_at = self.start_at.min(cx.now + SEARCH_FIRST);
            }
            // No timer: an idle log is left to the nodes' janitor.
            if cx.now < self.start_at {
                return None;
            }
            if healthy(cx) >= settings.replicas {
                self.backoff.reset();
                self.start_at = cx.now + STALL_MIN;
                return None;
            }
            if self.takes_turns && !cx.leases.take_search_turn(cx.now) {
                return None;
            }
        }
        let ailing = feeds.iter().filter(|feed| feed.is_ailing(cx.now) && !cx.contacts.is_down(cx.now, feed.member.id));
        let placement = self.placement.get_or_insert_with(|| Placement::thorough(settings));
        placement.shun(ailing.map(|feed| feed.member.id).collect());
        let Poll::Ready(found) = placement.poll(cx) else {
            return None;
        };
        self.placement = None;
        self.start_at = cx.now + self.backoff.next(SEARCH_FIRST, SEARCH_LONGEST, cx.rng);
        let is_new = |member: &Member| feeds.iter().all(|feed| feed.member.id != member.id);
        let found = found.ok().filter(|found| found.healthy > healthy(cx) && found.members.iter().any(is_new))?;
        cx.leases.note_search_success(cx.now);
        Some(found.members)
    }
}
