//! Stock SQLite, with every commit in a btrlog log before it returns.
//!
//! Other languages load this crate's shared library as an extension. A Rust program that links SQLite, as `rusqlite`
//! does, calls [`register`] instead. Either way, a database is then opened with `vfs=btrlog` and its log's name:
//!
//! ```
//! # let (cluster, home) = (btrlog::testing::Cluster::with_nodes(0)?, tempfile::tempdir()?);
//! # std::env::set_current_dir(&home)?;
//! # let store = cluster.store();
//! btrlog_sqlite::register()?;
//! let db = rusqlite::Connection::open(format!("file:app.db?vfs=btrlog&log=app&store={store}"))?;
//! db.execute_batch("PRAGMA journal_mode = WAL; CREATE TABLE orders (item); INSERT INTO orders VALUES ('tea')")?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! `docs/using/sqlite.md` is the manual, and `docs/understanding/sqlite-design.md` says how it works.

#![warn(missing_docs)]

mod connection;
mod database;
#[allow(missing_docs)]
mod error;
mod history;
mod image;
#[doc(hidden)]
pub mod internal;
mod local;
mod owner;
mod recovery;
mod report;
mod settings;
mod site;
mod sqlite;
mod vfs;

use std::ffi::{c_char, c_int, c_void};
use std::io;

pub use report::last_error;

/// Gives the SQLite that is linked into this program the VFS `btrlog`. It may be called again.
///
/// It fails if that SQLite is older than 3.34, or was built without threads or extensions.
// Inlining leaves it out of the shared library, which must not name any of SQLite's symbols.
#[inline]
#[allow(unsafe_code)]
pub fn register() -> io::Result<()> {
    type Entry = unsafe extern "C" fn(*mut c_void, *mut *mut c_char, *const c_void) -> c_int;
    unsafe extern "C" {
        fn sqlite3_auto_extension(entry: Entry) -> c_int;
        fn sqlite3_cancel_auto_extension(entry: Entry) -> c_int;
        fn sqlite3_open(name: *const c_char, connection: *mut *mut c_void) -> c_int;
        fn sqlite3_close(connection: *mut c_void) -> c_int;
    }
    static ALONE: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let (_alone, mut connection) = (ALONE.lock(), std::ptr::null_mut());
    // SAFETY: the connection is this function's own. SQLite hands out its routines only to a connection's extensions.
    let outcome = unsafe {
        let outcome = sqlite3_auto_extension(vfs::init) | sqlite3_open(c":memory:".as_ptr(), &mut connection);
        sqlite3_cancel_auto_extension(vfs::init);
        sqlite3_close(connection);
        outcome
    };
    match outcome {
        error::code::OK => Ok(()),
        _ => Err(io::Error::other(last_error().unwrap_or_else(|| format!("SQLite has failed with code {outcome}")))),
    }
}
