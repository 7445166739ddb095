//! What a database says about itself.

use crate::Layout;

/// From [`Db::stats`](crate::Db::stats). Counts start when the database is opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// How pages are stored.
    pub layout: Layout,
    /// The size of a page, in bytes.
    pub page_size: usize,
    /// Pages that hold something, or have until lately.
    pub pages_used: u64,
    /// Pages that the file has room for besides.
    pub pages_free: u64,
    /// The memory that the cache has taken so far.
    pub cache_bytes: usize,
    /// The memory that old values take.
    pub history_bytes: usize,
    /// The disk space that old values take, once they have left the memory.
    pub history_disk_bytes: u64,
    /// Cache misses.
    pub pages_read: u64,
    /// Pages that were written whole.
    pub bases_written: u64,
    /// Pages of which only the changes were written.
    pub deltas_written: u64,
    /// Segments of the packed layout whose live records were moved, to gain the rest.
    pub segments_cleaned: u64,
    /// Transactions that wrote something.
    pub commits: u64,
    /// Groups of commits that went to the redo log.
    pub log_syncs: u64,
    /// Checkpoints that have finished.
    pub checkpoints: u64,
    /// Snapshots that a replica has loaded, because it was new or the log had been trimmed past it.
    pub snapshots_loaded: u64,
}

/// What [`Db::check`](crate::Db::check) found to be sound.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checked {
    /// The number of keys, in all tables.
    pub entries: u64,
    /// The number of named tables.
    pub tables: u64,
    /// The size of all keys and values.
    pub bytes: u64,
    /// The pages that hold them, and those of deleted ranges that have not been freed yet.
    pub pages: u64,
    /// The levels of the deepest tree.
    pub depth: usize,
}

/// The newest snapshot in the store, from [`Db::upload_snapshot`](crate::Db::upload_snapshot).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SnapshotInfo {
    /// A restore needs only the log's records after this one.
    pub lsn: btrlog::Lsn,
    /// The number of keys, in all tables.
    pub entries: u64,
    /// The number of objects.
    pub objects: u64,
    /// The size of all objects, which are compressed.
    pub bytes: u64,
}
