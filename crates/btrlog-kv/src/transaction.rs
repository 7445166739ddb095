//! Transactions.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::{any, fmt, mem};

use parking_lot::Mutex;

use crate::engine::{Engine, View};
use crate::range::{KeyRange, Span};
use crate::redo::{Batch, check_key, check_value};
use crate::{Error, ErrorKind, Range, Result, TRANSACTION_SIZE_MAX};

/// What a key costs besides its bytes.
const ENTRY_OVERHEAD: usize = 64;
/// After so many conflicts, a transaction has the other commits wait for it.
const ATTEMPTS_UNPROTECTED: usize = 8;
const ATTEMPTS_MAX: usize = 100;

/// The database as it was at one moment.
///
/// While it is open, the values that others overwrite are kept in memory, up to
/// [`Options::history_size`](crate::Options::history_size).
#[derive(Debug)]
pub struct ReadTransaction<'db>(Arc<View<'db>>);

impl<'db> ReadTransaction<'db> {
    pub(crate) fn new(view: View<'db>) -> ReadTransaction<'db> {
        ReadTransaction(Arc::new(view))
    }

    /// The key's value.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        self.0.get(key.as_ref())
    }

    /// See [`Db::range`](crate::Db::range).
    pub fn range(&self, range: impl KeyRange) -> Range<'db> {
        Range::new(Ok(self.0.clone()), range.into_span(), None)
    }

    /// The entries whose keys start with `prefix`.
    pub fn prefix(&self, prefix: impl AsRef<[u8]>) -> Range<'db> {
        self.range(Span::prefix(prefix.as_ref()))
    }
}

/// Reads a view with its own writes on top, and commits them all or none. Dropping it discards them.
///
/// It takes no locks. Its commit fails with [`Conflict`](ErrorKind::Conflict) if another has changed anything that it
/// read, ranges included, so transactions are serializable.
#[must_use = "nothing is written without a commit"]
pub struct WriteTransaction<'db> {
    view: Arc<View<'db>>,
    work: Work,
}

/// What a transaction has done so far.
#[derive(Default)]
pub(crate) struct Work {
    pub writes: BTreeMap<Vec<u8>, Option<Vec<u8>>>,
    pub reads: Mutex<Reads>,
}

#[derive(Default)]
pub(crate) struct Reads {
    pub keys: BTreeSet<Vec<u8>>,
    pub spans: Vec<Span>,
    /// Of the writes too.
    size: usize,
}

impl Reads {
    fn resize(&mut self, removed: usize, added: usize) -> Result<()> {
        let size = self.size - removed + added;
        if size > TRANSACTION_SIZE_MAX {
            let limit = TRANSACTION_SIZE_MAX >> 20;
            return Err(ErrorKind::Invalid.because(format!("a transaction holds at most {limit} MiB: split it up")));
        }
        self.size = size;
        Ok(())
    }

    /// Returns its place in `spans`.
    pub fn add_span(&mut self, span: Span) -> Result<usize> {
        self.resize(0, span.start.len() + span.end.as_ref().map_or(0, Vec::len) + ENTRY_OVERHEAD)?;
        self.spans.push(span);
        Ok(self.spans.len() - 1)
    }
}

impl<'db> WriteTransaction<'db> {
    pub(crate) fn new(view: View<'db>) -> WriteTransaction<'db> {
        WriteTransaction { view: Arc::new(view), work: Work::default() }
    }

    /// The key's value.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        let key = key.as_ref();
        if let Some(written) = self.work.writes.get(key) {
            return Ok(written.clone());
        }
        let value = self.view.get(key)?;
        let mut reads = self.work.reads.lock();
        if !reads.keys.contains(key) {
            reads.resize(0, key.len() + ENTRY_OVERHEAD)?;
            reads.keys.insert(key.to_vec());
        }
        Ok(value)
    }

    /// See [`Db::range`](crate::Db::range). Only the part that is iterated over counts as read.
    pub fn range(&self, range: impl KeyRange) -> Range<'_> {
        Range::new(Ok(self.view.clone()), range.into_span(), Some(&self.work))
    }

    /// The entries whose keys start with `prefix`.
    pub fn prefix(&self, prefix: impl AsRef<[u8]>) -> Range<'_> {
        self.range(Span::prefix(prefix.as_ref()))
    }

    /// Sets a key's value. If it is refused, the transaction is as it was.
    #[doc(alias = "insert")]
    pub fn put(&mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<()> {
        self.write(key.as_ref(), Some(value.as_ref()))
    }

    /// Removes a key, if it is there.
    #[doc(alias = "remove")]
    pub fn delete(&mut self, key: impl AsRef<[u8]>) -> Result<()> {
        self.write(key.as_ref(), None)
    }

    /// Commits, together with whatever other threads are committing.
    pub fn commit(self) -> Result<()> {
        let engine = self.view.engine;
        match self.enqueue() {
            Ok(version) => version.map_or(Ok(()), |version| engine.finish_commit(version)),
            // An attempt that began sooner would see the same past, and fail again.
            Err(error) if error.kind() == ErrorKind::Conflict => engine.await_visible().and(Err(error)),
            Err(error) => Err(error),
        }
    }

    /// Returns its version, or `None` if it has only read: then it is serialized at its view.
    fn enqueue(self) -> Result<Option<u64>> {
        let (Work { writes, reads }, View { engine, version }) = (self.work, &*self.view);
        if writes.is_empty() {
            return Ok(None);
        }
        let (mut batch, reads) = (Batch::default(), reads.into_inner());
        writes.into_iter().for_each(|(key, value)| batch.push(&key, value.as_deref()));
        let has_read = !reads.keys.is_empty() || !reads.spans.is_empty();
        engine.enqueue(batch, has_read.then_some((*version, &reads))).map(Some)
    }

    fn write(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        check_key(key)?;
        value.map_or(Ok(()), check_value)?;
        let size = |value: Option<&[u8]>| key.len() + value.map_or(0, <[u8]>::len) + ENTRY_OVERHEAD;
        let replaced = self.work.writes.get(key).map_or(0, |old| size(old.as_deref()));
        self.work.reads.get_mut().resize(replaced, size(value))?;
        self.work.writes.insert(key.to_vec(), value.map(<[u8]>::to_vec));
        Ok(())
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
        let gate = (attempts >= ATTEMPTS_UNPROTECTED).then(|| engine.close_gate());
        // While others keep writing a key, its durable value is always out of date.
        let view = if attempts == 0 { engine.view() } else { engine.speculative_view() };
        let mut transaction = WriteTransaction::new(view?);
        let (outcome, should_repeat) = match body(&mut transaction) {
            Ok(output) if is_err(&output) && !transaction.work.writes.is_empty() => (Err(ambiguous().into()), false),
            Ok(output) => match transaction.enqueue() {
                Ok(Some(version)) => {
                    drop(gate);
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
        drop(gate);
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
        f.debug_struct("WriteTransaction").field("writes", &self.work.writes.len()).finish_non_exhaustive()
    }
}
