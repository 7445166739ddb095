//! Keeping the application's signals away from the library's threads.

use std::ptr;

/// These report a thread's own fault. Blocked, they would kill the process without the application's crash handler.
const FAULTS: [libc::c_int; 6] = [libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGSEGV, libc::SIGSYS, libc::SIGTRAP];

struct Restore(libc::sigset_t);

impl Drop for Restore {
    fn drop(&mut self) {
        // SAFETY: the pointer is to a live set.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, ptr::null_mut()) };
    }
}

/// Runs `spawn` with signals blocked, which the threads that it starts inherit. They then take no signal that is meant
/// for the application, and a broken connection gives them `EPIPE` even where `SIGPIPE` is not ignored.
pub fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: a set is an array of integers, and the pointers are to live locals. With these arguments no call fails.
    let _restore = unsafe {
        let mut blocked = std::mem::zeroed();
        let mut before = std::mem::zeroed();
        libc::sigfillset(&mut blocked);
        for signal in FAULTS {
            libc::sigdelset(&mut blocked, signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut before);
        Restore(before)
    };
    spawn()
}
