//! The whole world at one instant.

use btrlog_proto::format::manifest::Manifest;

use super::bounds::CLIENTS_MAX;
use super::client::Client;
use super::node::Node;
use crate::audit::Object;
use crate::cache::Shared;
use crate::ledger::Ledger;
use crate::records::{ByEpoch, EPOCHS_MAX, NODES, Records, lsn, small};

pub(super) const REAL: usize = 0;
/// The copy, or the backup.
pub(super) const SPARE: usize = 1;

/// Its registry's entries are kept with the nodes, so that those can be sorted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Store {
    pub manifest: Shared<Manifest>,
    /// By the epoch's number alone, as in their keys.
    pub segments: ByEpoch<Records>,
    /// The last that each client has uploaded, with its epoch.
    pub tails: [(u8, Records); CLIENTS_MAX],
}

impl Store {
    pub fn new(manifest: Shared<Manifest>) -> Store {
        Store { manifest, segments: Default::default(), tails: Default::default() }
    }

    pub fn objects(&self) -> Vec<Object> {
        let epochs = 1..=EPOCHS_MAX as u8;
        let segments = epochs.flat_map(|epoch| self.segments[epoch].iter().map(move |(at, _)| (epoch, at)));
        let tails = (0..).zip(self.tails).filter(|(_, (epoch, _))| *epoch > 0);
        let tails = tails.map(|(nonce, (epoch, _))| Object::Tail { epoch, nonce });
        segments.map(|(epoch, at)| Object::Segment { epoch, at }).chain(tails).collect()
    }

    /// Each LSN and value in any object.
    pub fn contents(&self) -> impl Iterator<Item = (u8, u8)> {
        let segments = (1..=EPOCHS_MAX as u8).map(|epoch| self.segments[epoch]);
        segments.chain(self.tails.map(|(_, records)| records)).flat_map(Records::iter)
    }

    /// Copies the tails that the manifest names to segments. Their entries stay, which changes nothing for readers.
    pub fn promote_tails(&mut self) {
        for (epoch, nonce, _) in self.manifest.tails() {
            self.segments[small(epoch.0)].extend(self.tails[nonce.0 as usize].1);
        }
    }

    /// What a reader gets of a closed epoch.
    pub fn read(&self, at: u8) -> Option<u8> {
        let closed =
            self.manifest.closed.iter().find(|closed| (closed.first..=closed.ending.end).contains(&lsn(at)))?;
        let tail = || self.tails[closed.ending.tail?.nonce.0 as usize].1.get(at);
        self.segments[small(closed.epoch.0)].get(at).or_else(tail)
    }
}

/// The stores, the nodes and the clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct State {
    pub(super) stores: [Store; 2],
    pub(super) has_spare: bool,
    /// Sorted, since nothing else refers to a node.
    pub(super) nodes: [Node; NODES],
    pub(super) clients: [Client; CLIENTS_MAX],
    pub(super) moves: u8,
    pub(super) ledger: Ledger,
    /// A bit for each LSN of which the fault has destroyed an object.
    pub(super) destroyed: u8,
}
