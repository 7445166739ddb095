//! An embedded, ordered, transactional key-value engine: a B⁻-tree that writes less than an LSM-tree, on any
//! disk. It commits to a local file, or to a [`btrlog`] log, which replicas follow and take over by themselves.
//!
//! ```
//! # let directory = tempfile::tempdir().unwrap();
//! let db = btrlog_kv::Db::open(directory.path())?;
//! db.put("stock/apples", "7")?;
//!
//! // Atomic and serializable. After a conflict, the closure runs again. After an error, nothing is committed.
//! db.try_transact(|txn| -> Result<(), Box<dyn std::error::Error>> {
//!     let apples = txn.get("stock/apples")?.ok_or("out of stock")?;
//!     txn.put("sold/apples", apples)?;
//!     Ok(txn.delete("stock/apples")?)
//! })?;
//!
//! let last = db.range("sold/"..).next_back().expect("one entry")?;
//! assert_eq!((last.key(), last.value()), (&b"sold/apples"[..], &b"7"[..]));
//! db.close()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Every call blocks, so do not make them from async code.

#![warn(missing_docs)]

// The modules form layers, which `docs/understanding/kv-design.md` lists.
mod cache;
mod changes;
mod codec;
mod db;
mod disk;
mod engine;
mod error;
mod history;
#[doc(hidden)]
pub mod internal;
mod keys;
mod options;
mod page;
mod range;
mod redo;
mod remote;
mod reports;
mod span;
mod start;
mod storage;
mod table;
mod transaction;
mod tree;
mod workspace;

pub use changes::{Change, Changes, Commit};
pub use db::Db;
pub use error::{Error, ErrorKind, Result};
pub use options::{Durability, Layout, Options, Policy, Release};
pub use range::{Entry, Keys, Range};
pub use remote::Point;
pub use reports::{Checked, SnapshotInfo, Stats};
pub use span::KeyRange;
pub use table::{ReadTable, Table, WriteTable};
pub use transaction::{ReadTransaction, WriteTransaction};

/// The longest key, in bytes.
pub const KEY_SIZE_MAX: usize = 1024;
/// The longest name of a table, in bytes.
pub const TABLE_NAME_SIZE_MAX: usize = 64;
/// The longest value, in bytes.
pub const VALUE_SIZE_MAX: usize = 64 << 20;
/// The most that a transaction may hold: its keys and values, the keys that it has read, and 64 bytes for each.
pub const TRANSACTION_SIZE_MAX: usize = 256 << 20;
