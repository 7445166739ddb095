//! What may happen next in each state, and what must hold in it.

use std::fmt;

use btrlog_proto::format::manifest::Manifest;
use btrlog_proto::format::settings::{LogSettings, Mode};

use super::bounds::{Bounds, Role};
use super::fault::Mishap;
use super::state::{SLOTS, Slot, State, Store};
use super::transition::{Phase, Stage};
use super::writer::is_garbage;
use crate::audit::Audits;
use crate::cache::{Memo, Pool};
use crate::check::World;
use crate::properties::{Promise, Sight};
use crate::records::LOG;

/// One step of a client, the store or the operator.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Step(Action);

impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Action {
    Load { who: u8 },
    Advance { who: u8, stage: Stage },
    BlockRoad { who: u8 },
    Put { who: u8, slot: u8 },
    PutUnanswered { who: u8, slot: u8 },
    Fold { who: u8 },
    MoveFloor { who: u8 },
    Remove { epoch: u8, slot: u8 },
    Fault(Mishap),
}

#[derive(Debug)]
pub struct Bucket {
    pub(super) bounds: Bounds,
    pub(super) manifests: Pool<Manifest>,
    pub(super) audits: Audits,
}

impl Bucket {
    pub fn new(bounds: Bounds) -> Bucket {
        Bucket { bounds, manifests: Pool::new(), audits: Memo::new() }
    }

    fn offer_client(&self, state: &State, who: u8, offer: &mut impl FnMut(Action)) {
        let client = state.clients[usize::from(who)];
        match client.phase {
            Phase::Waiting if who == 0 || state.clients[0].writer.is_some() => offer(Action::Load { who }),
            Phase::Writing | Phase::Stopped if self.bounds.clients[usize::from(who)] == Role::Closer => {
                offer(Action::Load { who });
            }
            Phase::Changing(attempt) => {
                offer(Action::Advance { who, stage: attempt.stage });
                if self.bounds.roadblocks && attempt.stage == Stage::Reading {
                    offer(Action::BlockRoad { who });
                }
            }
            _ => {}
        }
        let Some(writer) = client.writer else { return };
        self.bound(writer).for_each(|slot| offer(Action::PutUnanswered { who, slot }));
        if client.phase == Phase::Writing {
            (writer.committed..self.bound(writer).end).for_each(|slot| offer(Action::Put { who, slot }));
            if self.bounds.folding {
                offer(Action::Fold { who });
                offer(Action::MoveFloor { who });
            }
        }
    }
}

impl World for Bucket {
    type State = State;
    type Step = Step;

    fn start(&self) -> State {
        let settings =
            LogSettings { mode: Mode::Bucket, puts_in_flight: self.bounds.window.into(), ..Default::default() };
        let store = Store::new(self.manifests.share(Manifest::new(LOG, settings)));
        State { store, backup: None, clients: Default::default(), ledger: Default::default() }
    }

    fn offer(&self, state: &State, steps: &mut Vec<Step>) {
        let mut offer = |action| steps.push(Step(action));
        (0..self.bounds.clients.len() as u8).for_each(|who| self.offer_client(state, who, &mut offer));
        for (epoch, slot) in (1..=self.bounds.epochs).flat_map(|epoch| (0..SLOTS).map(move |slot| (epoch, slot))) {
            if is_garbage(&state.store.manifest, epoch, slot, state.store.slot(epoch, slot)) {
                offer(Action::Remove { epoch, slot });
            }
        }
        self.offer_mishaps(state, |mishap| offer(Action::Fault(mishap)));
    }

    fn take(&self, state: &mut State, Step(action): Step) -> Option<Sight> {
        let sight = match action {
            Action::Load { who } => self.load(state, who)?,
            Action::Advance { who, .. } => self.advance(state, who)?,
            Action::BlockRoad { who } => self.poll_seal_ahead(state, who)?,
            Action::Put { who, slot } => self.put(state, who, slot)?,
            Action::PutUnanswered { who, slot } => {
                state.store.create(state.clients[usize::from(who)].writer?.opening.epoch, slot, Slot::Record(who));
                Sight::Nothing
            }
            Action::Fold { who } => self.fold(state, who)?,
            Action::MoveFloor { who } => self.move_floor(state, who)?,
            Action::Remove { epoch, slot } => {
                state.store.remove(epoch, slot);
                Sight::Nothing
            }
            Action::Fault(mishap) => self.suffer(state, mishap)?,
        };
        // Reading changes nothing, so all that can be read counts as read.
        if !state.ledger.is_suspect {
            state.store.live().iter().for_each(|(at, value)| state.ledger.acknowledge(at, value));
        }
        Some(sight)
    }

    fn is_faulty(&self, state: &State) -> bool {
        state.ledger.has_struck
    }

    fn keeps(&self, state: &State, promise: Promise) -> bool {
        match promise {
            Promise::OneValuePerLsn => !state.ledger.has_two_values,
            Promise::AckedIsInLog => state.ledger.is_in_log(|at, value| state.store.read(at) == Some(value)),
            _ => panic!("{promise:?} means nothing here"),
        }
    }
}
