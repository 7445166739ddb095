//! Turns a [`World`] into a model for the checker.

use std::fmt::Debug;
use std::hash::Hash;

use stateright::{Model, Property};

use crate::properties::{Judge, Promise, Sight};

/// A log, its clients and a fault.
pub trait World: Send + Sync + 'static {
    type State: Copy + Debug + Eq + Hash + Send + Sync;
    type Step: Copy + Debug + PartialEq + Send + Sync;

    fn start(&self) -> Self::State;

    /// It may offer steps that turn out to be impossible.
    fn offer(&self, state: &Self::State, steps: &mut Vec<Self::Step>);

    /// `None` if the step is impossible.
    fn take(&self, state: &mut Self::State, step: Self::Step) -> Option<Sight>;

    /// Whether anything has happened that would justify a refusal.
    fn is_faulty(&self, state: &Self::State) -> bool;

    /// Panics at a promise that means nothing in this world, so that no run can claim it.
    fn keeps(&self, state: &Self::State, promise: Promise) -> bool;
}

/// A state, with what the step to it has shown if that is of interest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Noted<S> {
    state: S,
    sight: Sight,
}

/// The model, for [`Model::checker`].
#[derive(Debug)]
pub struct Check<W, H> {
    pub world: W,
    pub promises: Vec<Promise>,
    /// What the run must come across.
    pub sights: Vec<Sight>,
    /// Runs ahead of the shipped code on whichever thread calls it, since the rules' switches are per thread.
    pub before_step: H,
}

impl<W: World, H: Fn()> Judge for Check<W, H> {
    fn shows(&self, noted: &Noted<W::State>, sight: Sight) -> bool {
        noted.sight == sight
    }

    fn keeps(&self, Noted { state, sight }: &Noted<W::State>, promise: Promise) -> bool {
        match promise {
            Promise::NoFalseAlarm => !sight.is_refusal() || self.world.is_faulty(state),
            _ => self.world.keeps(state, promise),
        }
    }
}

impl<W: World, H: Fn()> Model for Check<W, H> {
    type State = Noted<W::State>;
    type Action = W::Step;

    fn init_states(&self) -> Vec<Self::State> {
        vec![Noted { state: self.world.start(), sight: Sight::Nothing }]
    }

    fn actions(&self, noted: &Self::State, actions: &mut Vec<W::Step>) {
        (self.before_step)();
        self.world.offer(&noted.state, actions);
    }

    fn next_state(&self, before: &Self::State, step: W::Step) -> Option<Self::State> {
        (self.before_step)();
        let mut state = before.state;
        let mut next = Noted { sight: self.world.take(&mut state, step)?, state };
        // A note tells equal states apart.
        if !self.sights.contains(&next.sight) && self.keeps(&next, Promise::NoFalseAlarm) {
            next.sight = Sight::Nothing;
        }
        (next.sight != Sight::Nothing || next.state != before.state).then_some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let sights = self.sights.iter().map(|sight| sight.property());
        self.promises.iter().map(|promise| promise.property()).chain(sights).collect()
    }
}
