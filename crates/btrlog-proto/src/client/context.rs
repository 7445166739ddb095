//! What a task can see and do while it is being stepped.

use std::task::Poll;

use super::calls::Calls;
use super::events::{Event, Events};
use super::{Contacts, Counters, Settings, TaskId};
use crate::format::manifest::Member;
use crate::format::record::Stamp;
use crate::wire::{Body, Frame};
use crate::{Instant, NodeId, Pool, Rng};

#[derive(Debug)]
pub(super) struct Shared {
    pub settings: Settings,
    pub rng: Rng,
    pub contacts: Contacts,
    pub calls: Calls,
    pub pool: Pool,
    pub counters: Counters,
    pub events: Events,
}

#[derive(Debug)]
pub(crate) struct Reply<'a> {
    pub node: NodeId,
    /// False if it comes from a node that once had this id, and may have forgotten things since.
    pub is_genuine: bool,
    pub stamp: Stamp,
    pub body: Body<'a>,
}

#[derive(Debug)]
pub struct Context<'a> {
    pub(crate) now: Instant,
    pub(crate) task: TaskId,
    pub(crate) settings: &'a Settings,
    pub(crate) rng: &'a mut Rng,
    pub(crate) contacts: &'a mut Contacts,
    pub(crate) pool: &'a mut Pool,
    pub(crate) counters: &'a mut Counters,
    pub(super) calls: &'a mut Calls,
    /// The task has sent the store a write that may have taken effect.
    pub(crate) has_written: &'a mut bool,
    events: &'a mut Events,
    reply: Option<Reply<'a>>,
    wake_at: Instant,
    has_news: bool,
}

impl<'a> Context<'a> {
    pub(super) fn new(
        now: Instant,
        task: TaskId,
        shared: &'a mut Shared,
        has_written: &'a mut bool,
        reply: Option<Reply<'a>>,
    ) -> Context<'a> {
        let Shared { settings, rng, contacts, calls, pool, counters, events } = shared;
        Context {
            now,
            task,
            settings,
            rng,
            contacts,
            pool,
            counters,
            calls,
            has_written,
            events,
            reply,
            wake_at: Instant::NEVER,
            has_news: false,
        }
    }

    pub(super) fn finish(self) -> (Instant, bool) {
        (self.wake_at, self.has_news)
    }

    pub fn now(&self) -> Instant {
        self.now
    }

    /// The reply that caused this step, if it is about `stamp`. One that nobody takes is lost, as datagrams may be.
    pub(crate) fn take_reply(&mut self, stamp: Stamp) -> Option<Reply<'a>> {
        self.reply.take_if(|reply| reply.stamp == stamp)
    }

    /// Sends a request once. Whoever needs the answer sends it again.
    pub(crate) fn send(&mut self, to: &Member, stamp: Stamp, body: Body<'_>) {
        self.contacts.send(self.now, to, &Frame { task: self.task.0, stamp, body });
    }

    /// Whether `at` has come. If not, the task is stepped again then; each step must ask anew.
    pub(crate) fn reached(&mut self, at: Instant) -> bool {
        if at > self.now {
            self.wake_at = self.wake_at.min(at);
        }
        at <= self.now
    }

    pub(crate) fn sleep_until(&mut self, at: Instant) -> Poll<()> {
        if self.reached(at) { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Whether the user's timeout has passed since `progress_at`.
    pub(crate) fn timed_out(&mut self, progress_at: Instant) -> bool {
        self.reached(progress_at + self.settings.timeout)
    }

    pub(crate) fn report(&mut self, event: Event) {
        self.events.push(event);
    }

    /// Tells the task's owner to look at it again.
    pub(crate) fn notify(&mut self) {
        self.has_news = true;
    }
}
