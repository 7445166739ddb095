//! The state behind the lock, and the I/O that is done while holding it.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, MutexGuard};
use std::task::Waker;
use std::thread::Thread;
use std::time::Duration;

use btrlog_io::ReceiveBuffers;
use btrlog_proto::client::Client;
use btrlog_proto::net::Outbox;
use btrlog_proto::runtime::Event;
use btrlog_proto::{Instant, Lsn, TaskId};

use super::Driver;
use super::group::Group;
use super::serve::Readers;
use super::wait::Waiters;

/// How long an appended record waits for a `sync` or for company before it is sent anyway.
pub(super) const TICK: Duration = Duration::from_millis(1);
/// No stream of other callers holds a record back for longer than this.
const HOLD_MAX: Duration = Duration::from_millis(10);
/// This much fills the largest batch that the kernel takes in one piece, so there is no point in waiting for more.
const SEND_SIZE: usize = 60 << 10;
/// Each log's frame counts as this much more. So about 128 logs leave together, and the nodes work on those while the
/// client prepares the next.
const FRAME_WORK: usize = 352;
/// The calendar clock is read this often, and carried forward by the steady one in between.
const CLOCK_INTERVAL: Duration = Duration::from_millis(10);
const RECEIVE_BUFFERS: usize = 16;
/// Receiving stops after this many full batches, to let go of the lock.
const RECEIVE_ROUNDS_MAX: usize = 8;

pub(crate) struct Core {
    pub client: Client,
    /// The time at which the lock was taken. The clock is read only once for all that is done under it.
    pub now: Instant,
    pub(super) waiters: Waiters,
    pub(super) readers: Readers,
    pub(super) group: Group,
    pub(super) is_closed: bool,
    /// When the helper will next look of its own accord.
    pub(super) helper_at: Instant,
    /// When records that have been appended must leave.
    pub(super) send_at: Instant,
    /// When the calendar clock is next read.
    clock_at: Instant,
    /// When the oldest of them was appended.
    unsent_since: Instant,
    unsent_size: usize,
    /// The writer of the last append.
    appender: Option<TaskId>,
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
            group: Group::default(),
            is_closed: false,
            helper_at: Instant(0),
            send_at: Instant::NEVER,
            clock_at: Instant(0),
            unsent_since: Instant(0),
            unsent_size: 0,
            appender: None,
            outbox: Outbox::default(),
            buffers: ReceiveBuffers::new(RECEIVE_BUFFERS),
        }
    }

    /// When the helper should fire timers. A caller that reads the socket fires them as it goes, so it gets a head start.
    pub(super) fn timers_at(&self) -> Instant {
        self.client.poll_timeout() + if self.readers.has_caller(self.now) { TICK } else { Duration::ZERO }
    }

    /// When a caller that reads the socket should fire timers itself. A timeout on each sleep costs a little, so it is
    /// only for when commits wait for timers.
    pub(super) fn reader_timers_at(&self, now: Instant) -> Instant {
        if self.client.is_lossy(now) { self.client.poll_timeout() } else { Instant::NEVER }
    }

    /// The thread to wake, if records that were held back are due.
    pub(super) fn sender<'a>(&self, driver: &'a Driver) -> Option<&'a btrlog_io::Waker> {
        let sender = if self.readers.is_reading() { &driver.reader_waker } else { &driver.helper_waker };
        self.group.is_due().then_some(sender)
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

/// The tasks and threads that work under the lock has made ready. They are woken when this is dropped.
struct Wakeups<'a> {
    wakers: Vec<Waker>,
    /// A sleeping caller that must take over the socket, because nobody reads it.
    reader: Option<Thread>,
    /// The thread that must send the records that were held back, because nobody else is about to.
    sender: Option<&'a btrlog_io::Waker>,
}

impl Drop for Wakeups<'_> {
    fn drop(&mut self) {
        self.sender.inspect(|sender| sender.wake());
        self.reader.take().inspect(Thread::unpark);
        self.wakers.drain(..).for_each(Waker::wake);
        let _ = SPARE.try_with(|spare| spare.set(std::mem::take(&mut self.wakers)));
    }
}

/// The locked core. Letting go of it starts the store requests and wakes the waiters that the work has given rise to.
pub(crate) struct Guard<'a> {
    driver: &'a Arc<Driver>,
    core: MutexGuard<'a, Core>,
    /// This is dropped after `core`, because a waker may run its task at once, and that task may take the lock.
    wakeups: Wakeups<'a>,
    /// These are logged after the lock is released too, because a subscriber may call the client, or be slow.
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
    pub(super) fn lock(&self) -> MutexGuard<'_, Core> {
        self.core.lock().expect("another thread panicked inside btrlog")
    }

    #[inline]
    pub(super) fn now(&self) -> Instant {
        Instant(0) + btrlog_io::time_since_boot().saturating_sub(self.origin)
    }
}

