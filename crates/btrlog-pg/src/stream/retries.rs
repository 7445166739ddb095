//! The pauses between attempts to reach the server.

use std::time::{Duration, Instant};

use crate::error::state;
use crate::{Error, Event, Observer};

const PAUSE_MIN: Duration = Duration::from_millis(20);
const PAUSE_MAX: Duration = Duration::from_millis(500);
/// Once the server is promoted, its commits wait for the next attempt.
const STANDBY_PAUSE_MAX: Duration = Duration::from_millis(250);

pub struct Retries<'a> {
    observe: Observer<'a>,
    began: Instant,
    pause: Duration,
    last_said: String,
}

impl<'a> Retries<'a> {
    pub fn new(observe: Observer<'a>) -> Self {
        Retries { observe, began: Instant::now(), pause: PAUSE_MIN, last_said: String::new() }
    }

    /// Whether a bridge that has not streamed yet tries again.
    pub fn allows(&mut self, error: &Error, timeout: Duration) -> bool {
        // Recovery takes as long as it takes.
        if error.has_state(state::STARTING) {
            self.began = Instant::now();
        }
        error.is_transient() && self.began.elapsed() < timeout
    }

    pub fn wait(&mut self, error: Error) {
        let pause_max = if error.has_state(state::STARTING) { STANDBY_PAUSE_MAX } else { PAUSE_MAX };
        if error.message != self.last_said {
            (self.observe)(Event::Warning(format!("{error}; trying again")));
            self.last_said = error.message;
        }
        std::thread::sleep(self.pause);
        self.pause = pause_max.min(2 * self.pause);
    }
}
