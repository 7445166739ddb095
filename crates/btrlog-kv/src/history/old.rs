//! What the history is made of.

use crate::keys::Key;
use crate::page::{LeafValue, PageId};
use crate::span::Span;
use crate::storage::LargeValue;

/// When something was replaced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp {
    pub version: u64,
    /// One version may change a key several times, since a replica applies whole groups.
    pub order: u64,
}

/// A value that a commit has replaced.
#[derive(Clone, Copy, Debug)]
pub struct Old<'a> {
    pub key: Key<'a>,
    pub stamp: Stamp,
    /// This is `None` if the key was absent.
    pub value: Option<LeafValue<'a>>,
}

impl Old<'_> {
    pub fn large(&self) -> Option<LargeValue> {
        LargeValue::decode(self.value.filter(|value| value.is_large)?.bytes).ok()
    }
}

/// A subtree that a range delete has taken out whole. Its pages stay as they are for as long as anybody holds this.
#[derive(Debug)]
pub struct Cut {
    pub stamp: Stamp,
    /// The subtree has all the entries that this span had.
    pub span: Span,
    pub root: PageId,
}
