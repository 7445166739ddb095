//! Ties the tree to its log.

mod checkpoint;
mod commit;
mod open;
mod read;
mod snapshot;
mod workers;

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use checkpoint::Checkpointer;
pub use open::check_new;
use parking_lot::{Mutex, ReentrantMutex};
pub use workers::Workers;

use crate::error::Health;
use crate::redo::Queue;
use crate::remote::Primary;
use crate::tree::Tree;
use crate::{Durability, Error, Options, Result, Stats};

/// Locks are taken in this order: `uploading`, `priority`, `checkpointer`, `commit_lock`, latches, and then any other.
#[derive(Debug)]
pub struct Engine {
    options: Options,
    queue: Queue,
    /// This is set if the database commits to a btrlog log, and is not only read.
    primary: Option<Primary>,
    is_read_only: bool,
    tree: Tree,
    health: Arc<Health>,
    /// Its holder, a transaction that keeps losing, has the other commits wait.
    priority: ReentrantMutex<()>,
    /// Its holder may change the tree and add to the queue.
    commit_lock: Mutex<()>,
    /// The last version that is wholly in the tree.
    applied: AtomicU64,
    commits: AtomicU64,
    checkpointer: Mutex<Checkpointer>,
    /// The size of the log at the last durable checkpoint.
    checkpointed_bytes: AtomicU64,
    checkpoint_phase: AtomicU64,
    checkpoint_thread: OnceLock<Thread>,
    uploading: Mutex<()>,
    is_stopping: AtomicBool,
}

impl Engine {
    /// The version that new views get. If commits are durable, nobody sees one that could still be lost.
    #[inline]
    fn visible(&self) -> u64 {
        match self.options.durability {
            Durability::EachCommit => self.queue.durable(),
            Durability::Interval(_) => self.applied.load(Acquire),
        }
    }

    /// Returns once everything that has been applied is visible.
    pub fn await_visible(&self) -> Result<()> {
        match self.options.durability {
            Durability::EachCommit => self.queue.wait(self.applied.load(Acquire)),
            Durability::Interval(_) => Ok(()),
        }
    }

    #[inline]
    pub fn check_writable(&self) -> Result<()> {
        if self.is_read_only { Err(Error::read_only()) } else { Ok(()) }
    }

    pub fn stats(&self) -> Stats {
        let (used_count, free_count) = {
            let space = self.tree.space.lock();
            (space.used_count(), space.page_count - space.used_count())
        };
        Stats {
            page_size: self.tree.storage.page_size,
            pages_used: used_count.into(),
            pages_free: free_count.into(),
            history_bytes: self.tree.history.size(),
            commits: self.commits.load(Relaxed),
            log_syncs: self.queue.groups_written(),
            ..self.tree.cache.stats()
        }
    }

    pub fn close(&self) -> Result<()> {
        if self.is_read_only {
            return Ok(());
        }
        // First, since it is worth doing even if the tree has failed.
        self.queue.wait(self.applied.load(Acquire))?;
        self.checkpoint()?;
        self.queue.log.close()
    }
}
