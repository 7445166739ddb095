//! The one way in which an epoch ends or begins: open, takeover, clean close, fence, change of members, delete.
//!
//! 1. Read the manifest.
//! 2. If an epoch is open, find where it ends and put its unarchived records in the store. Meanwhile, look past the
//!    manifest's end for signs that it is old.
//! 3. Record that end, and perhaps the next epoch, with one compare-and-swap against the version from step 1.
//!
//! Nothing is reported, and nothing is sent in the new epoch, until the swap is known to have landed. Racing
//! transitions may find different ends; each covers every acknowledged record, and one swap wins.

mod goal;
mod placement;
mod recovery;
mod verdict;

use std::ops::Range;
use std::task::{Poll, ready};
use std::time::Duration;

pub use goal::{Goal, Plan};
pub(crate) use placement::failures_tolerated;
pub use placement::{Placed, Placement};
use recovery::{Recovery, Waivers};
pub use verdict::{Verdict, verdict};

use crate::archive::{Chores, Writes};
use crate::audit::{Audit, outdated};
use crate::bucket::Walk;
use crate::chain::knock;
use crate::client::{Call, Context, Machine, Versioned};
use crate::format::keys::{self, LogRef};
use crate::format::manifest::{Ending, Manifest, Member, OpenEpoch, Standing};
use crate::format::record::Stamp;
use crate::format::settings::{LogSettings, Mode};
use crate::rules::Rule;
use crate::wire::Body;
use crate::{Backoff, Epoch, ErrorKind, Instant, Lsn, Nonce, RecordBuffer, Result};

const RETRY_FIRST: Duration = Duration::from_millis(2);
const RETRY_LONGEST: Duration = Duration::from_millis(200);
/// An older choice of members is made again, since a drain waits only so long for epochs that are about to open.
const CHOICE_AGE_MAX: Duration = Duration::from_millis(250);
/// How long a log with a fallback waits for a quorum of nodes to answer.
const FALLBACK_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub enum Outcome {
    Done(Manifest),
    /// The log has been deleted, or the writer whose goal it was no longer owns it.
    Lost(Option<Manifest>),
}

/// What a live writer knows about its own epoch, which spares it the probing.
#[derive(Debug)]
pub(crate) struct OwnEnding {
    pub epoch: Epoch,
    pub records: RecordBuffer,
    /// Committed records, up to the end, that may not be in the store.
    pub unarchived: Range<Lsn>,
    /// In mode `bucket`, the first slot that has not been confirmed. It may hold records that a follower has read.
    pub slot: Option<u64>,
}

/// Step 2. In mode `quorum` it outlives a lost swap: as long as the epoch stays open, its ending stays valid.
#[derive(Debug)]
enum Closing {
    Uploading(Writes, Ending),
    Recovering(Box<Recovery>),
    Walking(Box<Walk>),
    Known(Ending),
}

#[derive(Debug)]
enum Step {
    Load {
        not_before: Instant,
        call: Option<Call>,
    },
    /// There is nothing to change, but the caller is about to go by the manifest's end.
    Confirm(Manifest, Box<Audit>),
    Prepare(Versioned<Manifest>),
    Swap {
        call: Call,
        next: Manifest,
        closed: Option<OpenEpoch>,
    },
}

#[derive(Debug)]
pub struct Transition {
    log: LogRef,
    goal: Goal,
    operation: Option<Nonce>,
    step: Step,
    /// The epoch that the caller has taken part in, and the last record that it knows to be committed there.
    known: Option<(Epoch, Nonce, Lsn)>,
    audit: Option<Box<Audit>>,
    /// The last record of the open epoch that the audit has found in a segment.
    last_archived: Lsn,
    accepts_holes: bool,
    own: Option<OwnEnding>,
    closing: Option<(Epoch, Closing)>,
    placement: Option<Placement>,
    members: Option<Vec<Member>>,
    chosen_at: Option<Instant>,
    placing_since: Option<Instant>,
    has_walked: bool,
    is_by_member: bool,
    /// The revision of the manifest by which the epoch has ended below records that are trimmed or archived.
    strayed_at: Option<u64>,
    /// A swap that gives up ownership and closes no epoch has been sent. It leaves no entry to know it by.
    has_released_blindly: bool,
    deferring_until: Instant,
    contended_since: Option<Instant>,
    backoff: Backoff,
}

