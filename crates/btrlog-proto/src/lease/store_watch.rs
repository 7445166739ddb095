//! Watching a lease's document from outside. A rival times it on its own clock, since the holder's may be wrong.

use std::task::{Poll, ready};
use std::time::Duration;

use super::Poller;
use crate::format::lease::{Ending, LeaseDocument, Place};
use crate::rules::Rule;
use crate::runtime::{Call, Context, Machine, Versioned};
use crate::store::Response;
use crate::{ErrorKind, Instant, Result};

#[derive(Debug)]
pub(crate) struct StoreWatch {
    place: Place,
    length: Duration,
    poller: Poller<LeaseDocument>,
    /// The count of renewals, unless the document is gone or is another lease's, and since when it has been that.
    unchanged: Option<(Option<u64>, Instant)>,
    /// With the time when it was sent.
    swap: Option<(Call, Instant)>,
    /// A write has had an answer since the count last changed. Until then the holder's may be failing or hanging, while
    /// reads work. So the first write changes nothing, and only finds that out.
    can_write: bool,
    has_failed: bool,
}

impl StoreWatch {
    pub fn new(place: Place, length: Duration, now: Instant) -> StoreWatch {
        let poller = Poller::new(place.key(), now);
        StoreWatch { place, length, poller, unchanged: None, swap: None, can_write: false, has_failed: false }
    }

    /// Ready once the lease has run out, and can be renewed no more.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        loop {
            if let Some((call, sent_at)) = &mut self.swap {
                let polled = cx.poll_call(call);
                let has_failed = match polled {
                    Poll::Ready(Err(error)) if !error.is_outage() => return Poll::Ready(Err(error)),
                    Poll::Ready(Ok(Response::Swapped(_))) if self.can_write => return Poll::Ready(Ok(())),
                    Poll::Pending if call.last_failure().is_none() => return Poll::Pending,
                    Poll::Ready(Ok(_)) => false,
                    _ => true,
                };
                self.can_write = !has_failed;
                let is_late = cx.now.since(*sent_at) > self.length / 2;
                if std::mem::replace(&mut self.has_failed, has_failed) || has_failed || is_late {
                    self.poller.recovered_at = Some(cx.now);
                }
                self.swap = None;
                self.poller.hurry(cx.now);
            }
            match ready!(self.poller.poll(cx, self.length / 8, self.length / 4)) {
                Err(error) if error.kind == ErrorKind::Corrupt => self.poller.latest = None,
                read => read?,
            }
            let own = self.poller.latest.clone().filter(|latest| latest.document.id == self.place.id);
            if own.as_ref().is_some_and(|own| own.document.is_over(self.place.id)) {
                return Poll::Ready(Ok(()));
            }
            let deadline = self.note(cx.now, own.as_ref().map(|own| own.document.renewals));
            match own {
                _ if cx.now < deadline => self.poller.due_at = self.poller.due_at.min(deadline),
                Some(Versioned { mut document, version }) => {
                    document.ending = if self.can_write { Some(Ending::Expired) } else { document.ending };
                    self.swap = Some((cx.swap(self.place.key(), Some(version), &mut document)?, cx.now));
                }
                None => return Poll::Ready(Ok(())),
            }
        }
    }

    /// Returns when to give the holder up, if the count stays as it is.
    fn note(&mut self, now: Instant, renewals: Option<u64>) -> Instant {
        if self.unchanged.take_if(|(known, _)| *known != renewals).is_some() {
            self.can_write = false;
        }
        let (_, since) = *self.unchanged.get_or_insert((renewals, now));
        // The holder may have to give up a request that hangs before it sends the next.
        let pause = self.length + self.length.max(Duration::from_secs(1));
        let recovered_at = self.poller.recovered_at.filter(|_| Rule::OutageIsNotSilence.holds());
        (since + self.length).max(recovered_at.map_or(since, |at| at + pause))
    }
}

/// How long ago a lease's document was renewed, by its client's clock and ours. `None` if the document is gone.
#[derive(Debug)]
pub struct FindSilence(Place, Option<Call>);

impl FindSilence {
    pub fn new(place: Place) -> FindSilence {
        FindSilence(place, None)
    }
}

impl Machine for FindSilence {
    type Output = Option<Duration>;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Duration>>> {
        let loaded = match ready!(cx.load::<LeaseDocument>(&mut self.1, &self.0.key())) {
            // A key for this log alone need not reach the document.
            Err(error) if matches!(error.kind, ErrorKind::Corrupt | ErrorKind::Unauthorized) => None,
            loaded => loaded?,
        };
        let own = loaded.map(|loaded| loaded.document).filter(|document| document.id == self.0.id);
        Poll::Ready(Ok(own.map(|document| cx.clock().since(document.renewed_at))))
    }
}
