//! Following how far the nodes have archived. The writer drops its copies, and ends its epoch, by what its own store
//! shows, since a member's may be another.

use std::task::Poll;
use std::time::Duration;

use crate::archive::FindFloor;
use crate::epoch::Tail;
use crate::format::keys::LogRef;
use crate::format::manifest::OpenEpoch;
use crate::rules::Rule;
use crate::runtime::{Context, Machine};
use crate::{Backoff, Instant, Lsn};

const RETRY_FIRST: Duration = Duration::from_millis(250);
const RETRY_LONGEST: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct Archive {
    log: LogRef,
    /// The highest floor that a member has given.
    claimed: Lsn,
    /// That floor when the last look began.
    looked_for: Lsn,
    look: Option<FindFloor>,
    retry_at: Instant,
    backoff: Backoff,
}

impl Archive {
    pub fn new(log: LogRef) -> Archive {
        Archive {
            log,
            claimed: Lsn(0),
            looked_for: Lsn(0),
            look: None,
            retry_at: Instant(0),
            backoff: Backoff::default(),
        }
    }

    #[inline]
    pub fn hear_floor(&mut self, floor: Lsn) {
        self.claimed = self.claimed.max(floor);
    }

    /// Whether there is a claim that it has not begun to check.
    #[inline]
    pub fn is_due(&self, tail: &Tail) -> bool {
        self.claimed.min(tail.commit) > self.looked_for.max(tail.floor) && self.look.is_none()
    }

    /// Returns whether it has raised the tail's floor.
    pub fn poll(&mut self, cx: &mut Context<'_>, open: &OpenEpoch, tail: &mut Tail) -> bool {
        let before = tail.floor;
        if !Rule::WriterChecksFloor.holds() {
            tail.floor = tail.floor.max(self.claimed.min(tail.commit));
        }
        while self.claimed.min(tail.commit) > tail.floor {
            if self.is_due(tail) || self.look.is_none() && cx.sleep_until(self.retry_at).is_ready() {
                self.looked_for = self.claimed.min(tail.commit);
                self.look = Some(FindFloor::new(self.log.clone(), open, tail.floor, self.looked_for));
            }
            let Some(Poll::Ready(found)) = self.look.as_mut().map(|look| look.poll(cx)) else { break };
            self.look = None;
            tail.floor = tail.floor.max(found.unwrap_or_default().min(tail.commit));
            if tail.floor >= self.looked_for {
                self.backoff.reset();
            }
            self.retry_at = cx.now + self.backoff.next(RETRY_FIRST, RETRY_LONGEST, cx.rng);
        }
        tail.floor > before
    }
}
