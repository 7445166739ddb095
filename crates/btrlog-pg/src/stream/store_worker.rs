//! The bridge's requests to the store, on a thread of their own so that no commit waits for one.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use btrlog::blocking::Writer;
use btrlog::{ErrorKind, Lsn};

use super::status::Status;
use crate::archive::{Archive, Probe};
use crate::{Error, Position, Result};

/// A server that has only dropped the connection is back within this time, so it is not reported as dead.
const RECONNECTION_PATIENCE: Duration = Duration::from_secs(1);
const POLL_PERIOD: Duration = Duration::from_millis(20);
/// How often it looks for a new backup.
const CATALOG_PERIOD: Duration = Duration::from_secs(60);
/// Further entries are dropped, which the index allows.
const ENTRIES_MAX: usize = 1024;

/// How the worker learns from the forwarder whether the server lives.
#[derive(Debug)]
pub struct Liveness {
    pub status: Arc<Status>,
    /// The forwarder clears it when it next hears from the server.
    pub is_wanted: AtomicBool,
}

/// The thread ends when this is dropped.
pub struct StoreWorker {
    entries: SyncSender<(u32, Position, Lsn)>,
    fence: Arc<OnceLock<Error>>,
    pub liveness: Arc<Liveness>,
}

impl Liveness {
    fn server_answers(&self) -> bool {
        let began = Instant::now();
        self.is_wanted.store(true, Relaxed);
        while self.is_wanted.load(Relaxed) {
            let is_streaming = self.status.is_streaming.load(Relaxed);
            if began.elapsed() > if is_streaming { Probe::SERVER_PATIENCE } else { RECONNECTION_PATIENCE } {
                return false;
            }
            std::thread::sleep(POLL_PERIOD);
        }
        true
    }
}

fn answer_probe(archive: &Archive, writer: &Writer, liveness: &Liveness) -> Result<()> {
    let Some(question) = archive.probe()?.open_question() else { return Ok(()) };
    let is_streaming = liveness.server_answers();
    // A bridge that has been replaced does not speak for the log.
    writer.confirm()?;
    archive.answer(question, is_streaming)
}

impl StoreWorker {
    pub fn start(archive: &Archive, writer: &Arc<Writer>, status: &Arc<Status>) -> Result<StoreWorker> {
        let liveness = Arc::new(Liveness { status: status.clone(), is_wanted: false.into() });
        let (entries, queue) = mpsc::sync_channel(ENTRIES_MAX);
        let store_worker = StoreWorker { entries, fence: Arc::default(), liveness };
        let archive = archive.clone();
        let writer = writer.clone();
        let fence = store_worker.fence.clone();
        let liveness = store_worker.liveness.clone();
        let mut committed = writer.committed_lsn();
        let mut round_at = Instant::now() + Probe::PERIOD;
        let mut looked_at = Instant::now();
        let work = move || {
            loop {
                match queue.recv_timeout(round_at.saturating_duration_since(Instant::now())) {
                    Ok((timeline, segment, lsn)) => _ = archive.index(timeline, segment, lsn),
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => {}
                }
                if Instant::now() < round_at {
                    continue;
                }
                round_at = Instant::now() + Probe::PERIOD;
                // A failure is tried again in the next round.
                _ = answer_probe(&archive, &writer, &liveness);
                if looked_at.elapsed() > CATALOG_PERIOD {
                    looked_at = Instant::now();
                    archive.catalog().iter().for_each(|catalog| liveness.status.note_backups(catalog));
                }
                // An idle bridge must learn of a takeover too, since its successor needs the slot.
                let is_idle = std::mem::replace(&mut committed, writer.committed_lsn()) == committed;
                if let Some(Err(error)) = is_idle.then(|| writer.confirm())
                    && matches!(error.kind(), ErrorKind::Fenced | ErrorKind::NotFound)
                {
                    return drop(fence.set(error.into()));
                }
            }
        };
        std::thread::Builder::new().name("pg-store".into()).spawn(work).map(|_| store_worker).map_err(Error::no_thread)
    }

    /// Record `lsn` has committed, and holds the first byte of `segment`.
    pub fn index(&self, timeline: u32, segment: Position, lsn: Lsn) {
        let _ = self.entries.try_send((timeline, segment, lsn));
    }

    /// Fails once the log is known to be another's.
    pub fn check(&self) -> Result<()> {
        self.fence.get().cloned().map_or(Ok(()), Err)
    }
}
