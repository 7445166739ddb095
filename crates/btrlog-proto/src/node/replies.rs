//! Replies, and the rule that an acknowledgement leaves only after the sync.
//!
//! An acknowledgement is composed from memory, and then held until everything that had been journaled by that moment
//! is durable. Duplicates need no special case, and one datagram answers all that one disk write carried.

use std::collections::VecDeque;
use std::net::SocketAddr;

use super::fair_share::FairShare;
use super::storage::Storage;
use crate::format::record::Stamp;
use crate::journal::Mark;
use crate::net::{Outbox, Packer};
use crate::rules::Rule;
use crate::secure::Session;
use crate::wire::{Body, Direction, Frame, Header, Ranges, Refusal};
use crate::{Map, NodeId, Nonce, RangeSet};

/// Beyond these, requests are dropped until the disk or the socket has caught up.
const DEBTS_MAX: usize = 1 << 16;
const READY_SIZE_MAX: usize = 16 << 20;
/// The part of that which records may take, so that no reader crowds out acknowledgements.
const BULK_SIZE_MAX: usize = 12 << 20;
const SPARE_ACCOUNTS_MAX: usize = 1024;

/// The way back to whoever asked.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Route {
    pub address: SocketAddr,
    pub datagram_size: usize,
    /// The port of ours that was asked.
    pub port: u16,
    /// It carries the caller's rights. `None` only on a node without a secret.
    pub session: Option<Session>,
}

impl Route {
    pub fn new(address: SocketAddr, header: &Header, session: Option<Session>) -> Route {
        Route { address, datagram_size: header.datagram_size, port: header.reply_to, session }
    }
}

/// Datagrams by the socket that they leave from.
#[derive(Debug, Default)]
pub struct Outboxes {
    pub own: Outbox,
    /// Answers to what another thread has passed on. A firewall may drop replies from a port that was never asked.
    pub well_known: Outbox,
}

impl Outboxes {
    fn append(&mut self, other: &mut Outboxes) {
        self.own.append(&mut other.own);
        self.well_known.append(&mut other.well_known);
    }

    fn pack(&mut self, route: &Route, direction: Direction, node: NodeId, port: u16) -> Packer<'_> {
        let outbox = if route.port == port { &mut self.own } else { &mut self.well_known };
        let header = Header { direction, node, number: 0, datagram_size: route.datagram_size, reply_to: port };
        outbox.pack(route.address, header, route.session.clone())
    }
}

/// Where a reply about a log goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Caller {
    pub route: Route,
    pub task: u32,
    pub stamp: Stamp,
    /// The nonce of the epoch that the caller means.
    pub nonce: Nonce,
}

/// What is owed along one route.
#[derive(Debug, Default)]
struct Account {
    /// The epochs to acknowledge, with the task that each answer is for.
    acks: Vec<(Stamp, u32)>,
    refusals: Vec<(Stamp, u32, Refusal)>,
    receipts: RangeSet<u64>,
}

#[derive(Debug)]
pub(super) struct Replies {
    node: NodeId,
    port: u16,
    ready: Outboxes,
    accounts: Map<Route, Account>,
    debt_count: usize,
    /// The records in `ready`.
    pub bulk: FairShare,
    held: VecDeque<(Mark, Outboxes)>,
    spare: Vec<Outboxes>,
    spare_accounts: Vec<Account>,
}

impl Replies {
    pub fn new(node: NodeId, port: u16) -> Replies {
        Replies {
            node,
            port,
            ready: Default::default(),
            accounts: Default::default(),
            debt_count: 0,
            bulk: FairShare::new(BULK_SIZE_MAX),
            held: Default::default(),
            spare: Default::default(),
            spare_accounts: Default::default(),
        }
    }

    pub fn is_full(&self) -> bool {
        self.debt_count >= DEBTS_MAX
            || self.ready.own.bytes().len() + self.ready.well_known.bytes().len() >= READY_SIZE_MAX
    }

    /// The outbox for datagrams that promise nothing about the disk, and so need not wait for it.
    pub fn ready(&mut self) -> &mut Outbox {
        &mut self.ready.own
    }

