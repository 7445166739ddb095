//! The log in a local file, whose segments are used again after checkpoints.
//!
//! Each record starts a block of its own, and the rest is zeros. That is the paper's **sparse** logging: a compressing
//! drive stores each commit once. It also means that no write touches an acknowledged record.
//!
//! For small commits the file grows by filler, so that their syncs commit no metadata. For a large one it only has room
//! set aside, since filler would cost more than the metadata does.

use std::ops::Range;
use std::sync::Arc;

use btrlog::Lsn;
use btrlog_io::{AlignedBuffer, FILLER};
use parking_lot::{Mutex, MutexGuard};

use super::record::{HEADER_SIZE, Header};
use super::segments::Segments;
use super::{Fragment, RedoLog};
use crate::codec::{BLOCK, put_at};
use crate::disk::NamedFile;
use crate::error::Health;
use crate::{Error, ErrorKind, Result};

/// The size of a new log. It is always kept, since deletes on a full disk need it.
const SIZE_MIN: usize = 128 << 10;
/// What the few groups that wait for the log lose to the ends of their blocks, with some to spare.
const PADDING: usize = 6 * BLOCK;

/// What a superblock records of a local log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalLayout {
    pub segment_size: usize,
    /// Records follow each other directly, and do not each start a block.
    pub is_packed: bool,
    /// The file is known to have this size, so a shorter one has lost records.
    pub file_size: u64,
}

#[derive(Debug)]
pub struct LocalLog {
    pub(super) file: NamedFile,
    pub(super) segment_size: usize,
    /// Records start at multiples of this.
    pub(super) alignment: usize,
    /// The directory's id, which goes into the checksum of every header.
    pub(super) salt: u64,
    segments: Mutex<Segments>,
    /// It starts with the used part of the last block, which a packed log writes again with the next record.
    buffer: Mutex<AlignedBuffer>,
    /// Held while the file's size changes.
    resizing: Mutex<()>,
    health: Arc<Health>,
}

impl LocalLog {
    /// Every segment counts as free, so what recovery finds has to be in a checkpoint before the first append. The file
    /// has to be [cut](LocalLog::cut) by then too, since a crash may have left holes in what it has grown by.
    pub fn open(file: NamedFile, layout: LocalLayout, salt: u64, health: Arc<Health>) -> Result<LocalLog> {
        let LocalLayout { segment_size, is_packed, file_size } = layout;
        if file.size()? < file_size {
            return Err(Error::damaged(format!("the file {} has been cut short", file.name())));
        }
        // Before the first checkpoint there is no record.
        if file_size == 0 {
            file.fill(0..size_min(segment_size), FILLER)?;
            file.sync()?;
        }
        // A record there proves that the growth was synced.
        file.confirm_growth(file_size.max(size_min(segment_size)), |block| block == [FILLER; BLOCK])?;
        let segments = Mutex::new(Segments::new(segment_size as u64, file.size()? / BLOCK as u64 * BLOCK as u64));
        let buffer = Mutex::new(AlignedBuffer::zeroed(segment_size / 4 + BLOCK));
        let alignment = if is_packed { 8 } else { BLOCK };
        Ok(LocalLog { file, segment_size, alignment, salt, segments, buffer, resizing: Mutex::new(()), health })
    }

    pub fn size(&self) -> u64 {
        self.segments.lock().size()
    }

    fn room(&self) -> u64 {
        self.segments.lock().room()
    }

    /// The end of a segment goes unused if the next record does not fit, and so up to a quarter of each.
    fn room_for(&self, size: usize) -> u64 {
        (size + size / 3 + (size + PADDING).min(self.segment_size / 4 + BLOCK)) as u64
    }

    /// Whether so many bytes have room without growth, once a checkpoint has every record.
    pub fn could_hold(&self, size: usize) -> bool {
        self.size() >= self.room_for(size)
    }

    /// From this size on, a record is not worth filler.
    fn large_size(&self) -> usize {
        self.segment_size / 8
    }

    fn grow(&self, more: u64, with_filler: bool) -> Result<()> {
        let added = {
            let segments = self.segments.lock();
            segments.size()..segments.size_for(more)
        };
        if with_filler { self.file.fill(added.clone(), FILLER) } else { self.set_aside(added.clone()) }?;
        self.sync_between_records()?;
        self.segments.lock().grow_to(added.end, with_filler);
        Ok(())
    }

    fn set_aside(&self, Range { start, end }: Range<u64>) -> Result<()> {
        // The file ends in filler either way, by which an opening tells growth that may not be durable.
        self.file.fill(end - BLOCK as u64..end, FILLER)?;
        let filled = |is_allocated| if is_allocated { Ok(()) } else { self.file.fill(start..end, FILLER) };
        // Half of what a large commit needs is of no use to it, and would leave the disk full for everybody.
        self.file
            .allocate(start, end - start)
            .and_then(filled)
            .or_else(|error| self.file.set_size(start).and(Err(error)))
    }

