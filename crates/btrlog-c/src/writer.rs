//! Writing, from threads or from an event loop.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Waker;

use btrlog::blocking;

use crate::arguments::{out, record};
use crate::client::Log;
use crate::handle;
use crate::notifier::Notifier;
use crate::status::{BTRLOG_OK, Result, Status, guard, other};

/// The one writer of a log.
#[derive(Debug)]
pub struct Writer {
    pub(crate) inner: blocking::Writer,
    /// Made on demand, so that a host with many logs and no event loop spends no descriptors.
    notifier: OnceLock<Arc<Notifier>>,
    /// The size of the smallest record or batch that is waiting for room.
    refused: Mutex<Option<usize>>,
}

impl Writer {
    pub(crate) fn new_handle(inner: blocking::Writer) -> *mut Writer {
        handle::new(Writer { inner, notifier: OnceLock::new(), refused: Mutex::new(None) })
    }

    fn notifier(&self) -> Result<&Arc<Notifier>> {
        if let Some(notifier) = self.notifier.get() {
            return Ok(notifier);
        }
        let notifier = Notifier::new()
            .map_err(|error| other(format!("the writer cannot get a descriptor: {error}; check `ulimit -n`")))?;
        Ok(self.notifier.get_or_init(|| Arc::new(notifier)))
    }

    /// Has the event loop call [`btrlog_poll`], which sends and starts to watch.
    pub(crate) fn notify(&self) {
        if let Some(notifier) = self.notifier.get() {
            notifier.notify();
        }
    }

    fn refused(&self) -> MutexGuard<'_, Option<usize>> {
        self.refused.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Only a change notifies, or a host that tries again after every poll would spin.
    pub(crate) fn wait_for_room(&self, size: usize) {
        let mut refused = self.refused();
        if refused.is_none_or(|smallest| size < smallest) {
            *refused = Some(size);
            self.notify();
        }
    }
}

/// The body of a call that has a writer and one result.
pub(crate) unsafe fn answer<T: Default>(
    writer: *const Writer,
    name: &str,
    place: *mut T,
    body: impl FnOnce(&Writer) -> Result<T>,
) -> Status {
    guard(|| {
        // SAFETY: the host keeps the header's rules.
        let (place, writer) = unsafe { (out(name, place)?, handle::get("writer", writer)?) };
        *place = body(writer)?;
        Ok(())
    })
}

/// Becomes the log's writer. The last one can commit nothing more, and all that it did commit lies below
/// btrlog_next_lsn. So may some records whose outcome it never learned.
///
/// `term` is 0, unless the host numbers its leaders. If the log has seen a higher one, this fails with BTRLOG_FENCED
/// and evicts nobody.
///
/// The new writer has no lease. If the last one had one, this returns only when that is over.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_take_over(log: *const Log, term: u64, writer: *mut *mut Writer) -> Status {
    guard(|| {
        // SAFETY: the host keeps the header's rules.
        let (writer, log) = unsafe { (out("writer", writer)?, handle::get("log", log)?) };
        *writer = Writer::new_handle(log.0.take_over_in_term(term)?);
        Ok(())
    })
}

/// The LSN that the next record will get. It never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_next_lsn(writer: *const Writer, lsn: *mut u64) -> Status {
    // SAFETY: the host keeps the header's rules.
    unsafe { answer(writer, "lsn", lsn, |writer| Ok(writer.inner.next_lsn())) }
}

/// This record and all before it are durable. It never waits, and works after BTRLOG_FENCED too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_committed_lsn(writer: *const Writer, lsn: *mut u64) -> Status {
    // SAFETY: the host keeps the header's rules.
    unsafe { answer(writer, "lsn", lsn, |writer| Ok(writer.inner.committed_lsn())) }
}

/// Copies a record and gives it its LSN. It waits only for room in the window, so the record is not durable yet.
/// If it fails, nothing was appended. `data` may be NULL if `size` is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_append(
    writer: *const Writer,
    data: *const c_void,
    size: usize,
    lsn: *mut u64,
) -> Status {
    // SAFETY: the host keeps the header's rules.
    unsafe {
        answer(writer, "lsn", lsn, |writer| {
            Ok(writer.inner.append(record(data, size)?).inspect(|_| writer.notify())?)
        })
    }
}

