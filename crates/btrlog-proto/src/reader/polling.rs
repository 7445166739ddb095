//! The reader on a log without nodes: the slots of an open `bucket` epoch, and waiting for the manifest to change.

use std::task::{Poll, ready};
use std::time::Duration;

use super::{Phase, Reader};
use crate::bucket::{Found, Slots};
use crate::format::keys::{self, LogRef};
use crate::format::manifest::Manifest;
use crate::format::slot::Position;
use crate::rules::Rule;
use crate::runtime::{Call, Context};
use crate::store::Version;
use crate::{Backoff, Instant, Result};

/// While slots stay empty, the manifest is asked this often whether they have been folded and removed.
const RECHECK_INTERVAL: Duration = Duration::from_secs(2);

/// When to ask again: at once after news, and less and less often without.
#[derive(Debug, Default)]
pub(super) struct Pace {
    at: Instant,
    backoff: Backoff,
}

impl Pace {
    pub fn hurry(&mut self) {
        *self = Pace::default();
    }

    fn relax(&mut self, cx: &mut Context<'_>) {
        // The jitter adds up to a quarter.
        let longest = cx.settings.poll_interval / 5 * 4;
        self.at = cx.now + self.backoff.next(longest / 64, longest, cx.rng);
    }
}

/// Conditional reads of the manifest.
#[derive(Debug, Default)]
pub(super) struct ManifestWatch {
    /// The version of the last manifest that it returned.
    known: Option<Version>,
    call: Option<Call>,
}

impl ManifestWatch {
    /// `None` if it has not changed.
    fn poll(&mut self, cx: &mut Context<'_>, log: &LogRef) -> Poll<Result<Option<Manifest>>> {
        let key = keys::manifest(&log.name);
        let Some(loaded) = ready!(cx.reload::<Manifest>(&mut self.call, &key, self.known.as_ref()))? else {
            return Poll::Ready(Ok(None));
        };
        let (manifest, version) = loaded.map(|it| (it.document, it.version)).unzip();
        self.known = version;
        Poll::Ready(log.check(manifest).map(Some))
    }
}

#[derive(Debug)]
pub(super) struct Tailing {
    slots: Slots,
    /// Set while the manifest is being asked: whether the slot has a seal, or nothing.
    asking: Option<bool>,
    /// A slot that is missing sooner has probably just not been written yet.
    recheck_at: Instant,
}

impl Tailing {
    pub fn new(slots: Slots) -> Tailing {
        Tailing { slots, asking: None, recheck_at: Instant(0) }
    }
}

impl Reader {
    /// It answers as [`Reader::advance`] does.
    pub(super) fn poll_manifest(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Phase>>> {
        ready!(cx.sleep_until(self.pace.at));
        Poll::Ready(match ready!(self.watch.poll(cx, &self.log))? {
            Some(manifest) => {
                self.pace.hurry();
                self.route(manifest).map(Some)
            }
            None => {
                self.pace.relax(cx);
                Ok(None)
            }
        })
    }

    /// It answers as [`Reader::advance`] does.
    pub(super) fn poll_slots(&mut self, cx: &mut Context<'_>, tailing: &mut Tailing) -> Poll<Result<Option<Phase>>> {
        let Tailing { slots, asking, recheck_at } = tailing;
        if let Some(is_sealed) = *asking {
            let fresh = ready!(self.watch.poll(cx, &self.log))?;
            *asking = None;
            *recheck_at = cx.now + RECHECK_INTERVAL;
            let is_passed = |manifest: &Manifest| {
                let is_folded = manifest.floor.is_none_or(|floor| floor.slot > slots.at().slot);
                !manifest.is_open(slots.epoch()) || is_folded || manifest.trim_lsn > self.next()
            };
            if let Some(manifest) = fresh.filter(is_passed) {
                self.pace.hurry();
                return Poll::Ready(self.route(manifest).map(Some));
            }
            // A scan goes only as far as the log was seen to reach.
            if !self.is_following() {
                return Poll::Ready(self.look_again(cx).map(Some));
            }
            if is_sealed {
                *recheck_at = cx.now;
            }
        }
        ready!(cx.sleep_until(self.pace.at));
        match ready!(slots.poll(cx))? {
            Found::Records(batch) => {
                *recheck_at = cx.now + RECHECK_INTERVAL;
                self.pace.hurry();
                self.deliver(cx, batch);
            }
            Found::Seal if !Rule::SealNeedsManifest.holds() && self.is_following() => {
                *slots = Slots::new(self.log.clone(), slots.epoch().next(), Position { slot: 0, ..slots.at() });
            }
            found => {
                let is_sealed = matches!(found, Found::Seal);
                *asking = (is_sealed || !self.is_following() || cx.now >= *recheck_at).then_some(is_sealed);
                self.pace.relax(cx);
            }
        }
        Poll::Ready(Ok(None))
    }
}
