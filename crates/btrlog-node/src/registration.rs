//! Meeting the store: checking it, and entering the registry.

use std::sync::atomic::Ordering;
use std::time::Duration;

use btrlog_proto::admin::{CheckStore, Register};
use btrlog_proto::format::keys;
use btrlog_proto::format::registry::{Registration, Registry};
use btrlog_proto::node::Identity;
use btrlog_store::Store;

use crate::directory::Directory;
use crate::store_health::StoreHealth;
use crate::{Control, ErrorKind, Result};

/// How long a node that is registered already waits for the store before it serves without.
const RESTART_PATIENCE: Duration = Duration::from_secs(2);

/// Before a node's first use of a store, makes sure that it enforces conditions. Without them, nothing is safe.
pub(crate) fn check_store(store: &Store, identity: &Identity, timeout: Duration) -> Result<()> {
    if identity.store_id.is_some() || store.is_directory() {
        return Ok(());
    }
    store.run(CheckStore::new(keys::CHECKS), timeout)
}

/// Returns the registry. If the store is down, a node that it already knows takes its own copy, and leaves registering
/// to the steward.
pub(crate) fn register(
    store: &Store,
    directory: &Directory,
    identity: Identity,
    entry: Registration,
    timeout: Duration,
    control: &Control,
    health: &StoreHealth,
) -> Result<Registry> {
    let is_known = identity.previous_id.is_none() && identity.store_url.as_deref() == Some(store.url());
    let register = Register::new(entry, identity.store_id, identity.previous_id);
    match store.run(register, if is_known { timeout.min(RESTART_PATIENCE) } else { timeout }) {
        Ok(registry) => {
            let registered = Identity {
                store_id: Some(registry.store_id),
                store_url: Some(store.url().into()),
                previous_id: None,
                ..identity.clone()
            };
            if registered != identity {
                directory.write_identity(&registered)?;
            }
            health.answered();
            control.0.is_store_confirmed.store(true, Ordering::SeqCst);
            Ok(registry)
        }
        Err(error) if is_known && error.kind == ErrorKind::Unavailable => {
            health.lost(&error);
            Ok(Registry { store_id: identity.store_id.unwrap_or_default(), ..directory.read_policy()? })
        }
        Err(error) => Err(error),
    }
}
