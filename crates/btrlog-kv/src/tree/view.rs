//! Reading the tree as it was at one version.

use std::fmt;

use super::Tree;
use crate::Result;
use crate::page::LeafValue;
use crate::redo::check_key;
use crate::storage::LargeValue;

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
    pub fn get_at(&self, key: &[u8], version: u64) -> Result<Option<Vec<u8>>> {
        check_key(key)?;
        self.health.check()?;
        let own = |stored: LeafValue<'_>| (stored.bytes.to_vec(), stored.is_large);
        let leaf = self.find(key)?;
        let node = leaf.body.page.node();
        let has_changed = leaf.body.version > version;
        let mut found = node.search(key).ok().map(|index| own(node.cell(index).value));
        drop(leaf);
        // The leaf is read before the history, and a commit records an old value before it changes the leaf. So
        // whichever change the leaf shows, the history has the value from before it.
        if has_changed && let Some(old) = self.history.since(version)?.value_at(key, version) {
            found = old.map(own);
        }
        match found {
            Some((reference, true)) => {
                let mut value = Vec::new();
                self.read_large(&reference, version, &mut value).map(|()| Some(value))
            }
            found => Ok(found.map(|(value, _)| value)),
        }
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

    pub fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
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
