//! A record on its way into a log, and one that has been read.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use btrlog_proto::Time;
use btrlog_proto::format::content::{Content, put_header};
use btrlog_proto::format::record::Record as Encoded;
use bytes::Bytes;

use crate::Lsn;
use btrlog_store::{from_system_time, to_system_time};

/// A record to append that has headers, or a time of your choice. For any other, its bytes will do.
///
/// ```
/// # let cluster = btrlog::testing::Cluster::with_nodes(0).unwrap();
/// # pollster::block_on(async {
/// # let client = btrlog::Client::connect(cluster.store()).await?;
/// # let log = client.create("orders", Default::default()).await?;
/// log.append(&[btrlog::NewRecord::new(b"{}").header("type", "order")]).await?;
/// let record = log.read(1).await?;
/// assert!(record.headers().eq([(&b"type"[..], &b"order"[..])]));
/// # btrlog::Result::<()>::Ok(())
/// # }).unwrap();
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct NewRecord<'a> {
    data: &'a [u8],
    headers: Vec<u8>,
    time: Time,
}

impl<'a> NewRecord<'a> {
    /// A record with these bytes.
    pub fn new(data: &'a [u8]) -> NewRecord<'a> {
        NewRecord { data, headers: Vec::new(), time: Time::NONE }
    }

    /// Adds a header. Names and values are any bytes, names may repeat, and the order is kept. Headers count towards the
    /// record's 8 MiB, with 8 bytes more for each and 4 for all.
    pub fn header(mut self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> NewRecord<'a> {
        put_header(&mut self.headers, name.as_ref(), value.as_ref());
        self
    }

    /// Gives it this time in place of the present. If the log's last record is later, it gets that record's time. One
    /// that is more than a day ahead of this machine's clock makes the append fail.
    pub fn time(self, time: SystemTime) -> NewRecord<'a> {
        NewRecord { time: from_system_time(time), ..self }
    }
}

mod sealed {
    pub trait Sealed {
        fn content(&self) -> super::Content<'_>;
    }
}

/// What a batch can be made of: anything that is bytes, or a [`NewRecord`].
pub trait Appendable: sealed::Sealed {}

impl<T: AsRef<[u8]>> Appendable for T {}
impl Appendable for NewRecord<'_> {}

impl<T: AsRef<[u8]>> sealed::Sealed for T {
    #[inline]
    fn content(&self) -> Content<'_> {
        Content::of(self.as_ref())
    }
}

impl sealed::Sealed for NewRecord<'_> {
    fn content(&self) -> Content<'_> {
        Content { time: self.time, headers: &self.headers, data: self.data }
    }
}

pub(crate) fn contents(records: &[impl Appendable]) -> impl Iterator<Item = Content<'_>> + Clone {
    records.iter().map(sealed::Sealed::content)
}

/// One record of a log. It shares memory with those that were fetched with it, so copy the data to keep it for long.
#[derive(Clone)]
pub struct Record {
    lsn: Lsn,
    epoch: u64,
    /// This and `range` are like a slice of `Bytes`, but made without a call through a table, which costs as much as a
    /// small record's checksum.
    fetched: Arc<Bytes>,
    range: Range<usize>,
}

impl Record {
    /// The encoded record lies at `range`.
    #[inline]
    pub(crate) fn new(lsn: Lsn, epoch: u64, fetched: Arc<Bytes>, range: Range<usize>) -> Record {
        Record { lsn, epoch, fetched, range }
    }

    #[inline]
    fn encoded(&self) -> Encoded<'_> {
        Encoded::parse(&self.fetched[self.range.clone()]).expect("it has been checked")
    }

    /// Its position in the log.
    #[inline]
    pub fn lsn(&self) -> Lsn {
        self.lsn
    }

    /// The bytes that were appended.
    #[inline]
    pub fn data(&self) -> &[u8] {
        self.encoded().content().data
    }

    /// When it was appended, to the microsecond, or the time that it was given. It never falls within a log, whatever the
    /// writers' clocks do. A record from before btrlog kept times has none.
    pub fn time(&self) -> Option<SystemTime> {
        to_system_time(self.encoded().content().time)
    }

    /// The [epoch](crate::LogInfo::epoch) in which it was committed, so all records of one epoch are from one writer. It
    /// is 0 in a [`Chain`](crate::Mode::Chain), where anybody may append.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Each header's name and value, in the order in which they were given.
    pub fn headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> + Clone {
        self.encoded().content().headers()
    }

    /// Whether it is the last record of its batch, as one that was appended by itself is. A reader that applies records
    /// to a state has a consistent one after each of these.
    pub fn ends_batch(&self) -> bool {
        !self.encoded().marks().has_next
    }
}

impl PartialEq for Record {
    fn eq(&self, other: &Record) -> bool {
        self.lsn == other.lsn && self.encoded().content() == other.encoded().content()
    }
}

impl Eq for Record {}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let data = self.fetched.slice_ref(self.data());
        f.debug_struct("Record")
            .field("lsn", &self.lsn)
            .field("time", &self.time())
            .field("data", &data)
            .finish_non_exhaustive()
    }
}
