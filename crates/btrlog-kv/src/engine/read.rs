//! Choosing the version that a read sees.

use std::sync::atomic::Ordering::Acquire;

use super::Engine;
use crate::tree::View;
use crate::{ErrorKind, Result};

impl Engine {
    pub fn view(&self) -> Result<View<'_>> {
        self.view_at(|| self.visible())
    }

    /// This view also has the commits that are not durable yet. Nothing that it shows may be reported before they are.
    pub fn speculative_view(&self) -> Result<View<'_>> {
        self.view_at(|| self.applied.load(Acquire))
    }

    fn view_at(&self, version: impl Fn() -> u64) -> Result<View<'_>> {
        loop {
            self.health.check()?;
            if let Some(view) = self.tree.view(&version) {
                return Ok(view);
            }
            // Commits that are not visible yet have outgrown the history, so nothing can be read until they are.
            let _commit_lock = self.commit_lock.lock();
            self.await_visible()?;
            if let Some(view) = self.tree.view(&version) {
                return Ok(view);
            }
        }
    }

    /// Most reads are over before the history moves on, so they register no view.
    #[inline]
    pub fn get_latest(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        match self.tree.get_at(key, self.visible()) {
            Err(error) if error.kind() == ErrorKind::Conflict => self.get_with_view(key),
            result => result,
        }
    }

    #[cold]
    fn get_with_view(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        match self.view()?.get(key) {
            Err(error) if error.kind() == ErrorKind::Conflict => {
                let _commit_lock = self.commit_lock.lock();
                self.await_visible()?;
                self.tree.get_at(key, self.visible())
            }
            result => result,
        }
    }
}
