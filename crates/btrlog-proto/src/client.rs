//! The client's core: any number of tasks (writers, readers, one-off operations) that share contacts and a store.

use std::any::Any;
use std::collections::BTreeSet;
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::task::Poll;
use std::time::Duration;

use crate::lease::Keeper;
use crate::net::{ContactStats, Contacts, Outbox, Piece};
use crate::runtime::{
    Context, Counters, Event, Handle, LoadRegistry, Machine, Operation, Reply, Settings, Shared, Task, Ticket, Timers,
};
use crate::secure::Keyring;
use crate::store::{Outcome, Request, Response};
use crate::wire::{Body, Datagram, Direction, Envelope};
use crate::writer::Writer;
use crate::{Instant, LogId, Map, NodeId, Pool, Result, Rng, TaskId, Time};

#[derive(Clone, Debug)]
pub struct Stats {
    pub counters: Counters,
    pub handshakes: u64,
    pub nodes: Vec<ContactStats>,
}

#[derive(Debug)]
struct Entry {
    task: Box<dyn Task>,
    wake_at: Instant,
    has_written: bool,
}

impl Entry {
    fn get_mut<T: Task>(&mut self) -> Option<&mut T> {
        (&mut *self.task as &mut dyn Any).downcast_mut()
    }
}

/// After any call that takes `now`, the driver:
/// 1. answers each [`poll_path`](Self::poll_path);
/// 2. sends what [`poll_transmit`](Self::poll_transmit) gives, at once or after a short wait for more;
/// 3. starts each [`poll_store`](Self::poll_store) request;
/// 4. wakes whoever waits for each [`poll_news`](Self::poll_news) task;
/// 5. logs each [`poll_event`](Self::poll_event);
/// 6. sets its timer to [`poll_timeout`](Self::poll_timeout).
#[derive(Debug)]
pub struct Client {
    shared: Shared,
    tasks: Map<TaskId, Entry>,
    /// The tasks that are writers.
    writers: BTreeSet<(LogId, TaskId)>,
    timers: Timers,
    news: Vec<TaskId>,
    next_task: u32,
    lost: Vec<(NodeId, Piece)>,
    /// The datagram that is being handled, decrypted.
    plain: Vec<u8>,
    /// Looks for silent nodes at new addresses.
    lookup: Option<Handle<Operation<LoadRegistry>>>,
}

