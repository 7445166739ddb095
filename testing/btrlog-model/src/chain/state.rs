//! The whole world at one instant.

use btrlog_proto::format::link::{Link, Place, SEGMENT_EPOCH};
use btrlog_proto::format::manifest::Manifest;

use super::appender::Appender;
use super::bounds::CLIENTS_MAX;
use crate::audit::Object;
use crate::cache::Shared;
use crate::ledger::Ledger;
use crate::records::{LSNS_MAX, Records, lsn, small};

/// A record's value is the number of its append, which is also its link's id. No append has this one.
pub(super) const JUNK: u8 = LSNS_MAX as u8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Store {
    pub manifest: Option<Shared<Manifest>>,
    pub segments: Records,
    /// For each append, a bit for each revision at which it has a blob.
    pub blobs: [u16; LSNS_MAX],
}

impl Store {
    /// Each with its revision and its id.
    pub fn blobs(&self) -> impl Iterator<Item = (u8, u8)> + use<> {
        let revisions = |bits: u16| (0..(u16::BITS - bits.leading_zeros()) as u8).filter(move |at| bits >> at & 1 == 1);
        (0..).zip(self.blobs).flat_map(move |(id, bits)| revisions(bits).map(move |revision| (revision, id)))
    }

    pub fn objects(&self) -> Vec<Object> {
        let segments = self.segments.iter().map(|(at, _)| Object::Segment { epoch: small(SEGMENT_EPOCH.0), at });
        segments.chain(self.blobs().map(|(revision, id)| Object::Blob { revision, id })).collect()
    }

    /// `None` if its blob has gone.
    pub fn fetch(&self, link: &Link) -> Option<u8> {
        let id = small(link.id.0);
        match link.place {
            Place::Inline(_) => Some(id),
            Place::Blob { revision, .. } => (self.blobs[usize::from(id)] >> revision & 1 == 1).then_some(id),
        }
    }

    pub fn read(&self, at: u8) -> Option<u8> {
        let manifest = self.manifest?;
        if lsn(at) < manifest.next_lsn {
            return self.segments.get(at);
        }
        self.fetch(manifest.placed_links().find(|(lsns, _)| lsns.start == lsn(at))?.1)
    }
}

/// The store, a backup of its manifest, and the appenders.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct State {
    pub(super) store: Store,
    pub(super) backup: Option<Shared<Manifest>>,
    pub(super) appenders: [Appender; CLIENTS_MAX],
    pub(super) has_condemned: bool,
    pub(super) ledger: Ledger,
}
