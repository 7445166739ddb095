//! Group commit. The first thread to wait for a group **leads** it: once the log has room for another, it closes the
//! group to newcomers, writes it, and wakes the rest. There is no timer, and no thread of its own.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use btrlog::Lsn;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{Batch, Fragment, NOT_FIRST, NOT_LAST, RedoLog};
use crate::Result;
use crate::error::Health;

/// A leader yields the processor to other committers only if a group's share is at least this many commits.
const YIELD_SHARE_MIN: usize = 8;
const YIELD_TIME_MAX: Duration = Duration::from_millis(2);
/// A leader of the local log waits no longer than this for others, however slow the disk.
const WAIT_TIME_MAX: Duration = Duration::from_micros(200);
const GROUPS_AFTER_SLOW_YIELD: u64 = 128;
/// After a leader has waited for others in vain, so many groups go without that wait.
const GROUPS_AFTER_VAIN_WAIT: u64 = 16;

/// A point between two groups.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    /// The LSN of the last record before the point.
    pub lsn: Lsn,
    /// The size of the log up to the point.
    pub bytes: u64,
    /// Which opening wrote that record to a btrlog log, or 0 if that is not known.
    pub session: u64,
}

#[derive(Debug, Default)]
struct Group {
    bytes: Vec<u8>,
    commits: usize,
    /// How many threads have come to wait for it.
    waiters: usize,
    /// The version of the group's last commit.
    version: u64,
    /// The LSN of the group's first fragment. It is set when the group closes, and so takes no more commits.
    lsn: Option<Lsn>,
    has_leader: bool,
    is_appended: bool,
    /// Set once it is durable or has failed. That wakes all who wait with one system call.
    ended: Arc<OnceLock<()>>,
}

#[derive(Debug, Default)]
struct State {
    /// The groups that are not durable, oldest first. Only the last can be open.
    groups: VecDeque<Group>,
    /// The point in the log after the last closed group.
    position: Position,
    /// The last record that is durable. It moves together with the durable version.
    durable_lsn: Lsn,
    /// The log itself has failed. After any other failure, the commits in the queue are whole and are still written.
    has_failed: bool,
    groups_written: u64,
    /// While others are in flight, a group waits until it has this many commits. Otherwise the first thread to wake
    /// would take a place in the log for its commit alone, and all the rest would wait for that place.
    share: usize,
    /// No leader yields the processor until `groups_written` has reached this.
    yields_from: u64,
    /// How many threads were waiting when the last group became durable, and how long that had taken.
    last_waiters: usize,
    last_write: Duration,
}

#[derive(Debug)]
pub struct Queue {
    pub log: Arc<dyn RedoLog>,
    state: Mutex<State>,
    /// Leaders wait here until their group may be written.
    may_write: Condvar,
    /// Wakes those who wait for an LSN.
    has_advanced: Condvar,
    durable: AtomicU64,
    /// The bytes of commits that are not durable.
    pending: AtomicUsize,
    /// The size of the log at the state's position, which commits read without its mutex.
    log_bytes: AtomicU64,
    health: Arc<Health>,
}

impl Queue {
    pub fn new(log: Arc<dyn RedoLog>, position: Position, health: Arc<Health>) -> Queue {
        Queue {
            log,
            state: Mutex::new(State { position, durable_lsn: position.lsn, ..State::default() }),
            may_write: Condvar::new(),
            has_advanced: Condvar::new(),
            durable: 0.into(),
            pending: 0.into(),
            log_bytes: position.bytes.into(),
            health,
        }
    }

    /// The last version that is durable, with all before it.
    #[inline]
    pub fn durable(&self) -> u64 {
        self.durable.load(Acquire)
    }

    pub fn durable_lsn(&self) -> Lsn {
        self.state.lock().durable_lsn
    }

    /// Returns false if `lsn` is not durable in time. It leads no group.
    pub fn wait_for_lsn(&self, lsn: Lsn, timeout: Duration) -> bool {
        let mut state = self.state.lock();
        self.has_advanced.wait_while_for(&mut state, |state| state.durable_lsn < lsn, timeout);
        state.durable_lsn >= lsn
    }

