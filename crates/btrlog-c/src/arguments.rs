//! Checking the host's pointers. Each is null, or valid for its type until the call returns.

use std::ffi::{CStr, c_char, c_void};

use crate::status::{Failure, Result, invalid};

/// The size of the largest record: 8 MiB.
pub const BTRLOG_RECORD_SIZE_MAX: usize = 8388608;
const _: () = assert!(BTRLOG_RECORD_SIZE_MAX == btrlog::RECORD_SIZE_MAX);

/// The size of the largest batch, where each record counts 16 bytes more than it has: 16 MiB.
pub const BTRLOG_BATCH_SIZE_MAX: usize = 16777216;
const _: () = assert!(BTRLOG_BATCH_SIZE_MAX == btrlog::BATCH_SIZE_MAX);

pub(crate) fn null(name: &str) -> Failure {
    invalid(format!("the argument `{name}` is NULL: pass a valid pointer"))
}

pub(crate) unsafe fn text<'a>(name: &str, text: *const c_char) -> Result<&'a str> {
    if text.is_null() {
        return Err(null(name));
    }
    // SAFETY: it is a C string.
    unsafe { CStr::from_ptr(text) }.to_str().map_err(|error| {
        invalid(format!("the argument `{name}` is not UTF-8 at byte {}: convert it", error.valid_up_to()))
    })
}

pub(crate) unsafe fn record<'a>(data: *const c_void, size: usize) -> Result<&'a [u8]> {
    // Before it becomes a slice, because it may be a negative number in disguise.
    if size > BTRLOG_RECORD_SIZE_MAX {
        return Err(invalid(format!("a record of {size} bytes is too large: split it into records of up to 8 MiB")));
    }
    // SAFETY: it points to `size` bytes.
    unsafe { array("data", data.cast(), size) }
}

/// The caller has checked `count` against a limit. An empty array may be null.
pub(crate) unsafe fn array<'a, T>(name: &str, start: *const T, count: usize) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if start.is_null() => Err(null(name)),
        // SAFETY: it points to `count` items.
        _ => Ok(unsafe { std::slice::from_raw_parts(start, count) }),
    }
}

/// The place for a result, which is cleared so that a failure leaves nothing stale in it.
pub(crate) unsafe fn out<'a, T: Default>(name: &str, place: *mut T) -> Result<&'a mut T> {
    if place.is_null() {
        return Err(null(name));
    }
    // SAFETY: it is writable, and initialised before it is borrowed.
    unsafe {
        place.write(T::default());
        Ok(&mut *place)
    }
}