    /// Answers now, on behalf of `node`.
    pub fn pack(&mut self, route: &Route, node: NodeId) -> Packer<'_> {
        self.ready.pack(route, if node == self.node { Direction::Reply } else { Direction::WrongId }, node, self.port)
    }

    pub fn send(&mut self, to: &Caller, body: Body<'_>) {
        self.pack(&to.route, self.node).push(&Frame { task: to.task, stamp: to.stamp, body });
    }

    fn account(&mut self, route: &Route) -> &mut Account {
        self.debt_count += 1;
        // Datagrams come in runs from one client.
        match self.accounts.last().filter(|(last, _)| *last == route) {
            Some(_) => self.accounts.last_mut().expect("it was just seen").1,
            None => self.accounts.entry(route.clone()).or_insert_with(|| self.spare_accounts.pop().unwrap_or_default()),
        }
    }

    pub fn owe_ack(&mut self, to: &Caller) {
        let acks = &mut self.account(&to.route).acks;
        if acks.last() != Some(&(to.stamp, to.task)) {
            acks.push((to.stamp, to.task));
        }
    }

    pub fn owe_refusal(&mut self, to: &Caller, refusal: Refusal) {
        self.account(&to.route).refusals.push((to.stamp, to.task, refusal));
    }

    pub fn owe_receipt(&mut self, route: &Route, number: u64) {
        self.account(route).receipts.insert(number..number + 1);
    }

    /// Writes down what is owed, to be sent once all that is now journaled is durable.
    pub fn compose(&mut self, storage: &Storage) {
        if std::mem::take(&mut self.debt_count) == 0 {
            return;
        }
        let mut outbox = self.spare.pop().unwrap_or_default();
        for (route, mut account) in self.accounts.drain(..) {
            let mut packer = outbox.pack(&route, Direction::Reply, self.node, self.port);
            account.acks.sort_unstable_by_key(|&(_, task)| task);
            account.acks.dedup();
            for (stamp, task) in account.acks.drain(..) {
                packer.push(&Frame { task, stamp, body: acknowledge(storage, stamp) });
            }
            account.refusals.sort_unstable_by_key(|&(stamp, task, refusal)| (stamp, task, refusal.lsn()));
            account.refusals.dedup_by_key(|&mut (stamp, task, _)| (stamp, task));
            for (stamp, task, refusal) in account.refusals.drain(..) {
                packer.push(&Frame { task, stamp, body: Body::Refused(refusal) });
            }
            // Last, so that a client sees what is durable before it decides what is lost.
            for numbers in account.receipts.ranges().chunks(Ranges::CAPACITY) {
                let receipt = Frame::bare(Body::Receipt(Ranges::new(numbers.iter().cloned())));
                packer.push(&Frame { task: route.port.into(), ..receipt });
            }
            account.receipts.clear();
            self.spare_accounts.extend((self.spare_accounts.len() < SPARE_ACCOUNTS_MAX).then_some(account));
        }
        self.held.push_back((storage.space.mark(), outbox));
    }

    pub fn transmit(&mut self, storage: &Storage, outbox: &mut Outboxes) {
        let is_durable = |mark| storage.space.is_durable(mark) || !Rule::AckAfterSync.holds();
        if is_durable(storage.space.mark()) {
            self.compose(storage);
        }
        while self.held.front().is_some_and(|(mark, _)| is_durable(*mark))
            && let Some((_, mut released)) = self.held.pop_front()
        {
            outbox.append(&mut released);
            self.spare.push(released);
        }
        outbox.append(&mut self.ready);
        self.bulk.clear();
    }
}

/// A seal that came after the append does not void it: the seal's own answer includes those records.
fn acknowledge(storage: &Storage, stamp: Stamp) -> Body<'static> {
    let Some(replica) = storage.logs.get(&stamp.log).map(|stored| &stored.replica) else {
        return Body::Refused(Refusal::Unknown);
    };
    if let Err(refusal) = replica.check(stamp.epoch) {
        return Body::Refused(refusal);
    }
    let (floor, commit) = (replica.state.floor, replica.state.commit);
    let held = Ranges::new(replica.records.held().from(commit).iter().map(|held| held.start.0..held.end.0));
    Body::Ack { floor, commit, held }
}
