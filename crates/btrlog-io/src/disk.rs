//! The journal's file or block device.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::{AlignedBuffer, BLOCK_SIZE, as_owner_of, sys};

/// What [`Disk::prewrite`] writes. Not zero, because thin and virtual disks store zeros as holes and allocate on the
/// first real write.
pub const FILLER: u8 = 0xA5;
const PREWRITE_CHUNK_SIZE: usize = 4 << 20;

/// A file or a block device, held exclusively, on which every write is durable when it completes.
///
/// Offsets, lengths and buffer addresses must be multiples of [`BLOCK_SIZE`]; anything else is
/// [`ErrorKind::InvalidInput`], with or without direct I/O.
#[derive(Debug)]
pub struct Disk {
    file: File,
    direct: bool,
    device: bool,
}

impl Disk {
    /// Opens `path` with `O_DSYNC` and, unless the file system refuses it, `O_DIRECT`. Creates a missing file.
    ///
    /// Whatever is read afterwards is durable, even if the last owner died between a write and its sync.
    ///
    /// A disk that another `Disk` holds, or a mounted device, is [`ErrorKind::ResourceBusy`]. The hold of a killed
    /// process lasts until its last write has ended, which can be a moment after the process is gone.
    pub fn open(path: &Path) -> io::Result<Disk> {
        Disk::open_locked(path).map_err(|error| sys::context(format_args!("cannot open {}", path.display()), error))
    }

    fn open_locked(path: &Path) -> io::Result<Disk> {
        let file = open_or_create(path)?;
        let file_type = file.metadata()?.file_type();
        let device = file_type.is_block_device();
        if !device && !file_type.is_file() {
            return Err(io::Error::new(ErrorKind::InvalidInput, "not a regular file or a block device"));
        }
        lock(&file)?;
        file.sync_all()?;
        if !device {
            // This is needed for an existing file too, since its creator may have died before this step.
            if let Some(directory) = fs::canonicalize(path)?.parent() {
                File::open(directory)?.sync_all()?;
            }
        }
        let direct = enable_direct(&file)?;
        if !direct {
            // After a failed sync the cache keeps pages that the disk lacks, and no later sync writes them.
            rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?;
        }
        Ok(Disk { file, direct, device })
    }

    /// Whether I/O bypasses the page cache. Writes are durable either way.
    pub fn is_direct(&self) -> bool {
        self.direct
    }

    /// Whether this is a block device and not a file.
    pub fn is_device(&self) -> bool {
        self.device
    }

    /// The file's length or the device's capacity, in bytes.
    pub fn size(&self) -> io::Result<u64> {
        // A device's metadata has no length. Nothing else uses the file position.
        (&self.file).seek(SeekFrom::End(0))
    }

    /// Gives back a file's space beyond `size`, durably. A shorter file or a device stays as it is.
    pub fn truncate(&self, size: u64) -> io::Result<()> {
        if self.device { Ok(()) } else { self.file.set_len(size.min(self.size()?)).and_then(|()| self.file.sync_all()) }
    }

    /// Overwrites `range` with a non-zero filler, so that later writes there allocate nothing and change no
    /// metadata. A file grows as needed; a device that is too small is [`ErrorKind::StorageFull`] and is untouched.
    pub fn prewrite(&self, range: Range<u64>) -> io::Result<()> {
        if range.start > range.end || !is_aligned(range.start) || !is_aligned(range.end) {
            return Err(io::Error::new(ErrorKind::InvalidInput, format!("{range:?} is not a range of whole blocks")));
        }
        if self.device {
            let size = self.size()?;
            if size < range.end {
                let message = format!("the device has {size} bytes, but {} are needed", range.end);
                return Err(io::Error::new(ErrorKind::StorageFull, message));
            }
        }
        let chunk_size_at = |offset: u64| (range.end - offset).min(PREWRITE_CHUNK_SIZE as u64) as usize;
        let mut chunk = AlignedBuffer::zeroed(chunk_size_at(range.start));
        chunk.fill(FILLER);
        for offset in range.clone().step_by(PREWRITE_CHUNK_SIZE) {
            // Going on after a short write gets the kernel to name the cause, usually a full disk.
            self.file.write_all_at(&chunk[..chunk_size_at(offset)], offset)?;
        }
        self.file.sync_all()
    }

    /// Fills `buffer` from `offset`. Reading past the end is [`ErrorKind::UnexpectedEof`].
    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        check_aligned(offset, buffer)?;
        let mut filled = 0;
        while filled < buffer.len() {
            match self.file.read_at(&mut buffer[filled..], offset + filled as u64) {
                // A partial block is the end too, and a direct read could not go on from there.
                Ok(count) if count == 0 || !is_aligned(count as u64) => {
                    let message = format!("the disk ends within the {} bytes at offset {offset}", buffer.len());
                    return Err(io::Error::new(ErrorKind::UnexpectedEof, message));
                }
                Ok(count) => filled += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Writes `buffer` at `offset`, durably. After an error, the range holds any mix of old and new bytes.
    pub fn write(&self, offset: u64, buffer: &[u8]) -> io::Result<()> {
        check_aligned(offset, buffer)?;
        // There is only one attempt: after a failed sync, a second one can succeed with the data lost.
        check_complete(self.file.write_at(buffer, offset)?, buffer.len())
    }
}

impl AsFd for Disk {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        // No write is in flight now. Closing alone would leave the lock with whatever still refers to the file
        // for a moment: a ring being torn down, or a child between fork and exec.
        let _ = self.file.unlock();
    }
}

fn open_or_create(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600);
    // Without O_CREAT, O_EXCL claims a block device and means nothing for a file.
    match options.custom_flags(libc::O_DSYNC | libc::O_EXCL).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {
            return Err(io::Error::new(ErrorKind::ResourceBusy, "the device is mounted or in use by another process"));
        }
        result => return result,
    }
    let directory = fs::metadata(std::path::absolute(path)?.parent().unwrap_or(path))?;
    match as_owner_of(&directory, || options.clone().create_new(true).open(path)) {
        // Another process created it first; the lock decides between us.
        Err(error) if error.kind() == ErrorKind::AlreadyExists => options.open(path),
        result => result,
    }
}

/// The lock belongs to the open file that is written to, so a write in flight keeps it after its process has died.
fn lock(file: &File) -> io::Result<()> {
    file.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => io::Error::new(ErrorKind::ResourceBusy, "it is in use by another process"),
        TryLockError::Error(error) => error,
    })
}

/// This comes after opening, because an `open` that refuses `O_DIRECT` has already created the file.
fn enable_direct(file: &File) -> io::Result<bool> {
    // This call can't change O_DSYNC, and we set no flag that it would clear.
    match rustix::fs::fcntl_setfl(file, OFlags::DIRECT) {
        Ok(()) => Ok(true),
        Err(Errno::INVAL) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}

fn is_aligned(value: u64) -> bool {
    value.is_multiple_of(BLOCK_SIZE as u64)
}

pub(crate) fn check_aligned(offset: u64, buffer: &[u8]) -> io::Result<()> {
    if is_aligned(offset) && is_aligned(buffer.len() as u64) && is_aligned(buffer.as_ptr().addr() as u64) {
        return Ok(());
    }
    let message = format!("{} bytes at offset {offset}, or their buffer, are not block-aligned", buffer.len());
    Err(io::Error::new(ErrorKind::InvalidInput, message))
}

pub(crate) fn check_complete(written: usize, length: usize) -> io::Result<()> {
    if written == length {
        return Ok(());
    }
    Err(io::Error::new(ErrorKind::WriteZero, format!("short write: {written} of {length} bytes")))
}
