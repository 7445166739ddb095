//! Waiting for a task, as a future or from an event loop.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::Duration;

use btrlog_proto::runtime::{Context, Handle, Task};
use btrlog_proto::{Instant, Lsn, TaskId};

use super::Connection;
use super::core::Core;

/// A waiter is polled at least this often, because a refusal wakes nobody and should not take a long timeout to show.
const LOOK_INTERVAL_MAX: Duration = Duration::from_millis(500);

/// When a waiting future wants to be polled again.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wait {
    commit: Lsn,
    has_timeout: bool,
}

impl Wait {
    /// Wakes the future on any news of its task.
    pub const NEWS: Wait = Wait { commit: Lsn(0), has_timeout: false };

    /// Wakes it only once the writer has finished.
    pub const END: Wait = Wait { commit: Lsn::MAX, has_timeout: false };

    /// Wakes it only once the writer has committed `commit` or has finished, so that a commit wakes no other futures.
    pub fn for_commit(commit: Lsn) -> Wait {
        Wait { commit, has_timeout: false }
    }

    /// Also wakes it a few times within each timeout, so that it can see whether that has passed.
    pub fn with_timeout(self) -> Wait {
        Wait { has_timeout: true, ..self }
    }
}

/// Sorts by the commit that is awaited, and then by arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    commit: Lsn,
    serial: u64,
    /// A future that waits for a commit, and so counts in the [`Group`](super::group::Group).
    is_caller: bool,
}

struct Waiter {
    key: Key,
    waker: Waker,
    deadline: Instant,
}

/// One entry for each pending future.
pub(super) struct Waiters {
    /// Sorted by key. A task keeps its queue while it lives, so that waiting allocates nothing.
    queues: foldhash::HashMap<TaskId, VecDeque<Waiter>>,
    /// The entries of event loops, which have no future to keep their key.
    watchers: foldhash::HashMap<TaskId, Key>,
    count: u64,
    /// This is no later than the earliest waiter's deadline. It may be earlier, since a removal does not update it.
    deadline: Instant,
}

impl Default for Waiters {
    fn default() -> Self {
        Waiters { queues: Default::default(), watchers: Default::default(), count: 0, deadline: Instant::NEVER }
    }
}

impl Waiters {
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    pub fn has_watchers(&self) -> bool {
        !self.watchers.is_empty()
    }

    fn add(&mut self, task: TaskId, commit: Lsn, waker: Waker, deadline: Instant, is_caller: bool) -> Key {
        self.count += 1;
        self.deadline = self.deadline.min(deadline);
        let key = Key { commit, serial: self.count, is_caller };
        let queue = self.queues.entry(task).or_default();
        queue.insert(queue.partition_point(|waiter| waiter.key < key), Waiter { key, waker, deadline });
        key
    }

    fn remove(&mut self, task: TaskId, key: Key) -> Option<Waiter> {
        let queue = self.queues.get_mut(&task)?;
        queue.remove(queue.binary_search_by_key(&key, |waiter| waiter.key).ok()?)
    }

    /// Moves the wakers that the task's commit point satisfies to `due`, and returns how many belong to callers.
    /// `commit` is asked only if somebody waits.
    pub fn wake(&mut self, task: TaskId, commit: impl FnOnce() -> Lsn, due: &mut Vec<Waker>) -> usize {
        let Some(queue) = self.queues.get_mut(&task).filter(|queue| !queue.is_empty()) else { return 0 };
        let commit = commit();
        let mut callers = 0;
        for waiter in queue.drain(..queue.partition_point(|waiter| waiter.key.commit <= commit)) {
            callers += usize::from(waiter.key.is_caller);
            due.push(waiter.waker);
        }
        callers
    }

    pub fn wake_overdue(&mut self, now: Instant, due: &mut Vec<Waker>) -> usize {
        let mut callers = 0;
        if now >= self.deadline {
            for queue in self.queues.values_mut() {
                for waiter in queue.iter().filter(|waiter| waiter.deadline <= now) {
                    callers += usize::from(waiter.key.is_caller);
                    due.push(waiter.waker.clone());
                }
                queue.retain(|waiter| waiter.deadline > now);
            }
            self.deadline = self.queues.values().flatten().map(|it| it.deadline).min().unwrap_or(Instant::NEVER);
        }
        callers
    }
}

