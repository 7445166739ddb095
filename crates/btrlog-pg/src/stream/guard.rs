//! A bridge that runs protects its server: it does not go on beside commits that do not wait for it.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use btrlog::ErrorKind;

use super::advice::Review;
use super::status::Status;
use crate::{Error, Event, Observer, Result};

pub struct Guard<'a> {
    /// How long commits may go without waiting. `None` if they are not meant to wait.
    patience: Option<Duration>,
    status: &'a Status,
    observe: Observer<'a>,
    /// The warnings that have been given, and still hold.
    said: BTreeSet<String>,
    lapsed_at: Option<Instant>,
    /// How many reviews in a row have failed.
    failures: u32,
    /// Why the bridge must end.
    pub verdict: Option<Error>,
}

impl<'a> Guard<'a> {
    pub fn new(patience: Option<Duration>, status: &'a Status, observe: Observer<'a>) -> Guard<'a> {
        Guard { patience, status, observe, said: BTreeSet::new(), lapsed_at: None, failures: 0, verdict: None }
    }

    fn is_overdue(&self) -> bool {
        self.lapsed_at.zip(self.patience).is_some_and(|(at, patience)| at.elapsed() >= patience)
    }

    /// Returns whether the session may go on.
    pub fn judge(&mut self, review: Result<Review>) -> bool {
        let Review { mut lapses, risks } = match review {
            Ok(review) => review,
            Err(error) => {
                self.failures += 1;
                // The first may only be a server that shuts down, which the session reports.
                if self.failures == 2 {
                    (self.observe)(Event::Warning(format!("a change of its settings would go unnoticed: {error}")));
                }
                // The next session reads them on its own connection.
                return !self.is_overdue();
            }
        };
        self.status.commits_wait.store(lapses.is_empty(), Relaxed);
        lapses.retain(|_| self.patience.is_some());
        let warnings: BTreeSet<_> = lapses.iter().chain(&risks).map(ToString::to_string).collect();
        warnings.difference(&self.said).for_each(|line| (self.observe)(Event::Warning(line.clone())));
        self.said = warnings;
        self.failures = 0;
        self.lapsed_at = (!lapses.is_empty()).then(|| self.lapsed_at.unwrap_or_else(Instant::now));
        if self.is_overdue() {
            let remedy: Vec<_> = lapses.iter().map(|lapse| lapse.remedy()).collect();
            // In the other order, commits would hang.
            let message = format!(
                "the server's commits need not wait for the bridge, so the log does not protect them, and any that do \
                 wait now hang. If that is meant, add --asynchronous. Otherwise start the bridge again, and once it \
                 streams, run: {}",
                remedy.join(" ")
            );
            self.verdict = Some(Error::new(ErrorKind::Other, message));
        }
        self.verdict.is_none()
    }
}
