//! The private reads and writes of a transaction that has not committed yet.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;

use crate::history::OldValues;
use crate::redo::{check_key, check_value};
use crate::span::Span;
use crate::{ErrorKind, Result, TRANSACTION_SIZE_MAX};

/// What a key costs besides its bytes.
const ENTRY_OVERHEAD: usize = 64;

/// What a transaction has done so far.
#[derive(Default)]
pub struct Workspace {
    /// A key's value is `None` if it is to be deleted.
    pub writes: BTreeMap<Vec<u8>, Option<Vec<u8>>>,
    pub reads: Mutex<ReadSet>,
}

/// What a transaction has read, which no other commit may have changed when it commits.
#[derive(Default)]
pub struct ReadSet {
    keys: BTreeSet<Vec<u8>>,
    pub spans: Vec<Span>,
    /// What the transaction holds in all, its writes included.
    size: usize,
}

impl Workspace {
    /// Notes a put or a delete. If it is refused, nothing has changed.
    pub fn write(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        check_key(key)?;
        value.map_or(Ok(()), check_value)?;
        let size = |value: Option<&[u8]>| key.len() + value.map_or(0, <[u8]>::len) + ENTRY_OVERHEAD;
        let replaced = self.writes.get(key).map_or(0, |old| size(old.as_deref()));
        self.reads.get_mut().resize(replaced, size(value))?;
        self.writes.insert(key.to_vec(), value.map(<[u8]>::to_vec));
        Ok(())
    }
}

impl ReadSet {
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.spans.is_empty()
    }

    /// Whether a commit after `version` has changed anything that was read.
    pub fn has_changed(&self, old: &OldValues, version: u64) -> bool {
        self.keys.iter().any(|key| old.value_at(key, version).is_some())
            || self.spans.iter().any(|span| !span.is_empty() && old.values_at(span, version).next().is_some())
    }

    pub fn add_key(&mut self, key: &[u8]) -> Result<()> {
        if !self.keys.contains(key) {
            self.resize(0, key.len() + ENTRY_OVERHEAD)?;
            self.keys.insert(key.to_vec());
        }
        Ok(())
    }

    fn resize(&mut self, removed: usize, added: usize) -> Result<()> {
        let size = self.size - removed + added;
        if size > TRANSACTION_SIZE_MAX {
            let limit = TRANSACTION_SIZE_MAX >> 20;
            return Err(ErrorKind::Invalid.because(format!("a transaction holds at most {limit} MiB: split it up")));
        }
        self.size = size;
        Ok(())
    }

    /// Notes that a range is being read, and returns its index in `spans`.
    pub fn add_span(&mut self, span: Span) -> Result<usize> {
        self.resize(0, span.start.len() + span.end.as_ref().map_or(0, Vec::len) + ENTRY_OVERHEAD)?;
        self.spans.push(span);
        Ok(self.spans.len() - 1)
    }
}
