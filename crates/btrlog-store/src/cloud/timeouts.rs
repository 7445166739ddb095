//! How long to wait for an answer. A short wait gets past a dead connection soon, and a growing one suits a slow store.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::variables::Variables;
use crate::{Failure, FailureKind, failure};

const VARIABLE: &str = "BTRLOG_REQUEST_TIMEOUT";
const FIRST: Duration = Duration::from_secs(2);
const GROWTH: u32 = 3;
const LONGEST: Duration = Duration::from_secs(18);
/// How long a slow answer lengthens the limit of all requests.
const MEMORY: Duration = Duration::from_secs(60);
/// This is more than can be in flight. Forgetting one costs an attempt.
const LATE_REQUESTS_MAX: usize = 4096;

/// A request's verb and key, by which its next attempt is known.
pub(super) type Subject = (&'static str, String);

pub(super) struct Timeouts {
    first: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The limit for the next attempt at each request that has timed out.
    late: HashMap<Subject, Duration>,
    /// The time that the slowest recent answer took, and when it came.
    slowest: Option<(Duration, Instant)>,
}

impl State {
    fn slowest(&self) -> Duration {
        self.slowest.filter(|(_, at)| at.elapsed() < MEMORY).map_or(Duration::ZERO, |(time, _)| time)
    }
}

impl Timeouts {
    pub fn new(variables: &Variables) -> Result<Timeouts, Failure> {
        let parse = |text: &str| text.parse().ok().filter(|seconds| (0.001..=3600.0).contains(seconds));
        let first = variables.get(VARIABLE).map_or(Some(FIRST), |text| parse(text).map(Duration::from_secs_f64));
        let message = format!("{VARIABLE} must be a number of seconds from 0.001 to 3600; correct it, or unset it");
        Ok(Timeouts { first: first.ok_or(failure(FailureKind::Invalid, message))?, state: Mutex::default() })
    }

    pub fn first(&self) -> Duration {
        self.first
    }

    /// The limit for each exchange of the request's next attempt, before any allowance for its bytes.
    pub fn limit(&self, subject: &Subject) -> Duration {
        let state = self.lock();
        let learnt = (2 * state.slowest()).min(LONGEST).max(self.first);
        state.late.get(subject).map_or(learnt, |limit| learnt.max(*limit))
    }

    /// A small exchange got its answer after this long.
    pub fn observe(&self, time: Duration) {
        if 2 * time > self.first {
            let mut state = self.lock();
            if time > state.slowest() {
                state.slowest = Some((time, Instant::now()));
            }
        }
    }

    pub fn timed_out(&self, subject: Subject, limit: Duration) {
        let late = &mut self.lock().late;
        if late.len() >= LATE_REQUESTS_MAX {
            late.clear();
        }
        late.insert(subject, grow(limit));
    }

    pub fn succeeded(&self, subject: &Subject) {
        self.lock().late.remove(subject);
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The limit to use after this one was not enough.
pub(super) fn grow(limit: Duration) -> Duration {
    (limit * GROWTH).min(LONGEST).max(limit)
}

pub(super) fn no_answer(limit: Duration) -> String {
    format!("no answer in {} s", limit.as_millis() as f64 / 1000.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_grows_for_the_request_that_was_late_and_for_all_after_a_slow_answer() {
        let timeouts = Timeouts::new(&Variables::new([])).unwrap();
        let (late, other) = (("list", "a/".to_owned()), ("read", "b".to_owned()));
        for seconds in [2, 6, 18, 18] {
            timeouts.succeeded(&other);
            assert_eq!((timeouts.limit(&late).as_secs(), timeouts.limit(&other)), (seconds, FIRST));
            timeouts.timed_out(late.clone(), timeouts.limit(&late));
        }
        timeouts.succeeded(&late);
        assert_eq!(timeouts.limit(&late), FIRST);
        timeouts.observe(Duration::from_secs(3));
        timeouts.observe(Duration::from_secs(2));
        assert_eq!(timeouts.limit(&other).as_secs(), 6);
    }
}
