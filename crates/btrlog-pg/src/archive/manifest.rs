//! What a backup says of itself: its files with their chunks, and the packs that it needs.
//!
//! Each is a list of records, stored in parts so that nobody must hold it whole.

use bytes::{Buf, BufMut};

use super::packs::{Folder, Pack};
use super::{Archive, Content};
use crate::Result;

/// Files are cut at multiples of this. A change costs a chunk, and a smaller one compresses worse.
pub const CHUNK_SIZE: usize = 256 << 10;
const PART_SIZE: usize = 1 << 20;
const FILES: &str = "files";
const NEEDS: &str = "needs";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    /// The names that follow are relative to the directory with this index in `Backup::tars`.
    Root(u32),
    Directory(Vec<u8>),
    /// Its chunks follow.
    File(Vec<u8>),
    Chunk(Chunk),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk {
    /// The BLAKE3 hash and the size of its bytes before compression.
    pub hash: [u8; 32],
    pub size: u32,
    /// Where its zstd frame lies.
    pub pack: Pack,
    pub offset: u32,
    pub length: u32,
}

/// A pack of `size` bytes, of which a backup's chunks take `used`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Need {
    pub pack: Pack,
    pub size: u32,
    pub used: u32,
}

pub trait Record: Sized {
    const LIST: &'static str;
    fn put(&self, bytes: &mut Vec<u8>);
    fn take(bytes: &mut &[u8]) -> Option<Self>;
}

fn put_pack(pack: Pack, bytes: &mut Vec<u8>) {
    bytes.put_u64_le(pack.folder.serial);
    bytes.put_u64_le(pack.folder.id);
    bytes.put_u32_le(pack.number);
}

fn take_pack(bytes: &mut &[u8]) -> Option<Pack> {
    let folder = Folder { serial: bytes.try_get_u64_le().ok()?, id: bytes.try_get_u64_le().ok()? };
    Some(Pack { folder, number: take_number(bytes)? })
}

fn take_number(bytes: &mut &[u8]) -> Option<u32> {
    bytes.try_get_u32_le().ok()
}

impl Chunk {
    pub const ENCODED_SIZE: usize = 64;

    pub fn put(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.hash);
        bytes.put_u32_le(self.size);
        put_pack(self.pack, bytes);
        bytes.put_u32_le(self.offset);
        bytes.put_u32_le(self.length);
    }

    pub fn take(bytes: &mut &[u8]) -> Option<Chunk> {
        let hash = bytes.split_off(..32)?.try_into().ok()?;
        let size = take_number(bytes).filter(|size| *size as usize <= CHUNK_SIZE)?;
        let (pack, offset) = (take_pack(bytes)?, take_number(bytes)?);
        let length = take_number(bytes).filter(|length| (1..=2 * CHUNK_SIZE).contains(&(*length as usize)))?;
        Some(Chunk { hash, size, pack, offset, length })
    }
}

impl Record for Entry {
    const LIST: &'static str = FILES;

    fn put(&self, bytes: &mut Vec<u8>) {
        let (tag, number, name) = match self {
            Entry::Root(index) => (b'R', *index, &[][..]),
            Entry::Directory(name) => (b'D', name.len() as u32, &name[..]),
            Entry::File(name) => (b'F', name.len() as u32, &name[..]),
            Entry::Chunk(chunk) => {
                bytes.push(b'C');
                return chunk.put(bytes);
            }
        };
        bytes.push(tag);
        bytes.put_u32_le(number);
        bytes.extend(name);
    }

    fn take(bytes: &mut &[u8]) -> Option<Entry> {
        let name = |bytes: &mut &[u8]| {
            let size = take_number(bytes)? as usize;
            bytes.split_off(..size).map(<[u8]>::to_vec)
        };
        match bytes.try_get_u8().ok()? {
            b'R' => take_number(bytes).map(Entry::Root),
            b'D' => name(bytes).map(Entry::Directory),
            b'F' => name(bytes).map(Entry::File),
            b'C' => Chunk::take(bytes).map(Entry::Chunk),
            _ => None,
        }
    }
}

