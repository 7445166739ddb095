//! Records that have been read and are yet to be appended.

use btrlog::NewRecord;
use btrlog_proto::Time;
use btrlog_proto::format::content::Content;
use btrlog_proto::format::record::OVERHEAD;

/// The records of whole batches, back to back in memory that can serve again.
#[derive(Debug, Default)]
pub struct Batches {
    bytes: Vec<u8>,
    records: Vec<Entry>,
    size: usize,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    time: Time,
    headers_size: u32,
    data_size: u32,
    ends_batch: bool,
}

fn new_record(content: Content<'_>) -> NewRecord<'_> {
    let record =
        btrlog_store::to_system_time(content.time).into_iter().fold(NewRecord::new(content.data), NewRecord::time);
    content.headers().fold(record, |record, (name, value)| record.header(name, value))
}

impl Batches {
    /// Adds a record that is within the limit of one.
    #[inline]
    pub(super) fn push(&mut self, content: Content<'_>) {
        let (headers_size, data_size) = (content.headers.len() as u32, content.data.len() as u32);
        self.bytes.extend_from_slice(content.headers);
        self.bytes.extend_from_slice(content.data);
        self.records.push(Entry { time: content.time, headers_size, data_size, ends_batch: false });
        self.size += OVERHEAD + content.size();
    }

    #[inline]
    pub(super) fn end_batch(&mut self) {
        self.records.last_mut().into_iter().for_each(|last| last.ends_batch = true);
    }

    pub fn extend(&mut self, later: &Batches) {
        self.bytes.extend_from_slice(&later.bytes);
        self.records.extend_from_slice(&later.records);
        self.size += later.size;
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.records.clear();
        self.size = 0;
    }

    /// The number of records.
    pub fn count(&self) -> u64 {
        self.records.len() as u64
    }

    /// Whether the record at this index is the last of its batch.
    pub fn ends_batch(&self, index: usize) -> bool {
        self.records[index].ends_batch
    }

    /// As the limit of a batch counts it.
    pub fn size(&self) -> usize {
        self.size
    }

    pub(super) fn contents(&self) -> impl Iterator<Item = Content<'_>> {
        let mut rest = &self.bytes[..];
        self.records.iter().map(move |entry| {
            let (headers, data);
            (headers, rest) = rest.split_at(entry.headers_size as usize);
            (data, rest) = rest.split_at(entry.data_size as usize);
            Content { time: entry.time, headers, data }
        })
    }

    /// Lends the records as the client takes them. A single one needs no allocation.
    #[inline]
    pub fn with_records<T>(&self, append: impl FnOnce(&[NewRecord<'_>]) -> T) -> T {
        let mut records = self.contents().map(new_record);
        match self.records.len() {
            1 => append(records.next().as_slice()),
            _ => append(&records.collect::<Vec<_>>()),
        }
    }
}
