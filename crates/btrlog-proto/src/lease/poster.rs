//! Keeping a lease's document in the store: finding a free one, renewing it, and giving it back.

use std::task::{Poll, ready};
use std::time::Duration;

use super::runs_out_at;
use crate::format::lease::{Ending, LeaseDocument, Place};
use crate::format::record::Stamp;
use crate::rules::Rule;
use crate::runtime::{Call, Context, Edit, Lease, Update, Versioned, unanswered};
use crate::store::{Response, Version};
use crate::{ErrorKind, Instant, Nonce, Result};

/// A document that rivals have marked is used again this long after its lease has run out. Until then, standbys of its
/// other logs need it.
const REUSE_DELAY: Duration = Duration::from_secs(60);
/// Any other may be alive, and merely have a clock that is behind ours.
const ABANDONED_AGE: Duration = Duration::from_secs(7 * 24 * 3600);
/// A request is given up after a lease's length, but no sooner than this.
const PATIENCE_MIN: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
enum Step {
    #[default]
    Unused,
    /// The next renewal starts from this version, or else from a fresh look.
    Wait(Instant, Option<Versioned<LeaseDocument>>),
    Load(Instant, Option<Call>),
    Swap(Instant, Call, LeaseDocument),
    Release(Instant, Place, Update<LeaseDocument>),
}

#[derive(Debug, Default)]
pub(super) struct Poster {
    /// The document that it has, or is trying for.
    place: Option<Place>,
    /// How many it has found taken.
    misses: u32,
    /// The count of the last renewal that is known to have landed.
    renewals: u64,
    step: Step,
    is_lapsed: bool,
}

impl Poster {
    /// Returns whether it has a document, or is busy with one.
    pub fn poll(&mut self, cx: &mut Context<'_>, lease: &mut Lease, length: Duration) -> bool {
        while let Poll::Ready(step) = self.advance(cx, lease, length) {
            self.step = step.unwrap_or_else(|error| {
                lease.posting.setback = Some(error);
                if lease.posting.granted.is_none() {
                    cx.woken.extend(lease.tasks());
                }
                // A standby allows for only so much time after an outage, so there is no backoff.
                Step::Wait(cx.now + (length / 6).min(PATIENCE_MIN), None)
            });
        }
        let granted = lease.posting.granted.as_ref();
        let is_lapsed = granted.is_none_or(|(_, at)| cx.sleep_until(runs_out_at(*at, length)).is_ready());
        if std::mem::replace(&mut self.is_lapsed, is_lapsed) != is_lapsed {
            cx.woken.extend(lease.tasks());
        }
        !matches!(self.step, Step::Unused)
    }

    fn advance(&mut self, cx: &mut Context<'_>, lease: &mut Lease, length: Duration) -> Poll<Result<Step>> {
        let patience = length.clamp(PATIENCE_MIN, PATIENCE_MIN.max(cx.settings.timeout));
        let is_wanted = lease.posting.user_count > 0;
        Poll::Ready(Ok(match &mut self.step {
            Step::Unused if is_wanted => Step::Load(cx.now, None),
            Step::Unused => return Poll::Pending,
            Step::Wait(..) | Step::Load(..) if !is_wanted => {
                let place = self.place.take();
                self.forget(cx, lease);
                lease.posting.setback = None;
                lease.posting.is_releasing = place.is_some();
                place.map_or(Step::Unused, |place| Step::Release(cx.now, place, Update::default()))
            }
            Step::Wait(at, known) => {
                ready!(cx.sleep_until(*at));
                match known.take() {
                    Some(known) => self.swap(cx, length, known.document, Some(known.version))?,
                    None => Step::Load(cx.now, None),
                }
            }
            Step::Load(since, call) => {
                let home = || lease.posting.home.clone().expect("whoever wants the document has named a log");
                let place = self.place.get_or_insert_with(|| {
                    // The first ones are tried first, so that no more documents are made than are needed at once.
                    let number = cx.rng.below(1 << self.misses.min(16)) as u32;
                    Place { home: home(), number, id: Nonce(cx.rng.word()) }
                });
                let Poll::Ready(loaded) = cx.load::<LeaseDocument>(call, &place.key()) else {
                    return give_up(cx, call.as_ref(), *since + patience);
                };
                self.judge(cx, lease, length, loaded)?
            }
            Step::Swap(sent_at, call, document) => match cx.poll_call(call)? {
                Poll::Ready(Response::Swapped(version)) => {
                    let counts_from = if Rule::LeaseCountsFromSend.holds() { *sent_at } else { cx.now };
                    if lease.posting.granted.is_none() {
                        cx.woken.extend(lease.tasks());
                    }
                    lease.posting.granted = self.place.clone().map(|place| (place, counts_from));
                    lease.posting.setback = None;
                    self.renewals = document.renewals;
                    // Some stores take one write a second to a key, which the default length keeps to.
                    Step::Wait(*sent_at + length / 3, Some(Versioned { document: std::mem::take(document), version }))
                }
                Poll::Ready(_) => Step::Load(cx.now, None),
                Poll::Pending => return give_up(cx, Some(call), *sent_at + patience),
            },
            Step::Release(since, place, update) => {
                let edit = |document: Option<LeaseDocument>| {
                    Ok(match document.unwrap_or_default() {
                        document if document.id != place.id || document.ending.is_some() => Edit::Keep(document),
                        document => Edit::Write(LeaseDocument { ending: Some(Ending::Released), ..document }),
                    })
                };
                // If this fails, the document is merely used again later.
                if update.poll(cx, &place.key(), edit).is_pending() {
                    ready!(cx.sleep_until(*since + patience));
                }
                lease.posting.is_releasing = false;
                cx.woken.extend(lease.tasks());
                Step::Unused
            }
        }))
    }

