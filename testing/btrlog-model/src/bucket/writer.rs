//! A writer's slots and folds, and the removal of slots.

use std::ops::Range;

use btrlog_proto::format::manifest::{Manifest, Standing};
use btrlog_proto::format::slot::Position;
use btrlog_proto::rules::Rule;

use super::state::{Slot, State};
use super::transition::Phase;
use super::world::Bucket;
use crate::image::Opening;
use crate::properties::Sight;
use crate::records::{Records, lsn, small, stamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Writer {
    pub opening: Opening,
    /// The slots before this one are committed.
    pub committed: u8,
    /// A bit for each later slot that is known to hold its record.
    pub confirmed: u8,
    /// Segments have the records of the slots before this one.
    pub folded: u8,
}

impl Writer {
    pub fn new(opening: Opening) -> Writer {
        Writer { opening, committed: 0, confirmed: 0, folded: 0 }
    }

    pub fn commit(&self) -> u8 {
        self.opening.first + self.committed - 1
    }

    pub fn unarchived(&self, who: u8) -> Records {
        let mut records = Records::default();
        (self.opening.first + self.folded..=self.commit()).for_each(|at| records.set(at, who));
        records
    }
}

impl Bucket {
    /// The slots for which it has sent a PUT.
    pub(super) fn bound(&self, writer: Writer) -> Range<u8> {
        0..(writer.committed + self.bounds.window).min(self.bounds.lsns + 1 - writer.opening.first)
    }

    /// A PUT that is answered, with the GET that follows if the slot is taken.
    pub(super) fn put(&self, state: &mut State, who: u8, slot: u8) -> Option<Sight> {
        let client = &mut state.clients[usize::from(who)];
        let writer = client.writer.as_mut()?;
        let own = Slot::Record(who);
        let found = state.store.create(writer.opening.epoch, slot, own);
        if found != Slot::Empty && found != own && Rule::TakenSlotIsChecked.holds() {
            client.phase = Phase::Stopped;
            writer.confirmed = 0;
            return Some(if found == Slot::Seal { Sight::WriterMeetsSeal } else { Sight::RefusedForTakenKey });
        }
        writer.confirmed |= 1 << slot;
        if slot > writer.committed && Rule::SlotsCommitInOrder.holds() {
            return Some(Sight::SlotOvertakes);
        }
        while writer.committed < slot || writer.confirmed >> writer.committed & 1 == 1 {
            writer.confirmed &= !(1 << writer.committed);
            writer.committed += 1;
            state.ledger.acknowledge(writer.commit(), who);
        }
        Some(Sight::LaterEpochWritten.when(writer.opening.epoch > 1))
    }

    pub(super) fn fold(&self, state: &mut State, who: u8) -> Option<Sight> {
        let writer = state.clients[usize::from(who)].writer.as_mut()?;
        if !state.store.upload(writer.opening.epoch, writer.unarchived(who)) {
            return Some(Sight::RefusedForTakenKey);
        }
        if !Rule::FloorBeforeDelete.holds() {
            (writer.folded..writer.committed).for_each(|slot| state.store.remove(writer.opening.epoch, slot));
        }
        writer.folded = writer.committed;
        Some(Sight::Nothing)
    }

    pub(super) fn move_floor(&self, state: &mut State, who: u8) -> Option<Sight> {
        let writer = state.clients[usize::from(who)].writer?;
        let manifest = state.store.manifest;
        let floor = Position { slot: writer.folded.into(), lsn: lsn(writer.opening.first + writer.folded) };
        if writer.opening.standing(&manifest, writer.commit()) != Standing::Open || manifest.floor?.slot >= floor.slot {
            return None;
        }
        let next = Manifest { floor: Some(floor), revision: manifest.revision + 1, ..Manifest::clone(&manifest) };
        state.store.manifest = self.manifests.share(next);
        Some(Sight::Nothing)
    }
}

/// Whether tidying may remove a slot.
pub(super) fn is_garbage(manifest: &Manifest, epoch: u8, slot: u8, content: Slot) -> bool {
    match content {
        Slot::Empty => false,
        Slot::Seal if Rule::SealIsKept.holds() => false,
        _ if manifest.is_open(stamp(epoch).epoch) => manifest.floor.is_some_and(|floor| slot + 1 < small(floor.slot)),
        _ => epoch <= small(manifest.epoch.0),
    }
}
