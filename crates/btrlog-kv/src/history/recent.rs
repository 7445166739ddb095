//! Old values in memory.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::old::{Old, Stamp};
use crate::keys::{Key, Keyspace};
use crate::page::LeafValue;
use crate::span::Span;

/// What an old value costs besides its bytes and its key's.
const OVERHEAD: usize = 200;
/// An old large value stays on the disk. Charging for its pages bounds how much is kept there unseen.
const PAGE_CHARGE: usize = 512;

#[derive(Debug)]
struct Kept {
    stamp: Stamp,
    value: Option<Box<[u8]>>,
    is_large: bool,
}

impl Kept {
    fn of<'a>(&'a self, key: Key<'a>) -> Old<'a> {
        let value = self.value.as_deref().map(|bytes| LeafValue { bytes, is_large: self.is_large });
        Old { key, stamp: self.stamp, value }
    }
}

#[derive(Debug, Default)]
pub struct Recent {
    /// For each keyspace, each key's old values, oldest first.
    by_key: [BTreeMap<Arc<[u8]>, VecDeque<Kept>>; 2],
    by_age: VecDeque<(u64, Keyspace, Arc<[u8]>)>,
    pub size: usize,
}

impl Recent {
    pub fn first_version(&self) -> Option<u64> {
        self.by_age.front().map(|(version, ..)| *version)
    }

    pub fn last_version(&self) -> u64 {
        self.by_age.back().map_or(0, |(version, ..)| *version)
    }

    pub fn push(&mut self, old: Old<'_>) {
        let Old { key: Key { space, bytes }, stamp, value } = old;
        assert!(self.last_version() <= stamp.version, "commits are applied in order");
        self.size += size(old);
        let key = Arc::<[u8]>::from(bytes);
        let is_large = value.is_some_and(|value| value.is_large);
        let kept = Kept { stamp, value: value.map(|value| value.bytes.into()), is_large };
        self.by_key[space as usize].entry(key.clone()).or_insert_with(|| VecDeque::with_capacity(1)).push_back(kept);
        self.by_age.push_back((stamp.version, space, key));
    }

    /// Forgets the oldest value, unless a commit after `version` has replaced it. Returns whether it has.
    pub fn forget_one(&mut self, version: u64) -> bool {
        if self.first_version().is_none_or(|first| first > version) {
            return false;
        }
        let (_, space, key) = self.by_age.pop_front().expect("it has a front");
        let Entry::Occupied(mut olds) = self.by_key[space as usize].entry(key) else {
            unreachable!("both indexes have every old value")
        };
        let kept = olds.get_mut().pop_front().expect("a key has an old value");
        self.size -= size(kept.of(Key { space, bytes: olds.key() }));
        if olds.get().is_empty() {
            olds.remove();
        }
        true
    }

    pub fn has_changed(&self, key: Key<'_>, version: u64) -> bool {
        let last = self.by_key[key.space as usize].get(key.bytes).and_then(VecDeque::back);
        last.is_some_and(|last| last.stamp.version > version)
    }

    /// For each key in `span`, which is not empty, the first value that was replaced after `version`.
    pub fn since<'a>(&'a self, span: &Span, version: u64) -> impl DoubleEndedIterator<Item = Old<'a>> + use<'a> {
        let space = span.space;
        self.by_key[space as usize].range::<[u8], _>(span.bounds()).filter_map(move |(bytes, olds)| {
            Some(olds.get(olds.partition_point(|old| old.stamp.version <= version))?.of(Key { space, bytes }))
        })
    }

    /// In the order of their keys, and then of their stamps.
    pub fn all(&self) -> impl Iterator<Item = Old<'_>> {
        let keys = Keyspace::ALL.into_iter().zip(&self.by_key);
        let keys = keys.flat_map(|(space, keys)| keys.iter().map(move |(bytes, olds)| (Key { space, bytes }, olds)));
        keys.flat_map(|(key, olds)| olds.iter().map(move |old| old.of(key)))
    }
}

fn size(old: Old<'_>) -> usize {
    let pages: usize = old.large().iter().flat_map(|large| &large.runs).map(|run| run.count as usize).sum();
    OVERHEAD + old.key.bytes.len() + old.value.map_or(0, |value| value.bytes.len()) + pages * PAGE_CHARGE
}