impl Core {
    fn add_waiter(&mut self, task: TaskId, wait: Wait, waker: &Waker, is_future: bool) -> Key {
        let interval = (self.client.settings().timeout / 16).min(LOOK_INTERVAL_MAX);
        let deadline = if wait.has_timeout { self.now + interval } else { Instant::NEVER };
        let is_caller = is_future && wait.has_timeout && wait.commit > Lsn(0);
        if is_caller {
            self.group.begin_waiting();
        }
        self.waiters.add(task, wait.commit, waker.clone(), deadline, is_caller)
    }

    /// Ends a future's wait. Its entry is gone already if it has been woken.
    fn remove_waiter(&mut self, task: TaskId, key: Key) -> Option<Waiter> {
        let waiter = self.waiters.remove(task, key);
        if key.is_caller {
            self.group.end_waiting(waiter.is_none());
        }
        waiter
    }
}

/// Takes a dropped future's entry out of [`Waiters`].
struct Registration<'a>(&'a Connection, TaskId, Option<Key>);

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        if let Some(key) = self.2
            && let Ok(mut core) = self.0.driver().core.lock()
        {
            let waker = core.remove_waiter(self.1, key);
            // Others may have held their records back for this caller.
            core.sender(self.0.driver()).inspect(|sender| sender.wake());
            // The waker may own a future that owns a task, so it is dropped outside the lock.
            drop((core, waker));
        }
    }
}

/// A task that ends when this is dropped.
#[derive(Debug)]
pub(crate) struct Owned<T> {
    connection: Connection,
    handle: Handle<T>,
}

impl<T: Task> Owned<T> {
    pub(super) fn new(connection: Connection, handle: Handle<T>) -> Owned<T> {
        Owned { connection, handle }
    }

    pub fn handle(&self) -> &Handle<T> {
        &self.handle
    }

    pub fn get<R>(&self, read: impl FnOnce(&T) -> R) -> R {
        let core = self.connection.driver().lock();
        read(core.client.get(&self.handle))
    }

    /// Calls `poll` until it is ready.
    pub async fn wait<R>(&self, wait: Wait, mut poll: impl FnMut(&mut T, &mut Context<'_>) -> Poll<R>) -> R {
        let mut registration = Registration(&self.connection, self.handle.id(), None);
        poll_fn(|future| self.poll(wait, &mut registration.2, future.waker(), &mut poll)).await
    }

    /// One turn of a wait. `key` is its entry among the waiters, which stays until the next turn or the task's end.
    #[inline]
    pub fn poll<R>(
        &self,
        wait: Wait,
        key: &mut Option<Key>,
        waker: &Waker,
        poll: impl FnOnce(&mut T, &mut Context<'_>) -> Poll<R>,
    ) -> Poll<R> {
        // The old waker may own a task, so it is declared first, to be dropped after the lock.
        let _stale;
        let mut core = self.connection.lock();
        let now = core.now;
        _stale = key.take().and_then(|key| core.remove_waiter(self.handle.id(), key));
        let polled = core.client.with(now, &self.handle, poll);
        if polled.is_pending() {
            *key = Some(core.add_waiter(self.handle.id(), wait, waker, true));
        }
        match (wait.has_timeout, polled.is_pending()) {
            (true, true) => core.send_before_waiting(),
            (true, false) => core.send_after_leaving(),
            // Readers and operations may have queued a request just now.
            (false, _) => core.send_now(),
        }
        polled
    }

    /// Calls `look` once, and sends. If that names something to wait for, it wakes `waker`, in place of any earlier one.
    pub fn watch<R>(&self, waker: &Waker, look: impl FnOnce(&mut T, &mut Context<'_>) -> (R, Option<Wait>)) -> R {
        let _stale;
        let mut core = self.connection.lock();
        let now = core.now;
        let task = self.handle.id();
        _stale = core.waiters.watchers.remove(&task).and_then(|key| core.waiters.remove(task, key));
        let (seen, wait) = core.client.with(now, &self.handle, look);
        core.send_now();
        if let Some(wait) = wait {
            let key = core.add_waiter(task, wait, waker, false);
            core.waiters.watchers.insert(task, key);
            core.listen_for_watchers();
        }
        seen
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if let Ok(mut core) = self.connection.driver().core.lock() {
            core.client.remove(self.handle.id());
            core.waiters.watchers.remove(&self.handle.id());
            // The waker of a leaked future may own a task, so the queue is dropped outside the lock.
            let queue = core.waiters.queues.remove(&self.handle.id());
            queue.iter().flatten().filter(|it| it.key.is_caller).for_each(|_| core.group.end_waiting(false));
            drop((core, queue));
        }
    }
}
