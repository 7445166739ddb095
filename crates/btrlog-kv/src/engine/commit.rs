//! A commit: prepare with no lock held, validate and apply under the commit lock, then wait for the log with others.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

use parking_lot::ReentrantMutexGuard;

use super::Engine;
use crate::error::found_room;
use crate::redo::Batch;
use crate::tree::Staged;
use crate::workspace::ReadSet;
use crate::{Durability, Error, ErrorKind, Result};

/// With more bytes than this waiting for the log, even a commit that need not be durable waits for the log.
const PENDING_SIZE_MAX: usize = 1 << 20;
/// The history is pruned once in this many commits.
const PRUNE_INTERVAL: u64 = 32;
/// It is also pruned before a commit once it has this much, which can then go all at once.
const PRUNE_SIZE: usize = 1 << 20;
const PRIORITY_WAIT_MAX: Duration = Duration::from_secs(1);

impl Engine {
    /// Commits writes that depend on no read, and so cannot conflict.
    pub fn commit(&self, batch: Batch) -> Result<()> {
        self.finish_commit(self.enqueue(batch, None)?)
    }

    pub fn finish_commit(&self, version: u64) -> Result<()> {
        self.commits.fetch_add(1, Relaxed);
        if self.options.durability == Durability::EachCommit || self.queue.pending() > PENDING_SIZE_MAX {
            self.queue.wait(version)?;
        }
        Ok(())
    }

    /// Holds up other threads' commits until the guard is dropped, each for a moment at most: the holder may be
    /// waiting for one of them.
    pub fn take_priority(&self) -> Option<ReentrantMutexGuard<'_, ()>> {
        let priority = self.priority.try_lock_for(PRIORITY_WAIT_MAX);
        // A commit that has already found the priority free holds the commit lock until it is applied.
        drop(self.commit_lock.lock());
        priority
    }

    /// Makes an empty commit, since only a write proves that a log is still ours.
    pub fn sync(&self) -> Result<()> {
        self.queue.wait(self.enqueue(Batch::default(), None)?)
    }

    /// Applies a commit, queues it for the log, and returns its version. `reads` is what the transaction has read, and
    /// at which version.
    pub fn enqueue(&self, batch: Batch, reads: Option<(u64, &ReadSet)>) -> Result<u64> {
        self.health.check()?;
        self.check_writable()?;
        // The log gets it last, so a commit that cannot be applied never stands in recovery's way.
        self.apply(batch, reads, |version, batch| {
            self.queue.push(version, batch);
            self.applied.store(version, Release);
        })
    }

    /// Puts a batch into the tree as the version after `applied`, and calls `finish` with the commit lock still held.
    #[inline]
    pub(super) fn apply(
        &self,
        batch: Batch,
        reads: Option<(u64, &ReadSet)>,
        finish: impl FnOnce(u64, Batch),
    ) -> Result<u64> {
        self.collect_for(&batch);
        self.checkpoint_if_due()?;
        self.clean_if_due()?;
        let mut staged = self.with_room(true, || self.tree.stage(batch.ops()))?;
        self.tree.cache.write_back_excess()?;
        self.tree.prefetch(batch.ops(), &mut staged)?;
        // Whatever can fail for lack of room happens before the commit lock, and is checked again under it. A failure
        // while the tree changes would stop the database.
        let (mut may_wait, mut attempts) = (true, 0);
        let _commit_lock = loop {
            attempts += 1;
            self.tree.plan_cuts(batch.ops(), &mut staged)?;
            self.with_room(staged.nodes > 0, || self.reserve(&batch, &staged, attempts))?;
            let round = self.tree.holes.round();
            self.claim(&batch, &staged)?;
            let commit_lock = self.commit_lock.lock();
            self.tree.plan_cuts(batch.ops(), &mut staged)?;
            if may_wait && self.priority.is_locked() && !self.priority.is_owned_by_current_thread() {
                drop(commit_lock);
                may_wait =
                    self.priority.try_lock_for(PRIORITY_WAIT_MAX).map(ReentrantMutexGuard::unlock_fair).is_some();
            // Others may have taken the room meanwhile.
            } else if self.queue.log.has_room(self.queue.pending() + batch.0.len()) && self.tree.take_room(&mut staged)
                // A checkpoint may have ended the claims meanwhile.
                && (self.tree.holes.round() == round || found_room(self.tree.claim(batch.ops(), false))?)
            {
                break commit_lock;
            }
        };
        self.health.check()?;
        reads.map_or(Ok(()), |(version, reads)| self.validate(version, reads))?;
        let version = self.applied.load(Relaxed) + 1;
        self.tree.history.note_visible(self.visible());
        if self.tree.history.size() > PRUNE_SIZE {
            self.prune();
        }
        self.health.guard(|| self.tree.apply(version, batch.ops(), staged))?;
        self.tree.return_room();
        finish(version, batch);
        if version.is_multiple_of(PRUNE_INTERVAL) {
            self.tree.history.prune(self.visible());
        }
        Ok(version)
    }

    fn validate(&self, version: u64, reads: &ReadSet) -> Result<()> {
        if version < self.applied.load(Relaxed) && self.tree.has_changed(reads.keys(), reads.spans(), version)? {
            return Err(
                ErrorKind::Conflict.because("another commit has changed what the transaction read: run it again")
            );
        }
        Ok(())
    }

    fn reserve(&self, batch: &Batch, staged: &Staged<'_>, attempts: usize) -> Result<()> {
        self.reserve_log(batch.0.len())?;
        if staged.nodes > 0 || !self.tree.holes.may_exist() {
            return self.tree.reserve(staged);
        }
        // Cuts take their pages from the reserve. Their claims may have drawn on that, and would again without end.
        match found_room(self.tree.reserve(staged))? {
            true => Ok(()),
            false if attempts > 2 => Err(beyond_the_reserve()),
            false => self.regain_reserve().map(drop).and_then(|()| self.tree.reserve(staged)),
        }
    }

    /// Only a commit without puts may draw on the reserve.
    #[inline]
    fn claim(&self, batch: &Batch, staged: &Staged<'_>) -> Result<()> {
        let attempt = || self.tree.claim(batch.ops(), false);
        if staged.nodes > 0 {
            return self.with_room(true, attempt);
        }
        if found_room(attempt())? { Ok(()) } else { self.claim_from_reserve(batch) }
    }

    #[cold]
    fn claim_from_reserve(&self, batch: &Batch) -> Result<()> {
        let draw = |_commit_lock| {
            self.health.check()?;
            found_room(self.tree.claim(batch.ops(), true))
        };
        if draw(self.commit_lock.lock())? || draw(self.regain_reserve()?)? {
            return Ok(());
        }
        Err(beyond_the_reserve())
    }
}

fn beyond_the_reserve() -> Error {
    ErrorKind::DiskFull.because(
        "the disk is full, and this needs more than is set aside: make room on it, or delete fewer keys at once",
    )
}
