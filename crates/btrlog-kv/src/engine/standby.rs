//! A replica becomes the primary, with the tree and the cache that it has.

use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::{panic, thread};

use btrlog::blocking::Writer;

use super::{Engine, POLL_INTERVAL, Replica};
use crate::redo::Batch;
use crate::{Error, ErrorKind, Result};

impl Engine {
    /// Returns whether it is the primary.
    pub fn stand_by_while(&self, mut keep_waiting: impl FnMut() -> bool) -> Result<bool> {
        loop {
            self.health.check()?;
            let Some(replica) = self.replica.as_ref().filter(|_| self.is_replica()) else {
                return self.check_writable().and_then(|()| self.check_current()).map(|()| true);
            };
            // Another replica will be quicker than one that is loading a snapshot.
            let is_fit = || self.health.check().is_ok() && !self.is_reloading();
            if let Some(_standing) = replica.standing.try_lock().filter(|_| self.is_replica() && is_fit()) {
                let mut is_wanted = true;
                let won = replica.claimant.stand_by_while(|| {
                    is_wanted = keep_waiting();
                    is_wanted && is_fit()
                })?;
                match won.map(|writer| self.promote(replica, Arc::new(writer))) {
                    Some(Ok(())) => return Ok(true),
                    Some(Err(error))
                        if matches!(error.kind(), ErrorKind::Fenced | ErrorKind::Unavailable)
                            && !error.needs_reopen() =>
                    {
                        tracing::warn!(%error, "the replica could not take over, and goes on standing by");
                    }
                    Some(Err(error)) => return Err(error),
                    None => {}
                }
                if !is_wanted {
                    return Ok(false);
                }
            }
            if !keep_waiting() {
                return Ok(false);
            }
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// If it fails before the last step, the writer is dropped, and this is a replica as before.
    fn promote(&self, replica: &Replica, writer: Arc<Writer>) -> Result<()> {
        let (source, remote) = (&replica.source, self.remote.as_ref().expect("a replica has a log"));
        let catch_up = || {
            let following = replica.pause();
            // A later position may also be a successor's work, if this process has been paused.
            source.check_reach(&writer, self.queue.durable_lsn()).or_else(|error| {
                writer.confirm()?;
                Err(error)
            })?;
            let read = self.catch_up(source, Bound::Excluded(writer.next_lsn()))?;
            source.check_read(&writer, read.position.lsn).map(|()| (following, read))
        };
        // Each takes some requests to the store, and all clients are waiting.
        let (caught_up, primary) = thread::scope(|scope| {
            let claim = thread::Builder::new().spawn_scoped(scope, || replica.claimant.assume(&writer));
            let claim = claim.map_err(|error| Error::io("start a thread", error))?;
            Ok::<_, Error>((catch_up(), claim.join().unwrap_or_else(|panic| panic::resume_unwind(panic))))
        })?;
        let (primary, (_following, read)) = (primary?, caught_up?);
        let is_cut_short = read.position != read.whole;
        if is_cut_short {
            self.apply_durable(Batch::default(), read.position)?;
        }
        remote.lead(primary);
        self.is_replica.store(false, SeqCst);
        // The directory's checkpoint may be older than the log's start, and so far only a replica could restart from it.
        self.ask_for_checkpoint();
        self.mark_start(is_cut_short).and_then(|()| self.health.check())
    }
}
