//! The VFS `btrlog`, and the extension's entry points.

#![allow(unsafe_code)]

mod methods;

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::ptr::{null, null_mut};
use std::rc::Rc;
use std::sync::atomic::{AtomicPtr, Ordering};

use methods::{Kind, METHODS, Opened, Slot};

use crate::connection::Connection;
use crate::database::Database;
use crate::error::{Error, Result, code};
use crate::local::Sidecar;
use crate::report::report;
use crate::settings::{self, Role, Settings};
use crate::sqlite::abi::{self, Name, RawFile, Vfs};
use crate::sqlite::{self, File};

/// What SQLite calls for `.load libbtrlog_sqlite`.
///
/// # Safety
///
/// Only SQLite may call it.
#[unsafe(no_mangle)]
unsafe extern "C" fn sqlite3_btrlogsqlite_init(
    _: *mut c_void,
    message: *mut *mut c_char,
    routines: *const c_void,
) -> c_int {
    // SAFETY: these are SQLite's arguments. The library must stay, since the VFS outlives the connection that loads it.
    unsafe { if init(null_mut(), message, routines) == code::OK { code::OK_LOAD_PERMANENTLY } else { code::ERROR } }
}

/// Registers the VFS. SQLite takes this as an automatic extension.
///
/// # Safety
///
/// Only SQLite may call it.
pub unsafe extern "C" fn init(_: *mut c_void, message: *mut *mut c_char, routines: *const c_void) -> c_int {
    static REGISTERED: AtomicPtr<Vfs> = AtomicPtr::new(null_mut());
    // SAFETY: these are SQLite's arguments, and the VFS is never freed. Registering it again changes nothing.
    unsafe {
        let unix = match sqlite::connect(routines) {
            Ok(unix) => unix,
            Err(error) => {
                report(Path::new("the extension"), &error);
                message.as_mut().into_iter().for_each(|message| *message = sqlite::allocate(&error.message));
                return code::ERROR;
            }
        };
        if REGISTERED.load(Ordering::Acquire).is_null() {
            let file_size = unix.file_size.max(size_of::<Slot>() as c_int);
            let vfs =
                Box::into_raw(Box::new(Vfs { file_size, next: null_mut(), name: c"btrlog".as_ptr(), open, ..unix }));
            let _ = REGISTERED.compare_exchange(null_mut(), vfs, Ordering::AcqRel, Ordering::Acquire);
        }
        sqlite::register(REGISTERED.load(Ordering::Acquire))
    }
}

/// Copies up to `size` bytes of [`last_error`](crate::last_error) to `buffer`, and returns how many.
///
/// # Safety
///
/// `buffer` must have room for `size` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn btrlog_sqlite_last_error(buffer: *mut u8, size: usize) -> usize {
    let message = crate::report::last_error().unwrap_or_default();
    // SAFETY: the caller's promise.
    unsafe { buffer.copy_from(message.as_ptr(), size.min(message.len())) };
    size.min(message.len())
}

unsafe extern "C" fn open(
    _: *mut Vfs,
    name: Name,
    slot: *mut RawFile,
    flags: c_int,
    opened_flags: *mut c_int,
) -> c_int {
    // SAFETY: these are the arguments of `xOpen`. The slot has room for either VFS's file.
    unsafe {
        (*slot).methods = null();
        // Temporary files and databases are not logged.
        if name.is_null() || flags & (abi::OPEN_MAIN_DB | abi::OPEN_MAIN_JOURNAL | abi::OPEN_WAL) == 0 {
            return ((*sqlite::unix()).open)(sqlite::unix(), name, slot, flags, opened_flags);
        }
        let text = CStr::from_ptr(name);
        let path = Path::new(OsStr::from_bytes(text.to_bytes()));
        let opened = catch_unwind(AssertUnwindSafe(|| match flags & abi::OPEN_MAIN_DB {
            0 => open_journal(name, path, flags, opened_flags),
            _ => open_database(text, path, flags, opened_flags),
        }));
        match opened.unwrap_or(Err(code::CANTOPEN)) {
            Ok(opened) => {
                slot.cast::<Slot>().write(Slot { methods: &METHODS, opened: Box::into_raw(Box::new(opened)) });
                code::OK
            }
            Err(failure) => failure,
        }
    }
}

fn refuse(path: &Path, error: Error) -> c_int {
    Some(report(path, &error)).filter(|it| *it == code::BUSY).unwrap_or(code::CANTOPEN)
}

/// # Safety
///
/// The arguments must be those of `xOpen` for a database.
unsafe fn open_database(name: &CStr, path: &Path, flags: c_int, opened_flags: *mut c_int) -> Result<Opened, c_int> {
    let text = |text: &CStr| text.to_str().map(String::from).map_err(|_| Error::invalid("its URI is not UTF-8"));
    // SAFETY: the caller's promise.
    let parameters = unsafe { sqlite::parameters(name) }.into_iter().map(|(key, value)| Ok((text(key)?, text(value)?)));
    let parameters = parameters.collect::<Result<Vec<_>>>().map_err(|error| refuse(path, error))?;
    // SAFETY: likewise.
    let open_file = |flags| unsafe { File::open_raw(name.as_ptr(), flags, opened_flags) }.map(Rc::new);
    if !settings::is_addressed(&parameters) && !Sidecar::of(path).directory.exists() {
        return Ok(Opened {
            file: open_file(flags)?,
            kind: Kind::Unlogged { name: name.as_ptr(), connection: null_mut() },
        });
    }
    let settings =
        sqlite::check_mutexes().and_then(|()| Settings::parse(&parameters)).map_err(|error| refuse(path, error))?;
    let database =
        Database::open(path, &settings, flags & abi::OPEN_CREATE != 0).map_err(|error| refuse(path, error))?;
    let read_only = flags & !abi::OPEN_READWRITE | abi::OPEN_READONLY;
    let file = open_file(if settings.role == Role::Replica { read_only } else { flags } & !abi::OPEN_CREATE)?;
    Ok(Opened { kind: Kind::Logged(Connection::new(database, file.clone(), &settings)), file })
}

/// # Safety
///
/// The arguments must be those of `xOpen` for a journal or a write-ahead log.
unsafe fn open_journal(name: Name, path: &Path, flags: c_int, opened_flags: *mut c_int) -> Result<Opened, c_int> {
    // SAFETY: the caller's promise. A database outlives its journals, and the methods show that its slot is ours.
    unsafe {
        let database = sqlite::database_of(name);
        if !std::ptr::eq((*database).methods, &METHODS) {
            return Err(refuse(path, Error::invalid("another VFS lies on top of btrlog: use only one of them")));
        }
        let file = Rc::new(File::open_raw(name, flags, opened_flags)?);
        let kind = match &mut (*(*database.cast::<Slot>()).opened).kind {
            Kind::Logged(connection) if flags & abi::OPEN_WAL != 0 => {
                connection.set_wal_open(true);
                Kind::Wal(database)
            }
            Kind::Logged(_) => Kind::Journal(database),
            _ if flags & abi::OPEN_WAL != 0 => Kind::UnloggedWal,
            _ => Kind::Other,
        };
        Ok(Opened { file, kind })
    }
}
