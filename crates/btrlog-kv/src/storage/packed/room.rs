//! Setting room aside, and giving it back.
//!
//! A changed page that cannot be written would stop the database. So before a commit changes pages, free segments get
//! their space from the file system, enough for each page to be written whole. Beyond that lies a **reserve**, of which
//! deletes may take half, and cleaning all.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::MutexGuard;

use super::chunk::ENTRY_SIZE_MAX;
use super::file::Packed;
use super::record::Draft;
use super::segments::SegmentId;
use super::state::State;
use super::streams::Stream;
use super::table::{FILE_SIZE_MAX, Place};
use crate::codec::BLOCK;
use crate::error::found_room;
use crate::storage::space::Run;
use crate::storage::superblock::STREAMS;
use crate::{ErrorKind, Result};

/// The reserve is this share of what is live, and this many segments unless the database is smaller.
const RESERVE_SHARE: u64 = 32;
const RESERVE_SEGMENTS: u64 = 8;
/// Half of this is enough for a delete with its merges, in each of a few threads.
const RESERVE_PAGES: u64 = 32;
/// A database without a key has nothing to delete. With less than this left to free, it keeps no reserve either.
const EMPTY_SIZE: u64 = 16 << 10;

impl Packed {
    /// What a free segment takes for certain.
    fn usable(&self, state: &State) -> u64 {
        state.segments.size - self.record_size_max()
    }

    pub(super) fn room(&self, state: &State) -> u64 {
        state.segments.ready.len() as u64 * self.usable(state) + state.streams.room(self.record_size_max())
    }

    /// What the next checkpoint may take, if it has so many pages to write.
    fn cost(&self, state: &State, pages: u64) -> u64 {
        let entries = (pages + state.table.changed_count() + self.unentered.load(Relaxed)) * ENTRY_SIZE_MAX as u64;
        pages * self.record_size_max() + entries + entries / 64 + ((STREAMS + 2) * BLOCK) as u64
    }

    pub(super) fn promised(&self, state: &State) -> u64 {
        self.cost(state, self.owed.load(Relaxed))
    }

    pub(super) fn reserve_size(&self, state: &State) -> u64 {
        let (live, size) = (state.segments.live, state.segments.size);
        // What deletes leave dead in a segment that is still being filled cannot be cleaned yet.
        let least = (RESERVE_SEGMENTS * size).min(live + 2 * size) + RESERVE_PAGES * self.record_size_max();
        if state.keeps_reserve { least.max(live / RESERVE_SHARE) } else { 0 }
    }

    fn needed(&self, state: &State, pages: u64, has_puts: bool) -> u64 {
        self.cost(state, pages) + self.reserve_size(state) / if has_puts { 1 } else { 2 }
    }

    /// Recovery is over.
    pub fn keep_reserve(&self) {
        self.state.lock().keeps_reserve = true;
    }

    /// Sets room aside for so many changed pages in all. A failure has changed nothing.
    pub fn reserve(&self, pages: u64, has_puts: bool) -> Result<()> {
        let grown = self.ask_for(|state| self.needed(state, pages, true));
        self.state.lock().is_short = grown.is_err();
        if has_puts || found_room(grown.clone())? {
            return grown;
        }
        let advice = "make room on it, or delete fewer keys at once";
        match found_room(self.ask_for(|state| self.needed(state, pages, false)))? {
            true => Ok(()),
            false => Err(ErrorKind::DiskFull
                .because(format!("the disk is full, and this needs more than is set aside: {advice}"))),
        }
    }

    fn ask_for(&self, wanted: impl Fn(&State) -> u64) -> Result<()> {
        let grown = self.grow_to(&wanted);
        let state = &mut *self.state.lock();
        state.lacking = if grown.is_ok() { 0 } else { wanted(state).saturating_sub(self.room(state)) };
        grown
    }

    /// Keeps that room from everybody else, or returns false if it is not there. It needs the commit lock.
    pub fn promise(&self, pages: u64, may_draw: bool) -> bool {
        let state = &mut *self.state.lock();
        if self.room(state) >= self.needed(state, pages, true) {
            (state.is_short, state.lacking) = (false, 0);
        } else if !may_draw || self.room(state) < self.needed(state, pages, false) {
            return false;
        }
        self.owe(pages);
        state.owed_max = state.owed_max.max(pages);
        true
    }

