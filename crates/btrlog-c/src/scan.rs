//! Reading many records in order, and following a log.

use std::ffi::c_void;
use std::ops::Bound;
use std::task::Poll;
use std::time::Duration;

use btrlog::blocking;

use crate::arguments::out;
use crate::client::Log;
use crate::handle;
use crate::record::{Record, Shown};
use crate::status::{BTRLOG_UNAVAILABLE, Failure, Result, Status, guard};

/// A log's committed records, in order. It reads ahead by up to about 100 MiB.
#[derive(Debug)]
pub struct Scan {
    inner: blocking::Scan,
    /// Keeps the bytes that the host is looking at.
    current: Option<btrlog::Record>,
    /// Points into `current`.
    shown: Option<Shown>,
    /// What a wait has found, and the host has not taken: a record, or the end.
    awaited: Option<Option<btrlog::Record>>,
    /// What has ended it. To report an end instead would pass for success.
    failure: Option<Failure>,
}

impl Scan {
    fn new(inner: blocking::Scan) -> Scan {
        Scan { inner, current: None, shown: None, awaited: None, failure: None }
    }

    /// Returns whether the next record or the end has come in time.
    fn wait(&mut self, timeout: Duration) -> Result<bool> {
        self.failure.clone().map_or(Ok(()), Err)?;
        if self.awaited.is_none() {
            let Poll::Ready(next) = self.inner.next_timeout(timeout) else { return Ok(false) };
            let next = next.transpose().map_err(Failure::from);
            self.failure = next.as_ref().err().filter(|failure| failure.status != BTRLOG_UNAVAILABLE).cloned();
            self.awaited = Some(next?);
        }
        Ok(true)
    }

    fn advance(&mut self) -> Result<Option<&btrlog::Record>> {
        while !self.wait(Duration::MAX)? {}
        self.shown = None;
        self.current = self.awaited.take().flatten();
        Ok(self.current.as_ref())
    }
}

/// Starts to read at `from`, or with 0 at the first record that has not been trimmed. It ends before `until`, or with
/// UINT64_MAX at the log's end. It gives every record that was acknowledged before this call, or fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_scan_start(log: *const Log, from: u64, until: u64, scan: *mut *mut Scan) -> Status {
    // SAFETY: the host keeps the header's rules.
    unsafe { start(log, from, until, scan, blocking::Log::scan) }
}

/// Like btrlog_scan_start, but content with the records that can be had now, such as those in the store while the
/// nodes are down.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_scan_start_partial(
    log: *const Log,
    from: u64,
    until: u64,
    scan: *mut *mut Scan,
) -> Status {
    // SAFETY: the host keeps the header's rules.
    unsafe { start(log, from, until, scan, blocking::Log::scan_partial) }
}

/// Like btrlog_scan_start, but the scan waits for records that are not committed yet, across changes of writer. With
/// UINT64_MAX it never ends, so use btrlog_scan_wait in a program that must be able to stop.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_follow(log: *const Log, from: u64, until: u64, scan: *mut *mut Scan) -> Status {
    // SAFETY: the host keeps the header's rules.
    unsafe { start(log, from, until, scan, blocking::Log::follow) }
}

type Bounds = (Bound<u64>, Bound<u64>);

unsafe fn start(
    log: *const Log,
    from: u64,
    until: u64,
    scan: *mut *mut Scan,
    begin: fn(&blocking::Log, Bounds) -> blocking::Scan,
) -> Status {
    guard(|| {
        // SAFETY: the host keeps the header's rules.
        let (scan, log) = unsafe { (out("scan", scan)?, handle::get("log", log)?) };
        let from = if from == 0 { Bound::Unbounded } else { Bound::Included(from) };
        *scan = handle::new(Scan::new(begin(&log.0, (from, Bound::Excluded(until)))));
        Ok(())
    })
}

/// The next record, or at the end BTRLOG_OK with an `lsn` of 0. `data` belongs to the scan, is not aligned, and is
/// valid until the next of these calls. No record is ever skipped: after BTRLOG_UNAVAILABLE, the next call tries it
/// again, and any other failure is final.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_scan_next(
    scan: *mut Scan,
    lsn: *mut u64,
    data: *mut *const c_void,
    size: *mut usize,
) -> Status {
    guard(|| {
        // SAFETY: the host keeps the header's rules.
        let (lsn, data, size, scan) =
            unsafe { (out("lsn", lsn), out("data", data), out("size", size), handle::get_mut("scan", scan)) };
        let (lsn, data, size, scan) = (lsn?, data?, size?, scan?);
        if let Some(record) = scan.advance()? {
            (*lsn, *data, *size) = (record.lsn(), record.data().as_ptr().cast(), record.data().len());
        }
        Ok(())
    })
}

/// Like btrlog_scan_next, with the record's headers, time and epoch. At the end, `record` is NULL. It belongs to the
/// scan, and is valid until the next call of either.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_scan_next_record(scan: *mut Scan, record: *mut *const Record) -> Status {
    guard(|| {
        // SAFETY: the host keeps the header's rules.
        let (record, scan) = unsafe { (out("record", record)?, handle::get_mut("scan", scan)?) };
        if let Some(shown) = scan.advance()?.map(Shown::borrow) {
            *record = &scan.shown.insert(shown).record;
        }
        Ok(())
    })
}

/// Waits for at most `timeout_ms`, which may be 0, until the next record or the end is here. If `is_ready` is true,
/// the next btrlog_scan_next or btrlog_scan_next_record does not wait. It fails as they would, and takes no record.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_scan_wait(scan: *mut Scan, timeout_ms: u64, is_ready: *mut bool) -> Status {
    guard(|| {
        // SAFETY: the host keeps the header's rules.
        let (is_ready, scan) = unsafe { (out("is_ready", is_ready)?, handle::get_mut("scan", scan)?) };
        *is_ready = scan.wait(Duration::from_millis(timeout_ms))?;
        Ok(())
    })
}

/// At the end of a partial scan: false if it may have ended early, because another client's writer has the log open
/// and its nodes are down or hold records that it has not confirmed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_scan_is_complete(scan: *mut Scan, is_complete: *mut bool) -> Status {
    guard(|| {
        // SAFETY: the host keeps the header's rules.
        let (is_complete, scan) = unsafe { (out("is_complete", is_complete)?, handle::get_mut("scan", scan)?) };
        *is_complete = scan.inner.is_complete();
        Ok(())
    })
}

/// Ends a scan, wherever it is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_scan_free(scan: *mut Scan) {
    // SAFETY: the host keeps the header's rules.
    unsafe { handle::free(scan) }
}
