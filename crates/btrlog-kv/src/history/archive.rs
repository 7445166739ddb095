//! Old values in a file without a name, which is written once. They are in the order of their keys and then of their
//! stamps, under an index that is in the file too. So an archive takes one block of memory, whatever its size.

use std::io;
use std::sync::Arc;

use super::old::{Old, Stamp};
use crate::codec::{crc32, u16_at, u32_at, u64_at};
use crate::disk::File;
use crate::keys::{Key, Keyspace};
use crate::page::LeafValue;

/// A block ends with the record that takes it past this, so a block of the index has several keys.
const BLOCK_SIZE: usize = 4096;
const BUFFER_SIZE: usize = 256 << 10;
/// A record starts with its keyspace, its kind, the sizes of its key and value, and its stamp.
const HEADER_SIZE: usize = 22;
const ABSENT: u8 = 0;
const PLAIN: u8 = 1;
const LARGE: u8 = 2;

#[derive(Debug)]
pub struct Archive {
    file: Arc<dyn File>,
    root: Arc<Block>,
    /// The number of levels. A record of the index has a block's last key, and its offset, size and checksum.
    height: usize,
    pub last_version: u64,
    pub file_size: u64,
    /// What it keeps on the disk: its file, and the large values that it refers to.
    pub weight: u64,
}

#[derive(Debug, Default)]
struct Block {
    offset: u64,
    bytes: Vec<u8>,
    starts: Vec<u32>,
}

impl Block {
    fn push(&mut self, Old { key, stamp, value }: Old<'_>) {
        let (kind, value) = value.map_or((ABSENT, &[][..]), |it| (if it.is_large { LARGE } else { PLAIN }, it.bytes));
        self.starts.push(self.bytes.len() as u32);
        self.bytes.extend([key.space as u8, kind]);
        self.bytes.extend([key.bytes.len() as u16, value.len() as u16].map(u16::to_le_bytes).as_flattened());
        self.bytes.extend([stamp.version, stamp.order].map(u64::to_le_bytes).as_flattened());
        self.bytes.extend(key.bytes);
        self.bytes.extend(value);
    }

    fn get(&self, index: usize) -> Option<Old<'_>> {
        self.starts.get(index).map(|&start| self.at(start))
    }

    fn count_below(&self, key: Key<'_>) -> usize {
        self.starts.partition_point(|&start| self.at(start).key < key)
    }

    fn at(&self, start: u32) -> Old<'_> {
        let record = &self.bytes[start as usize..];
        let (key, rest) = record[HEADER_SIZE..].split_at(u16_at(record, 2));
        let value = LeafValue { bytes: &rest[..u16_at(record, 4)], is_large: record[1] == LARGE };
        Old {
            key: Key { space: Keyspace::ALL[usize::from(record[0])], bytes: key },
            stamp: Stamp { version: u64_at(record, 6), order: u64_at(record, 14) },
            value: (record[1] != ABSENT).then_some(value),
        }
    }

    fn read(file: &dyn File, place: &[u8]) -> io::Result<Block> {
        let (offset, mut bytes) = (u64_at(place, 0), vec![0; u32_at(place, 8) as usize]);
        file.read(offset, &mut bytes)?;
        if crc32(&bytes) != u32_at(place, 12) {
            return Err(io::Error::other("a checksum is wrong"));
        }
        let next = |&at: &usize| Some(at + HEADER_SIZE + u16_at(&bytes, at + 2) + u16_at(&bytes, at + 4));
        let starts = std::iter::successors(Some(0), |at| next(at).filter(|&next| next < bytes.len()));
        Ok(Block { offset, starts: starts.map(|at| at as u32).collect(), bytes })
    }
}

#[derive(Debug)]
pub struct Writer {
    file: Arc<dyn File>,
    /// The unfinished block of each level, from the bottom up.
    levels: Vec<Block>,
    buffer: Vec<u8>,
    written: u64,
    large_size: u64,
    last_version: u64,
}

impl Writer {
    pub fn new(file: Arc<dyn File>) -> Writer {
        Writer { file, levels: Vec::new(), buffer: Vec::new(), written: 0, large_size: 0, last_version: 0 }
    }

    pub fn weight(&self) -> u64 {
        self.written + self.buffer.len() as u64 + self.large_size
    }

    /// They must come in order.
    pub fn push(&mut self, old: Old<'_>) -> io::Result<()> {
        self.last_version = self.last_version.max(old.stamp.version);
        self.large_size += old.large().map_or(0, |large| large.size as u64);
        self.push_at(0, old)
    }