    /// Only so many pages are left to be written. It needs the commit lock.
    pub fn owe(&self, pages: u64) {
        self.owed.store(pages, Relaxed);
    }

    /// The next checkpoint will enter these pages as a large value's, or as free.
    pub fn expect(&self, run: Run) {
        self.unentered.fetch_add(run.count.into(), Relaxed);
    }

    /// Appends a record whose room has been promised, or that recovery cannot do without.
    pub(super) fn append(&self, stream: Stream, draft: &Draft) -> Result<(MutexGuard<'_, State>, Place)> {
        let mut grown = Ok(());
        loop {
            let mut state = self.state.lock();
            if let Some(place) = state.append(stream, draft, grown.is_err()) {
                if state.segments.dead > state.allowance() {
                    state.debt += place.size() as u64;
                }
                return Ok((state, place));
            }
            drop(state);
            grown?;
            grown = self.get_segment();
        }
    }

    /// Appends a record, if that leaves what is promised and the reserve.
    pub(super) fn append_unpromised(&self, stream: Stream, draft: &Draft) -> Result<(MutexGuard<'_, State>, Place)> {
        // A record can also waste the end of the segment before.
        self.ask_for(|state| self.promised(state) + self.reserve_size(state) + 2 * draft.size() as u64)?;
        self.append(stream, draft)
    }

    /// Lets a stream go on: in its dormant segment, or in a new one.
    pub fn get_segment(&self) -> Result<()> {
        if self.wake_streams(&mut self.file_size.lock())? {
            return Ok(());
        }
        self.grow_to(|state| self.room(state) + u64::from(state.segments.ready.is_empty()))
    }

    /// Gives segments their space until there is the room that `wanted` asks for.
    pub(super) fn grow_to(&self, wanted: impl Fn(&State) -> u64) -> Result<()> {
        let lacking = || {
            let state = &*self.state.lock();
            let (room, reserve) = (self.room(state), self.promised(state) + self.reserve_size(state));
            // Any part of the reserve is worth having. Beyond it, a part would only be taken from other programs.
            let count_max = if room < reserve { 1 } else { u32::MAX.into() };
            wanted(state).saturating_sub(room).div_ceil(self.usable(state)).min(count_max) as u32
        };
        if lacking() == 0 {
            return Ok(());
        }
        let file_size = &mut *self.file_size.lock();
        self.wake_streams(file_size)?;
        while let count @ 1.. = lacking() {
            let unknown = self.state.lock().segments.unknown.pop_first();
            match unknown {
                // On a full disk, another of them may still have its space.
                Some(id) => drop(found_room(self.make_ready(id..id + 1, file_size))?),
                None => self.make_ready(self.take_holes(count)?, file_size)?,
            }
        }
        Ok(())
    }

    /// Returns whether any was dormant. One that finds no room is given up.
    fn wake_streams(&self, file_size: &mut u64) -> Result<bool> {
        let mut has_woken = false;
        while let Some(rest) = { self.state.lock().streams.dormant() } {
            let has_room = found_room(self.allocate(rest.clone(), file_size))?;
            let State { streams, segments, .. } = &mut *self.state.lock();
            let segment = segments.at(rest.start);
            if has_room {
                streams.wake(segment)
            } else {
                streams.abandon(segments, |_, other| other == segment)
            }
            has_woken = true;
        }
        Ok(has_woken)
    }

    /// Takes up to `count` holes in a row, from the lowest on.
    fn take_holes(&self, count: u32) -> Result<Range<SegmentId>> {
        let segments = &mut self.state.lock().segments;
        if segments.holes.is_empty() {
            if (u64::from(segments.count()) + u64::from(count)) * segments.size > FILE_SIZE_MAX {
                return Err(ErrorKind::DiskFull.because("the database is as large as it can be: delete some data"));
            }
            segments.extend(count);
        }
        let first = *segments.holes.first().expect("there is one by now");
        Ok(first..first + (first..).take(count as usize).take_while(|id| segments.holes.remove(id)).count() as u32)
    }

    fn make_ready(&self, ids: Range<SegmentId>, file_size: &mut u64) -> Result<()> {
        let range = self.state.lock().segments.range(ids.clone());
        match self.allocate(range, file_size) {
            Ok(()) => self.state.lock().segments.ready.extend(ids),
            // It may have got part of the way.
            Err(error) => return self.punch(ids).and_then(|()| self.shorten(file_size)).and(Err(error)),
        }
        Ok(())
    }

