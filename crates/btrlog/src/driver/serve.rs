//! How a blocking caller waits: by reading the socket itself, so that its acknowledgement needs no second thread.
//!
//! One caller at a time is the reader; any others sleep until it wakes them or leaves. The helper thread keeps off
//! the socket until no caller has read it for a tick, unless an event loop is waiting.

use std::cell::Cell;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use btrlog_proto::Instant;

use super::Connection;
use super::caller::Caller;
use super::core::TICK;

thread_local! {
    /// Kept between calls, so that a call allocates nothing.
    static CALLER: Cell<Option<Arc<Caller>>> = const { Cell::new(None) };
}

/// A caller that is woken takes no lock to remove its entry, which only goes stale.
struct Sleeper {
    caller: Arc<Caller>,
    sleep: u64,
}

impl Sleeper {
    fn is_asleep(&self) -> bool {
        !self.caller.is_woken.load(SeqCst) && self.caller.sleeps.load(SeqCst) == self.sleep
    }
}

#[derive(Default)]
pub(super) struct Readers {
    is_reading: bool,
    helper_listens: bool,
    /// When the helper takes the socket back, unless a caller has come by then.
    handover_at: Option<Instant>,
    /// Callers that wait while another reads.
    sleepers: Vec<Sleeper>,
    /// The sleeper that has been woken to take over the socket. Until it has run, no second one is woken for that.
    successor: Option<Sleeper>,
}

impl Readers {
    pub fn is_reading(&self) -> bool {
        self.is_reading
    }

    /// Whether a caller is reading, or is expected back.
    pub fn has_caller(&self, now: Instant) -> bool {
        self.is_reading || self.handover_at.is_some_and(|at| at > now)
    }

    pub fn handover_at(&self) -> Instant {
        self.handover_at.unwrap_or(Instant::NEVER)
    }

    pub fn helper_should_listen(&mut self, now: Instant) -> bool {
        self.handover_at.take_if(|at| *at <= now);
        self.helper_listens = !self.is_reading && self.handover_at.is_none();
        self.helper_listens
    }

    /// Gives the socket to the helper without the usual delay. Returns whether the helper has to be woken for that.
    pub fn hand_over_now(&mut self) -> bool {
        self.handover_at = None;
        !self.is_reading && !self.helper_listens
    }
}

impl Connection {
    /// Runs one of this connection's futures on the calling thread, which does the I/O meanwhile.
    pub fn serve<T>(&self, future: impl Future<Output = T>) -> T {
        self.serve_until(future, Instant::NEVER).expect("there is no deadline")
    }

    /// Drops the future if it is still pending after `timeout`. Even with no time, the socket is read once.
    pub fn serve_for<T>(&self, future: impl Future<Output = T>, timeout: Duration) -> Option<T> {
        self.serve_until(future, self.driver().now() + timeout)
    }

    fn serve_until<T>(&self, future: impl Future<Output = T>, deadline: Instant) -> Option<T> {
        let caller = CALLER
            .try_with(Cell::take)
            .ok()
            .flatten()
            .filter(|it| it.is_free())
            .unwrap_or_else(|| Arc::new(Caller::new()));
        let waker = Waker::from(caller.clone());
        let mut future = pin!(future);
        let output = loop {
            caller.is_woken.store(false, SeqCst);
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                break Some(output);
            }
            let timers_at = self.sleep_or_become_reader(&caller, deadline);
            caller.sleeps.fetch_add(1, SeqCst);
            if let Some(timers_at) = timers_at {
                self.read_until_woken(&caller, &waker, deadline, timers_at);
            }
            if !caller.is_woken.load(SeqCst) {
                break None;
            }
        };
        let _ = CALLER.try_with(|slot| slot.set(Some(caller)));
        output
    }

    fn time_left(&self, deadline: Instant) -> Option<Duration> {
        (deadline != Instant::NEVER).then(|| deadline.since(self.driver().now()))
    }

    /// Returns `None` once `caller` is woken or out of time. If it is to read the socket, returns when timers are due.
    fn sleep_or_become_reader(&self, caller: &Arc<Caller>, deadline: Instant) -> Option<Instant> {
        while !caller.is_woken.load(SeqCst) {
            let mut core = self.driver().lock();
            let readers = &mut core.readers;
            readers.successor = None;
            if !std::mem::replace(&mut readers.is_reading, true) {
                return Some(core.reader_timers_at(core.now));
            }
            let time_left = self.time_left(deadline);
            if time_left == Some(Duration::ZERO) {
                return None;
            }
            readers.add_sleeper(caller);
            drop(core);
            time_left.map_or_else(thread::park, thread::park_timeout);
        }
        None
    }

    fn read_until_woken(&self, caller: &Caller, waker: &Waker, deadline: Instant, mut timers_at: Instant) {
        let driver = self.driver();
        let mut core = loop {
            caller.set_alarm(Some(driver.reader_waker.clone()));
            if !caller.is_woken.load(SeqCst) {
                let timeout = self.time_left(deadline.min(timers_at));
                // It can only fail for lack of kernel memory, and then the next round does no harm.
                let _ = btrlog_io::wait(Some(&driver.socket), &driver.reader_waker, timeout);
            }
            caller.set_alarm(None);
            let mut core = self.lock();
            core.receive();
            core.fire_timers();
            core.send_unless_held();
            // It leaves the socket before it wakes a crowd, so that the first of those to come back can read it.
            if core.wakes(waker) || caller.is_woken.load(SeqCst) || core.now >= deadline {
                break core;
            }
            timers_at = core.reader_timers_at(core.now);
        };
        core.readers.is_reading = false;
        core.readers.handover_at = Some(core.now + TICK);
        core.listen_for_watchers();
    }
}

impl Readers {
    fn add_sleeper(&mut self, caller: &Arc<Caller>) {
        if self.sleepers.len() == self.sleepers.capacity() {
            self.sleepers.retain(Sleeper::is_asleep);
            self.sleepers.reserve(self.sleepers.len());
        }
        self.sleepers.push(Sleeper { caller: caller.clone(), sleep: caller.sleeps.load(SeqCst) });
    }

    /// Picks a sleeper to read the socket, if nobody does. It takes the last to come, which is likely to stay longest.
    pub fn offer_socket(&mut self) -> Option<Thread> {
        if self.is_reading || self.successor.as_ref().is_some_and(Sleeper::is_asleep) {
            return None;
        }
        self.successor = std::iter::from_fn(|| self.sleepers.pop()).find(Sleeper::is_asleep);
        self.successor.as_ref().map(|it| it.caller.thread.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handover_wakes_the_helper_only_if_nobody_is_listening() {
        let now = Instant(0);
        let mut readers = Readers { handover_at: Some(now + TICK), ..Readers::default() };
        assert!(!readers.helper_should_listen(now));
        assert!(readers.hand_over_now());
        assert!(readers.helper_should_listen(now));
        assert!(!readers.hand_over_now());

        readers.is_reading = true;
        assert!(!readers.helper_should_listen(now));
        assert!(!readers.hand_over_now());
        readers.is_reading = false;
        assert!(readers.hand_over_now());
    }
}
