//! Reading one record, and finding one by its time.

use std::ffi::c_void;

use crate::arguments::out;
use crate::client::Log;
use crate::record::{Record, Shown};
use crate::status::{Result, Status, guard, other, quietly};
use crate::writer::Writer;
use crate::{handle, time};

/// The body of a call that gives the host a copy of one record.
unsafe fn copy_out(data: *mut *mut c_void, size: *mut usize, read: impl FnOnce() -> Result<btrlog::Record>) -> Status {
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

/// Copies one committed record. Give `data` to btrlog_data_free. An archived record costs a few requests and a block of
/// up to 256 KiB, so use a scan for many.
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

/// The body of a call that gives the host a copy of one record, with all that is known about it.
unsafe fn copy_record_out(record: *mut *mut Record, read: impl FnOnce() -> Result<btrlog::Record>) -> Status {
    guard(|| {
        // SAFETY: the host keeps the header's rules.
        let record = unsafe { out("record", record) }?;
        *record = Box::into_raw(Box::new(Shown::copy(&read()?))).cast();
        Ok(())
    })
}

/// Like btrlog_read, with the record's headers, time and epoch. Give `record` to btrlog_record_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_read_record(log: *const Log, lsn: u64, record: *mut *mut Record) -> Status {
    // SAFETY: the host keeps the header's rules.
    unsafe { copy_record_out(record, || Ok(handle::get("log", log)?.0.read(lsn)?)) }
}

/// The same for btrlog_writer_read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_writer_read_record(
    writer: *const Writer,
    lsn: u64,
    record: *mut *mut Record,
) -> Status {
    // SAFETY: the host keeps the header's rules.
    unsafe { copy_record_out(record, || Ok(handle::get("writer", writer)?.inner.read(lsn)?)) }
}

/// Frees what btrlog_read_record or btrlog_writer_read_record has given, with its data and headers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_record_free(record: *mut Record) {
    if !record.is_null() {
        // SAFETY: it comes from `copy_record_out`, and the host gives it up.
        quietly(|| drop(unsafe { Box::from_raw(record.cast::<Shown>()) }));
    }
}

/// The LSN of the first record whose time is `time_us` or later, or else the LSN that the next record will get.
/// Records that are trimmed, or have no time, count as earlier.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_seek(log: *const Log, time_us: u64, lsn: *mut u64) -> Status {
    guard(|| {
        // SAFETY: the host keeps the header's rules.
        let (lsn, log) = unsafe { (out("lsn", lsn)?, handle::get("log", log)?) };
        *lsn = log.0.seek(time::from_micros(time_us))?;
        Ok(())
    })
}
