//! A disk whose changes never reach the one below, so that a reader recovers a database with the code of a writer.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::Arc;

use btrlog_io::FILLER;
use parking_lot::Mutex;
use tempfile::SpooledTempFile;

use super::{Disk, File};
use crate::codec::BLOCK;

#[derive(Debug)]
pub struct Overlay {
    below: Arc<dyn Disk>,
    /// Beyond this size, a file's changes move to a temporary file that has no name.
    memory_size_max: usize,
}

impl Overlay {
    pub fn new(below: Arc<dyn Disk>, memory_size_max: usize) -> Overlay {
        Overlay { below, memory_size_max }
    }
}

impl Disk for Overlay {
    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let below = match self.below.open(name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            opened => Some(opened?),
        };
        // A killed process may have left commits that can be read and still be lost.
        match below.as_ref().map_or(Ok(()), |file| file.sync()) {
            Err(error) if matches!(error.kind(), io::ErrorKind::ReadOnlyFilesystem | io::ErrorKind::InvalidInput) => {}
            synced => synced?,
        }
        let size = below.as_ref().map_or(Ok(0), |file| file.size())?;
        let spool = SpooledTempFile::new(self.memory_size_max);
        let changes =
            Mutex::new(ChangedBlocks { size, size_below: size, blocks: BTreeMap::new(), spool, spool_size: 0 });
        Ok(Arc::new(OverlaidFile { below, changes }))
    }

    fn has(&self, name: &str) -> io::Result<bool> {
        self.below.has(name)
    }

    fn remove(&self, _name: &str) -> io::Result<()> {
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Debug)]
struct OverlaidFile {
    /// A missing file reads as an empty one.
    below: Option<Arc<dyn File>>,
    changes: Mutex<ChangedBlocks>,
}

#[derive(Debug)]
struct ChangedBlocks {
    size: u64,
    /// What lies beyond this and has not been written is a hole.
    size_below: u64,
    /// Maps the offset of each changed block to its place in the spool. A block of filler, by which the file has only
    /// grown, needs no place.
    blocks: BTreeMap<u64, Option<u64>>,
    spool: SpooledTempFile,
    spool_size: u64,
}

impl ChangedBlocks {
    fn read(&mut self, place: Option<u64>, block: &mut [u8]) -> io::Result<()> {
        let Some(place) = place else {
            block.fill(FILLER);
            return Ok(());
        };
        self.spool.seek(SeekFrom::Start(place))?;
        self.spool.read_exact(block)
    }

    fn write(&mut self, offset: u64, block: &[u8]) -> io::Result<()> {
        let mut place = self.blocks.get(&offset).copied().flatten();
        if place.is_some() || block != [FILLER; BLOCK] {
            let place = *place.get_or_insert(self.spool_size);
            self.spool.seek(SeekFrom::Start(place))?;
            self.spool.write_all(block)?;
            self.spool_size = self.spool_size.max(place + BLOCK as u64);
        }
        self.blocks.insert(offset, place);
        self.size = self.size.max(offset + BLOCK as u64);
        Ok(())
    }
}

impl OverlaidFile {
    fn read_below(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.below.as_ref().ok_or(io::ErrorKind::UnexpectedEof)?.read(offset, buffer)
    }
}

impl File for OverlaidFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.changes.lock().size)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let end = offset + buffer.len() as u64;
        let (size, size_below, is_unchanged) = {
            let changes = self.changes.lock();
            (changes.size, changes.size_below, changes.blocks.range(offset..end).next().is_none())
        };
        // A live writer may have grown the file below.
        let is_hole = |offset: u64| size > size_below && offset + BLOCK as u64 > size_below && offset < size;
        if is_unchanged && (end <= size_below || size == size_below) {
            return self.read_below(offset, buffer);
        }
        (offset..).step_by(BLOCK).zip(buffer.chunks_mut(BLOCK)).try_for_each(|(offset, block)| {
            let place = self.changes.lock().blocks.get(&offset).copied();
            match place {
                Some(place) => self.changes.lock().read(place, block),
                None if is_hole(offset) => self.changes.lock().read(None, block),
                None => self.read_below(offset, block),
            }
        })
    }

    fn set_size(&self, size: u64) -> io::Result<()> {
        let changes = &mut *self.changes.lock();
        changes.blocks.split_off(&size);
        (changes.size, changes.size_below) = (size, size.min(changes.size_below));
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut changes = self.changes.lock();
        let mut blocks = (offset..).step_by(BLOCK).zip(bytes.chunks(BLOCK));
        blocks.try_for_each(|(offset, block)| changes.write(offset, block)).map_err(|error| {
            io::Error::other(format!(
                "what a reader replays has outgrown the cache, and {:?} cannot take it ({error}): set TMPDIR to a \
                 directory with room, or allow a larger cache",
                std::env::temp_dir()
            ))
        })
    }

    fn trim(&self, _offset: u64, _length: u64) -> io::Result<()> {
        Ok(())
    }

    fn allocate(&self, _offset: u64, _length: u64) -> io::Result<()> {
        Ok(())
    }

    fn next_hole(&self, _offset: u64) -> io::Result<u64> {
        self.size()
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}
