//! Time as an input. It affects when things happen, never whether records are safe. Only a lease relies on its pace.

use std::ops::Add;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Rng;

/// What a calendar clock says, in microseconds since 1970 in UTC. Unlike an [`Instant`], it may jump either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time(pub u64);

impl Time {
    /// It stands for no time at all, and comes before every other.
    pub const NONE: Time = Time(0);
    pub const FIRST: Time = Time(1);

    /// The time this long after the start of 1970.
    pub fn after(duration: Duration) -> Time {
        Time(u64::try_from(duration.as_micros()).unwrap_or(u64::MAX)).max(Time::FIRST)
    }

    /// Zero if `earlier` is in fact later.
    pub fn since(self, earlier: Time) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }
}

/// Nanoseconds on the driver's monotonic clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Instant(pub u64);

impl Instant {
    pub const NEVER: Instant = Instant(u64::MAX);

    /// Zero if `earlier` is in fact later.
    pub fn since(self, earlier: Instant) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Instant {
    type Output = Instant;
    fn add(self, duration: Duration) -> Instant {
        Instant(self.0.saturating_add(u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)))
    }
}

/// Doubling delays, with jitter so that those who failed together do not retry together.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff {
    tries: u32,
}

impl Backoff {
    pub fn next(&mut self, first: Duration, longest: Duration, rng: &mut Rng) -> Duration {
        let delay = first.saturating_mul(1 << self.tries.min(20)).min(longest);
        self.tries = self.tries.saturating_add(1);
        delay + rng.duration_below(delay / 4)
    }

    pub fn tries(&self) -> u32 {
        self.tries
    }

    pub fn reset(&mut self) {
        self.tries = 0;
    }
}
