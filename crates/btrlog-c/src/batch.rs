//! Appending records that commit together, and that may have headers or a time.

use std::ffi::c_void;

use crate::arguments::{BTRLOG_BATCH_SIZE_MAX, BTRLOG_RECORD_SIZE_MAX, array, record};
use crate::record::Header;
use crate::status::{Result, Status, invalid};
use crate::time;
use crate::writer::{Writer, answer};

/// What counts towards the limits besides the host's bytes: for each record, for each header, and for having headers.
const RECORD_OVERHEAD: usize = 16;
const HEADER_OVERHEAD: usize = 8;
const HEADERS_OVERHEAD: usize = 4;

/// A record to append. Leave what you do not need at zero.
#[derive(Debug)]
#[repr(C)]
pub struct NewRecord {
    /// It may be NULL if `size` is 0.
    pub data: *const c_void,
    pub size: usize,
    /// It may be NULL if `header_count` is 0. Headers count towards the record's 8 MiB, with 8 bytes more for each and
    /// 4 for all.
    pub headers: *const Header,
    pub header_count: usize,
    /// With 0, the present. If the log's last record is later, it gets that record's time. One that is more than a day
    /// ahead of this machine's clock is refused.
    pub time_us: u64,
}

/// Returns it with its size. Each size is checked before it is used, since it may be a negative number in disguise.
unsafe fn convert<'a>(given: &NewRecord) -> Result<(btrlog::NewRecord<'a>, usize)> {
    let too_large = || invalid("a record has more than 8 MiB with its headers: make them smaller, or split it");
    // SAFETY: it points to `size` bytes.
    let mut new = btrlog::NewRecord::new(unsafe { record(given.data, given.size) }?);
    if given.header_count > BTRLOG_RECORD_SIZE_MAX / HEADER_OVERHEAD {
        return Err(too_large());
    }
    let mut size = given.size + if given.header_count > 0 { HEADERS_OVERHEAD } else { 0 };
    // SAFETY: it points to `header_count` headers.
    for header in unsafe { array("headers", given.headers, given.header_count) }? {
        size = (size + HEADER_OVERHEAD).saturating_add(header.name_size).saturating_add(header.value_size);
        if size > BTRLOG_RECORD_SIZE_MAX {
            return Err(too_large());
        }
        // SAFETY: each points to as many bytes as its size says.
        new = unsafe {
            let name = array::<u8>("name", header.name.cast(), header.name_size)?;
            new.header(name, array::<u8>("value", header.value.cast(), header.value_size)?)
        };
    }
    Ok((if given.time_us == 0 { new } else { new.time(time::from_micros(given.time_us)) }, size))
}

/// Returns it with its size. Headers are copied here, so this cannot leave the limit to the client.
unsafe fn batch<'a>(records: *const NewRecord, count: usize) -> Result<(Vec<btrlog::NewRecord<'a>>, usize)> {
    let too_large =
        || invalid("this batch is over the limit of 16 MiB, where each record counts 16 bytes more: split it up");
    if count > BTRLOG_BATCH_SIZE_MAX / RECORD_OVERHEAD {
        return Err(too_large());
    }
    let (mut batch, mut total) = (Vec::with_capacity(count), 0);
    // SAFETY: it points to `count` records.
    for given in unsafe { array("records", records, count) }? {
        // SAFETY: the host keeps the header's rules.
        let (new, size) = unsafe { convert(given) }?;
        total += size + RECORD_OVERHEAD;
        if total > BTRLOG_BATCH_SIZE_MAX {
            return Err(too_large());
        }
        batch.push(new);
    }
    Ok((batch, total))
}

/// Like btrlog_append, for one or more records that are all in the log or none is, after any crash or takeover. They
/// get consecutive LSNs that end with `last`, and commit together.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_append_batch(
    writer: *const Writer,
    records: *const NewRecord,
    count: usize,
    last: *mut u64,
) -> Status {
    let append = |writer: &Writer| {
        // SAFETY: the host keeps the header's rules.
        let (batch, _) = unsafe { batch(records, count) }?;
        let lsns = writer.inner.append_batch(&batch)?;
        writer.notify();
        Ok(lsns.end - 1)
    };
    // SAFETY: the host keeps the header's rules.
    unsafe { answer(writer, "last", last, append) }
}

/// Like btrlog_append_batch, but it never waits. If the window has no room for all, it appends nothing and returns
/// BTRLOG_OK with a `last` of 0: try again when the writer's descriptor is readable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_try_append_batch(
    writer: *const Writer,
    records: *const NewRecord,
    count: usize,
    last: *mut u64,
) -> Status {
    let append = |writer: &Writer| {
        // SAFETY: the host keeps the header's rules.
        let (batch, size) = unsafe { batch(records, count) }?;
        let lsns = writer.inner.try_append_batch(&batch)?;
        match lsns {
            Some(_) => writer.notify(),
            None => writer.wait_for_room(size),
        }
        Ok(lsns.map_or(0, |lsns| lsns.end - 1))
    };
    // SAFETY: the host keeps the header's rules.
    unsafe { answer(writer, "last", last, append) }
}
