//! What a forked child must not keep. It has none of its parent's threads, so it starts afresh.

#![allow(unsafe_code)]

use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

static GENERATION: AtomicU64 = AtomicU64::new(0);
/// A bit for each descriptor that a child closes, up to the kernel's default limit.
static UNSHARED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; _];

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    for (index, word) in UNSHARED.iter().enumerate().filter(|(_, word)| word.load(Relaxed) != 0) {
        let word = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| word >> bit & 1 == 1) {
            // SAFETY: the descriptor's owner is of an earlier generation, so the child never uses or drops it.
            unsafe { libc::close((index * 64 + bit) as libc::c_int) };
        }
    }
}

/// It differs in each child. What was made in another generation must be neither used nor dropped.
#[inline]
pub fn generation() -> u64 {
    GENERATION.load(Relaxed)
}

/// A descriptor that children do not inherit. One that did would keep a lock or a socket alive after this process.
#[derive(Debug)]
pub struct Unshared<T: AsRawFd>(T);

impl<T: AsRawFd> Unshared<T> {
    pub fn new(descriptor: T) -> Unshared<T> {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler makes only calls that are allowed after a fork, and the library is never unloaded.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        let number = descriptor.as_raw_fd() as usize;
        UNSHARED.get(number / 64).map(|word| word.fetch_or(1 << (number % 64), Relaxed));
        Unshared(descriptor)
    }
}

impl<T: AsRawFd> Deref for Unshared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsRawFd> Drop for Unshared<T> {
    fn drop(&mut self) {
        let number = self.0.as_raw_fd() as usize;
        UNSHARED.get(number / 64).map(|word| word.fetch_and(!(1 << (number % 64)), Relaxed));
    }
}

/// Has `handler` run when the process exits in an orderly way.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the library is never unloaded.
    unsafe { libc::atexit(handler) };
}
