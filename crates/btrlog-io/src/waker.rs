//! Sleeping, and ending another thread's sleep.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, RawFd};
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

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
        // SAFETY: the call takes no pointers.
        let fd = sys::check(unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) })?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Waker { eventfd: Arc::new(unsafe { File::from_raw_fd(fd as RawFd) }), timerfd: None })
    }

    /// One on which [`wake_in`](Self::wake_in) can wait.
    pub fn with_timer() -> io::Result<Waker> {
        let flags = libc::TFD_CLOEXEC | libc::TFD_NONBLOCK;
        // SAFETY: the call takes no pointers.
        let fd = sys::check(unsafe { libc::timerfd_create(libc::CLOCK_MONOTONIC, flags) })?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        let timerfd = Some(Arc::new(unsafe { File::from_raw_fd(fd as RawFd) }));
        Ok(Waker { timerfd, ..Waker::new()? })
    }

    /// Ends a [`wait`] after `delay`, in place of any earlier such call. Until then the sleeper is not disturbed, which
    /// spares the caller a thread's wake-up. Without a timer, it wakes at once.
    pub fn wake_in(&self, delay: Duration) {
        let it_value = timespec(sys::clamp_timeout(delay));
        let setting = libc::itimerspec { it_interval: timespec(Duration::ZERO), it_value };
        // SAFETY: `setting` is a live local, and the old setting is not asked for.
        let set = |timer: &File| unsafe { libc::timerfd_settime(timer.as_raw_fd(), 0, &setting, ptr::null_mut()) };
        // Zero would switch the timer off.
        if delay.is_zero() || self.timerfd.as_deref().is_none_or(|timer| set(timer) != 0) {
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
    // ppoll skips a negative descriptor.
    let socket_fd = socket.map_or(-1, |socket| socket.as_fd().as_raw_fd());
    let timer_fd = waker.timerfd.as_ref().map_or(-1, |timer| timer.as_raw_fd());
    let mut fds = [socket_fd, waker.raw_fd(), timer_fd].map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
    let timeout = timeout.map(sys::clamp_timeout).map(timespec);
    let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: `fds` has the stated length, and `timeout` is null or points to a live local.
    match sys::check(unsafe { libc::ppoll(fds.as_mut_ptr(), fds.len() as _, timeout, ptr::null()) }) {
        Ok(_) => {}
        Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(false),
        Err(error) => return Err(error),
    }
    if fds[1].revents != 0 {
        waker.reset();
    }
    if let Some(mut timer) = waker.timerfd.as_deref().filter(|_| fds[2].revents != 0) {
        // Fails only if it has been set anew.
        let _ = timer.read(&mut [0; 8]);
    }
    Ok(fds[0].revents != 0)
}

fn timespec(duration: Duration) -> libc::timespec {
    // SAFETY: it holds only integers; some targets add private padding.
    let mut time: libc::timespec = unsafe { std::mem::zeroed() };
    time.tv_sec = duration.as_secs() as _;
    time.tv_nsec = duration.subsec_nanos() as _;
    time
}
