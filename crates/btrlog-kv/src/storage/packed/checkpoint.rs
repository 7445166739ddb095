//! Making the table durable. A checkpoint appends only its changes, until those outweigh it.

use std::sync::Arc;

use super::chunk::{ENTRY_SIZE_MAX, Writer};
use super::file::Packed;
use super::record::{Draft, TABLE};
use super::state::State;
use super::streams::Stream;
use super::table::{Entry, Role};
use crate::Result;
use crate::codec::{BLOCK, crc32};
use crate::error::found_room;
use crate::storage::space::MapChanges;
use crate::storage::superblock::Root;
use std::sync::atomic::Ordering::Relaxed;

impl Packed {
    /// Whether a checkpoint would free room or record a move, even if no commit has come.
    pub fn has_changes(&self) -> bool {
        let state = self.state.lock();
        state.table.changed_count() > 0 || state.segments.pinned_size() > 0 || has_stray_chunks(&state)
    }

    /// Entries that change meanwhile are written again by [`capture`](Packed::capture).
    pub fn prepare(&self) -> Result<()> {
        let size = self.state.lock().entry_count * ENTRY_SIZE_MAX as u64;
        let is_whole = should_rewrite(&self.state.lock(), size)
            && found_room(self.grow_to(|state| self.promised(state) + size + size / 64))?;
        if is_whole {
            let State { chunks, segments, .. } = &mut *self.state.lock();
            for (place, _) in chunks.drain(..) {
                segments.unpublish(place);
                segments.remove(place);
                segments.let_go(segments.at(place.offset()));
            }
        }
        self.write_chunks(is_whole)
    }

    fn write_chunks(&self, is_whole: bool) -> Result<()> {
        let mut writer = Writer::new(is_whole, self.page_size);
        loop {
            while !writer.fill(&mut self.state.lock().table) {}
            let (last, is_done) = {
                let state = self.state.lock();
                (state.chunks.last().copied().unwrap_or_default(), writer.is_done(&state.table))
            };
            if let Some(chunk) = writer.take(last) {
                let (mut state, place) = self.append(Stream::Table, &Draft::of(TABLE, &chunk))?;
                let segment = state.segments.at(place.offset());
                // Each chunk names the one before, so none can move.
                state.segments.hold(segment);
                state.chunks.push((place, crc32(&chunk)));
                self.write_out(state)?;
            }
            if is_done {
                return Ok(());
            }
        }
    }

    pub fn enter(&self, MapChanges { values, freed, .. }: &MapChanges) {
        let change = |id, new: fn(Entry) -> Entry| {
            let state = &mut *self.state.lock();
            state.set(id, new(state.table.get(id)));
            let _ = self.unentered.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
        };
        values.values().flat_map(|run| run.ids()).for_each(|id| change(id, |entry| entry.with_role(Role::Value)));
        for id in freed.iter().flat_map(|(_, run)| run.ids()) {
            // Old views may still read a value.
            change(
                id,
                |entry| if entry.role() == Role::Value { entry.with_role(Role::Private) } else { Entry::default() },
            );
        }
    }

    pub fn capture(&self) -> Result<Root> {
        // With nodes paused too, only private entries can change from here on.
        let _cleaning = self.cleaning.lock();
        self.write_chunks(false)?;
        let State { table, segments, streams, chunks, .. } = &mut *self.state.lock();
        assert_eq!(table.changed_count(), 0, "a checkpoint has the whole table of one moment");
        segments.capture();
        let (place, checksum) = chunks.last().copied().unwrap_or_default();
        Ok(Root { segment_size: segments.size as u32, chunk: (place.0, checksum), heads: streams.flush_all(segments) })
    }

    pub fn sync(&self) -> Result<()> {
        let extents = self.state.lock().streams.unwritten.clone();
        self.write_out(self.state.lock())?;
        let mut state = self.state.lock();
        while state.streams.unwritten.iter().any(|left| extents.iter().any(|extent| Arc::ptr_eq(left, extent))) {
            self.health.check()?;
            self.has_written.wait(&mut state);
        }
        drop(state);
        self.health.guard_sync(|| self.file.sync())
    }

    pub fn commit(&self) {
        self.state.lock().segments.commit();
    }

    /// Closes the streams that keep a shrunken database from becoming smaller.
    pub fn close_idle_streams(&self) -> Result<()> {
        let mut state = self.state.lock();
        let (is_small, first_stray) = (state.is_small(), state.first_stray());
        if state.is_short {
            return Ok(());
        }
        let State { streams, segments, .. } = &mut *state;
        streams.abandon(segments, |is_bases, segment| is_small && !is_bases || segment >= first_stray);
        state.is_compacting = state.segments.last_from(first_stray).is_some();
        self.write_out(state)
    }
}

fn has_stray_chunks(state: &State) -> bool {
    let first_stray = state.first_stray();
    !state.is_short && state.chunks.iter().any(|(place, _)| state.segments.at(place.offset()) >= first_stray)
}

/// `size` is the most that the whole table would take.
fn should_rewrite(state: &State, size: u64) -> bool {
    let stored: usize = state.chunks.iter().map(|(place, _)| place.size().max(BLOCK)).sum();
    let changes = state.table.changed_count() * ENTRY_SIZE_MAX as u64 / 2;
    state.is_small() || stored as u64 + changes > 2 * size || has_stray_chunks(state)
}
