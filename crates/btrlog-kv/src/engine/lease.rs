//! Serving reads only while no other primary can have committed, and letting go of the log once the engine has stopped.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use btrlog::blocking::Writer;

use super::{Engine, POLL_INTERVAL};
use crate::{Error, ErrorKind, Result};

const WATCH_INTERVAL: Duration = Duration::from_millis(50);
const CLOSE_RETRY_DELAY: Duration = Duration::from_secs(1);

impl Engine {
    /// Call it *after* choosing the version that a read sees. If it succeeds, that version was the latest anywhere when
    /// it was chosen, so all that is ever read from it is of that moment.
    #[inline]
    pub(super) fn check_current(&self) -> Result<()> {
        match self.primary() {
            Some(primary) if !primary.writer.has_lease() => self.confirm(&primary.writer),
            _ => Ok(()),
        }
    }

    #[cold]
    fn confirm(&self, writer: &Writer) -> Result<()> {
        match writer.confirm().map_err(Error::from) {
            Err(error) if error.kind() == ErrorKind::Fenced => Err(self.note_loss(error)),
            confirmed => confirmed,
        }
    }

    /// Closing ends the writer too, and must leave the engine fit for its last checkpoint.
    fn note_loss(&self, error: Error) -> Error {
        if self.is_stopping.load(SeqCst) { error } else { self.health.fail(error) }
    }

    /// Like the health's check, but it also learns of a takeover that no commit or read has met.
    fn look_for_loss(&self) -> Result<()> {
        if let Some(primary) = self.primary().filter(|primary| !primary.writer.has_lease())
            && let Some(error) = primary.writer.lost_timeout(Duration::ZERO)
        {
            self.note_loss(error.into());
        }
        self.health.check()
    }

    /// It polls, since a thread that waited on the writer might take the socket from those that commit.
    pub fn lost_timeout(&self, timeout: Duration) -> Option<Error> {
        let start = Instant::now();
        loop {
            let left = timeout.saturating_sub(start.elapsed());
            match self.look_for_loss() {
                Ok(()) if !left.is_zero() => thread::sleep(left.min(POLL_INTERVAL)),
                outcome => return outcome.err(),
            }
        }
    }

    /// A primary whose disk has failed would otherwise keep its lease, and its standbys waiting.
    pub(super) fn keep_watching(&self) -> Result<()> {
        let primary = loop {
            match self.primary() {
                Some(primary) if self.look_for_loss().is_err() => break primary,
                _ if !self.sleep(WATCH_INTERVAL) => return Ok(()),
                _ => {}
            }
        };
        let _ = self.queue.wait(self.applied.load(Acquire));
        let writer = Arc::downgrade(&primary.writer);
        let close = move || {
            while writer
                .upgrade()
                .is_some_and(|it| it.close().is_err_and(|it| it.kind() == btrlog::ErrorKind::Unavailable))
            {
                thread::sleep(CLOSE_RETRY_DELAY);
            }
        };
        // Nobody joins it: in an outage it takes as long as the log's timeout, and the handle must be quick to drop.
        let closing = thread::Builder::new().name("kv-resign".into()).spawn(close);
        closing.map(drop).map_err(|error| Error::io("start a thread", error))
    }

    /// Lets the next primary have the log, with every commit so far. It is the first step of closing.
    pub fn hand_over(&self) -> Result<()> {
        self.is_stopping.store(true, SeqCst);
        self.queue.wait(self.applied.load(Acquire))?;
        self.queue.log.close()
    }
}
