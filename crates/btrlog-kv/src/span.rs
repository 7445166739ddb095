//! Ranges of keys.

use std::ops::{self, Bound};

use crate::KEY_SIZE_MAX;

/// The keys from `start` up to, and without, `end`.
#[derive(Clone, Debug, Default)]
pub struct Span {
    pub(crate) start: Vec<u8>,
    pub(crate) end: Option<Vec<u8>>,
}

/// The least key after `key`.
pub(crate) fn after(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}

impl Span {
    pub(crate) const EMPTY: Span = Span { start: Vec::new(), end: Some(Vec::new()) };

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
        Span { start, end }
    }

    pub(crate) fn prefix(prefix: &[u8]) -> Span {
        let raise = |at: usize| [&prefix[..at], &[prefix[at] + 1]].concat();
        let end = prefix.iter().rposition(|&byte| byte != 0xff).map(raise);
        Span::new(Bound::Included(prefix), end.map_or(Bound::Unbounded, Bound::Excluded))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.end.as_ref().is_some_and(|end| *end <= self.start)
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
