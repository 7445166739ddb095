//! What a node's driver does with the registry: checking its disk, registering, and raising its count of forgettings.
//!
//! A real node checks its disk before it serves, unless the store is down. Here it always serves first, without a vote.

use std::sync::Arc;

use btrlog_proto::admin::{Recall, Register};
use btrlog_proto::client::Client;
use btrlog_proto::format::manifest::Member;
use btrlog_proto::format::registry::{Registration, Registry};
use btrlog_proto::node::Policy;
use btrlog_proto::runtime::{Handle, LoadRegistry, Machine, Operation};
use btrlog_proto::secure::Secrets;
use btrlog_proto::{Instant, Result};

use crate::Config;
use crate::host::Host;

#[derive(Debug, Default)]
enum Chore {
    #[default]
    None,
    Load(Handle<Operation<LoadRegistry>>),
    Recall(Handle<Operation<Recall>>),
    Register(Handle<Operation<Register>>),
}

#[derive(Debug, Default)]
pub(crate) struct PolicyKeeper {
    chore: Chore,
    /// Of each region, as recovery has found it.
    positions: Vec<u64>,
    registry: Registry,
    policy: Arc<Policy>,
    is_counted: bool,
    pub is_registered: bool,
    pub wants_refresh: bool,
}

/// What the world has to do after a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Turn {
    Idle,
    Acted,
    /// The disk has passed its check.
    Trusted,
    /// The disk is from a snapshot, so the node must start again under a new identity.
    Behind,
}

impl PolicyKeeper {
    pub fn new(positions: Vec<u64>) -> PolicyKeeper {
        PolicyKeeper { positions, ..PolicyKeeper::default() }
    }
}

fn take<M: Machine>(client: &mut Client, handle: &Handle<Operation<M>>) -> Option<Result<M::Output>> {
    client.result(handle).inspect(|_| client.remove(handle.id()))
}

impl Host {
    pub fn publish(&mut self, now: Instant, config: &Config) {
        let registry = Registry { limits: config.limits.clone(), ..self.policy_keeper.registry.clone() };
        let policy = self.policy_keeper.policy.succeed(config.secret().map(|secret| Secrets(vec![secret])), &registry);
        let policy = if self.policy_keeper.is_registered { policy.checked(self.identity.forgettings) } else { policy };
        self.policy_keeper.policy = Arc::new(policy);
        self.threads.iter_mut().for_each(|thread| thread.worker.handle_policy(now, self.policy_keeper.policy.clone()));
    }

    pub fn attend(&mut self, now: Instant, config: &Config, member: impl FnOnce() -> Member) -> Turn {
        let Some(first) = self.threads.first_mut() else { return Turn::Idle };
        let client = first.worker.client();
        let mut turn = Turn::Acted;
        match &self.policy_keeper.chore {
            Chore::None => turn = Turn::Idle,
            Chore::Load(handle) => match take(client, handle) {
                None => return Turn::Idle,
                Some(Err(_)) => {}
                Some(Ok(registry)) if self.policy_keeper.is_counted => {
                    self.policy_keeper.registry = registry;
                    self.policy_keeper.wants_refresh = false;
                    self.publish(now, config);
                }
                Some(Ok(registry)) if self.identity.is_from_snapshot(&registry) => return Turn::Behind,
                Some(Ok(registry)) => {
                    let recall = Recall::new(self.identity.node_id, self.policy_keeper.positions.clone(), &registry);
                    self.policy_keeper.chore = Chore::Recall(client.run(now, recall));
                    return self.attend(now, config, member).max_acted();
                }
            },
            Chore::Recall(handle) => match take(client, handle) {
                None => return Turn::Idle,
                Some(Ok(true)) => return Turn::Behind,
                Some(_) => {
                    self.identity.starts += 1;
                    self.policy_keeper.is_counted = true;
                    turn = Turn::Trusted;
                }
            },
            Chore::Register(handle) => match take(client, handle) {
                None => return Turn::Idle,
                Some(Err(_)) => {}
                Some(Ok(registry)) => {
                    self.identity.store_id = Some(registry.store_id);
                    self.identity.previous_id = None;
                    self.identity.follow(&registry);
                    self.policy_keeper.registry = registry;
                    self.policy_keeper.is_registered = true;
                    self.publish(now, config);
                }
            },
        }
        self.policy_keeper.chore = self.next_chore(now, config, member);
        if matches!(self.policy_keeper.chore, Chore::None) { turn } else { turn.max_acted() }
    }

    fn next_chore(&mut self, now: Instant, config: &Config, member: impl FnOnce() -> Member) -> Chore {
        let (identity, PolicyKeeper { registry, is_counted, is_registered, wants_refresh, .. }) =
            (&self.identity, &mut self.policy_keeper);
        *wants_refresh |= self.threads.iter_mut().fold(false, |wants, thread| thread.worker.poll_refresh() | wants);
        // A real policy keeper tries again every few seconds, in vain.
        let can_rise = registry.node(identity.node_id).is_some_and(|own| own.forgettings >= identity.forgettings);
        let forgets =
            *is_registered && can_rise && self.threads.iter().any(|thread| thread.worker.wants_count_raised());
        let client = self.threads[0].worker.client();
        if *is_counted && (forgets || !*is_registered) {
            let entry = Registration {
                member: member(),
                memory_only: self.regions.is_empty(),
                draining: false,
                secrets: config.secret().iter().map(|secret| secret.fingerprint()).collect(),
                starts: identity.starts,
                forgettings: identity.forgettings,
            };
            let register = Register::new(entry, identity.store_id, identity.previous_id);
            Chore::Register(client.run(now, if forgets { register.again().forgetting() } else { register }))
        } else if *wants_refresh || !*is_counted {
            Chore::Load(client.run(now, LoadRegistry::default()))
        } else {
            Chore::None
        }
    }
}

impl Turn {
    fn max_acted(self) -> Turn {
        if self == Turn::Idle { Turn::Acted } else { self }
    }
}
