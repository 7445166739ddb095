//! A disk that lets a test see calls on their way, or step in.

use std::sync::Arc;
use std::{fmt, io};

use btrlog_kv::Options;
use btrlog_kv::internal::{Disk, File, OptionsExt, RealFile};

use crate::disk::SimDisk;

/// A call that is about to be made.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    Open,
    Write { offset: usize, size: usize },
    Resize(usize),
    Sync,
}

/// Gets the file's name too.
type Before = dyn Fn(&str, Event) + Send + Sync;

#[derive(Clone)]
pub struct Hooks {
    before: Arc<Before>,
    nameless: Arc<dyn Fn() -> io::Result<std::fs::File> + Send + Sync>,
}

impl Hooks {
    pub fn before(hook: impl Fn(&str, Event) + Send + Sync + 'static) -> Hooks {
        Hooks { before: Arc::new(hook), nameless: Arc::new(tempfile::tempfile) }
    }

    /// The hook makes the files for old values.
    pub fn nameless(hook: impl Fn() -> io::Result<std::fs::File> + Send + Sync + 'static) -> Hooks {
        Hooks { before: Arc::new(|_, _| {}), nameless: Arc::new(hook) }
    }

    pub fn on(self, disk: &SimDisk, options: Options) -> Options {
        options.disk(Arc::new(Hooked { inner: disk.mount(), name: String::new(), hooks: self }))
    }
}

/// The directory, or one of its files.
struct Hooked<T: ?Sized> {
    inner: Arc<T>,
    name: String,
    hooks: Hooks,
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for Hooked<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

impl Disk for Hooked<dyn Disk> {
    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        (self.hooks.before)(name, Event::Open);
        Ok(Arc::new(Hooked { inner: self.inner.open(name)?, name: name.into(), hooks: self.hooks.clone() }))
    }

    fn has(&self, name: &str) -> io::Result<bool> {
        self.inner.has(name)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.inner.remove(name)
    }

    fn sync(&self) -> io::Result<()> {
        self.inner.sync()
    }

    fn nameless(&self) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(RealFile((self.hooks.nameless)()?)))
    }
}

impl File for Hooked<dyn File> {
    fn size(&self) -> io::Result<u64> {
        self.inner.size()
    }

    fn set_size(&self, size: u64) -> io::Result<()> {
        (self.hooks.before)(&self.name, Event::Resize(size as usize));
        self.inner.set_size(size)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.inner.read(offset, buffer)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        (self.hooks.before)(&self.name, Event::Write { offset: offset as usize, size: bytes.len() });
        self.inner.write(offset, bytes)
    }

    fn trim(&self, offset: u64, length: u64) -> io::Result<()> {
        self.inner.trim(offset, length)
    }

    fn allocate(&self, offset: u64, length: u64) -> io::Result<()> {
        self.inner.allocate(offset, length)
    }

    fn next_hole(&self, offset: u64) -> io::Result<u64> {
        self.inner.next_hole(offset)
    }

    fn sync(&self) -> io::Result<()> {
        (self.hooks.before)(&self.name, Event::Sync);
        self.inner.sync()
    }
}
