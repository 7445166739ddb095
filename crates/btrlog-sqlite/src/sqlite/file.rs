//! A file that SQLite's own VFS has open.
//!
//! All access to a database goes through these, since closing any other descriptor of it would drop the process's locks.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicU32, Ordering};

use super::abi::{self, Methods, Name, RawFile};
use crate::error::{Error, Result, code};
use crate::image::{Image, Target};

/// The VFS takes less than 128 KiB at once.
const CALL_SIZE_MAX: usize = 64 << 10;
const SYNC_NORMAL: c_int = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lock {
    None = 0,
    Shared = 1,
    Reserved = 2,
    Exclusive = 4,
}

pub struct File {
    /// The VFS's structure. It has no methods until it is open.
    memory: Box<[Cell<u64>]>,
    /// The VFS keeps a pointer to the name.
    _name: Vec<u8>,
}

impl File {
    /// Returns SQLite's code if it fails.
    ///
    /// # Safety
    ///
    /// The arguments must be those of a call of `xOpen`, whose name outlives the file.
    pub unsafe fn open_raw(name: Name, flags: c_int, opened_flags: *mut c_int) -> Result<File, c_int> {
        let vfs = super::unix();
        // SAFETY: the memory has the size that the VFS asks for, and the caller vouches for the rest.
        unsafe {
            let memory = vec![Cell::new(0); ((*vfs).file_size as usize).div_ceil(8)].into();
            let file = File { memory, _name: Vec::new() };
            match ((*vfs).open)(vfs, name, file.raw(), flags, opened_flags) {
                code::OK => Ok(file),
                failure => Err(failure),
            }
        }
    }

    /// Opens a database for the extension's own use.
    pub fn open(path: &Path, may_create: bool) -> Result<File> {
        // SQLite looks for zeros on both sides of a name, where a URI's parameters would be.
        let name = [&[0; 4], path.as_os_str().as_bytes(), &[0; 4]].concat();
        let flags = abi::OPEN_MAIN_DB | abi::OPEN_READWRITE | if may_create { abi::OPEN_CREATE } else { 0 };
        // SAFETY: the name's bytes do not move, and the file keeps them.
        let mut file = unsafe { File::open_raw(name[4..].as_ptr().cast(), flags, null_mut()) }.map_err(|failure| {
            Error::local(failure, "cannot open the file: check that it exists, and who may write it")
        })?;
        file._name = name;
        Ok(file)
    }

    pub fn raw(&self) -> *mut RawFile {
        self.memory.as_ptr().cast_mut().cast()
    }

    pub fn methods(&self) -> &Methods {
        // SAFETY: the file is open, and the VFS `unix` has methods of version 3.
        unsafe { &*(*self.raw()).methods }
    }

    pub fn size(&self) -> Result<u64> {
        let mut size = 0;
        // SAFETY: the file is open, as in all calls below.
        check("measure", unsafe { (self.methods().size)(self.raw(), &mut size) }).map(|()| size as u64)
    }

    pub fn sync(&self) -> Result<()> {
        // SAFETY: the file is open.
        check("sync", unsafe { (self.methods().sync)(self.raw(), SYNC_NORMAL) })
    }

    /// False if another connection is in the way. A failed try for `Exclusive` goes on keeping new readers out.
    pub fn try_lock(&self, lock: Lock) -> Result<bool> {
        // SAFETY: the file is open.
        granted(unsafe { (self.methods().lock)(self.raw(), lock as c_int) })
    }

    pub fn unlock(&self, lock: Lock) -> Result<()> {
        // SAFETY: the file is open.
        check("unlock", unsafe { (self.methods().unlock)(self.raw(), lock as c_int) })
    }

    /// For one of the write-ahead log's locks, which SQLite has mapped.
    pub fn try_lock_index(&self, slot: c_int, flags: c_int) -> Result<bool> {
        // SAFETY: the file is open. Without a mapping, the call fails.
        granted(unsafe { (self.methods().shm_lock)(self.raw(), slot, 1, flags) })
    }
}

fn check(action: &str, outcome: c_int) -> Result<()> {
    match outcome {
        code::OK => Ok(()),
        code::FULL => Err(Error::local(outcome, format!("cannot {action} the file: its disk is full"))),
        _ => Err(Error::local(outcome, format!("cannot {action} the file: {}", std::io::Error::last_os_error()))),
    }
}

fn granted(outcome: c_int) -> Result<bool> {
    if outcome == code::BUSY { Ok(false) } else { check("lock", outcome).map(|()| true) }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: a file that has methods is open, and nothing uses it afterwards.
        unsafe { (*self.raw()).methods.as_ref().map(|methods| (methods.close)(self.raw())) };
    }
}

impl Image for File {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        for (at, piece) in (offset as i64..).step_by(CALL_SIZE_MAX).zip(buffer.chunks_mut(CALL_SIZE_MAX)) {
            // SAFETY: the file is open, and the piece has that length. A short read fills it with zeros.
            match unsafe { (self.methods().read)(self.raw(), piece.as_mut_ptr(), piece.len() as c_int, at) } {
                code::SHORT_READ => {}
                outcome => check("read", outcome)?,
            }
        }
        Ok(())
    }
}

impl Image for &File {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        File::read(self, offset, buffer)
    }
}

impl Target for &File {
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        for (at, piece) in (offset as i64..).step_by(CALL_SIZE_MAX).zip(bytes.chunks(CALL_SIZE_MAX)) {
            // SAFETY: the file is open, and the piece has that length.
            check("write", unsafe { (self.methods().write)(self.raw(), piece.as_ptr(), piece.len() as c_int, at) })?;
        }
        Ok(())
    }

    fn resize(&mut self, size: u64) -> Result<()> {
        // SAFETY: the file is open.
        check("resize", unsafe { (self.methods().truncate)(self.raw(), size as i64) })
    }
}

/// The two copies of the header with which the shared index of a write-ahead log begins.
#[derive(Debug)]
pub struct WalIndex(NonNull<[[AtomicU32; 12]; 2]>);

/// What the index says of the last visible commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WalState {
    /// Commits since SQLite last built the index.
    pub commits: u32,
    pub frames: u32,
    pub salt: u64,
}

impl WalIndex {
    const IS_BUILT: usize = 3;

    /// # Safety
    ///
    /// `region` must be the index's first, and stay mapped while this lives.
    pub unsafe fn at(region: *mut c_void) -> Option<WalIndex> {
        NonNull::new(region.cast()).map(WalIndex)
    }

    fn copies(&self) -> &[[AtomicU32; 12]; 2] {
        // SAFETY: see `at`.
        unsafe { self.0.as_ref() }
    }

    /// `None` if SQLite has to build it again.
    pub fn state(&self) -> Option<WalState> {
        let [first, second] = self.copies().each_ref().map(|copy| copy.each_ref().map(|it| it.load(Ordering::SeqCst)));
        let salt = u64::from(u32::from_be(first[8])) << 32 | u64::from(u32::from_be(first[9]));
        let is_built = first == second && first[Self::IS_BUILT].to_ne_bytes()[0] != 0;
        is_built.then_some(WalState { commits: first[2], frames: first[4], salt })
    }

    /// Whether nothing has been committed since SQLite built it.
    #[inline]
    pub fn is_uncounted(&self) -> bool {
        self.copies()[0][2].load(Ordering::SeqCst) == 0
    }

    /// Has the next transaction build it again from the log. It needs the write lock.
    pub fn invalidate(&self) {
        self.copies().iter().for_each(|copy| copy[Self::IS_BUILT].store(0, Ordering::SeqCst));
    }
}
