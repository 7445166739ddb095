//! How a writer comes to be handed to its application, and what becomes of one that is dropped.

use std::task::Poll;
use std::time::Duration;

use super::standby::{Standby, Vacancy};
use super::{Phase, When, Writer};
use crate::epoch::{Exit, RETRY_DELAY};
use crate::format::manifest::NextEpoch;
use crate::net::REJECTION_PATIENCE;
use crate::rules::Rule;
use crate::runtime::{Context, Event};
use crate::transition::{Goal, Transition, Waited};
use crate::{Epoch, Error, ErrorKind, Instant};

/// How long a new writer with a fallback waits for its nodes to join.
const JOIN_PATIENCE: Duration = Duration::from_secs(2);

/// A writer is handed out once a write quorum has joined its epoch, so that no commit waits for their look at the store.
#[derive(Debug)]
pub(super) enum Opening {
    Pending,
    /// Since then it has been waiting for its predecessor's lease to end, and for its own to begin.
    Joined(Instant),
    /// It gives the log up again before it says so.
    Failed(Error),
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Care {
    Kept,
    /// Its application has dropped it.
    Abandoned,
    /// Its handle is gone too, so the client removes it once it has finished.
    Orphaned,
}

impl Writer {
    pub(super) fn await_vacancy(&mut self, cx: &mut Context<'_>) -> Option<Phase> {
        if self.is_closing {
            return Some(Phase::Between { not_before: cx.now, patience_until: cx.now, next: None });
        }
        let (take_over, epoch, waited) = match (&mut self.phase, self.claim.when) {
            (Phase::StandingBy(standby), _) => match standby.poll(cx, &self.claim, self.owner) {
                Poll::Pending => return None,
                Poll::Ready(Ok(Vacancy::Free)) => (false, self.claim.epoch, Waited::Nothing),
                Poll::Ready(Ok(Vacancy::Silent(epoch, waited))) => {
                    (true, Some(epoch).filter(|_| Rule::TakeoverIsConditional.holds()), waited)
                }
                Poll::Ready(Err(error)) => {
                    cx.notify();
                    return Some(Phase::Finished(Err(error)));
                }
            },
            (_, When::Vacant) => return Some(Phase::StandingBy(Box::new(Standby::new(self.log.clone(), cx.now)))),
            (_, when) => (when == When::Now, self.claim.epoch, Waited::Nothing),
        };
        let goal = Goal::Open { owner: self.owner, take_over, term: self.claim.term };
        Some(Phase::Opening(
            Transition::new(self.log.clone(), goal).only_after(epoch).by(self.claim.holder.clone(), waited),
        ))
    }

    /// Whether it is a standby that another has beaten, or that has met an outage.
    pub(super) fn goes_on_standing_by(&self, error: &Error) -> bool {
        let may_pass = error.kind == ErrorKind::Conflict || error.is_outage();
        may_pass && self.claim.when == When::Vacant && matches!(self.phase, Phase::Opening(_))
    }

    pub(super) fn stand_by_again(&mut self, cx: &mut Context<'_>, error: Error) -> Phase {
        let is_beaten = error.kind == ErrorKind::Conflict;
        if !is_beaten {
            cx.report(Event::TakeoverFailed { log: self.log.name.clone(), error });
        }
        // The manifest has moved on, so no swap of ours can land any more.
        self.may_own &= !is_beaten;
        if let Some(tenure) = &mut self.tenure {
            let _ = tenure.poll_end(cx);
        }
        let start_at = if is_beaten { cx.now } else { cx.now + RETRY_DELAY };
        Phase::StandingBy(Box::new(Standby::after_opening(self.log.clone(), start_at)))
    }

