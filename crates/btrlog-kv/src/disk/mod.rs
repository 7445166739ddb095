//! The one way to the disk, so that tests can put a faulty one in its place.

mod named;
mod overlay;

use std::fmt::Debug;
use std::fs::{self, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use named::NamedFile;
pub use overlay::Overlay;
use rustix::fs::{FallocateFlags, OFlags};
use rustix::io::Errno;

use crate::start::Start;
use crate::{Error, ErrorKind, Result};

/// The files of a database.
#[allow(missing_docs)]
pub mod names {
    pub const SUPER: &str = "super";
    pub const PACKED: &str = "packed";
    pub const PAGES: &str = "pages";
    pub const MAPS: [&str; 2] = ["map0", "map1"];
    pub const REDO: &str = "redo";
    pub(super) const LOCK: &str = "kv.lock";
}

/// A database's directory.
pub trait Disk: Debug + Send + Sync {
    /// Creates an empty file if there is none, unless the directory is only read.
    fn open(&self, name: &str) -> io::Result<Arc<dyn File>>;
    /// Whether the file exists.
    fn has(&self, name: &str) -> io::Result<bool>;
    /// Nobody uses the file any more.
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Makes the files' names durable.
    fn sync(&self) -> io::Result<()>;
    /// A file for old values, which is gone once it is dropped. Its calls take any alignment.
    fn nameless(&self) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(RealFile(tempfile::tempfile()?)))
    }
    /// Whether a backup, in any process, is reading the last checkpoint. Only one thread at a time may ask.
    fn has_backup(&self) -> bool {
        false
    }
}

/// Offsets, lengths and buffer addresses are multiples of 4096. Until `sync` returns, a crash may keep any part of any
/// change, and never harms bytes that no change covers.
pub trait File: Debug + Send + Sync {
    /// Returns the file's size in bytes.
    fn size(&self) -> io::Result<u64>;
    /// Fills `buffer`, or fails with `UnexpectedEof` if the file ends first.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
    /// Fills each buffer from its offset, at the same time if it can.
    fn read_each(&self, reads: &mut [(u64, &mut [u8])]) -> io::Result<()> {
        reads.iter_mut().try_for_each(|(offset, buffer)| self.read(*offset, buffer))
    }
    /// Cuts the file short, or adds a hole to it.
    fn set_size(&self, size: u64) -> io::Result<()>;
    /// Writes all of `bytes`, and grows the file if they reach past its end.
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    /// Gives a range's space back. What it then holds is undefined.
    fn trim(&self, offset: u64, length: u64) -> io::Result<()>;
    /// Gives the holes in a range their space, so that writes there find room. It changes no byte, and fails as
    /// `Unsupported` where the file system cannot do that.
    fn allocate(&self, offset: u64, length: u64) -> io::Result<()>;
    /// The first offset from this one on that may be without space. The file's end counts as one.
    fn next_hole(&self, offset: u64) -> io::Result<u64>;
    /// Makes every change durable whose call has returned.
    fn sync(&self) -> io::Result<()>;
}

/// A real directory, which has one writer or any number of readers.
#[derive(Debug)]
pub struct Directory {
    path: PathBuf,
    is_read_only: bool,
    locks: Vec<fs::File>,
}

impl Directory {
    /// Locks the directory for writing, and creates it if it is missing.
    pub fn lock(path: &Path) -> Result<Directory> {
        Directory::find(path, Start::Open)
    }

