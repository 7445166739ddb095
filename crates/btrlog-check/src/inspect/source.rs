//! A file or a block device, open for reading only and not locked.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};

use btrlog_io::{BLOCK_SIZE, FILLER};
use btrlog_proto::{Error, ErrorKind, Result};

/// A node looks at this many bytes to see whose a disk is.
pub(super) const START_SIZE: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct Source {
    pub path: PathBuf,
    pub size: u64,
    pub is_device: bool,
    pub file: File,
    start: Vec<u8>,
}

pub(super) fn unreadable(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {
            ErrorKind::NotFound.because("there is no such file or directory; check the path")
        }
        io::ErrorKind::PermissionDenied => {
            ErrorKind::Other.because(format!("it cannot be read: {error}; run this as the user who owns it"))
        }
        _ => ErrorKind::Other.because(format!("it cannot be read: {error}")),
    }
}

impl Source {
    pub fn open(path: &Path) -> Result<Source> {
        // Opening a pipe would wait for a writer.
        let kind = fs::metadata(path).map_err(unreadable)?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(ErrorKind::Invalid.because("it is neither a file nor a block device; save it to a file first"));
        }
        let mut file = File::open(path).map_err(unreadable)?;
        let size = file.seek(SeekFrom::End(0)).map_err(unreadable)?;
        let mut source = Source { path: path.into(), size, is_device: kind.is_block_device(), file, start: Vec::new() };
        let mut start = vec![0; size.min(START_SIZE as u64) as usize];
        source.read_blocks(0, &mut start)?;
        source.start = start;
        Ok(source)
    }

    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// The file's first bytes, up to [`START_SIZE`].
    pub fn start(&self) -> &[u8] {
        &self.start
    }

    /// The first `size` bytes, which must be there.
    pub fn read_prefix(&self, size: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; size];
        self.file.read_exact_at(&mut bytes, 0).map_err(unreadable)?;
        Ok(bytes)
    }

    /// Reads as a node reads its journal: what lies beyond the end is unwritten, and a block that cannot be read fails
    /// its checksum.
    pub fn read_blocks(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let present = self.size.saturating_sub(offset).min(buffer.len() as u64) as usize;
        let (buffer, beyond) = buffer.split_at_mut(present);
        beyond.fill(FILLER);
        let Err(error) = self.file.read_exact_at(buffer, offset) else { return Ok(()) };
        let mut is_any_readable = false;
        for (offset, block) in (offset..).step_by(BLOCK_SIZE).zip(buffer.chunks_mut(BLOCK_SIZE)) {
            match self.file.read_exact_at(block, offset) {
                Ok(()) => is_any_readable = true,
                Err(_) => block.fill(0xff),
            }
        }
        if is_any_readable || present <= BLOCK_SIZE && offset > 0 { Ok(()) } else { Err(unreadable(error)) }
    }
}