impl Client {
    pub fn new(settings: Settings, mut rng: Rng) -> Client {
        // Random, so that replies meant for an earlier process at this port rarely reach a task.
        let next_task = rng.word() as u32;
        Client {
            shared: Shared::new(settings, rng),
            tasks: Map::default(),
            writers: BTreeSet::new(),
            timers: Timers::default(),
            news: Vec::new(),
            next_task,
            lost: Vec::new(),
            plain: Vec::new(),
            lookup: None,
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.shared.settings
    }

    /// Takes a reading of the calendar clock, which it carries forward until the next.
    pub fn handle_clock(&mut self, now: Instant, time: Time) {
        self.shared.clock = (now, time);
    }

    pub fn rng(&mut self) -> &mut Rng {
        &mut self.shared.rng
    }

    pub(crate) fn contacts(&mut self) -> &mut Contacts {
        &mut self.shared.contacts
    }

    pub fn start<T: Task>(&mut self, now: Instant, task: T) -> Handle<T> {
        while self.next_task == 0 || self.tasks.contains_key(&TaskId(self.next_task)) {
            self.next_task = self.next_task.wrapping_add(1);
        }
        let id = TaskId(self.next_task);
        self.next_task = self.next_task.wrapping_add(1);
        self.tasks.insert(id, Entry { task: Box::new(task), wake_at: Instant::NEVER, has_written: false });
        self.writers.extend(self.writer(id).map(|writer| (writer.log().id, id)));
        self.shared.writer_count = self.writers.len();
        if let Some((length, log)) = self.lease_of(id) {
            self.shared.leases.join(length, log, id, &mut self.shared.rng);
            if self.shared.leases.keeper.is_none() {
                self.shared.leases.keeper = Some(self.start(now, Keeper::default()).id());
            }
        }
        self.step(now, id, None);
        Handle(id, PhantomData)
    }

    pub fn run<M: Machine>(&mut self, now: Instant, machine: M) -> Handle<Operation<M>> {
        self.start(now, Operation::Running(machine))
    }

    /// The operation's result, once.
    pub fn result<M: Machine>(&mut self, handle: &Handle<Operation<M>>) -> Option<Result<M::Output>> {
        let polled = self.tasks.get_mut(&handle.0)?.get_mut::<Operation<M>>()?.take_result();
        if let Poll::Ready(result) = polled { Some(result) } else { None }
    }

    pub fn get<T: Task>(&self, handle: &Handle<T>) -> &T {
        (&*self.tasks[&handle.0].task as &dyn Any).downcast_ref().expect("a handle has its task's type")
    }

    /// Calls a method of a task.
    pub fn with<T: Task, R>(
        &mut self,
        now: Instant,
        handle: &Handle<T>,
        call: impl FnOnce(&mut T, &mut Context<'_>) -> R,
    ) -> R {
        self.enter(now, handle.0, None, |entry, cx| call(entry.get_mut().expect("a handle has its task's type"), cx))
            .expect("a task outlives its handle")
    }

    /// Ends a task wherever it is, as a crash would. A writer that has been [abandoned](Writer::abandon) stays until it
    /// has given its log up.
    pub fn remove(&mut self, id: TaskId) {
        if self.tasks.get_mut(&id).and_then(Entry::get_mut::<Writer>).is_some_and(Writer::outlive_handle) {
            return;
        }
        if let Some((length, log)) = self.lease_of(id) {
            self.shared.leases.leave(length, log, id);
        }
        if let Some(log) = self.writer(id).map(|writer| writer.log().id) {
            self.writers.remove(&(log, id));
            self.shared.writer_count = self.writers.len();
            self.shared.pool = Pool::default();
        }
        self.tasks.swap_remove(&id);
        self.prune_timers();
    }

    fn prune_timers(&mut self) {
        self.timers.prune(self.tasks.len(), |at, id| self.tasks.get(&id).is_some_and(|entry| entry.wake_at == at));
    }

    pub fn writer(&self, id: TaskId) -> Option<&Writer> {
        (&*self.tasks.get(&id)?.task as &dyn Any).downcast_ref()
    }

    fn lease_of(&self, id: TaskId) -> Option<(Duration, LogId)> {
        self.writer(id).and_then(|writer| Some((writer.lease()?, writer.log().id)))
    }

    pub fn writers_of(&self, log: LogId) -> impl Iterator<Item = &Writer> {
        self.writers.range((log, TaskId(0))..=(log, TaskId(u32::MAX))).filter_map(|&(_, id)| self.writer(id))
    }

    fn enter<R>(
        &mut self,
        now: Instant,
        id: TaskId,
        reply: Option<Reply<'_>>,
        call: impl FnOnce(&mut Entry, &mut Context<'_>) -> R,
    ) -> Option<R> {
        let entry = self.tasks.get_mut(&id)?;
        let mut has_written = entry.has_written;
        let mut cx = Context::new(now, id, &mut self.shared, &mut has_written, reply);
        let result = call(entry, &mut cx);
        let (wake_at, has_news) = cx.finish();
        entry.has_written = has_written;
        // A timer that has moved later just fires early, which saves work on every append.
        if wake_at < entry.wake_at {
            self.timers.push(wake_at, id);
            entry.wake_at = wake_at;
        }
        if has_news && self.news.last() != Some(&id) {
            self.news.push(id);
        }
        if !self.shared.woken.is_empty() {
            self.schedule_woken(now);
        }
        Some(result)
    }

    #[cold]
    fn schedule_woken(&mut self, now: Instant) {
        while let Some(id) = self.shared.woken.pop() {
            if self.writer(id).is_some_and(Writer::is_spent) {
                self.remove(id);
            } else if let Some(entry) = self.tasks.get_mut(&id).filter(|entry| now < entry.wake_at) {
                entry.wake_at = now;
                self.timers.push(now, id);
            }
        }
    }

    fn step(&mut self, now: Instant, id: TaskId, reply: Option<Reply<'_>>) {
        self.enter(now, id, reply, |entry, cx| entry.task.step(cx));
    }

    /// From now on it speaks only in sessions, and makes new ones with these keys.
    pub fn set_keys(&mut self, keys: Keyring) {
        self.shared.contacts.set_keys(keys);
    }

    pub fn keys(&self) -> Option<&Keyring> {
        self.shared.contacts.keys()
    }

    /// Returns false for junk.
    pub fn handle_datagram(&mut self, now: Instant, bytes: &[u8]) -> bool {
        Envelope::parse(bytes).is_some_and(|envelope| self.handle_envelope(now, envelope))
    }

    #[inline]
    pub(crate) fn handle_envelope(&mut self, now: Instant, envelope: Envelope<'_>) -> bool {
        match envelope {
            Envelope::Clear(datagram) => return self.keys().is_none() && self.handle_replies(now, datagram),
            Envelope::EncryptedReply(encrypted) => {
                let mut plain = std::mem::take(&mut self.plain);
                let opened = self.shared.contacts.open(&encrypted, &mut plain);
                let is_sound = opened.is_some_and(|datagram| self.handle_replies(now, datagram));
                self.plain = plain;
                return is_sound;
            }
            Envelope::Welcome(welcome) => self.shared.contacts.handle_welcome(now, &welcome),
            Envelope::Notice(notice) => self.shared.contacts.handle_notice(now, notice),
            Envelope::Foreign | Envelope::Hello(_) | Envelope::EncryptedRequest(_) => return false,
        }
        true
    }

    fn handle_replies(&mut self, now: Instant, datagram: Datagram<'_>) -> bool {
        if datagram.header.direction == Direction::Request {
            return false;
        }
        let node = datagram.header.node;
        let is_genuine = datagram.header.direction == Direction::Reply;
        self.shared.contacts.heard_from(node, is_genuine);
        for frame in datagram {
            let Ok(frame) = frame else { return false };
            if is_genuine {
                self.shared.contacts.handle_reply(now, &datagram.header, &frame, &mut self.lost);
            }
            if !matches!(frame.body, Body::Receipt(_)) {
                let reply = Reply { node, is_genuine, stamp: frame.stamp, body: frame.body };
                self.step(now, TaskId(frame.task), Some(reply));
            }
        }
        self.requeue_lost();
        true
    }

    pub fn handle_store(&mut self, now: Instant, ticket: Ticket, outcome: Outcome) {
        self.shared.counters.store_requests += u64::from(!matches!(outcome, Ok(Response::Computed)));
        self.shared.counters.store_failures += u64::from(outcome.is_err());
        if let Some(id) = self.shared.calls.complete(ticket, outcome) {
            self.step(now, id, None);
        }
    }

    /// Hand over waiting datagrams first, or a client that was descheduled takes them for lost.
    pub fn handle_timeout(&mut self, now: Instant) {
        self.shared.contacts.handle_timeout(now, &mut self.lost);
        self.requeue_lost();
        self.shared.contacts.probe(now, &mut self.lost);
        self.requeue();
        while let Some((at, id)) = self.timers.first().filter(|(at, _)| *at <= now) {
            self.timers.pop();
            self.enter(now, id, None, |entry, cx| {
                if entry.wake_at == at {
                    entry.wake_at = Instant::NEVER;
                    entry.task.step(cx);
                }
            });
        }
        self.prune_timers();
        if self.shared.contacts.take_lookup_due(now) {
            if let Some(previous) = self.lookup.take() {
                self.remove(previous.id());
            }
            self.lookup = Some(self.run(now, LoadRegistry::default()));
        }
    }

    fn requeue_lost(&mut self) {
        self.shared.counters.lost_frames += self.lost.len() as u64;
        self.requeue();
    }

    fn requeue(&mut self) {
        for (node, piece) in self.lost.drain(..) {
            if let Some(writer) = self.tasks.get_mut(&piece.task).and_then(Entry::get_mut::<Writer>) {
                writer.handle_loss(node, piece, &mut self.shared.contacts);
            }
        }
    }

    /// An address whose path's datagram size the driver should report to [`handle_path`](Self::handle_path).
    pub fn poll_path(&mut self) -> Option<SocketAddr> {
        self.shared.contacts.poll_path()
    }

    pub fn handle_path(&mut self, address: SocketAddr, datagram_size: Option<usize>) {
        self.shared.contacts.handle_path(address, datagram_size);
    }

    /// The kernel refused a datagram as too large, so some path has changed.
    pub fn handle_too_large(&mut self) {
        self.shared.contacts.forget_paths();
    }

    /// Returns true if it has more, for another call once these are sent. Only writers ever have.
    pub fn poll_transmit(&mut self, now: Instant, outbox: &mut Outbox) -> bool {
        let tasks = &mut self.tasks;
        self.shared.contacts.transmit(now, outbox, |id, sender| {
            tasks.get_mut(&id).and_then(Entry::get_mut::<Writer>).is_some_and(|writer| writer.fill(now, sender))
        })
    }

    /// Whether commits are likely to wait for a timer, so that it pays to fire each on time.
    pub fn is_lossy(&self, now: Instant) -> bool {
        self.shared.contacts.is_lossy(now)
    }

    pub fn poll_store(&mut self) -> Option<(Ticket, Request)> {
        self.shared.calls.poll_request()
    }

    /// A task whose owner may now be able to go on.
    pub fn poll_news(&mut self) -> Option<TaskId> {
        self.news.pop()
    }

    #[inline]
    pub fn poll_event(&mut self) -> Option<Event> {
        self.shared.events.pop()
    }

    pub fn poll_timeout(&self) -> Instant {
        self.timers.first().map_or(Instant::NEVER, |(at, _)| at).min(self.shared.contacts.poll_timeout())
    }

    pub fn stats(&self, now: Instant) -> Stats {
        let contacts = &self.shared.contacts;
        Stats {
            counters: self.shared.counters,
            handshakes: contacts.handshakes(),
            nodes: contacts.stats(now).collect(),
        }
    }
}
