//! Appending write batches, and telling SlateDB which are durable.
//!
//! A batch goes from SlateDB's write loop to `feed`, which appends it, and on to `confirm`, which reports its commit.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use btrlog::Lsn;
use futures_util::FutureExt;
use slatedb::RowEntry;
use slatedb::wal::{WalError, WalEvent, WalFlushResult, WalObserver, WalStatus, WalStatusListener, WalWriter};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::binding::Binding;
use crate::error::{is_passing, message, of_log, unavailable};
use crate::folder::Folder;
use crate::{Result, Wal, record};

/// `append` waits while this much is not durable, which bounds both channels.
const PENDING_SIZE_MAX: usize = 16 << 20;
const RETRY_PAUSE: Duration = Duration::from_millis(200);

struct Batch {
    records: Vec<Vec<u8>>,
    receipt: Receipt,
}

#[derive(Clone, Copy)]
struct Receipt {
    /// The WAL ID of the batch's last record.
    id: u64,
    seq: u64,
    rows: usize,
    size: usize,
}

#[derive(Clone)]
struct Progress {
    status: watch::Sender<WalStatus>,
    listeners: Arc<Mutex<Vec<WalStatusListener>>>,
}

impl Progress {
    /// Changes the status and tells the listeners, unless the WAL has closed: that status is final.
    fn announce(&self, event: fn(WalStatus) -> WalEvent, change: impl FnOnce(&mut WalStatus)) {
        let listeners = self.listeners.lock().unwrap();
        if self.status().is_ok() {
            self.status.send_modify(change);
            let status = self.status.borrow().clone();
            listeners.iter().for_each(|listener| listener(event(status.clone())));
        }
    }

    fn close(&self, reason: WalError) {
        self.announce(WalEvent::WalClosed, |status| status.closed_reason = Some(reason));
    }

    async fn until(self, is_so: impl Fn(&WalStatus) -> bool) -> Result<()> {
        let mut changes = self.status.subscribe();
        let waited = changes.wait_for(|it| is_so(it) || it.closed_reason.is_some()).await;
        let status = waited.map_err(|_| WalError::Closed)?.clone();
        // Lets the listeners finish, so that SlateDB counts as durable whatever a flush has returned for.
        drop(self.listeners.lock());
        status.closed_reason.clone().filter(|_| !is_so(&status)).map_or(Ok(()), Err)
    }
}

impl WalObserver for Progress {
    fn status(&self) -> Result<WalStatus, WalStatus> {
        let status = self.status.borrow().clone();
        if status.closed_reason.is_some() { Err(status) } else { Ok(status) }
    }

    fn subscribe(&self, listener: WalStatusListener) -> Result<()> {
        self.listeners.lock().unwrap().push(listener);
        Ok(())
    }
}

pub(crate) struct Writer {
    log: Arc<btrlog::Writer>,
    tag: u64,
    last_id: u64,
    /// The batch that waits to learn its replay point.
    staged: Mutex<Option<Batch>>,
    batches: UnboundedSender<(Batch, u64)>,
    progress: Progress,
    task: JoinHandle<()>,
}

impl Writer {
    /// Starts the task that appends and confirms. `guarded` is the replay point whose guard is already in place.
    pub(crate) fn start(wal: Wal, binding: &Binding, log: btrlog::Writer, folder: Folder, guarded: u64) -> Writer {
        let last_id = binding.id(log.next_lsn() - 1);
        let status = watch::Sender::new(WalStatus {
            closed_reason: None,
            estimated_bytes: 0,
            last_flushed_wal_id: last_id,
            last_flushed_seq: None,
            buffered_wal_entries_count: 0,
        });
        let log = Arc::new(log);
        let progress = Progress { status, listeners: Arc::default() };
        let pipeline = Pipeline { wal, binding: binding.clone(), log: log.clone(), folder, progress: progress.clone() };
        let (batches, to_feed) = unbounded_channel();
        let task = tokio::spawn(async move {
            let (appended, to_confirm) = unbounded_channel();
            let ended = tokio::try_join!(pipeline.feed(to_feed, appended, guarded), pipeline.confirm(to_confirm));
            pipeline.progress.close(ended.err().unwrap_or(WalError::Closed));
        });
        Writer { log, tag: binding.tag, last_id, staged: Mutex::default(), batches, progress, task }
    }

    fn check(&self) -> Result<()> {
        self.progress.status()?;
        match *self.staged.lock().unwrap() {
            Some(_) => Err(WalError::InternalError(message("`should_flush_memtable` must follow each `append`"))),
            None => Ok(()),
        }
    }
}

