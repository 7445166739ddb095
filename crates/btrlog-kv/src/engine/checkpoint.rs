//! Checkpoints. All pages move to their new places at once, when the superblock is written, so recovery always starts from a whole
//! tree. That is why there is no undo, no LSN in a page, and no record of a split.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::thread::Thread;

use parking_lot::{Mutex, MutexGuard};

use super::Engine;
use crate::cache::PageCopies;
use crate::disk::{NamedFile, names};
use crate::redo::Position;
use crate::storage::{Packed, Redo, Superblock};
use crate::tree::Tree;
use crate::{Checked, Error, Result};

/// Checkpoints wait for a backup until this much log has piled up, or as much as the file of pages has.
const PUT_OFF_SIZE: u64 = 1 << 30;

#[derive(Debug)]
pub struct Checkpointer {
    file: NamedFile,
    /// The last durable checkpoint.
    superblock: Superblock,
    /// The last version in that checkpoint, or `None` if it lacks what recovery has replayed.
    version: Option<u64>,
    copies: PageCopies,
}

impl Checkpointer {
    pub fn new(file: NamedFile, superblock: Superblock, tree: &Tree, has_replayed: bool) -> Checkpointer {
        let version = (superblock.epoch > 0 && !has_replayed).then_some(0);
        Checkpointer { file, superblock, version, copies: tree.cache.new_copies() }
    }

    /// Lets the local log be as short as `size`. The checkpoint stays the same one.
    pub fn lower_log_size(&mut self, size: u64) -> Result<()> {
        match &mut self.superblock.redo {
            Redo::Local(layout) if size < layout.file_size => layout.file_size = size,
            _ => return Ok(()),
        }
        self.superblock.write(&self.file, 1)
    }
}

/// Rises as work in the background begins and as the last of it ends, so that benchmarks can tell what it costs commits.
#[derive(Debug, Default)]
pub struct Phase {
    count: AtomicU64,
    jobs: Mutex<usize>,
}

impl Phase {
    pub fn during<T>(&self, job: impl FnOnce() -> T) -> T {
        let step = |change: isize| {
            let mut jobs = self.jobs.lock();
            let before = std::mem::take(&mut *jobs);
            *jobs = before.saturating_add_signed(change);
            self.count.fetch_add((before == 0 || *jobs == 0).into(), Relaxed);
        };
        step(1);
        let output = job();
        step(-1);
        output
    }
}

impl Engine {
    /// Takes a checkpoint, and returns its position in the log.
    pub fn checkpoint(&self) -> Result<Position> {
        self.check_not_read_only()?;
        let mut checkpointer = self.checkpointer.lock();
        self.run_checkpoint(&mut checkpointer)?;
        Ok(checkpointer.superblock.position())
    }

    /// Takes a checkpoint that nobody is waiting for, or returns false if it has to be put off.
    pub(super) fn try_checkpoint(&self) -> Result<bool> {
        let mut checkpointer = self.checkpointer.lock();
        if self.must_put_off() { Ok(false) } else { self.run_checkpoint(&mut checkpointer).map(|()| true) }
    }

    /// A checkpoint would have a backup begin again. But one that has hung must not let the log grow for ever.
    fn must_put_off(&self) -> bool {
        self.is_reloading() || self.disk.has_backup() && self.backlog() < self.tree.storage.size().max(PUT_OFF_SIZE)
    }

    pub(super) fn ask_for_checkpoint(&self) {
        self.wants_checkpoint.store(true, Relaxed);
        self.checkpoint_thread.get().into_iter().for_each(Thread::unpark);
    }

    pub fn checkpoint_phase(&self) -> u64 {
        self.phase.count.load(Relaxed)
    }

    /// What a checkpoint would free: the log since the last, and the pages of deleted data.
    pub(super) fn backlog(&self) -> u64 {
        // The packed layout knows what its freed pages take, and asks for a checkpoint itself.
        let stride = self.tree.storage.sparse().map_or(0, |sparse| sparse.stride() as u64);
        let freed = self.tree.space.lock().changes.freed_count * stride;
        freed + self.queue.log_bytes().saturating_sub(self.checkpointed_bytes.load(Relaxed))
    }

    /// Asks for a checkpoint when one is due, and waits for it when it is overdue.
    pub(super) fn checkpoint_if_due(&self) -> Result<()> {
        let backlog = self.backlog();
        let size = self.options.checkpoint_size;
        match self.checkpoint_thread.get() {
            _ if backlog < size => {}
            Some(thread) if backlog / 2 < size => thread.unpark(),
            _ => {
                let mut checkpointer = self.checkpointer.lock();
                // The checkpoint that this thread has just waited for may have done the job.
                if self.backlog() >= backlog && !self.must_put_off() {
                    self.run_checkpoint(&mut checkpointer)?;
                }
            }
        }
        Ok(())
    }

