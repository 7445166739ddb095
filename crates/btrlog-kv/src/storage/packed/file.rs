//! Opening the file of segments, and getting records into it and out of it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use btrlog_io::AlignedBuffer;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::chunk::{self, Link};
use super::record::{self, Record, TABLE};
use super::segments::Segments;
use super::state::State;
use super::streams::{Patch, Streams};
use super::table::{Entry, Place, Table};
use crate::codec::{BLOCK, crc32, put_at, with_buffer};
use crate::disk::{Disk, NamedFile, names};
use crate::error::Health;
use crate::page::PageId;
use crate::storage::space::{Kind, Run, Space};
use crate::storage::superblock::{Root, Superblock};
use crate::{Error, ErrorKind, Result};

/// Locks are taken in this order: `cleaning`, `file_size`, `state`. Nobody does I/O under the last.
#[derive(Debug)]
pub struct Packed {
    pub(super) file: NamedFile,
    pub(super) page_size: usize,
    pub(super) salt: u32,
    pub(super) state: Mutex<State>,
    /// Wakes those who wait for an extent that another thread is writing.
    pub(super) has_written: Condvar,
    /// Held while segments get their space or lose it.
    pub(super) file_size: Mutex<u64>,
    /// Its holder may move records. It has the memory for a segment.
    pub(super) cleaning: Mutex<AlignedBuffer>,
    /// How many changed pages must still find room.
    pub(super) owed: AtomicU64,

    /// How many more entries the next checkpoint will change in the table.
    pub(super) unentered: AtomicU64,
    pub(super) cleaned: AtomicU64,
    page_count: AtomicU32,
    pub(super) health: Arc<Health>,
}

impl Packed {
    pub fn open(disk: &dyn Disk, superblock: &Superblock, root: &Root, health: Arc<Health>) -> Result<Packed> {
        let file = NamedFile::open(disk, names::PACKED)?;
        let file_size = file.size()?;
        let packed = Packed {
            file,
            page_size: superblock.page_size,
            salt: superblock.id as u32,
            state: Mutex::default(),
            has_written: Condvar::new(),
            file_size: Mutex::new(file_size),
            cleaning: Mutex::new(AlignedBuffer::zeroed(root.segment_size as usize)),
            owed: 0.into(),

            unentered: 0.into(),
            cleaned: 0.into(),
            page_count: superblock.page_count.into(),
            health,
        };
        let (table, chunks) = packed.read_chunks(superblock, root)?;
        let size = u64::from(root.segment_size);
        let records = || table.entries().flat_map(Entry::records).chain(chunks.iter().map(|link| link.0));
        if records().any(|place| place.end() > file_size) {
            return Err(Error::damaged(format!("the file {} has been cut short", names::PACKED)));
        }
        let mut segments = Segments::new(size, file_size.div_ceil(size) as u32, superblock.epoch, records());
        let streams = Streams::resume(root.heads, packed.salt, &mut segments);
        chunks.iter().for_each(|(place, _)| segments.hold(segments.at(place.offset())));
        segments.start();
        let mut state = State { segments, streams, chunks, ..State::default() };
        table.entries().for_each(|entry| state.count(Entry::default(), entry));

        *packed.state.lock() = State { table, ..state };
        Ok(packed)
    }

    pub fn read_table(&self, superblock: &Superblock, root: &Root) -> Result<Table> {
        self.read_chunks(superblock, root).map(|(table, _)| table)
    }

    fn read_chunks(&self, superblock: &Superblock, root: &Root) -> Result<(Table, Vec<Link>)> {
        let (mut table, mut chunks) = (Table::default(), Vec::new());
        let mut link = (Place(root.chunk.0), root.chunk.1);
        let mut chunk = vec![0; self.page_size];
        // Each chunk mostly lies right behind the one before, so all of its segment before it is read with it.
        let (mut held, mut window) = (0..0, AlignedBuffer::zeroed(root.segment_size as usize));
        let damaged = || Error::damaged("the table of pages has a wrong checksum");
        while link.0.exists() {
            let (place, checksum) = link;
            if place.offset() < held.start || place.end() > held.end {
                held = place.offset() - place.offset() % u64::from(root.segment_size)..blocks_of(place).end;
                self.file.read(held.start, window.get_mut(..(held.end - held.start) as usize).ok_or_else(damaged)?)?;
            }
            chunks.push(link);
            link = self
                .parse(&window[(place.offset() - held.start) as usize..][..place.size()], TABLE, place)
                .and_then(|record| record.inflate(&mut chunk))
                .filter(|&size| crc32(&chunk[..size]) == checksum)
                .and_then(|size| chunk::read(&chunk[..size], superblock.page_count, &mut table))
                .ok_or_else(damaged)?;
        }
        table.forget_changes();
        // A malformed chunk could give records to a free page.
        for id in 0..table.end() {
            let entry = table.get(id as PageId);
            if entry != entry.public() {
                table.put(id as PageId, entry.public());
            }
        }
        chunks.reverse();
        Ok((table, chunks))
    }

