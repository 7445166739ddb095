//! The handle of an open database.

mod copy;
mod open;
mod replica;

use std::fmt;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use crate::disk::Disk;
use crate::engine::{Engine, Fill, Workers};
use crate::keys::{Key, Scope};
use crate::redo::Batch;
use crate::span::{KeyRange, Span};
use crate::start::Start;
use crate::transaction::transact;
use crate::{
    Checked, Error, ErrorKind, Options, Range, ReadTransaction, Result, SnapshotInfo, Stats, Table, WriteTransaction,
};

/// An open database: an ordered map from bytes to bytes. Threads share it by reference, or in an `Arc`.
/// That map is the **unnamed table**, and there may be any number of [named ones](Db::table) beside it.
///
/// Each call on it is a transaction of its own. Dropping it is [`close`](Db::close) without the result.
///
/// On a log, a primary's reads are never stale. It answers from memory while its [lease](Options::lease) holds, and
/// otherwise asks the log first: then a read may fail as [`Fenced`](ErrorKind::Fenced) or
/// [`Unavailable`](ErrorKind::Unavailable).
pub struct Db {
    pub(crate) engine: Arc<Engine>,
    directory: PathBuf,
    /// Closing takes them, so that a drop after it does nothing.
    workers: Option<Workers>,
}

impl Db {
    /// [`Options::open`] with the default settings, and so a local redo log.
    pub fn open(directory: impl AsRef<Path>) -> Result<Db> {
        Options::default().open(directory)
    }

    fn start(disk: Arc<dyn Disk>, path: &Path, options: &Options, start: Start, fill: Option<Fill<'_>>) -> Result<Db> {
        let engine = Arc::new(Engine::start(disk, path, options, start, fill)?);
        let directory = path::absolute(path).unwrap_or_else(|_| path.into());
        Ok(Db { workers: Some(Workers::spawn(&engine)?), engine, directory })
    }

