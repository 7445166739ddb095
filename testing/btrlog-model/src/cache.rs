//! Many states share the same few parts, so each is stored once and each step computed once.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Mutex;

use ahash::AHashMap;

/// A value from a [`Pool`], compared and hashed by its number there.
pub(crate) struct Shared<T: 'static>(&'static (u32, T));

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Shared<T> {}

impl<T> Deref for Shared<T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.0.1
    }
}

impl<T> PartialEq for Shared<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0.0 == other.0.0
    }
}

impl<T> Eq for Shared<T> {}

impl<T> PartialOrd for Shared<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> Ord for Shared<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.0.cmp(&other.0.0)
    }
}

impl<T> Hash for Shared<T> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.0.hash(hasher);
    }
}

impl<T: fmt::Debug> fmt::Debug for Shared<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.1.fmt(f)
    }
}

/// Its values are leaked, which lets a state be `Copy`.
pub(crate) struct Pool<T: 'static>(Mutex<AHashMap<&'static T, Shared<T>>>);

impl<T: Eq + Hash> Pool<T> {
    pub fn new() -> Self {
        Pool(Mutex::default())
    }

    pub fn share(&self, value: T) -> Shared<T> {
        let mut known = self.0.lock().unwrap();
        if let Some(&shared) = known.get(&value) {
            return shared;
        }
        let entry = &*Box::leak(Box::new((known.len() as u32, value)));
        known.insert(&entry.1, Shared(entry));
        Shared(entry)
    }
}

/// The results of a pure function.
pub(crate) struct Memo<K, V>(Mutex<AHashMap<K, V>>);

impl<K: Eq + Hash, V: Clone> Memo<K, V> {
    pub fn new() -> Self {
        Memo(Mutex::default())
    }

    pub fn get(&self, key: K, compute: impl FnOnce() -> V) -> V {
        self.get_by(key, |_| compute())
    }

    pub fn get_by(&self, key: K, compute: impl FnOnce(&K) -> V) -> V {
        self.0.lock().unwrap().entry(key).or_insert_with_key(compute).clone()
    }
}

impl<T> fmt::Debug for Pool<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Pool")
    }
}

impl<K, V> fmt::Debug for Memo<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Memo")
    }
}