    /// A failed sync is reported once, and may have lost a record's write: so no record is in between.
    fn sync_between_records(&self) -> Result<()> {
        let _buffer = self.buffer.lock();
        self.health.guard(|| self.file.sync())
    }

    /// Begins a new period, and returns the size that the last few make worth keeping.
    pub fn end_period(&self) -> u64 {
        self.segments.lock().end_period()
    }

    /// The size that a [cut](LocalLog::cut) would leave now.
    pub fn size_after_cut(&self, least: u64, pending: usize) -> u64 {
        let mut segments = self.segments.lock().clone();
        segments.cut(least.max(size_min(self.segment_size)), self.room_for(pending));
        segments.size()
    }

    /// Shortens the file towards `least`, which no superblock may exceed. It keeps the room of the `pending` bytes, to
    /// which the commit lock lets nobody add.
    pub fn cut(&self, least: u64, pending: usize, commit_lock: MutexGuard<'_, ()>) -> Result<()> {
        let _resizing = self.resizing.lock();
        let size = {
            let mut segments = self.segments.lock();
            segments.cut(least, self.room_for(pending));
            segments.size()
        };
        drop(commit_lock);
        self.file.set_size(size)?;
        self.sync_between_records()
    }

    /// Returns the record's offset, and what to fill behind it.
    fn place(&self, fragment: Fragment<'_>) -> Option<(u64, Range<u64>)> {
        let is_small = fragment.flags == 0 && fragment.bytes.len() < self.large_size();
        let ahead = if is_small { self.large_size().next_multiple_of(BLOCK) } else { 0 };
        let mut segments = self.segments.lock();
        let offset = segments.place(fragment.lsn, self.footprint(fragment.bytes.len()))?;
        Some((offset, segments.note_written(ahead as u64)))
    }
}

fn size_min(segment_size: usize) -> u64 {
    SIZE_MIN.min(2 * segment_size) as u64
}

impl RedoLog for LocalLog {
    fn fragment_size_max(&self) -> usize {
        self.segment_size / 4 - HEADER_SIZE
    }

    fn footprint(&self, size: usize) -> u64 {
        (HEADER_SIZE + size).next_multiple_of(self.alignment) as u64
    }

    fn has_room(&self, size: usize) -> bool {
        self.room() >= self.room_for(size)
    }

    /// One caller grows the file early, so that the others need not wait.
    fn reserve(&self, size: usize) -> Result<()> {
        let (room, file_size) = {
            let segments = self.segments.lock();
            (segments.room(), segments.size())
        };
        let needed = self.room_for(size);
        let wanted = needed + file_size.min(self.segment_size as u64) / 4;
        let _resizing = match room {
            room if room >= wanted => return Ok(()),
            room if room < needed => self.resizing.lock(),
            _ => match self.resizing.try_lock() {
                Some(resizing) => resizing,
                None => return Ok(()),
            },
        };
        while let Some(room) = Some(self.room()).filter(|&room| room < wanted) {
            match self.grow(needed.saturating_sub(room).max(1), size < self.large_size()) {
                Err(error) if error.kind() == ErrorKind::DiskFull && self.room() >= needed => break,
                grown => grown?,
            }
        }
        Ok(())
    }

    /// Each record is synced before the next is written. Recovery relies on that to tell damage from a torn write.
    fn append(&self, fragment: Fragment<'_>) -> Result<()> {
        assert!(fragment.bytes.len() <= self.fragment_size_max(), "a record takes at most a quarter of a segment");
        let size = self.footprint(fragment.bytes.len()) as usize;
        let (offset, unwritten) = loop {
            match self.place(fragment) {
                Some(place) => break place,
                None => self.reserve(self.segment_size)?,
            }
        };
        let mut buffer = self.buffer.lock();
        let start = offset as usize % BLOCK;
        let end = start + HEADER_SIZE + fragment.bytes.len();
        let padded = (start + size).next_multiple_of(BLOCK);
        put_at(&mut buffer, start, &Header::encode(fragment, self.salt, offset));
        put_at(&mut buffer, start + HEADER_SIZE, fragment.bytes);
        buffer[end..padded].fill(0);
        self.file.write(offset - start as u64, &buffer[..padded])?;
        buffer.copy_within((start + size) / BLOCK * BLOCK..start + size, 0);
        // Small commits have come to room that a large one left over. This one pays for the metadata of those after it.
        if !unwritten.is_empty() {
            self.file.fill(unwritten, FILLER)?;
        }
        self.file.sync()
    }

    fn wait_durable(&self, _lsn: Lsn) -> Result<()> {
        Ok(())
    }

    fn release(&self, lsn: Lsn) {
        self.segments.lock().release(lsn);
    }

    fn as_local(&self) -> Option<&LocalLog> {
        Some(self)
    }
}
