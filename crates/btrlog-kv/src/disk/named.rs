//! A file whose errors name it, and which takes memory of any alignment.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use btrlog_io::FILLER;

use super::{Disk, File};
use crate::codec::{BLOCK, with_buffer};
use crate::{Error, Result};

const TRANSFER_SIZE_MAX: usize = 1 << 20;

#[derive(Debug)]
pub struct NamedFile {
    file: Arc<dyn File>,
    name: &'static str,
}

impl NamedFile {
    /// Syncs it, since a killed process may have left changes that can be read and still be lost.
    pub fn open(disk: &dyn Disk, name: &'static str) -> Result<NamedFile> {
        let file = disk.open(name).map_err(|error| Error::io(format_args!("open the file {name}"), error))?;
        let named = NamedFile { file, name };
        named.sync()?;
        Ok(named)
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    pub fn size(&self) -> Result<u64> {
        self.file.size().map_err(self.failed("measure"))
    }

    pub fn read(&self, offset: u64, aligned: &mut [u8]) -> Result<()> {
        self.file.read(offset, aligned).map_err(self.failed("read"))
    }

    pub fn read_each(&self, reads: &mut [(u64, &mut [u8])]) -> Result<()> {
        self.file.read_each(reads).map_err(self.failed("read"))
    }

    pub fn set_size(&self, size: u64) -> Result<()> {
        self.file.set_size(size).map_err(self.failed("resize"))
    }

    pub fn write(&self, offset: u64, aligned: &[u8]) -> Result<()> {
        self.file.write(offset, aligned).map_err(self.failed("write"))
    }

    pub fn trim(&self, offset: u64, size: u64) -> Result<()> {
        self.file.trim(offset, size).map_err(self.failed("trim"))
    }

    /// Returns false if the file system cannot.
    pub fn allocate(&self, offset: u64, size: u64) -> Result<bool> {
        match self.file.allocate(offset, size) {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => Ok(false),
            allocated => allocated.map(|()| true).map_err(self.failed("set room aside in")),
        }
    }

    pub fn next_hole(&self, offset: u64) -> Result<u64> {
        self.file.next_hole(offset).map_err(self.failed("look for holes in"))
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync().map_err(self.failed("sync"))
    }

    /// Appends `size` bytes to `output`.
    pub fn read_into(&self, offset: u64, size: usize, output: &mut Vec<u8>) -> Result<()> {
        with_transfers(size, |at, part, buffer| {
            self.read(offset + at as u64, buffer)?;
            output.extend_from_slice(&buffer[..part]);
            Ok(())
        })
    }

    /// Writes bytes of any alignment and length, and pads the last block with zeros.
    pub fn write_from(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        with_transfers(bytes.len(), |at, part, buffer| {
            buffer[..part].copy_from_slice(&bytes[at..at + part]);
            buffer[part..].fill(0);
            self.write(offset + at as u64, buffer)
        })
    }

    pub fn fill(&self, range: Range<u64>, byte: u8) -> Result<()> {
        with_transfers(range.end.saturating_sub(range.start) as usize, |at, _, buffer| {
            if at == 0 {
                buffer.fill(byte);
            }
            self.write(range.start + at as u64, buffer)
        })
    }

    /// Really writes the new part, so that later writes there allocate nothing and their syncs commit no metadata.
    pub fn grow(&self, size: u64) -> Result<()> {
        self.fill(self.size()? / BLOCK as u64 * BLOCK as u64..size, FILLER)
    }

    /// Makes any growth past `known` durable, by writing the last block again if `is_spare` allows. After a failed sync,
    /// a file can look longer than it is on the disk, and no later sync puts that right.
    pub fn confirm_growth(&self, known: u64, is_spare: impl FnOnce(&[u8]) -> bool) -> Result<()> {
        let end = self.size()? / BLOCK as u64 * BLOCK as u64;
        let Some(last) = end.checked_sub(BLOCK as u64).filter(|&last| last >= known) else { return Ok(()) };
        with_buffer(BLOCK, |block| {
            self.read(last, block)?;
            if is_spare(block) { self.write(last, block).and_then(|()| self.sync()) } else { Ok(()) }
        })
    }

    fn failed(&self, verb: &'static str) -> impl Fn(io::Error) -> Error {
        move |error| Error::io(format_args!("{verb} the file {}", self.name), error)
    }
}

/// Calls `transfer` with the start and size of each part of `size` bytes, and whole blocks of memory for it.
fn with_transfers(size: usize, mut transfer: impl FnMut(usize, usize, &mut [u8]) -> Result<()>) -> Result<()> {
    with_buffer(size.min(TRANSFER_SIZE_MAX).next_multiple_of(BLOCK), |buffer| {
        (0..size).step_by(TRANSFER_SIZE_MAX).try_for_each(|at| {
            let part = (size - at).min(TRANSFER_SIZE_MAX);
            transfer(at, part, &mut buffer[..part.next_multiple_of(BLOCK)])
        })
    })
}
