//! Taking turns. A busy appender knows each new version as soon as it has made it, so its next swap beats everybody who
//! must read first. Those who keep losing leave an empty object, the knock, and the appender then pauses for them.
//!
//! Only progress depends on this.

use std::task::Poll;
use std::time::Duration;

use crate::Instant;
use crate::format::keys;
use crate::runtime::{Call, Context, knock};
use crate::store::{Request, Response};

/// How often a busy appender looks for a knock.
pub const LISTEN_INTERVAL: Duration = Duration::from_millis(200);
/// A knock is answered by a pause after each of this many commits.
const PAUSES: u32 = 6;
/// A rival needs time of its own, however fast the store is.
const ROUND_TRIP_MIN: Duration = Duration::from_millis(1);

#[derive(Debug, Default)]
pub(super) struct TurnTaking {
    /// No swap is to be sent before this.
    pub quiet_until: Instant,
    losses: u32,
    pauses: u32,
    won_at: Option<Instant>,
    listen_at: Instant,
    listening: Option<Call>,
}

impl TurnTaking {
    pub fn handle_win(&mut self, cx: &mut Context<'_>, manifest_key: &str, round_trip: Duration) {
        let round_trip = round_trip.clamp(ROUND_TRIP_MIN, Duration::from_secs(1));
        let is_busy = self.won_at.replace(cx.now).is_some_and(|at| cx.now.since(at) < 4 * round_trip);
        let key = || keys::knock_beside(manifest_key);
        self.losses = 0;
        if let Some(Poll::Ready(answer)) = self.listening.as_mut().map(|call| cx.poll_call(call)) {
            self.listening = None;
            if matches!(answer, Ok(Response::Object(_))) {
                self.pauses = PAUSES;
                cx.issue(Request::Delete { key: key() });
            }
        }
        if self.pauses > 0 {
            self.pauses -= 1;
            self.quiet_until = cx.now + 2 * round_trip + cx.rng.duration_below(round_trip);
        } else if is_busy && self.listening.is_none() && cx.now >= self.listen_at {
            self.listening = Some(cx.issue(Request::get(key())));
            self.listen_at = cx.now + LISTEN_INTERVAL;
        }
    }

    /// Returns when to read the manifest again.
    pub fn handle_loss(&mut self, cx: &mut Context<'_>, manifest_key: &str, round_trip: Duration) -> Instant {
        self.losses = self.losses.saturating_add(1);
        self.pauses = 0;
        knock(cx, manifest_key, self.losses);
        let round_trip = round_trip.clamp(ROUND_TRIP_MIN, Duration::from_millis(250));
        cx.now + cx.rng.duration_below(round_trip * (self.losses - 1).min(4))
    }
}
