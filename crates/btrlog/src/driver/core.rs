//! The state behind the lock, and the I/O that is done while holding it.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, MutexGuard};
use std::task::Waker;
use std::time::Duration;

use btrlog_io::ReceiveBuffers;
use btrlog_proto::client::{Client, Event};
use btrlog_proto::wire::Outbox;
use btrlog_proto::{Instant, Lsn};

use super::Driver;
use super::serve::Readers;
use super::wait::Waiters;

/// How long an appended record waits for a `sync` or for company before it is sent anyway.
pub(super) const TICK: Duration = Duration::from_millis(1);
/// This much fills the largest batch that the kernel takes in one piece, so there is no point in waiting for more.
const SEND_SIZE: usize = 60 << 10;
const RECEIVE_BUFFERS: usize = 16;
/// Receiving stops after this many full batches, to let go of the lock.
const RECEIVE_ROUNDS_MAX: usize = 8;

pub(crate) struct Core {
    pub client: Client,
    /// As of taking the lock.
    pub now: Instant,
    pub(super) waiters: Waiters,
    pub(super) readers: Readers,
    pub(super) is_closed: bool,
    /// When the helper will next look of its own accord.
    pub(super) helper_at: Instant,
    /// When records that have been appended must leave.
    pub(super) send_at: Instant,
    unsent_size: usize,
    outbox: Outbox,
    buffers: ReceiveBuffers,
}

impl Core {
    pub(super) fn new(client: Client) -> Core {
        Core {
            client,
            now: Instant(0),
            waiters: Waiters::default(),
            readers: Readers::default(),
            is_closed: false,
            helper_at: Instant(0),
            send_at: Instant::NEVER,
            unsent_size: 0,
            outbox: Outbox::default(),
            buffers: ReceiveBuffers::new(RECEIVE_BUFFERS),
        }
    }

    /// When the helper should fire timers. A caller that reads the socket fires them as it goes, so it gets a head start.
    pub(super) fn timers_at(&self) -> Instant {
        self.client.poll_timeout() + if self.readers.has_caller(self.now) { TICK } else { Duration::ZERO }
    }

    /// When the helper is next needed.
    pub(super) fn deadline(&self) -> Instant {
        self.timers_at().min(self.send_at).min(self.waiters.deadline()).min(self.readers.handover_at())
    }
}

thread_local! {
    /// Kept between uses, so that waking allocates nothing.
    static SPARE: Cell<Vec<Waker>> = const { Cell::new(Vec::new()) };
}

/// Wakers that are due.
struct Wakeups(Vec<Waker>);

impl Drop for Wakeups {
    fn drop(&mut self) {
        self.0.drain(..).for_each(Waker::wake);
        let _ = SPARE.try_with(|spare| spare.set(std::mem::take(&mut self.0)));
    }
}

/// The locked core. Letting go of it starts the store requests and wakes the waiters that the work has given rise to.
pub(crate) struct Guard<'a> {
    driver: &'a Arc<Driver>,
    core: MutexGuard<'a, Core>,
    /// Dropped after `core`: a waker may run its task at once, and that task may take the lock.
    wakeups: Wakeups,
    /// The same for a subscriber, which may also be slow.
    events: Events,
}

struct Events(Vec<Event>);

impl Drop for Events {
    fn drop(&mut self) {
        self.0.drain(..).for_each(super::events::log);
    }
}

impl Deref for Guard<'_> {
    type Target = Core;
    fn deref(&self) -> &Core {
        &self.core
    }
}

impl DerefMut for Guard<'_> {
    fn deref_mut(&mut self) -> &mut Core {
        &mut self.core
    }
}

impl Driver {
    pub(super) fn now(&self) -> Instant {
        Instant(0) + self.origin.elapsed()
    }
}

