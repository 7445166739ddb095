//! Choosing the kind and the members of the next epoch, while the open one is being closed.

use std::task::Poll;
use std::time::Duration;

use crate::epoch::Placement;
use crate::format::manifest::NextEpoch;
use crate::format::settings::{LogSettings, Mode};
use crate::runtime::{Context, Machine};
use crate::{ErrorKind, Instant, Result};

/// An older choice of members is made again, since a drain waits only so long for epochs that are about to open.
const CHOICE_AGE_MAX: Duration = Duration::from_millis(250);
/// How long a log with a fallback waits for a quorum of nodes to answer.
const FALLBACK_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) enum Choice {
    Open,
    /// The caller has made it, and its age counts from the first poll.
    Given(NextEpoch),
    Searching {
        placement: Placement,
        since: Instant,
    },
    Made {
        next: NextEpoch,
        at: Instant,
    },
}

impl Choice {
    pub fn made(&self) -> Option<NextEpoch> {
        if let Choice::Made { next, .. } = self { Some(next.clone()) } else { None }
    }

    /// `is_needed_now` says that the swap waits for nothing else, so that a choice must be fresh.
    pub fn poll(&mut self, cx: &mut Context<'_>, settings: LogSettings, is_needed_now: bool) -> Poll<Result<()>> {
        loop {
            *self = match self {
                Choice::Given(next) => Choice::Made { next: next.clone(), at: cx.now },
                // The settings may have changed since the choice.
                Choice::Made { next, .. } if !next.fits(&settings) => Choice::Open,
                Choice::Made { next: NextEpoch::Quorum(_), at }
                    if is_needed_now && cx.now.since(*at) > CHOICE_AGE_MAX =>
                {
                    Choice::Open
                }
                Choice::Made { .. } => return Poll::Ready(Ok(())),
                _ if settings.mode == Mode::Bucket => Choice::Made { next: NextEpoch::Bucket, at: cx.now },
                Choice::Open => Choice::Searching { placement: Placement::quick(settings), since: cx.now },
                Choice::Searching { placement, since } => {
                    if !placement.is_for(settings) {
                        *placement = Placement::quick(settings);
                    }
                    let next = match placement.poll(cx) {
                        Poll::Ready(Ok(placed)) => NextEpoch::Quorum(placed.members),
                        Poll::Ready(Err(error)) if settings.falls_back && error.kind != ErrorKind::Unauthorized => {
                            NextEpoch::Bucket
                        }
                        Poll::Pending
                            if settings.falls_back && cx.sleep_until(*since + FALLBACK_PATIENCE).is_ready() =>
                        {
                            NextEpoch::Bucket
                        }
                        other => return other.map_ok(drop),
                    };
                    *self = Choice::Made { next, at: cx.now };
                    return Poll::Ready(Ok(()));
                }
            };
        }
    }
}