/// Waits until `lsn` and all records before it are durable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_sync(writer: *const Writer, lsn: u64) -> Status {
    // SAFETY: the host keeps the header's rules.
    guard(|| Ok(unsafe { handle::get("writer", writer) }?.inner.sync(lsn)?))
}

/// Like btrlog_append, but it never waits. If the window is full, it appends nothing and returns BTRLOG_OK with an
/// `lsn` of 0: try again when the writer's descriptor is readable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_try_append(
    writer: *const Writer,
    data: *const c_void,
    size: usize,
    lsn: *mut u64,
) -> Status {
    let append = |writer: &Writer| {
        // SAFETY: the host keeps the header's rules.
        let lsn = writer.inner.try_append(unsafe { record(data, size) }?)?;
        match lsn {
            Some(_) => writer.notify(),
            None => writer.wait_for_room(size),
        }
        Ok(lsn.unwrap_or(0))
    };
    // SAFETY: the host keeps the header's rules.
    unsafe { answer(writer, "lsn", lsn, append) }
}

/// A descriptor that is readable when btrlog_poll should be called: after an append, a commit or a failure, when a
/// full window has room again, and sometimes for no reason. It suits poll and epoll, edge-triggered too.
///
/// It belongs to the writer. Do not read or close it, and take it out of the event loop before freeing the writer.
/// After a failure, `fd` is -1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_writer_fd(writer: *const Writer, fd: *mut c_int) -> Status {
    // SAFETY: the host keeps the header's rules.
    let status = unsafe { answer(writer, "fd", fd, |writer| Ok(writer.notifier()?.fd())) };
    if status != BTRLOG_OK && !fd.is_null() {
        // SAFETY: as above.
        unsafe { fd.write(-1) };
    }
    status
}

/// Clears the descriptor, sends what has been appended, and gives the last durable LSN. It never waits, and may be
/// called at any time.
///
/// It fails as btrlog_sync would, but sets `committed` even then. While the outcome is unknown the writer keeps trying,
/// and the descriptor keeps working.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_poll(writer: *const Writer, committed: *mut u64) -> Status {
    guard(|| {
        // SAFETY: the host keeps the header's rules.
        let (committed, writer) = unsafe { (out("committed", committed)?, handle::get("writer", writer)?) };
        let notifier = writer.notifier()?;
        notifier.clear();
        let mut refused = writer.refused();
        let progress = writer.inner.watch(&Waker::from(notifier.clone()), *refused);
        if progress.may_retry {
            *refused = None;
        }
        *committed = progress.committed_lsn;
        progress.error.map_or(Ok(()), |error| Err(error.into()))
    })
}

/// Finds out whether this is still the log's writer, and fails with BTRLOG_FENCED if not. An idle writer without a lease
/// does not otherwise learn of a takeover.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_confirm(writer: *const Writer) -> Status {
    // SAFETY: the host keeps the header's rules.
    guard(|| Ok(unsafe { handle::get("writer", writer) }?.inner.confirm()?))
}

/// Like btrlog_trim, but only while this is the log's writer. Otherwise it trims nothing, and fails with BTRLOG_FENCED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_writer_trim(writer: *const Writer, before: u64, first: *mut u64) -> Status {
    // SAFETY: the host keeps the header's rules.
    unsafe { answer(writer, "first", first, |writer| Ok(writer.inner.trim(before)?)) }
}

/// Commits all that was appended, and puts the rest of the log in the store. If the store is down, it can be called
/// again. The writer must still be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_close(writer: *const Writer) -> Status {
    // SAFETY: the host keeps the header's rules.
    guard(|| Ok(unsafe { handle::get("writer", writer) }?.inner.close()?))
}

/// Without btrlog_close, this is like a crash: committed records are safe, and later ones may or may not survive.
/// A writer with a lease gives the log up in the background, for as long as its connection lasts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_writer_free(writer: *mut Writer) {
    // SAFETY: the host keeps the header's rules.
    unsafe { handle::free(writer) }
}
