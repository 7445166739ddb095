//! Calls into the SQLite library that has loaded this one.

#![allow(unsafe_code)]

pub mod abi;
mod file;

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering};

use abi::{Name, RawFile, Vfs};
pub use file::{File, Lock, WalIndex, WalState};

use crate::error::{Error, Result, code};

/// Before this, a journal's name does not always lead to its database.
const VERSION_MIN: c_int = 3_034_000;
const VERSION_WITH_DB_NAME: c_int = 3_039_000;

/// SQLite's `sqlite3_api_routines`, a table that only ever grows at its end.
static ROUTINES: AtomicPtr<*const c_void> = AtomicPtr::new(null_mut());
static UNIX: AtomicPtr<Vfs> = AtomicPtr::new(null_mut());

/// Calls the routine with this index and type.
macro_rules! call {
    ($index:literal, fn($($parameter:tt)*) $(-> $output:ty)? $(, $argument:expr)*) => {{
        let routine = *ROUTINES.load(Ordering::Acquire).add($index);
        std::mem::transmute::<*const c_void, unsafe extern "C" fn($($parameter)*) $(-> $output)?>(routine)($($argument),*)
    }};
}

/// Makes the other functions here usable, and returns the VFS that has the real files.
///
/// # Safety
///
/// `routines` must be what SQLite gives to an extension.
pub unsafe fn connect(routines: *const c_void) -> Result<Vfs> {
    let routines = routines.cast_mut().cast();
    let earlier = ROUTINES.compare_exchange(null_mut(), routines, Ordering::AcqRel, Ordering::Acquire);
    if routines.is_null() {
        return Err(Error::invalid("this SQLite was built without extensions: leave out SQLITE_OMIT_LOAD_EXTENSION"));
    }
    if earlier.is_err_and(|earlier| earlier != routines) {
        return Err(Error::invalid("another copy of SQLite in this process has loaded the extension: use only one"));
    }
    // SAFETY: every version has these routines, and a VFS lives as long as the library.
    unsafe {
        if call!(67, fn() -> c_int) < VERSION_MIN || call!(144, fn() -> c_int) == 0 {
            return Err(Error::invalid("it needs SQLite 3.34 or later, built with threads: upgrade that"));
        }
        let unix = call!(141, fn(Name) -> *mut Vfs, c"unix".as_ptr());
        UNIX.store(unix, Ordering::Release);
        unix.as_ref().filter(|it| it.version >= 3).copied().ok_or_else(|| Error::invalid("SQLite lacks its VFS unix"))
    }
}

/// The extension's threads use SQLite's files too. Without mutexes, it gives the same dummy for each.
pub fn check_mutexes() -> Result<()> {
    const STATIC_VFS: [c_int; 2] = [11, 12];
    // SAFETY: the VFS that calls this is registered only after `connect`.
    let [first, second] = STATIC_VFS.map(|kind| unsafe { call!(130, fn(c_int) -> *mut c_void, kind) });
    if first == second { Err(Error::invalid("it needs threads: leave out SQLITE_CONFIG_SINGLETHREAD")) } else { Ok(()) }
}

pub fn unix() -> *mut Vfs {
    UNIX.load(Ordering::Acquire)
}

/// # Safety
///
/// `vfs` must live for ever, and [`connect`] must have succeeded, as for all below.
pub unsafe fn register(vfs: *mut Vfs) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { call!(142, fn(*mut Vfs, c_int) -> c_int, vfs, 0) }
}

fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', "?")).expect("it has no zero byte")
}

/// A copy that SQLite will free.
pub fn allocate(text: &str) -> *mut c_char {
    if ROUTINES.load(Ordering::Acquire).is_null() {
        return null_mut();
    }
    // SAFETY: the format takes the one string.
    unsafe { call!(69, fn(Name, ...) -> *mut c_char, c"%s".as_ptr(), c_text(text).as_ptr()) }
}

/// Writes to the application's error log, if it has set one.
pub fn log(code: c_int, text: &str) {
    if !unix().is_null() {
        // SAFETY: the format takes the one string.
        unsafe { call!(167, fn(c_int, Name, ...), code, c"%s".as_ptr(), c_text(text).as_ptr()) }
    }
}

/// The parameters of the URI that a database was opened with, as pairs of a key and a value.
///
/// # Safety
///
/// SQLite must have given `name` to `xOpen` for a database.
pub unsafe fn parameters(name: &CStr) -> Vec<(&CStr, &CStr)> {
    let mut parameters = Vec::new();
    loop {
        // SAFETY: the caller's promise. A value follows its key, and both live as long as the name.
        unsafe {
            let key = call!(245, fn(Name, c_int) -> Name, name.as_ptr(), parameters.len() as c_int);
            if key.is_null() {
                return parameters;
            }
            let key = CStr::from_ptr(key);
            parameters.push((key, CStr::from_ptr(key.as_ptr().add(key.count_bytes() + 1))));
        }
    }
}

/// # Safety
///
/// SQLite must have given `name` to `xOpen` for a journal or a write-ahead log.
pub unsafe fn database_of(name: Name) -> *mut RawFile {
    // SAFETY: the caller's promise.
    unsafe { call!(251, fn(Name) -> *mut RawFile, name) }
}

/// Whether `name` is the file that `VACUUM INTO` is writing.
///
/// # Safety
///
/// `connection` must be open, and in a call on this thread.
pub unsafe fn is_vacuum_target(connection: *mut c_void, name: Name) -> bool {
    // SAFETY: the caller's promise, and each routine is called only in a version that has it.
    unsafe {
        let is_file_of = |schema| call!(180, fn(*mut c_void, Name) -> Name, connection, schema) == name;
        if call!(67, fn() -> c_int) < VERSION_WITH_DB_NAME {
            return is_file_of(c"vacuum_db".as_ptr());
        }
        let schemas = (2..).map(|index| call!(264, fn(*mut c_void, c_int) -> Name, connection, index));
        let mut schemas = schemas.take_while(|schema| !schema.is_null());
        schemas.any(|schema| is_file_of(schema) && CStr::from_ptr(schema).to_bytes().starts_with(b"vacuum_"))
    }
}

/// Has plain SQLite roll back a hot journal, and move a write-ahead log into the file.
pub fn settle(path: &Path) -> Result<()> {
    let name = CString::new(path.as_os_str().as_bytes()).expect("it came from a C string");
    let (mut connection, flags) = (null_mut::<c_void>(), abi::OPEN_READWRITE | abi::OPEN_PRIVATECACHE);
    let sql = c"PRAGMA busy_timeout = 2000; SELECT count(*) FROM sqlite_master; PRAGMA wal_checkpoint(TRUNCATE)";
    // SAFETY: the connection is this function's own, and is closed even if it has not opened.
    unsafe {
        let unix = c"unix".as_ptr();
        let mut outcome =
            call!(135, fn(Name, *mut *mut c_void, c_int, Name) -> c_int, name.as_ptr(), &mut connection, flags, unix);
        if outcome == code::OK {
            let none = null::<c_void>();
            outcome = call!(
                55,
                fn(*mut c_void, Name, *const c_void, *const c_void, *const c_void) -> c_int,
                connection,
                sql.as_ptr(),
                none,
                none,
                none
            );
        }
        let message = CStr::from_ptr(call!(53, fn(*mut c_void) -> Name, connection)).to_string_lossy().into_owned();
        call!(16, fn(*mut c_void) -> c_int, connection);
        match outcome {
            code::OK => Ok(()),
            _ => Err(Error::local(outcome, format!("SQLite itself cannot open it: {message}"))),
        }
    }
}
