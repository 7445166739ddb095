//! Reading one record, or many in order.

use std::ffi::c_void;
use std::ops::Bound;

use btrlog::{Record, blocking};

use crate::arguments::out;
use crate::client::Log;
use crate::handle;
use crate::status::{BTRLOG_UNAVAILABLE, Failure, Result, Status, guard, other, quietly};
use crate::writer::Writer;

/// A log's committed records, in order. It reads ahead by up to about 100 MiB.
#[derive(Debug)]
pub struct Scan {
    inner: blocking::Scan,
    /// Keeps the bytes that the host is looking at.
    current: Option<Record>,
    /// What has ended it. To report an end instead would pass for success.
    failure: Option<Failure>,
}

/// The body of a call that gives the host a copy of one record.
unsafe fn copy_out(data: *mut *mut c_void, size: *mut usize, read: impl FnOnce() -> Result<Record>) -> Status {
    guard(|| {
        // SAFETY: the host keeps the header's rules.
        let (data, size) = unsafe { (out("data", data), out("size", size)) };
        let data = data?;
        let size = size?;
        let record = read()?;
        let bytes = record.data();
        // SAFETY: the block is new, and is written only if it exists, within its size.
        unsafe {
            let copy = libc::malloc(bytes.len().max(1));
            if copy.is_null() {
                return Err(other(format!("there is no memory for a record of {} bytes", bytes.len())));
            }
            copy.copy_from_nonoverlapping(bytes.as_ptr().cast(), bytes.len());
            *data = copy;
            *size = bytes.len();
        }
        Ok(())
    })
}

/// Copies one committed record. Give `data` to btrlog_data_free. An archived record costs the download of its segment,
/// so use a scan for many.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_read(log: *const Log, lsn: u64, data: *mut *mut c_void, size: *mut usize) -> Status {
    // SAFETY: the host keeps the header's rules.
    unsafe { copy_out(data, size, || Ok(handle::get("log", log)?.0.read(lsn)?)) }
}

/// Like btrlog_read, for a rollback: recent records come from the writer's memory, even before they commit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_writer_read(
    writer: *const Writer,
    lsn: u64,
    data: *mut *mut c_void,
    size: *mut usize,
) -> Status {
    // SAFETY: the host keeps the header's rules.
    unsafe { copy_out(data, size, || Ok(handle::get("writer", writer)?.inner.read(lsn)?)) }
}

/// Frees what btrlog_read or btrlog_writer_read has given.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_data_free(data: *mut c_void) {
    // SAFETY: it is null, or comes from `malloc`.
    quietly(|| unsafe { libc::free(data) });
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
        *scan =
            handle::new(Scan { inner: begin(&log.0, (from, Bound::Excluded(until))), current: None, failure: None });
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
        scan.failure.clone().map_or(Ok(()), Err)?;
        let next = scan.inner.next().transpose().map_err(Failure::from);
        scan.failure = next.as_ref().err().filter(|failure| failure.status != BTRLOG_UNAVAILABLE).cloned();
        scan.current = next?;
        if let Some(record) = &scan.current {
            (*lsn, *data, *size) = (record.lsn(), record.data().as_ptr().cast(), record.data().len());
        }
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
