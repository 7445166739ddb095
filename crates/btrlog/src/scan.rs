//! Reading records in order.

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use btrlog_proto::format::segment::Batch;
use btrlog_proto::reader::{Extension, Reader, Selection};
use btrlog_proto::{self as proto, ErrorKind};
use bytes::Bytes;

use crate::driver::{Owned, Wait};
use crate::log::clamp;
use crate::{Log, Lsn, Result};

/// One record of a log. It shares memory with those that were fetched with it, so copy the data to keep it for long.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    lsn: Lsn,
    data: Part,
}

/// Like a slice of `Bytes`, but made without a call through a table, which costs as much as a small record's checksum.
#[derive(Clone)]
struct Part {
    whole: Arc<Bytes>,
    range: Range<usize>,
}

impl Part {
    #[inline]
    fn bytes(&self) -> &[u8] {
        &self.whole[self.range.clone()]
    }
}

impl PartialEq for Part {
    fn eq(&self, other: &Part) -> bool {
        self.bytes() == other.bytes()
    }
}

impl Eq for Part {}

impl fmt::Debug for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.whole.slice(self.range.clone()).fmt(f)
    }
}

impl Record {
    pub(crate) fn new(lsn: Lsn, data: Bytes) -> Record {
        Record { lsn, data: Part { range: 0..data.len(), whole: Arc::new(data) } }
    }

    /// Its position in the log.
    #[inline]
    pub fn lsn(&self) -> Lsn {
        self.lsn
    }

    /// The bytes that were appended.
    #[inline]
    pub fn data(&self) -> &[u8] {
        self.data.bytes()
    }
}

/// Committed records in LSN order, from [`Log::scan`] or [`Log::follow`]. It reads ahead by up to about 100 MiB.
#[derive(Debug)]
pub struct Scan {
    log: Log,
    reader: Owned<Reader>,
    /// The batch that is being read, with the bytes that its records share.
    batch: Option<(Batch, Arc<Bytes>)>,
}

impl Log {
    /// One committed record. An archived one costs the download of its segment, so use a scan for many.
    pub async fn read(&self, lsn: Lsn) -> Result<Record> {
        let absent = || self.error(ErrorKind::NotFound.because(format!("it has no committed record at LSN {lsn}")));
        self.scan(lsn..=lsn).next().await?.ok_or_else(absent)
    }

    /// The records in `range`, up to at least the last one that was acknowledged before this call. With no lower bound,
    /// it starts at the first record that has not been trimmed.
    ///
    /// It gives them all, or it fails: with [`Unavailable`](crate::ErrorKind::Unavailable) if the nodes cannot say in
    /// time how far the log reaches, and with [`NotFound`](crate::ErrorKind::NotFound) if `range` starts more than one
    /// past the log's end. Just after a writer's death, it waits a second or two for the nodes to settle the end.
    pub fn scan(&self, range: impl RangeBounds<Lsn>) -> Scan {
        self.select(range, Extension::Whole)
    }

    /// Like [`scan`](Self::scan), but content with the records that are known to be committed and can be had now, such
    /// as those in the store while the nodes are down. [`Scan::is_complete`] says whether that was all.
    pub fn scan_partial(&self, range: impl RangeBounds<Lsn>) -> Scan {
        self.select(range, Extension::Partial)
    }

    /// Like [`scan`](Self::scan), but waits for records that are not committed yet, across changes of writer.
    ///
    /// ```
    /// # let cluster = btrlog::testing::Cluster::with_nodes(0).unwrap();
    /// # pollster::block_on(async {
    /// # let client = btrlog::Client::connect(cluster.store()).await?;
    /// # let log = client.create("accounts", Default::default()).await?;
    /// let mut follower = log.follow(..);
    /// let writer = log.open().await?;
    /// writer.append(b"news").await?;
    /// assert_eq!(follower.next().await?.unwrap().data(), b"news");
    /// # btrlog::Result::<()>::Ok(())
    /// # }).unwrap();
    /// ```
    pub fn follow(&self, range: impl RangeBounds<Lsn>) -> Scan {
        self.select(range, Extension::Follow)
    }

    fn select(&self, range: impl RangeBounds<Lsn>, extension: Extension) -> Scan {
        let from = match range.start_bound() {
            Bound::Included(&lsn) => Some(clamp(lsn)),
            Bound::Excluded(&lsn) => Some(clamp(lsn) + 1),
            Bound::Unbounded => None,
        };
        let until = match range.end_bound() {
            Bound::Included(&lsn) => clamp(lsn) + 1,
            Bound::Excluded(&lsn) => clamp(lsn),
            Bound::Unbounded => proto::Lsn::MAX,
        };
        let known = self.watermark();
        let selection = Selection { from, until, extension };
        let reader = self.connection.start(|_| Reader::new(self.log.clone(), selection, known));
        Scan { log: self.clone(), reader, batch: None }
    }
}

impl Scan {
    pub(crate) fn log(&self) -> &Log {
        &self.log
    }

    /// The next record, or `None` at the end. It never skips one: a record that is trimmed or damaged is an error.
    ///
    /// It is cancel-safe, and after an error the next call tries the same record again.
    pub async fn next(&mut self) -> Result<Option<Record>> {
        Ok(if self.check_fetched() || self.fetch().await? { Some(self.take_fetched()) } else { None })
    }

    /// Waits until the next record is here. Returns false at the end.
    pub(crate) async fn fetch(&mut self) -> Result<bool> {
        while !self.check_fetched() {
            // Dropping the finished batch first lets the next download reuse its memory.
            self.batch = None;
            let batch = self.reader.wait(Wait::NEWS, |reader, cx| reader.next_batch(cx)).await;
            let Some(batch) = batch.map_err(|error| self.log.error(error))? else { return Ok(false) };
            let bytes = Arc::new(batch.bytes().clone());
            self.batch = Some((batch, bytes));
        }
        Ok(true)
    }

    /// Checks the next record if it is here, and returns whether it can be taken.
    #[inline]
    pub(crate) fn check_fetched(&mut self) -> bool {
        let Some((batch, _)) = &mut self.batch else { return false };
        batch.check_next().unwrap_or_else(|error| {
            self.pass_over_damage(error);
            false
        })
    }

    /// Every record is made here, and none passes through the slow path's result. That keeps it in registers.
    #[inline]
    pub(crate) fn take_fetched(&mut self) -> Record {
        let (batch, bytes) = self.batch.as_mut().expect("a record has been fetched");
        let (lsn, range) = batch.take_next();
        Record { lsn: lsn.0, data: Part { whole: Arc::clone(bytes), range } }
    }

    /// Has the reader look for the damaged record elsewhere. If no other object has it, the next fetch fails.
    #[cold]
    fn pass_over_damage(&mut self, error: btrlog_proto::Error) {
        let mut core = self.log.connection.lock();
        let (batch, _) = self.batch.take().expect("its record has failed");
        let now = core.now;
        core.client.with(now, self.reader.handle(), |reader, cx| reader.handle_damage(cx, &batch, error));
    }

    /// Whether the next record has been fetched already. If not, it is a good moment to flush any output.
    pub fn is_ready(&self) -> bool {
        self.batch.as_ref().is_some_and(|(batch, _)| !batch.wanted().is_empty())
    }

    /// For [`Log::scan_partial`], once [`next`](Self::next) has returned `None`. False if it may have ended before the log does:
    /// a writer has the log open, and the nodes are down or hold records that it has not confirmed. Any other
    /// scan is complete.
    pub fn is_complete(&self) -> bool {
        self.reader.get(Reader::is_complete)
    }
}
