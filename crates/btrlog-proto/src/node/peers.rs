//! Heartbeats between the nodes that share an open epoch. They decide when to flush, and carry each journal's position,
//! by which a node that starts from a snapshot learns that it is behind.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use crate::format::manifest::Member;
use crate::format::registry::Registry;
use crate::journal::LogState;
use crate::limits::REPLICAS_MAX;
use crate::net::Contacts;
use crate::wire::{Body, Frame};
use crate::{Instant, NodeId};

const POSITIONS_MAX: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Health {
    Up,
    Down {
        since: Instant,
    },
    /// Another node answers at its address.
    Replaced {
        since: Instant,
    },
}

#[derive(Debug)]
struct Peer {
    member: Member,
    epochs: usize,
    health: Health,
}

#[derive(Debug)]
pub(super) struct Peers {
    own: NodeId,
    peers: BTreeMap<NodeId, Peer>,
    /// How many open epochs have each write quorum.
    quorums: [u64; REPLICAS_MAX + 1],
    /// The furthest that each region of each node has reported.
    positions: BTreeMap<(NodeId, u16), u64>,
}

impl Peers {
    pub fn new(own: NodeId) -> Peers {
        Peers { own, peers: BTreeMap::new(), quorums: Default::default(), positions: BTreeMap::new() }
    }

    /// Returns the furthest position that it has heard of.
    pub fn hear_position(&mut self, node: NodeId, region: u16, position: u64) -> u64 {
        if self.positions.len() >= POSITIONS_MAX && !self.positions.contains_key(&(node, region)) {
            return position;
        }
        *self.positions.entry((node, region)).and_modify(|known| *known = position.max(*known)).or_insert(position)
    }

    pub fn keep_positions_of(&mut self, registry: &Registry) {
        self.positions.retain(|&(node, _), _| registry.node(node).is_some());
    }

    pub fn add(&mut self, state: &LogState) {
        self.quorums[state.assignment.open.write_quorum] += 1;
        for member in state.assignment.open.members.iter().filter(|member| member.id != self.own) {
            let peer = self.peers.entry(member.id);
            peer.or_insert_with(|| Peer { member: member.clone(), epochs: 0, health: Health::Up }).epochs += 1;
        }
    }

    pub fn remove(&mut self, state: &LogState) {
        self.quorums[state.assignment.open.write_quorum] -= 1;
        for member in &state.assignment.open.members {
            if let Some(peer) = self.peers.get_mut(&member.id) {
                peer.epochs -= 1;
                if peer.epochs == 0 {
                    self.peers.remove(&member.id);
                }
            }
        }
    }

    pub fn open_logs(&self) -> u64 {
        self.quorums.iter().sum()
    }

    pub fn write_quorum_max(&self) -> u64 {
        self.quorums.iter().rposition(|&count| count > 0).unwrap_or(0) as u64
    }

    pub fn health(&self, node: NodeId) -> Health {
        self.peers.get(&node).map_or(Health::Up, |peer| peer.health)
    }

    pub fn states(&self) -> impl Iterator<Item = (NodeId, bool)> {
        self.peers.iter().map(|(&id, peer)| (id, peer.health == Health::Up))
    }

    pub fn count_down(&self, state: &LogState) -> usize {
        state.assignment.open.members.iter().filter(|member| self.health(member.id) != Health::Up).count()
    }

    /// One more failure would stop the log, or leave a record with no copy.
    pub fn is_degraded(&self, state: &LogState) -> bool {
        let open = &state.assignment.open;
        let down = self.count_down(state);
        down > 0 && down >= open.members.len() - open.write_quorum
    }

    pub fn address(&self, node: NodeId, contacts: &Contacts) -> Option<SocketAddr> {
        self.peers.get(&node).filter(|_| !contacts.is_stranger(node)).map(|peer| contacts.address(&peer.member))
    }

    /// Pings every peer. Returns whether the health of any has changed since the last beat.
    pub fn beat(&mut self, now: Instant, heartbeat: Body<'_>, contacts: &mut Contacts) -> bool {
        let mut has_changed = false;
        for (&id, peer) in &mut self.peers {
            let health = match (contacts.is_displaced(id), contacts.is_down(now, id), peer.health) {
                (true, _, Health::Replaced { since }) => Health::Replaced { since },
                (true, ..) => Health::Replaced { since: now },
                (_, true, Health::Down { since }) => Health::Down { since },
                (_, true, _) => Health::Down { since: now },
                _ => Health::Up,
            };
            has_changed |= std::mem::replace(&mut peer.health, health) != health;
            contacts.send(now, &peer.member, &Frame::bare(heartbeat.clone()));
        }
        has_changed
    }
}
