//! The client's key: reading it, following changes of its file, and knowing early what it does not allow.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use btrlog_proto::format::name::LogName;
use btrlog_proto::runtime::{LoadRegistry, Operation};
use btrlog_proto::secure::{KEY_FILE_SIZE_MAX, KeyFile, Keyring, Rights, Scope};
use btrlog_proto::{ErrorKind, Result};

use super::core::Guard;
use super::{Connection, Driver, Wait};

/// This is less than a client waits before it believes that the nodes refuse its key, so a replaced key comes in time.
const RELOAD_INTERVAL: Duration = Duration::from_millis(400);

pub(super) fn read_key(path: &Path) -> Result<Keyring> {
    let file = KeyFile::from_read("key", path, btrlog_io::read_private(path, KEY_FILE_SIZE_MAX));
    file.map(|file| file.keyring()).map_err(|error| match error.kind {
        ErrorKind::NotFound => btrlog_proto::Error { kind: ErrorKind::Unauthorized, ..error },
        _ => error,
    })
}

/// Rereads the key's file on a thread of its own, so that a slow file system delays no commit. A file that is half
/// written or gone changes nothing.
pub(super) fn follow_key(driver: &Arc<Driver>, path: PathBuf) -> std::io::Result<()> {
    // A pipe can be read only once.
    if !path.is_file() {
        return Ok(());
    }
    let (driver, path): (Weak<_>, _) = (Arc::downgrade(driver), std::path::absolute(path)?);
    let run = move || {
        let mut last = None;
        while driver.strong_count() > 0 {
            std::thread::sleep(RELOAD_INTERVAL);
            if let Some(keys) = read_key(&path).ok().filter(|keys| last.as_ref() != Some(keys))
                && let Some(driver) = driver.upgrade()
            {
                Guard::new(&driver).client.set_keys(last.insert(keys).clone());
            }
        }
    };
    btrlog_io::without_signals(|| std::thread::Builder::new().name("btrlog-key".into()).spawn(run)).map(drop)
}

impl Connection {
    /// Fails unless the key has these rights and the registry accepts it. Returns the key's scope, if there is a key.
    pub async fn authorize(&self, rights: Rights, log: Option<&LogName>) -> Result<Option<Scope>> {
        self.check_rights(rights, log)?;
        self.admission().await.map(|()| self.scope())
    }

    /// What the key allows, or `None` without a key.
    pub fn scope(&self) -> Option<Scope> {
        Some(self.lock().client.keys()?.0.first()?.scope.clone())
    }

    /// Checks the key's rights to a log, or without one to the whole cluster. The nodes and the store enforce them, so
    /// this only spares the wait for their refusal.
    pub fn check_rights(&self, rights: Rights, log: Option<&LogName>) -> Result<()> {
        self.scope().map_or(Ok(()), |scope| scope.check(rights, log))
    }

    /// Fails if the registry shows that the key is missing, foreign or revoked. It asks at once, and only until it
    /// has once succeeded.
    pub fn admission(&self) -> impl Future<Output = Result<()>> {
        let is_admitted = &self.driver().is_admitted;
        let loading = (!is_admitted.load(Relaxed)).then(|| self.start(|_| Operation::Running(LoadRegistry::default())));
        async move {
            if let Some(loading) = loading {
                let registry = loading.wait(Wait::NEWS, |operation, _| operation.take_result()).await?;
                registry.check_keys(self.lock().client.keys())?;
                is_admitted.store(true, Relaxed);
            }
            Ok(())
        }
    }
}
