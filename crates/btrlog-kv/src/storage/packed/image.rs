//! A node as a base and up to two deltas, and a large value as pieces.
//!
//! A delta repeats all changes since what it applies to. With one, each write would cost more than the last until the
//! next base. The short delta keeps most writes small, and is merged into the long one now and then.

use std::sync::atomic::Ordering::Relaxed;

use super::file::{Packed, Records};
use super::record::{self, Draft, Record, compress};
use super::streams::Stream;
use super::table::{Entry, Place, Role, Slot, Table};
use crate::codec::{crc32, u16_at};
use crate::page::{GRAIN, Page, PageId};
use crate::storage::space::Run;
use crate::storage::value::stride;
use crate::{Error, Result};

/// A delta has runs of changed grains. Each starts with a `u16`: its first grain, and in the bits above these its
/// length less one.
const START_BITS: usize = 10;
const RUN_MAX: usize = 1 << (16 - START_BITS);

/// A write that is ready in a buffer.
#[derive(Clone, Copy, Debug)]
pub struct Image {
    id: PageId,
    slot: Slot,
    size: usize,
    is_compressed: bool,
    mark: u16,
}

impl Image {
    pub fn is_base(self) -> bool {
        self.slot == Slot::Base
    }
}

impl Packed {
    /// Returns `None` if the page is as it is stored.
    pub fn encode(&self, id: PageId, page: &mut Page, buffer: &mut [u8]) -> Option<Image> {
        let (entry, wants_base) = {
            let state = self.state.lock();
            let entry = state.table.get(id);
            // A delta stays beside its base, so on a full disk only whole pages let deletes give room back.
            (entry, state.is_short || state.is_soon_moved(entry))
        };
        let has_base = entry.role() == Role::Node;
        if has_base && page.recent_grains().next().is_none() {
            return None;
        }
        let delta = (has_base && !wants_base).then(|| encode_delta(entry, page, buffer)).flatten();
        let (slot, (size, is_compressed)) =
            delta.unwrap_or_else(|| (Slot::Base, compress(&page.without_gap(), buffer)));
        match slot {
            Slot::Base => page.forget_changes(),
            Slot::Long => page.forget_recent_changes(),
            Slot::Short => {}
        }
        Some(Image { id, slot, size, is_compressed, mark: Entry::mark(Role::Node, crc32(page.bytes())) })
    }

    pub fn write(&self, Image { id, slot, size, is_compressed, mark }: Image, buffer: &[u8]) -> Result<()> {
        let stream = [Stream::Bases, Stream::LongDeltas, Stream::ShortDeltas][slot as usize];
        let draft = Draft::new(id, slot, &buffer[..size], is_compressed);
        let (mut state, place) = self.append(stream, &draft)?;
        let mut places = state.table.get(id).places;
        places[slot as usize..].fill(Place::default());
        places[slot as usize] = place;
        state.set(id, Entry { places, mark });
        let _ = self.owed.fetch_update(Relaxed, Relaxed, |owed| owed.checked_sub(1));
        self.write_out(state)
    }

    pub fn load(&self, id: PageId, page: &mut Page) -> Result<()> {
        self.read_current(id, |entry, records| assemble(id, entry, records, page))
    }

    pub fn load_stored(&self, id: PageId, entry: Entry, page: &mut Page) -> Result<()> {
        self.read_records(id, entry, &[], |records| assemble(id, entry, records, page))
    }

    /// On a full disk it may get part of the way, and the caller forgets the run.
    pub fn write_run(&self, run: Run, bytes: &[u8]) -> Result<()> {
        run.ids().zip(bytes.chunks(stride(self.page_size))).try_for_each(|(id, piece)| {
            let draft = Draft::of(id, piece);
            let mark = Entry::mark(Role::Private, crc32(piece));
            let (mut state, place) = self.append_unpromised(Stream::Values, &draft)?;
            state.set(id, Entry { places: [place, Place::default(), Place::default()], mark });
            self.write_out(state)
        })
    }

    pub fn read_run(&self, run: Run, size: usize, output: &mut Vec<u8>) -> Result<()> {
        self.pieces(run, size, output).try_for_each(|(id, piece)| {
            self.read_current(id, |entry, records| inflate_piece(id, entry, records, piece))
        })
    }

    pub fn read_stored_run(&self, table: &Table, run: Run, size: usize, output: &mut Vec<u8>) -> Result<()> {
        self.pieces(run, size, output).try_for_each(|(id, piece)| {
            self.read_records(id, table.get(id), &[], |records| inflate_piece(id, table.get(id), records, piece))
        })
    }

