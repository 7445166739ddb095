//! The cluster's secret, and the keys that are derived from it.

use std::fmt;
use std::str::FromStr;

use bytes::BufMut;
use ring::{digest, hkdf};

use super::random;
use crate::format::codec::Input;
use crate::format::name::{LogName, Prefix};
use crate::format::registry::Registry;
use crate::{Error, ErrorKind, KeyId, Result};

/// Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rights {
    Read,
    Write,
    Admin,
    /// The rights of whoever holds the secret itself. No key is issued with it.
    Node,
}

const RIGHTS: [(Rights, &str); 4] =
    [(Rights::Read, "read"), (Rights::Write, "write"), (Rights::Admin, "admin"), (Rights::Node, "node")];

impl fmt::Display for Rights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(RIGHTS[*self as usize].1)
    }
}

/// Takes a list such as `read,write`, and keeps the highest.
impl FromStr for Rights {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Rights, Self::Err> {
        let one = |word: &str| RIGHTS[..3].iter().find(|(_, name)| word.eq_ignore_ascii_case(name)).map(|it| it.0);
        let all: Option<Vec<_>> = text.split([',', ' ']).filter(|word| !word.is_empty()).map(one).collect();
        all.and_then(|all| all.into_iter().max()).ok_or("choose from read, write and admin, such as read,write")
    }
}

/// What a key may do. It is no secret, and changing it gives a key that no node accepts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scope {
    pub id: KeyId,
    pub rights: Rights,
    pub prefix: Prefix,
}

