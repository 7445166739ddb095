//! Choosing the version that a read sees. Every way to read begins here, and so checks the lease.

use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use btrlog::Lsn;

use super::{Engine, POLL_INTERVAL};
use crate::keys::Key;
use crate::tree::View;
use crate::{ErrorKind, Result};

impl Engine {
    pub fn view(&self) -> Result<View<'_>> {
        let view = self.unchecked_view()?;
        self.check_current().map(|()| view)
    }

    /// It may be stale.
    pub(super) fn unchecked_view(&self) -> Result<View<'_>> {
        self.view_at(|| self.visible())
    }

    /// This view also has the commits that are not durable yet. Nothing that it shows may be reported before they are.
    pub fn speculative_view(&self) -> Result<View<'_>> {
        let view = self.view_at(|| self.applied.load(Acquire))?;
        self.check_current().map(|()| view)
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
            self.check_not_reloading()?;
        }
    }

    /// Most reads are over before the history moves on, so they register no view.
    #[inline]
    pub fn get_latest(&self, key: Key<'_>) -> Result<Option<Vec<u8>>> {
        let version = self.visible();
        let value = match self.tree.get_at(key, version) {
            _ if self.tree.history.is_thinned_after(version) => self.get_with_view(key),
            Err(error) if error.kind() == ErrorKind::Conflict => self.get_with_view(key),
            result => result,
        }?;
        self.check_current().map(|()| value)
    }

    #[cold]
    fn get_with_view(&self, key: Key<'_>) -> Result<Option<Vec<u8>>> {
        match self.unchecked_view()?.get(key) {
            Err(error) if error.kind() == ErrorKind::Conflict => {
                let _commit_lock = self.commit_lock.lock();
                self.await_visible()?;
                self.tree.get_at(key, self.visible()).or_else(|error| self.check_not_reloading().and(Err(error)))
            }
            result => result,
        }
    }

    pub fn position(&self) -> Result<Lsn> {
        self.queue.wait(self.visible())?;
        Ok(self.queue.durable_lsn())
    }

    pub fn wait_for(&self, lsn: Lsn, timeout: Duration) -> Result<bool> {
        let start = Instant::now();
        loop {
            self.health.check()?;
            let left = timeout.saturating_sub(start.elapsed());
            let has_arrived = self.queue.wait_for_lsn(lsn, left.min(POLL_INTERVAL));
            if has_arrived || left.is_zero() {
                return Ok(has_arrived);
            }
        }
    }
}