    /// The key's latest value.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        self.engine.get_latest(Key::unnamed(key.as_ref())?)
    }

    /// Sets a key's value, and commits. It never conflicts.
    #[doc(alias = "insert")]
    pub fn put(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<()> {
        self.engine.commit(Batch::of(Key::unnamed(key.as_ref())?, Some(value.as_ref()))?)
    }

    /// Removes a key if it is there, and commits. It never conflicts.
    #[doc(alias = "remove")]
    pub fn delete(&self, key: impl AsRef<[u8]>) -> Result<()> {
        self.engine.commit(Batch::of(Key::unnamed(key.as_ref())?, None)?)
    }

    /// Removes the keys in a range, and commits. It never conflicts, and takes about as long for many keys as for few.
    ///
    /// Their space comes back in the background, once the views from before it have ended.
    #[doc(alias("clear", "remove_range"))]
    pub fn delete_range(&self, range: impl KeyRange) -> Result<()> {
        Table::new(&self.engine, Scope::UNNAMED).delete_range(range)
    }

    /// [`delete_range`](Db::delete_range) for the keys that start with `prefix`.
    pub fn delete_prefix(&self, prefix: impl AsRef<[u8]>) -> Result<()> {
        self.delete_range(Span::prefix(prefix.as_ref()))
    }

    /// The entries in a range, such as `"a".."c"` or `..`, as they are now. It runs from either end.
    pub fn range(&self, range: impl KeyRange) -> Range<'_> {
        Range::new(self.engine.view().map(Arc::new), range.into_span(), None)
    }

    /// The entries whose keys start with `prefix`.
    pub fn prefix(&self, prefix: impl AsRef<[u8]>) -> Range<'_> {
        self.range(Span::prefix(prefix.as_ref()))
    }

    /// A map of its own, which is there for as long as it has a key. A name has 1 to 64 bytes, and no control character.
    ///
    /// ```
    /// # let directory = tempfile::tempdir().unwrap();
    /// # let db = btrlog_kv::Db::open(directory.path())?;
    /// db.table("stock")?.put("apples", "7")?;
    /// db.transact(|txn| {
    ///     let apples = txn.table("stock")?.get("apples")?.unwrap_or_default();
    ///     txn.table("sold")?.put("apples", apples)?;
    ///     txn.table("stock")?.delete("apples")
    /// })?;
    /// assert_eq!((db.tables()?, db.get("apples")?), (vec!["sold".to_owned()], None));
    /// # Ok::<(), btrlog_kv::Error>(())
    /// ```
    #[doc(alias("open_table", "column_family", "bucket"))]
    pub fn table(&self, name: &str) -> Result<Table<'_>> {
        Ok(Table::new(&self.engine, Scope::named(name)?))
    }

    /// The names of the tables that have a key, in order.
    #[doc(alias = "list_tables")]
    pub fn tables(&self) -> Result<Vec<String>> {
        self.begin_read()?.tables()
    }

    /// Removes all the keys of a table, as [`delete_range`](Db::delete_range) does.
    #[doc(alias = "delete_table")]
    pub fn drop_table(&self, name: &str) -> Result<()> {
        self.table(name)?.delete_range(..)
    }

    /// A view of the database as it is now, which blocks nobody.
    #[doc(alias = "snapshot")]
    pub fn begin_read(&self) -> Result<ReadTransaction<'_>> {
        self.engine.view().map(ReadTransaction::new)
    }

    /// Any number may be open at once. [`transact`](Db::transact) also deals with conflicts.
    pub fn begin_write(&self) -> Result<WriteTransaction<'_>> {
        Ok(WriteTransaction::new(&self.engine, self.engine.view()?))
    }

    /// Runs `body` in a transaction, and commits unless it fails. After a [`Conflict`](ErrorKind::Conflict) it
    /// begins again, up to 100 times; from the ninth attempt on, other commits wait for it.
    ///
    /// `body` should have no effect outside the transaction, since a repeat may read commits that are not durable yet.
    /// They are by the time this returns.
    ///
    /// To give up with an error of your own, use [`try_transact`](Db::try_transact). A `body` that writes and then
    /// returns `Ok(Err(…))` commits nothing, and the call fails as [`Invalid`](ErrorKind::Invalid).
    pub fn transact<T>(&self, body: impl FnMut(&mut WriteTransaction<'_>) -> Result<T>) -> Result<T> {
        transact(&self.engine, body, |error, _| error.kind() == ErrorKind::Conflict)
    }

    /// Like [`transact`](Db::transact), but `body` may fail with the application's own error. Then nothing is committed.
    ///
    /// ```
    /// # let directory = tempfile::tempdir().unwrap();
    /// # let db = btrlog_kv::Db::open(directory.path())?;
    /// let sold: Result<(), Box<dyn std::error::Error>> = db.try_transact(|txn| {
    ///     txn.put("orders/17", "pears")?;
    ///     let pears = txn.get("stock/pears")?.ok_or("out of stock")?;
    ///     Ok(txn.put("sold/pears", pears)?)
    /// });
    /// assert_eq!(sold.unwrap_err().to_string(), "out of stock");
    /// assert_eq!(db.get("orders/17")?, None);
    /// # Ok::<(), btrlog_kv::Error>(())
    /// ```
    #[doc(alias("abort", "rollback"))]
    pub fn try_transact<T, E: From<Error>>(
        &self,
        body: impl FnMut(&mut WriteTransaction<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        // `E` hides the kind, but a read has only this one way to conflict.
        transact(&self.engine, body, |_, view| view.is_too_old())
    }

    /// Makes every commit so far durable. With a log, it also proves that this was still the primary.
    pub fn sync(&self) -> Result<()> {
        self.engine.sync()
    }

    /// Writes every changed page, so that recovery has nothing to replay. It also happens by itself.
    pub fn checkpoint(&self) -> Result<()> {
        self.engine.checkpoint().map(drop)
    }

    /// Takes a checkpoint, reads all of it back from the disk, and verifies every checksum and the tree's structure.
    /// Commits go on until the next checkpoint is overdue.
    pub fn check(&self) -> Result<Checked> {
        self.engine.check()
    }

    /// Gives all the space back to the file system that it can. The packed layout gives most of it back by itself. In the
    /// sparse one, writing there again is slower.
    pub fn shrink(&self) -> Result<()> {
        self.engine.collect_all()?;
        self.engine.shrink()
    }

    /// Uploads a snapshot to the log's store while commits go on. Then it removes the older ones and trims the log,
    /// but for what [`Options::retain`] keeps.
    #[doc(alias = "backup")]
    pub fn upload_snapshot(&self) -> Result<SnapshotInfo> {
        self.engine.upload_snapshot()
    }

    /// Sizes and counts.
    pub fn stats(&self) -> Stats {
        self.engine.stats()
    }

    /// Closes the log, so that a standby takes over at once. Then it takes a checkpoint, and unlocks the directory.
    pub fn close(mut self) -> Result<()> {
        self.finish()
    }

    fn finish(&mut self) -> Result<()> {
        self.workers.take().map_or(Ok(()), |workers| self.engine.close(workers))
    }
}

impl Drop for Db {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}

impl fmt::Debug for Db {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Db").field("stats", &self.stats()).finish_non_exhaustive()
    }
}
