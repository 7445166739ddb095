//! The record of the last checkpoint. There are two copies, which differ only while one is being written, so that
//! damage to one never brings back a checkpoint whose slots and log are gone.

use btrlog::Lsn;

use super::Roots;
use super::value::stride;
use crate::codec::{BLOCK, crc32, put_at, u16_at, u32_at, u64_at, with_buffer};
use crate::disk::{NamedFile, names};
use crate::redo::{LocalLayout, Position};
use crate::{Error, Layout, Options, Result};

const MAGIC: &[u8; 8] = b"btrlogkv";
const VERSION: u32 = 2;

const NAME_AT: usize = 80;
const SESSION_AT: usize = 1024;
const OPENINGS_AT: usize = 1032;
const ROOT_AT: usize = 1536;
/// How many segments the packed layout fills at a time.
pub const STREAMS: usize = 6;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Superblock {
    /// A random number, drawn for each new directory.
    pub id: u64,
    /// Counts checkpoints. At 0 the database is still being created or restored, and holds nothing.
    pub epoch: u64,
    /// The checkpoint is exactly the result of the log's records up to this one.
    pub lsn: Lsn,
    /// The size of the log up to `lsn`.
    pub log_bytes: u64,
    /// The session that wrote the record at `lsn`.
    pub session: u64,
    /// How often a btrlog log's primary had been opened, when this directory last was.
    pub openings: u64,
    pub page_size: usize,
    pub page_count: u32,
    pub index: Index,
    pub redo: Redo,
    pub roots: Roots,
    /// A copy or a backup is being made here, so epoch 0 must not pass for a database that is yet to be created.
    pub is_copying: bool,
}

/// Leads to where the checkpoint's pages are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Index {
    Packed(Root),
    Sparse { map_crc: u32 },
}

/// What a superblock records of the packed layout.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Root {
    pub segment_size: u32,
    /// The place and the checksum of the table's last chunk.
    pub chunk: (u64, u32),
    /// The offset at which each stream goes on, or 0 if it needs a new segment.
    pub heads: [u64; STREAMS],
}

impl Index {
    pub fn empty(layout: Layout, page_size: usize, options: &Options) -> Index {
        let segment_size = options.tuning.segment_size.max(stride(page_size) + BLOCK) as u32;
        match layout {
            Layout::Packed => Index::Packed(Root { segment_size, chunk: (0, 0), heads: [0; STREAMS] }),
            Layout::Sparse => Index::Sparse { map_crc: crc32(&[]) },
        }
    }

    pub fn layout(&self) -> Layout {
        if matches!(self, Index::Packed(_)) { Layout::Packed } else { Layout::Sparse }
    }

    fn encode(&self, block: &mut [u8]) {
        match self {
            Index::Sparse { map_crc } => put_at(block, 56, &map_crc.to_le_bytes()),
            Index::Packed(Root { segment_size, chunk: (place, checksum), heads }) => {
                block[62] = 1;
                put_at(block, 56, &checksum.to_le_bytes());
                for (index, field) in [u64::from(*segment_size), *place].iter().chain(heads).enumerate() {
                    put_at(block, ROOT_AT + 8 * index, &field.to_le_bytes());
                }
            }
        }
    }

    fn decode(block: &[u8], page_size: usize) -> Option<Index> {
        let field = |index: usize| u64_at(block, ROOT_AT + 8 * index);
        let is_valid =
            |size: &u64| size.is_multiple_of(BLOCK as u64) && (stride(page_size) as u64 + 1..=32 << 20).contains(size);
        match block[62] {
            0 => Some(Index::Sparse { map_crc: u32_at(block, 56) }),
            1 => Some(Index::Packed(Root {
                segment_size: Some(field(0)).filter(is_valid)? as u32,
                chunk: (field(1), u32_at(block, 56)),
                heads: std::array::from_fn(|stream| field(2 + stream)),
            })),
            _ => None,
        }
    }
}

/// The redo log that a database was created with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Redo {
    Local(LocalLayout),
    Remote { id: u64, name: String },
}

impl Superblock {
    pub fn position(&self) -> Position {
        Position { lsn: self.lsn, bytes: self.log_bytes, session: self.session }
    }

    pub fn unreadable() -> Error {
        Error::damaged(format!("neither copy in the file {} is valid", names::SUPER))
    }

