//! How a writer goes from one phase to the next.

use std::task::Poll;
use std::time::Duration;

use super::{Care, Opening, Phase, Writer};
use crate::audit::outdated;
use crate::bucket::Pipeline;
use crate::chain::Chaining;
use crate::epoch::{Exit, RETRY_DELAY, fenced_by_deletion};
use crate::format::manifest::{EpochKind, Manifest};
use crate::format::settings::Mode;

use crate::quorum::Replication;
use crate::rules::Rule;
use crate::runtime::{Context, Event, Machine, deleted, transfer_time};
use crate::transition::{Goal, Outcome, Transition, Waited};
use crate::{Epoch, Error, ErrorKind, Lsn, Nonce, Result};

/// After a seal, how long to leave the manifest to whoever sealed, so that a takeover is not fought.
const SEAL_PATIENCE: Duration = Duration::from_secs(2);

/// How long a log that has fallen back stays off the nodes. It doubles while they keep failing it soon after.
const RETURN_FIRST: Duration = Duration::from_secs(1);
const RETURN_LONGEST: Duration = Duration::from_secs(30);

impl Writer {
    /// Ready once closing should end the epoch, either because all is committed or because waiting has failed.
    fn poll_release(&self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.is_closing {
            return Poll::Pending;
        }
        let is_due = !self.tail.has_pending() || self.has_given_up || self.obstacle(cx).is_some();
        if is_due { Poll::Ready(()) } else { cx.sleep_for_timeout(self.progress_at) }
    }

    /// The next phase, or `None` to wait in this one.
    pub(super) fn advance(&mut self, cx: &mut Context<'_>) -> Option<Phase> {
        let before = (self.tail.commit, self.tail.floor);
        match &mut self.phase {
            Phase::New | Phase::StandingBy(_) => self.await_vacancy(cx),
            Phase::Opening(transition) | Phase::Changing(transition) => {
                let polled = transition.poll(cx);
                self.may_own |= transition.has_sent_swap();
                let Poll::Ready(outcome) = polled else { return None };
                let is_release = matches!(transition.goal(), Goal::Release { .. });
                if transition.has_walked() && matches!(outcome, Ok(Outcome::Done(_))) {
                    self.tidier.request();
                }
                Some(self.conclude(cx, outcome, is_release))
            }
            Phase::Quorum(replication) => {
                let reach = self.tail.reach;
                replication.has_lease = self.tenure.as_mut().map(|tenure| tenure.hear(cx));
                let exit = replication.poll(cx, &mut self.tail, self.progress_at);
                let exit = exit.or_else(|| {
                    let tenure = self.tenure.as_mut()?;
                    (!tenure.poll(cx, |node| replication.has_joined(node))).then_some(Exit::Sealed)
                });
                // A large batch may take longer than the timeout, as under a tenant's limit.
                if self.tail.reach > reach {
                    self.progress_at = cx.now;
                }
                let awaits_archive = self.is_closing && replication.poll_archived(cx, &self.tail).is_pending();
                let exit = exit.or_else(|| self.await_quorum(cx));
                self.note_progress(cx, before);
                if self.tail.has_pending() && self.poll_release(cx).is_ready() {
                    (self.has_given_up, self.setback) = (true, self.check_patience(cx, self.progress_at).err());
                }
                self.leave_epoch(cx, exit, !awaits_archive)
            }
            Phase::Bucket(pipeline) => {
                let exit = pipeline.poll(cx, &mut self.tail, &mut self.tidier);
                self.tail.slot = Some(pipeline.confirmed_slots());
                let exit = exit.or_else(|| {
                    let tenure = self.tenure.as_mut()?;
                    tenure.hear(cx);
                    (!tenure.poll(cx, |_| false)).then_some(Exit::Sealed)
                });
                self.note_progress(cx, before);
                self.leave_epoch(cx, exit, true)
            }
            Phase::Chain(chaining) => {
                let outcome = chaining.poll(cx, &mut self.tail);
                let is_idle = chaining.appender.is_idle();
                self.note_progress(cx, before);
                let outcome = match outcome {
                    Ok(()) if self.poll_release(cx).is_pending() => return None,
                    // No later call can find out.
                    Ok(()) if self.tail.has_pending() => self.check_patience(cx, self.progress_at).map_err(ended),
                    Ok(()) if is_idle => return Some(self.tidy()),
                    Ok(()) => return None,
                    Err(error) => Err(error),
                };
                cx.notify();
                Some(Phase::Finished(outcome))
            }
            Phase::Tidying => {
                let has_ended = self.tenure.as_mut().is_none_or(|tenure| tenure.poll_end(cx).is_ready());
                (self.tidier.poll(cx) && has_ended).then(|| {
                    cx.notify();
                    Phase::Finished(Ok(()))
                })
            }
            Phase::Between { not_before, patience_until, next } => {
                let has_reason = self.is_closing || self.tail.has_pending() || self.tail.is_guarding();
                // A lease needs an open epoch.
                if !(has_reason || self.tenure.is_some() || next.is_some()) || cx.sleep_until(*not_before).is_pending()
                {
                    return None;
                }
                let patience_until = *patience_until;
                let next = next.take();
                let owner = self.owner;
                let epoch = self.epoch();
                let goal = if self.poll_release(cx).is_ready() {
                    Goal::Release { owner }
                } else {
                    Goal::Resume { owner, epoch }
                };
                let transition = Transition::new(self.log.clone(), goal).deferring_until(patience_until).on(next);
                let transition = transition.after(epoch, self.tail.nonce, self.tail.commit);
                let waited = if cx.now >= self.grace_until && epoch > Epoch(0) { Waited::All } else { Waited::Nothing };
                let transition = transition.by(self.claim.holder.clone().filter(|_| goal.opens()), waited);
                Some(Phase::Changing(transition.knowing(self.tail.own_ending())))
            }
            Phase::Finished(_) => None,
        }
    }

