//! Read and write transactions, and the loop that repeats one after a conflict.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::{any, fmt, mem};

use crate::engine::Engine;
use crate::keys::{Key, Scope};
use crate::span::{KeyRange, Span};
use crate::table::{self, ReadTable, WriteTable};
use crate::tree::View;
use crate::workspace::Workspace;
use crate::{Error, ErrorKind, Range, Result};

/// After so many conflicts, a transaction has the other commits wait for it.
const ATTEMPTS_UNPROTECTED: usize = 8;
const ATTEMPTS_MAX: usize = 100;

/// The database as it was at one moment.
///
/// While it is open, the values that others overwrite are kept for it: in memory, and then on the disk, up to
/// [`Options::history_disk_size`](crate::Options::history_disk_size).
#[derive(Debug)]
pub struct ReadTransaction<'db>(Arc<View<'db>>);

impl<'db> ReadTransaction<'db> {
    pub(crate) fn new(view: View<'db>) -> ReadTransaction<'db> {
        ReadTransaction(Arc::new(view))
    }

    /// The key's value.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        self.0.get(Key::unnamed(key.as_ref())?)
    }

    /// See [`Db::range`](crate::Db::range).
    pub fn range(&self, range: impl KeyRange) -> Range<'db> {
        Range::new(Ok(self.0.clone()), range.into_span(), None)
    }

    /// The entries whose keys start with `prefix`.
    pub fn prefix(&self, prefix: impl AsRef<[u8]>) -> Range<'db> {
        self.range(Span::prefix(prefix.as_ref()))
    }

    /// A named table, at the same moment.
    pub fn table(&self, name: &str) -> Result<ReadTable<'db>> {
        Ok(ReadTable { view: self.0.clone(), workspace: None, scope: Scope::named(name)? })
    }

    /// The names of the tables that have a key, in order.
    pub fn tables(&self) -> Result<Vec<String>> {
        table::names(&self.0, None)
    }
}

/// Reads a view with its own writes on top, and commits them all or none. Dropping it discards them.
///
/// It takes no locks. Its commit fails with [`Conflict`](ErrorKind::Conflict) if another has changed anything that it
/// read, ranges included, so transactions are serializable.
#[must_use = "nothing is written without a commit"]
pub struct WriteTransaction<'db> {
    engine: &'db Engine,
    view: Arc<View<'db>>,
    workspace: Workspace,
}

impl<'db> WriteTransaction<'db> {
    pub(crate) fn new(engine: &'db Engine, view: View<'db>) -> WriteTransaction<'db> {
        WriteTransaction { engine, view: Arc::new(view), workspace: Workspace::default() }
    }

    /// The key's value.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        table::get(&self.view, Some(&self.workspace), Key::unnamed(key.as_ref())?)
    }

    /// See [`Db::range`](crate::Db::range). Only the part that is iterated over counts as read.
    pub fn range(&self, range: impl KeyRange) -> Range<'_> {
        Range::new(Ok(self.view.clone()), range.into_span(), Some(&self.workspace))
    }

    /// The entries whose keys start with `prefix`.
    pub fn prefix(&self, prefix: impl AsRef<[u8]>) -> Range<'_> {
        self.range(Span::prefix(prefix.as_ref()))
    }

    /// Sets a key's value. If it is refused, the transaction is as it was.
    #[doc(alias = "insert")]
    pub fn put(&mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<()> {
        self.workspace.write(Key::unnamed(key.as_ref())?, Some(value.as_ref()))
    }

    /// Removes a key, if it is there.
    #[doc(alias = "remove")]
    pub fn delete(&mut self, key: impl AsRef<[u8]>) -> Result<()> {
        self.workspace.write(Key::unnamed(key.as_ref())?, None)
    }

    /// Removes the keys that a range has at the commit, but for those that this transaction puts later. It is no read,
    /// and counts as one key toward the transaction's size.
    pub fn delete_range(&mut self, range: impl KeyRange) -> Result<()> {
        self.workspace.clear(range.into_span())
    }

    /// [`delete_range`](WriteTransaction::delete_range) for the keys that start with `prefix`.
    pub fn delete_prefix(&mut self, prefix: impl AsRef<[u8]>) -> Result<()> {
        self.delete_range(Span::prefix(prefix.as_ref()))
    }

    /// A named table, to read and write within this transaction. It costs next to nothing, so ask again for each use.
    pub fn table(&mut self, name: &str) -> Result<WriteTable<'_>> {
        Ok(WriteTable { view: &self.view, workspace: &mut self.workspace, scope: Scope::named(name)? })
    }

    /// Like [`table`](WriteTransaction::table), but only to read, so that several can be in use at once.
    pub fn read_table(&self, name: &str) -> Result<ReadTable<'_>> {
        Ok(ReadTable { view: self.view.clone(), workspace: Some(&self.workspace), scope: Scope::named(name)? })
    }

    /// The names of the tables that have a key, in order. It counts as a read of the first key of each.
    pub fn tables(&self) -> Result<Vec<String>> {
        table::names(&self.view, Some(&self.workspace))
    }

    /// Commits, together with whatever other threads are committing.
    pub fn commit(self) -> Result<()> {
        let engine = self.engine;
        match self.enqueue() {
            Ok(version) => version.map_or(Ok(()), |version| engine.finish_commit(version)),
            // An attempt that began sooner would see the same past, and fail again.
            Err(error) if error.kind() == ErrorKind::Conflict => engine.await_visible().and(Err(error)),
            Err(error) => Err(error),
        }
    }

    /// Returns the commit's version, or `None` if it has only read: then it is serialized at its view.
    fn enqueue(self) -> Result<Option<u64>> {
        if self.workspace.change_count() == 0 {
            return Ok(None);
        }
        let (batch, reads) = self.workspace.finish();
        self.engine.enqueue(batch, (!reads.is_empty()).then_some((self.view.version, &reads))).map(Some)
    }
}

