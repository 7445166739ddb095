//! The bridge's requests to the store, on a thread of their own so that no commit waits for one.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use btrlog::blocking::Writer;
use btrlog::{ErrorKind, Lsn};

use crate::archive::{Archive, RollCall};
use crate::{Error, Position, Result};

/// A server that has only dropped the connection is back sooner.
const RECONNECTION_PATIENCE: Duration = Duration::from_secs(1);
const POLL_PERIOD: Duration = Duration::from_millis(20);
/// Further entries are dropped, which the index allows.
const ENTRIES_MAX: usize = 1024;

/// How the chores learn from the pump whether the server lives.
#[derive(Debug, Default)]
pub struct Pulse {
    pub is_streaming: AtomicBool,
    /// The pump clears it when it next hears from the server.
    pub is_wanted: AtomicBool,
}

/// The thread ends when this is dropped.
pub struct Chores {
    entries: SyncSender<(u32, Position, Lsn)>,
    fence: Arc<OnceLock<Error>>,
    pub pulse: Arc<Pulse>,
}

impl Pulse {
    fn is_felt(&self) -> bool {
        let began = Instant::now();
        self.is_wanted.store(true, Relaxed);
        while self.is_wanted.load(Relaxed) {
            let is_streaming = self.is_streaming.load(Relaxed);
            if began.elapsed() > if is_streaming { RollCall::SERVER_PATIENCE } else { RECONNECTION_PATIENCE } {
                return false;
            }
            std::thread::sleep(POLL_PERIOD);
        }
        true
    }
}

fn answer_roll_call(archive: &Archive, writer: &Writer, pulse: &Pulse) -> Result<()> {
    let Some(question) = archive.roll_call()?.open_question() else { return Ok(()) };
    let is_streaming = pulse.is_felt();
    // A bridge that has been replaced does not speak for the log.
    writer.confirm()?;
    archive.answer(question, is_streaming)
}

impl Chores {
    pub fn start(archive: &Archive, writer: &Arc<Writer>) -> Result<Chores> {
        let (entries, queue) = mpsc::sync_channel(ENTRIES_MAX);
        let chores = Chores { entries, fence: Arc::default(), pulse: Arc::default() };
        let (archive, writer, fence, pulse) =
            (archive.clone(), writer.clone(), chores.fence.clone(), chores.pulse.clone());
        let (mut committed, mut round_at) = (writer.committed_lsn(), Instant::now() + RollCall::PERIOD);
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
                round_at = Instant::now() + RollCall::PERIOD;
                // A failure is tried again in the next round.
                _ = answer_roll_call(&archive, &writer, &pulse);
                // An idle bridge must learn of a takeover too, since its successor needs the slot.
                let is_idle = std::mem::replace(&mut committed, writer.committed_lsn()) == committed;
                if let Some(Err(error)) = is_idle.then(|| writer.confirm())
                    && matches!(error.kind(), ErrorKind::Fenced | ErrorKind::NotFound)
                {
                    return drop(fence.set(error.into()));
                }
            }
        };
        std::thread::Builder::new().name("pg-chores".into()).spawn(work).map(|_| chores).map_err(Error::no_thread)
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