    fn allocate(&self, range: Range<u64>, file_size: &mut u64) -> Result<()> {
        if range.end > *file_size {
            self.file.set_size(range.end)?;
            *file_size = range.end;
        }
        if self.file.allocate(range.start, range.end - range.start)? { Ok(()) } else { self.file.fill(range, 0) }
    }

    fn punch(&self, ids: Range<SegmentId>) -> Result<()> {
        let range = {
            let segments = &mut self.state.lock().segments;
            segments.holes.extend(ids.clone());
            segments.range(ids)
        };
        // Some file systems need room even for this. The segments then keep their space, which does no harm.
        found_room(self.file.trim(range.start, range.end - range.start)).map(drop)
    }

    /// Cuts off the holes at the file's end.
    fn shorten(&self, file_size: &mut u64) -> Result<()> {
        let end = {
            let segments = &mut self.state.lock().segments;
            segments.shorten();
            segments.range(0..segments.count()).end
        };
        self.cut_at(end, file_size)
    }

    fn cut_at(&self, end: u64, file_size: &mut u64) -> Result<()> {
        if end < *file_size {
            // Even after a failure it may be that short.
            *file_size = end;
            self.file.set_size(end)?;
        }
        Ok(())
    }

    /// Gives the file system the free segments that the time since the last call would have had no use for.
    pub fn give_back(&self) -> Result<()> {
        let busy = {
            let state = &mut *self.state.lock();
            let busy =
                std::mem::take(&mut state.appended) + std::mem::take(&mut state.owed_max) * self.record_size_max();
            busy.min(state.segments.live)
        };
        self.keep_only(|state| self.promised(state) + self.reserve_size(state) + busy)
    }

    /// Leaves just the reserve. It must follow a checkpoint.
    pub fn settle(&self, has_no_key: bool) -> Result<()> {
        let is_empty = |state: &State| has_no_key && state.segments.live < EMPTY_SIZE && self.owed.load(Relaxed) == 0;
        let kept = |state: &State| if is_empty(state) { 0 } else { self.promised(state) + self.reserve_size(state) };
        // A power cut may have undone some of it.
        found_room(self.grow_to(kept))?;
        self.keep_only(kept)?;
        let file_size = &mut *self.file_size.lock();
        let end = {
            let state = &mut *self.state.lock();
            let last = state.segments.count().checked_sub(1).filter(|_| is_empty(state));
            last.and_then(|last| state.streams.put_to_sleep(last).inspect(|_| state.segments.expect_holes(last)))
        };
        end.map_or(Ok(()), |end| self.cut_at(end, file_size))
    }

    fn keep_only(&self, kept: impl Fn(&State) -> u64) -> Result<()> {
        // Of what an earlier opening has left, some may be the reserve.
        if !self.state.lock().segments.unknown.is_empty() {
            found_room(self.grow_to(&kept))?;
        }
        self.punch_surplus(&kept)?;
        // Room at the file's end is traded for holes further down, so that the end can be cut off.
        let wanted = {
            let state = &*self.state.lock();
            let strays = state.segments.ready.range(state.first_stray()..).count() as u64;
            (strays > 0).then(|| self.room(state) + strays * self.usable(state))
        };
        match wanted {
            Some(wanted) if found_room(self.grow_to(|_| wanted))? => self.punch_surplus(&kept),
            _ => Ok(()),
        }
    }

    fn punch_surplus(&self, kept: &impl Fn(&State) -> u64) -> Result<()> {
        let file_size = &mut *self.file_size.lock();
        let mut surplus = {
            let state = &mut *self.state.lock();
            let count = self.room(state).saturating_sub(kept(state)) / self.usable(state);
            let unknown = std::mem::take(&mut state.segments.unknown);
            (0..count).map_while(|_| state.segments.ready.pop_last()).chain(unknown).collect::<Vec<_>>()
        };
        surplus.sort_unstable();
        // Each run is tried, even after a failure, so that none is lost.
        let runs = surplus.chunk_by(|a, b| a + 1 == *b).map(|run| self.punch(run[0]..run[0] + run.len() as u32));
        runs.fold(Ok(()), Result::and)?;
        self.shorten(file_size)
    }
}
