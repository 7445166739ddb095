//! Transactions.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::engine::Snapshot;
use crate::range::{KeyRange, Span};
use crate::redo::{Batch, check_key, check_value};
use crate::{ErrorKind, Range, Result, TRANSACTION_SIZE_MAX};

/// What a key costs besides its bytes.
const ENTRY_OVERHEAD: usize = 64;

/// The database as it was at one moment.
///
/// While it is open, the values that others overwrite are kept in memory, up to
/// [`Options::history_size`](crate::Options::history_size).
#[derive(Debug)]
pub struct ReadTransaction<'db>(Arc<Snapshot<'db>>);

impl<'db> ReadTransaction<'db> {
    pub(crate) fn new(snapshot: Snapshot<'db>) -> ReadTransaction<'db> {
        ReadTransaction(Arc::new(snapshot))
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

/// Reads a snapshot with its own writes on top, and commits them all or none. Dropping it discards them.
///
/// It takes no locks. Its commit fails with [`Conflict`](ErrorKind::Conflict) if another has changed anything that it
/// read, ranges included, so transactions are serializable.
#[must_use = "nothing is written without a commit"]
pub struct WriteTransaction<'db> {
    snapshot: Arc<Snapshot<'db>>,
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
    pub(crate) fn new(snapshot: Snapshot<'db>) -> WriteTransaction<'db> {
        WriteTransaction { snapshot: Arc::new(snapshot), work: Work::default() }
    }

    /// The key's value.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        let key = key.as_ref();
        if let Some(written) = self.work.writes.get(key) {
            return Ok(written.clone());
        }
        let value = self.snapshot.get(key)?;
        let mut reads = self.work.reads.lock();
        if !reads.keys.contains(key) {
            reads.resize(0, key.len() + ENTRY_OVERHEAD)?;
            reads.keys.insert(key.to_vec());
        }
        Ok(value)
    }

    /// See [`Db::range`](crate::Db::range). Only the part that is iterated over counts as read.
    pub fn range(&self, range: impl KeyRange) -> Range<'_> {
        Range::new(Ok(self.snapshot.clone()), range.into_span(), Some(&self.work))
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
        let Work { writes, reads } = self.work;
        // One that only read is serialized at its snapshot.
        if writes.is_empty() {
            return Ok(());
        }
        let mut batch = Batch::default();
        writes.into_iter().for_each(|(key, value)| batch.push(&key, value.as_deref()));
        self.snapshot.commit(batch, &reads.into_inner())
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

impl fmt::Debug for WriteTransaction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WriteTransaction").field("writes", &self.work.writes.len()).finish_non_exhaustive()
    }
}
