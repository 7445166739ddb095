//! Appending without being the log's writer.

use std::ops::Range;
use std::task::Poll;

use btrlog_proto::ErrorKind;
use btrlog_proto::chain::{Appender, Condition};
use btrlog_proto::format::settings::Mode;
use btrlog_proto::limits::check_record_size;

use crate::driver::Wait;
use crate::log::clamp;
use crate::{Log, Lsn, Result};

impl Log {
    /// Appends one or more records, and returns their LSNs once they are committed.
    ///
    /// In mode [`Chain`](crate::Mode::Chain), any number of processes may call this at once. The records, of up to
    /// 32 MiB in all, commit together and exactly once, and concurrent calls on this handle and its clones share a
    /// commit. If the future is dropped, or the error says so, the outcome is unknown;
    /// [`append_at`](Self::append_at) can then be repeated safely.
    ///
    /// In the other modes it opens a [`Writer`](crate::Writer), appends and closes it, which is slow, and fails with
    /// [`Conflict`](crate::ErrorKind::Conflict) while the log has one. Cut short, it is like any writer that crashes:
    /// the first few records may be in the log, and the log has to be taken over or fenced.
    pub async fn append(&self, records: &[impl AsRef<[u8]>]) -> Result<Range<Lsn>> {
        self.append_if(None, records).await
    }

    /// Like [`append`](Self::append), but only if the first record gets `lsn`. Otherwise it appends nothing, and fails
    /// with [`Conflict`](crate::ErrorKind::Conflict).
    pub async fn append_at(&self, lsn: Lsn, records: &[impl AsRef<[u8]>]) -> Result<Range<Lsn>> {
        self.append_if(Some(lsn), records).await
    }

    async fn append_if(&self, lsn: Option<Lsn>, records: &[impl AsRef<[u8]>]) -> Result<Range<Lsn>> {
        if records.is_empty() {
            return Err(self.error(ErrorKind::Invalid.because("there is nothing to append: give at least one record")));
        }
        let first = match self.settings.mode {
            Mode::Chain if self.shards() == 1 => self.append_to_chain(lsn, records).await?,
            _ => self.append_as_writer(lsn, records).await?,
        };
        Ok(first..first + records.len() as u64)
    }

    async fn append_to_chain(&self, lsn: Option<Lsn>, records: &[impl AsRef<[u8]>]) -> Result<Lsn> {
        self.check_writable()?;
        let appender = self.appender.get_or_init(|| self.connection.start(|_| Appender::new(self.log.clone())));
        let condition = Condition { lsn: lsn.map(clamp), epoch: None };
        let mut promise = None;
        let mut began_at = None;
        let first = appender.wait(Wait::NEWS.with_timeout(), |appender, cx| {
            if promise.is_none() {
                promise = appender.submit(cx, records.iter().map(AsRef::as_ref), condition)?;
            }
            match promise.as_ref().and_then(|promise| promise.outcome()) {
                Some(outcome) => Poll::Ready(outcome.inspect(|_| {
                    cx.count_committed(records.len() as u64, records.iter().map(|it| it.as_ref().len() as u64).sum())
                })),
                None => appender.check_patience(cx, *began_at.get_or_insert(cx.now())).map(|()| Poll::Pending)?,
            }
        });
        Ok(first.await.map_err(|error| self.error(error))?.0)
    }

    async fn append_as_writer(&self, lsn: Option<Lsn>, records: &[impl AsRef<[u8]>]) -> Result<Lsn> {
        records.iter().try_for_each(|it| check_record_size(it.as_ref().len())).map_err(|error| self.error(error))?;
        let writer = self.open().await?;
        let first = writer.next_lsn();
        if let Some(expected) = lsn.filter(|&lsn| lsn != first) {
            writer.close().await?;
            return Err(self.error(btrlog_proto::chain::unexpected(clamp(expected), clamp(first))));
        }
        for record in records {
            writer.append(record.as_ref()).await?;
        }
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
