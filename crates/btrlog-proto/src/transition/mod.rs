//! The one way in which an epoch ends or begins: open, takeover, clean close, fence, change of members, delete.
//!
//! 1. Read the manifest.
//! 2. If an epoch is open, find where it ends and put its unarchived records in the store. Meanwhile, look past the
//!    manifest's end for signs that it is old.
//! 3. Record that end, and perhaps the next epoch, with one compare-and-swap against the version from step 1.
//!
//! Nothing is reported, and nothing is sent in the new epoch, until the swap is known to have landed. Racing
//! transitions may find different ends; each covers every acknowledged record, and one swap wins.

mod choice;
mod closing;
mod goal;
mod grace;

use std::ops::ControlFlow::{self, Break, Continue};
use std::task::{Poll, ready};
use std::time::Duration;

use choice::Choice;
use closing::{Closing, Progress};
pub(crate) use goal::check_epoch;
pub use goal::{Goal, Plan};
pub(crate) use grace::Waited;

use crate::audit::{Audit, outdated};
use crate::epoch::OwnEnding;
use crate::format::keys::{self, LogRef};
use crate::format::lease::Holder;
use crate::format::manifest::{EpochKind, Manifest, NextEpoch, OpenEpoch, Standing};
use crate::format::record::Stamp;
use crate::lease::poll_place;
use crate::runtime::{Call, Context, Machine, Versioned, knock};
use crate::tidy::Tidier;
use crate::wire::Body;
use crate::{Backoff, Epoch, ErrorKind, Instant, Lsn, Nonce, Result};

const RETRY_FIRST: Duration = Duration::from_millis(2);
const RETRY_LONGEST: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub enum Outcome {
    Done(Manifest),
    /// The log has been deleted, or the writer whose goal it was no longer owns it.
    Lost(Option<Manifest>),
}

#[derive(Debug)]
enum Step {
    Load {
        not_before: Instant,
        call: Option<Call>,
    },
    /// There is nothing to change, but the caller is about to go by the manifest's end.
    Confirm(Manifest, Box<Audit>),
    /// The open epoch is being closed, and the next one chosen.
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
    closing: Closing,
    choice: Choice,
    /// The epoch that the caller has taken part in, and the last record that it knows to be committed there.
    known: Option<(Epoch, Nonce, Lsn)>,
    /// How the writer of the epoch that it opens describes itself.
    holder: Option<Holder>,
    /// When it began to wait for a place for that writer's lease.
    place_wanted_at: Option<Instant>,
    /// It opens the log only after this epoch.
    condition: Option<Epoch>,
    waited: Waited,
    has_sent_swap: bool,
    is_by_member: bool,
    /// A swap that gives up ownership and closes no epoch has been sent. It leaves no entry to know it by.
    has_released_blindly: bool,
    deferring_until: Instant,
    /// When it first lost a swap.
    contended_since: Instant,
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
            closing: Closing::default(),
            choice: Choice::Open,
            known: None,
            holder: None,
            place_wanted_at: None,
            condition: None,
            waited: Waited::Nothing,
            has_sent_swap: false,
            is_by_member: false,
            has_released_blindly: false,
            deferring_until: Instant(0),
            contended_since: Instant::NEVER,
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

    /// Whether it may have changed the manifest, whatever its result.
    pub(crate) fn has_sent_swap(&self) -> bool {
        self.has_sent_swap
    }

    /// Whether it may have left the slots of a closed epoch behind.
    pub(crate) fn has_walked(&self) -> bool {
        self.closing.has_walked
    }

    /// Removes those slots.
    pub(crate) fn tidier(&self) -> Tidier {
        let mut tidier = Tidier::new(self.log.clone());
        if self.has_walked() {
            tidier.request();
        }
        tidier
    }

    /// Leaves an open epoch to others until then.
    pub(crate) fn deferring_until(self, deferring_until: Instant) -> Transition {
        Transition { deferring_until, ..self }
    }

    /// Gives it the next epoch, if that has been chosen already.
    pub(crate) fn on(self, next: Option<NextEpoch>) -> Transition {
        Transition { choice: next.map_or(Choice::Open, Choice::Given), ..self }
    }

    /// Makes it a node's, which holds an epoch in mode `quorum`. A tenant writes its own manifest, and must not be able
    /// to send the node on a walk through its slots.
    pub(crate) fn by_member(self) -> Transition {
        Transition { is_by_member: true, ..self }
    }

    /// Fails if the manifest has never heard of this epoch, or has lost records that were committed in it.
    pub(crate) fn after(self, epoch: Epoch, nonce: Nonce, commit: Lsn) -> Transition {
        Transition { known: Some((epoch, nonce, commit)), ..self }
    }

    /// Makes it a repair's, which goes on past records that are lost, and does without members that have left the
    /// epoch.
    pub(crate) fn accepting_holes(mut self) -> Transition {
        self.closing.accepts_holes = true;
        self
    }

    pub(crate) fn by(self, holder: Option<Holder>, waited: Waited) -> Transition {
        Transition { holder, waited, ..self }
    }

    /// Fails, and fences nobody, if the log has gone on from this epoch.
    pub(crate) fn only_after(self, condition: Option<Epoch>) -> Transition {
        Transition { condition, ..self }
    }

    pub(crate) fn knowing(mut self, own: Option<OwnEnding>) -> Transition {
        self.closing.own = own;
        self
    }

    fn reload(&mut self, cx: &mut Context<'_>) -> Step {
        Step::Load { not_before: cx.now + self.backoff.next(RETRY_FIRST, RETRY_LONGEST, cx.rng), call: None }
    }

