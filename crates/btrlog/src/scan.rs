//! Reading records in order.

use std::future::poll_fn;
use std::ops::{Bound, RangeBounds};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::SystemTime;

use btrlog_proto::admin::Seek;
use btrlog_proto::format::segment::Batch;
use btrlog_proto::reader::{Extension, Reader, Selection};
use btrlog_proto::{self as proto, ErrorKind};
use btrlog_store::from_system_time;
use bytes::Bytes;

use crate::driver::{Owned, Wait, WaitKey};
use crate::log::clamp;

use crate::{Log, Lsn, Record, Result};

/// Committed records in LSN order, from [`Log::scan`] or [`Log::follow`]. It reads ahead by up to about 100 MiB.
///
/// It is also a [`Stream`](futures_core::Stream). There, the item after an [`Unavailable`](crate::ErrorKind::Unavailable)
/// is another try at the same record, and any other error is the last item.
#[derive(Debug)]
pub struct Scan {
    log: Log,
    reader: Owned<Reader>,
    /// The batch that is being read, with the bytes that its records share.
    batch: Option<(Batch, Arc<Bytes>)>,
    waiting: Option<WaitKey>,
    /// As a stream, it has given its last item.
    has_ended: bool,
}

impl Log {
    /// One committed record. An archived one costs a few requests and a block of up to 256 KiB, so use a scan for many.
    pub async fn read(&self, lsn: Lsn) -> Result<Record> {
        let absent = || self.error(ErrorKind::NotFound.because(format!("it has no committed record at LSN {lsn}")));
        self.scan(lsn..=lsn).next().await?.ok_or_else(absent)
    }

    /// The LSN of the first record whose [time](Record::time) is `time` or later, or else the LSN that the next record
    /// will get. Records that are trimmed, or have no time, count as earlier.
    pub async fn seek(&self, time: SystemTime) -> Result<Lsn> {
        Ok(self.run(Seek::new(self.log.clone(), from_system_time(time), self.watermark())).await?.0)
    }

    /// The records in `range`, up to at least the last one that was acknowledged before this call. With no lower bound,
    /// it starts at the first record that has not been trimmed. Only `range` itself can cut a batch.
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
        Scan { log: self.clone(), reader, batch: None, waiting: None, has_ended: false }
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
        poll_fn(|cx| self.poll_fetch(cx)).await
    }

    fn poll_fetch(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool>> {
        while !self.check_fetched() {
            // Dropping the finished batch first lets the next download reuse its memory.
            self.batch = None;
            let batch = ready!(self.reader.poll(Wait::NEWS, &mut self.waiting, cx.waker(), Reader::next_batch));
            let Some(batch) = batch.map_err(|error| self.log.error(error))? else { return Poll::Ready(Ok(false)) };
            let bytes = Arc::new(batch.bytes().clone());
            self.batch = Some((batch, bytes));
        }
        Poll::Ready(Ok(true))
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
        Record::new(lsn.0, self.log.shown_epoch(batch.epoch()), Arc::clone(bytes), range)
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

impl futures_core::Stream for Scan {
    type Item = Result<Record>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Record>>> {
        if self.has_ended {
            return Poll::Ready(None);
        }
        let fetched = ready!(self.poll_fetch(cx));
        self.has_ended = fetched.as_ref().is_err_and(|error| error.kind() != crate::ErrorKind::Unavailable);
        Poll::Ready(fetched.map(|is_fetched| is_fetched.then(|| self.take_fetched())).transpose())
    }
}
