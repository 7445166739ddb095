//! Waiting until a log has no owner, or one whose lease has run out. It changes nothing about the log.

use std::task::Poll;
use std::time::Duration;

use super::Claim;
use crate::format::keys::{self, LogRef};
use crate::format::manifest::{EpochKind, Manifest};
use crate::lease::{NodeWatch, Poller, Sighting, StoreWatch};
use crate::rules::Rule;
use crate::runtime::{Context, deleted};
use crate::transition::{Goal, Waited, check_epoch};
use crate::{Epoch, ErrorKind, Instant, Nonce, Result};

/// Members push the news of a close. Reading the manifest now and then only covers for those that missed it.
const RECHECK_INTERVAL: Duration = Duration::from_secs(2);
/// A writer that lives needs about this long to notice that its epoch is closed, and to open the next.
const RESUME_TIME: Duration = Duration::from_secs(1);
/// A read that is this much later than usual counts as an outage of the store.
const DELAY_MAX: Duration = Duration::from_millis(250);
/// After one, a writer may take this long to send its next request.
const OUTAGE_PAUSE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug)]
pub(super) enum Vacancy {
    Free,
    /// The owner of this epoch is silent.
    Silent(Epoch, Waited),
}

#[derive(Debug)]
enum Watch {
    Nodes(Box<NodeWatch>),
    Store(Box<StoreWatch>),
    /// Only the manifest has news. If the owner has a lease and lives, it opens the next epoch within that time.
    Manifest(Option<Duration>),
}

#[derive(Debug)]
struct Seen {
    /// The epoch, and its nonce while it is open.
    epoch: (Epoch, Option<Nonce>),
    since: Instant,
    watch: Watch,
}

#[derive(Debug)]
pub(super) struct Standby {
    log: LogRef,
    manifest: Poller<Manifest>,
    seen: Option<Seen>,
    /// It has been busy with an opening of its own, which an outage of the nodes may have held up.
    was_away: bool,
}

impl Standby {
    pub fn new(log: LogRef, start_at: Instant) -> Standby {
        Standby { manifest: Poller::new(keys::manifest(&log.name), start_at), log, seen: None, was_away: false }
    }

    pub fn after_opening(log: LogRef, start_at: Instant) -> Standby {
        Standby { was_away: true, ..Standby::new(log, start_at) }
    }

    pub fn poll(&mut self, cx: &mut Context<'_>, claim: &Claim, owner: Nonce) -> Poll<Result<Vacancy>> {
        loop {
            let is_pushed = matches!(self.seen, Some(Seen { watch: Watch::Nodes(_), .. }));
            let interval = if is_pushed { RECHECK_INTERVAL } else { cx.settings.poll_interval };
            let is_fresh = self.manifest.poll(cx, interval, DELAY_MAX)?.is_ready();
            if is_fresh && self.judge(cx, claim, owner)? {
                return Poll::Ready(Ok(Vacancy::Free));
            }
            let Some(Seen { epoch: (epoch, nonce), since, watch }) = &mut self.seen else { return Poll::Pending };
            let recovered_at = self.manifest.recovered_at.filter(|_| Rule::OutageIsNotSilence.holds());
            let counts_from = recovered_at.map_or(*since, |at| (at + OUTAGE_PAUSE).max(*since));
            // While the store fails us, it may be what keeps the writer from its new members, or from its next epoch.
            let is_late = cx.now.since(self.manifest.due_at) > DELAY_MAX;
            let is_silent = match watch {
                Watch::Nodes(nodes) => match nodes.poll(cx, if is_late { cx.now } else { counts_from }) {
                    Ok(Sighting::Closed) => {
                        self.manifest.hurry(cx.now);
                        continue;
                    }
                    Err(error) if error.kind == ErrorKind::Corrupt && !is_fresh => false,
                    sighting => sighting? == Sighting::Silent,
                },
                Watch::Store(store) => store.poll(cx)?.is_ready(),
                Watch::Manifest(lease) => {
                    self.manifest.due_at = self.manifest.due_at.min(cx.now + cx.settings.poll_interval);
                    cx.wake_at(self.manifest.due_at);
                    is_fresh && lease.is_some_and(|length| cx.now >= counts_from + length)
                }
            };
            let waited = Waited::During { epoch: *epoch, is_open: nonce.is_some(), time: cx.now.since(*since) };
            return if is_silent { Poll::Ready(Ok(Vacancy::Silent(*epoch, waited))) } else { Poll::Pending };
        }
    }

    /// Returns whether the manifest that has just been read shows the log to be free.
    fn judge(&mut self, cx: &mut Context<'_>, claim: &Claim, owner: Nonce) -> Result<bool> {
        let manifest = self.log.check_existing(self.manifest.latest.clone())?.ok_or_else(deleted)?.document;
        // A term that is over, for one, need not wait to hear so.
        Goal::Open { owner, take_over: true, term: claim.term }.plan(&manifest, owner)?;
        if manifest.owner == Some(owner) {
            return Ok(true);
        }
        check_epoch(&manifest, claim.epoch)?;
        let epoch = (manifest.epoch, manifest.open.as_ref().map(|open| open.nonce));
        if self.seen.as_ref().is_none_or(|seen| seen.epoch != epoch) {
            let place = manifest.holder.as_ref().and_then(|holder| holder.place.clone());
            let watch = match (manifest.epoch_kind(), place.zip(manifest.lease())) {
                (EpochKind::Quorum(open), _) => {
                    let mut nodes = NodeWatch::new(cx, self.log.clone(), open.clone(), manifest.lease());
                    if self.was_away && self.seen.is_none() {
                        nodes.assume_outage();
                    }
                    Watch::Nodes(Box::new(nodes))
                }
                (EpochKind::Bucket { .. }, Some((place, length))) => {
                    self.manifest.due_at = cx.now + cx.settings.poll_interval;
                    cx.wake_at(self.manifest.due_at);
                    Watch::Store(Box::new(StoreWatch::new(place, length, cx.now)))
                }
                // Whoever has closed the epoch has recorded how much of the lease was left.
                _ => Watch::Manifest(manifest.lease().map(|length| manifest.grace().max(RESUME_TIME).min(length))),
            };
            self.seen = Some(Seen { epoch, since: cx.now, watch });
        }
        Ok(manifest.owner.is_none())
    }
}