impl Scope {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = self.id.0.to_le_bytes().to_vec();
        out.put_slice(&[self.rights as u8, self.prefix.as_str().len() as u8]);
        out.put_slice(self.prefix.as_str().as_bytes());
        out
    }

    pub(super) fn decode(input: &mut Input<'_>) -> Option<Scope> {
        let id = KeyId(input.u64()?);
        let rights = RIGHTS.get(usize::from(input.u8()?))?.0;
        let size = input.u8()?;
        Some(Scope { id, rights, prefix: Prefix::new(std::str::from_utf8(input.bytes(size.into())?).ok()?).ok()? })
    }

    /// Stands for the scope in a hello, so that a listener on the network learns no prefix.
    pub(super) fn digest(&self) -> [u8; 32] {
        digest::digest(&digest::SHA256, &self.encode()).as_ref().try_into().expect("SHA-256 has 32 bytes")
    }

    pub fn allows(&self, rights: Rights, log: &str) -> bool {
        self.rights >= rights && self.prefix.covers(log)
    }

    /// Whether it may act on the cluster itself.
    pub fn is_operator(&self) -> bool {
        self.rights >= Rights::Admin && self.prefix.is_empty()
    }

    /// Where a listing of the names that start with `prefix` begins for it. That may still find some that it does not
    /// cover.
    pub fn narrow<'a>(&'a self, prefix: &'a str) -> Result<&'a str> {
        match self.prefix.as_str() {
            _ if prefix.starts_with(&self.prefix.folder()) => Ok(prefix),
            own if own.starts_with(prefix) => Ok(own),
            _ => Err(self.refuse(format!("is only for {}", self.prefix.describe()))),
        }
    }

    fn refuse(&self, problem: String) -> Error {
        let message = format!("not authorized: key {} {problem}; get another with `btrlog key issue`", self.id);
        ErrorKind::Unauthorized.because(message)
    }

    /// Checks its rights on a log or, without one, on the whole cluster.
    pub fn check(&self, rights: Rights, log: Option<&LogName>) -> Result<()> {
        let prefix = &self.prefix;
        let problem = match log {
            _ if self.rights < rights => format!("has only `{}` rights, and this takes `{rights}`", self.rights),
            Some(log) if !prefix.covers(log.as_str()) => format!("is only for {}", prefix.describe()),
            None if rights >= Rights::Admin && !prefix.is_empty() => {
                format!("is only for {}, and this concerns the whole cluster", prefix.describe())
            }
            _ => return Ok(()),
        };
        Err(self.refuse(problem))
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct Key {
    /// The fingerprint of the secret that it comes from.
    pub secret: KeyId,
    pub scope: Scope,
    pub(super) material: [u8; 32],
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").field("secret", &self.secret).field("scope", &self.scope).finish_non_exhaustive()
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct Secret {
    pub(super) material: [u8; 32],
    fingerprint: KeyId,
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Secret").field(&self.fingerprint).finish()
    }
}

/// HKDF-Expand. The secret is random already, so there is nothing to extract.
fn expand(material: &[u8; 32], info: &[&[u8]]) -> [u8; 32] {
    let key = hkdf::Prk::new_less_safe(hkdf::HKDF_SHA256, material);
    let mut out = [0; 32];
    key.expand(info, hkdf::HKDF_SHA256).and_then(|derived| derived.fill(&mut out)).expect("32 bytes are one block");
    out
}

/// A key's id starts with this many bits of its secret's fingerprint.
const FAMILY_BITS: u32 = 16;

impl KeyId {
    /// Whether this may be the id of a key that comes from `secret`.
    pub fn may_come_from(self, secret: KeyId) -> bool {
        (self.0 ^ secret.0).leading_zeros() >= FAMILY_BITS
    }
}

impl Secret {
    pub fn generate() -> Secret {
        Secret::from_bytes(random())
    }

    pub fn from_bytes(material: [u8; 32]) -> Secret {
        let derived = expand(&material, &[b"btrlog fingerprint"]);
        Secret { material, fingerprint: KeyId(Input(&derived).u64().expect("32 bytes hold 8")) }
    }

    pub fn fingerprint(&self) -> KeyId {
        self.fingerprint
    }

    pub(super) fn derive(&self, scope_digest: &[u8; 32]) -> [u8; 32] {
        expand(&self.material, &[b"btrlog key", scope_digest])
    }

    pub fn key_for(&self, scope: Scope) -> Key {
        Key { secret: self.fingerprint, material: self.derive(&scope.digest()), scope }
    }

    pub fn issue(&self, rights: Rights, prefix: Prefix) -> Key {
        let own = u64::MAX >> FAMILY_BITS;
        let id = KeyId((self.fingerprint.0 & !own) | (u64::from_le_bytes(random()) & own));
        self.key_for(Scope { id, rights, prefix })
    }
}

/// Those that a node accepts, oldest first. There are several while the secret is being replaced.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Secrets(pub Vec<Secret>);

impl Secrets {
    pub fn fingerprints(&self) -> Vec<KeyId> {
        self.0.iter().map(Secret::fingerprint).collect()
    }

    pub fn keyring(&self) -> Keyring {
        let own = |it: &Secret| it.key_for(Scope { id: it.fingerprint, rights: Rights::Node, prefix: Prefix::ALL });
        Keyring(self.0.iter().rev().map(own).collect())
    }
}

/// The keys that a client tries, in order. All have the same rights.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Keyring(pub Vec<Key>);

impl Registry {
    /// Says at once what the nodes would say to a client with these keys. Only they enforce it.
    pub fn check_keys(&self, keys: Option<&Keyring>) -> Result<()> {
        let secrets = self.secrets();
        let is_secured = self.nodes.iter().any(|node| !node.secrets.is_empty());
        let is_good = |key: &Key| secrets.contains(&key.secret) && !self.revoked.contains(&key.scope.id);
        let problem = match keys.map(|keys| keys.0.as_slice()) {
            None if is_secured => "this cluster needs a key; give one with `ClientOptions::key_file`".into(),
            Some(keys @ [Key { scope, secret, .. }, ..]) if !self.nodes.is_empty() && !keys.iter().any(is_good) => {
                let problem = if !is_secured {
                    "is of no use, since the nodes have no secret and would speak in the clear; drop the key, or give them a secret"
                } else if self.revoked.contains(&scope.id) || self.revoked.contains(secret) {
                    "has been revoked; get another with `btrlog key issue`"
                } else {
                    "comes from a secret that no node of this cluster has; check the store's URL, or get another with `btrlog key issue`"
                };
                format!("key {} {problem}", scope.id)
            }
            _ => return Ok(()),
        };
        Err(ErrorKind::Unauthorized.because(format!("not authorized: {problem}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rights_are_read_as_people_list_them() {
        let parsed = ["read", "read,write", "Write, read", "admin,", "", "node", "rw"].map(|it| it.parse().ok());
        let [read, write, admin] = [Rights::Read, Rights::Write, Rights::Admin].map(Some);
        assert_eq!(parsed, [read, write, write, admin, None, None, None]);
    }

    #[test]
    fn every_part_of_a_scope_changes_the_key() {
        let secret = Secret::from_bytes([7; 32]);
        let key = secret.issue(Rights::Read, Prefix::new("a/").unwrap());
        assert!(key.scope.id.may_come_from(secret.fingerprint()));
        assert_eq!(secret.key_for(key.scope.clone()), key);
        for scope in [
            Scope { id: KeyId(key.scope.id.0 ^ 1), ..key.scope.clone() },
            Scope { rights: Rights::Write, ..key.scope.clone() },
            Scope { prefix: Prefix::ALL, ..key.scope.clone() },
        ] {
            assert_ne!(secret.key_for(scope).material, key.material);
        }
    }
}