    fn judge(
        &mut self,
        cx: &mut Context<'_>,
        lease: &mut Lease,
        length: Duration,
        loaded: Result<Option<Versioned<LeaseDocument>>>,
    ) -> Result<Step> {
        let id = self.place.as_ref().expect("it has just been read").id;
        let has_landed = lease.posting.granted.is_some();
        let is_free = |document: &LeaseDocument| {
            let is_marked = document.ending.is_some() || !document.revoked.is_empty();
            let delay = if is_marked { REUSE_DELAY } else { ABANDONED_AGE };
            let age_max = Duration::from_millis(document.length_millis).saturating_add(delay);
            document.ending == Some(Ending::Released) || cx.clock().since(document.renewed_at) > age_max
        };
        match loaded {
            Ok(Some(Versioned { document, version })) if document.id == id => {
                // With fewer renewals it is from a backup, and may lack a revocation.
                if (document.ending.is_none() || !Rule::RevocationIsHeeded.holds())
                    && document.renewals >= self.renewals
                {
                    for &(log, epoch) in document.revoked.iter().filter(|_| Rule::RevocationIsHeeded.holds()) {
                        lease.end(Stamp { log, epoch }, cx.woken);
                    }
                    return self.swap(cx, length, document, Some(version));
                }
            }
            Ok(Some(Versioned { document, version })) if !has_landed && is_free(&document) => {
                let fresh = LeaseDocument { revision: document.revision, id, ..LeaseDocument::default() };
                return self.swap(cx, length, fresh, Some(version));
            }
            Ok(None) if !has_landed => {
                return self.swap(cx, length, LeaseDocument { id, ..LeaseDocument::default() }, None);
            }
            Err(error) if error.kind != ErrorKind::Corrupt => return Err(error),
            Ok(_) | Err(_) => {}
        }
        let misses = self.misses + 1;
        self.forget(cx, lease);
        self.misses = misses;
        Ok(Step::Load(cx.now, None))
    }

    /// The epochs that were opened under this document must end, since their manifests name it.
    fn forget(&mut self, cx: &mut Context<'_>, lease: &mut Lease) {
        self.place = None;
        self.misses = 0;
        self.renewals = 0;
        if lease.posting.granted.take().is_some() {
            cx.woken.extend(lease.tasks());
        }
    }

    fn swap(
        &self,
        cx: &mut Context<'_>,
        length: Duration,
        last: LeaseDocument,
        version: Option<Version>,
    ) -> Result<Step> {
        let mut document = LeaseDocument {
            renewals: last.renewals + 1,
            length_millis: length.as_millis() as u64,
            renewed_at: cx.clock(),
            revoked: Vec::new(),
            ending: None,
            ..last
        };
        let key = self.place.as_ref().expect("a swap follows a look").key();
        Ok(Step::Swap(cx.now, cx.swap(key, version, &mut document)?, document))
    }
}

/// Fails once a request has failed or is late. A renewal counts from its first attempt, so a new one is worth more.
fn give_up(cx: &mut Context<'_>, call: Option<&Call>, deadline: Instant) -> Poll<Result<Step>> {
    let failure = call.and_then(Call::last_failure);
    if failure.is_none() {
        ready!(cx.sleep_until(deadline));
    }
    Poll::Ready(Err(unanswered(failure)))
}
