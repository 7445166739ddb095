//! The whole world at one instant.

use btrlog_proto::Nonce;
use btrlog_proto::format::manifest::{Manifest, Standing};

use super::bounds::CLIENTS_MAX;
use super::client::{Client, Phase};
use super::node::{Audience, Node};
use crate::cache::Shared;
use crate::image::Image;
use crate::records::{Batch, ByEpoch, LSNS_MAX, NODES, Records, lsn, small, stamp};

/// The store, the nodes, the clients and what is on its way between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct State {
    pub(crate) manifest: Shared<Manifest>,
    pub(crate) segments: ByEpoch<Records>,
    /// The contents of the tail objects that the manifest names.
    pub(crate) tails: ByEpoch<Records>,
    /// Sorted, since nothing else refers to a node.
    pub(crate) nodes: [Shared<Node>; NODES],
    pub(crate) clients: [Client; CLIENTS_MAX],
    pub(crate) wipes: u8,
    pub(crate) batch: Batch,
    /// For each LSN, a bit for each value that was ever acknowledged, readable or archived there.
    pub(crate) shown: [u8; LSNS_MAX],
    /// A client has met what the shipped code reports as corruption.
    pub(crate) has_alarm: bool,
}

impl State {
    pub(crate) fn last_epoch(&self) -> u8 {
        small(self.manifest.epoch.0)
    }

    pub(crate) fn epochs(&self) -> impl Iterator<Item = u8> + use<> {
        1..self.last_epoch() + 1
    }

    pub(crate) fn first(&self, epoch: u8) -> u8 {
        let closed = self.manifest.closed_epoch(stamp(epoch).epoch);
        small(closed.map_or(self.manifest.next_lsn, |closed| closed.first).0)
    }

    /// What the store says of an epoch in which `commit` is known to be committed.
    pub(crate) fn standing(&self, epoch: u8, commit: u8) -> Standing {
        let manifest = &self.manifest;
        let epoch = stamp(epoch).epoch;
        let nonce = manifest.closed_epoch(epoch).map(|it| it.nonce).or(manifest.open.as_ref().map(|it| it.nonce));
        manifest.standing(epoch, nonce.unwrap_or(Nonce(0)), lsn(commit))
    }

    /// `None` while the epoch is open.
    pub(crate) fn end(&self, epoch: u8) -> Option<u8> {
        self.manifest.closed_epoch(stamp(epoch).epoch).map(|closed| small(closed.ending.end.0))
    }

    /// Each client that has written in `epoch`, with the commit point that it reached there.
    pub(crate) fn writers(&self, epoch: u8) -> impl Iterator<Item = (u8, u8)> {
        (0..).zip(&self.clients).filter_map(move |(writer, client)| Some((writer, client.commits[epoch]?)))
    }

    pub(crate) fn images(&self) -> impl Iterator<Item = Image> {
        self.nodes.iter().filter_map(|node| node.image)
    }

    /// What a reader can get from the node of `image`, with a watermark from any member or from the writer.
    pub(crate) fn readable(&self, image: Image) -> Records {
        let of_members = self.images().filter(|other| other.epoch == image.epoch && !other.closed);
        let of_members = of_members.map(|other| other.commit);
        let commit = self.writers(image.epoch).map(|(_, commit)| commit).chain(of_members).max();
        image.records.filter(|at| Some(at) <= commit)
    }

    /// What a reader gets from the store alone.
    pub(crate) fn stored(&self, epoch: u8, at: u8) -> Option<u8> {
        let is_named = || {
            let mut tails = self.manifest.tails();
            tails.any(|(of, _, lsns)| small(of.0) == epoch && (lsns.start.0..lsns.end.0).contains(&at.into()))
        };
        self.segments[epoch].get(at).or_else(|| self.tails[epoch].get(at).filter(|_| is_named()))
    }

    pub(crate) fn show(&mut self, at: u8, writer: u8) {
        self.shown[usize::from(at) - 1] |= 1 << writer;
    }

    pub(crate) fn archive(&mut self, epoch: u8, records: Records) {
        for (at, writer) in records.iter() {
            self.segments[epoch].set(at, writer);
            self.show(at, writer);
        }
    }

    pub(crate) fn audience(&self) -> Audience {
        let open_bit = |manifest: &Manifest| manifest.open.as_ref().map_or(0, |open| 1 << open.epoch.0);
        let mut audience = Audience { recoveries: open_bit(&self.manifest), ..Audience::default() };
        for (client, writer) in self.clients.iter().zip(&mut audience.writers) {
            match client.phase {
                Phase::Replicating => *writer = (client.epoch, client.commit()),
                Phase::Loaded(manifest, None) => audience.recoveries |= open_bit(&manifest),
                _ => {}
            }
        }
        audience
    }
}