    fn parse<'a>(&self, bytes: &'a [u8], id: PageId, place: Place) -> Option<Record<'a>> {
        Record::parse(bytes, self.salt, place.offset()).filter(|it| it.id == id && it.size() == place.size())
    }

    pub fn space(&self) -> Space {
        let state = self.state.lock();
        Space::new(self.page_count.load(Relaxed), |id| state.table.get(id).kind())
    }

    pub fn kind(&self, id: PageId) -> Kind {
        self.state.lock().table.get(id).kind()
    }

    pub fn page_capacity(&self) -> Result<u32> {
        Ok(self.page_count.load(Relaxed))
    }

    /// A page's number takes no room until the page is written.
    pub fn grow(&self, count: u32) -> Result<()> {
        self.page_count.fetch_max(count, Relaxed);
        Ok(())
    }

    pub fn size(&self) -> u64 {
        let segments = &self.state.lock().segments;
        u64::from(segments.used_count()) * segments.size
    }

    pub fn forget(&self, run: Run) {
        let mut state = self.state.lock();
        run.ids().for_each(|id| state.set(id, Entry::default()));
    }

    /// The most that a record of a node or of the table takes.
    pub(super) fn record_size_max(&self) -> u64 {
        record::footprint(self.page_size) as u64
    }

    /// Lets go of the state, and writes the extents that it has waiting. They hold others' records too, so a failure
    /// stops the database; they then stay in memory, and reads stay right.
    pub(super) fn write_out(&self, mut state: MutexGuard<'_, State>) -> Result<()> {
        while let Some(extent) = state.streams.waiting.pop() {
            let write = || self.health.guard(|| self.file.write(extent.offset, extent.bytes()));
            let written = MutexGuard::unlocked(&mut state, write);
            self.has_written.notify_all();
            written?;
            let State { streams, segments, .. } = &mut *state;
            streams.note_written(&extent, segments);
        }
        Ok(())
    }

    /// Hands `take` a page's entry and records, as they are now.
    pub(super) fn read_current<T>(
        &self,
        id: PageId,
        mut take: impl FnMut(Entry, Records<'_>) -> Result<T>,
    ) -> Result<T> {
        loop {
            let state = self.state.lock();
            let (entry, frees) = (state.table.get(id), state.segments.frees);
            let patches = entry.records().flat_map(|place| state.streams.patches(place.offset()..place.end()));
            let patches: Vec<_> = patches.collect();
            drop(state);
            match self.read_records(id, entry, &patches, |records| take(entry, records)) {
                // The records may have been moved meanwhile, and their segment used again.
                Err(error) if error.kind() == ErrorKind::Corrupt && self.state.lock().segments.frees != frees => {}
                outcome => return outcome,
            }
        }
    }

    /// Reads and verifies an entry's records, all at once.
    pub(super) fn read_records<T>(
        &self,
        id: PageId,
        entry: Entry,
        patches: &[Patch],
        take: impl FnOnce(Records<'_>) -> Result<T>,
    ) -> Result<T> {
        let spans = entry.places.map(blocks_of);
        let patches_of =
            |place: Place| patches.iter().filter(move |(at, _)| (place.offset()..place.end()).contains(at));
        let is_on_disk = |place: Place| patches_of(place).map(|(_, bytes)| bytes.len()).sum::<usize>() < place.size();
        with_buffer(spans.iter().map(|span| (span.end - span.start) as usize).sum(), |mut rest| {
            let mut parts = spans.map(|span| {
                (span.start, rest.split_off_mut(..(span.end - span.start) as usize).expect("there is room for each"))
            });
            let on_disk = parts.iter_mut().zip(entry.places).filter(|(_, place)| is_on_disk(*place));
            self.file.read_each(&mut on_disk.map(|((start, bytes), _)| (*start, &mut **bytes)).collect::<Vec<_>>())?;
            let mut records = [None; 3];
            for (slot, (start, bytes)) in parts.into_iter().enumerate().filter(|(_, (_, bytes))| !bytes.is_empty()) {
                let place = entry.places[slot];
                patches_of(place).for_each(|(at, patch)| put_at(bytes, (at - start) as usize, patch));
                let record = self.parse(&bytes[(place.offset() - start) as usize..], id, place);
                let damaged = || Error::damaged(format!("page {id} has a wrong checksum"));
                records[slot] = Some(record.filter(|record| record.slot as usize == slot).ok_or_else(damaged)?);
            }
            take(records)
        })
    }
}

/// A page's base, long delta and short delta.
pub(super) type Records<'a> = [Option<Record<'a>>; 3];

fn blocks_of(place: Place) -> Range<u64> {
    let start = place.offset() / BLOCK as u64 * BLOCK as u64;
    if place.exists() { start..place.end().next_multiple_of(BLOCK as u64) } else { 0..0 }
}
