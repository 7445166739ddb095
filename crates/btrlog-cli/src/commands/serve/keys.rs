//! The cluster's keys, as the gateway's bearer tokens.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use btrlog::blocking::Client;
use btrlog::internal::ClientExt;
use btrlog_gateway::{Denial, Keys, Need};
use btrlog_proto::KeyId;
use btrlog_proto::runtime::LoadRegistry;
use btrlog_proto::secure::{KEY_FILE_SIZE_MAX, Key, KeyFile, Rights, Secret, Secrets};

use crate::failure::{Result, failed};

const RELOAD_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct ClusterKeys {
    secrets: RwLock<Secrets>,
    /// It only grows, so an older registry lets no key back in.
    revoked: RwLock<BTreeSet<KeyId>>,
}

fn read_secrets(path: &Path) -> Result<Secrets> {
    Ok(KeyFile::from_read("secret", path, btrlog_io::read_private(path, KEY_FILE_SIZE_MAX))?.into_secrets(path)?)
}

/// Hashes compare in constant time.
fn digest(key: Key) -> blake3::Hash {
    blake3::hash(KeyFile::Key(key).encode().as_bytes())
}

impl ClusterKeys {
    /// A thread follows the secret's file and the registry. While either cannot be read, the last state holds.
    pub fn follow(client: Client, path: PathBuf) -> Result<Arc<dyn Keys>> {
        let revoked = client.run(LoadRegistry::default())?.revoked.into();
        let keys = Arc::new(ClusterKeys { secrets: read_secrets(&path)?.into(), revoked });
        let followed = Arc::downgrade(&keys);
        let follow = move || {
            while let Some(keys) = followed.upgrade() {
                std::thread::sleep(RELOAD_INTERVAL);
                if let Ok(secrets) = read_secrets(&path) {
                    *keys.secrets.write().unwrap_or_else(PoisonError::into_inner) = secrets;
                }
                if let Ok(registry) = client.run(LoadRegistry::default()) {
                    keys.revoked.write().unwrap_or_else(PoisonError::into_inner).extend(registry.revoked);
                }
            }
        };
        std::thread::Builder::new()
            .name("btrlog-keys".into())
            .spawn(follow)
            .map_err(failed("a thread cannot be started"))?;
        Ok(keys)
    }
}

impl Keys for ClusterKeys {
    fn check(&self, token: &str, need: Need, log: Option<&str>) -> Result<(), Denial> {
        let unknown =
            |problem: &str| Denial::Unknown(format!("the token {problem}: get a key from `btrlog key issue`"));
        let Ok(KeyFile::Key(key)) = KeyFile::decode(token.as_bytes()) else { return Err(unknown("is no key")) };
        let (scope, secrets) = (key.scope.clone(), self.secrets.read().unwrap_or_else(PoisonError::into_inner));
        let secret = secrets.0.iter().find(|secret| secret.fingerprint() == key.secret);
        let Some(secret) = secret.filter(|secret| digest(secret.key_for(scope.clone())) == digest(key)) else {
            return Err(unknown("is not from this cluster's secret"));
        };
        let revoked = self.revoked.read().unwrap_or_else(PoisonError::into_inner);
        if revoked.contains(&scope.id) || revoked.contains(&secret.fingerprint()) {
            return Err(unknown("has been revoked"));
        }
        scope
            .check(if need == Need::Write { Rights::Write } else { Rights::Read }, None)
            .map_err(|it| Denial::NotAllowed(it.to_string()))?;
        match log.is_none_or(|log| scope.prefix.covers(log)) {
            true => Ok(()),
            false => Err(Denial::NotAllowed(format!(
                "key {} is only for {}: use another",
                scope.id,
                scope.prefix.describe()
            ))),
        }
    }

    fn prefix(&self, token: &str) -> String {
        if let Ok(KeyFile::Key(key)) = KeyFile::decode(token.as_bytes()) {
            key.scope.prefix.as_str().into()
        } else {
            String::new()
        }
    }

    fn sign(&self, text: &str) -> Vec<String> {
        let sign = |secret: &Secret| {
            let key = blake3::derive_key(
                "btrlog gateway address",
                KeyFile::Secrets(Secrets(vec![secret.clone()])).encode().as_bytes(),
            );
            blake3::keyed_hash(&key, text.as_bytes()).to_hex()[..32].to_owned()
        };
        let revoked = self.revoked.read().unwrap_or_else(PoisonError::into_inner).clone();
        let secrets = self.secrets.read().unwrap_or_else(PoisonError::into_inner);
        secrets.0.iter().rev().filter(|secret| !revoked.contains(&secret.fingerprint())).map(sign).collect()
    }
}