    /// Takes note of a version that a replica has found in the log, and that ends at `position`.
    pub fn move_to(&self, version: u64, position: Position) {
        let mut state = self.state.lock();
        assert!(state.groups.is_empty() && position.lsn >= state.position.lsn, "a replica only moves ahead");
        state.position = position;
        self.log_bytes.store(position.bytes, Relaxed);
        self.note_durable(&mut state, version, position.lsn);
    }

    fn note_durable(&self, state: &mut State, version: u64, lsn: Lsn) {
        self.durable.fetch_max(version, Release);
        state.durable_lsn = state.durable_lsn.max(lsn);
        self.has_advanced.notify_all();
    }

    pub fn pending(&self) -> usize {
        self.pending.load(Relaxed)
    }

    pub fn log_bytes(&self) -> u64 {
        self.log_bytes.load(Relaxed)
    }

    pub fn groups_written(&self) -> u64 {
        self.state.lock().groups_written
    }

    /// Adds a commit to the open group, or to a new one if it does not fit.
    pub fn push(&self, version: u64, Batch(bytes): Batch) {
        self.pending.fetch_add(bytes.len(), Relaxed);
        let mut state = self.state.lock();
        assert!(state.groups.back().is_none_or(|last| last.version < version), "commits reach the log in order");
        let share = state.share;
        match state.groups.back_mut() {
            Some(open) if open.lsn.is_none() && open.bytes.len() + bytes.len() <= self.log.fragment_size_max() => {
                open.bytes.extend_from_slice(&bytes);
                open.version = version;
                open.commits += 1;
                if open.commits == share && self.log.groups_in_flight_max() > 1 {
                    self.may_write.notify_all();
                }
            }
            _ => {
                self.close_group(&mut state);
                state.groups.push_back(Group { bytes, commits: 1, version, ..Group::default() });
            }
        }
    }

    /// Closes the open group, and returns the point after every commit so far and before any later one.
    pub fn close_open_group(&self) -> Position {
        let mut state = self.state.lock();
        self.close_group(&mut state);
        state.position
    }

    /// Returns once a version that has been pushed is durable.
    pub fn wait(&self, version: u64) -> Result<()> {
        let mut is_new = true;
        while self.durable() < version {
            let mut state = self.state.lock();
            let has_failed = state.has_failed;
            let Some(own) = state.groups.iter_mut().find(|group| group.version >= version) else { continue };
            if self.durable() >= version {
                break;
            }
            if has_failed {
                return self.health.check();
            }
            own.waiters += usize::from(std::mem::take(&mut is_new));
            if own.has_leader {
                let ended = own.ended.clone();
                drop(state);
                ended.wait();
            } else {
                // A panic must wake the others too.
                let led = panic::catch_unwind(AssertUnwindSafe(|| self.health.guard(|| self.lead(&mut state))));
                if !matches!(led, Ok(Ok(()))) {
                    state.has_failed = true;
                    state.groups.iter().for_each(|group| _ = group.ended.set(()));
                    self.may_write.notify_all();
                }
                led.map(drop).unwrap_or_else(|panic| panic::resume_unwind(panic));
            }
        }
        Ok(())
    }

