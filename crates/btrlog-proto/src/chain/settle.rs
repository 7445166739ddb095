//! Finding out whether a bid landed, when the store did not say. Once the manifest has another version than the one
//! that the bid named, it cannot land any more, so the owner of its LSN gives the final answer.

use std::task::{Poll, ready};
use std::time::Duration;

use crate::archive::{Damage, Fetched, Prefetch};
use crate::audit::outdated;
use crate::format::keys::LogRef;
use crate::format::manifest::Manifest;
use crate::runtime::{Call, Context};
use crate::{Backoff, Instant, Lsn, Nonce, Result};

/// Merging can hide a segment from one listing, but not from this many in a row.
const LOOKS_MAX: u32 = 6;
const RETRY_FIRST: Duration = Duration::from_millis(2);
const RETRY_LONGEST: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Landed,
    Lost,
    /// The LSN has been trimmed, and the evidence with it.
    Unknowable,
}

impl Fate {
    /// `None` if that LSN has been folded, so that only its segment can tell.
    pub fn by_links(head: &Manifest, first: Lsn, id: Nonce) -> Option<Fate> {
        let is_ours = head.placed_links().any(|(lsns, link)| lsns.start == first && link.id == id);
        (first >= head.next_lsn).then_some(if is_ours { Fate::Landed } else { Fate::Lost })
    }
}

#[derive(Debug)]
enum Step {
    Known(Fate),
    /// The LSN has been folded, and its segment keeps the id of its link as the epoch.
    Read(Box<(Manifest, Prefetch)>),
    Reload {
        not_before: Instant,
        call: Option<Call>,
    },
}

#[derive(Debug)]
pub(super) struct Settle {
    log: LogRef,
    first: Lsn,
    id: Nonce,
    step: Step,
    damage: Vec<Damage>,
    backoff: Backoff,
}

impl Settle {
    /// `head` is later than the version that the bid named. The bid's first link was `id`, at `first`.
    pub fn new(log: &LogRef, head: &Manifest, first: Lsn, id: Nonce) -> Settle {
        let step = Fate::by_links(head, first, id).map_or_else(|| read(log, head.clone(), first, &[]), Step::Known);
        Settle { log: log.clone(), first, id, step, damage: Vec::new(), backoff: Backoff::default() }
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Fate>> {
        loop {
            self.step = match &mut self.step {
                Step::Known(fate) => return Poll::Ready(Ok(*fate)),
                Step::Read(reading) => match ready!(reading.1.poll(cx, &self.log, &reading.0))? {
                    Fetched::Batches(batches) => match batches.iter().find(|it| it.wanted().contains(&self.first)) {
                        Some(batch) if batch.epoch().0 == self.id.0 => Step::Known(Fate::Landed),
                        Some(_) => Step::Known(Fate::Lost),
                        None => self.look_again(cx)?,
                    },
                    Fetched::Damaged(damage) => {
                        self.damage.push(damage);
                        self.look_again(cx)?
                    }
                    Fetched::Exhausted | Fetched::Stale => self.look_again(cx)?,
                },
                Step::Reload { not_before, call } => {
                    ready!(cx.sleep_until(*not_before));
                    read(&self.log, ready!(cx.manifest(call, &self.log))?, self.first, &self.damage)
                }
            };
        }
    }

    fn look_again(&mut self, cx: &mut Context<'_>) -> Result<Step> {
        if self.backoff.tries() >= LOOKS_MAX {
            let missing = || outdated(format_args!("LSN {} has been folded, but no segment has it", self.first));
            return Err(self.damage.pop().map_or_else(missing, |damage| damage.error));
        }
        Ok(Step::Reload { not_before: cx.now + self.backoff.next(RETRY_FIRST, RETRY_LONGEST, cx.rng), call: None })
    }
}

fn read(log: &LogRef, manifest: Manifest, lsn: Lsn, damage: &[Damage]) -> Step {
    if lsn < manifest.trim_lsn {
        return Step::Known(Fate::Unknowable);
    }
    let prefetch = Prefetch::new(log, &manifest, lsn..lsn + 1, damage.to_vec());
    Step::Read(Box::new((manifest, prefetch)))
}
