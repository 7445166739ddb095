//! Handles, which belong to the process that made them.
//!
//! The child of a fork has none of a client's threads, and may find its lock taken. Worse, a copy of a writer would
//! give the same LSNs to other records, and use the same nonces. So a child never touches what it has inherited.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::arguments::null;
use crate::status::{Result, invalid, other, quietly};

/// Cheaper to read on every append than the process id, and never the same in a descendant.
static FORKS: AtomicU64 = AtomicU64::new(0);

pub(crate) fn count_forks() -> Result<()> {
    // Not a `Once`, which a fork could leave locked. Counting a fork twice does no harm.
    static IS_COUNTING: AtomicBool = AtomicBool::new(false);
    extern "C" fn count() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: the handler is async-signal-safe.
    if !IS_COUNTING.load(Ordering::Acquire) && unsafe { libc::pthread_atfork(None, None, Some(count)) } != 0 {
        return Err(other("the client cannot start: there is no memory for a fork handler"));
    }
    IS_COUNTING.store(true, Ordering::Release);
    Ok(())
}

/// What a handle points to. C sees only a `*mut T`, to an incomplete type.
struct Stamped<T> {
    forks: u64,
    value: T,
}

pub(crate) fn new<T: Send>(value: T) -> *mut T {
    Box::into_raw(Box::new(Stamped { forks: FORKS.load(Ordering::Relaxed), value })).cast()
}

/// `handle` is null, or comes from [`new`] and has not been freed.
unsafe fn check<T>(name: &str, handle: *const T) -> Result<*mut Stamped<T>> {
    let stamped = handle.cast::<Stamped<T>>().cast_mut();
    if stamped.is_null() {
        return Err(null(name));
    }
    // SAFETY: it is live.
    if unsafe { (*stamped).forks } != FORKS.load(Ordering::Relaxed) {
        return Err(invalid(format!("this {name} was made before a fork: connect again in the child")));
    }
    Ok(stamped)
}

pub(crate) unsafe fn get<'a, T: Sync>(name: &str, handle: *const T) -> Result<&'a T> {
    // SAFETY: it is live until the call returns.
    unsafe { Ok(&(*check(name, handle)?).value) }
}

pub(crate) unsafe fn get_mut<'a, T>(name: &str, handle: *mut T) -> Result<&'a mut T> {
    // SAFETY: it is live until the call returns, and no other call uses it.
    unsafe { Ok(&mut (*check(name, handle)?).value) }
}

pub(crate) unsafe fn free<T>(handle: *mut T) {
    // SAFETY: the host gives it up, and no other call uses it.
    quietly(|| unsafe { drop(check("handle", handle).map(|stamped| Box::from_raw(stamped))) });
}