    /// Adds `size` bytes to `output`, and yields each page with its part of them.
    fn pieces<'a>(
        &self,
        run: Run,
        size: usize,
        output: &'a mut Vec<u8>,
    ) -> impl Iterator<Item = (PageId, &'a mut [u8])> {
        let start = output.len();
        output.resize(start + size, 0);
        run.ids().zip(output[start..].chunks_mut(stride(self.page_size)))
    }
}

/// Fills `buffer` with the delta that costs least in the long run, or returns `None` if a base does.
///
/// If each write adds `step` bytes, short deltas should grow to √(2 × step × long). A write then costs about that on
/// average, and once that exceeds the average since the base, the base included, a new one is due. The factors here
/// are a little lower than that gives, since deltas also take room, and so cause cleaning.
fn encode_delta(entry: Entry, page: &Page, buffer: &mut [u8]) -> Option<(Slot, (usize, bool))> {
    let [base, old_long, old_short] = entry.places.map(|place| place.size() as u64);
    let is_too_large = |size: u64| 5 * size > 3 * base;
    let encoded = compress(&runs(page, page.recent_grains())?, buffer);
    let short = record::footprint(encoded.0) as u64;
    let long = old_long + short;
    // A write to the same rows adds nothing, and says little about the next.
    let step = short.saturating_sub(old_short).max(short / 8);
    if 2 * short * short <= 3 * step * long && !is_too_large(long) {
        return Some((Slot::Short, encoded));
    }
    let encoded = compress(&runs(page, page.changed_grains())?, buffer);
    let long = record::footprint(encoded.0) as u64;
    (long.pow(3) <= 3 * base * base * step && !is_too_large(long)).then_some((Slot::Long, encoded))
}

/// Returns `None` if these grains are more than half of the page.
fn runs(page: &Page, grains: impl Iterator<Item = usize>) -> Option<Vec<u8>> {
    let mut grains = grains.peekable();
    let mut delta = Vec::with_capacity(1024);
    while let Some(first) = grains.next() {
        let count = 1 + (first + 1..first + RUN_MAX).take_while(|next| grains.next_if_eq(next).is_some()).count();
        delta.extend((((count - 1) << START_BITS | first) as u16).to_le_bytes());
        delta.extend_from_slice(&page.bytes()[first * GRAIN..][..count * GRAIN]);
        if delta.len() > page.bytes().len() / 2 {
            return None;
        }
    }
    Some(delta)
}

fn patch(page: &mut Page, record: Record<'_>) -> Option<()> {
    let mut delta = vec![0; page.bytes().len() / 2];
    let size = record.inflate(&mut delta)?;
    let mut delta = &delta[..size];
    while !delta.is_empty() {
        let run = u16_at(delta.split_off(..2)?, 0);
        let at = (run & ((1 << START_BITS) - 1)) * GRAIN;
        let bytes = delta.split_off(..((run >> START_BITS) + 1) * GRAIN)?;
        page.bytes().get(at..at + bytes.len())?;
        page.write(at, bytes);
    }
    Some(())
}

fn assemble(id: PageId, entry: Entry, [base, long, short]: Records<'_>, page: &mut Page) -> Result<()> {
    let base = base.filter(|_| entry.role() == Role::Node).ok_or_else(|| Error::unmapped(id))?;
    let mut build = || {
        page.load_without_gap(|bytes| base.inflate(bytes))?;
        long.map_or(Some(()), |long| patch(page, long))?;
        page.forget_recent_changes();
        short.map_or(Some(()), |short| patch(page, short))
    };
    if build().is_none() || Entry::mark(Role::Node, crc32(page.bytes())) != entry.mark {
        return Err(not_the_copy(id));
    }
    if page.node().is_sound() { Ok(()) } else { Err(Error::damaged(format!("page {id} is malformed"))) }
}

fn inflate_piece(id: PageId, entry: Entry, [record, ..]: Records<'_>, piece: &mut [u8]) -> Result<()> {
    let is_whole = record.and_then(|record| record.inflate(piece)) == Some(piece.len());
    if is_whole && Entry::mark(entry.role(), crc32(piece)) == entry.mark { Ok(()) } else { Err(not_the_copy(id)) }
}

fn not_the_copy(id: PageId) -> Error {
    Error::damaged(format!("page {id} is not the copy that the table names"))
}
