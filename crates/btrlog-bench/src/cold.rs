//! What a new client fetches from the store to read one record, and to seek to a time.

use btrlog::blocking::Log;
use btrlog::internal::{ClientExt, LogExt};
use btrlog_proto::format::keys::{self, ObjectKey};
use btrlog_store::Entry;

use crate::{Error, Result, Setup};

/// The requests of one operation, with those that find the log, and the content of the objects that they fetched.
#[derive(Clone, Copy, Debug)]
pub struct Fetched {
    pub requests: u64,
    pub size: u64,
}

/// For the record in the middle of the log's largest segment.
#[derive(Clone, Copy, Debug)]
pub struct ColdCosts {
    /// The size of that segment's records, before compression.
    pub segment_size: u64,
    pub read: Fetched,
    pub seek: Fetched,
}

/// `objects` are those of `log`, which is closed.
pub(crate) fn measure(setup: &Setup, log: &Log, objects: &[Entry]) -> Result<ColdCosts> {
    let folder = keys::folder(&log.to_ref().name);
    let segments = objects.iter().filter_map(|object| match keys::parse(&folder, &object.key) {
        Some((_, ObjectKey::Segment(segment))) => Some(segment),
        _ => None,
    });
    // A log that is small enough may have closed with only a tail.
    let (lsn, segment_size) = match segments.max_by_key(|segment| segment.records_size) {
        Some(segment) => (segment.lsns.start.0.midpoint(segment.lsns.end.0), segment.records_size),
        None => (1, 0),
    };
    let (record, read) = with_new_client(setup, log, |log| log.read(lsn))?;
    let wrong = || Error::other(format!("a seek to the time of record {lsn} did not find it; report this"));
    let time = record.time().ok_or_else(wrong)?;
    let (found, seek) = with_new_client(setup, log, |log| log.seek(time))?;
    // Earlier records may have the same time.
    if found > lsn || log.read(found)?.time() != Some(time) {
        return Err(wrong());
    }
    Ok(ColdCosts { segment_size, read, seek })
}

fn with_new_client<T>(setup: &Setup, log: &Log, work: impl FnOnce(&Log) -> btrlog::Result<T>) -> Result<(T, Fetched)> {
    let client = setup.connect()?;
    let output = work(&client.log(log.name())?)?;
    let sent = client.store().requests();
    Ok((output, Fetched { requests: sent.gets + sent.lists + sent.puts + sent.deletes, size: sent.bytes_down }))
}