    fn push_at(&mut self, level: usize, record: Old<'_>) -> io::Result<()> {
        self.levels.resize_with(self.levels.len().max(level + 1), Block::default);
        self.levels[level].push(record);
        if self.levels[level].bytes.len() < BLOCK_SIZE { Ok(()) } else { self.seal(level) }
    }

    fn seal(&mut self, level: usize) -> io::Result<()> {
        let block = std::mem::take(&mut self.levels[level]);
        let Some(&last) = block.starts.last() else { return Ok(()) };
        let offset = self.written + self.buffer.len() as u64;
        let summary = [block.bytes.len() as u32, crc32(&block.bytes)].map(u32::to_le_bytes);
        let place = [&offset.to_le_bytes(), summary.as_flattened()].concat();
        self.buffer.extend_from_slice(&block.bytes);
        if self.buffer.len() >= BUFFER_SIZE {
            self.write_buffer()?;
        }
        self.push_at(level + 1, Old { value: Some(LeafValue::plain(&place)), ..block.at(last) })
    }

    fn write_buffer(&mut self) -> io::Result<()> {
        self.file.write(self.written, &self.buffer)?;
        self.written += self.buffer.len() as u64;
        self.buffer.clear();
        Ok(())
    }

    /// Returns `None` if it has nothing.
    pub fn finish(mut self) -> io::Result<Option<Archive>> {
        let mut level = 0;
        while level + 1 < self.levels.len() {
            self.seal(level)?;
            level += 1;
        }
        self.write_buffer()?;
        let (height, weight) = (self.levels.len(), self.weight());
        let Writer { file, last_version, written: file_size, mut levels, .. } = self;
        Ok(levels.pop().map(|root| Archive { file, root: Arc::new(root), height, last_version, file_size, weight }))
    }
}

/// A place in an archive: at a record, or after the last.
#[derive(Debug)]
pub struct Cursor<'a> {
    archive: &'a Archive,
    /// The block of each level from the root down, with a record in it. A seek that ends nearby reads none again.
    path: Vec<(Arc<Block>, usize)>,
}

impl<'a> Cursor<'a> {
    /// It is nowhere until the first seek.
    pub fn new(archive: &'a Archive) -> Cursor<'a> {
        Cursor { archive, path: vec![(archive.root.clone(), 0)] }
    }

    pub fn get(&self) -> Option<Old<'_>> {
        self.path.last().and_then(|(block, index)| block.get(*index))
    }

    /// Moves to the first record whose key is not less.
    pub fn seek(&mut self, key: Key<'_>) -> io::Result<()> {
        self.path[0].1 = self.archive.root.count_below(key);
        self.descend(0, |block| block.count_below(key))
    }

    pub fn advance(&mut self) -> io::Result<()> {
        match self.path.iter().rposition(|(block, index)| index + 1 < block.starts.len()) {
            Some(depth) => {
                self.path[depth].1 += 1;
                self.descend(depth, |_| 0)
            }
            None => {
                self.path.last_mut().into_iter().for_each(|(block, index)| *index = block.starts.len());
                Ok(())
            }
        }
    }

    /// Returns false if no record is before this place.
    pub fn retreat(&mut self) -> io::Result<bool> {
        let Some(depth) = self.path.iter().rposition(|(_, index)| *index > 0) else { return Ok(false) };
        self.path[depth].1 -= 1;
        self.descend(depth, |block| block.starts.len() - 1).map(|()| true)
    }

    /// Sets the levels below `depth`. Past the end of the index, it takes the last block.
    fn descend(&mut self, depth: usize, choose: impl Fn(&Block) -> usize) -> io::Result<()> {
        for depth in depth + 1..self.archive.height {
            let (parent, index) = &mut self.path[depth - 1];
            *index = usize::min(*index, parent.starts.len() - 1);
            let (parent, index) = &self.path[depth - 1];
            let record = parent.at(parent.starts[*index]);
            let place = record.value.expect("a record of the index has a place").bytes;
            if self.path.get(depth).is_none_or(|(block, _)| block.offset != u64_at(place, 0)) {
                let block = Block::read(&*self.archive.file, place)?;
                self.path.truncate(depth);
                self.path.push((Arc::new(block), 0));
            }
            self.path[depth].1 = choose(&self.path[depth].0);
        }
        Ok(())
    }
}