    pub(super) fn enter(&mut self, cx: &mut Context<'_>, phase: Phase) {
        self.phase = phase;
        if let Some(tenure) =
            self.tenure.as_mut().filter(|_| !matches!(self.phase, Phase::Quorum(_) | Phase::Bucket(_)))
        {
            tenure.leave_epoch();
        }
        if self.is_finished() {
            self.finish(cx);
        }
    }

    /// The last step of a clean close.
    fn tidy(&mut self) -> Phase {
        self.tidier.request_expiry(self.retention);
        Phase::Tidying
    }

    fn note_progress(&mut self, cx: &mut Context<'_>, (commit, floor): (Lsn, Lsn)) {
        if self.tail.commit > commit {
            self.progress_at = cx.now;
        }
        if self.tail.commit > commit || (self.tail.floor > floor && self.tail.guarded_size_max.is_some()) {
            cx.notify();
        }
    }

    fn leave_epoch(&mut self, cx: &mut Context<'_>, exit: Option<Exit>, may_release: bool) -> Option<Phase> {
        // It has been fenced at once, or is about to be. Its first append finds out, as it would a moment later.
        if matches!(exit, Some(Exit::Sealed)) {
            self.note_joined(cx);
        }
        let (patience, next) = match exit {
            // Whoever walks the slots has to download and upload them, and starts again if this writer goes on.
            Some(Exit::Sealed) if self.tail.slot.is_some() => {
                (SEAL_PATIENCE + transfer_time(self.tail.unarchived_size()).min(cx.settings.timeout / 2), None)
            }
            Some(Exit::Sealed) => (SEAL_PATIENCE, None),
            Some(Exit::Move(next)) => (Duration::ZERO, Some(next)),
            Some(Exit::Fatal(error)) => {
                cx.notify();
                return Some(Phase::Finished(Err(error)));
            }
            None if may_release && self.poll_release(cx).is_ready() => (Duration::ZERO, None),
            None => return None,
        };
        Some(Phase::Between { not_before: cx.now, patience_until: cx.now + patience, next })
    }

    fn begin_epoch(&mut self, cx: &mut Context<'_>, manifest: Manifest) -> Phase {
        let first = manifest.end();
        let settings = manifest.settings;
        if self.epoch() != Epoch(0) && !(self.tail.commit + 1..=self.tail.next).contains(&first) {
            return Phase::Finished(Err(outdated("its manifest contradicts what this writer appended")));
        }
        self.report_members(cx, &manifest);
        if self.epoch() == Epoch(0) && Rule::LeaseIsWaitedOut.holds() {
            self.grace_until = cx.now + manifest.grace();
        }
        self.may_own = true;
        if let Some(tenure) = &mut self.tenure {
            tenure.begin_epoch(cx, &self.log, &manifest);
        }

        if first > self.tail.commit + 1 || self.epoch() == Epoch(0) {
            self.progress_at = cx.now;
        }
        self.setback = None;
        self.tail.begin_epoch(manifest.epoch, first, settings.segment_size);
        self.tail.nonce = manifest.open.as_ref().map_or(Nonce(0), |open| open.nonce);
        self.tail.slot = None;
        self.tail.time = self.tail.time.max(manifest.inherited_time());
        self.retention = settings.retention;
        // This is room for a segment to fill while the last is being archived.
        let guarded_size_max = cx.settings.tail_size.max(2 * settings.segment_size as usize);
        self.tail.guarded_size_max = settings.falls_back.then_some(guarded_size_max);
        let last_epoch_age = cx.now.since(std::mem::replace(&mut self.opened_at, cx.now));
        match manifest.epoch_kind() {
            EpochKind::Quorum(open) => Phase::Quorum(Replication::new(cx, &self.log, open.clone(), settings)),
            EpochKind::Bucket { floor } => {
                self.note_joined(cx);
                self.tail.slot = Some(floor.slot);
                self.tail.guarded_size_max = Some(guarded_size_max);
                if last_epoch_age > RETURN_LONGEST {
                    self.return_backoff.reset();
                }
                let search_at = cx.now + self.return_backoff.next(RETURN_FIRST, RETURN_LONGEST, cx.rng);
                Phase::Bucket(Box::new(Pipeline::new(&self.log, first, settings, search_at)))
            }
            EpochKind::Chain => {
                self.note_joined(cx);
                Phase::Chain(Box::new(Chaining::new(self.log.clone())))
            }
            EpochKind::Closed => unreachable!("a transition that opens the log ends only once an epoch is open"),
        }
    }

