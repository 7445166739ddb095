//! How a running backup or restore keeps a prune from what it needs.
//!
//! A prune drops a pin that has expired, and a backup enters the catalog only in exchange for its pin. So a clock that
//! is wrong can make a backup fail, but cannot damage one.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use btrlog::{ErrorKind, Nonce};

use super::{Archive, Catalog, Pin, Upload};
use crate::{Error, Result, Time};

/// A process that was killed keeps its pin for this long.
const LIFETIME: Duration = Duration::from_secs(600);
const RENEWAL_PERIOD: Duration = Duration::from_secs(60);

/// Renews a pin, and removes it when dropped.
#[derive(Debug)]
pub struct Lease {
    archive: Archive,
    pub id: Nonce,
    /// The thread ends when the sender is dropped, or when it finds the pin gone.
    renewer: Option<(Sender<()>, JoinHandle<()>)>,
}

fn lost(archive: &Archive) -> Error {
    let cause = "which had not reached the store for ten minutes, unless the prune had --force";
    archive.refuse(ErrorKind::Trimmed, format!("a prune has given up on this backup, {cause}: try again"))
}

impl Archive {
    /// `choose` returns the backup to keep, and what is being uploaded. The catalog that is returned has the pin.
    pub(crate) fn pin(
        &self,
        choose: impl Fn(&Catalog, Nonce) -> Result<(Option<Nonce>, Option<Upload>)>,
    ) -> Result<(Lease, Catalog)> {
        let (id, now) = (Nonce::random()?, Time::now());
        let catalog = self.update(|catalog| {
            if catalog.pins.iter().all(|pin| pin.id != id) {
                let (backup, upload) = choose(catalog, id)?;
                // Without this, a log that is never pruned would gather them.
                catalog.pins.retain(|pin| pin.expires_at > now);
                catalog.pins.push(Pin { id, expires_at: now + LIFETIME, backup, upload });
            }
            Ok(())
        })?;
        let (archive, (stop, stopped)) = (self.clone(), mpsc::channel());
        let renew = move || {
            while stopped.recv_timeout(RENEWAL_PERIOD) == Err(RecvTimeoutError::Timeout) {
                // Any other failure is tried again in the next round.
                if archive.extend_pin(id, LIFETIME).is_err_and(|error| error.kind == ErrorKind::Trimmed) {
                    return;
                }
            }
        };
        let thread = std::thread::Builder::new().name("pg-pin".into()).spawn(renew).map_err(Error::no_thread)?;
        Ok((Lease { archive: self.clone(), id, renewer: Some((stop, thread)) }, catalog))
    }

    fn extend_pin(&self, id: Nonce, lifetime: Duration) -> Result<()> {
        let expires_at = Time::now() + lifetime;
        let extended = self.update(|catalog| {
            catalog.pins.iter_mut().find(|pin| pin.id == id).ok_or_else(|| lost(self))?.expires_at = expires_at;
            Ok(())
        });
        extended.map(drop)
    }
}

impl Lease {
    /// Fails if a renewal has found the pin gone.
    pub fn check(&self) -> Result<()> {
        match self.renewer.as_ref().is_some_and(|(_, thread)| thread.is_finished()) {
            true => Err(lost(&self.archive)),
            false => Ok(()),
        }
    }

    pub fn pin_in<'a>(&self, catalog: &'a mut Catalog) -> Result<&'a mut Pin> {
        catalog.pins.iter_mut().find(|pin| pin.id == self.id).ok_or_else(|| lost(&self.archive))
    }

    /// Leaves the pin in place for that long.
    pub fn leave_for(mut self, lifetime: Duration) -> Result<()> {
        self.stop_renewing();
        self.archive.extend_pin(self.id, lifetime)
    }

    fn stop_renewing(&mut self) -> bool {
        let Some((stop, thread)) = self.renewer.take() else { return false };
        drop(stop);
        _ = thread.join();
        true
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.stop_renewing() {
            // If this fails, the pin expires.
            _ = self.archive.update(|catalog| {
                catalog.pins.retain(|pin| pin.id != self.id);
                Ok(())
            });
        }
    }
}
