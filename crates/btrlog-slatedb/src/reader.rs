//! Reading write batches back.

use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use btrlog::{ErrorKind, Log, Lsn, Record, Scan};
use slatedb::wal::{
    SlateDbWalReader, SlateDbWalReaderBuilder, WalError, WalFileRange, WalIterator, WalReader, WalRows,
};

use crate::binding::Binding;
use crate::error::{message, of_log, unavailable};
use crate::{Result, Wal, record};

/// The first ID, and the one after the last if there is an end.
pub(crate) fn bounds(WalFileRange(start, end): &WalFileRange) -> (u64, Option<u64>) {
    let from = match *start {
        Bound::Included(id) => id,
        Bound::Excluded(id) => id.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let until = match *end {
        Bound::Included(id) => Some(id.saturating_add(1)),
        Bound::Excluded(id) => Some(id),
        Bound::Unbounded => None,
    };
    (from, until)
}

#[async_trait]
impl WalReader for Wal {
    async fn iterator(&self, range: WalFileRange) -> Result<Box<dyn WalIterator>> {
        if range.0 == Bound::Unbounded {
            return Err(WalError::InternalError(message("a range of WAL IDs needs a start")));
        }
        let (from, until) = bounds(&range);
        Ok(Box::new(self.batches(from, until).await?))
    }

    /// Covers every write that was durable before the call, or fails.
    async fn last_wal_file_id(&self, replay_after: u64) -> Result<u64> {
        let Some((binding, log)) = self.source().await? else {
            return self.native()?.last_wal_file_id(replay_after).await;
        };
        Ok(binding.id(last_lsn(&log).await?).max(replay_after))
    }
}

/// For one `DbReader`. It opens with every durable write, but then makes do with what is known to be committed, since
/// SlateDB closes a reader whose poll fails.
pub(crate) struct Polled {
    wal: Wal,
    is_open: AtomicBool,
}

impl Polled {
    pub(crate) fn new(wal: Wal) -> Polled {
        Polled { wal, is_open: AtomicBool::new(false) }
    }
}

#[async_trait]
impl WalReader for Polled {
    async fn iterator(&self, range: WalFileRange) -> Result<Box<dyn WalIterator>> {
        self.wal.iterator(range).await
    }

    async fn last_wal_file_id(&self, replay_after: u64) -> Result<u64> {
        if self.is_open.swap(true, Relaxed)
            && let Some((binding, log)) = self.wal.source().await?
        {
            return Ok(binding.id(log.info().await.map_err(of_log)?.committed_lsn).max(replay_after));
        }
        self.wal.last_wal_file_id(replay_after).await
    }
}

/// Waits while a writer may have committed more than the nodes can confirm.
async fn last_lsn(log: &Log) -> Result<Lsn> {
    let info = log.info().await.map_err(of_log)?;
    let mut last = info.committed_lsn;
    if !info.complete {
        let mut scan = log.scan(last + 1..);
        while let Some(record) = scan.next().await.map_err(of_log)? {
            last = record.lsn();
        }
    }
    Ok(last)
}

impl Wal {
    /// `None` for a database that uses SlateDB's own WAL.
    async fn source(&self) -> Result<Option<(Binding, Log)>> {
        let Some(binding) = self.checked_binding(&self.folder().await?).await? else { return Ok(None) };
        let log = self.bound_log(&binding).await?;
        Ok(Some((binding, log)))
    }

    fn native(&self) -> Result<SlateDbWalReader> {
        let builder = SlateDbWalReaderBuilder::new().with_object_store(Arc::new(self.objects.clone()));
        builder.with_path(self.path.clone()).build().map_err(unavailable)
    }

    pub(crate) async fn batches(&self, from: u64, until: Option<u64>) -> Result<Batches> {
        Batches::new(self, self.source().await?, from, until).await
    }
}

/// The batches in a range of WAL IDs: those in SlateDB's own files, then those in the log.
pub(crate) struct Batches {
    native: Option<Box<dyn WalIterator>>,
    logged: Option<Logged>,
}

impl Batches {
    pub(crate) async fn new(wal: &Wal, source: Option<(Binding, Log)>, from: u64, until: Option<u64>) -> Result<Self> {
        let native_until = until.into_iter().chain(source.as_ref().map(|(binding, _)| binding.id(1))).min();
        let mut native = None;
        if native_until.is_none_or(|until| from < until) {
            let range = WalFileRange(Bound::Included(from), native_until.map_or(Bound::Unbounded, Bound::Excluded));
            native = Some(wal.native()?.iterator(range).await?);
        }
        Ok(Batches { native, logged: source.map(|(binding, log)| Logged::new(wal, binding, log, from, until)) })
    }
}

#[async_trait]
impl WalIterator for Batches {
    async fn next(&mut self) -> Result<Option<WalRows>> {
        if let Some(native) = &mut self.native {
            match native.next().await? {
                None => self.native = None,
                rows => return Ok(rows),
            }
        }
        match &mut self.logged {
            Some(logged) => logged.next().await,
            None => Ok(None),
        }
    }
}

/// The batches whose last record is in a range of the log.
pub(crate) struct Logged {
    wal: Wal,
    binding: Binding,
    log: Log,
    scan: Option<Scan>,
    next: Lsn,
    until: Option<Lsn>,
    /// What has been read of the current batch, and the index of its next part. `None` before the first batch.
    partial: Option<(Vec<u8>, u32)>,
}

impl Logged {
    pub(crate) fn new(wal: &Wal, binding: Binding, log: Log, from: u64, until: Option<u64>) -> Logged {
        let next = binding.lsn(from).max(1);
        let until = until.map(|id| binding.lsn(id));
        Logged { wal: wal.clone(), binding, log, scan: None, next, until, partial: None }
    }

    pub(crate) async fn next(&mut self) -> Result<Option<WalRows>> {
        while self.until.is_none_or(|until| self.next < until) {
            let record = self.record().await?;
            // After an error, the next call comes to the same record again.
            let scan = self.scan.take();
            let lsn = record.lsn();
            let refuse = |reason| self.wal.refuse(format!("the record at LSN {lsn} {reason}"));
            let part = record::parse(self.binding.tag, record.data()).map_err(refuse)?;
            let mut body = match self.partial.take() {
                // This drops any batch that a crash cut short.
                _ if part.index == 0 => Vec::new(),
                Some((body, index)) if index == part.index => body,
                None if u64::from(part.index) < lsn => {
                    self.next = lsn - u64::from(part.index);
                    self.partial = Some((Vec::new(), 0));
                    continue;
                }
                _ => return Err(refuse("continues a batch that does not precede it; the log is damaged")),
            };
            body.extend_from_slice(part.body);
            if !part.is_last {
                self.scan = scan;
                self.next = lsn + 1;
                self.partial = Some((body, part.index + 1));
                continue;
            }
            let rows = record::decode(body.into()).ok_or_else(|| refuse("ends a batch that is damaged"))?;
            self.scan = scan;
            self.next = lsn + 1;
            self.partial = Some((Vec::new(), 0));
            return Ok(Some(WalRows { rows, last_consumed_wal_file_id: self.binding.id(lsn) }));
        }
        Ok(None)
    }

    async fn record(&mut self) -> Result<Record> {
        let scan = self.scan.get_or_insert_with(|| match self.until {
            Some(until) => self.log.scan(self.next..until),
            None => self.log.follow(self.next..),
        });
        let lsn = self.next;
        match scan.next().await {
            Ok(Some(record)) => Ok(record),
            Ok(None) => Err(self.wal.refuse(format!("LSN {lsn} is asked for, but the log ends before it"))),
            Err(error) if error.kind() == ErrorKind::Trimmed => Err(trimmed(&self.wal, &self.binding, lsn).await?),
            Err(error) => Err(of_log(error)),
        }
    }
}

/// SlateDB's reader takes `WalTruncated` for the end of the WAL, which is right only if nothing needs the record.
async fn trimmed(wal: &Wal, binding: &Binding, lsn: Lsn) -> Result<WalError> {
    let id = binding.id(lsn);
    if let Some(latest) = wal.manifest(None).await?
        && wal.replays(&latest).await?.iter().any(|(ids, _)| ids.contains(&id))
    {
        return Ok(wal.refuse(format!(
            "LSN {lsn} has been trimmed, though the database or a checkpoint needs it; leave trimming to SlateDB's \
             collector. `Wal::abandon` gives up the writes in the log"
        )));
    }
    Ok(WalError::WalTruncated(id))
}
