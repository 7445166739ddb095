//! A directory behind the kernel's cache, without syncs: for the steps that are not timed.

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use btrlog_kv::internal::{Disk, File};
use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use crate::{Error, Result};

#[derive(Debug)]
pub(crate) struct Buffered(PathBuf);

impl Buffered {
    pub fn disk(directory: &Path) -> Arc<dyn Disk> {
        Arc::new(Buffered(directory.into()))
    }

    /// Writes out what the kernel still holds, which would otherwise happen during a measurement.
    pub fn settle(directory: &Path) -> Result<()> {
        let settle = |entry: io::Result<fs::DirEntry>| {
            let file = fs::File::open(entry?.path())?;
            file.sync_all()?;
            Ok(rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?)
        };
        fs::read_dir(directory)
            .and_then(|mut entries| entries.try_for_each(settle))
            .map_err(|error| Error::other(format!("the files in {directory:?} cannot be synced: {error}")))
    }
}

impl Disk for Buffered {
    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let file = fs::File::options().read(true).write(true).create(true).truncate(false).open(self.0.join(name))?;
        Ok(Arc::new(BufferedFile(file)))
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Debug)]
struct BufferedFile(fs::File);

impl File for BufferedFile {
    fn size(&self) -> io::Result<u64> {
        self.0.metadata().map(|metadata| metadata.len())
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.0.read_exact_at(buffer, offset)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        // In pieces, or the kernel caches a growing file in large folios, in which each small write is slow.
        let mut pieces = (offset..).step_by(16 << 10).zip(bytes.chunks(16 << 10));
        pieces.try_for_each(|(offset, piece)| self.0.write_all_at(piece, offset))
    }

    fn trim(&self, offset: u64, length: u64) -> io::Result<()> {
        let punched =
            rustix::fs::fallocate(&self.0, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, length);
        if punched == Err(Errno::OPNOTSUPP) { Ok(()) } else { Ok(punched?) }
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}
