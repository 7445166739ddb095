//! A database as a run of bytes, whatever its page size and wherever its pages are.

mod change;
mod header;
mod overlay;
pub mod wal;

use std::fs::File;
use std::io::ErrorKind::Interrupted;
use std::ops::Deref;
use std::os::unix::fs::FileExt;

pub use change::Change;
pub use header::{Header, UNCHECKED};
pub use overlay::Overlay;
use twox_hash::XxHash3_64;

use crate::error::{Error, Result};

/// Checksums and changes go by blocks of this size.
pub const BLOCK_SIZE: usize = 4096;
pub const BLOCK: u64 = BLOCK_SIZE as u64;

pub type Block = [u8; BLOCK_SIZE];

pub trait Image {
    /// What lies past the end reads as zeros.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()>;
}

pub trait Target {
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()>;

    /// What is added reads as zeros.
    fn resize(&mut self, size: u64) -> Result<()>;
}

/// What tells one content of a database from all others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct State {
    pub size: u64,
    /// The sum of its blocks' hashes, so a commit updates it from the blocks that it changes.
    pub checksum: u64,
}

impl State {
    /// Reads all of it. `file_size` counts only if the header does not give the size.
    pub fn of(image: &impl Image, file_size: u64) -> Result<State> {
        let size = Header::of(image)?.size().unwrap_or(file_size);
        let (mut buffer, mut checksum) = (vec![0; 64 * BLOCK_SIZE], 0u64);
        // A damaged header may claim terabytes.
        for offset in (0..size.min(file_size)).step_by(buffer.len()) {
            read_within(image, size, offset, &mut buffer)?;
            checksum = checksum.wrapping_add(checksum_of(offset, &buffer));
        }
        Ok(State { size, checksum })
    }
}

/// Reads as if `image` ended at `size`.
pub fn read_within(image: &impl Image, size: u64, offset: u64, buffer: &mut [u8]) -> Result<()> {
    let (within, beyond) = buffer.split_at_mut(size.saturating_sub(offset).min(buffer.len() as u64) as usize);
    beyond.fill(0);
    if within.is_empty() { Ok(()) } else { image.read(offset, within) }
}

/// What whole blocks from `offset` on add to a checksum. Zeros add nothing, so holes need not be read.
pub fn checksum_of(offset: u64, bytes: &[u8]) -> u64 {
    let (blocks, rest) = bytes.as_chunks::<BLOCK_SIZE>();
    assert!(rest.is_empty() && offset.is_multiple_of(BLOCK));
    let hash = |index, block: &Block| if *block == [0; _] { 0 } else { XxHash3_64::oneshot_with_seed(index, block) };
    let hashes = (offset / BLOCK..).zip(blocks).map(|(index, block)| match index {
        0 => {
            let mut block = *block;
            UNCHECKED.into_iter().for_each(|range| block[range].fill(0));
            hash(index, &block)
        }
        _ => hash(index, block),
    });
    hashes.fold(0, u64::wrapping_add)
}

/// Cuts `length` bytes from `offset` on at each multiple of `unit`. A piece is a unit's index, an offset in that unit,
/// and a range of those bytes.
fn pieces(unit: u64, offset: u64, length: usize) -> impl Iterator<Item = (u64, usize, std::ops::Range<usize>)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let (start, at) = (done, offset + done as u64);
        done = length.min(start + (unit - at % unit) as usize);
        (start < length).then_some((at / unit, (at % unit) as usize, start..done))
    })
}

/// Any pointer to an image is one too.
#[derive(Clone, Copy, Debug)]
pub struct At<P>(pub P);

impl<P: Deref<Target: Image>> Image for At<P> {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.0.read(offset, buffer)
    }
}

impl Image for File {
    fn read(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            match self.read_at(buffer, offset) {
                Ok(0) => break,
                Ok(count) => (offset, buffer) = (offset + count as u64, &mut buffer[count..]),
                Err(error) if error.kind() == Interrupted => {}
                Err(error) => return Err(Error::io("read a file beside the database", error)),
            }
        }
        buffer.fill(0);
        Ok(())
    }
}

impl Target for File {
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.write_all_at(bytes, offset).map_err(|error| Error::io("write to the database's disk", error))
    }

    fn resize(&mut self, size: u64) -> Result<()> {
        self.set_len(size).map_err(|error| Error::io("resize a file on the database's disk", error))
    }
}

#[cfg(test)]
mod memory {
    use super::*;

    impl Image for Vec<u8> {
        fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
            (offset as usize..).zip(buffer).for_each(|(at, byte)| *byte = self.get(at).copied().unwrap_or(0));
            Ok(())
        }
    }

    impl Target for Vec<u8> {
        fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
            Vec::resize(self, self.len().max(offset as usize + bytes.len()), 0);
            self[offset as usize..][..bytes.len()].copy_from_slice(bytes);
            Ok(())
        }

        fn resize(&mut self, size: u64) -> Result<()> {
            Vec::resize(self, size as usize, 0);
            Ok(())
        }
    }
}