impl Record for Need {
    const LIST: &'static str = NEEDS;

    fn put(&self, bytes: &mut Vec<u8>) {
        put_pack(self.pack, bytes);
        bytes.put_u32_le(self.size);
        bytes.put_u32_le(self.used);
    }

    fn take(bytes: &mut &[u8]) -> Option<Need> {
        Some(Need { pack: take_pack(bytes)?, size: take_number(bytes)?, used: take_number(bytes)? })
    }
}

fn part_name<R: Record>(folder: Folder, index: u32) -> String {
    format!("{folder}{}-{index:08}", R::LIST)
}

/// Uploads a list as it grows.
pub struct ListWriter<'a, R> {
    archive: &'a Archive,
    folder: Folder,
    buffer: Vec<u8>,
    parts: u32,
    uploaded: u64,
    record: std::marker::PhantomData<R>,
}

impl<'a, R: Record> ListWriter<'a, R> {
    pub fn new(archive: &'a Archive, folder: Folder) -> Self {
        ListWriter { archive, folder, buffer: Vec::new(), parts: 0, uploaded: 0, record: Default::default() }
    }

    pub fn push(&mut self, record: &R) -> Result<()> {
        if self.buffer.len() >= PART_SIZE {
            self.flush()?;
        }
        record.put(&mut self.buffer);
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.uploaded += self.archive.put_object(&part_name::<R>(self.folder, self.parts), &self.buffer)?;
        self.parts += 1;
        self.buffer.clear();
        Ok(())
    }

    /// Returns the number of parts, and their size in the store.
    pub fn finish(mut self) -> Result<(u32, u64)> {
        self.flush().map(|()| (self.parts, self.uploaded))
    }
}

fn parse<R: Record>(mut bytes: &[u8]) -> Option<Vec<R>> {
    std::iter::from_fn(|| (!bytes.is_empty()).then(|| R::take(&mut bytes))).collect()
}

impl Archive {
    pub(crate) fn list_part<R: Record>(&self, folder: Folder, index: u32) -> Result<Vec<R>> {
        let name = part_name::<R>(folder, index);
        parse(&self.get_object(&name)?).ok_or_else(|| self.unusable(&name, "is malformed"))
    }

    pub(crate) fn needs(&self, content: &Content) -> Result<Vec<Need>> {
        let mut needs = Vec::new();
        for index in 0..content.need_parts {
            needs.extend(self.list_part::<Need>(content.folder, index)?);
        }
        Ok(needs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn golden_records_and_short_ones() {
        let pack = Pack { folder: Folder { serial: 1, id: 2 }, number: 3 };
        let chunk = Chunk { hash: [b'h'; 32], size: 4, pack, offset: 5, length: 6 };
        let entries = [Entry::Root(1), Entry::Directory(b"d".into()), Entry::File(b"d/f".into()), Entry::Chunk(chunk)];
        let mut bytes = Vec::new();
        entries.iter().for_each(|entry| entry.put(&mut bytes));
        let place = b"\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\x03\0\0\0\x05\0\0\0\x06\0\0\0";
        let names = b"R\x01\0\0\0D\x01\0\0\0dF\x03\0\0\0d/fC";
        assert_eq!(bytes, [&names[..], &[b'h'; 32], b"\x04\0\0\0", place].concat());
        assert_eq!(bytes.len(), names.len() + Chunk::ENCODED_SIZE);
        assert_eq!(parse::<Entry>(&bytes).unwrap(), entries);
        let whole: Vec<_> = (0..bytes.len()).filter(|size| parse::<Entry>(&bytes[..*size]).is_some()).collect();
        assert_eq!(whole, [0, 5, 11, 19]);
        assert_eq!(parse::<Need>(place).unwrap(), [Need { pack, size: 5, used: 6 }]);
        assert_eq!(part_name::<Need>(pack.folder, 7), "chunks/0000000000000001-0000000000000002/needs-00000007");
    }
}
