//! The work that commits leave behind: freeing what range deletes have cut off, and moving old values to the disk.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Engine;
use crate::Result;
use crate::redo::Batch;

const IDLE_TIME: Duration = Duration::from_millis(50);
const RETRY_DELAY: Duration = Duration::from_secs(10);
/// The commit lock is held for this many nodes, which are in the cache by then.
const FREED_AT_ONCE: usize = 32;
/// With more subtrees than these waiting, commits help to free them.
const SUBTREES_MAX: usize = 512;
/// A close frees this many nodes, so that a program that never runs for long still gets its space back.
pub const FREED_AT_CLOSE: usize = 4096;

impl Engine {
    pub(super) fn keep_collecting(&self) -> Result<()> {
        let keep_going = || !self.is_stopping.load(Relaxed);
        let mut delay = IDLE_TIME;
        while self.sleep(delay) && self.health.check().is_ok() {
            self.prune();
            let has_archived = self.tree.history.work_ahead(&keep_going) | self.tree.archive_cut(false, &keep_going);
            let collected = self.collect(FREED_AT_ONCE);
            delay = match collected.and_then(|count| if count > 0 { self.hand_on().map(|()| count) } else { Ok(0) }) {
                Ok(0) if !has_archived => IDLE_TIME,
                Ok(_) => Duration::ZERO,
                Err(error) => {
                    self.health.check()?;
                    tracing::warn!(%error, "the pages of a deleted range cannot be freed, and will be tried again");
                    RETRY_DELAY
                }
            };
        }
        Ok(())
    }

    pub(super) fn prune(&self) {
        let visible = self.visible();
        self.tree.history.note_visible(visible);
        self.tree.history.prune(visible);
    }

    /// Makes a commit pay for what the background has not kept up with, or for all if there is none.
    pub(super) fn collect_for(&self, batch: &Batch) {
        let (waiting, has_thread) = (self.tree.garbage.lock().count(), self.checkpoint_thread.get().is_some());
        if waiting == 0 && has_thread {
            return;
        }
        self.prune();
        while !has_thread && self.tree.history.work_ahead(&|| true) {}
        // This may take long, so it falls only to a commit that adds a cut.
        let must_archive = !has_thread || batch.ops().clears().next().is_some();
        while must_archive && self.tree.archive_cut(has_thread, &|| true) {}
        if waiting > SUBTREES_MAX || !has_thread {
            // What cannot be freed is no reason to refuse a commit.
            let _ = self.collect(self.tree.share_of_garbage(&batch.ops()));
        }
    }

    /// Frees about `count` nodes that no view reads any more, and returns how many.
    pub(super) fn collect(&self, count: usize) -> Result<usize> {
        let mut done = 0;
        while done < count && self.tree.can_collect() {
            let _collecting = self.collecting.lock();
            let step = self.tree.prefetch_garbage(FREED_AT_ONCE.min(count - done))?;
            let _commit_lock = self.commit_lock.lock();
            self.health.check()?;
            self.tree.collect(step, false)?;
            done += step;
        }
        Ok(done)
    }

    /// Frees all that no view reads any more.
    pub fn collect_all(&self) -> Result<()> {
        self.check_not_read_only()?;
        self.prune();
        while self.collect(FREED_AT_ONCE)? > 0 {
            self.hand_on()?;
        }
        Ok(())
    }

    /// Freed pages give their room back only through a checkpoint.
    fn hand_on(&self) -> Result<()> {
        self.checkpoint_if_due().and_then(|()| self.clean_if_due())
    }
}
