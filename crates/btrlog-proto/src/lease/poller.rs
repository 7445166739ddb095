//! Reading a document again and again, through any outage, and remembering when the store last failed to keep up.

use std::task::{Poll, ready};
use std::time::Duration;

use crate::format::document::Document;
use crate::runtime::{Call, Context, Versioned};
use crate::{Instant, Result};

#[derive(Debug)]
pub(crate) struct Poller<D> {
    key: String,
    /// `None` also if the document is missing.
    pub latest: Option<Versioned<D>>,
    call: Option<Call>,
    /// When the next read is due. It stays until one has succeeded.
    pub due_at: Instant,
    retry_at: Instant,
    /// The shortest time that a read has taken.
    fastest: Option<Duration>,
    /// When the last outage ended. Whatever failed to change until then may not have been able to.
    pub recovered_at: Option<Instant>,
}

impl<D: Document> Poller<D> {
    pub fn new(key: String, now: Instant) -> Poller<D> {
        Poller { key, latest: None, call: None, due_at: now, retry_at: now, fastest: None, recovered_at: None }
    }

    /// A read that is under way may have been answered before the change that the caller has heard of.
    pub fn hurry(&mut self, now: Instant) {
        self.call = None;
        self.due_at = self.due_at.min(now);
    }

    /// Ready after each read. The next follows after `interval`. One that is `delay_max` later than usual counts as an
    /// outage.
    pub fn poll(&mut self, cx: &mut Context<'_>, interval: Duration, delay_max: Duration) -> Poll<Result<()>> {
        let loaded = loop {
            ready!(cx.sleep_until(self.due_at.max(self.retry_at)));
            match ready!(cx.reload::<D>(&mut self.call, &self.key, self.latest.as_ref().map(|it| &it.version))) {
                Err(error) if error.is_outage() => self.retry_at = cx.now + interval,
                loaded => break loaded,
            }
        };
        let delay = cx.now.since(self.due_at);
        if delay > delay_max + 2 * self.fastest.unwrap_or_default() {
            self.recovered_at = Some(cx.now);
        }
        self.fastest = Some(self.fastest.unwrap_or(delay).min(delay));
        self.due_at = cx.now + interval;
        cx.wake_at(self.due_at);
        if let Some(changed) = loaded? {
            self.latest = changed;
        }
        Poll::Ready(Ok(()))
    }
}
