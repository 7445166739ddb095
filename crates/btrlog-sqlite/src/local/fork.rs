//! What a forked child must not keep. It has none of its parent's threads, so it starts afresh.

#![allow(unsafe_code)]

use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::sync::Once;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

const FORK_PAUSE: Duration = Duration::from_millis(1);

static GENERATION: AtomicU64 = AtomicU64::new(0);
/// A bit for each descriptor that a child closes, up to the kernel's default limit.
static UNSHARED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; _];

/// How many threads have one of SQLite's locks for the extension's own use, and how many are about to fork.
static LOCKERS: AtomicU64 = AtomicU64::new(0);
static FORKERS: AtomicU64 = AtomicU64::new(0);

/// While one lives, a fork waits for up to a second. A child would take a lock of SQLite's for held for ever.
#[derive(Debug)]
pub struct NoFork(());

impl NoFork {
    pub fn begin() -> NoFork {
        loop {
            LOCKERS.fetch_add(1, SeqCst);
            let guard = NoFork(());
            if FORKERS.load(SeqCst) == 0 {
                return guard;
            }
            drop(guard);
            std::thread::sleep(FORK_PAUSE);
        }
    }
}

impl Drop for NoFork {
    fn drop(&mut self) {
        LOCKERS.fetch_sub(1, SeqCst);
    }
}

extern "C" fn before_fork() {
    FORKERS.fetch_add(1, SeqCst);
    (0..1000).take_while(|_| LOCKERS.load(SeqCst) > 0).for_each(|_| std::thread::sleep(FORK_PAUSE));
}

extern "C" fn in_parent() {
    FORKERS.fetch_sub(1, SeqCst);
}

extern "C" fn in_child() {
    FORKERS.store(0, SeqCst);
    LOCKERS.store(0, SeqCst);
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
        // SAFETY: the child's handler makes only calls that are allowed after a fork, and the library is never unloaded.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) });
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
