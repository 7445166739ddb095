//! Revoking keys and setting limits: a change of the registry, and then word of it to every node.

use std::task::{Poll, ready};
use std::time::Duration;

use crate::epoch::RollCall;
use crate::format::keys;
use crate::format::manifest::Member;
use crate::format::name::Prefix;
use crate::format::quota::Quota;
use crate::format::registry::Registry;
use crate::limits::{REVOKED_MAX, TENANTS_MAX};
use crate::runtime::{Context, Edit, Machine, Update};
use crate::{ErrorKind, Instant, KeyId, Result};

/// How long a node has to read the registry and say so.
const CONFIRMATION_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub enum Amendment {
    /// A key, or a secret with all its keys. With `force`, even a secret that some node cannot do without.
    Revoke {
        id: KeyId,
        force: bool,
    },
    /// For each part of the quota, `None` leaves it as it is, and `Some(None)` lifts it.
    Limit {
        prefix: Prefix,
        changes: [Option<Option<u64>>; 4],
    },
    Unlimit(Prefix),
}

impl Amendment {
    fn apply(&self, registry: &mut Registry) -> Result<()> {
        match self {
            &Amendment::Revoke { id, force } => revoke(registry, id, force)?,
            Amendment::Limit { prefix, changes } => {
                let quota = registry.limits.entry(prefix.clone()).or_default();
                let Quota { logs, appends_per_second, bytes_per_second, unarchived_bytes } = quota;
                for (part, change) in
                    [logs, appends_per_second, bytes_per_second, unarchived_bytes].into_iter().zip(changes)
                {
                    *part = change.unwrap_or(*part);
                }
                quota.check()?;
                if registry.limits.len() > TENANTS_MAX {
                    let message = format!("{TENANTS_MAX} prefixes have limits, which is the most: remove some");
                    return Err(ErrorKind::Invalid.because(message));
                }
            }
            Amendment::Unlimit(prefix) => _ = registry.limits.remove(prefix),
        }
        Ok(())
    }
}

fn revoke(registry: &mut Registry, id: KeyId, force: bool) -> Result<()> {
    let mut secrets = registry.secrets();
    if secrets.remove(&id) {
        let stranded = registry.nodes.iter().find(|node| !node.secrets.iter().any(|it| secrets.contains(it)));
        if let Some(node) = stranded.filter(|_| !force) {
            return Err(ErrorKind::Conflict.because(format!(
                "node {} has no other secret, and would serve nobody; add one with `btrlog key rotate` and copy the \
                 file to every node, or give --force",
                node.member.id
            )));
        }
        // Its keys need no entries of their own any more.
        let is_held = |id: &KeyId| registry.nodes.iter().any(|node| node.secrets.contains(id));
        let matters = |key: &KeyId| !key.may_come_from(id) || secrets.iter().any(|&it| key.may_come_from(it));
        registry.revoked.retain(|key| matters(key) || is_held(key));
    } else if registry.revoked.iter().any(|&it| it == id) {
        return Ok(());
    } else if !force && !secrets.iter().any(|&secret| id.may_come_from(secret)) {
        let message =
            format!("{id} does not come from a secret that this cluster's nodes accept; check it, and --store");
        return Err(ErrorKind::NotFound.because(message));
    }
    registry.revoked.insert(id);
    if registry.revoked.len() > REVOKED_MAX {
        let message = format!("{REVOKED_MAX} keys are revoked, which is the most: rotate the secret and revoke that");
        return Err(ErrorKind::Invalid.because(message));
    }
    Ok(())
}

#[derive(Debug)]
pub struct Amended {
    pub registry: Registry,
    /// The nodes that have not said that the change is in force. They read the registry of their own accord too.
    pub unconfirmed: Vec<Member>,
}

#[derive(Debug)]
pub struct Amend {
    amendment: Amendment,
    update: Update<Registry>,
    telling: Option<(Registry, RollCall, Instant)>,
}

impl Amend {
    pub fn new(amendment: Amendment) -> Amend {
        Amend { amendment, update: Update::default(), telling: None }
    }
}

impl Machine for Amend {
    type Output = Amended;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Amended>> {
        let (registry, roll_call, deadline) = match &mut self.telling {
            Some(telling) => telling,
            None => {
                let store_id = crate::Nonce(cx.rng.word());
                let edit = |registry: Option<Registry>| {
                    let before = registry.unwrap_or_else(|| Registry { store_id, ..Registry::default() });
                    let mut registry = before.clone();
                    self.amendment.apply(&mut registry)?;
                    Ok(if registry == before { Edit::Keep(registry) } else { Edit::Write(registry) })
                };
                let registry = ready!(self.update.poll(cx, keys::REGISTRY, edit))?;
                cx.contacts.follow(cx.now, &registry);
                let roll_call = RollCall::new(registry.nodes.iter().map(|node| node.member.clone()));
                let deadline = cx.now + CONFIRMATION_PATIENCE.min(cx.settings.timeout);
                let roll_call = roll_call.awaiting(registry.revision);
                self.telling.insert((registry, roll_call, deadline))
            }
        };
        let is_complete = roll_call.poll(cx);
        let unconfirmed = || roll_call.answers().filter(|(_, load)| load.is_none()).map(|(member, _)| member);
        if !is_complete && !unconfirmed().all(|member| cx.contacts.is_down(cx.now, member.id)) {
            ready!(cx.sleep_until(*deadline));
        }
        Poll::Ready(Ok(Amended { registry: registry.clone(), unconfirmed: unconfirmed().cloned().collect() }))
    }
}
