//! Asking an epoch's members how long its writer has been silent. They also push the news that the epoch is closed.

use std::time::Duration;

use crate::audit::outdated;
use crate::format::keys::LogRef;
use crate::format::manifest::OpenEpoch;
use crate::format::record::Stamp;
use crate::net::{REJECTION_PATIENCE, denied};
use crate::rules::Rule;
use crate::runtime::Context;
use crate::wire::{Body, Fetch, Refusal, Watch};
use crate::{Instant, Lsn, Result};

/// This is often enough to keep the nodes' watch alive.
const INTERVAL_MAX: Duration = Duration::from_millis(500);
/// Standbys ask at different moments, up to this far apart, so that one is usually done before the next begins.
const JITTER_MAX: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sighting {
    Nothing,
    /// A member has left the epoch.
    Closed,
    /// A read quorum has not heard the writer for its lease's length, so it has no write quorum either.
    Silent,
}

#[derive(Clone, Copy, Debug)]
enum Answer {
    /// When it came, and how long the writer had been silent by then.
    Silence(Instant, Duration),
    RefusedSince(Instant),
}

#[derive(Debug)]
pub(crate) struct NodeWatch {
    log: LogRef,
    open: OpenEpoch,
    lease: Option<Duration>,
    answers: Vec<Option<Answer>>,
    asked_at: Option<Instant>,
    /// When a read quorum last answered, or the watch began. `None` if the first answer may be the end of an outage.
    heard_at: Option<Instant>,
    /// The writer gets until then to come back from an outage that it has shared with us.
    not_before: Instant,
    jitter: Duration,
}

impl NodeWatch {
    pub fn new(cx: &mut Context<'_>, log: LogRef, open: OpenEpoch, lease: Option<Duration>) -> NodeWatch {
        let jitter = cx.rng.duration_below(lease.map_or(JITTER_MAX, |length| JITTER_MAX.min(length / 20)));
        let answers = vec![None; open.members.len()];
        NodeWatch { log, open, lease, answers, asked_at: None, heard_at: Some(cx.now), not_before: cx.now, jitter }
    }

    pub fn assume_outage(&mut self) {
        self.heard_at = None;
    }

    fn interval(&self) -> Duration {
        self.lease.map_or(INTERVAL_MAX, |length| INTERVAL_MAX.min(length / 4))
    }

    fn stamp(&self) -> Stamp {
        Stamp { log: self.log.id, epoch: self.open.epoch }
    }

    /// A member that has not joined the epoch counts as not having heard the writer from `since` on.
    pub fn poll(&mut self, cx: &mut Context<'_>, since: Instant) -> Result<Sighting> {
        let has_left = self.hear(cx, since)?;
        cx.contacts.check_welcome(cx.now, self.open.members.iter(), REJECTION_PATIENCE)?;
        self.check_refusals(cx)?;
        let mut ask_at = self.asked_at.map_or(cx.now, |at| at + self.interval());
        if let Some((length, (answered_at, silence))) = self.lease.zip(self.silence(cx.now)) {
            if self.heard_at.is_none_or(|at| answered_at.since(at) > length / 2) && Rule::OutageIsNotSilence.holds() {
                self.not_before = cx.now + length / 2;
            }
            self.heard_at = self.heard_at.max(Some(answered_at));
            if silence >= length && answered_at >= self.not_before {
                return Ok(Sighting::Silent);
            }
            // The nodes round down to a millisecond.
            let due_at = (answered_at + length.saturating_sub(silence)).max(self.not_before) + Duration::from_millis(1);
            if self.asked_at < Some(due_at + self.jitter) {
                ask_at = ask_at.min(due_at + self.jitter);
            }
        }
        if cx.sleep_until(ask_at).is_ready() {
            self.ask(cx);
        }
        Ok(if has_left { Sighting::Closed } else { Sighting::Nothing })
    }

    /// Returns whether a member has refused the epoch for the first time.
    fn hear(&mut self, cx: &mut Context<'_>, since: Instant) -> Result<bool> {
        let Some(reply) = cx.take_reply(self.stamp()).filter(|reply| reply.is_genuine) else { return Ok(false) };
        let Some(index) = self.open.members.iter().position(|member| member.id == reply.node) else { return Ok(false) };
        let answer = &mut self.answers[index];
        *answer = Some(match reply.body {
            Body::Summary { holdings, .. } => Answer::Silence(cx.now, holdings.silence),
            Body::Refused(Refusal::Unknown) => Answer::Silence(cx.now, cx.now.since(since)),
            Body::Refused(Refusal::Denied) => return Err(denied()),
            Body::Refused(_) if !matches!(answer, Some(Answer::RefusedSince(_))) => Answer::RefusedSince(cx.now),
            _ => return Ok(false),
        });
        Ok(matches!(answer, Some(Answer::RefusedSince(_))))
    }

    /// Fails if the manifest still shows an epoch that too many members have refused for long.
    fn check_refusals(&self, cx: &Context<'_>) -> Result<()> {
        let is_old = |answer: &&Option<Answer>| matches!(answer, Some(Answer::RefusedSince(since)) if cx.now.since(*since) > cx.settings.timeout);
        match self.answers.iter().filter(is_old).count() < self.open.write_quorum {
            true => Ok(()),
            false => Err(outdated("its nodes know another history of it than its manifest has")),
        }
    }

    /// The silence that a read quorum of recent answers shows, and when the answer that decides it came.
    fn silence(&self, now: Instant) -> Option<(Instant, Duration)> {
        let recent = self.answers.iter().filter_map(|answer| match *answer {
            Some(Answer::Silence(at, silence)) if now.since(at) <= self.interval() => Some((at, silence)),
            _ => None,
        });
        let mut recent: Vec<_> = recent.collect();
        recent.sort_unstable_by_key(|&(_, silence)| std::cmp::Reverse(silence));
        recent.get(if Rule::SilenceNeedsQuorum.holds() { self.open.read_quorum() - 1 } else { 0 }).copied()
    }

    fn ask(&mut self, cx: &mut Context<'_>) {
        // No commit is news to a watch from the last LSN on.
        let fetch = Fetch { serial: 0, from: Lsn::MAX - 1, offset: 0, through: Lsn(0), size_max: 0 };
        let (name, nonce) = (self.log.name.as_str(), self.open.nonce);
        for member in &self.open.members {
            cx.send(member, self.stamp(), Body::Read { name, nonce, fetch, watch: Watch::News });
        }
        self.asked_at = Some(cx.now);
        cx.wake_at(cx.now + self.interval());
    }
}
