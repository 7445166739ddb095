//! What may happen next in each state, and what must hold in it.

use std::fmt;

use btrlog_proto::format::manifest::Manifest;
use btrlog_proto::format::settings::{LogSettings, Mode};

use super::appender::Phase;
use super::bounds::Bounds;
use super::fault::Mishap;
use super::state::{State, Store};
use super::upkeep::is_garbage;
use crate::audit::Audits;
use crate::cache::{Memo, Pool, Shared};
use crate::check::World;
use crate::properties::{Promise, Sight};
use crate::records::{LOG, LSNS_MAX};

/// One step of an appender, the store or the operator.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Step(Action);

impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Action {
    Load(usize),
    Audit(usize),
    Bid(usize),
    LandUnanswered(usize),
    Answer(usize),
    TimeOut(usize),
    Fold(usize),
    Condemn,
    RemoveBlob { revision: u8, id: u8 },
    Create,
    Fault(Mishap),
}

/// The head, the append with its blob's revision, and the end of the last fold.
type Offer = (Shared<Manifest>, Option<u8>, Option<u8>, u8);

#[derive(Debug)]
pub struct Chain {
    pub(super) bounds: Bounds,
    pub(super) empty: Store,
    pub(super) manifests: Pool<Manifest>,
    pub(super) bids: Memo<Offer, Option<Shared<Manifest>>>,
    pub(super) audits: Audits,
}

impl Chain {
    pub fn new(bounds: Bounds) -> Chain {
        let manifests = Pool::new();
        let manifest = manifests.share(Manifest::new(LOG, LogSettings { mode: Mode::Chain, ..Default::default() }));
        let empty = Store { manifest: Some(manifest), segments: Default::default(), blobs: Default::default() };
        Chain { bounds, empty, manifests, bids: Memo::new(), audits: Memo::new() }
    }
}

impl World for Chain {
    type State = State;
    type Step = Step;

    fn start(&self) -> State {
        State {
            store: self.empty,
            backup: None,
            appenders: Default::default(),
            has_condemned: false,
            ledger: Default::default(),
        }
    }

    fn offer(&self, state: &State, steps: &mut Vec<Step>) {
        let mut offer = |action| steps.push(Step(action));
        for (who, appender) in state.appenders.iter().enumerate().take(self.bounds.appends.len()) {
            let actions: &[fn(usize) -> Action] = match appender.phase {
                Phase::Loading => &[Action::Load],
                Phase::Auditing(_) => &[Action::Audit],
                Phase::Ready if self.bounds.folding => &[Action::Bid, Action::Fold],
                Phase::Ready => &[Action::Bid],
                Phase::Swapping(_) => &[Action::LandUnanswered, Action::Answer, Action::TimeOut],
                Phase::Settling(_) => &[Action::LandUnanswered, Action::Load],
                Phase::Stopped => &[],
            };
            actions.iter().for_each(|action| offer(action(who)));
        }
        match state.store.manifest {
            Some(manifest) if self.bounds.tidying => {
                let garbage = state.store.blobs().filter(|&blob| is_garbage(&manifest, blob));
                garbage.for_each(|(revision, id)| offer(Action::RemoveBlob { revision, id }));
                if !state.has_condemned {
                    offer(Action::Condemn);
                }
            }
            Some(_) => {}
            None => offer(Action::Create),
        }
        self.offer_mishaps(state, |mishap| offer(Action::Fault(mishap)));
    }

    fn take(&self, state: &mut State, Step(action): Step) -> Option<Sight> {
        match action {
            Action::Load(who) => self.load(state, who),
            Action::Audit(who) => self.audit(state, who),
            Action::Bid(who) => self.bid(state, who),
            Action::LandUnanswered(who) => self.deliver(state, who).then_some(Sight::Nothing),
            Action::Answer(who) => self.conclude(state, who, true),
            Action::TimeOut(who) => self.conclude(state, who, false),
            Action::Fold(who) => self.fold(state, who),
            Action::Condemn => self.condemn(state),
            Action::RemoveBlob { revision, id } => {
                state.store.blobs[usize::from(id)] &= !(1 << revision);
                Some(Sight::Nothing)
            }
            Action::Create => Some(self.create(state)),
            Action::Fault(mishap) => self.suffer(state, mishap),
        }
    }

    fn is_faulty(&self, state: &State) -> bool {
        state.ledger.has_struck
    }

    fn keeps(&self, state: &State, promise: Promise) -> bool {
        let store = &state.store;
        match promise {
            Promise::OneValuePerLsn => !state.ledger.has_two_values,
            Promise::AckedIsInLog => state.ledger.is_in_log(|at, value| store.read(at) == Some(value)),
            // An inline record has no object of its own.
            Promise::AckedIsKept if self.bounds.blobs => {
                let is_kept = |(at, id)| store.segments.get(at) == Some(id) || store.blobs[usize::from(id)] != 0;
                state.ledger.acked.iter().all(is_kept)
            }
            Promise::AppendedOnce => {
                let log: [_; LSNS_MAX] = std::array::from_fn(|index| store.read(index as u8 + 1));
                (0..LSNS_MAX).all(|index| log[index].is_none() || !log[..index].contains(&log[index]))
            }
            _ => panic!("{promise:?} means nothing here"),
        }
    }
}
