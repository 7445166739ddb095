//! Named tables. A table has no definition: it is there for as long as it has a key.

use std::fmt;
use std::sync::Arc;

use crate::engine::Engine;
use crate::keys::{Key, Keyspace, Scope};
use crate::redo::Batch;
use crate::span::{KeyRange, Span};
use crate::tree::View;
use crate::workspace::Workspace;
use crate::{Error, Range, Result};

/// A named table, from [`Db::table`](crate::Db::table). Each call is a transaction of its own, and does what
/// [`Db`](crate::Db)'s call of that name does in the unnamed table.
#[derive(Clone)]
pub struct Table<'db> {
    engine: &'db Engine,
    scope: Scope,
}

impl<'db> Table<'db> {
    #[inline]
    pub(crate) fn new(engine: &'db Engine, scope: Scope) -> Table<'db> {
        Table { engine, scope }
    }

    /// The key's latest value.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        self.scope.with_key(key.as_ref(), |key| self.engine.get_latest(key))
    }

    /// Sets a key's value, and commits.
    #[doc(alias = "insert")]
    pub fn put(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<()> {
        self.engine.commit(self.scope.with_key(key.as_ref(), |key| Batch::of(key, Some(value.as_ref())))?)
    }

    /// Removes a key if it is there, and commits.
    #[doc(alias = "remove")]
    pub fn delete(&self, key: impl AsRef<[u8]>) -> Result<()> {
        self.engine.commit(self.scope.with_key(key.as_ref(), |key| Batch::of(key, None))?)
    }

    /// Removes the keys in a range without reading them, and commits.
    pub fn delete_range(&self, range: impl KeyRange) -> Result<()> {
        let mut batch = Batch::default();
        batch.push_clear(&range.into_span().within(&self.scope));
        self.engine.commit(batch)
    }

    /// Removes the keys that start with `prefix` without reading them, and commits.
    pub fn delete_prefix(&self, prefix: impl AsRef<[u8]>) -> Result<()> {
        self.delete_range(Span::prefix(prefix.as_ref()))
    }

    /// The entries in a range, as they are now.
    pub fn range(&self, range: impl KeyRange) -> Range<'db> {
        Range::within(&self.scope, self.engine.view().map(Arc::new), range.into_span(), None)
    }

    /// The entries whose keys start with `prefix`.
    pub fn prefix(&self, prefix: impl AsRef<[u8]>) -> Range<'db> {
        self.range(Span::prefix(prefix.as_ref()))
    }
}

/// A named table as a transaction sees it, from [`ReadTransaction::table`](crate::ReadTransaction::table) or
/// [`WriteTransaction::read_table`](crate::WriteTransaction::read_table).
#[derive(Clone)]
pub struct ReadTable<'a> {
    pub(crate) view: Arc<View<'a>>,
    pub(crate) workspace: Option<&'a Workspace>,
    pub(crate) scope: Scope,
}

impl<'a> ReadTable<'a> {
    /// The key's value.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        self.scope.with_key(key.as_ref(), |key| get(&self.view, self.workspace, key))
    }

    /// The entries in a range.
    pub fn range(&self, range: impl KeyRange) -> Range<'a> {
        Range::within(&self.scope, Ok(self.view.clone()), range.into_span(), self.workspace)
    }

    /// The entries whose keys start with `prefix`.
    pub fn prefix(&self, prefix: impl AsRef<[u8]>) -> Range<'a> {
        self.range(Span::prefix(prefix.as_ref()))
    }
}

/// A named table within a transaction, from [`WriteTransaction::table`](crate::WriteTransaction::table). Each call does
/// what the transaction's call of that name does in the unnamed table.
pub struct WriteTable<'a> {
    pub(crate) view: &'a Arc<View<'a>>,
    pub(crate) workspace: &'a mut Workspace,
    pub(crate) scope: Scope,
}

impl WriteTable<'_> {
    /// The key's value.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        self.scope.with_key(key.as_ref(), |key| get(self.view, Some(self.workspace), key))
    }

    /// The entries in a range.
    pub fn range(&self, range: impl KeyRange) -> Range<'_> {
        Range::within(&self.scope, Ok(self.view.clone()), range.into_span(), Some(self.workspace))
    }

    /// The entries whose keys start with `prefix`.
    pub fn prefix(&self, prefix: impl AsRef<[u8]>) -> Range<'_> {
        self.range(Span::prefix(prefix.as_ref()))
    }

    /// Sets a key's value.
    #[doc(alias = "insert")]
    pub fn put(&mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<()> {
        self.scope.with_key(key.as_ref(), |key| self.workspace.write(key, Some(value.as_ref())))
    }

    /// Removes a key, if it is there.
    #[doc(alias = "remove")]
    pub fn delete(&mut self, key: impl AsRef<[u8]>) -> Result<()> {
        self.scope.with_key(key.as_ref(), |key| self.workspace.write(key, None))
    }

    /// Removes the keys in a range without reading them. With `..`, it drops the table.
    pub fn delete_range(&mut self, range: impl KeyRange) -> Result<()> {
        self.workspace.clear(range.into_span().within(&self.scope))
    }

    /// Removes the keys that start with `prefix` without reading them.
    pub fn delete_prefix(&mut self, prefix: impl AsRef<[u8]>) -> Result<()> {
        self.delete_range(Span::prefix(prefix.as_ref()))
    }
}

/// Reads a view, with a transaction's own writes on top.
#[inline]
pub(crate) fn get(view: &View<'_>, workspace: Option<&Workspace>, key: Key<'_>) -> Result<Option<Vec<u8>>> {
    let Some(workspace) = workspace else { return view.get(key) };
    if let Some(written) = workspace.written(key) {
        return Ok(written.map(<[u8]>::to_vec));
    }
    let value = view.get(key)?;
    workspace.reads.lock().add_key(key)?;
    Ok(value)
}

/// The names of the tables, in order. It reads the first key of each.
pub(crate) fn names(view: &Arc<View<'_>>, workspace: Option<&Workspace>) -> Result<Vec<String>> {
    let (mut names, mut rest) = (Vec::new(), Span::all(Keyspace::Named));
    while let Some(bytes) = Range::new(Ok(view.clone()), rest.clone(), workspace).keys().next().transpose()? {
        let Some((Some(name), _)) = (Key { space: Keyspace::Named, bytes: &bytes }).split() else {
            return Err(Error::damaged("a key among the named tables has no table"));
        };
        rest.start = Span::default().within(&Scope::named(name)?).limit().bytes.to_vec();
        names.push(name.into());
    }
    Ok(names)
}

macro_rules! debug_by_name {
    ($($table:ident),*) => {$(
        impl fmt::Debug for $table<'_> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let name = self.scope.prefix().split_last().map(|(_, name)| String::from_utf8_lossy(name));
                f.debug_tuple(stringify!($table)).field(&name.unwrap_or_default()).finish()
            }
        }
    )*};
}

debug_by_name!(Table, ReadTable, WriteTable);
