//! Cleaning: moving the live records out of the segment that has the most dead ones.
//!
//! Records move as they are, so cleaning needs neither the cache nor the tree.

use std::sync::atomic::Ordering::Relaxed;

use super::file::Packed;
use super::record::{Record, TABLE};
use super::segments::SegmentId;
use super::state::State;
use super::streams::Stream;
use super::table::{Place, Slot};
use crate::Result;
use crate::codec::BLOCK;
use crate::error::found_room;

/// A checkpoint is due once it would free this share of what is live, and this many segments.
const PINNED_SHARE: u64 = 32;
const PINNED_SEGMENTS: u64 = 8;
/// Commits clean too once they are this many segments ahead of the thread that does.
const DEBT_SEGMENTS: u64 = 8;

/// Which segments are worth cleaning. One that a checkpoint names is not free until the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Victims {
    /// Those that keep the dead bytes within their allowance, and the file short.
    Due,
    /// For a replay, which takes no checkpoint: only those that are free at once.
    Fresh { is_short_of_room: bool },
    /// Each that gains an eighth of its size.
    Cheap,
    /// Each that gains anything to speak of.
    All,
}

/// What has to be done to keep the file small.
#[derive(Clone, Copy, Debug, Default)]
pub struct Need {
    pub checkpoint: bool,
    pub cleaning: bool,
    /// Those who write have to clean too, or the file would outgrow its bounds.
    pub help: bool,
}

impl Packed {
    /// `freed` pages wait for the next checkpoint.
    pub fn need(&self, freed: u64) -> Need {
        let state = &*self.state.lock();
        let freed_size = freed.saturating_mul(state.segments.live / state.entry_count.max(1));
        Need {
            checkpoint: state.segments.pinned_size() + freed_size >= pinned_size_max(state),
            cleaning: victim(state, Victims::Due).is_some(),
            help: state.debt > DEBT_SEGMENTS * state.segments.size,
        }
    }

    /// Whether cleaning could give the room that the last commit has missed.
    pub fn may_gain_enough(&self) -> bool {
        let state = self.state.lock();
        state.lacking <= state.segments.dead + state.segments.pinned_size()
    }

    pub fn segment_count(&self) -> usize {
        self.state.lock().segments.used_count() as usize
    }

    pub fn cleaned_count(&self) -> u64 {
        self.cleaned.load(Relaxed)
    }

    /// Cleans one segment. Returns false if none is worth it, or there is no room for what it has.
    pub fn clean(&self, victims: Victims) -> Result<bool> {
        let buffer = &mut *self.cleaning.lock();
        self.health.check()?;
        let (id, live) = {
            let state = &mut *self.state.lock();
            let Some(id) = victim(state, victims) else {
                state.debt = 0;
                state.is_compacting &= state.segments.last_from(state.first_stray()).is_some();
                return Ok(false);
            };
            state.segments.hold(id);
            (id, state.segments.live_in(id))
        };
        let emptied = self.empty(id, live, buffer);
        let state = &mut *self.state.lock();
        state.segments.let_go(id);
        if matches!(emptied, Ok(true)) {
            state.debt = state.debt.saturating_sub(state.segments.size.saturating_sub(live));
            self.cleaned.fetch_add(1, Relaxed);
        }
        emptied
    }

    fn empty(&self, id: SegmentId, live: u64, buffer: &mut [u8]) -> Result<bool> {
        if !found_room(self.grow_to(|state| self.promised(state) + live + self.record_size_max()))? {
            return Ok(false);
        }
        let range = self.state.lock().segments.range(id..id + 1);
        // Nothing in it waits to be written, or it would have been held. Its end may have been cut off.
        let end = range.end.min(*self.file_size.lock() / BLOCK as u64 * BLOCK as u64);
        let bytes = &mut buffer[..end.saturating_sub(range.start) as usize];
        let read = self.file.read(range.start, bytes);
        let mut at = 0;
        while read.is_ok() && at < bytes.len() && self.state.lock().segments.live_in(id) > 0 {
            let offset = range.start + at as u64;
            match Record::parse(&bytes[at..], self.salt, offset) {
                Some(record) if !self.move_if_live(record, Place::new(offset, record.size()))? => return Ok(false),
                Some(record) => at += record.size(),
                // A checkpoint pads its last block.
                None => at = (at + 1).next_multiple_of(BLOCK),
            }
        }
        let state = &mut *self.state.lock();
        if state.segments.live_in(id) > 0 {
            // Whoever reads what is left gets the error. The rest of the database can go on.
            state.segments.give_up_on(id);
            let cause = read.err().map_or("a record has a wrong checksum".into(), |error| error.to_string());
            tracing::warn!(offset = range.start, cause, "a segment cannot be cleaned: run a check of the database");
        }
        Ok(true)
    }

    /// Returns false if there is no room for it.
    fn move_if_live(&self, record: Record<'_>, old: Place) -> Result<bool> {
        let is_live =
            |state: &State| record.id != TABLE && state.table.get(record.id).places[record.slot as usize] == old;
        if !is_live(&self.state.lock()) {
            return Ok(true);
        }
        let draft = record.to_draft();
        let stream = if record.slot == Slot::Base { Stream::Survivors } else { Stream::LongDeltas };
        let mut may_mix = false;
        loop {
            let mut state = self.state.lock();
            if !is_live(&state) || self.room(&state) < self.promised(&state) + draft.size() as u64 {
                return Ok(!is_live(&state));
            }
            if let Some(place) = state.append(stream, &draft, may_mix) {
                let mut entry = state.table.get(record.id);
                entry.places[record.slot as usize] = place;
                state.set(record.id, entry);
                return self.write_out(state).map(|()| true);
            }
            drop(state);
            if may_mix {
                return Ok(false);
            }
            may_mix = !found_room(self.get_segment())?;
        }
    }
}

fn pinned_size_max(state: &State) -> u64 {
    (state.segments.live / PINNED_SHARE).max(PINNED_SEGMENTS * state.segments.size)
}

fn victim(state: &State, victims: Victims) -> Option<SegmentId> {
    let segments = &state.segments;
    // While checkpoints are slow or put off, cleaning what they name would only take more room.
    let may_be_named = match victims {
        Victims::Due => segments.pinned_size() < 2 * pinned_size_max(state),
        Victims::Fresh { .. } => false,
        Victims::Cheap | Victims::All => true,
    };
    let may_wait = matches!(victims, Victims::Due | Victims::Fresh { is_short_of_room: false });
    let is_due = !may_wait || segments.dead > state.allowance();
    let dead_min = segments.size / if victims == Victims::All { 64 } else { 8 };
    let emptiest = segments.emptiest(may_be_named).filter(|&(dead, _)| is_due && dead >= dead_min);
    let stray = || segments.last_from(state.first_stray());
    emptiest.map(|(_, id)| id).or_else(|| (state.is_compacting && may_be_named && !state.is_short).then(stray)?)
}
