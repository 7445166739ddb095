//! The registry: the store's identity, the nodes that serve it, and whom they serve.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::document::{Document, Revised};
use super::manifest::{Member, is_default};
use super::name::Prefix;
use super::quota::Quota;
use crate::limits::{NODES_MAX, REVOKED_MAX, SECRETS_MAX, TENANTS_MAX};
use crate::rules::Rule;
use crate::{KeyId, NodeId, Nonce};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registration {
    #[serde(flatten)]
    pub member: Member,
    pub memory_only: bool,
    /// New epochs leave it out.
    pub draining: bool,
    /// The fingerprints of those that it holds. With none, it serves anybody in the clear.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<KeyId>,
    /// How often it has started and checked its disk. A disk that counts fewer is from a snapshot.
    #[serde(default, skip_serializing_if = "is_default")]
    pub starts: u64,
    /// Rises before it forgets closed logs. A store that counts fewer than the node has gone back, and may show their
    /// epochs open.
    #[serde(default, skip_serializing_if = "is_default")]
    pub forgettings: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registry {
    /// Rises with every change, so that no two versions have the same bytes.
    pub revision: u64,
    /// A node's directory remembers it, so that the node never archives into another store.
    pub store_id: Nonce,
    pub nodes: Vec<Registration>,
    /// Keys and secrets.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub revoked: BTreeSet<KeyId>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub limits: BTreeMap<Prefix, Quota>,
    /// A node that repeats this has read this very store, and not a copy of it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mark: Nonce,
}

impl Registry {
    pub fn node(&self, id: NodeId) -> Option<&Registration> {
        self.nodes.iter().find(|node| node.member.id == id)
    }

    /// Whether this is from before the node last forgot logs. With no entry for the node, no epoch here names it.
    pub fn is_behind(&self, node: NodeId, forgettings: u64) -> bool {
        self.node(node).is_some_and(|entry| entry.forgettings < forgettings) && Rule::ForgettingIsCounted.holds()
    }

    /// Whether it lacks `node` because it is older than `seen`. Forgetting a node raises the revision.
    pub fn has_lost(&self, node: NodeId, seen: &Registry) -> bool {
        self.node(node).is_none() && seen.node(node).is_some() && self.revision <= seen.revision
    }

    /// Takes over the revocations that a node with these secrets has seen. Those of keys whose secret is out of use are
    /// left out, as they are when that secret is revoked.
    pub fn keep_revoked(&mut self, seen: &BTreeSet<KeyId>, own_secrets: &[KeyId]) {
        let held: BTreeSet<_> = self.nodes.iter().flat_map(|node| &node.secrets).chain(own_secrets).copied().collect();
        let is_in_use = |secret: &&KeyId| !self.revoked.contains(secret) && !seen.contains(secret);
        let matters = |id: &&KeyId| held.contains(id) || held.iter().filter(is_in_use).any(|&it| id.may_come_from(it));
        let missing: Vec<_> = seen.difference(&self.revoked).filter(matters).copied().collect();
        self.revoked.extend(missing.into_iter().take(REVOKED_MAX - self.revoked.len()));
    }

    /// Those that some node holds, and that have not been revoked.
    pub fn secrets(&self) -> BTreeSet<KeyId> {
        self.nodes.iter().flat_map(|node| &node.secrets).copied().filter(|it| !self.revoked.contains(it)).collect()
    }

    /// The nodes that a new epoch may choose from.
    pub fn candidates(&self) -> impl Iterator<Item = &Member> {
        self.nodes.iter().filter(|node| !node.draining).map(|node| &node.member)
    }

    /// The candidates without memory-only nodes, if there are enough others. Those being down is no reason to stop
    /// syncing.
    pub fn candidates_for(&self, replicas: usize) -> impl Iterator<Item = &Member> {
        let nodes = self.nodes.iter().filter(|node| !node.draining);
        let has_enough_disks = nodes.clone().filter(|node| !node.memory_only).count() >= replicas;
        nodes.filter(move |node| !(has_enough_disks && node.memory_only)).map(|node| &node.member)
    }
}

impl Document for Registry {
    const KIND: &'static str = "registry";
    const VERSION: u8 = 2;
    const REMEDY: &'static str = "put back any earlier one, or a node's file `policy`, with `btrlog repair --registry`";

    fn is_consistent(&self) -> bool {
        let ids: BTreeSet<_> = self.nodes.iter().map(|node| node.member.id).collect();
        self.nodes.len() <= NODES_MAX
            && ids.len() == self.nodes.len()
            && self.revision < u64::MAX
            && self.nodes.iter().all(|node| node.secrets.len() <= SECRETS_MAX)
            && self.nodes.iter().all(|node| node.starts.max(node.forgettings) < 1 << 60)
            && self.revoked.len() <= REVOKED_MAX
            && self.limits.len() <= TENANTS_MAX
            && self.limits.values().all(|quota| quota.check().is_ok())
    }
}

impl Revised for Registry {
    fn revision_mut(&mut self) -> &mut u64 {
        &mut self.revision
    }
}