impl Transition {
    pub fn new(log: LogRef, goal: Goal) -> Transition {
        Transition {
            log,
            goal,
            // A writer that tries to close again must recognise its first try.
            operation: if let Goal::Release { owner } = goal { Some(owner) } else { None },
            step: Step::Load { not_before: Instant(0), call: None },
            known: None,
            audit: None,
            last_archived: Lsn(0),
            accepts_holes: false,
            own: None,
            closing: None,
            placement: None,
            members: None,
            chosen_at: None,
            placing_since: None,
            has_walked: false,
            is_by_member: false,
            strayed_at: None,
            has_released_blindly: false,
            deferring_until: Instant(0),
            contended_since: None,
            backoff: Backoff::default(),
        }
    }

    pub fn goal(&self) -> Goal {
        self.goal
    }

    /// Marks the closed entry that this transition writes. `None` before the first poll.
    pub(crate) fn operation(&self) -> Option<Nonce> {
        self.operation
    }

    /// Whether it may have left the slots of a closed epoch behind.
    pub(crate) fn has_walked(&self) -> bool {
        self.has_walked
    }

    /// Removes those slots.
    pub(crate) fn chores(&self) -> Chores {
        let mut chores = Chores::new(self.log.name.clone());
        if self.has_walked {
            chores.request();
        }
        chores
    }

    /// Leaves an open epoch to others until then.
    pub(crate) fn deferring_until(self, deferring_until: Instant) -> Transition {
        Transition { deferring_until, ..self }
    }

    /// The members of the next epoch, if they have been chosen already. None at all means mode `bucket`.
    pub(crate) fn on(self, members: Option<Vec<Member>>) -> Transition {
        Transition { members, ..self }
    }

    /// For a node, which holds an epoch in mode `quorum`. A tenant writes its own manifest, and must not be able to
    /// send the node on a walk through its slots.
    pub(crate) fn by_member(self) -> Transition {
        Transition { is_by_member: true, ..self }
    }

    /// Fails if the manifest has never heard of this epoch, or has lost records that were committed in it.
    pub(crate) fn after(self, epoch: Epoch, nonce: Nonce, commit: Lsn) -> Transition {
        Transition { known: Some((epoch, nonce, commit)), ..self }
    }

    /// For a repair, which goes on past records that are lost, and does without members that have left the epoch.
    pub(crate) fn accepting_holes(self) -> Transition {
        Transition { accepts_holes: true, ..self }
    }

    pub(crate) fn knowing(self, own: Option<OwnEnding>) -> Transition {
        Transition { own, ..self }
    }

    fn reload(&mut self, cx: &mut Context<'_>) -> Step {
        Step::Load { not_before: cx.now + self.backoff.next(RETRY_FIRST, RETRY_LONGEST, cx.rng), call: None }
    }

    /// Starts on the open epoch of `manifest`, unless that work is under way.
    fn prepare(&mut self, cx: &mut Context<'_>, manifest: &Manifest) {
        let must_walk_again = manifest.floor.is_some() && Rule::LostSwapWalksAgain.holds();
        self.closing.take_if(|(epoch, _)| !manifest.is_open(*epoch) || must_walk_again);
        self.audit.take_if(|audit| !audit.holds_for(manifest));
        if self.audit.is_none() && manifest.settings.shards == 1 {
            let own = self.own.as_ref().filter(|own| manifest.is_open(own.epoch));
            let from = own.map_or(manifest.end().max(manifest.archived() + 1), |own| own.unarchived.end);
            let audit = Audit::new(&self.log, manifest, from.max(manifest.trim_lsn));
            self.audit = Some(Box::new(if self.accepts_holes { audit.lenient() } else { audit }));
        }
        if let Some((_, Closing::Recovering(recovery))) = &mut self.closing {
            recovery.learn_trim(manifest.trim_lsn);
        }
        let Some(open) = manifest.open.as_ref().filter(|_| self.closing.is_none()) else { return };
        let (own, force) =
            (self.own.take().filter(|own| own.epoch == open.epoch), self.goal == Goal::Fence { force: true });
        let mut closing = match (own, manifest.floor) {
            (own, Some(floor)) => {
                let (log, is_again) = (self.log.clone(), std::mem::replace(&mut self.has_walked, true));
                let walk = match own {
                    Some(own @ OwnEnding { slot: Some(slot), .. }) => Walk::own(cx, log, own, slot),
                    _ => Walk::new(log, open.epoch, floor, manifest.settings.puts_in_flight, force),
                };
                Closing::Walking(Box::new(if is_again { walk.urgently() } else { walk }))
            }
            (Some(OwnEnding { epoch, records, unarchived, .. }), None) => {
                let (mut writes, end) = (Writes::default(), unarchived.end - 1);
                writes.add_segments(
                    &self.log,
                    epoch,
                    &records,
                    unarchived.start.max(manifest.trim_lsn)..unarchived.end,
                );
                Closing::Uploading(writes, Ending { end, tail: None, forced: false })
            }
            (None, None) => {
                let waivers = Waivers { silence: force, holes: self.accepts_holes };
                Closing::Recovering(Box::new(Recovery::new(cx, self.log.clone(), open, manifest.trim_lsn, waivers)))
            }
        };
        match &mut closing {
            Closing::Walking(walk) => walk.writes.discards_records = self.goal == Goal::Delete,
            Closing::Recovering(recovery) => recovery.writes.discards_records = self.goal == Goal::Delete,
            _ => {}
        }
        self.closing = Some((open.epoch, closing));
    }

