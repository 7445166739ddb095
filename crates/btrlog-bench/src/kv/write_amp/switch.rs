//! A directory that is buffered at first and real later, under a database that stays open.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use btrlog_kv::internal::{Directory, Disk, File};

use crate::Result;
use crate::kv::buffered::Buffered;

/// A disk or a file, in both ways. The kernel keeps the two coherent.
#[derive(Debug)]
pub(super) struct Switch<T: ?Sized> {
    buffered: Arc<T>,
    real: Arc<T>,
    is_real: Arc<AtomicBool>,
}

impl<T: ?Sized> Switch<T> {
    fn current(&self) -> &T {
        if self.is_real.load(Ordering::Relaxed) { &self.real } else { &self.buffered }
    }
}

impl Switch<dyn Disk> {
    pub fn new(directory: &Path) -> Result<Arc<Self>> {
        let real: Arc<dyn Disk> = Arc::new(Directory::lock(directory)?);
        Ok(Arc::new(Switch { buffered: Buffered::disk(directory), real, is_real: Arc::default() }))
    }

    pub fn become_real(&self) {
        self.is_real.store(true, Ordering::Relaxed);
    }
}

impl Disk for Switch<dyn Disk> {
    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let (buffered, real) = (self.buffered.open(name)?, self.real.open(name)?);
        Ok(Arc::new(Switch { buffered, real, is_real: self.is_real.clone() }))
    }

    fn has(&self, name: &str) -> io::Result<bool> {
        self.current().has(name)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.current().remove(name)
    }

    fn sync(&self) -> io::Result<()> {
        self.current().sync()
    }
}

impl File for Switch<dyn File> {
    fn size(&self) -> io::Result<u64> {
        self.current().size()
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.current().read(offset, buffer)
    }

    fn read_each(&self, reads: &mut [(u64, &mut [u8])]) -> io::Result<()> {
        self.current().read_each(reads)
    }

    fn set_size(&self, size: u64) -> io::Result<()> {
        self.current().set_size(size)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.current().write(offset, bytes)
    }

    fn trim(&self, offset: u64, length: u64) -> io::Result<()> {
        self.current().trim(offset, length)
    }

    fn allocate(&self, offset: u64, length: u64) -> io::Result<()> {
        self.current().allocate(offset, length)
    }

    fn next_hole(&self, offset: u64) -> io::Result<u64> {
        self.current().next_hole(offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.current().sync()
    }
}
