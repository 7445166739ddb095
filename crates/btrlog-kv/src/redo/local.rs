//! The log in a local file, made of segments that are written in full once, and used again after checkpoints.
//!
//! Each record starts a block of its own, and the rest is zeros. That is the paper's **sparse** logging: a compressing
//! drive stores each commit once. It also means that no write touches an acknowledged record.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use btrlog::Lsn;
use btrlog_io::AlignedBuffer;
use parking_lot::Mutex;

use super::record::{HEADER_SIZE, Header};
use super::{Fragment, RedoLog};
use crate::codec::{BLOCK, put_at};
use crate::disk::NamedFile;
use crate::error::Health;
use crate::{Error, ErrorKind, Result};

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
    /// Held while the file grows.
    growth: Mutex<()>,
    health: Arc<Health>,
}

#[derive(Debug, Default)]
struct Segments {
    count: u64,
    free: BTreeSet<u64>,
    /// The segments in use with their last LSNs, oldest first. The last is being filled.
    used: VecDeque<(u64, Lsn)>,
    /// The bytes that are left in the segment that is being filled.
    left: usize,
}

impl LocalLog {
    /// Every segment counts as free, so what recovery finds has to be in a checkpoint before the first append.
    pub fn open(file: NamedFile, layout: LocalLayout, salt: u64, health: Arc<Health>) -> Result<LocalLog> {
        let LocalLayout { segment_size, is_packed, file_size } = layout;
        let size = file.size()?;
        if size < file_size {
            return Err(Error::damaged(format!("the file {} has been cut short", file.name())));
        }
        // A record there proves that the growth was synced.
        file.confirm_growth(file_size, |block| block == [btrlog_io::FILLER; BLOCK])?;
        let count = size / segment_size as u64;
        let segments = Mutex::new(Segments { count, free: (0..count).collect(), ..Segments::default() });
        let buffer = Mutex::new(AlignedBuffer::zeroed(segment_size / 4 + BLOCK));
        let alignment = if is_packed { 8 } else { BLOCK };
        let log = LocalLog { file, segment_size, alignment, salt, segments, buffer, growth: Mutex::new(()), health };
        // With two segments, a checkpoint frees one even on a full disk.
        (count..2).try_for_each(|_| log.grow())?;
        Ok(log)
    }

    pub(super) fn segment_count(&self) -> u64 {
        self.segments.lock().count
    }

    fn room(&self) -> usize {
        let segments = self.segments.lock();
        segments.left + segments.free.len() * self.segment_size
    }

    /// Up to a quarter of each segment may go unused.
    fn room_for(&self, size: usize) -> usize {
        size + size / 3 + self.segment_size / 4 + BLOCK
    }

    fn grow(&self) -> Result<()> {
        let count = self.segment_count();
        let size = self.segment_size as u64;
        self.file.fill(count * size..(count + 1) * size, btrlog_io::FILLER)?;
        {
            // A failed sync is reported once, and may have lost a record's write: so no record is in between.
            let _buffer = self.buffer.lock();
            self.health.guard(|| self.file.sync())?;
        }
        let mut segments = self.segments.lock();
        segments.free.insert(count);
        segments.count += 1;
        Ok(())
    }

    /// Takes room for a record of `size` bytes and returns its offset, or `None` if no segment is free.
    fn place(&self, lsn: Lsn, size: usize) -> Option<u64> {
        let segments = &mut *self.segments.lock();
        if segments.left < size {
            segments.used.push_back((segments.free.pop_first()?, lsn));
            segments.left = self.segment_size;
        }
        let (segment, last) = segments.used.back_mut()?;
        let offset = (*segment + 1) * self.segment_size as u64 - segments.left as u64;
        *last = lsn;
        segments.left -= size;
        Some(offset)
    }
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
        let needed = self.room_for(size);
        let wanted = needed + self.segment_size / 4;
        let _growth = match self.room() {
            room if room >= wanted => return Ok(()),
            room if room < needed => self.growth.lock(),
            _ => match self.growth.try_lock() {
                Some(growth) => growth,
                None => return Ok(()),
            },
        };
        while self.room() < wanted {
            match self.grow() {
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
        let offset = loop {
            match self.place(fragment.lsn, size) {
                Some(offset) => break offset,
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
        self.file.sync()
    }

    fn wait_durable(&self, _lsn: Lsn) -> Result<()> {
        Ok(())
    }

    fn release(&self, lsn: Lsn) {
        let mut segments = self.segments.lock();
        while segments.used.len() > 1 && segments.used[0].1 <= lsn {
            let (segment, _) = segments.used.pop_front().expect("it has two");
            segments.free.insert(segment);
        }
    }

    fn file_size(&self) -> Option<u64> {
        Some(self.segment_count() * self.segment_size as u64)
    }
}
