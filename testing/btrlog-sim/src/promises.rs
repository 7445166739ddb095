//! What nodes have said on the wire, checked against what they remember after a restart.
//!
//! A broken promise loses a record only if further faults line up. Catching it here needs no such luck.

use std::collections::{BTreeMap, BTreeSet};

use btrlog_proto::format::record::Stamp;
use btrlog_proto::node::Replica;
use btrlog_proto::wire::{Body, Datagram, Direction};
use btrlog_proto::{Lsn, NodeId, RangeSet};

use crate::checker::ensure;

#[derive(Debug, Default)]
struct Promise {
    durable: RangeSet<Lsn>,
    is_sealed: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Promises {
    given: BTreeMap<(NodeId, Stamp), Promise>,
    /// The nodes whose disks have gone back. Until that has been checked, they must not vote.
    voided: BTreeSet<NodeId>,
}

impl Promises {
    pub fn void(&mut self, node: NodeId) {
        self.voided.insert(node);
    }

    /// Returns whether it was void.
    pub fn reinstate(&mut self, node: NodeId) -> bool {
        self.voided.remove(&node)
    }

    pub fn is_void(&self, node: NodeId) -> bool {
        self.voided.contains(&node)
    }

    pub fn overhear(&mut self, bytes: &[u8]) {
        let Some(datagram) = Datagram::parse(bytes).filter(|it| it.header.direction == Direction::Reply) else {
            return;
        };
        let node = datagram.header.node;
        for frame in datagram.flatten() {
            match frame.body {
                Body::Ack { held, .. } => {
                    let promise = self.given.entry((node, frame.stamp)).or_default();
                    held.iter().for_each(|range| promise.durable.insert(Lsn(range.start)..Lsn(range.end)));
                }
                Body::Summary { holdings, .. } if holdings.is_final => {
                    ensure!(!self.voided.contains(&node), "a node voted by a disk that is from a snapshot");
                    self.given.entry((node, frame.stamp)).or_default().is_sealed = true
                }
                _ => {}
            }
        }
    }

    /// A node that has taken a new identity has promised nothing. It may forget a log whose epoch `is_closed`, but only
    /// as a whole.
    pub fn check(&self, node: NodeId, replicas: &[&Replica], is_closed: impl Fn(Stamp) -> bool) {
        for ((_, stamp), promise) in self.given.iter().filter(|((id, _), _)| *id == node) {
            let replica =
                replicas.iter().find(|replica| replica.state.log == stamp.log && replica.epoch() >= stamp.epoch);
            let is_forgotten = is_closed(*stamp) && replicas.iter().all(|replica| replica.state.log != stamp.log);
            ensure!(replica.is_some() || is_forgotten, "a node forgot epoch {} in a restart", stamp.epoch);
            let Some(replica) = replica.filter(|replica| replica.check(stamp.epoch).is_ok()) else { continue };
            ensure!(
                replica.state.sealed || !promise.is_sealed,
                "a node forgot its seal of epoch {} in a restart",
                stamp.epoch
            );
            for range in promise.durable.ranges() {
                let missing = replica.records.held().first_missing(range.start.max(replica.state.floor + 1));
                ensure!(missing >= range.end, "a node acknowledged LSN {missing}, and forgot it in a restart");
            }
        }
    }
}