    /// Decides what to do about a version of the manifest that has just been read.
    fn plan(
        &mut self,
        cx: &mut Context<'_>,
        loaded: Versioned<Manifest>,
        operation: Nonce,
    ) -> Result<ControlFlow<Outcome, Step>> {
        let manifest = &loaded.document;
        if let Some((epoch, nonce, commit)) = self.known
            && manifest.standing(epoch, nonce, commit) == Standing::Foreign
        {
            return Err(outdated(format_args!(
                "its manifest lacks epoch {epoch}, or records that were committed in it"
            )));
        }
        if !matches!(self.goal, Goal::Open { owner, .. } if manifest.owner == Some(owner)) {
            check_epoch(manifest, self.condition)?;
        }
        let needs_audit = matches!(self.goal, Goal::Open { .. } | Goal::Fence { .. })
            && !self.closing.has_audit()
            && !self.closing.accepts_holes;
        Ok(match self.goal.plan(manifest, operation)? {
            Plan::Done if needs_audit => {
                let audit = Audit::new(&self.log, manifest, manifest.end());
                Continue(Step::Confirm(loaded.document, Box::new(audit)))
            }
            Plan::Done => Break(Outcome::Done(loaded.document)),
            Plan::Lost if self.has_released_blindly && manifest.owner.is_none() => {
                Break(Outcome::Done(loaded.document))
            }
            Plan::Lost => Break(Outcome::Lost(Some(loaded.document))),
            Plan::Proceed if self.is_by_member && matches!(manifest.epoch_kind(), EpochKind::Bucket { .. }) => {
                return Err(
                    ErrorKind::Corrupt.because("its manifest says that this epoch has no nodes: was it edited?")
                );
            }
            Plan::Proceed if manifest.open.is_some() && cx.now < self.deferring_until => Continue(self.reload(cx)),
            Plan::Proceed => {
                self.closing.begin(cx, &self.log, self.goal, manifest);
                Continue(Step::Prepare(loaded))
            }
        })
    }
}

impl Machine for Transition {
    type Output = Outcome;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Outcome>> {
        let operation = *self.operation.get_or_insert_with(|| Nonce(cx.rng.word()));
        let key = keys::manifest(&self.log.name);
        loop {
            self.step = match &mut self.step {
                Step::Load { not_before, call } => {
                    ready!(cx.sleep_until(*not_before));
                    let Some(loaded) = self.log.check_existing(ready!(cx.load::<Manifest>(call, &key))?)? else {
                        return Poll::Ready(Ok(Outcome::Lost(None)));
                    };
                    match self.plan(cx, loaded, operation)? {
                        Continue(step) => step,
                        Break(outcome) => return Poll::Ready(Ok(outcome)),
                    }
                }
                Step::Confirm(manifest, audit) => return audit.poll(cx).map_ok(|_| Outcome::Done(manifest.clone())),
                Step::Prepare(Versioned { document: manifest, version }) => {
                    let progress = self.closing.poll(cx)?;
                    if progress != Progress::Reload && self.goal.opens() && !manifest.is_chain() {
                        ready!(self.choice.poll(cx, manifest.settings, progress == Progress::Done))?;
                    }
                    if let Some(holder) = self.holder.as_mut().filter(|_| progress != Progress::Reload) {
                        holder.place = match (self.choice.made(), holder.lease()) {
                            (Some(NextEpoch::Bucket), Some(length)) => {
                                let since = *self.place_wanted_at.get_or_insert(cx.now);
                                Some(ready!(poll_place(cx, length, &self.log, since))?)
                            }
                            _ => None,
                        };
                    }
                    match progress {
                        Progress::Working => return Poll::Pending,
                        Progress::Done if self.closing.check_ending(manifest)? == Progress::Done => {
                            let ending = self.closing.ending();
                            let mut next = self.goal.apply(manifest.clone(), ending, self.choice.made(), operation);
                            next.time = next.time.max(self.closing.time);
                            next.grace_millis = self.waited.grace_millis(manifest, ending, self.closing.lease_left);
                            if self.goal.opens() && next.owner.is_some() {
                                next.holder = self.holder.clone();
                            }
                            self.has_sent_swap = true;
                            let call = cx.swap(key.clone(), Some(version.clone()), &mut next)?;
                            self.has_released_blindly |= matches!(self.goal, Goal::Release { .. }) && ending.is_none();
                            Step::Swap { call, next, closed: manifest.open.clone() }
                        }
                        Progress::Done | Progress::Reload => self.reload(cx),
                    }
                }
                Step::Swap { call, next, closed } => {
                    if ready!(cx.poll_swap(call))? {
                        closed.iter().for_each(|closed| announce_close(cx, &self.log, closed));
                        return Poll::Ready(Ok(Outcome::Done(next.clone())));
                    }
                    if next.is_chain() {
                        knock(cx, &key, self.backoff.tries() + 1);
                    }
                    self.contended_since = self.contended_since.min(cx.now);
                    if cx.sleep_for_timeout(self.contended_since).is_ready() {
                        let message = "others keep changing its manifest: stop competing writers, then retry";
                        return Poll::Ready(Err(ErrorKind::Unavailable.because(message)));
                    }
                    self.reload(cx)
                }
            };
        }
    }
}

/// One datagram is enough, because a member that misses it reads the manifest in the end.
fn announce_close(cx: &mut Context<'_>, log: &LogRef, closed: &OpenEpoch) {
    for member in &closed.members {
        cx.send(member, Stamp { log: log.id, epoch: closed.epoch }, Body::Closed(log.name.as_str()));
    }
}
