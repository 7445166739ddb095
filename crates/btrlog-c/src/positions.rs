//! Named positions in a log: holds, which keep records, and consumers, which do not.

use std::ffi::c_char;
use std::time::Duration;

use btrlog::blocking;

use crate::arguments::{out, text};
use crate::client::Log;
use crate::handle;
use crate::status::{Status, guard};

/// The body of a call that has a log and a name, and no result.
unsafe fn change(
    log: *const Log,
    name: *const c_char,
    body: impl FnOnce(&blocking::Log, &str) -> btrlog::Result<()>,
) -> Status {
    guard(|| {
        // SAFETY: the host keeps the header's rules.
        let (log, name) = unsafe { (handle::get("log", log)?, text("name", name)?) };
        Ok(body(&log.0, name)?)
    })
}

/// Keeps `lsn` and all later records from being trimmed, by a call or by retention, until the hold is moved or
/// released. A name has 1 to 64 bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_hold(log: *const Log, name: *const c_char, lsn: u64) -> Status {
    // SAFETY: the host keeps the header's rules.
    unsafe { change(log, name, |log, name| log.hold(name, lsn)) }
}

/// Removes a hold, if it exists.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_release(log: *const Log, name: *const c_char) -> Status {
    // SAFETY: the host keeps the header's rules.
    unsafe { change(log, name, blocking::Log::release) }
}

/// Saves the first LSN that the consumer `name` has not dealt with. Unless `expiry_ms` is 0, it is forgotten if it is
/// not saved again within that time. A name has 1 to 64 bytes, and a key needs only the right to read.
///
/// This keeps no record from being trimmed; btrlog_hold does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_save_consumer(
    log: *const Log,
    name: *const c_char,
    next_lsn: u64,
    expiry_ms: u64,
) -> Status {
    let expiry = (expiry_ms > 0).then(|| Duration::from_millis(expiry_ms));
    // SAFETY: the host keeps the header's rules.
    unsafe { change(log, name, |log, name| log.save_consumer(name, next_lsn, expiry)) }
}

/// Where a consumer goes on, or BTRLOG_OK with a `next_lsn` of 0 if it has not been saved, or has expired or been
/// removed. A scan from 0 starts at the first record that is left.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_consumer(log: *const Log, name: *const c_char, next_lsn: *mut u64) -> Status {
    guard(|| {
        // SAFETY: the host keeps the header's rules.
        let (next_lsn, log, name) =
            unsafe { (out("next_lsn", next_lsn)?, handle::get("log", log)?, text("name", name)?) };
        *next_lsn = log.0.consumer(name)?.map_or(0, |consumer| consumer.next_lsn);
        Ok(())
    })
}

/// Forgets a consumer, if it exists.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_remove_consumer(log: *const Log, name: *const c_char) -> Status {
    // SAFETY: the host keeps the header's rules.
    unsafe { change(log, name, blocking::Log::remove_consumer) }
}
