//! Reading the registry, and joining it.

use std::task::{Poll, ready};
use std::time::Duration;

use crate::epoch::RollCall;
use crate::format::keys;
use crate::format::registry::{Registration, Registry};
use crate::limits::NODES_MAX;
use crate::runtime::{Call, Context, Edit, Machine, Update};
use crate::wire::NodeLoad;
use crate::{ErrorKind, Instant, KeyId, NodeId, Nonce, Result};

/// A node that has not answered by then is shown as down.
const ROLL_CALL_PATIENCE: Duration = Duration::from_millis(750);

/// Every registered node, with its load if it answers.
#[derive(Debug, Default)]
pub struct Status {
    load: Option<Call>,
    asking: Option<(Registry, RollCall, Instant)>,
}

impl Machine for Status {
    type Output = Vec<(Registration, Option<NodeLoad>)>;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Self::Output>> {
        let (registry, roll_call, deadline) = match &mut self.asking {
            Some(asking) => asking,
            None => {
                let registry = ready!(cx.registry(&mut self.load))?;
                registry.check_keys(cx.contacts.keys())?;
                let roll_call = RollCall::new(registry.nodes.iter().map(|node| node.member.clone()));
                self.asking.insert((registry, roll_call, cx.now + ROLL_CALL_PATIENCE))
            }
        };
        if !roll_call.poll(cx) {
            ready!(cx.sleep_until(*deadline));
            roll_call.check_welcome(cx, Duration::ZERO)?;
        }
        Poll::Ready(Ok(registry.nodes.iter().cloned().zip(roll_call.answers().map(|(_, load)| load)).collect()))
    }
}

/// Given a [`Status`], how many more nodes may fail before a log with these settings cannot be written. `None` if it
/// cannot be written now.
pub fn failures_tolerated(
    nodes: &[(Registration, Option<NodeLoad>)],
    replicas: usize,
    write_quorum: usize,
) -> Option<usize> {
    let registry = Registry { nodes: nodes.iter().map(|(node, _)| node.clone()).collect(), ..Registry::default() };
    let is_up = |id| nodes.iter().any(|(node, load)| node.member.id == id && load.is_some());
    let candidates: Vec<_> = registry.candidates_for(replicas).map(|member| (member, is_up(member.id))).collect();
    crate::epoch::failures_tolerated(&candidates, replicas, write_quorum)
}

/// Enters a node in the registry, and returns that.
#[derive(Debug)]
pub struct Register {
    registration: Registration,
    /// The store that the node has served before.
    store_id: Option<Nonce>,
    /// The identity that the node has given up.
    previous: Option<NodeId>,
    /// The registry as the node has last seen it.
    seen: Registry,
    forgets: bool,
    is_update: bool,
    update: Update<Registry>,
}

impl Register {
    pub fn new(registration: Registration, store_id: Option<Nonce>, previous: Option<NodeId>) -> Register {
        Register {
            registration,
            store_id,
            previous,
            seen: Registry::default(),
            forgets: false,
            is_update: false,
            update: Update::default(),
        }
    }

    /// The error for a node that has served another store than this one.
    pub fn refuse_store(has_registry: bool) -> crate::Error {
        ErrorKind::Conflict.because(if has_registry {
            "it belongs to another store; give the --store that it was first started with, or use an empty directory"
        } else {
            "it belongs to another store, or this one has lost its registry; give the --store that it was first \
             started with, or put the registry back with `btrlog repair --registry`"
        })
    }

    /// Puts back what a registry that has gone back lacks of `seen`: revocations, and the node's own entry.
    pub fn keeping(self, seen: Registry) -> Register {
        Register { seen, ..self }
    }

    /// Raises the node's count of forgettings by one, unless the registry is behind the node.
    pub fn forgetting(self) -> Register {
        Register { forgets: true, ..self }
    }

    /// Updates the entry of a running node. One that has been forgotten stays so.
    pub fn again(self) -> Register {
        Register { is_update: true, ..self }
    }
}

/// A node must share a secret with the others, if they have one.
fn check_secrets(registry: &Registry, node: &Registration) -> Result<()> {
    let is_usable = |secret: &&KeyId| !registry.revoked.contains(secret);
    let others = registry.nodes.iter().filter(|other| other.member.id != node.member.id);
    let theirs: Vec<_> = others.flat_map(|other| &other.secrets).filter(is_usable).collect();
    let mut own = node.secrets.iter().filter(is_usable).peekable();
    let problem = match (node.secrets.is_empty(), own.peek().is_some()) {
        (false, false) => "its secret has been revoked; give the cluster's current one with --secret",
        _ if theirs.is_empty() || own.any(|secret| theirs.contains(&secret)) => return Ok(()),
        (true, _) => "the other nodes of this store have a secret; give the same with --secret",
        (false, true) => {
            "the other nodes of this store have another secret; give theirs with --secret, or check --store"
        }
    };
    Err(ErrorKind::Unauthorized.because(format!("not authorized: {problem}")))
}

impl Machine for Register {
    type Output = Registry;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Registry>> {
        let fresh_id = Nonce(cx.rng.word());
        let member = &self.registration.member;
        let edit = |registry: Option<Registry>| {
            if self.store_id.is_some() && self.store_id != registry.as_ref().map(|registry| registry.store_id) {
                return Err(Register::refuse_store(registry.is_some()));
            }
            let before = registry.unwrap_or_else(|| Registry { store_id: fresh_id, ..Registry::default() });
            let is_lost = before.has_lost(member.id, &self.seen);
            if self.is_update && before.node(member.id).is_none() && !is_lost {
                return Ok(Edit::Keep(before));
            }
            let mut registry = before.clone();
            // Two nodes cannot share an address, so whoever had this one is gone or will register anew.
            registry.nodes.retain(|Registration { member: other, .. }| {
                other.id == member.id || (other.address != member.address && Some(other.id) != self.previous)
            });
            registry.keep_revoked(&self.seen.revoked, &self.registration.secrets);
            if !self.is_update {
                check_secrets(&registry, &self.registration)?;
            }
            let has_room = registry.nodes.len() < NODES_MAX;
            match registry.nodes.iter_mut().find(|node| node.member.id == member.id) {
                Some(node) => {
                    let own = &self.registration;
                    node.member = member.clone();
                    node.secrets = own.secrets.clone();
                    node.starts = node.starts.max(own.starts);
                    // A count that is lower shows that the store has gone back, and only a repair may raise that.
                    if self.forgets && node.forgettings >= own.forgettings {
                        node.forgettings += 1;
                    }
                }
                None if has_room => {
                    let forgettings = if is_lost { 0 } else { self.registration.forgettings };
                    registry.nodes.push(Registration { forgettings, ..self.registration.clone() });
                }
                None => {
                    let message = format!(
                        "the store has the most nodes it can, {NODES_MAX}: drop dead ones with `btrlog forget`"
                    );
                    return Err(ErrorKind::Invalid.because(message));
                }
            }
            Ok(if registry == before { Edit::Keep(registry) } else { Edit::Write(registry) })
        };
        self.update.poll(cx, keys::REGISTRY, edit)
    }
}
