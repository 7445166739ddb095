//! The C types of SQLite's VFS interface, which never change.
//!
//! `libsqlite3-sys` has them too. But it either links SQLite or is built for an extension, and that choice would be
//! forced on the whole of a user's program.

use std::ffi::{c_char, c_int, c_void};

pub const OPEN_READONLY: c_int = 0x1;
pub const OPEN_READWRITE: c_int = 0x2;
pub const OPEN_CREATE: c_int = 0x4;
pub const OPEN_MAIN_DB: c_int = 0x100;
pub const OPEN_MAIN_JOURNAL: c_int = 0x800;
pub const OPEN_PRIVATECACHE: c_int = 0x4_0000;
pub const OPEN_WAL: c_int = 0x8_0000;

pub const SHM_UNLOCK: c_int = 1;
pub const SHM_LOCK: c_int = 2;
pub const SHM_EXCLUSIVE: c_int = 8;

pub type Name = *const c_char;
type F = *mut RawFile;
/// A function that only SQLite and the underlying VFS call.
type Opaque = *const c_void;

#[repr(C)]
pub struct RawFile {
    pub methods: *const Methods,
}

/// `sqlite3_io_methods`, version 3.
#[repr(C)]
pub struct Methods {
    pub version: c_int,
    pub close: unsafe extern "C" fn(F) -> c_int,
    pub read: unsafe extern "C" fn(F, *mut u8, c_int, i64) -> c_int,
    pub write: unsafe extern "C" fn(F, *const u8, c_int, i64) -> c_int,
    pub truncate: unsafe extern "C" fn(F, i64) -> c_int,
    pub sync: unsafe extern "C" fn(F, c_int) -> c_int,
    pub size: unsafe extern "C" fn(F, *mut i64) -> c_int,
    pub lock: unsafe extern "C" fn(F, c_int) -> c_int,
    pub unlock: unsafe extern "C" fn(F, c_int) -> c_int,
    pub check_reserved: unsafe extern "C" fn(F, *mut c_int) -> c_int,
    pub control: unsafe extern "C" fn(F, c_int, *mut c_void) -> c_int,
    pub sector_size: unsafe extern "C" fn(F) -> c_int,
    pub characteristics: unsafe extern "C" fn(F) -> c_int,
    pub shm_map: unsafe extern "C" fn(F, c_int, c_int, c_int, *mut *mut c_void) -> c_int,
    pub shm_lock: unsafe extern "C" fn(F, c_int, c_int, c_int) -> c_int,
    pub shm_barrier: unsafe extern "C" fn(F),
    pub shm_unmap: unsafe extern "C" fn(F, c_int) -> c_int,
    pub fetch: unsafe extern "C" fn(F, i64, c_int, *mut *mut c_void) -> c_int,
    pub unfetch: unsafe extern "C" fn(F, i64, *mut c_void) -> c_int,
}

/// `sqlite3_vfs`, version 3.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Vfs {
    pub version: c_int,
    pub file_size: c_int,
    pub path_size_max: c_int,
    pub next: *mut Vfs,
    pub name: Name,
    pub data: *mut c_void,
    pub open: unsafe extern "C" fn(*mut Vfs, Name, F, c_int, *mut c_int) -> c_int,
    /// From `xDelete` to `xNextSystemCall`. Those of the VFS `unix` ignore which VFS they are called for.
    pub others: [Opaque; 15],
}
