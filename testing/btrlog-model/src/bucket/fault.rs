//! What the operator does to the store.

use btrlog_proto::format::manifest::Standing;

use super::bounds::{Fault, Timing};
use super::state::{SLOTS, Slot, State, Store};
use super::transition::{Phase, Stage};
use super::world::Bucket;
use crate::properties::Sight;
use crate::records::small;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mishap {
    LoseSlot(u8),
    BackUp,
    PutBack,
}

impl Bucket {
    pub(super) fn offer_mishaps(&self, state: &State, mut offer: impl FnMut(Mishap)) {
        let may_strike = state.clients.iter().all(|client| match (client.phase, self.bounds.timing) {
            (Phase::Changing(_), Timing::BetweenTransitions) => false,
            (Phase::Changing(attempt), Timing::BeforeAudits) => attempt.stage == Stage::Auditing,
            _ => true,
        });
        match (self.bounds.fault.filter(|_| !state.ledger.has_struck), state.backup) {
            (Some(Fault::LostSlot), _) if may_strike => {
                let Some(floor) = state.store.manifest.floor else { return };
                let committed = (small(floor.slot)..).take(state.store.live().iter().count());
                committed.filter(|&slot| self.has_witness(state, slot)).for_each(|slot| offer(Mishap::LoseSlot(slot)));
            }
            (Some(Fault::ManifestBack | Fault::StoreBack), None) => offer(Mishap::BackUp),
            (Some(_), Some(backup)) if may_strike && self.has_witnesses(state, backup) => offer(Mishap::PutBack),
            _ => {}
        }
    }

    fn has_witness(&self, state: &State, lost: u8) -> bool {
        let has_record = |slot| matches!(state.store.slot(small(state.store.manifest.epoch.0), slot), Slot::Record(_));
        !self.bounds.needs_witness || (lost + self.bounds.window..SLOTS).any(has_record)
    }

    fn has_witnesses(&self, state: &State, backup: Store) -> bool {
        let openings = state.clients.iter().filter_map(|client| Some(client.writer?.opening));
        let mut unknown = openings.filter(|opening| opening.standing(&backup.manifest, 0) == Standing::Foreign);
        let has_object = |epoch| {
            state.store.slots[epoch].iter().any(|&it| it != Slot::Empty) || state.store.segments[epoch].bits() > 0
        };
        !self.bounds.needs_witness || unknown.all(|opening| has_object(opening.epoch))
    }

    pub(super) fn suffer(&self, state: &mut State, mishap: Mishap) -> Option<Sight> {
        let is_whole = self.bounds.fault == Some(Fault::StoreBack);
        match mishap {
            Mishap::BackUp => {
                state.backup = Some(if is_whole { state.store } else { Store::new(state.store.manifest) });
                return Some(Sight::Nothing);
            }
            Mishap::LoseSlot(slot) => state.store.remove(small(state.store.manifest.epoch.0), slot),
            Mishap::PutBack if is_whole => state.store = state.backup.take()?,
            Mishap::PutBack => state.store.manifest = state.backup.take()?.manifest,
        }
        state.ledger.suspect();
        Some(Sight::Nothing)
    }
}
