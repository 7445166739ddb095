//! The bridge's requests to the store, on a thread of their own so that no commit waits for one.

use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use btrlog::blocking::Writer;
use btrlog::{ErrorKind, Lsn};

use crate::archive::Archive;
use crate::{Error, Position, Result};

/// An idle bridge must learn of a takeover too, since its successor needs the slot.
const CONFIRM_PERIOD: Duration = Duration::from_secs(2);
/// Further entries are dropped, which the index allows.
const ENTRIES_MAX: usize = 1024;

/// The thread ends when this is dropped.
pub struct Chores {
    entries: SyncSender<(u32, Position, Lsn)>,
    fence: Arc<OnceLock<Error>>,
}

impl Chores {
    pub fn start(archive: &Archive, writer: &Arc<Writer>) -> Result<Chores> {
        let (entries, queue) = mpsc::sync_channel(ENTRIES_MAX);
        let chores = Chores { entries, fence: Arc::default() };
        let (archive, writer, fence) = (archive.clone(), writer.clone(), chores.fence.clone());
        let mut committed = writer.committed_lsn();
        let work = move || {
            loop {
                match queue.recv_timeout(CONFIRM_PERIOD) {
                    Ok((timeline, segment, lsn)) => _ = archive.index(timeline, segment, lsn),
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => {
                        let is_idle = std::mem::replace(&mut committed, writer.committed_lsn()) == committed;
                        match is_idle.then(|| writer.confirm()) {
                            Some(Err(error)) if !matches!(error.kind(), ErrorKind::Fenced | ErrorKind::NotFound) => {}
                            Some(Err(error)) => return drop(fence.set(error.into())),
                            _ => {}
                        }
                    }
                }
            }
        };
        let spawned = std::thread::Builder::new().name("pg-chores".into()).spawn(work);
        spawned.map(|_| chores).map_err(|error| Error::new(ErrorKind::Other, format!("cannot start a thread: {error}")))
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
