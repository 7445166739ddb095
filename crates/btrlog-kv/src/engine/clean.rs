//! When to clean the packed layout, and to give its room back.

use std::thread::{self, Thread};
use std::time::Duration;

use super::{Engine, POLL_INTERVAL};
use crate::storage::{Need, Packed, Victims};
use crate::{Error, Result};

/// Closing cleans no more segments than this, which takes about a second.
const CLOSING_SEGMENTS_MAX: usize = 1024;
/// Each round frees what the one before has left: the cleaned segments, the streams, and the table's chunks.
const TIDYING_ROUNDS: usize = 4;

impl Engine {
    fn need(&self, packed: &Packed) -> Need {
        let freed = self.tree.space.lock().changes.freed_count;
        packed.need(freed)
    }

    pub(super) fn clean(&self, packed: &Packed, victims: Victims) -> Result<bool> {
        self.phase.during(|| packed.clean(victims))
    }

    /// Wakes the threads that keep the file small, and helps if they have fallen behind.
    pub(super) fn clean_if_due(&self) -> Result<()> {
        let Some(packed) = self.tree.storage.packed() else { return Ok(()) };
        let need = self.need(packed);
        match self.checkpoint_thread.get() {
            Some(thread) if need.checkpoint => thread.unpark(),
            None if need.checkpoint => drop(self.try_checkpoint()?),
            _ => {}
        }
        match self.cleaning_thread.get() {
            Some(thread) if need.cleaning => thread.unpark(),
            None if need.cleaning => drop(self.clean(packed, Victims::Due)?),
            _ => {}
        }
        while need.help && self.need(packed).help && self.clean(packed, Victims::Due)? {}
        Ok(())
    }

    pub(super) fn keep_cleaning(&self) -> Result<()> {
        let Some(packed) = self.tree.storage.packed() else { return Ok(()) };
        let mut pause = Duration::ZERO;
        while self.sleep(pause) {
            let cleaned = if self.need(packed).cleaning { self.clean(packed, Victims::Due) } else { Ok(false) };
            let has_cleaned = cleaned.or_else(|error| {
                self.health.check()?;
                tracing::warn!(%error, "cleaning has failed, and will be tried again");
                // Each commit would wake it again.
                thread::sleep(POLL_INTERVAL);
                Ok::<_, Error>(false)
            })?;
            pause = if has_cleaned { Duration::ZERO } else { self.options.checkpoint_interval };
            if has_cleaned && self.need(packed).checkpoint {
                self.checkpoint_thread.get().into_iter().for_each(Thread::unpark);
            }
        }
        Ok(())
    }

    /// Whether a checkpoint would free enough of the packed layout's room to be due.
    pub(super) fn has_room_to_free(&self) -> bool {
        self.tree.storage.packed().is_some_and(|packed| self.need(packed).checkpoint)
    }

    pub(super) fn tidy_after_checkpoint(&self) -> Result<()> {
        let Some(packed) = self.tree.storage.packed() else { return Ok(()) };
        packed.give_back()?;
        packed.close_idle_streams()?;
        self.cleaning_thread.get().into_iter().for_each(Thread::unpark);
        Ok(())
    }

    /// From here on the reserve is kept, which recovery was free to use.
    pub(super) fn end_recovery(&self) -> Result<()> {
        let packed = self.tree.storage.packed();
        packed.into_iter().for_each(Packed::keep_reserve);
        self.checkpoint_and_shrink_log()?;
        packed.map_or(Ok(()), |packed| packed.settle(self.tree.is_empty()))
    }

    /// A program that is only ever open for a moment has to get its room back too.
    pub(super) fn tidy_for_close(&self) -> Result<()> {
        let Some(packed) = self.tree.storage.packed() else { return Ok(()) };
        // Each checkpoint would have a backup begin again.
        if self.is_reloading() || self.disk.has_backup() {
            return Ok(());
        }
        self.tidy(packed, Victims::Due, CLOSING_SEGMENTS_MAX)
    }

    pub(super) fn shrink_packed(&self, packed: &Packed) -> Result<()> {
        self.check_not_reloading()?;
        // Commits go on, and could keep it busy for ever.
        self.tidy(packed, Victims::Cheap, 2 * packed.segment_count())
    }

    fn tidy(&self, packed: &Packed, victims: Victims, mut segments_left: usize) -> Result<()> {
        let mut rounds_left = TIDYING_ROUNDS;
        loop {
            let is_empty = self.tree.is_empty();
            self.health.guard(|| packed.settle(is_empty).and_then(|()| packed.close_idle_streams()))?;
            let mut cleaned = 0;
            // Until a checkpoint, what has been cleaned takes its room twice.
            while cleaned < segments_left && !self.need(packed).checkpoint && self.clean(packed, victims)? {
                cleaned += 1;
            }
            segments_left -= cleaned;
            if cleaned == 0 && (rounds_left == 0 || !packed.has_changes()) {
                return Ok(());
            }
            rounds_left -= usize::from(cleaned == 0);
            self.checkpoint()?;
        }
    }
}
