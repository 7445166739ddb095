//! What the operator has decided: the secrets, the revoked keys and the tenants' limits. It may change at any time.

use std::sync::Arc;

use super::leases::Leases;
use super::tenants::Tenants;
use crate::format::registry::Registry;
use crate::rules::Rule;
use crate::secure::{Secrets, Session};

/// All of a node's workers get the same one.
#[derive(Debug, Default)]
pub struct Policy {
    pub registry: Registry,
    /// With `None`, the node serves anybody in the clear.
    pub(super) secrets: Option<Secrets>,
    pub tenants: Tenants,
    pub(super) leases: Arc<Leases>,
    /// The node's disk has been held against the registry, and is not from a snapshot.
    pub is_checked: bool,
    /// The count that its disk has.
    pub forgettings: u64,
}

impl Policy {
    /// The leases and what tenants have used carry over from `self`, and so does what is known of the disk.
    pub fn succeed(&self, secrets: Option<Secrets>, registry: &Registry) -> Policy {
        let secrets = secrets.map(|Secrets(all)| {
            Secrets(all.into_iter().filter(|secret| !registry.revoked.contains(&secret.fingerprint())).collect())
        });
        let tenants = self.tenants.succeed(&registry.limits);
        Policy { registry: registry.clone(), secrets, tenants, leases: self.leases.clone(), ..*self }
    }

    /// The policy of a node whose disk has been checked, and has this count.
    pub fn checked(self, forgettings: u64) -> Policy {
        Policy { is_checked: true, forgettings, ..self }
    }

    /// Whether it may say that it lacks a record.
    pub(super) fn may_vote(&self) -> bool {
        self.is_checked || !Rule::UncheckedNodeHasNoVote.holds()
    }

    pub(super) fn admits(&self, session: &Session) -> bool {
        let terms = session.terms();
        !self.registry.revoked.contains(&terms.scope.id)
            && self.secrets.iter().flat_map(|secrets| &secrets.0).any(|secret| secret.fingerprint() == terms.secret)
    }
}
