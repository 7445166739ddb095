//! How far `append` or `kv import` has read its input, and so whether it may exit 0.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use signal_hook::consts::SIGPIPE;

use crate::failure::Result;
use crate::{output, signals, stop_signal};

/// A parent that has finished may close our stdout a moment before our stdin.
const END_TIMEOUT: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub struct InputProgress {
    is_stopped: Arc<AtomicBool>,
    /// How many records or entries have been read, whether they were admitted or not.
    count: AtomicU64,
    is_at_end: AtomicBool,
}

impl InputProgress {
    /// Catches the stop signals, after which no more input is admitted.
    pub fn new() -> Result<InputProgress> {
        Ok(InputProgress {
            is_stopped: signals::stop_flag()?,
            count: AtomicU64::new(0),
            is_at_end: AtomicBool::new(false),
        })
    }

    pub fn stop(&self) {
        self.is_stopped.store(true, SeqCst);
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped.load(SeqCst)
    }

    /// Passes on what was read, unless it has been stopped. Ctrl-C also kills the producer, which may leave half a line.
    #[inline]
    pub fn admit<T>(&self, next: Result<Option<T>>) -> Result<Option<T>> {
        self.admit_several(next, |_| 1)
    }

    /// Like [`admit`](Self::admit), for something that has `count` records.
    #[inline]
    pub fn admit_several<T>(&self, next: Result<Option<T>>, count: impl Fn(&T) -> u64) -> Result<Option<T>> {
        match &next {
            Ok(None) => self.is_at_end.store(true, SeqCst),
            Ok(Some(several)) => _ = self.count.fetch_add(count(several), SeqCst),
            Err(_) => _ = self.count.fetch_add(1, SeqCst),
        }
        if self.is_stopped() { Ok(None) } else { next }
    }

    /// Call it after a clean close. It returns only if all of the input is committed, and otherwise ends the process as
    /// whatever stopped it would have, so that no script takes a part for the whole.
    pub fn conclude(&self, committed: u64) -> Result<()> {
        output::settle()?;
        let began = Instant::now();
        let is_even = || self.count.load(SeqCst) == committed;
        loop {
            // A signal counts even at the end of the input, which the same signal may have caused.
            if let Some(signal) = stop_signal::received() {
                signals::end_by(signal);
            } else if self.is_at_end.load(SeqCst) && is_even() {
                return Ok(());
            } else if !is_even() || began.elapsed() > END_TIMEOUT {
                signals::end_by(SIGPIPE);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