impl<'a> Guard<'a> {
    pub(super) fn new(driver: &'a Arc<Driver>) -> Guard<'a> {
        let core = driver.lock();
        let mut guard = Guard {
            driver,
            core,
            wakeups: Wakeups { wakers: SPARE.try_with(Cell::take).unwrap_or_default(), reader: None, sender: None },
            events: Events(Vec::new()),
        };
        let now = driver.now();
        guard.now = now;
        if now >= guard.clock_at {
            guard.clock_at = now + CLOCK_INTERVAL;
            guard.client.handle_clock(now, btrlog_store::clock());
        }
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
        let (mut has_more, mut has_sent) = (true, false);
        while has_more {
            has_more = client.poll_transmit(*now, outbox);
            has_sent |= !outbox.is_empty();
            if !outbox.is_empty() && self.driver.socket.send(outbox.bytes(), outbox.datagrams()).too_large {
                client.handle_too_large();
            }
            outbox.clear();
        }
        let has_records = has_sent && self.send_at != Instant::NEVER;
        self.group.note_send(has_records);
        self.send_at = Instant::NEVER;
        self.unsent_size = 0;
    }

    /// Sends, unless records should wait for those of other callers. Whoever reads the socket or is about to wait calls it.
    pub(super) fn send_unless_held(&mut self) {
        self.collect_news();
        if self.group.holds() {
            if self.now < self.send_at {
                return;
            }
            self.group.give_up_on_wakers();
        }
        self.send_now();
    }

    /// Schedules the send of a record that has just been appended. Holding it back lets the records of one transaction
    /// share a datagram and a disk write.
    pub(crate) fn send_soon(&mut self, writer: TaskId, size: usize) {
        let begins_frame = self.appender.replace(writer) != Some(writer);
        self.unsent_size += if begins_frame { size + FRAME_WORK } else { size };
        if self.send_at == Instant::NEVER {
            self.unsent_since = self.now;
            self.send_at = self.now + TICK;
        }
        if self.unsent_size >= SEND_SIZE {
            self.send_now();
        }
    }

    pub(super) fn send_before_waiting(&mut self) {
        if self.send_at != Instant::NEVER {
            self.group.hold();
        }
        self.send_unless_held();
    }

    /// Arranges a send when a caller stops waiting, because others may have held back for it and it may never return.
    /// If it returns at once, it is quicker than the thread that this wakes, and its next record leaves with theirs.
    pub(super) fn send_after_leaving(&mut self) {
        if self.group.holds() && self.group.is_waking() {
            // The timer is for a caller that never runs. While they do, it would only split their send.
            self.send_at = (self.now + TICK).min(self.unsent_since + HOLD_MAX);
        }
        self.wakeups.sender = self.sender(self.driver);
    }

    /// Whether letting go of the lock will wake `waker`.
    pub(super) fn wakes(&self, waker: &Waker) -> bool {
        self.wakeups.wakers.iter().any(|it| it.will_wake(waker))
    }

    fn collect_news(&mut self) {
        let Core { client, waiters, group, .. } = &mut *self.core;
        while let Some(task) = client.poll_news() {
            let commit = || client.writer(task).filter(|it| !it.is_finished()).map_or(Lsn::MAX, |it| it.commit());
            group.wake(waiters.wake(task, commit, &mut self.wakeups.wakers));
            group.hear_progress();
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
        self.collect_news();
        let Core { client, waiters, readers, group, now, .. } = &mut *self.core;
        self.events.0.extend(std::iter::from_fn(|| client.poll_event()));
        // After a panic, everybody must find the lock poisoned rather than wait for ever.
        group.wake(waiters.wake_overdue(if is_panicking { Instant::NEVER } else { *now }, &mut self.wakeups.wakers));
        // A caller that has been woken is likely to come back, and then takes the socket with no further wake-up.
        if !group.is_waking() {
            self.wakeups.reader = readers.offer_socket();
        }
        let deadline = self.deadline();
        // Timers may be a little late; a system call on the commit path costs more than that.
        let is_urgent =
            || deadline < self.helper_at && !self.readers.has_caller(self.now) && self.client.is_lossy(self.now);
        if deadline + TICK < self.helper_at || is_urgent() {
            self.helper_at = deadline;
            self.driver.helper_waker.wake_in(deadline.since(self.now));
        }
    }
}
