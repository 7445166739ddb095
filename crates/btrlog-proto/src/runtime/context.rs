//! What a task can see and do while it is being stepped.

use std::task::Poll;

use super::calls::Calls;
use super::events::{Event, Events};
use super::{Counters, Leases, Settings};
use crate::format::manifest::Member;
use crate::format::record::Stamp;
use crate::net::Contacts;
use crate::wire::{Body, Frame};
use crate::{Instant, NodeId, Pool, Rng, TaskId, Time};

#[derive(Debug)]
pub(crate) struct Shared {
    pub settings: Settings,
    pub rng: Rng,
    pub contacts: Contacts,
    pub calls: Calls,
    pub pool: Pool,
    pub counters: Counters,
    pub events: Events,
    pub writer_count: usize,
    pub leases: Leases,
    /// Tasks that another has asked to be stepped.
    pub woken: Vec<TaskId>,
    /// The last reading of the calendar clock, and when it was taken.
    pub clock: (Instant, Time),
}

impl Shared {
    pub fn new(settings: Settings, rng: Rng) -> Shared {
        Shared {
            contacts: Contacts::new(settings.datagram_size_max),
            settings,
            rng,
            calls: Calls::default(),
            pool: Pool::default(),
            counters: Counters::default(),
            events: Events::default(),
            writer_count: 0,
            leases: Leases::default(),
            woken: Vec::new(),
            clock: (Instant(0), Time::FIRST),
        }
    }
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
    pub(crate) leases: &'a mut Leases,
    pub(crate) woken: &'a mut Vec<TaskId>,
    /// How many of the client's tasks are writers.
    pub(crate) writer_count: usize,
    /// The task has sent the store a write that may have taken effect.
    pub(crate) has_written: &'a mut bool,
    clock: &'a (Instant, Time),
    events: &'a mut Events,
    reply: Option<Reply<'a>>,
    wake_at: Instant,
    has_news: bool,
}

impl<'a> Context<'a> {
    pub(crate) fn new(
        now: Instant,
        task: TaskId,
        shared: &'a mut Shared,
        has_written: &'a mut bool,
        reply: Option<Reply<'a>>,
    ) -> Context<'a> {
        let Shared { settings, rng, contacts, calls, pool, counters, events, writer_count, leases, woken, clock } =
            shared;
        Context {
            leases,
            woken,
            clock,
            writer_count: *writer_count,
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

    pub(crate) fn finish(self) -> (Instant, bool) {
        (self.wake_at, self.has_news)
    }

    pub fn now(&self) -> Instant {
        self.now
    }

    /// What the calendar clock says now.
    #[inline]
    pub fn clock(&self) -> Time {
        let (read_at, time) = *self.clock;
        Time(time.0.saturating_add(self.now.0.saturating_sub(read_at.0) / 1000))
    }

    /// The reply that caused this step, if it is about `stamp`. One that nobody takes is lost, as datagrams may be.
    pub(crate) fn take_reply(&mut self, stamp: Stamp) -> Option<Reply<'a>> {
        self.reply.take_if(|reply| reply.stamp == stamp)
    }

    #[inline]
    pub(crate) fn reply_is(&self, is_wanted: impl FnOnce(&Body<'_>) -> bool) -> bool {
        self.reply.as_ref().is_some_and(|reply| is_wanted(&reply.body))
    }

    /// Has the task that renews the leases look at them again.
    pub(crate) fn wake_keeper(&mut self) {
        self.woken.extend(self.leases.keeper);
    }

    /// Sends a request once. Whoever needs the answer sends it again.
    pub(crate) fn send(&mut self, to: &Member, stamp: Stamp, body: Body<'_>) {
        self.contacts.send(self.now, to, &Frame { task: self.task.0, stamp, body });
    }

    /// Has the task stepped again at `at`, if that is still to come. Each step must ask anew.
    pub(crate) fn wake_at(&mut self, at: Instant) {
        if at > self.now {
            self.wake_at = self.wake_at.min(at);
        }
    }

    pub(crate) fn sleep_until(&mut self, at: Instant) -> Poll<()> {
        self.wake_at(at);
        if at <= self.now { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Ready once the user's timeout has passed since `progress_at`.
    pub(crate) fn sleep_for_timeout(&mut self, progress_at: Instant) -> Poll<()> {
        self.sleep_until(progress_at + self.settings.timeout)
    }

    pub(crate) fn report(&mut self, event: Event) {
        self.events.push(event);
    }

    /// Tells the task's owner to look at it again.
    pub(crate) fn notify(&mut self) {
        self.has_news = true;
    }
}
