//! Sleeping, and ending another thread's sleep.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::Errno;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};

use crate::{Socket, sys};

/// Ends a [`wait`] or a [`Driver::wait`](crate::Driver::wait) from any thread.
///
/// A wake that finds nobody asleep ends the next wait, and several wakes may count as one. Use one waker (and its
/// clones) per sleeping thread: of two sleepers, one may reset it before the other has seen it.
#[derive(Clone, Debug)]
pub struct Waker {
    eventfd: Arc<File>,
    timerfd: Option<Arc<File>>,
}

impl Waker {
    /// Creates a waker that has not been woken.
    pub fn new() -> io::Result<Waker> {
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Waker { eventfd: Arc::new(eventfd.into()), timerfd: None })
    }

    /// Creates a waker that can also [`wake_in`](Self::wake_in) a while.
    pub fn with_timer() -> io::Result<Waker> {
        let timerfd = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        Ok(Waker { timerfd: Some(Arc::new(timerfd.into())), ..Waker::new()? })
    }

    /// Ends a [`wait`] after `delay`, in place of any earlier such call. Until then the sleeper is not disturbed, which
    /// spares the caller a thread's wake-up. Without a timer, it wakes at once.
    pub fn wake_in(&self, delay: Duration) {
        let setting = Itimerspec { it_interval: timespec(Duration::ZERO), it_value: timespec(delay) };
        let set = |timer: &File| timerfd_settime(timer, TimerfdTimerFlags::empty(), &setting);
        // Zero would switch the timer off.
        if delay.is_zero() || self.timerfd.as_deref().is_none_or(|timer| set(timer).is_err()) {
            self.wake();
        }
    }

    /// Ends the current or the next wait. Never blocks.
    pub fn wake(&self) {
        // Fails only if the counter is full, and then the waker is woken already.
        let _ = (&*self.eventfd).write(&1u64.to_ne_bytes());
    }

    pub(crate) fn reset(&self) {
        // Fails only if the counter is zero already.
        let _ = (&*self.eventfd).read(&mut [0; 8]);
    }

    pub(crate) fn raw_fd(&self) -> RawFd {
        self.eventfd.as_raw_fd()
    }
}

/// Sleeps until `socket` is readable, `waker` is woken (which resets it) or `timeout` passes.
///
/// The timeout is not rounded to milliseconds, and `None` means for ever. A signal ends the wait early.
pub fn wait(socket: Option<&Socket>, waker: &Waker, timeout: Option<Duration>) -> io::Result<()> {
    wait_readable(socket, waker, timeout).map(drop)
}

/// [`wait`], returning whether the socket is worth reading.
pub(crate) fn wait_readable(socket: Option<&Socket>, waker: &Waker, timeout: Option<Duration>) -> io::Result<bool> {
    let eventfd = waker.eventfd.as_fd();
    let socket = socket.map(AsFd::as_fd);
    let timer = waker.timerfd.as_deref().map(AsFd::as_fd);
    // The descriptors that exist come first, in this order. The rest only fill the array, and are not polled.
    let fds = [Some(eventfd), socket.or(timer), timer];
    let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd.unwrap_or(eventfd), PollFlags::IN));
    let count = 1 + usize::from(socket.is_some()) + usize::from(timer.is_some());
    match poll(&mut fds[..count], timeout.map(timespec).as_ref()) {
        Ok(_) => {}
        Err(Errno::INTR) => return Ok(false),
        Err(errno) => return Err(errno.into()),
    }
    let is_ready = |index: usize| !fds[index].revents().is_empty();
    if is_ready(0) {
        waker.reset();
    }
    if let Some(timer) = timer.filter(|_| is_ready(count - 1)) {
        // Fails only if it has been set anew.
        let _ = rustix::io::read(timer, &mut [0; 8]);
    }
    Ok(socket.is_some() && is_ready(1))
}

fn timespec(duration: Duration) -> Timespec {
    sys::clamp_timeout(duration).try_into().expect("the clamped time fits")
}
