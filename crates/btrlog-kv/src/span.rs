//! Ranges of keys.

use std::ops::{self, Bound};

use crate::KEY_SIZE_MAX;
use crate::keys::{Key, Keyspace, STORED_KEY_SIZE_MAX, Scope};

/// It sorts after every key and every bound.
const BEYOND: &[u8] = &[0xff; STORED_KEY_SIZE_MAX + 3];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    Front,
    Back,
}

impl End {
    #[inline]
    pub(crate) fn take<T>(self, items: &mut impl DoubleEndedIterator<Item = T>) -> Option<T> {
        if self == End::Front { items.next() } else { items.next_back() }
    }
}

/// The keys from `start` up to, and without, `end`.
#[derive(Clone, Debug, Default)]
pub struct Span {
    pub(crate) space: Keyspace,
    pub(crate) start: Vec<u8>,
    pub(crate) end: Option<Vec<u8>>,
}

/// The least key after `key`.
pub(crate) fn after(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}

impl Span {
    pub(crate) const EMPTY: Span = Span { space: Keyspace::Unnamed, start: Vec::new(), end: Some(Vec::new()) };

    fn new(start: Bound<impl AsRef<[u8]>>, end: Bound<impl AsRef<[u8]>>) -> Span {
        // Bytes beyond these change nothing about how a bound compares with a key.
        fn cut(key: &impl AsRef<[u8]>) -> &[u8] {
            &key.as_ref()[..key.as_ref().len().min(KEY_SIZE_MAX + 1)]
        }
        let start = match &start {
            Bound::Included(key) => cut(key).to_vec(),
            Bound::Excluded(key) => after(cut(key)),
            Bound::Unbounded => Vec::new(),
        };
        let end = match &end {
            Bound::Included(key) => Some(after(cut(key))),
            Bound::Excluded(key) => Some(cut(key).to_vec()),
            Bound::Unbounded => None,
        };
        Span { space: Keyspace::Unnamed, start, end }
    }

    pub(crate) fn all(space: Keyspace) -> Span {
        Span { space, ..Span::default() }
    }

    pub(crate) fn between(start: Key<'_>, end: Option<&[u8]>) -> Span {
        Span { space: start.space, start: start.bytes.to_vec(), end: end.map(<[u8]>::to_vec) }
    }

    pub(crate) fn only(key: Key<'_>) -> Span {
        Span { space: key.space, start: key.bytes.to_vec(), end: Some(after(key.bytes)) }
    }

    /// The stored keys that a table has for this span of a user's keys.
    #[inline]
    pub(crate) fn within(self, scope: &Scope) -> Span {
        let prefix = scope.prefix();
        let Some((_, name)) = prefix.split_last() else { return self };
        let end = self.end.map_or_else(|| [name, &[1]].concat(), |end| [prefix, &end].concat());
        Span { space: Keyspace::Named, start: [prefix, &self.start].concat(), end: Some(end) }
    }

    pub(crate) fn prefix(prefix: &[u8]) -> Span {
        let raise = |at: usize| [&prefix[..at], &[prefix[at] + 1]].concat();
        let end = prefix.iter().rposition(|&byte| byte != 0xff).map(raise);
        Span::new(Bound::Included(prefix), end.map_or(Bound::Unbounded, Bound::Excluded))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.end.as_ref().is_some_and(|end| *end <= self.start)
    }

    pub(crate) fn first(&self) -> Key<'_> {
        Key { space: self.space, bytes: &self.start }
    }

    /// Its end as a key, also if it has none.
    pub(crate) fn limit(&self) -> Key<'_> {
        Key { space: self.space, bytes: self.end.as_deref().unwrap_or(BEYOND) }
    }

    pub(crate) fn contains(&self, key: Key<'_>) -> bool {
        self.first() <= key && key < self.limit()
    }

    /// Shortens it, as seen from `end`, so that it stops before one of its keys.
    pub(crate) fn stop_before(&mut self, key: &[u8], end: End) {
        match end {
            End::Front => self.end = Some(key.to_vec()),
            End::Back => self.start = after(key),
        }
    }

    /// Shortens it to the part at its `end` that is all in `other` or all outside it, and returns whether it is in.
    pub(crate) fn narrow(&mut self, other: &Span, end: End) -> bool {
        if other.limit() <= self.first() || self.limit() <= other.first() {
            return false;
        }
        let (starts_inside, ends_inside) = (other.first() <= self.first(), self.limit() <= other.limit());
        match end {
            End::Front if !starts_inside => self.end = Some(other.start.clone()),
            End::Front if !ends_inside => self.end.clone_from(&other.end),
            End::Back if !ends_inside => self.start = other.limit().bytes.to_vec(),
            End::Back if !starts_inside => self.start.clone_from(&other.start),
            _ => {}
        }
        if end == End::Front { starts_inside } else { ends_inside }
    }

    /// The span must not be empty, since a `BTreeMap` panics at bounds in the wrong order.
    pub(crate) fn bounds(&self) -> (Bound<&[u8]>, Bound<&[u8]>) {
        (Bound::Included(&self.start), self.end.as_deref().map_or(Bound::Unbounded, Bound::Excluded))
    }
}

/// A range of keys: `..`, `a..b`, `a..`, `..b`, `a..=b`, `..=b` or a pair of [`Bound`]s, of anything that is bytes.
///
/// One that ends before it starts is empty. Other crates cannot implement this.
pub trait KeyRange {
    #[doc(hidden)]
    fn into_span(self) -> Span;
}

impl KeyRange for Span {
    fn into_span(self) -> Span {
        self
    }
}

impl KeyRange for ops::RangeFull {
    fn into_span(self) -> Span {
        Span::default()
    }
}

macro_rules! key_ranges {
    ($($range:ty),*) => {$(
        impl<K: AsRef<[u8]>> KeyRange for $range {
            fn into_span(self) -> Span {
                Span::new(ops::RangeBounds::<K>::start_bound(&self), ops::RangeBounds::<K>::end_bound(&self))
            }
        }
    )*};
}

key_ranges!(ops::Range<K>, ops::RangeFrom<K>, ops::RangeTo<K>, ops::RangeInclusive<K>, ops::RangeToInclusive<K>);
key_ranges!((Bound<K>, Bound<K>));
