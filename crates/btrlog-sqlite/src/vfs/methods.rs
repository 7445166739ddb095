//! The calls that SQLite makes on an open file. Each goes to the connection, or on to the real file.
//!
//! SQLite makes one call at a time on a database and its journals, and none of these calls another. So each may borrow
//! them mutably. Every `unsafe` block here relies on that, and on the pointers being what SQLite documents.

#![allow(clippy::undocumented_unsafe_blocks)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::ptr::null_mut;
use std::rc::Rc;
use std::slice;

use crate::connection::Connection;
use crate::error::{Error, Result, code};
use crate::report::report;
use crate::sqlite::abi::{Methods, Name, RawFile, SHM_EXCLUSIVE, SHM_LOCK, SHM_UNLOCK};
use crate::sqlite::{self, File, Lock, WalIndex};

const SIZE_HINT: c_int = 5;
const CHUNK_SIZE: c_int = 6;
const VFS_NAME: c_int = 12;
const PRAGMA: c_int = 14;
const SYNC: c_int = 21;
const COMMIT_PHASE_TWO: c_int = 22;
const CONNECTION: c_int = 30;

/// With these SQLite would leave out its journal.
const ATOMIC_WRITES: c_int = 0x41ff;
/// Without this it would pad a commit with copies of its last frame.
const POWERSAFE_OVERWRITE: c_int = 0x1000;
const WRITE_LOCK: c_int = 0;
const FIRST_READ_LOCK: c_int = 3;

/// What SQLite has made room for.
#[repr(C)]
pub struct Slot {
    pub methods: *const Methods,
    pub opened: *mut Opened,
}

pub struct Opened {
    pub kind: Kind,
    pub file: Rc<File>,
}

pub enum Kind {
    Logged(Connection),
    /// Of that logged database.
    Wal(*mut RawFile),
    Journal(*mut RawFile),
    /// A database that has only inherited the VFS. It may be read, and `VACUUM INTO` may make it.
    Unlogged {
        name: Name,
        /// Where SQLite notes which connection is using it.
        connection: *mut *mut c_void,
    },
    UnloggedWal,
    Other,
}

pub static METHODS: Methods = Methods {
    version: 3,
    close,
    read,
    write,
    truncate,
    sync,
    size,
    lock,
    unlock,
    check_reserved,
    control,
    sector_size,
    characteristics,
    shm_map,
    shm_lock,
    shm_barrier,
    shm_unmap,
    fetch,
    unfetch,
};

#[inline]
unsafe fn opened<'a>(file: *mut RawFile) -> &'a mut Opened {
    unsafe { &mut *(*file.cast::<Slot>()).opened }
}

#[inline]
unsafe fn logged<'a>(file: *mut RawFile) -> Option<&'a mut Connection> {
    if let Kind::Logged(connection) = unsafe { &mut opened(file).kind } { Some(connection) } else { None }
}

/// Calls the real file's method.
macro_rules! pass {
    ($file:expr, $method:ident $(, $argument:expr)*) => {{
        let real = &(*(*$file.cast::<Slot>()).opened).file;
        (real.methods().$method)(real.raw() $(, $argument)*)
    }};
}

/// A panic must not unwind into SQLite.
#[inline]
fn attempt(connection: &mut Connection, work: impl FnOnce(&mut Connection) -> Result<c_int>) -> c_int {
    match catch_unwind(AssertUnwindSafe(|| work(connection))) {
        Ok(outcome) => outcome.unwrap_or_else(|error| report(connection.path(), &error)),
        Err(_) => code::IOERR,
    }
}

#[inline]
fn run(connection: &mut Connection, work: impl FnOnce(&mut Connection) -> Result<()>) -> c_int {
    attempt(connection, |connection| work(connection).map(|()| code::OK))
}

fn refuse_unlogged(name: &str) -> c_int {
    let advice = "name its log with ?log=NAME in a URI, or say that it needs none with ?vfs=unix";
    report(Path::new(name), &Error::local(code::READONLY, format!("it has no log, so it can only be read: {advice}")))
}

unsafe extern "C" fn close(file: *mut RawFile) -> c_int {
    let opened = unsafe { Box::from_raw((*file.cast::<Slot>()).opened) };
    if let Kind::Wal(database) = opened.kind {
        unsafe { logged(database) }.into_iter().for_each(|connection| connection.set_wal_open(false));
    }
    catch_unwind(AssertUnwindSafe(|| drop(opened))).map_or(code::IOERR, |()| code::OK)
}

