//! Reading the database as it was at one version.

use std::fmt;
use std::sync::atomic::Ordering::Acquire;

use super::Engine;
use crate::redo::check_key;
use crate::storage::LargeValue;
use crate::tree::{Stored, Tree};
use crate::{ErrorKind, Result};

/// Keeps the history from forgetting its version, for as long as there is room.
pub struct View<'db> {
    pub engine: &'db Engine,
    pub version: u64,
}

impl Engine {
    pub fn view(&self) -> Result<View<'_>> {
        self.view_at(|| self.visible())
    }

    /// With commits that are not durable yet. Nothing that it shows may be reported before they are.
    pub fn speculative_view(&self) -> Result<View<'_>> {
        self.view_at(|| self.applied.load(Acquire))
    }

    fn view_at(&self, version: impl Fn() -> u64) -> Result<View<'_>> {
        loop {
            self.health.check()?;
            let enter = || self.tree.history.enter(&version).map(|version| View { engine: self, version });
            if let Some(view) = enter() {
                return Ok(view);
            }
            // Commits that are not visible yet have outgrown the history, so nothing can be read until they are.
            let _turn = self.turn.lock();
            self.await_visible()?;
            if let Some(view) = enter() {
                return Ok(view);
            }
        }
    }

    /// Most reads are over before the history moves on, so they register no view.
    #[inline]
    pub fn get_latest(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        match self.get_at(key, self.visible()) {
            Err(error) if error.kind() == ErrorKind::Conflict => self.get_patiently(key),
            result => result,
        }
    }

    #[cold]
    fn get_patiently(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        match self.view()?.get(key) {
            Err(error) if error.kind() == ErrorKind::Conflict => {
                let _turn = self.turn.lock();
                self.await_visible()?;
                self.get_at(key, self.visible())
            }
            result => result,
        }
    }

    #[inline]
    fn get_at(&self, key: &[u8], version: u64) -> Result<Option<Vec<u8>>> {
        check_key(key)?;
        self.health.check()?;
        let own = |stored: Stored<'_>| (stored.bytes.to_vec(), stored.is_large);
        let leaf = self.tree.find(key)?;
        let (node, has_changed) = (leaf.body.page.node(), leaf.body.version > version);
        let mut found = node.search(key).ok().map(|index| own(node.cell(index).value));
        drop(leaf);
        if has_changed && let Some(old) = self.tree.history.since(version)?.value_at(key, version) {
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
        let read = self.tree.storage.read_value(&LargeValue::decode(reference)?, output);
        // Its pages may have been used again if the history has moved past this version meanwhile.
        self.tree.history.check(version)?;
        read.map_err(|error| self.health.explain(error))
    }
}

impl View<'_> {
    pub fn tree(&self) -> Result<&Tree> {
        self.engine.health.check().map(|()| &self.engine.tree)
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.engine.get_at(key, self.version)
    }

    /// Whether reads may have failed for that reason.
    pub fn is_too_old(&self) -> bool {
        self.version < self.engine.tree.history.floor()
    }

    /// Appends the value to `output`.
    pub fn read_large(&self, reference: &[u8], output: &mut Vec<u8>) -> Result<()> {
        self.engine.read_large(reference, self.version, output)
    }
}

impl Drop for View<'_> {
    fn drop(&mut self) {
        self.engine.tree.history.leave(self.version);
    }
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("View").field("version", &self.version).finish_non_exhaustive()
    }
}
