//! The private reads and writes of a transaction that has not committed yet.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included, Unbounded};

use parking_lot::Mutex;

use crate::keys::{Key, Keyspace};
use crate::redo::{Batch, check_value};
use crate::span::{End, Span};
use crate::{ErrorKind, Result, TRANSACTION_SIZE_MAX};
use std::collections::btree_map::Entry;

/// What a key costs besides its bytes.
const ENTRY_OVERHEAD: usize = 64;

/// A key's value is `None` if it is to be deleted.
type Writes = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

/// What a transaction has done so far. It has the writes and the deleted ranges of each keyspace apart.
#[derive(Default)]
pub struct Workspace {
    writes: [Writes; 2],
    /// By their starts. They do not overlap, and come before all writes.
    cleared: [BTreeMap<Vec<u8>, Span>; 2],
    pub reads: Mutex<ReadSet>,
}

/// What a transaction has read, which no other commit may have changed when it commits.
#[derive(Default)]
pub struct ReadSet {
    keys: BTreeSet<(Keyspace, Vec<u8>)>,
    pub spans: Vec<Span>,
    /// What the transaction holds in all, its writes included.
    size: usize,
}

impl Workspace {
    /// The number of keys and ranges that it changes.
    pub fn change_count(&self) -> usize {
        self.writes.iter().map(BTreeMap::len).chain(self.cleared.iter().map(BTreeMap::len)).sum()
    }

    /// Notes a put or a delete. If it is refused, nothing has changed.
    pub fn write(&mut self, Key { space, bytes: key }: Key<'_>, value: Option<&[u8]>) -> Result<()> {
        value.map_or(Ok(()), check_value)?;
        let writes = &mut self.writes[space as usize];
        // A search is most of the cost, so there is only one.
        let entry = writes.entry(key.to_vec());
        let replaced = if let Entry::Occupied(old) = &entry { write_size(key, old.get().as_deref()) } else { 0 };
        self.reads.get_mut().resize(replaced, write_size(key, value))?;
        *entry.or_default() = value.map(<[u8]>::to_vec);
        Ok(())
    }

    /// Notes the delete of a range. If it is refused, nothing has changed.
    pub fn clear(&mut self, mut span: Span) -> Result<()> {
        if span.is_empty() {
            return Ok(());
        }
        let (writes, cleared) = (&mut self.writes[span.space as usize], &mut self.cleared[span.space as usize]);
        let undone: Vec<_> = writes.range::<[u8], _>(span.bounds()).collect();
        let before_end = cleared.range::<[u8], _>((Unbounded, span.end.as_deref().map_or(Unbounded, Included)));
        let joined: Vec<_> = before_end.rev().map(|(_, it)| it).take_while(|it| it.limit() >= span.first()).collect();
        for other in &joined {
            if other.limit() > span.limit() {
                span.end.clone_from(&other.end);
            }
            if other.start < span.start {
                span.start.clone_from(&other.start);
            }
        }
        let removed = undone.iter().map(|(key, value)| write_size(key, value.as_deref()));
        self.reads.get_mut().resize(removed.chain(joined.iter().map(|it| span_size(it))).sum(), span_size(&span))?;
        let undone: Vec<_> = undone.into_iter().map(|(key, _)| key.clone()).collect();
        let joined: Vec<_> = joined.into_iter().map(|other| other.start.clone()).collect();
        undone.iter().for_each(|key| drop(writes.remove(key)));
        joined.iter().for_each(|start| drop(cleared.remove(start)));
        cleared.insert(span.start.clone(), span);
        Ok(())
    }

    /// What it has made of a key, if it has touched it.
    pub fn written(&self, key: Key<'_>) -> Option<Option<&[u8]>> {
        let written = self.writes[key.space as usize].get(key.bytes).map(Option::as_deref);
        written.or_else(|| self.cleared_from(key).filter(|span| span.contains(key)).map(|_| None))
    }

    /// The writes in a span that is not empty.
    pub fn writes_in(&self, span: &Span) -> impl DoubleEndedIterator<Item = (&[u8], Option<&[u8]>)> + use<'_> {
        let writes = self.writes[span.space as usize].range::<[u8], _>(span.bounds());
        writes.map(|(key, value)| (&key[..], value.as_deref()))
    }

    /// Shortens `span` to the part at its `end` that is all deleted as a range or not at all, and says which.
    pub fn narrow(&self, span: &mut Span, end: End) -> bool {
        let cleared = &self.cleared[span.space as usize];
        let nearest = match end {
            End::Front => self
                .cleared_from(span.first())
                .filter(|it| it.contains(span.first()))
                .or_else(|| cleared.range::<[u8], _>((Excluded(&span.start[..]), Unbounded)).next().map(|(_, it)| it)),
            End::Back => cleared.range::<[u8], _>((Unbounded, span.bounds().1)).next_back().map(|(_, it)| it),
        };
        nearest.is_some_and(|nearest| span.narrow(nearest, end))
    }

    /// The last deleted range that does not start after `key`.
    fn cleared_from(&self, key: Key<'_>) -> Option<&Span> {
        let earlier = &mut self.cleared[key.space as usize].range::<[u8], _>((Unbounded, Included(key.bytes)));
        earlier.next_back().map(|(_, span)| span)
    }

    pub fn finish(mut self) -> (Batch, ReadSet) {
        let mut batch = Batch::default();
        for cleared in self.cleared.iter().filter(|cleared| !cleared.is_empty()) {
            cleared.values().for_each(|span| batch.push_clear(span));
        }
        for (space, writes) in Keyspace::ALL.into_iter().zip(&mut self.writes).filter(|(_, it)| !it.is_empty()) {
            for (key, value) in std::mem::take(writes) {
                batch.push(Key { space, bytes: &key }, value.as_deref());
            }
        }
        (batch, self.reads.into_inner())
    }
}

impl ReadSet {
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.spans.is_empty()
    }

    /// In order.
    pub fn keys(&self) -> impl Iterator<Item = Key<'_>> + Clone {
        self.keys.iter().map(|(space, bytes)| Key { space: *space, bytes })
    }

    /// Those that are not empty.
    pub fn spans(&self) -> impl Iterator<Item = &Span> + Clone {
        self.spans.iter().filter(|span| !span.is_empty())
    }

    pub fn add_key(&mut self, Key { space, bytes }: Key<'_>) -> Result<()> {
        let key = (space, bytes.to_vec());
        if !self.keys.contains(&key) {
            self.resize(0, bytes.len() + ENTRY_OVERHEAD)?;
            self.keys.insert(key);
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
        self.resize(0, span_size(&span))?;
        self.spans.push(span);
        Ok(self.spans.len() - 1)
    }
}

fn write_size(key: &[u8], value: Option<&[u8]>) -> usize {
    key.len() + value.map_or(0, <[u8]>::len) + ENTRY_OVERHEAD
}

fn span_size(span: &Span) -> usize {
    span.start.len() + span.end.as_ref().map_or(0, Vec::len) + ENTRY_OVERHEAD
}