unsafe extern "C" fn read(file: *mut RawFile, buffer: *mut u8, length: c_int, offset: i64) -> c_int {
    match unsafe { logged(file) }.filter(|connection| connection.has_overlay()) {
        Some(connection) => attempt(connection, |connection| {
            let buffer = unsafe {
                buffer.write_bytes(0, length as usize);
                slice::from_raw_parts_mut(buffer, length as usize)
            };
            Ok(if connection.read_overlay(offset as u64, buffer)? { code::OK } else { code::SHORT_READ })
        }),
        None => unsafe { pass!(file, read, buffer, length, offset) },
    }
}

unsafe extern "C" fn write(file: *mut RawFile, buffer: *const u8, length: c_int, offset: i64) -> c_int {
    let (bytes, opened) = unsafe { (slice::from_raw_parts(buffer, length as usize), opened(file)) };
    match &mut opened.kind {
        Kind::Logged(connection) => run(connection, |it| it.write(offset as u64, bytes)),
        Kind::Wal(database) => unsafe { logged(*database) }
            .map_or(code::IOERR, |connection| run(connection, |it| it.write_wal(&opened.file, offset as u64, bytes))),
        Kind::UnloggedWal => refuse_unlogged("an attached file"),
        _ => unsafe { pass!(file, write, buffer, length, offset) },
    }
}

unsafe extern "C" fn truncate(file: *mut RawFile, size: i64) -> c_int {
    match unsafe { logged(file) } {
        Some(connection) => run(connection, |it| it.resize(size as u64)),
        None => unsafe { pass!(file, truncate, size) },
    }
}

unsafe extern "C" fn sync(file: *mut RawFile, flags: c_int) -> c_int {
    unsafe {
        let is_skipped = match &opened(file).kind {
            Kind::Logged(connection) => connection.skips_file_syncs(),
            Kind::Journal(database) => logged(*database).is_some_and(|it| it.skips_file_syncs()),
            Kind::Wal(database) => logged(*database).is_some_and(|it| it.skips_wal_sync()),
            _ => false,
        };
        if is_skipped { code::OK } else { pass!(file, sync, flags) }
    }
}

unsafe extern "C" fn size(file: *mut RawFile, size: *mut i64) -> c_int {
    match unsafe { logged(file) }.filter(|connection| connection.has_overlay()) {
        Some(connection) => run(connection, |it| it.size().map(|found| unsafe { size.write(found as i64) })),
        None => unsafe { pass!(file, size, size) },
    }
}

unsafe extern "C" fn lock(file: *mut RawFile, level: c_int) -> c_int {
    let allowed = match unsafe { &mut opened(file).kind } {
        Kind::Logged(connection) if level == Lock::Shared as c_int => {
            return attempt(connection, |it| Ok(if it.lock_to_read()? { code::OK } else { code::BUSY }));
        }
        Kind::Logged(connection) => run(connection, |it| it.check_may_write()),
        Kind::Unlogged { name, connection } if level == Lock::Reserved as c_int => unsafe {
            let is_allowed = !connection.is_null() && sqlite::is_vacuum_target(**connection, *name);
            if is_allowed { code::OK } else { refuse_unlogged(&CStr::from_ptr(*name).to_string_lossy()) }
        },
        _ => code::OK,
    };
    if allowed == code::OK { unsafe { pass!(file, lock, level) } } else { allowed }
}

unsafe extern "C" fn unlock(file: *mut RawFile, level: c_int) -> c_int {
    unsafe {
        logged(file).into_iter().for_each(Connection::end_transaction);
        pass!(file, unlock, level)
    }
}

unsafe extern "C" fn control(file: *mut RawFile, operation: c_int, argument: *mut c_void) -> c_int {
    match (unsafe { &mut opened(file).kind }, operation) {
        (Kind::Logged(connection), SYNC) => run(connection, |it| it.commit_overlay(!argument.is_null())),
        (Kind::Logged(connection), COMMIT_PHASE_TWO) => run(connection, Connection::finish_commit),
        (Kind::Logged(connection), PRAGMA) => attempt(connection, |it| Ok(unsafe { pragma(it, argument.cast()) })),
        // These would change the file's size behind the overlay.
        (Kind::Logged(_), CHUNK_SIZE) => code::OK,
        (Kind::Logged(connection), SIZE_HINT) if !connection.is_in_wal_mode() => code::OK,
        (Kind::Logged(_), VFS_NAME) => {
            unsafe { argument.cast::<*mut c_char>().write(sqlite::allocate("btrlog")) };
            code::OK
        }
        (Kind::Unlogged { connection, .. }, CONNECTION) => {
            *connection = argument.cast();
            code::OK
        }
        _ => unsafe { pass!(file, control, operation, argument) },
    }
}