impl<'a> Guard<'a> {
    pub(super) fn new(driver: &'a Arc<Driver>) -> Guard<'a> {
        let core = driver.core.lock().expect("another thread panicked inside btrlog");
        let mut guard = Guard {
            driver,
            core,
            wakeups: Wakeups(SPARE.try_with(Cell::take).unwrap_or_default()),
            events: Events(Vec::new()),
        };
        guard.now = driver.now();
        guard
    }

    /// An event loop does not read the socket, so while one waits, the helper cannot leave that to callers.
    pub(super) fn listen_for_watchers(&mut self) {
        if self.waiters.has_watchers() && self.readers.hand_over_now() {
            self.driver.helper_waker.wake();
        }
    }

    pub(super) fn fire_timers(&mut self) {
        let now = self.now;
        if self.client.poll_timeout() <= now {
            self.client.handle_timeout(now);
        }
    }

    pub(super) fn receive(&mut self) {
        let Core { client, buffers, now, .. } = &mut *self.core;
        for _ in 0..RECEIVE_ROUNDS_MAX {
            // An error on an unconnected UDP socket passes, and looks like loss.
            let count = self.driver.socket.receive(buffers, |_, bytes| _ = client.handle_datagram(*now, bytes));
            if count.unwrap_or(0) < RECEIVE_BUFFERS {
                break;
            }
        }
    }

    pub(crate) fn send_now(&mut self) {
        let Core { client, outbox, now, .. } = &mut *self.core;
        while let Some(address) = client.poll_path() {
            client.handle_path(address, btrlog_io::path_datagram_max(address));
        }
        let mut has_more = true;
        while has_more {
            has_more = client.poll_transmit(*now, outbox);
            if !outbox.is_empty() && self.driver.socket.send(outbox.bytes(), outbox.datagrams()).too_large {
                client.handle_too_large();
            }
            outbox.clear();
        }
        (self.send_at, self.unsent_size) = (Instant::NEVER, 0);
    }

    /// After an append. Holding it back lets the records of one transaction share a datagram and a disk write.
    pub(crate) fn send_soon(&mut self, size: usize) {
        self.unsent_size += size;
        self.send_at = self.send_at.min(self.now + TICK);
        if self.unsent_size >= SEND_SIZE {
            self.send_now();
        }
    }

    /// Before a caller waits. Tasks that find the contacts busy leave the sending to the helper, and so share datagrams.
    pub(super) fn send_before_waiting(&mut self) {
        if self.driver.is_blocking || !self.client.has_records_in_flight() {
            self.send_now();
        } else if self.send_at != Instant::NEVER {
            self.send_at = self.now;
        }
    }

    fn start_store_requests(&mut self) {
        while let Some((ticket, request)) = self.client.poll_store() {
            let driver = Arc::downgrade(self.driver);
            self.driver.store.submit(request, move |outcome| {
                if let Some(driver) = driver.upgrade() {
                    let mut core = Guard::new(&driver);
                    let now = core.now;
                    core.client.handle_store(now, ticket, outcome);
                    core.send_now();
                }
            });
        }
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        let is_panicking = std::thread::panicking();
        if !is_panicking {
            self.start_store_requests();
        }
        let Core { client, waiters, now, .. } = &mut *self.core;
        self.events.0.extend(std::iter::from_fn(|| client.poll_event()));
        while let Some(task) = client.poll_news() {
            let commit = || client.writer(task).filter(|it| !it.is_finished()).map_or(Lsn::MAX, |it| it.commit());
            waiters.wake(task, commit, &mut self.wakeups.0);
        }
        // After a panic, everybody must find the lock poisoned rather than wait for ever.
        waiters.wake_overdue(if is_panicking { Instant::NEVER } else { *now }, &mut self.wakeups.0);
        let deadline = self.deadline();
        // Timers may be a little late; a system call on the commit path costs more than that.
        if deadline + TICK < self.helper_at || (self.send_at <= self.now && self.now < self.helper_at) {
            self.helper_at = deadline;
            self.driver.helper_waker.wake_in(deadline.since(self.now));
        }
    }
}
