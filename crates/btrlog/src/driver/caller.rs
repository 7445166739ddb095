//! A thread that waits in a blocking call, and how to reach it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Wake;
use std::thread::{self, Thread};

pub(super) struct Caller {
    pub thread: Thread,
    pub is_woken: AtomicBool,
    /// How many of its sleeps have ended, which tells a stale entry among the sleepers from a current one.
    pub sleeps: AtomicU64,
    /// Set while it sleeps on a socket, where unparking would not reach it.
    alarm: Mutex<Option<btrlog_io::Waker>>,
}

impl Caller {
    pub fn new() -> Caller {
        Caller {
            thread: thread::current(),
            is_woken: AtomicBool::new(false),
            sleeps: AtomicU64::new(0),
            alarm: Mutex::new(None),
        }
    }

    /// A late wake may still have its lock. If the process has forked meanwhile, the child would wait for that for ever.
    pub fn is_free(&self) -> bool {
        self.alarm.try_lock().is_ok()
    }

    pub fn set_alarm(&self, alarm: Option<btrlog_io::Waker>) {
        *self.alarm.lock().unwrap_or_else(PoisonError::into_inner) = alarm;
    }
}

impl Wake for Caller {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, SeqCst);
        match &*self.alarm.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(alarm) => alarm.wake(),
            None => self.thread.unpark(),
        }
    }
}