/// `texts` has room for the result, and then the pragma's name and value.
unsafe fn pragma(connection: &mut Connection, texts: *mut *mut c_char) -> c_int {
    let text = |index| unsafe { texts.add(index).read().as_ref().map(|it| CStr::from_ptr(it).to_string_lossy()) };
    let (text, outcome) = match connection.pragma(&text(1).unwrap_or_default(), text(2).as_deref()) {
        Ok(None) => return code::NOTFOUND,
        Ok(Some(value)) => (value, code::OK),
        Err(error) => (format!("btrlog: {error}"), code::ERROR),
    };
    unsafe { texts.write(sqlite::allocate(&text)) };
    outcome
}

unsafe extern "C" fn check_reserved(file: *mut RawFile, is_reserved: *mut c_int) -> c_int {
    unsafe { pass!(file, check_reserved, is_reserved) }
}

unsafe extern "C" fn sector_size(file: *mut RawFile) -> c_int {
    unsafe { pass!(file, sector_size) }
}

unsafe extern "C" fn characteristics(file: *mut RawFile) -> c_int {
    unsafe { pass!(file, characteristics) & !ATOMIC_WRITES | POWERSAFE_OVERWRITE }
}

unsafe extern "C" fn shm_map(
    file: *mut RawFile,
    region: c_int,
    size: c_int,
    extends: c_int,
    at: *mut *mut c_void,
) -> c_int {
    unsafe {
        let outcome = pass!(file, shm_map, region, size, extends, at);
        if let Some(connection) = logged(file).filter(|_| region == 0 && outcome == code::OK) {
            connection.set_index(WalIndex::at(*at));
        }
        outcome
    }
}

unsafe extern "C" fn shm_lock(file: *mut RawFile, slot: c_int, count: c_int, flags: c_int) -> c_int {
    let is_write_lock = slot == WRITE_LOCK && flags & SHM_EXCLUSIVE != 0;
    let is_read_lock = slot >= FIRST_READ_LOCK && flags & SHM_EXCLUSIVE == 0;
    let Opened { kind, file: real } = unsafe { opened(file) };
    let pass = |flags| unsafe { (real.methods().shm_lock)(real.raw(), slot, count, flags) };
    let connection = match kind {
        Kind::Logged(connection) if is_write_lock || is_read_lock => connection,
        _ => return pass(flags),
    };
    if flags & SHM_UNLOCK != 0 {
        if is_write_lock {
            connection.end_write()
        } else {
            connection.end_read()
        }
        return pass(flags);
    }
    match pass(flags) {
        code::OK => {}
        failure => return failure,
    }
    let outcome = run(connection, |it| if is_write_lock { it.begin_write() } else { it.begin_read() });
    if outcome != code::OK {
        pass(flags & !SHM_LOCK | SHM_UNLOCK);
    }
    outcome
}

unsafe extern "C" fn shm_barrier(file: *mut RawFile) {
    unsafe { pass!(file, shm_barrier) }
}

unsafe extern "C" fn shm_unmap(file: *mut RawFile, deletes: c_int) -> c_int {
    if let Some(connection) = unsafe { logged(file) } {
        if deletes != 0 {
            connection.note_last_checkpoint();
        }
        connection.set_index(None);
    }
    unsafe { pass!(file, shm_unmap, deletes) }
}

unsafe extern "C" fn fetch(file: *mut RawFile, offset: i64, length: c_int, at: *mut *mut c_void) -> c_int {
    unsafe {
        // SQLite then reads the page instead.
        if logged(file).is_some_and(|connection| connection.has_overlay()) {
            at.write(null_mut());
            return code::OK;
        }
        pass!(file, fetch, offset, length, at)
    }
}

unsafe extern "C" fn unfetch(file: *mut RawFile, offset: i64, at: *mut c_void) -> c_int {
    unsafe { pass!(file, unfetch, offset, at) }
}
