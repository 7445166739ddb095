//! From the tar files that the server sends to names and chunks.

use btrlog::ErrorKind;
use bytes::Bytes;

use crate::archive::{CHUNK_SIZE, Entry, Tar};
use crate::server::BackupPart;
use crate::{Error, Position, Result};

const BLOCK_SIZE: usize = 512;
/// The server's own list of its files, which `pg_verifybackup` reads.
const SERVER_MANIFEST: &str = "backup_manifest";

pub enum Item {
    /// Any entry but a chunk.
    Name(Entry),
    /// This many bytes of the last file have been added to the buffer.
    Chunk(usize),
}

enum State {
    Headers,
    File { left: u64, padding: usize },
    ServerManifest,
}

pub struct Files<F> {
    next_part: F,
    unread: Bytes,
    /// What has ended the bytes.
    boundary: Option<BackupPart>,
    state: State,
    pub tars: Vec<Tar>,
    /// The backup's last timeline and its end, once all has been read.
    pub end: Option<(u32, Position)>,
}

pub fn malformed() -> Error {
    Error::new(ErrorKind::Other, "the server's backup is malformed: see its log, and try again")
}

impl<F: FnMut() -> Result<BackupPart>> Files<F> {
    pub fn new(next_part: F) -> Files<F> {
        Files { next_part, unread: Bytes::new(), boundary: None, state: State::Headers, tars: Vec::new(), end: None }
    }

    /// Adds `size` bytes to `buffer`, or fewer at a boundary.
    fn read(&mut self, buffer: &mut Vec<u8>, size: usize) -> Result<usize> {
        let mut left = size;
        while left > 0 && self.boundary.is_none() {
            if self.unread.is_empty() {
                match (self.next_part)()? {
                    BackupPart::Bytes(bytes) => self.unread = bytes,
                    boundary => self.boundary = Some(boundary),
                }
            }
            let bytes = self.unread.split_to(left.min(self.unread.len()));
            buffer.extend_from_slice(&bytes);
            left -= bytes.len();
        }
        Ok(size - left)
    }

    fn read_exactly(&mut self, buffer: &mut Vec<u8>, size: usize) -> Result<()> {
        if self.read(buffer, size)? == size { Ok(()) } else { Err(malformed()) }
    }

    pub fn next(&mut self, buffer: &mut Vec<u8>) -> Result<Option<Item>> {
        while self.end.is_none() {
            let entry = match self.state {
                State::File { left: 0, padding } => {
                    self.read_exactly(&mut Vec::new(), padding)?;
                    self.state = State::Headers;
                    None
                }
                State::File { left, padding } => {
                    let size = left.min(CHUNK_SIZE as u64);
                    self.read_exactly(buffer, size as usize)?;
                    self.state = State::File { left: left - size, padding };
                    return Ok(Some(Item::Chunk(size as usize)));
                }
                State::ServerManifest => match self.read(buffer, CHUNK_SIZE)? {
                    0 => self.cross_boundary()?,
                    size => return Ok(Some(Item::Chunk(size))),
                },
                State::Headers => {
                    let mut block = Vec::new();
                    match self.read(&mut block, BLOCK_SIZE)? {
                        0 => self.cross_boundary()?,
                        BLOCK_SIZE if !self.tars.is_empty() => self.enter(&block)?,
                        _ => return Err(malformed()),
                    }
                }
            };
            if let Some(entry) = entry {
                return Ok(Some(Item::Name(entry)));
            }
        }
        Ok(None)
    }

    /// The server writes plain headers only, and refuses a name that does not fit one.
    fn enter(&mut self, block: &[u8]) -> Result<Option<Entry>> {
        if block.iter().all(|byte| *byte == 0) {
            return Ok(None);
        }
        let header = tar::Header::from_byte_slice(block);
        let (name, size) = (header.path_bytes().into_owned(), header.entry_size().map_err(|_| malformed())?);
        match header.entry_type() {
            tar::EntryType::Regular => {
                self.state = State::File { left: size, padding: (size.wrapping_neg() % BLOCK_SIZE as u64) as usize };
                Ok(Some(Entry::File(name)))
            }
            tar::EntryType::Directory if size == 0 => Ok(Some(Entry::Directory(name))),
            // A restore links the tablespaces itself.
            tar::EntryType::Symlink if size == 0 => Ok(None),
            _ => Err(malformed()),
        }
    }

    fn cross_boundary(&mut self) -> Result<Option<Entry>> {
        let is_in_data_directory = self.tars.last().is_some_and(|tar| tar.tablespace.is_none());
        match (self.boundary.take(), &self.state) {
            (Some(BackupPart::Tar(tablespace)), State::Headers) => {
                self.tars.push(Tar { tablespace, objects: 0 });
                Ok(Some(Entry::Root(self.tars.len() as u32 - 1)))
            }
            (Some(BackupPart::Manifest), State::Headers) if is_in_data_directory => {
                self.state = State::ServerManifest;
                Ok(Some(Entry::File(SERVER_MANIFEST.into())))
            }
            (Some(BackupPart::End(timeline, end)), State::ServerManifest) => {
                self.end = Some((timeline, end));
                Ok(None)
            }
            _ => Err(malformed()),
        }
    }
}
