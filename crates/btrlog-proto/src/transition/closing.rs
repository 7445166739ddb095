//! Finding where the open epoch ends, and putting its unarchived records in the store. An audit runs beside that.

use std::task::Poll;
use std::time::Duration;

use super::Goal;
use crate::archive::Writes;
use crate::audit::{Audit, outdated};
use crate::bucket::Walk;
use crate::epoch::OwnEnding;
use crate::format::keys::LogRef;
use crate::format::manifest::{Ending, EpochKind, Manifest};
use crate::format::record::Stamp;
use crate::lease::Revocation;
use crate::quorum::{Recovery, Waivers};
use crate::rules::Rule;
use crate::runtime::Context;
use crate::{Epoch, Lsn, Result, Time};

#[derive(Debug, Default)]
enum Step {
    /// No epoch is open, or none has been seen yet.
    #[default]
    Idle,
    /// The epoch's own writer knows the end, and has the records.
    Uploading(Writes, Ending),
    Recovering(Box<Recovery>),
    Walking(Box<Walk>),
    Known(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Progress {
    Working,
    /// The swap may go ahead.
    Done,
    /// The manifest may have changed, and must be read again.
    Reload,
}

/// In mode `quorum` it outlives a lost swap: as long as the epoch stays open, its ending stays valid.
#[derive(Debug, Default)]
pub(super) struct Closing {
    pub own: Option<OwnEnding>,
    pub accepts_holes: bool,
    pub has_walked: bool,
    /// With the manifest's own, it is at least the time of the epoch's last record.
    pub time: Time,
    /// What remains of the lease of the open epoch's writer, unless that is who closes it.
    pub lease_left: Duration,
    revocation: Option<Box<Revocation>>,
    /// The epoch that `step` is about.
    epoch: Epoch,
    step: Step,
    audit: Option<Box<Audit>>,
    /// The last record of the open epoch that the audit has found in a segment.
    last_archived: Lsn,
    /// The revision of the manifest by which the epoch has ended below records that are trimmed or archived.
    strayed_at: Option<u64>,
}

impl Closing {
    pub fn has_audit(&self) -> bool {
        self.audit.is_some()
    }

    pub fn ending(&self) -> Option<Ending> {
        if let Step::Known(ending) = self.step { Some(ending) } else { None }
    }

    /// Starts on the open epoch of `manifest`, unless that work is under way.
    pub fn begin(&mut self, cx: &mut Context<'_>, log: &LogRef, goal: Goal, manifest: &Manifest) {
        if !manifest.is_open(self.epoch) {
            let lease = manifest.lease().filter(|_| manifest.open.is_some() && !goal.is_by_owner());
            // A node closes only epochs on nodes, and must not write where a tenant's manifest points it.
            let is_in_store = matches!(manifest.epoch_kind(), EpochKind::Bucket { .. });
            let place = manifest.holder.as_ref().and_then(|holder| holder.place.clone()).filter(|_| is_in_store);
            let stamp = Stamp { log: log.id, epoch: manifest.epoch };
            self.lease_left = lease.unwrap_or_default();
            self.revocation = place.zip(lease).map(|(place, length)| Box::new(Revocation::new(place, stamp, length)));
        }
        // The floor may have passed the slot that the last walk has sealed.
        let must_walk_again =
            matches!(manifest.epoch_kind(), EpochKind::Bucket { .. }) && Rule::LostSwapWalksAgain.holds();
        if !manifest.is_open(self.epoch) || must_walk_again {
            self.step = Step::Idle;
        }
        self.audit.take_if(|audit| !audit.holds_for(manifest));
        if self.audit.is_none() && manifest.settings.shards == 1 {
            let from = match &self.own {
                Some(own) if manifest.is_open(own.epoch) => own.unarchived.end,
                _ => manifest.end().max(manifest.archived() + 1),
            };
            let audit = Audit::new(log, manifest, from.max(manifest.trim_lsn));
            self.audit = Some(Box::new(if self.accepts_holes { audit.lenient() } else { audit }));
        }
        match &mut self.step {
            Step::Idle if manifest.open.is_some() => {
                self.epoch = manifest.epoch;
                self.step = self.first_step(cx, log, goal, manifest);
            }
            Step::Recovering(recovery) => recovery.learn_trim(manifest.trim_lsn),
            _ => {}
        }
    }

    fn first_step(&mut self, cx: &mut Context<'_>, log: &LogRef, goal: Goal, manifest: &Manifest) -> Step {
        let own = self.own.take().filter(|own| own.epoch == manifest.epoch);
        self.time = self.time.max(own.as_ref().map_or(Time::NONE, |own| own.time));
        let force = goal == Goal::Fence { force: true };
        match (manifest.epoch_kind(), own) {
            (EpochKind::Closed | EpochKind::Chain, _) => Step::Idle,
            (EpochKind::Bucket { floor }, own) => {
                let mut walk = match own {
                    Some(own @ OwnEnding { slot: Some(slot), .. }) => {
                        Walk::own(cx, log.clone(), &manifest.settings, own, slot)
                    }
                    _ => Walk::new(log.clone(), &manifest.settings, manifest.epoch, floor, force),
                };
                walk.writes.discards_records = goal == Goal::Delete;
                let is_again = std::mem::replace(&mut self.has_walked, true);
                Step::Walking(Box::new(if is_again { walk.urgently() } else { walk }))
            }
            (EpochKind::Quorum(_), Some(OwnEnding { epoch, records, unarchived, .. })) => {
                let mut writes = Writes::new(&manifest.settings);
                writes.add_segments(log, epoch, &records, unarchived.start.max(manifest.trim_lsn)..unarchived.end);
                Step::Uploading(writes, Ending { end: unarchived.end - 1, tail: None, forced: false })
            }
            (EpochKind::Quorum(open), None) => {
                let waivers = Waivers { silence: force, holes: self.accepts_holes };
                let mut recovery = Recovery::new(cx, log.clone(), open, manifest, waivers);
                recovery.writes.discards_records = goal == Goal::Delete;
                Step::Recovering(Box::new(recovery))
            }
        }
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Result<Progress> {
        let (findings, is_audited) = match self.audit.as_mut().map(|audit| audit.poll(cx)) {
            Some(Poll::Ready(findings)) => (Some(findings?), true),
            Some(Poll::Pending) => (None, false),
            None => (None, true),
        };
        self.last_archived = findings.map_or(Lsn(0), |findings| findings.last_archived());
        if let Some(revocation) = self.revocation.as_mut().filter(|_| is_audited)
            && let Poll::Ready(left) = revocation.poll(cx)?
        {
            self.lease_left = left;
            self.revocation = None;
        }
        let found = match &mut self.step {
            Step::Idle | Step::Known(_) => Poll::Pending,
            Step::Uploading(writes, ending) => writes.poll(cx)?.map(|()| Some(*ending)),
            Step::Recovering(recovery) => recovery.poll(cx, findings.map(|findings| &findings.covered))?,
            // A seal in the place of a slot that was lost would keep it from being restored.
            Step::Walking(walk) if !is_audited && !walk.is_by_writer() => Poll::Pending,
            Step::Walking(walk) => walk.poll(cx)?.map(Some),
        };
        let uploaded_time = match &self.step {
            Step::Recovering(recovery) => recovery.time(),
            Step::Walking(walk) => walk.writes.time(),
            Step::Idle | Step::Uploading(..) | Step::Known(_) => Time::NONE,
        };
        self.time = self.time.max(uploaded_time).max(findings.map_or(Time::NONE, |findings| findings.time));
        if let (Step::Recovering(recovery), Poll::Ready(Some(_))) = (&self.step, found) {
            self.lease_left = self.lease_left.saturating_sub(recovery.silence);
        }
        match found {
            Poll::Ready(Some(ending)) => self.step = Step::Known(ending),
            Poll::Ready(None) => return Ok(Progress::Reload),
            Poll::Pending => {}
        }
        let is_done = is_audited && self.revocation.is_none() && matches!(self.step, Step::Idle | Step::Known(_));
        Ok(if is_done { Progress::Done } else { Progress::Working })
    }

    /// A walk that ends too early has sealed a slot that was folded, unless the manifest turns out not to have changed.
    pub fn check_ending(&mut self, manifest: &Manifest) -> Result<Progress> {
        let Step::Known(Ending { end, forced, .. }) = self.step else { return Ok(Progress::Done) };
        let is_below_archive = end < self.last_archived && !forced && Rule::EndIsListed.holds();
        if !is_below_archive && (end + 1 >= manifest.trim_lsn || forced && !self.has_walked) {
            return Ok(Progress::Done);
        }
        if self.strayed_at.replace(manifest.revision) != Some(manifest.revision) {
            return Ok(Progress::Reload);
        }
        if forced {
            return Ok(Progress::Done);
        }
        Err(outdated(format_args!(
            "its open epoch seems to end at LSN {end}, but later records are archived or trimmed"
        )))
    }
}