    /// Ready with true once the ending and the members are known, or with false to read the manifest again.
    fn poll_prepared(&mut self, cx: &mut Context<'_>, settings: LogSettings) -> Poll<Result<bool>> {
        let (findings, is_audited) = match self.audit.as_mut().map(|audit| audit.poll(cx)) {
            Some(Poll::Ready(findings)) => (Some(findings?), true),
            Some(Poll::Pending) => (None, false),
            None => (None, true),
        };
        self.last_archived = findings.map_or(Lsn(0), |findings| findings.last_archived());
        if let Some((_, closing)) = &mut self.closing {
            let found = match closing {
                Closing::Uploading(writes, ending) => writes.poll(cx)?.map(|()| Some(*ending)),
                Closing::Recovering(recovery) => recovery.poll(cx, findings.map(|findings| &findings.covered))?,
                // A seal in the place of a slot that was lost would keep it from being restored.
                Closing::Walking(walk) if !is_audited && !walk.is_by_writer() => Poll::Pending,
                Closing::Walking(walk) => walk.poll(cx)?.map(Some),
                Closing::Known(ending) => Poll::Ready(Some(*ending)),
            };
            match found {
                Poll::Ready(Some(ending)) => *closing = Closing::Known(ending),
                Poll::Ready(None) => return Poll::Ready(Ok(false)),
                Poll::Pending => {}
            }
        }
        let is_closable = is_audited && matches!(self.closing, None | Some((_, Closing::Known(_))));
        if self.goal.opens() && settings.mode != Mode::Chain {
            ready!(self.choose_members(cx, settings, is_closable))?;
        }
        if is_closable { Poll::Ready(Ok(true)) } else { Poll::Pending }
    }

    /// A walk that ends too early has sealed a slot that was folded, unless the manifest turns out not to have changed.
    fn has_strayed(&mut self, revision: u64, trim_lsn: Lsn) -> Result<bool> {
        let Some((_, Closing::Known(Ending { end, forced, .. }))) = self.closing else { return Ok(false) };
        let is_below_archive = end < self.last_archived && !forced && Rule::EndIsListed.holds();
        if !is_below_archive && (end + 1 >= trim_lsn || forced && !self.has_walked) {
            return Ok(false);
        }
        if self.strayed_at.replace(revision) != Some(revision) {
            return Ok(true);
        }
        if forced {
            return Ok(false);
        }
        Err(outdated(format_args!(
            "its open epoch seems to end at LSN {end}, but later records are archived or trimmed"
        )))
    }

    fn choose_members(&mut self, cx: &mut Context<'_>, settings: LogSettings, is_closable: bool) -> Poll<Result<()>> {
        // The settings may have changed since the choice.
        self.members.take_if(|members| !settings.allows_members(members.len()));
        self.placement.take_if(|placement| !placement.is_for(settings));
        let is_stale = cx.now.since(*self.chosen_at.get_or_insert(cx.now)) > CHOICE_AGE_MAX && is_closable;
        let members = match &self.members {
            Some(members) if members.is_empty() || !is_stale => return Poll::Ready(Ok(())),
            _ if settings.mode == Mode::Bucket => Vec::new(),
            _ => {
                let gives_up_at = *self.placing_since.get_or_insert(cx.now) + FALLBACK_PATIENCE;
                match self.placement.get_or_insert_with(|| Placement::quick(settings)).poll(cx) {
                    Poll::Ready(Ok(placed)) => placed.members,
                    Poll::Ready(Err(error)) if settings.falls_back && error.kind != ErrorKind::Unauthorized => {
                        Vec::new()
                    }
                    Poll::Pending if settings.falls_back && cx.reached(gives_up_at) => Vec::new(),
                    other => return other.map_ok(drop),
                }
            }
        };
        (self.members, self.chosen_at, self.placement, self.placing_since) = (Some(members), Some(cx.now), None, None);
        Poll::Ready(Ok(()))
    }
}