    fn encode(&self, block: &mut [u8]) {
        block.fill(0);
        put_at(block, 4, MAGIC);
        put_at(block, 12, &VERSION.to_le_bytes());
        for (at, field) in [(16, self.id), (24, self.epoch), (32, self.lsn), (40, self.log_bytes)] {
            put_at(block, at, &field.to_le_bytes());
        }
        for (at, field) in [(48, self.page_size as u32), (52, self.page_count)] {
            put_at(block, at, &field.to_le_bytes());
        }
        self.index.encode(block);
        block[61] = u8::from(self.is_copying);
        match &self.redo {
            Redo::Local(LocalLayout { segment_size, is_packed, file_size }) => {
                block[60] = u8::from(*is_packed);
                put_at(block, 64, &file_size.to_le_bytes());
                put_at(block, 72, &(*segment_size as u32).to_le_bytes());
            }
            Redo::Remote { id, name } => {
                block[60] = 2;
                put_at(block, 64, &id.to_le_bytes());
                put_at(block, 72, &(name.len() as u16).to_le_bytes());
                put_at(block, NAME_AT, name.as_bytes());
                put_at(block, SESSION_AT, &self.session.to_le_bytes());
                put_at(block, OPENINGS_AT, &self.openings.to_le_bytes());
            }
        }
        self.roots.encode(block);
        let checksum = crc32(&block[4..]);
        put_at(block, 0, &checksum.to_le_bytes());
    }

    fn decode(block: &[u8]) -> Result<Option<Superblock>> {
        if &block[4..12] != MAGIC || u32_at(block, 0) != crc32(&block[4..]) {
            return Ok(None);
        }
        match u32_at(block, 12) {
            1..=VERSION => Ok(Superblock::decode_fields(block)),
            version => Err(Error::newer("the database", version)),
        }
    }

    fn decode_fields(block: &[u8]) -> Option<Superblock> {
        let redo = match block[60] {
            kind @ (0 | 1) => {
                let is_valid = |size: &usize| size.is_multiple_of(4 * BLOCK) && (1..=32 << 20).contains(size);
                let segment_size = Some(u32_at(block, 72) as usize).filter(is_valid)?;
                Redo::Local(LocalLayout { segment_size, is_packed: kind == 1, file_size: u64_at(block, 64) })
            }
            2 => {
                let name = std::str::from_utf8(block[NAME_AT..].get(..u16_at(block, 72))?).ok()?;
                Redo::Remote { id: u64_at(block, 64), name: name.into() }
            }
            _ => return None,
        };
        let counter = |at| Some(u64_at(block, at)).filter(|&count| count < 1 << 62);
        let page_size = Some(u32_at(block, 48) as usize).filter(|size| matches!(size, 8192 | 16384))?;
        Some(Superblock {
            id: u64_at(block, 16),
            epoch: counter(24)?,
            lsn: counter(32)?,
            log_bytes: counter(40)?,
            session: u64_at(block, SESSION_AT),
            openings: counter(OPENINGS_AT)?,
            page_size,
            page_count: u32_at(block, 52),
            index: Index::decode(block, page_size)?,
            redo,
            roots: Some(Roots::decode(block)).filter(|roots| roots.cut_count <= u32_at(block, 52))?,
            is_copying: block[61] == 1,
        })
    }

    /// Reads both copies, with `None` for one that is torn, damaged or missing.
    pub fn read_copies(file: &NamedFile) -> Result<[Option<Superblock>; 2]> {
        let size = file.size()?;
        let read = |offset: u64| match offset + BLOCK as u64 <= size {
            true => with_buffer(BLOCK, |block| file.read(offset, block).and_then(|()| Superblock::decode(block))),
            false => Ok(None),
        };
        Ok([read(0)?, read(BLOCK as u64)?])
    }

    /// Returns the index of the newest valid copy, and that copy.
    pub fn read(file: &NamedFile) -> Result<Option<(usize, Superblock)>> {
        let copies = Superblock::read_copies(file)?.into_iter().enumerate().rev();
        Ok(copies.filter_map(|(copy, found)| Some((copy, found?))).max_by_key(|(_, found)| found.epoch))
    }

    /// Writes one copy at a time, so that a crash tears one at most. `last` must be a valid one, if there is any.
    pub fn write(&self, file: &NamedFile, last: usize) -> Result<()> {
        with_buffer(BLOCK, |block| {
            self.encode(block);
            [1 - last, last].into_iter().try_for_each(|copy| {
                file.write((copy * BLOCK) as u64, block)?;
                file.sync()
            })
        })
    }
}