#[async_trait]
impl WalWriter for Writer {
    async fn append(&mut self, rows: &[RowEntry]) -> Result<()> {
        self.progress.clone().until(|status| status.estimated_bytes < PENDING_SIZE_MAX).await?;
        self.check()?;
        let Some(last) = rows.last() else { return Ok(()) };
        let records = record::encode(self.tag, rows);
        self.last_id += records.len() as u64;
        let size = records.iter().map(Vec::len).sum();
        self.progress.status.send_modify(|status| {
            status.estimated_bytes += size;
            status.buffered_wal_entries_count += rows.len();
        });
        let receipt = Receipt { id: self.last_id, seq: last.seq, rows: rows.len(), size };
        *self.staged.lock().unwrap() = Some(Batch { records, receipt });
        Ok(())
    }

    /// SlateDB asks this right after each `append`, and it is the only way to learn that the replay point has moved.
    /// The size of the memtable bounds a replay well enough, so the answer is always no.
    fn should_flush_memtable(&self, replay_after: u64) -> bool {
        if let Some(batch) = self.staged.lock().unwrap().take() {
            // If the task has ended, the status says why.
            let _ = self.batches.send((batch, replay_after));
        }
        false
    }

    async fn flush(&mut self) -> Result<WalFlushResult> {
        self.check()?;
        let wal_id = self.last_id;
        let completion = self.progress.clone().until(move |status| status.last_flushed_wal_id >= wal_id).boxed();
        Ok(WalFlushResult { wal_id, completion })
    }

    fn observer(&self) -> Box<dyn WalObserver> {
        Box::new(self.progress.clone())
    }

    fn status(&self) -> Result<WalStatus, WalStatus> {
        self.progress.status()
    }

    async fn close(&mut self) -> Result<()> {
        self.task.abort();
        let was_open = self.progress.status().is_ok();
        self.progress.close(WalError::Closed);
        let closed = self.log.close().await.map_err(of_log);
        if was_open { closed } else { Ok(()) }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.task.abort();
        self.progress.close(WalError::Closed);
    }
}

struct Pipeline {
    wal: Wal,
    binding: Binding,
    log: Arc<btrlog::Writer>,
    folder: Folder,
    progress: Progress,
}

impl Pipeline {
    async fn feed(
        &self,
        mut batches: UnboundedReceiver<(Batch, u64)>,
        appended: UnboundedSender<Receipt>,
        mut guarded: u64,
    ) -> Result<()> {
        while let Some((batch, replay_after)) = batches.recv().await {
            if replay_after != guarded {
                if !self.wal.guard(&self.folder, replay_after).await.map_err(unavailable)? {
                    return Err(WalError::Fenced);
                }
                guarded = replay_after;
            }
            let mut lsn: Lsn = 0;
            for record in &batch.records {
                // An append that fails has appended nothing.
                lsn = persist(|| self.log.append(record)).await?;
            }
            if self.binding.id(lsn) != batch.receipt.id {
                return Err(self.wal.refuse(format!("a batch got LSN {lsn}, out of turn; open the database again")));
            }
            if batches.is_empty() {
                // Sends the records now, though `confirm` may be waiting for earlier ones. It will see any error.
                let _ = self.log.sync(lsn).now_or_never();
            }
            let _ = appended.send(batch.receipt);
        }
        Ok(())
    }

    async fn confirm(&self, mut appended: UnboundedReceiver<Receipt>) -> Result<()> {
        let mut next = None;
        loop {
            let Some(mut durable) = (if next.is_some() { next.take() } else { appended.recv().await }) else {
                return Ok(());
            };
            persist(|| self.log.sync(self.binding.lsn(durable.id))).await?;
            let committed = self.binding.id(self.log.committed_lsn());
            while let Ok(later) = appended.try_recv() {
                if later.id > committed {
                    next = Some(later);
                    break;
                }
                durable = Receipt { rows: durable.rows + later.rows, size: durable.size + later.size, ..later };
            }
            self.progress.announce(WalEvent::WalFlushed, |status| {
                status.last_flushed_wal_id = durable.id;
                status.last_flushed_seq = Some(durable.seq);
                status.estimated_bytes -= durable.size;
                status.buffered_wal_entries_count -= durable.rows;
            });
        }
    }
}

/// Waits out an outage, as SlateDB does with its store.
async fn persist<T, F: Future<Output = btrlog::Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    loop {
        match attempt().await {
            Err(error) if is_passing(&error) => tracing::warn!("writes wait for the log: {error}"),
            outcome => return outcome.map_err(of_log),
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}
