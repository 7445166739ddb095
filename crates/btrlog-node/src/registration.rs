//! Meeting the store: checking it, and entering the registry.

use std::sync::atomic::Ordering;
use std::time::Duration;

use btrlog_proto::Error;
use btrlog_proto::admin::{CheckStore, Register};
use btrlog_proto::format::keys;
use btrlog_proto::format::registry::{Registration, Registry};
use btrlog_proto::node::Identity;
use btrlog_store::Store;
use tracing::warn;

use crate::directory::Directory;
use crate::store_health::StoreHealth;
use crate::{Control, Result};

/// How long a node that is registered already waits for the store before it serves without.
const RESTART_PATIENCE: Duration = Duration::from_secs(2);

/// Before a node's first use of a store, makes sure that it enforces conditions. Without them, nothing is safe.
pub(crate) fn check_store(store: &Store, identity: &Identity, timeout: Duration) -> Result<()> {
    if identity.store_id.is_some() || store.is_directory() {
        return Ok(());
    }
    store.run(CheckStore::new(keys::CHECKS), timeout)
}

/// Whether the node may start while this store is down.
pub(crate) fn is_known(store: &Store, identity: &Identity) -> bool {
    identity.previous_id.is_none() && identity.store_url.as_deref() == Some(store.url())
}

pub(crate) fn patience(store: &Store, identity: &Identity, timeout: Duration) -> Duration {
    if is_known(store, identity) { timeout.min(RESTART_PATIENCE) } else { timeout }
}

/// Returns the registry.
pub(crate) fn register(
    store: &Store,
    directory: &Directory,
    identity: &mut Identity,
    entry: Registration,
    timeout: Duration,
    control: &Control,
    health: &StoreHealth,
) -> Result<Registry> {
    let seen = directory.read_policy().unwrap_or_else(|error| {
        warn!(%error, "going by the store's revocations alone");
        Registry::default()
    });
    let seen = if Some(seen.store_id) == identity.store_id { seen } else { Registry::default() };
    let register = Register::new(entry, identity.store_id, identity.previous_id).keeping(seen);
    match store.run(register, patience(store, identity, timeout)) {
        Ok(registry) => {
            let before = identity.clone();
            identity.store_id = Some(registry.store_id);
            identity.store_url = Some(store.url().into());
            identity.previous_id = None;
            if *identity != before {
                directory.write_identity(identity)?;
            }
            health.answered();
            control.0.is_store_confirmed.store(true, Ordering::SeqCst);
            Ok(registry)
        }
        Err(error) if is_known(store, identity) && error.is_outage() => do_without(directory, identity, health, &error),
        Err(error) => Err(error),
    }
}

/// Returns the node's own copy of the registry, and leaves registering to the policy keeper.
pub(crate) fn do_without(
    directory: &Directory,
    identity: &Identity,
    health: &StoreHealth,
    outage: &Error,
) -> Result<Registry> {
    health.lost(outage);
    Ok(Registry { store_id: identity.store_id.unwrap_or_default(), ..directory.read_policy()? })
}