    /// Notes that a quorum has joined, or has a new writer give the log up again.
    pub(super) fn await_quorum(&mut self, cx: &mut Context<'_>) -> Option<Exit> {
        let (Opening::Pending, Phase::Quorum(replication)) = (&self.opening, &self.phase) else { return None };
        if replication.has_quorum() {
            self.note_joined(cx);
            return None;
        }
        // A refusal may end by itself, such as when a new key is on its way.
        let obstacle =
            replication.obstacle(cx).filter(|_| cx.sleep_until(self.progress_at + REJECTION_PATIENCE).is_ready());
        let is_late = cx.sleep_for_timeout(self.progress_at).is_ready();
        if obstacle.is_none()
            && self.tail.guarded_size_max.is_some()
            && (is_late || cx.sleep_until(self.opened_at + JOIN_PATIENCE).is_ready())
        {
            return Some(Exit::Move(NextEpoch::Bucket));
        }
        if obstacle.is_some() || is_late {
            let error =
                obstacle.or_else(|| replication.obstacle(cx)).unwrap_or_else(|| replication.explain(cx, &self.tail));
            self.opening = Opening::Failed(error);
            self.is_closing = true;
        }
        None
    }

    pub(super) fn note_joined(&mut self, cx: &mut Context<'_>) {
        if matches!(self.opening, Opening::Pending) {
            self.opening = Opening::Joined(cx.now);
            self.hand_out(cx);
        }
    }

    #[inline]
    pub(super) fn hand_out(&mut self, cx: &mut Context<'_>) {
        let Opening::Joined(since) = self.opening else { return };
        // A lease that is slow to begin holds up reads, but need not hold up appends for long.
        let lapsed = self.tenure.as_ref().filter(|tenure| !tenure.is_valid);
        let lease_at = lapsed.map_or(since, |tenure| since + tenure.length.min(cx.settings.timeout));
        if !self.is_finished() && cx.sleep_until(self.grace_until.max(lease_at)).is_ready() {
            self.opening = Opening::Done;
            cx.notify();
        }
    }

    /// Has a standby fail, unless it has been handed out. If it may have become the owner, it gives the log up first.
    pub fn withdraw(&mut self, cx: &mut Context<'_>) {
        if self.is_finished() || !matches!(self.opening, Opening::Pending | Opening::Joined(_)) {
            return;
        }
        let error = ErrorKind::Unavailable.because("the standby has given up");
        self.opening = Opening::Failed(error.clone());
        if self.may_own { self.close(cx) } else { self.enter(cx, Phase::Finished(Err(error))) }
    }

    /// Its application has dropped it, perhaps before it got it. No standby would ever take a log from a writer whose
    /// client keeps the lease alive for others, nor from one that has only queued. So those give it up, without waiting
    /// for what is not committed.
    pub fn abandon(&mut self, cx: &mut Context<'_>, was_received: bool) {
        if !self.may_own || self.tenure.is_none() && (was_received || self.claim.when != When::Vacant) {
            return self.publish(cx);
        }
        self.lease().into_iter().for_each(|length| cx.leases.join(length, self.log.id, cx.task, cx.rng));
        self.care = Care::Abandoned;
        self.has_given_up = true;
        self.may_close_again = self.is_finished();
        self.close(cx);
    }

    /// The handle is being given back. Returns whether the writer must stay all the same.
    pub(crate) fn outlive_handle(&mut self) -> bool {
        let stays = self.care != Care::Kept && !self.is_finished();
        if stays {
            self.care = Care::Orphaned;
        }
        stays
    }

    pub(crate) fn is_spent(&self) -> bool {
        self.care == Care::Orphaned && self.is_finished()
    }

    /// A writer that has finished keeps no lease alive.
    pub(super) fn finish(&mut self, cx: &mut Context<'_>) {
        if self.care != Care::Kept && self.may_own && self.epoch() == Epoch(0) {
            // The swap that was to open the log has had no answer.
            self.phase = Phase::Between { not_before: cx.now, patience_until: cx.now, next: None };
            return;
        }
        if let Some(length) = self.lease() {
            cx.leases.leave(length, self.log.id, cx.task);
            cx.wake_keeper();
        }
        cx.woken.extend((self.care == Care::Orphaned).then_some(cx.task));
    }
}
