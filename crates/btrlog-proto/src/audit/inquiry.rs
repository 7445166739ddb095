//! Asking the registered nodes which epoch of a log they hold.

use std::task::{Poll, ready};
use std::time::Duration;

use crate::format::keys::LogRef;
use crate::format::manifest::Member;
use crate::format::record::Stamp;
use crate::runtime::{Call, Context};
use crate::wire::{Body, Held, Refusal};
use crate::{Backoff, Epoch, Instant, Result};

/// A closed log needs no nodes, so those that are down must not hold its users up for long.
const BRIEF_PATIENCE: Duration = Duration::from_millis(100);
/// How long a brief inquiry waits for the rest, once most have answered.
const LATECOMER_PATIENCE: Duration = Duration::from_millis(10);
/// A brief inquiry asks no more, so that its cost does not grow with the cluster.
const BRIEF_NODES_MAX: usize = 64;
const THOROUGH_PATIENCE: Duration = Duration::from_secs(3);
const RETRY_FIRST: Duration = Duration::from_millis(10);
const RETRY_LONGEST: Duration = Duration::from_millis(200);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Silent,
    Nothing,
    /// It holds nothing, but has forgotten logs since its store was as it is now.
    StoreIsBehind,
    Held(Held),
}

#[derive(Debug)]
pub(crate) struct Inquiry {
    log: LogRef,
    is_thorough: bool,
    load: Option<Call>,
    /// With the time at which to stop waiting.
    asking: Option<(Vec<(Member, Answer)>, Instant)>,
    ask_at: Instant,
    backoff: Backoff,
}

impl Inquiry {
    pub fn brief(log: LogRef) -> Inquiry {
        Inquiry { log, is_thorough: false, load: None, asking: None, ask_at: Instant(0), backoff: Backoff::default() }
    }

    /// Asks every node, waits for those that are slow, and fails if the nodes refuse the key.
    pub fn thorough(log: LogRef) -> Inquiry {
        Inquiry { is_thorough: true, ..Inquiry::brief(log) }
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Vec<(Member, Answer)>>> {
        let (answers, deadline) = match &mut self.asking {
            Some(asking) => asking,
            None => {
                let registry = ready!(cx.any_recent_registry(&mut self.load))?;
                let (count, patience) = if self.is_thorough {
                    registry.check_keys(cx.contacts.keys())?;
                    (usize::MAX, THOROUGH_PATIENCE.min(cx.settings.timeout))
                } else {
                    (BRIEF_NODES_MAX, BRIEF_PATIENCE)
                };
                let answers = registry.nodes.into_iter().take(count).map(|node| (node.member, Answer::Silent));
                self.asking.insert((answers.collect(), cx.now + patience))
            }
        };
        let stamp = Stamp { log: self.log.id, epoch: Epoch(0) };
        if let Some(reply) = cx.take_reply(stamp).filter(|reply| reply.is_genuine)
            && let Some((_, answer)) = answers.iter_mut().find(|(member, _)| member.id == reply.node)
        {
            match reply.body {
                Body::Held(held) if held.assignment.name == self.log.name => *answer = Answer::Held(held),
                Body::Refused(Refusal::Unknown) => *answer = Answer::Nothing,
                Body::Refused(Refusal::Foreign) => *answer = Answer::StoreIsBehind,
                _ => {}
            }
        }
        let silent = || answers.iter().filter(|(_, answer)| *answer == Answer::Silent).map(|(member, _)| member);
        if !self.is_thorough && 2 * silent().count() < answers.len() {
            *deadline = (*deadline).min(cx.now + LATECOMER_PATIENCE);
        }
        // A node that was down may be back, so it has until others have answered.
        let is_awaited = |member: &Member| !cx.contacts.is_down(cx.now, member.id);
        let is_over = !silent().any(is_awaited) && (silent().count() < answers.len() || answers.is_empty());
        if is_over || cx.sleep_until(*deadline).is_ready() {
            return Poll::Ready(Ok(answers.clone()));
        }
        if cx.sleep_until(self.ask_at).is_ready() {
            silent().for_each(|member| cx.send(member, stamp, Body::Inquire(self.log.name.as_str())));
            self.ask_at = cx.now + self.backoff.next(RETRY_FIRST, RETRY_LONGEST, cx.rng);
            cx.wake_at(self.ask_at);
        }
        Poll::Pending
    }
}
