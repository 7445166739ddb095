//! The position that `read --consumer` keeps.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use btrlog::Lsn;
use btrlog::blocking::Log;

use crate::failure::{Failure, Result};

const SAVE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Bookmark {
    log: Log,
    pub name: String,
    /// Where it was when the command began, unless it is new.
    pub start: Option<Lsn>,
    expiry: Option<Duration>,
    /// The LSN after the last batch that stdout has taken whole. It is 0 while there is no position.
    next: AtomicU64,
    saved: Mutex<Saved>,
}

#[derive(Debug)]
struct Saved {
    next: Lsn,
    /// `None` until this process has saved.
    at: Option<Instant>,
}

impl Bookmark {
    pub fn load(log: &Log, name: &str) -> Result<Bookmark> {
        let consumer = log.consumer(name)?;
        let start = consumer.as_ref().map(|it| it.next_lsn);
        // After a save by a clock that was ahead, the two times may lie closer than was asked for.
        let expiry = consumer
            .and_then(|it| Some(it.expires_at?.duration_since(it.saved_at).unwrap_or_default().max(SAVE_INTERVAL)));
        let next = start.unwrap_or(0);
        let saved = Mutex::new(Saved { next, at: None });
        Ok(Bookmark { log: log.clone(), name: name.into(), start, expiry, next: next.into(), saved })
    }

    pub fn advance(&self, next: Lsn) {
        self.next.fetch_max(next, SeqCst);
    }

    /// Saves it if it has moved, or to put off its expiry.
    pub fn save(&self) -> Result<()> {
        self.save_after(Duration::ZERO)
    }

    /// Like [`save`](Self::save), but a move waits for about a second after the last save.
    pub fn save_in_turn(&self) -> Result<()> {
        self.save_after(SAVE_INTERVAL)
    }

    fn save_after(&self, pause: Duration) -> Result<()> {
        let mut saved = self.saved.lock().unwrap_or_else(PoisonError::into_inner);
        let next = self.next.load(SeqCst);
        let has_passed = |duration| saved.at.is_none_or(|at| at.elapsed() >= duration);
        if next > saved.next && has_passed(pause) || self.expiry.is_some_and(|expiry| has_passed(expiry / 3)) {
            self.log.save_consumer(&self.name, next, self.expiry).map_err(|error| {
                Failure::from(error)
                    .after_commits()
                    .about(format_args!("consumer {:?} was not saved at LSN {next}", self.name))
            })?;
            *saved = Saved { next, at: Some(Instant::now()) };
        }
        Ok(())
    }
}