/// See [`Db::try_transact`](crate::Db::try_transact). `is_conflict` recognises one among the body's errors.
pub(crate) fn transact<T, E: From<Error>>(
    engine: &Engine,
    mut body: impl FnMut(&mut WriteTransaction<'_>) -> Result<T, E>,
    is_conflict: impl Fn(&E, &View<'_>) -> bool,
) -> Result<T, E> {
    let mut attempts = 0;
    loop {
        let priority = (attempts >= ATTEMPTS_UNPROTECTED).then(|| engine.take_priority());
        // While others keep writing a key, its durable value is always out of date.
        let view = if attempts == 0 { engine.view() } else { engine.speculative_view() };
        let mut transaction = WriteTransaction::new(engine, view?);
        let (outcome, should_repeat) = match body(&mut transaction) {
            Ok(output) if is_err(&output) && transaction.workspace.change_count() > 0 => {
                (Err(ambiguous().into()), false)
            }
            Ok(output) => match transaction.enqueue() {
                Ok(Some(version)) => {
                    drop(priority);
                    engine.finish_commit(version)?;
                    return Ok(output);
                }
                Ok(None) => (Ok(output), false),
                Err(error) => {
                    let is_conflict = error.kind() == ErrorKind::Conflict;
                    (Err(error.into()), is_conflict)
                }
            },
            Err(error) => {
                let should_repeat = is_conflict(&error, &transaction.view);
                (Err(error), should_repeat)
            }
        };
        drop(priority);
        attempts += 1;
        if should_repeat && attempts < ATTEMPTS_MAX {
            continue;
        }
        // An error, too, may tell of what a repeat has read.
        if attempts > 1 {
            engine.await_visible()?;
        }
        return outcome;
    }
}

/// Whether `output` is the `Err` of a `Result`. No bound can ask that without ruling out other types, hence the name.
fn is_err<T>(output: &T) -> bool {
    let err = Err::<(), ()>(());
    let result = any::type_name_of_val(&err).split_inclusive('<').next().unwrap_or_default();
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    any::type_name::<T>().starts_with(result)
        && hasher.hash_one(mem::discriminant(output)) == hasher.hash_one(mem::discriminant(&err))
}

/// To commit may keep half of a transaction, and to roll back in silence may lose what was meant to stay.
#[cold]
fn ambiguous() -> Error {
    ErrorKind::Invalid.because(
        "the transaction has written and then returned `Ok(Err(…))`, so nothing was committed: to end it with an error \
         of your own, return `Err(…)` from `Db::try_transact`; to commit, return something other than a `Result`",
    )
}

impl fmt::Debug for WriteTransaction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WriteTransaction").field("writes", &self.workspace.change_count()).finish_non_exhaustive()
    }
}