    pub(crate) fn find(path: &Path, start: Start) -> Result<Directory> {
        let failed = |error| Error::io(format_args!("open the directory {path:?}"), error);
        if path.as_os_str().is_empty() || path.exists() && !path.is_dir() {
            return Err(ErrorKind::Invalid.because(format!("{path:?} is not a directory: name one for the database")));
        }
        if start.may_create() {
            btrlog_io::create_private_directory(path).map_err(failed)?;
        }
        let names: Vec<_> = match fs::read_dir(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(Error::no_database()),
            entries => entries.map_err(failed)?.flatten().map(|entry| entry.file_name()).collect(),
        };
        let has = |wanted: &str| names.iter().any(|name| name == wanted);
        // A backup may lack the lock. One familiar name is not enough, since creating a database would overwrite it.
        if !(has(names::LOCK) || has(names::SUPER) && (has(names::PACKED) || has(names::PAGES))) {
            if let Some(stranger) = names.iter().find(|name| *name != "lost+found") {
                let advice = if start.may_create() { "choose an empty directory" } else { "check the path" };
                return Err(
                    ErrorKind::Invalid.because(format!("{path:?} holds {stranger:?} and no database: {advice}"))
                );
            }
            if !start.may_create() {
                return Err(Error::no_database());
            }
        }
        let is_read_only = start.is_read_only();
        let locks = Vec::new();
        let mut directory = Directory { path: fs::canonicalize(path).map_err(failed)?, is_read_only, locks };
        if start == Start::BackUp {
            // This lock keeps nobody out. The writer holds it only for the moment that it takes to look for a backup.
            if !has(names::SUPER) {
                return Err(Error::no_database());
            }
            let itself = fs::File::open(&directory.path).map_err(failed)?;
            itself.lock_shared().map_err(failed)?;
            directory.locks.push(itself);
            return Ok(directory);
        }
        // A reader cannot make a lock file that is missing, so everybody locks the superblocks too.
        for name in [names::LOCK, names::SUPER] {
            let file = match directory.open_file(name) {
                Err(error) if error.kind() == io::ErrorKind::NotFound && is_read_only => continue,
                file => file.map_err(failed)?,
            };
            match if is_read_only { file.try_lock_shared() } else { file.try_lock() } {
                Ok(()) => directory.locks.push(file),
                Err(TryLockError::WouldBlock) => {
                    let message = format!("{path:?} is in use by another process or handle: close that one first");
                    return Err(ErrorKind::InUse.because(message));
                }
                Err(TryLockError::Error(error)) => return Err(failed(error)),
            }
        }
        Ok(directory)
    }

    fn open_file(&self, name: &str) -> io::Result<fs::File> {
        let path = self.path.join(name);
        if self.is_read_only { fs::File::open(path) } else { open_or_create(&path) }
    }
}

fn open_or_create(path: &Path) -> io::Result<fs::File> {
    let open = || OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path);
    btrlog_io::as_owner_of(&fs::metadata(path.parent().unwrap_or(path))?, open)
}

impl Disk for Directory {
    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let file = self.open_file(name)?;
        match rustix::fs::fcntl_setfl(&file, OFlags::DIRECT) {
            // A file system without direct I/O is as safe, but caches pages a second time.
            Ok(()) | Err(Errno::INVAL) => Ok(Arc::new(RealFile(file))),
            Err(error) => Err(error.into()),
        }
    }

    fn has(&self, name: &str) -> io::Result<bool> {
        fs::exists(self.path.join(name))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.path.join(name))
    }

    fn sync(&self) -> io::Result<()> {
        fs::File::open(&self.path)?.sync_all()
    }

    fn nameless(&self) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(RealFile(tempfile::tempfile_in(&self.path)?)))
    }

    fn has_backup(&self) -> bool {
        let Ok(itself) = fs::File::open(&self.path) else { return false };
        let locked = itself.try_lock();
        let _ = itself.unlock();
        matches!(locked, Err(TryLockError::WouldBlock))
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        // Closing alone would leave the lock with a child that is between fork and exec.
        self.locks.iter().for_each(|lock| _ = lock.unlock());
    }
}

/// A file of the operating system.
#[derive(Debug)]
pub struct RealFile(pub fs::File);

impl RealFile {
    fn change_space(&self, how: FallocateFlags, offset: u64, length: u64) -> io::Result<()> {
        Ok(rustix::io::retry_on_intr(|| {
            rustix::fs::fallocate(&self.0, how | FallocateFlags::KEEP_SIZE, offset, length)
        })?)
    }
}

impl File for RealFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.metadata()?.len())
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.0.read_exact_at(buffer, offset)
    }

    fn read_each(&self, reads: &mut [(u64, &mut [u8])]) -> io::Result<()> {
        btrlog_io::read_together(&self.0, reads)
    }

    fn set_size(&self, size: u64) -> io::Result<()> {
        self.0.set_len(size)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all_at(bytes, offset)
    }

    fn trim(&self, offset: u64, length: u64) -> io::Result<()> {
        match self.change_space(FallocateFlags::PUNCH_HOLE, offset, length) {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => Ok(()),
            trimmed => trimmed,
        }
    }

    fn allocate(&self, offset: u64, length: u64) -> io::Result<()> {
        self.change_space(FallocateFlags::empty(), offset, length)
    }

    fn next_hole(&self, offset: u64) -> io::Result<u64> {
        match rustix::fs::seek(&self.0, rustix::fs::SeekFrom::Hole(offset)) {
            Err(Errno::NXIO) => Ok(offset),
            // This file system knows no holes.
            Err(Errno::INVAL | Errno::OPNOTSUPP) => self.size(),
            found => Ok(found?),
        }
    }

    fn sync(&self) -> io::Result<()> {
        self.0.sync_data()
    }
}
