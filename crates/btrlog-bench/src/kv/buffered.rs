//! A directory behind the kernel's cache, without syncs: for the steps that are not timed.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use btrlog_kv::internal::{Disk, File, RealFile};

use crate::{Error, Result};

#[derive(Debug)]
pub(super) struct Buffered(PathBuf);

impl Buffered {
    pub fn disk(directory: &Path) -> Arc<dyn Disk> {
        Arc::new(Buffered(directory.into()))
    }

    /// Writes out what the kernel still holds, which would otherwise happen during a measurement.
    pub fn flush(directory: &Path) -> Result<()> {
        let flush = |entry: io::Result<fs::DirEntry>| {
            let file = fs::File::open(entry?.path())?;
            file.sync_all()?;
            Ok(rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?)
        };
        fs::read_dir(directory)
            .and_then(|mut entries| entries.try_for_each(flush))
            .map_err(|error| Error::other(format!("the files in {directory:?} cannot be synced: {error}")))
    }
}

impl Disk for Buffered {
    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let file = fs::File::options().read(true).write(true).create(true).truncate(false).open(self.0.join(name))?;
        Ok(Arc::new(BufferedFile(RealFile(file))))
    }

    fn has(&self, name: &str) -> io::Result<bool> {
        fs::exists(self.0.join(name))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.0.join(name))
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Debug)]
struct BufferedFile(RealFile);

impl File for BufferedFile {
    fn size(&self) -> io::Result<u64> {
        self.0.size()
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.0.read(offset, buffer)
    }

    fn set_size(&self, size: u64) -> io::Result<()> {
        self.0.set_size(size)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        // It is written in pieces, or the kernel caches a growing file in large folios, in which each small write is
        // slow.
        let mut pieces = (offset..).step_by(16 << 10).zip(bytes.chunks(16 << 10));
        pieces.try_for_each(|(offset, piece)| self.0.write(offset, piece))
    }

    fn trim(&self, offset: u64, length: u64) -> io::Result<()> {
        self.0.trim(offset, length)
    }

    fn allocate(&self, offset: u64, length: u64) -> io::Result<()> {
        self.0.allocate(offset, length)
    }

    fn next_hole(&self, offset: u64) -> io::Result<u64> {
        self.0.next_hole(offset)
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}
