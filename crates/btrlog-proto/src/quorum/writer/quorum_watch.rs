//! Noticing that an epoch has lost its quorum, and asking the manifest whether the log may go on without it.

use std::task::Poll;
use std::time::Duration;

use super::feed::Feed;
use crate::epoch::{Exit, Tail};
use crate::format::keys::LogRef;
use crate::format::manifest::NextEpoch;
use crate::format::manifest::Standing;
use crate::format::settings::LogSettings;
use crate::runtime::{Call, Context};
use crate::wire::Body;
use crate::{Backoff, Instant, Lsn};

const ROUND: Duration = Duration::from_millis(500);
/// Rounds are counted, not time, so that a writer that was paused does not blame the nodes.
const STRIKES: u32 = 3;
const LOOK_LONGEST: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(super) struct QuorumWatch {
    /// When the round ends, and the record that was waiting for its commit when it began.
    round: Option<(Instant, Option<Lsn>)>,
    strikes: u32,
    look: Option<Call>,
    look_at: Instant,
    backoff: Backoff,
}

impl QuorumWatch {
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        log: &LogRef,
        feeds: &mut [Feed],
        settings: &LogSettings,
        tail: &Tail,
        lacks_lease: bool,
    ) -> Option<Exit> {
        // Even an idle writer must move records out of its memory if that may hold the last copy.
        if !tail.has_pending() && !tail.is_guarding() && !lacks_lease {
            *self = QuorumWatch::default();
            return None;
        }
        if self.round.is_none_or(|(ends_at, _)| cx.sleep_until(ends_at).is_ready()) {
            let answers =
                feeds.iter_mut().map(|feed| usize::from(std::mem::take(&mut feed.has_answered))).sum::<usize>();
            match self.round {
                Some((_, Some(awaited))) if tail.commit < awaited => self.strikes += 1,
                Some((_, None)) if answers < settings.write_quorum => self.strikes += 1,
                _ => *self = QuorumWatch::default(),
            }
            // Only an answer to `Open` shows that a member knows this log by the same name.
            // A lease's own renewals ask the nodes, for all logs at once.
            for feed in feeds.iter().filter(|feed| feed.is_open && !tail.has_pending() && tail.is_guarding()) {
                cx.send(&feed.member, tail.stamp, Body::Commit { nonce: tail.nonce, commit: tail.commit });
            }
            self.round = Some((cx.now + ROUND, tail.has_pending().then(|| tail.commit + 1)));
            cx.wake_at(cx.now + ROUND);
        }
        if self.strikes < STRIKES || cx.sleep_until(self.look_at).is_pending() {
            return None;
        }
        // A log without a fallback may have been given one since its epoch began.
        if self.look.is_none() && !settings.falls_back && !cx.take_turn() {
            self.look_at = cx.now + ROUND;
            return None;
        }
        // This also shows that the store is up. If it is not, the nodes are the only hope.
        let Poll::Ready(manifest) = cx.load_existing(&mut self.look, log) else { return None };
        self.look_at = cx.now + self.backoff.next(2 * ROUND, LOOK_LONGEST, cx.rng);
        match manifest.ok()? {
            Some(manifest) if manifest.standing(tail.stamp.epoch, tail.nonce, tail.commit) == Standing::Open => {
                NextEpoch::Bucket.fits(&manifest.settings).then_some(Exit::Move(NextEpoch::Bucket))
            }
            _ => Some(Exit::Sealed),
        }
    }
}
