//! What a commit tries on a full disk before it gives up.

use super::Engine;
use crate::storage::Victims;
use crate::{Error, ErrorKind, Result};

/// A commit is tried again after this many nodes of deleted ranges have been freed.
const FREED_FOR_ROOM: usize = 1024;
/// Each of those steps is followed by at most this many rounds of cleaning.
const CLEANING_ROUNDS_MAX: usize = 64;

/// How far a search for room has come.
#[derive(Default)]
struct Search {
    cleaning_rounds_left: usize,
    has_freed_all: bool,
    has_ended_views: bool,
}

impl Engine {
    /// Repeats `attempt` for as long as it finds the disk full, and there may be room to gain.
    #[inline]
    pub(super) fn with_room<T>(&self, has_puts: bool, attempt: impl Fn() -> Result<T>) -> Result<T> {
        let is_full = |error: &Error| error.kind() == ErrorKind::DiskFull && !error.needs_reopen();
        let mut search = Search::default();
        loop {
            let result = attempt();
            if !(result.as_ref().is_err_and(is_full) && self.make_room(&mut search, has_puts)?) {
                return result;
            }
            // It frees the log, the pages of deleted data, and the segments that have been cleaned.
            self.checkpoint()?;
        }
    }

    /// Frees deleted ranges and cleans by turns. If that is not enough, it ends the views that take room, and begins
    /// again. Returns false once nothing is left to try.
    #[cold]
    fn make_room(&self, search: &mut Search, has_puts: bool) -> Result<bool> {
        if search.cleaning_rounds_left > 0 && self.clean_for_room(has_puts)? {
            search.cleaning_rounds_left -= 1;
            return Ok(true);
        }
        if search.has_freed_all {
            if search.has_ended_views || !self.tree.history.give_up_disk(self.visible()) {
                return Ok(false);
            }
            search.has_ended_views = true;
        }
        self.prune();
        // After a failure here, cleaning may still find room.
        let freed = self.collect(FREED_FOR_ROOM).or_else(|_| self.health.check().map(|()| 0))?;
        (search.has_freed_all, search.cleaning_rounds_left) = (freed == 0, CLEANING_ROUNDS_MAX);
        Ok(true)
    }

    /// Returns whether a checkpoint would now free anything.
    fn clean_for_room(&self, has_puts: bool) -> Result<bool> {
        let packed = self.tree.storage.packed().filter(|packed| !self.is_reloading() && packed.may_gain_enough());
        let Some(packed) = packed else { return Ok(false) };
        // Only deletes are worth the last of it, since they end the shortage.
        let victims = if has_puts { Victims::Cheap } else { Victims::All };
        // Cleaning stops by itself once the reserve is used up, unless it is the log that lacks room.
        let (mut count, count_max) = (0, packed.segment_count().div_ceil(16).max(16));
        while count < count_max && self.clean(packed, victims)? {
            count += 1;
        }
        Ok(count > 0 || packed.has_changes())
    }
}
