//! Writers with a lease, and standbys.

use std::ffi::{c_char, c_void};
use std::time::Duration;

use btrlog::{WriterOptions, blocking};

use crate::arguments::out;
use crate::client::Log;
use crate::status::{Status, guard};
use crate::writer::{Writer, answer};
use crate::{handle, options};

/// The body of a call that may make a writer.
unsafe fn become_writer(
    log: *const Log,
    options: *const *const c_char,
    writer: *mut *mut Writer,
    open: impl FnOnce(&blocking::Log, &WriterOptions) -> btrlog::Result<Option<blocking::Writer>>,
) -> Status {
    guard(|| {
        // SAFETY: the host keeps the header's rules.
        let (writer, log, options) =
            unsafe { (out("writer", writer)?, handle::get("log", log)?, options::writer(options)?) };
        *writer = open(&log.0, &options)?.map_or(std::ptr::null_mut(), Writer::new_handle);
        Ok(())
    })
}

/// Becomes the log's writer, or fails with BTRLOG_CONFLICT if the last one has not closed it.
///
/// `options` is as for btrlog_connect. The names are lease_ms, name, address, term and if_epoch. Unless `lease_ms` says
/// otherwise, the writer has a lease of 3 s, which the library renews.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_open_with(
    log: *const Log,
    options: *const *const c_char,
    writer: *mut *mut Writer,
) -> Status {
    // SAFETY: the host keeps the header's rules.
    unsafe { become_writer(log, options, writer, |log, options| log.open_with(options).map(Some)) }
}

/// Like btrlog_take_over, with the options of btrlog_open_with. If the log's epoch is no longer `if_epoch`, this fails
/// with BTRLOG_CONFLICT and evicts nobody.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_take_over_with(
    log: *const Log,
    options: *const *const c_char,
    writer: *mut *mut Writer,
) -> Status {
    // SAFETY: the host keeps the header's rules.
    unsafe { become_writer(log, options, writer, |log, options| log.take_over_with(options).map(Some)) }
}

/// Like btrlog_open_with, but it waits, through outages too, until the log is free or its holder's lease has run out.
/// Of any number of standbys, one wins each time. A holder without a lease is never evicted.
///
/// About every 20 ms, it calls `keep_waiting` with `context`, on the caller's thread. If that gives false, this returns
/// BTRLOG_OK with a `writer` of NULL, after closing the log again if it had just won. The callback must return, and not
/// throw or jump out. Both may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_stand_by(
    log: *const Log,
    options: *const *const c_char,
    keep_waiting: Option<unsafe extern "C" fn(context: *mut c_void) -> bool>,
    context: *mut c_void,
    writer: *mut *mut Writer,
) -> Status {
    // SAFETY: the host keeps the header's rules, and its callback takes its context.
    unsafe {
        let keeps_waiting = || keep_waiting.is_none_or(|ask| ask(context));
        become_writer(log, options, writer, |log, options| log.stand_by_while(options, keeps_waiting))
    }
}

/// Whether the writer's lease still holds, without I/O. Ask after reading the host's own state: if it does, no
/// successor had acknowledged a write, so what was read is current. If not, which may pass, btrlog_confirm decides.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_has_lease(writer: *const Writer, has_lease: *mut bool) -> Status {
    // SAFETY: the host keeps the header's rules.
    unsafe { answer(writer, "has_lease", has_lease, |writer| Ok(writer.inner.has_lease())) }
}

/// Waits for at most `timeout_ms`, which may be 0, until a writer with a lease has been fenced, has failed or has
/// closed, and then fails with the reason, which after a close is BTRLOG_FENCED too. BTRLOG_OK says only that no such
/// news has come, and not that the lease holds. Without a lease, this fails with BTRLOG_INVALID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_await_loss(writer: *const Writer, timeout_ms: u64) -> Status {
    guard(|| {
        // SAFETY: the host keeps the header's rules.
        let writer = unsafe { handle::get("writer", writer) }?;
        writer.inner.lost_timeout(Duration::from_millis(timeout_ms)).map_or(Ok(()), |error| Err(error.into()))
    })
}
