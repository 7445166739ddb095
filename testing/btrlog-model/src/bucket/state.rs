//! The whole world at one instant.

use btrlog_proto::format::manifest::Manifest;

use super::bounds::CLIENTS_MAX;
use super::transition::Phase;
use super::writer::Writer;
use crate::audit::Object;
use crate::cache::Shared;
use crate::ledger::Ledger;
use crate::records::{ByEpoch, EPOCHS_MAX, LSNS_MAX, Records, lsn, small};

/// Room for every record, and a seal.
pub(super) const SLOTS: u8 = LSNS_MAX as u8 + 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Slot {
    #[default]
    Empty,
    Seal,
    /// With the writer's number.
    Record(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Store {
    pub manifest: Shared<Manifest>,
    /// By the epoch's number alone, as in their keys.
    pub slots: ByEpoch<[Slot; SLOTS as usize]>,
    pub segments: ByEpoch<Records>,
}

impl Store {
    pub fn new(manifest: Shared<Manifest>) -> Store {
        Store { manifest, slots: Default::default(), segments: Default::default() }
    }

    pub fn slot(&self, epoch: u8, slot: u8) -> Slot {
        self.slots[epoch][usize::from(slot)]
    }

    /// A create-only PUT. Returns what was there.
    pub fn create(&mut self, epoch: u8, slot: u8, content: Slot) -> Slot {
        let found = self.slot(epoch, slot);
        if found == Slot::Empty {
            self.slots[epoch][usize::from(slot)] = content;
        }
        found
    }

    pub fn remove(&mut self, epoch: u8, slot: u8) {
        self.slots[epoch][usize::from(slot)] = Slot::Empty;
    }

    /// Returns false, and uploads nothing, if a key is taken by other records.
    pub fn upload(&mut self, epoch: u8, records: Records) -> bool {
        let stored = &mut self.segments[epoch];
        let is_free = records.iter().all(|(at, value)| stored.get(at).is_none_or(|other| other == value));
        stored.extend(records.filter(|_| is_free));
        is_free
    }

    pub fn objects(&self) -> Vec<Object> {
        let mut objects = Vec::new();
        for epoch in 1..=EPOCHS_MAX as u8 {
            objects.extend(self.segments[epoch].iter().map(|(at, _)| Object::Segment { epoch, at }));
            let taken = (0..).zip(self.slots[epoch]).filter(|&(_, content)| content != Slot::Empty);
            objects.extend(taken.map(|(slot, content)| Object::Slot { epoch, slot, is_seal: content == Slot::Seal }));
        }
        objects
    }

    /// The records of the open epoch that a follower gets from its slots.
    pub fn live(&self) -> Records {
        let mut records = Records::default();
        let Some(floor) = self.manifest.floor else { return records };
        for (at, slot) in (small(floor.lsn.0)..).zip(small(floor.slot)..SLOTS) {
            let Slot::Record(value) = self.slot(small(self.manifest.epoch.0), slot) else { break };
            records.set(at, value);
        }
        records
    }

    pub fn read(&self, at: u8) -> Option<u8> {
        if lsn(at) > self.manifest.archived() {
            return self.live().get(at);
        }
        let closed = self.manifest.closed.iter().find(|closed| (closed.first..=closed.ending.end).contains(&lsn(at)));
        self.segments[small(closed.map_or(self.manifest.epoch, |closed| closed.epoch).0)].get(at)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Client {
    pub phase: Phase,
    /// It stays when the client stops writing, since its PUTs may still land.
    pub writer: Option<Writer>,
}

/// The store, its backup and the clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct State {
    pub(super) store: Store,
    pub(super) backup: Option<Store>,
    pub(super) clients: [Client; CLIENTS_MAX],
    pub(super) ledger: Ledger,
}
