//! Reading the tree as it was at one version.

use std::fmt;

use super::Tree;
use crate::Result;
use crate::history::Cut;
use crate::keys::Key;
use crate::page::{LeafValue, PageId};
use crate::span::{End, Span};
use crate::storage::LargeValue;

/// A value's bytes in its leaf, and whether they refer to a large value.
type Stored = (Vec<u8>, bool);

#[inline]
fn own(value: LeafValue<'_>) -> Stored {
    (value.bytes.to_vec(), value.is_large)
}

/// Keeps the history from forgetting its version, for as long as there is room.
pub struct View<'db> {
    tree: &'db Tree,
    pub version: u64,
}

impl Tree {
    /// Opens a view at the version that `version` gives, unless the history no longer reaches back to it.
    pub fn view(&self, version: impl FnOnce() -> u64) -> Option<View<'_>> {
        self.history.enter(version).map(|version| View { tree: self, version })
    }

    #[inline]
    pub fn get_at(&self, key: Key<'_>, version: u64) -> Result<Option<Vec<u8>>> {
        self.health.check()?;
        let Some(root) = self.root(key.space) else { return Ok(None) };
        let (mut found, leaf_version) = self.look_up(root, key.bytes)?;
        // The leaf is read before the history, and a commit records an old value before it changes the leaf. So
        // whichever change the leaf shows, the history has the value from before it.
        if self.history.may_differ(leaf_version, version) {
            found = self.look_back(key, version, found)?;
        }
        match found {
            Some((reference, true)) => {
                let mut value = Vec::new();
                self.read_large(&reference, version, &mut value).map(|()| Some(value))
            }
            found => Ok(found.map(|(value, _)| value)),
        }
    }

    /// Also returns the leaf's version.
    #[inline]
    fn look_up(&self, root: PageId, key: &[u8]) -> Result<(Option<Stored>, u64)> {
        let leaf = self.find(root, key)?;
        let node = leaf.body.page.node();
        Ok((node.search(key).ok().map(|index| own(node.cell(index).value)), leaf.body.version))
    }

    fn look_back(&self, key: Key<'_>, version: u64, latest: Option<Stored>) -> Result<Option<Stored>> {
        let past = self.history.past(Span::only(key), End::Front, version)?;
        match (past.values(&past.span).next(), &past.cut) {
            (Some((_, old)), _) => Ok(old.map(own)),
            (None, Some(cut)) => Ok(self.look_up(cut.root, key.bytes)?.0),
            (None, None) => Ok(latest),
        }
    }

    /// Whether a commit after `version` has changed any of these keys, or any in these spans, which are not empty.
    /// Nobody may be committing.
    pub fn has_changed<'a>(
        &self,
        keys: impl Iterator<Item = Key<'a>> + Clone,
        spans: impl Iterator<Item = &'a Span> + Clone,
        version: u64,
    ) -> Result<bool> {
        let Some(cuts) = self.history.find_change(keys.clone(), spans.clone(), version)? else { return Ok(true) };
        for cut in &cuts {
            let keys = keys.clone().filter(|&key| cut.span.contains(key)).map(Span::only);
            let spans = spans.clone().filter(|span| span.first() < cut.span.limit() && cut.span.first() < span.limit());
            for span in keys.chain(spans.cloned()) {
                if self.has_key_in(cut, &span)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// As with single keys, deleting what is not there changes nothing.
    fn has_key_in(&self, cut: &Cut, span: &Span) -> Result<bool> {
        let mut from = Some(span.first().max(cut.span.first()).bytes.to_vec());
        while let Some(start) = from.take().filter(|start| span.contains(Key { bytes: start, ..span.first() })) {
            let (leaf, next) = self.find_with_bound(cut.root, 0, End::Front, |node| node.route(&start))?;
            from = next;
            let node = leaf.body.page.node();
            let (Ok(index) | Err(index)) = node.search(&start);
            if index < node.count() {
                return Ok(node.cell(index).key < span.limit().bytes);
            }
        }
        Ok(false)
    }

    fn read_large(&self, reference: &[u8], version: u64, output: &mut Vec<u8>) -> Result<()> {
        let read = self.storage.read_value(&LargeValue::decode(reference)?, output);
        // Its pages may have been used again if the history has moved past this version meanwhile.
        self.history.check(version)?;
        read.map_err(|error| self.health.explain(error))
    }
}

impl View<'_> {
    pub fn tree(&self) -> Result<&Tree> {
        self.tree.health.check().map(|()| self.tree)
    }

    pub fn get(&self, key: Key<'_>) -> Result<Option<Vec<u8>>> {
        self.tree.get_at(key, self.version)
    }

    /// Whether the history has moved past this view, so that its reads may have failed.
    pub fn is_too_old(&self) -> bool {
        self.version < self.tree.history.oldest_readable()
    }

    /// Appends the value to `output`.
    pub fn read_large(&self, reference: &[u8], output: &mut Vec<u8>) -> Result<()> {
        self.tree.read_large(reference, self.version, output)
    }
}

impl Drop for View<'_> {
    fn drop(&mut self) {
        self.tree.history.leave(self.version);
    }
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("View").field("version", &self.version).finish_non_exhaustive()
    }
}