impl Machine for Transition {
    type Output = Outcome;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Outcome>> {
        let operation = *self.operation.get_or_insert_with(|| Nonce(cx.rng.word()));

        loop {
            self.step = match &mut self.step {
                Step::Load { not_before, call } => {
                    ready!(cx.sleep_until(*not_before));
                    let loaded = ready!(cx.load::<Manifest>(call, &keys::manifest(&self.log.name)))?;
                    let Some(loaded) = self.log.check_existing(loaded)? else {
                        return Poll::Ready(Ok(Outcome::Lost(None)));
                    };
                    if let Some((epoch, nonce, commit)) = self.known
                        && loaded.document.standing(epoch, nonce, commit) == Standing::Foreign
                    {
                        return Poll::Ready(Err(outdated(format_args!(
                            "its manifest lacks epoch {epoch}, or records that were committed in it"
                        ))));
                    }
                    match self.goal.plan(&loaded.document, operation)? {
                        Plan::Done
                            if self.audit.is_none()
                                && matches!(self.goal, Goal::Open { .. } | Goal::Fence { .. })
                                && !self.accepts_holes =>
                        {
                            let audit = Audit::new(&self.log, &loaded.document, loaded.document.end());
                            Step::Confirm(loaded.document, Box::new(audit))
                        }
                        Plan::Done => return Poll::Ready(Ok(Outcome::Done(loaded.document))),

                        Plan::Lost if self.has_released_blindly && loaded.document.owner.is_none() => {
                            return Poll::Ready(Ok(Outcome::Done(loaded.document)));
                        }
                        Plan::Lost => return Poll::Ready(Ok(Outcome::Lost(Some(loaded.document)))),
                        Plan::Proceed if self.is_by_member && loaded.document.floor.is_some() => {
                            let message = "its manifest says that this epoch has no nodes: was it edited?";
                            return Poll::Ready(Err(ErrorKind::Corrupt.because(message)));
                        }
                        Plan::Proceed if loaded.document.open.is_some() && cx.now < self.deferring_until => {
                            self.reload(cx)
                        }
                        Plan::Proceed => {
                            self.prepare(cx, &loaded.document);
                            Step::Prepare(loaded)
                        }
                    }
                }
                Step::Confirm(manifest, audit) => return audit.poll(cx).map_ok(|_| Outcome::Done(manifest.clone())),
                Step::Prepare(loaded) => {
                    let settings = loaded.document.settings;
                    let (revision, trim_lsn) = (loaded.document.revision, loaded.document.trim_lsn);
                    let is_prepared =
                        ready!(self.poll_prepared(cx, settings))? && !self.has_strayed(revision, trim_lsn)?;
                    match &self.step {
                        Step::Prepare(Versioned { document, version }) if is_prepared => {
                            let ending = match self.closing {
                                Some((_, Closing::Known(ending))) => Some(ending),
                                _ => None,
                            };
                            let mut next = self.goal.apply(document.clone(), ending, self.members.clone(), operation);
                            let call = cx.swap(keys::manifest(&self.log.name), Some(version.clone()), &mut next)?;
                            self.has_released_blindly |= matches!(self.goal, Goal::Release { .. }) && ending.is_none();
                            Step::Swap { call, next, closed: document.open.clone() }
                        }
                        _ => self.reload(cx),
                    }
                }
                Step::Swap { call, next, closed } => {
                    if ready!(cx.poll_swap(call))? {
                        // Best effort: a member that misses it reads the manifest in the end.
                        for (epoch, member) in
                            closed.iter().flat_map(|it| it.members.iter().map(|member| (it.epoch, member)))
                        {
                            cx.send(member, Stamp { log: self.log.id, epoch }, Body::Closed(self.log.name.as_str()));
                        }
                        return Poll::Ready(Ok(Outcome::Done(next.clone())));
                    }
                    if next.is_chain() {
                        knock(cx, &keys::manifest(&self.log.name), self.backoff.tries() + 1);
                    }
                    if cx.timed_out(*self.contended_since.get_or_insert(cx.now)) {
                        let message = "others keep changing its manifest: stop competing writers, then retry";
                        return Poll::Ready(Err(ErrorKind::Unavailable.because(message)));
                    }
                    self.reload(cx)
                }
            };
        }
    }
}
