//! Appending without being the log's writer.

use std::ops::Range;
use std::task::Poll;

use btrlog_proto::chain::{Appender, Condition};
use btrlog_proto::format::content::check_batch;
use btrlog_proto::format::settings::Mode;
use btrlog_proto::limits::BATCH_SIZE_MAX;

use crate::driver::Wait;
use crate::log::clamp;
use crate::record::contents;
use crate::{Appendable, Log, Lsn, Result};

impl Log {
    /// Appends one or more records as [a batch](crate::Writer::append_batch), and returns their LSNs once they are
    /// committed.
    ///
    /// In mode [`Chain`](crate::Mode::Chain), any number of processes may call this at once. The batch may have 64 MiB,
    /// it commits exactly once, and concurrent calls on this handle and its clones share a commit. If the future is
    /// dropped, or the error says so, the outcome is unknown; [`append_at`](Self::append_at) can then be repeated safely.
    ///
    /// In the other modes it opens a [`Writer`](crate::Writer), appends and closes it, which is slow, and fails with
    /// [`Conflict`](crate::ErrorKind::Conflict) while the log has one. Cut short, it is like any writer that crashes:
    /// the batch may be in the log, and the log has to be taken over or fenced.
    pub async fn append(&self, records: &[impl Appendable]) -> Result<Range<Lsn>> {
        self.append_if(None, records).await
    }

    /// Like [`append`](Self::append), but only if the first record gets `lsn`. Otherwise it appends nothing, and fails
    /// with [`Conflict`](crate::ErrorKind::Conflict).
    pub async fn append_at(&self, lsn: Lsn, records: &[impl Appendable]) -> Result<Range<Lsn>> {
        self.append_if(Some(lsn), records).await
    }

    async fn append_if(&self, lsn: Option<Lsn>, records: &[impl Appendable]) -> Result<Range<Lsn>> {
        let first = match self.settings.mode {
            Mode::Chain if self.shards() == 1 => self.append_to_chain(lsn, records, |_| false).await?,
            _ => self.append_as_writer(lsn, records).await?,
        };
        Ok(first..first + records.len() as u64)
    }

    pub(crate) async fn append_to_chain(
        &self,
        lsn: Option<Lsn>,
        records: &[impl Appendable],
        ends_batch: impl Fn(usize) -> bool + Copy,
    ) -> Result<Lsn> {
        self.check_writable()?;
        let appender = self.appender.get_or_init(|| self.connection.start(|_| Appender::new(self.log.clone())));
        let condition = Condition { lsn: lsn.map(clamp), epoch: None };
        let mut promise = None;
        let mut began_at = None;
        let first = appender.wait(Wait::NEWS.with_timeout(), |appender, cx| {
            if promise.is_none() {
                promise = appender.submit_batches(cx, contents(records), ends_batch, condition)?;
            }
            match promise.as_ref().and_then(|promise| promise.outcome()) {
                Some(outcome) => Poll::Ready(outcome.inspect(|_| {
                    cx.count_committed(records.len() as u64, contents(records).map(|it| it.size() as u64).sum())
                })),
                None => appender.check_patience(cx, *began_at.get_or_insert(cx.now())).map(|()| Poll::Pending)?,
            }
        });
        Ok(first.await.map_err(|error| self.error(error))?.0)
    }

    async fn append_as_writer(&self, lsn: Option<Lsn>, records: &[impl Appendable]) -> Result<Lsn> {
        check_batch(contents(records), btrlog_store::clock(), BATCH_SIZE_MAX).map_err(|error| self.error(error))?;
        let writer = self.open().await?;
        let first = writer.next_lsn();
        if let Some(expected) = lsn.filter(|&lsn| lsn != first) {
            writer.close().await?;
            return Err(self.error(btrlog_proto::chain::unexpected(clamp(expected), clamp(first))));
        }
        writer.append_batch(records).await?;
        match writer.close().await {
            // A caller who saw an error would append them again.
            Err(error) if writer.committed_lsn() + 1 < writer.next_lsn() => Err(error),
            _ => Ok(first),
        }
    }

    /// Waits until a chain's background work is done, or stuck.
    pub(crate) async fn finish_housekeeping(&self) {
        if let Some(appender) = self.appender.get() {
            appender
                .wait(Wait::NEWS, |appender, _| if appender.is_idle() { Poll::Ready(()) } else { Poll::Pending })
                .await;
        }
    }
}