    /// Writes the oldest group that has no leader.
    fn lead(&self, state: &mut MutexGuard<'_, State>) -> Result<()> {
        let group = state.groups.iter_mut().find(|group| !group.has_leader).expect("the caller's has none");
        group.has_leader = true;
        let ended = group.ended.clone();
        let find = |state: &State| state.groups.iter().position(|group| Arc::ptr_eq(&group.ended, &ended));
        loop {
            if state.has_failed {
                return self.health.check();
            }
            let index = find(state).expect("it is not durable before it is written");
            let is_due = index == 0 || state.groups[index].lsn.is_some() || state.groups[index].commits >= state.share;
            let is_next = state.groups.range(..index).all(|group| group.is_appended);
            if index < self.log.groups_in_flight_max() && is_next && is_due {
                break;
            }
            self.may_write.wait(state);
        }
        if self.log.groups_in_flight_max() > 1 {
            self.let_others_join(state);
        } else {
            self.await_the_woken(state);
        }
        let index = find(state).expect("it is not durable before it is written");
        if index + 1 == state.groups.len() {
            self.close_group(state);
        }
        let group = &mut state.groups[index];
        let bytes = std::mem::take(&mut group.bytes);
        let version = group.version;
        let lsn = group.lsn.expect("it is closed");
        let began = Instant::now();
        let last = MutexGuard::unlocked(state, || self.append(lsn, &bytes))?;
        if self.log.groups_in_flight_max() > 1 {
            let index = find(state).expect("no later group has been written");
            state.groups[index].is_appended = true;
            self.may_write.notify_all();
        }
        MutexGuard::unlocked(state, || self.log.wait_durable(last))?;
        self.note_durable(state, version, last);
        self.pending.fetch_sub(bytes.len(), Relaxed);
        state.groups_written += 1;
        let waiting: usize = state.groups.iter().map(|group| group.commits).sum();
        state.share = waiting / self.log.groups_in_flight_max();
        state.last_waiters = state.groups.iter().map(|group| group.waiters).sum();
        state.last_write = began.elapsed();
        // A later group's leader may have been quicker, and have removed this one.
        let done = find(state).map_or(0, |index| index + 1);
        let groups: Vec<_> = state.groups.drain(..done).collect();
        MutexGuard::unlocked(state, || {
            self.may_write.notify_all();
            groups.into_iter().for_each(|group| _ = group.ended.set(()));
        });
        Ok(())
    }

    /// A round trip costs more than waiting for the threads that have just been woken to run and commit again. But if
    /// other work has the processor, a yield gives away a whole time slice: after a slow one, there is none for a
    /// while.
    fn let_others_join(&self, state: &mut MutexGuard<'_, State>) {
        if state.share >= YIELD_SHARE_MIN && state.groups_written >= state.yields_from {
            let start = Instant::now();
            MutexGuard::unlocked(state, std::thread::yield_now);
            if start.elapsed() > YIELD_TIME_MAX {
                state.yields_from = state.groups_written + GROUPS_AFTER_SLOW_YIELD;
            }
        }
    }

    /// With one group in flight, threads fall into two camps that take turns, and each waits for two syncs. So the
    /// leader gives those that the last sync has woken up to half of its time to commit again.
    fn await_the_woken(&self, state: &mut MutexGuard<'_, State>) {
        let is_short = |state: &State| {
            state.groups.front().is_some_and(|own| own.lsn.is_none() && own.waiters < state.last_waiters)
        };
        if state.groups_written < state.yields_from || !is_short(state) {
            return;
        }
        let (start, time_max) = (Instant::now(), (state.last_write / 2).min(WAIT_TIME_MAX));
        while is_short(state) && start.elapsed() < time_max {
            MutexGuard::unlocked(state, std::thread::yield_now);
        }
        if start.elapsed() > YIELD_TIME_MAX {
            state.yields_from = state.groups_written + GROUPS_AFTER_SLOW_YIELD;
        } else if state.groups[0].waiters <= state.last_waiters / 2 {
            state.yields_from = state.groups_written + GROUPS_AFTER_VAIN_WAIT;
        }
    }

    /// Appends a group's fragments from LSN `first` on, and returns the last LSN.
    fn append(&self, first: Lsn, bytes: &[u8]) -> Result<Lsn> {
        let last = first + self.fragments(bytes).count() as u64 - 1;
        for (lsn, bytes) in (first..).zip(self.fragments(bytes)) {
            let flags = if lsn > first { NOT_FIRST } else { 0 } | if lsn < last { NOT_LAST } else { 0 };
            self.log.append(Fragment { lsn, flags, bytes })?;
        }
        Ok(last)
    }

    /// Cuts a group into fragments. An empty group has one, since it must reach the log too.
    fn fragments<'a>(&self, bytes: &'a [u8]) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        bytes.chunks(self.log.fragment_size_max()).chain(bytes.is_empty().then_some(bytes))
    }

    fn close_group(&self, state: &mut State) {
        let Some(open) = state.groups.back_mut().filter(|group| group.lsn.is_none()) else { return };
        open.lsn = Some(state.position.lsn + 1);
        state.position.session = self.log.session();
        for fragment in self.fragments(&open.bytes) {
            state.position.lsn += 1;
            state.position.bytes += self.log.footprint(fragment.len());
        }
        self.log_bytes.store(state.position.bytes, Relaxed);
    }
}
