//! The values that recent commits have replaced. They give views their past, and commits their conflicts.
//!
//! A **version** counts the commits since the database was opened. An old value is recorded before its leaf changes,
//! and a reader looks here after it has read the leaf.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use crate::page::LeafValue;
use crate::span::Span;
use crate::storage::LargeValue;
use crate::{ErrorKind, Result};

/// What an old value costs besides its bytes and its key's.
const OVERHEAD: usize = 200;
/// An old large value stays on the disk. Charging for its pages bounds how much a forgotten view keeps there.
const PAGE_CHARGE: usize = 512;

#[derive(Debug)]
struct OldValue {
    /// The commit that replaced it.
    version: u64,
    /// This is `None` if the key was absent.
    value: Option<Box<[u8]>>,
    is_large: bool,
}

#[derive(Debug, Default)]
pub struct OldValues {
    /// Each key's old values, oldest first.
    by_key: BTreeMap<Arc<[u8]>, VecDeque<OldValue>>,
    by_age: VecDeque<(u64, Arc<[u8]>)>,
    size: usize,
}

#[derive(Debug)]
pub struct History {
    old_values: RwLock<OldValues>,
    /// How many views are open at each version.
    readers: Mutex<BTreeMap<u64, usize>>,
    /// A view of an earlier version cannot be read, since values that it needs have been forgotten.
    oldest_readable: AtomicU64,
    size_max: usize,
}

impl History {
    pub fn new(size_max: usize) -> History {
        History {
            old_values: RwLock::default(),
            readers: Mutex::default(),
            oldest_readable: AtomicU64::new(0),
            size_max,
        }
    }

    pub fn oldest_readable(&self) -> u64 {
        self.oldest_readable.load(SeqCst)
    }

    pub fn size(&self) -> usize {
        self.old_values.read().size
    }

    /// Registers a view at the version that `visible` gives, unless its past is gone already.
    pub fn enter(&self, visible: impl FnOnce() -> u64) -> Option<u64> {
        let mut readers = self.readers.lock();
        let version = Some(visible()).filter(|&version| version >= self.oldest_readable())?;
        *readers.entry(version).or_default() += 1;
        Some(version)
    }

    pub fn leave(&self, version: u64) {
        let mut readers = self.readers.lock();
        match readers.get_mut(&version) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(readers.remove(&version)),
        }
    }

    pub fn record(&self, version: u64, key: &[u8], old: Option<LeafValue<'_>>) {
        if version <= self.oldest_readable() {
            return;
        }
        let key = Arc::<[u8]>::from(key);
        let is_large = old.is_some_and(|old| old.is_large);
        let old = OldValue { version, value: old.map(|old| old.bytes.into()), is_large };
        let mut old_values = self.old_values.write();
        assert!(old_values.by_age.back().is_none_or(|(last, _)| *last <= version), "commits are applied in order");
        old_values.size += old.size(&key);
        old_values.by_key.entry(key.clone()).or_insert_with(|| VecDeque::with_capacity(1)).push_back(old);
        old_values.by_age.push_back((version, key));
        while old_values.size > self.size_max {
            let oldest = old_values.by_age[0].0;
            self.forget_up_to(&mut old_values, oldest);
        }
    }

    /// Forgets what no open view needs, nor any that begins from `visible` on.
    pub fn prune(&self, visible: u64) {
        let oldest =
            self.readers.lock().range(self.oldest_readable()..).next().map_or(visible, |(&version, _)| version);
        if oldest.min(visible) > self.oldest_readable() {
            self.forget_up_to(&mut self.old_values.write(), oldest.min(visible));
        }
    }

    fn forget_up_to(&self, old_values: &mut OldValues, oldest_readable: u64) {
        self.oldest_readable.fetch_max(oldest_readable, SeqCst);
        while old_values.by_age.front().is_some_and(|(version, _)| *version <= oldest_readable) {
            let (_, key) = old_values.by_age.pop_front().expect("it has a front");
            let std::collections::btree_map::Entry::Occupied(mut olds) = old_values.by_key.entry(key) else {
                unreachable!("both indexes have every old value")
            };
            old_values.size -= olds.get_mut().pop_front().expect("a key has an old value").size(olds.key());
            if olds.get().is_empty() {
                olds.remove();
            }
        }
    }

    pub fn check(&self, version: u64) -> Result<()> {
        if version < self.oldest_readable() {
            let message = "the view is too old, since the values replaced after it have outgrown the history's size: \
                           begin again, or allow more";
            return Err(ErrorKind::Conflict.because(message));
        }
        Ok(())
    }

    /// Locks the old values for reading, or fails if they no longer reach back to `version`.
    pub fn since(&self, version: u64) -> Result<RwLockReadGuard<'_, OldValues>> {
        let old_values = self.old_values.read();
        self.check(version).map(|()| old_values)
    }
}

impl OldValues {
    /// The key's value at `version`, if it has changed since.
    pub fn value_at(&self, key: &[u8], version: u64) -> Option<Option<LeafValue<'_>>> {
        value_at(self.by_key.get(key)?, version)
    }

    /// The keys in `span` that have changed since `version`, with their values then.
    pub fn values_at<'a>(
        &'a self,
        span: &Span,
        version: u64,
    ) -> impl DoubleEndedIterator<Item = (&'a [u8], Option<LeafValue<'a>>)> + use<'a> {
        let keys = self.by_key.range::<[u8], _>(span.bounds());
        keys.filter_map(move |(key, olds)| Some((&**key, value_at(olds, version)?)))
    }
}

impl OldValue {
    fn size(&self, key: &[u8]) -> usize {
        let value = self.value.as_deref().unwrap_or_default();
        let large = self.is_large.then(|| LargeValue::decode(value).ok()).flatten();
        let pages = large.map_or(0, |large| large.runs.iter().map(|run| run.count as usize).sum());
        OVERHEAD + key.len() + value.len() + pages * PAGE_CHARGE
    }
}

fn value_at(olds: &VecDeque<OldValue>, version: u64) -> Option<Option<LeafValue<'_>>> {
    let old = olds.get(olds.partition_point(|old| old.version <= version))?;
    Some(old.value.as_deref().map(|bytes| LeafValue { bytes, is_large: old.is_large }))
}
