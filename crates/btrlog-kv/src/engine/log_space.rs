//! Finding room in the local log, and giving back what it no longer needs.

use super::{Checkpointer, Engine};
use crate::{ErrorKind, Result};

impl Engine {
    /// On a full disk the log may be small, and other commits may fill it again right after a checkpoint. So a commit
    /// that the log could hold takes checkpoints until it has its turn.
    pub(super) fn reserve_log(&self, size: usize) -> Result<()> {
        let log = &self.queue.log;
        let could_fit = || log.as_local().is_some_and(|log| log.could_hold(size));
        loop {
            match log.reserve(self.queue.pending() + size) {
                Err(error) if error.kind() == ErrorKind::DiskFull && could_fit() => self.checkpoint()?,
                reserved => return reserved,
            };
        }
    }

    /// Takes a checkpoint, and leaves the log as small as the commits since then allow.
    pub(super) fn checkpoint_and_shrink_log(&self) -> Result<()> {
        self.checkpoint()?;
        self.shrink_log(&mut self.checkpointer.lock(), 0)
    }

    /// It is called about once in each checkpoint interval, whether or not anything has changed.
    pub(super) fn give_back_unneeded_log(&self) -> Result<()> {
        let Some(log) = self.queue.log.as_local() else { return Ok(()) };
        self.shrink_log(&mut self.checkpointer.lock(), log.end_period())
    }

    fn shrink_log(&self, checkpointer: &mut Checkpointer, least: u64) -> Result<()> {
        let Some(log) = self.queue.log.as_local() else { return Ok(()) };
        let size = log.size_after_cut(least, self.queue.pending());
        if size >= log.size() {
            return Ok(());
        }
        self.health.check()?;
        self.health.guard(|| {
            // The other way round, a crash would leave a file that seems to have lost records.
            checkpointer.lower_log_size(size)?;
            let commit_lock = self.commit_lock.lock();
            log.cut(size, self.queue.pending(), commit_lock)
        })
    }
}
