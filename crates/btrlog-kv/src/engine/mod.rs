//! Ties the tree to its log.

mod checkpoint;
mod clean;
mod collect;
mod commit;
mod follow;
mod full_disk;
mod lease;
mod log_space;
mod open;
mod read;
mod reload;
mod snapshot;
mod standby;
mod workers;

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::Duration;

use checkpoint::{Checkpointer, Phase};
use follow::Replica;
pub use open::{Fill, check_new, last_checkpoint};
use parking_lot::{Mutex, ReentrantMutex};
pub use workers::Workers;

use crate::disk::Disk;
use crate::error::Health;
use crate::redo::Queue;
use crate::remote::{Primary, RemoteLog};
use crate::tree::Tree;
use crate::{Durability, Error, ErrorKind, Options, Result, Stats};

/// How often a wait looks for a reason to end, where nothing would wake it.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Locks are taken in this order: a replica's, `uploading`, `priority`, `checkpointer`, `collecting`, `commit_lock`,
/// latches, and then any other.
#[derive(Debug)]
pub struct Engine {
    pub options: Options,
    disk: Arc<dyn Disk>,
    queue: Queue,
    /// This is set if the database commits to a btrlog log, and is not only read.
    remote: Option<Arc<RemoteLog>>,
    /// This is set if it was opened as a replica, even if it has become the primary since.
    replica: Option<Replica>,
    is_replica: AtomicBool,
    /// The tree has part of a snapshot, as the version after `applied`. It is set with `checkpointer` held.
    is_reloading: AtomicBool,
    pub is_read_only: bool,
    tree: Tree,
    health: Arc<Health>,
    /// Its holder, a transaction that keeps losing, has the other commits wait.
    priority: ReentrantMutex<()>,
    /// Its holder may free what range deletes have cut off.
    collecting: Mutex<()>,
    /// Its holder may change the tree and add to the queue.
    commit_lock: Mutex<()>,
    /// The last version that is wholly in the tree.
    applied: AtomicU64,
    commits: AtomicU64,
    snapshots_loaded: AtomicU64,
    checkpointer: Mutex<Checkpointer>,
    /// The size of the log at the last durable checkpoint.
    checkpointed_bytes: AtomicU64,
    checkpoints: AtomicU64,
    phase: Phase,
    checkpoint_thread: OnceLock<Thread>,
    cleaning_thread: OnceLock<Thread>,
    wants_checkpoint: AtomicBool,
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
    fn primary(&self) -> Option<&Primary> {
        self.remote.as_ref()?.primary()
    }

    #[inline]
    fn is_replica(&self) -> bool {
        self.is_replica.load(Acquire)
    }

    pub fn is_primary(&self) -> bool {
        !self.is_read_only && !self.is_replica() && self.health.check().is_ok()
    }

    /// Fails unless it may change its directory.
    #[inline]
    fn check_not_read_only(&self) -> Result<()> {
        if self.is_read_only { Err(Error::read_only()) } else { Ok(()) }
    }

    /// Fails unless it may commit.
    #[inline]
    fn check_writable(&self) -> Result<()> {
        if self.is_replica() { Err(Error::replica()) } else { self.check_not_read_only() }
    }

    fn check_not_stopping(&self) -> Result<()> {
        if self.is_stopping.load(Relaxed) {
            Err(ErrorKind::Other.because("the database is being closed"))
        } else {
            Ok(())
        }
    }

    pub fn stats(&self) -> Stats {
        let (used_count, free_count) = {
            let space = self.tree.space.lock();
            (space.used_count(), space.page_count - space.used_count())
        };
        Stats {
            layout: self.tree.storage.layout(),
            page_size: self.tree.storage.page_size,
            segments_cleaned: self.tree.storage.packed().map_or(0, |packed| packed.cleaned_count()),
            checkpoints: self.checkpoints.load(Relaxed),
            pages_used: used_count.into(),
            pages_free: free_count.into(),
            history_bytes: self.tree.history.size(),
            history_disk_bytes: self.tree.history.disk_size(),
            commits: self.commits.load(Relaxed),
            snapshots_loaded: self.snapshots_loaded.load(Relaxed),
            log_syncs: self.queue.groups_written(),
            ..self.tree.cache.stats()
        }
    }

    pub fn close(&self, workers: Workers) -> Result<()> {
        if self.is_read_only {
            return Ok(());
        }
        // First, since a successor may be waiting, and it is worth doing even if the tree has failed.
        let handed_over = self.hand_over();
        drop(workers);
        self.prune();
        // The next opening goes on with what is left, or has failed.
        let _ = self.collect(collect::FREED_AT_CLOSE);
        self.checkpoint_and_shrink_log().and_then(|()| self.tidy_for_close()).and(handed_over)
    }
}
