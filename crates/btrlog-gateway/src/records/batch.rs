//! A log's records, as S2's readers get them.

use btrlog::{Log, Record, Scan};
use bytes::Bytes;
use futures_util::FutureExt;
use s2_api::data::Format;
use s2_api::v1::stream::{self as api, proto};
use s2_common::record::StreamPosition;

use crate::error::Result;
use crate::settings::to_ms;

pub type Entry = proto::SequencedRecord;

pub const COUNT_MAX: usize = 1000;
pub const BYTES_MAX: usize = 1 << 20;

/// It is a copy, since a record shares its memory with all that were fetched with it.
pub fn entry(record: &Record) -> Entry {
    let header =
        |(name, value)| proto::Header { name: Bytes::copy_from_slice(name), value: Bytes::copy_from_slice(value) };
    Entry {
        seq_num: record.lsn() - 1,
        timestamp: record.time().map_or(0, to_ms),
        headers: record.headers().map(header).collect(),
        body: Bytes::copy_from_slice(record.data()),
    }
}

/// The size that S2's limits count.
pub fn metered_size(entry: &Entry) -> usize {
    8 + entry.headers.iter().map(|header| 2 + header.name.len() + header.value.len()).sum::<usize>() + entry.body.len()
}

pub fn position_after(entry: &Entry) -> StreamPosition {
    StreamPosition { seq_num: entry.seq_num + 1, timestamp: entry.timestamp }
}

/// Waits for one record, and adds those that need no waiting, up to about `bytes_max`. It is empty at the scan's end.
pub async fn next_entries(scan: &mut Scan, bytes_max: usize) -> btrlog::Result<Vec<Entry>> {
    let (mut entries, mut bytes, mut next) = (Vec::new(), 0, scan.next().await?);
    while let Some(record) = next {
        entries.push(entry(&record));
        bytes += metered_size(&entries[entries.len() - 1]);
        // After an error, the scan's next call tries the same record again.
        next = (entries.len() < COUNT_MAX && bytes < bytes_max).then(|| scan.next().now_or_never()?.ok()?).flatten();
    }
    Ok(entries)
}

/// The position after the last record that anybody has been told of.
pub async fn find_tail(log: &Log) -> Result<StreamPosition> {
    loop {
        // That may lag, but a scan gives all that was acknowledged before it began, or it fails.
        let info = log.info().await?;
        let from = info.committed_lsn.max(info.first_lsn);
        let (mut scan, mut tail) = (log.scan(from..), StreamPosition { seq_num: from - 1, timestamp: 0 });
        loop {
            match scan.next().await {
                Ok(Some(record)) => {
                    tail = StreamPosition { seq_num: record.lsn(), timestamp: record.time().map_or(0, to_ms) }
                }
                Ok(None) => return Ok(tail),
                Err(error) if error.kind() == btrlog::ErrorKind::Trimmed => break,
                Err(error) => return Err(error.into()),
            }
        }
    }
}

pub fn to_json(format: Format, batch: &proto::ReadBatch) -> api::ReadBatch {
    let record = |entry: &Entry| api::SequencedRecord {
        seq_num: entry.seq_num,
        timestamp: entry.timestamp,
        headers: entry
            .headers
            .iter()
            .map(|it| api::Header(format.encode(&it.name), format.encode(&it.value)))
            .collect(),
        body: format.encode(&entry.body),
    };
    let tail = batch.tail.map(|tail| api::StreamPosition { seq_num: tail.seq_num, timestamp: tail.timestamp });
    api::ReadBatch { records: batch.records.iter().map(record).collect(), tail }
}
