//! The table, the segments and the streams, which change together under one mutex.

use super::chunk::Link;
use super::record::Draft;
use super::segments::{SegmentId, Segments};
use super::streams::{Stream, Streams};
use super::table::{Entry, Place, Role, Table};
use crate::page::PageId;
use crate::storage::space::Kind;

/// With fewer segments' worth than this, a database has one stream, and writes its whole table each time.
const SMALL: u64 = 4;

#[derive(Debug, Default)]
pub struct State {
    pub table: Table,
    pub segments: Segments,
    pub streams: Streams,
    /// The chunks that the table is stored in, oldest first.
    pub chunks: Vec<Link>,
    /// How many entries are not free, and how much of all that is live belongs to large values.
    pub entry_count: u64,
    pub values_size: u64,
    /// What has been appended since cleaning became due, less what cleaning has gained.
    pub debt: u64,
    /// What has been appended since room was last given back, and the most that was owed to pages.
    pub appended: u64,
    pub owed_max: u64,
    /// By how much the last commit missed the room that it needs, or 0 if it did not.
    pub lacking: u64,
    /// The disk has no room for the whole reserve.
    pub is_short: bool,
    /// Puts leave the reserve alone. Recovery may need it.
    pub keeps_reserve: bool,
    /// Whether the file's end is being emptied.
    pub is_compacting: bool,
}

impl State {
    pub fn is_small(&self) -> bool {
        self.segments.live < SMALL * self.segments.size
    }

    /// The file is more than twice as long as it has to be, if segments from here on are in use.
    pub fn first_stray(&self) -> SegmentId {
        2 * self.segments.used_count() + self.segments.ready.len() as u32 + 8
    }

    /// The record is live from here on, so the caller must enter it or remove it.
    pub fn append(&mut self, stream: Stream, draft: &Draft, may_mix: bool) -> Option<Place> {
        let stream = if self.is_small() { Stream::Bases } else { stream };
        let place = self.streams.append(stream, draft, may_mix, &mut self.segments)?;
        self.appended += place.size() as u64;
        Some(place)
    }

    /// Replaces an entry. Its new records have been appended, and those that it no longer has are dead.
    pub fn set(&mut self, id: PageId, new: Entry) {
        let old = self.table.get(id);
        self.table.put(id, new);
        self.count(old, new);
        let mut changed = 0;
        for slot in 0..3 {
            let place = old.places[slot];
            if old.public().places[slot] != new.public().places[slot] {
                changed |= 1 << slot;
                if place.exists() && old.kind() != Kind::Free {
                    self.segments.unpublish(place);
                }
            }
            if place.exists() && place != new.places[slot] {
                self.segments.remove(place);
            }
        }
        if changed != 0 {
            self.table.note_changed(id, changed);
        }
    }

    pub fn count(&mut self, old: Entry, new: Entry) {
        let value_size = |entry: Entry| if entry.role() == Role::Node { 0 } else { entry.places[0].size() as u64 };
        self.values_size = self.values_size + value_size(new) - value_size(old);
        self.entry_count = self.entry_count + u64::from(new.role() != Role::Free) - u64::from(old.role() != Role::Free);
    }

    /// Whether cleaning is about to move this base. A new one then costs no more, and ends its deltas too.
    pub fn is_soon_moved(&self, entry: Entry) -> bool {
        let (base, segments) = (entry.places[0], &self.segments);
        base.exists()
            && 10 * segments.dead > 7 * self.allowance()
            && 3 * segments.gain_at(base.offset()) > segments.size
    }

    /// The dead bytes that may stay. Values get less, since they are often most of the data and do not compress.
    pub fn allowance(&self) -> u64 {
        (self.segments.live - self.values_size) * 3 / 8 + self.values_size / 7 + self.segments.size / 2
    }
}