    fn report_members(&mut self, cx: &mut Context<'_>, manifest: &Manifest) {
        let Some(open) = &manifest.open else { return };
        let mut ids: Vec<_> = open.members.iter().map(|member| member.id).collect();
        ids.sort_unstable();
        let log = self.log.name.clone();
        let epoch = open.epoch;
        let is_first = self.epoch() == Epoch(0);
        let has_changed = std::mem::replace(&mut self.members, ids) != self.members;
        let is_on_bucket = matches!(manifest.epoch_kind(), EpochKind::Bucket { .. });
        if is_on_bucket && manifest.settings.mode == Mode::Quorum && (has_changed || is_first) {
            cx.report(Event::FellBack { log, epoch });
        } else if has_changed && !is_first {
            cx.report(Event::MembersChanged { log, epoch, members: open.members.clone() });
        }
    }

    fn conclude(&mut self, cx: &mut Context<'_>, outcome: Result<Outcome>, is_release: bool) -> Phase {
        let is_first = matches!(self.opening, Opening::Pending);
        self.has_released = is_release && matches!(outcome, Ok(Outcome::Done(_)));
        self.may_own &= !self.has_released && !matches!(outcome, Ok(Outcome::Lost(_)));
        cx.notify();
        match outcome {
            Ok(Outcome::Done(manifest)) if is_release => match self.settle(&manifest) {
                None => self.tidy(),
                Some(outcome) => {
                    let kind = self.setback.as_ref().map(|setback| setback.kind).filter(|kind| kind.is_refusal());
                    let message = format!("closed before all was committed; {outcome}");
                    Phase::Finished(Err(kind.unwrap_or(ErrorKind::Fenced).because(message)))
                }
            },
            Ok(Outcome::Done(manifest)) => self.begin_epoch(cx, manifest),
            Ok(Outcome::Lost(None)) if is_first => Phase::Finished(Err(deleted())),
            Ok(Outcome::Lost(manifest)) => Phase::Finished(Err(match manifest {
                Some(manifest) => {
                    let outcome = self.settle(&manifest).unwrap_or_else(|| "all of its records are committed".into());
                    let message = format!("this writer was fenced, and {outcome}; take the log over to write again");
                    ErrorKind::Fenced.because(message)
                }
                None => fenced_by_deletion(),
            })),
            Err(error) if self.goes_on_standing_by(&error) => self.stand_by_again(cx, error),
            // Its lease may stay alive until this succeeds. With a damaged manifest, no standby could take over anyway.
            Err(error) if is_release && self.care != Care::Kept && error.kind != ErrorKind::Corrupt => {
                let delay = if error.is_outage() { RETRY_DELAY } else { 10 * RETRY_DELAY };
                Phase::Between { not_before: cx.now + delay, patience_until: cx.now, next: None }
            }
            Err(error) if is_first || is_release => {
                // Nobody is left to try again.
                self.may_own &= !(is_release && self.care != Care::Kept);
                self.may_close_again = is_release;
                Phase::Finished(Err(error))
            }
            Err(error) => {
                self.setback = Some(error);
                Phase::Between { not_before: cx.now + RETRY_DELAY, patience_until: cx.now, next: None }
            }
        }
    }

    /// Commits what the manifest says survived this writer's last epoch, and describes the fate of the rest.
    fn settle(&mut self, manifest: &Manifest) -> Option<String> {
        let ending = manifest.closed_epoch(self.epoch()).map(|closed| closed.ending);
        if let Some(ending) = ending {
            self.tail.commit_through(ending.end.min(self.tail.next - 1));
        }
        let first = self.tail.commit + 1;
        match ending {
            Some(ending) if ending.end < self.tail.commit => {
                Some(format!("a forced close lost its records from LSN {} on", ending.end + 1))
            }
            _ if !self.tail.has_pending() => None,
            Some(_) => Some(format!("its records from LSN {first} on are not in the log")),
            None => Some(format!("the outcome of its records from LSN {first} on is unknown")),
        }
    }
}

/// Rewords the error of a writer that has stopped for good, so that nobody calls it again in vain.
fn ended(error: Error) -> Error {
    if error.kind == ErrorKind::Unavailable {
        error.with_kind(ErrorKind::Fenced).within("this writer has closed")
    } else {
        error
    }
}
