//! The values that recent commits have replaced. They give views their past, and commits their conflicts.
//!
//! A **version** counts the commits since the database was opened. An old value is recorded before its leaf changes,
//! and a reader looks here after it has read the leaf.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use crate::range::Span;
use crate::storage::LargeValue;
use crate::transaction::Reads;
use crate::tree::Stored;
use crate::{ErrorKind, Result};

/// What an old value costs besides its bytes and its key's.
const OVERHEAD: usize = 200;
/// An old large value stays on the disk. Charging for its pages bounds how much a forgotten view keeps there.
const PAGE_CHARGE: usize = 512;

#[derive(Debug)]
struct Old {
    /// The commit that replaced it.
    version: u64,
    /// `None` if the key was absent.
    value: Option<Box<[u8]>>,
    is_large: bool,
}

#[derive(Debug, Default)]
pub struct Changes {
    /// Oldest first.
    by_key: BTreeMap<Arc<[u8]>, VecDeque<Old>>,
    by_age: VecDeque<(u64, Arc<[u8]>)>,
    size: usize,
}

#[derive(Debug)]
pub struct History {
    changes: RwLock<Changes>,
    /// How many views are open at each version.
    readers: Mutex<BTreeMap<u64, usize>>,
    /// Views before this version have lost their past.
    floor: AtomicU64,
    size_max: usize,
}

impl History {
    pub fn new(size_max: usize) -> History {
        History { changes: RwLock::default(), readers: Mutex::default(), floor: AtomicU64::new(0), size_max }
    }

    pub fn floor(&self) -> u64 {
        self.floor.load(SeqCst)
    }

    pub fn size(&self) -> usize {
        self.changes.read().size
    }

    /// Registers a view at the version that `visible` gives, unless its past is gone already.
    pub fn enter(&self, visible: impl FnOnce() -> u64) -> Option<u64> {
        let mut readers = self.readers.lock();
        let version = Some(visible()).filter(|&version| version >= self.floor())?;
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

    pub fn record(&self, version: u64, key: &[u8], old: Option<Stored<'_>>) {
        if version <= self.floor() {
            return;
        }
        let (key, is_large) = (Arc::<[u8]>::from(key), old.is_some_and(|old| old.is_large));
        let old = Old { version, value: old.map(|old| old.bytes.into()), is_large };
        let mut changes = self.changes.write();
        changes.size += old.size(&key);
        changes.by_key.entry(key.clone()).or_insert_with(|| VecDeque::with_capacity(1)).push_back(old);
        changes.by_age.push_back((version, key));
        while changes.size > self.size_max {
            let oldest = changes.by_age[0].0;
            self.raise_floor(&mut changes, oldest);
        }
    }

    /// Forgets what no open view needs, nor any that begins from `visible` on.
    pub fn prune(&self, visible: u64) {
        let oldest = self.readers.lock().range(self.floor()..).next().map_or(visible, |(&version, _)| version);
        if oldest.min(visible) > self.floor() {
            self.raise_floor(&mut self.changes.write(), oldest.min(visible));
        }
    }

    fn raise_floor(&self, changes: &mut Changes, floor: u64) {
        self.floor.fetch_max(floor, SeqCst);
        while changes.by_age.front().is_some_and(|(version, _)| *version <= floor) {
            let (_, key) = changes.by_age.pop_front().expect("it has a front");
            let std::collections::btree_map::Entry::Occupied(mut olds) = changes.by_key.entry(key) else {
                unreachable!("both indexes have every old value")
            };
            changes.size -= olds.get_mut().pop_front().expect("a key has an old value").size(olds.key());
            if olds.get().is_empty() {
                olds.remove();
            }
        }
    }

    pub fn check(&self, version: u64) -> Result<()> {
        if version < self.floor() {
            let message = "the view is too old, since the values replaced after it have outgrown the history's size: \
                           begin again, or allow more";
            return Err(ErrorKind::Conflict.because(message));
        }
        Ok(())
    }

    /// The changes, if they still reach back to `version`.
    pub fn since(&self, version: u64) -> Result<RwLockReadGuard<'_, Changes>> {
        let changes = self.changes.read();
        self.check(version).map(|()| changes)
    }
}

impl Changes {
    /// The key's value at `version`, if it has changed since.
    pub fn value_at(&self, key: &[u8], version: u64) -> Option<Option<Stored<'_>>> {
        value_at(self.by_key.get(key)?, version)
    }

    /// The keys in `span` that have changed since `version`, with their values then.
    pub fn values_at<'a>(
        &'a self,
        span: &Span,
        version: u64,
    ) -> impl DoubleEndedIterator<Item = (&'a [u8], Option<Stored<'a>>)> + use<'a> {
        let keys = self.by_key.range::<[u8], _>(span.bounds());
        keys.filter_map(move |(key, olds)| Some((&**key, value_at(olds, version)?)))
    }

    /// Whether a commit after `version` has changed anything that was read.
    pub fn touch(&self, reads: &Reads, version: u64) -> bool {
        reads.keys.iter().any(|key| self.value_at(key, version).is_some())
            || reads.spans.iter().any(|span| !span.is_empty() && self.values_at(span, version).next().is_some())
    }
}

impl Old {
    fn size(&self, key: &[u8]) -> usize {
        let value = self.value.as_deref().unwrap_or_default();
        let large = self.is_large.then(|| LargeValue::decode(value).ok()).flatten();
        let pages = large.map_or(0, |large| large.runs.iter().map(|run| run.count as usize).sum());
        OVERHEAD + key.len() + value.len() + pages * PAGE_CHARGE
    }
}

fn value_at(olds: &VecDeque<Old>, version: u64) -> Option<Option<Stored<'_>>> {
    let old = olds.get(olds.partition_point(|old| old.version <= version))?;
    Some(old.value.as_deref().map(|bytes| Stored { bytes, is_large: old.is_large }))
}