    pub fn check(&self) -> Result<Checked> {
        let mut checkpointer = self.checkpointer.lock();
        self.run_checkpoint(&mut checkpointer)?;
        let Checkpointer { file, superblock, .. } = &*checkpointer;
        if Superblock::read_copies(file)?.iter().any(|copy| copy.as_ref() != Some(superblock)) {
            return Err(Error::damaged(format!("a copy in the file {} is not the last checkpoint's", names::SUPER)));
        }
        self.tree.check(superblock)
    }

    pub fn shrink(&self) -> Result<()> {
        self.checkpoint_and_shrink_log()?;
        if let Some(packed) = self.tree.storage.packed() {
            return self.shrink_packed(packed);
        }
        let mut checkpointer = self.checkpointer.lock();
        self.check_not_reloading()?;
        {
            // Every change after this is claimed, and the checkpoint has all before it.
            let _commit_lock = self.commit_lock.lock();
            let page_count = self.tree.space.lock().page_count;
            self.tree.holes.expect(page_count);
        }
        self.run_checkpoint(&mut checkpointer)?;
        self.tree.trim_nodes(checkpointer.superblock.page_count, true)?;
        self.tree.trim_free(self.commit_lock.lock())
    }

    /// Gets back what deletes have drawn from the reserve. It returns the commit lock, so that no other commit draws
    /// first.
    pub(super) fn regain_reserve(&self) -> Result<MutexGuard<'_, ()>> {
        let mut checkpointer = self.checkpointer.lock();
        self.check_not_reloading()?;
        self.run_checkpoint(&mut checkpointer)?;
        let commit_lock = self.commit_lock.lock();
        self.tree.regain_reserve(checkpointer.superblock.page_count).map(|()| commit_lock)
    }

    fn run_checkpoint(&self, checkpointer: &mut Checkpointer) -> Result<()> {
        self.health.check()?;
        // The tree is not the result of any part of the log, and the last checkpoint has to do.
        if self.is_reloading() {
            return Ok(());
        }
        self.phase.during(|| {
            self.health.guard(|| {
                if self.needs_checkpoint(checkpointer) {
                    self.write_checkpoint(checkpointer)?;
                    self.tree.release_old_copies(checkpointer.superblock.page_count)?;
                }
                self.tree.history.prune(self.visible());
                self.tree.reclaim()?;
                self.tidy_after_checkpoint()
            })
        })
    }

    fn needs_checkpoint(&self, checkpointer: &Checkpointer) -> bool {
        let _commit_lock = self.tree.holes.may_exist().then(|| self.commit_lock.lock());
        let has_changed = checkpointer.version != Some(self.applied.load(Acquire))
            || checkpointer.superblock.roots != self.tree.roots();
        if !has_changed {
            // Commits that were refused have left claims behind.
            self.tree.holes.end_round();
        }
        has_changed || self.tree.storage.packed().is_some_and(Packed::has_changes)
    }

    fn write_checkpoint(&self, checkpointer: &mut Checkpointer) -> Result<()> {
        let Tree { cache, storage, space, .. } = &self.tree;
        // The bulk of the work is done while commits go on, so that the pause below is short.
        cache.drain()?;
        storage.prepare()?;

        let commit_lock = self.commit_lock.lock();
        cache.copy_and_pause(&mut checkpointer.copies)?;
        self.tree.return_room();
        self.tree.holes.end_round();
        let version = self.applied.load(Relaxed);
        let position = self.queue.close_open_group();
        let roots = self.tree.roots();
        let (changes, page_count) = {
            let mut space = space.lock();
            (std::mem::take(&mut space.changes), space.page_count)
        };
        drop(commit_lock);

        cache.write_copies(&checkpointer.copies)?;
        storage.enter(&changes);
        let index = storage.capture(page_count)?;
        // A sparse page has no third side: this checkpoint names one, and the last the other.
        let may_resume = storage.packed().is_some();
        if may_resume {
            cache.resume();
        }
        storage.sync()?;
        let epoch = checkpointer.superblock.epoch + 1;
        // The pages hold commits that the log may yet lose.
        self.queue.wait(version)?;
        let Position { lsn, bytes: log_bytes, session } = position;
        let last = &checkpointer.superblock;
        assert!(last.epoch == 0 || lsn >= last.lsn, "a checkpoint never goes back in the log");
        let mut superblock =
            Superblock { epoch, lsn, log_bytes, session, page_count, index, roots, is_copying: false, ..last.clone() };
        if let (Redo::Local(layout), Some(log)) = (&mut superblock.redo, self.queue.log.as_local()) {
            layout.file_size = log.size();
        }
        superblock.write(&checkpointer.file, 1)?;

        storage.commit();
        if !may_resume {
            cache.resume();
        }
        self.checkpoints.fetch_add(1, Relaxed);
        checkpointer.superblock = superblock;
        checkpointer.version = Some(version);
        // Only now may the log and the freed pages be overwritten: until here, a crash would have needed them.
        self.queue.log.release(lsn);
        self.checkpointed_bytes.store(log_bytes, Relaxed);
        space.lock().note_checkpointed(changes);
        Ok(())
    }
}
