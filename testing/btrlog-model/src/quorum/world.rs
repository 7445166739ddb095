//! What may happen next in each state, and what must hold in it.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use btrlog_proto::Nonce;
use btrlog_proto::format::manifest::{Ending, Manifest};
use btrlog_proto::format::settings::LogSettings;
use btrlog_proto::transition::Goal;

use super::bounds::{Bounds, Role};
use super::client::{Phase, opener};
use super::fault::Mishap;
use super::node::{Health, Order};
use super::recovery::Recovered;
use super::state::{REAL, SPARE, State, Store};
use crate::audit::Audits;
use crate::cache::{Memo, Pool, Shared};
use crate::check::World;
use crate::commits::commit_points;
use crate::image::{Image, Opening};
use crate::properties::{Promise, Sight};
use crate::records::{Batch, LOG, NODES, Records, lsn};

/// One step of a node, a client or the operator. Nodes are numbered by their place in the sorted state, which changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Step(Action);

impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Open { node: usize, who: u8 },
    Append { node: usize, who: u8 },
    Watermark { node: usize, who: u8 },
    Probe { node: usize, who: u8 },
    Look { node: usize },
    Flush { node: usize },
    HearFloor { node: usize },
    Forget { node: usize },
    Prepare { who: u8, heard: u8 },
    Swap { who: u8 },
    Commit { who: u8, point: u8 },
    TakeFloor { who: u8 },
    Fault(Mishap),
}

type Change = (Shared<Manifest>, Goal, Option<Ending>, Nonce);
type Evidence = (Opening, Records, [Option<Image>; NODES]);

#[derive(Debug)]
pub struct Quorum {
    pub(super) bounds: Bounds,
    pub(super) empty: Store,
    pub(super) manifests: Pool<Manifest>,
    pub(super) successors: Memo<Change, Shared<Manifest>>,
    pub(super) openings: Memo<Opening, Image>,
    pub(super) orders: Memo<(Image, Order), Option<Image>>,
    pub(super) recoveries: Memo<Evidence, Result<Recovered, Sight>>,
    pub(super) audits: Audits,
    commit_points: Memo<(u8, [u8; NODES]), Arc<BTreeSet<u8>>>,
}

impl Quorum {
    pub fn new(bounds: Bounds) -> Quorum {
        let manifests = Pool::new();
        Quorum {
            bounds,
            empty: Store::new(manifests.share(Manifest::new(LOG, LogSettings::default()))),
            manifests,
            successors: Memo::new(),
            openings: Memo::new(),
            orders: Memo::new(),
            recoveries: Memo::new(),
            audits: Memo::new(),
            commit_points: Memo::new(),
        }
    }

    fn may_begin(&self, state: &State, who: u8) -> bool {
        let has_begun = |earlier: u8| {
            let client = state.clients[usize::from(earlier)];
            self.side(earlier) == SPARE || client.opening.is_some() || client.phase == Phase::Finished
        };
        if self.side(who) == SPARE { state.has_spare } else { (0..who).all(has_begun) }
    }

    fn offer_client(&self, state: &State, who: u8, nodes: &[usize], offer: &mut impl FnMut(Action)) {
        let client = state.clients[usize::from(who)];
        let role = self.bounds.clients[usize::from(who)];
        let answering = (0..1 << NODES).filter(|heard: &u8| heard.count_ones() >= self.bounds.heard.min(2));
        match client.phase {
            Phase::Loading if self.may_begin(state, who) => {
                answering.for_each(|heard| offer(Action::Prepare { who, heard }));
                nodes.iter().for_each(|&node| offer(Action::Probe { node, who }));
            }
            Phase::Swapping { .. } => offer(Action::Swap { who }),
            Phase::Writing => {
                for &node in nodes {
                    offer(Action::Open { node, who });
                    offer(Action::Append { node, who });
                    if self.bounds.archiving {
                        offer(Action::Watermark { node, who });
                    }
                }
                let sent = state.nodes.map(|node| node.acks[usize::from(who)]);
                let points = || {
                    Arc::new(commit_points(
                        client.commit,
                        sent,
                        self.empty.manifest.settings.write_quorum,
                        Batch::default(),
                    ))
                };
                let points = self.commit_points.get((client.commit, sent), points);
                points.iter().for_each(|&point| offer(Action::Commit { who, point }));
                if role == Role::Resumer {
                    offer(Action::TakeFloor { who });
                    answering.for_each(|heard| offer(Action::Prepare { who, heard }));
                }
            }
            Phase::Loading | Phase::Finished => {}
        }
    }
}

impl World for Quorum {
    type State = State;
    type Step = Step;

    fn start(&self) -> State {
        State {
            stores: [self.empty; 2],
            has_spare: false,
            nodes: Default::default(),
            clients: Default::default(),
            moves: 0,
            ledger: Default::default(),
            destroyed: 0,
        }
    }

    fn offer(&self, state: &State, steps: &mut Vec<Step>) {
        let mut offer = |action| steps.push(Step(action));
        let is_distinct = |node: usize| node == 0 || state.nodes[node] != state.nodes[node - 1];
        let serving = (0..NODES).filter(|&node| is_distinct(node) && state.nodes[node].health != Health::Renewed);
        let nodes: Vec<_> = serving.collect();
        let may_forget = self.bounds.forgetting;
        for &node in &nodes {
            match state.nodes[node].image {
                Some(image) if !image.closed => {
                    offer(Action::Look { node });
                    if self.bounds.archiving {
                        offer(Action::Flush { node });
                        offer(Action::HearFloor { node });
                    }
                }
                Some(_) if may_forget && state.nodes[node].disk.forgettings == 0 => {
                    offer(Action::Forget { node });
                }
                _ => {}
            }
        }
        (0..self.bounds.clients.len() as u8).for_each(|who| self.offer_client(state, who, &nodes, &mut offer));
        self.offer_mishaps(state, &mut offer);
    }

    fn take(&self, state: &mut State, Step(action): Step) -> Option<Sight> {
        let sight = match action {
            Action::Open { node, who } => self.append(state, node, who, false)?,
            Action::Append { node, who } => self.append(state, node, who, true)?,
            Action::Watermark { node, who } => self.watermark(state, node, who)?,
            Action::Probe { node, who } => {
                let caller = Opening::of(state.stores[self.side(who)].manifest.open.as_ref()?);
                self.probe(&mut state.nodes[node], &state.stores, caller)
            }
            Action::Look { node } => self.look(&mut state.nodes[node], &state.stores)?,
            Action::Flush { node } => self.flush(state, node)?,
            Action::HearFloor { node } => self.hear_floor(state, node)?,
            Action::Forget { node } => state.nodes[node].forget(&mut state.stores, self.bounds.flaw)?,
            Action::Prepare { who, heard } => self.prepare(state, who, heard)?,
            Action::Swap { who } => self.swap(state, who)?,
            Action::Commit { who, point } => self.commit(state, who, point)?,
            Action::TakeFloor { who } => self.take_floor(state, who)?,
            Action::Fault(mishap) => self.suffer(state, mishap)?,
        };
        // Acknowledgements that nobody would act on must not tell equal states apart.
        for node in &mut state.nodes {
            for (acks, client) in node.acks.iter_mut().zip(&state.clients) {
                *acks &= if client.phase == Phase::Writing { u8::MAX << (client.commit + 1) } else { 0 };
            }
        }
        state.nodes.sort_unstable();
        Some(sight)
    }

    fn is_faulty(&self, state: &State) -> bool {
        state.ledger.has_struck
    }

    fn keeps(&self, state: &State, promise: Promise) -> bool {
        let (store, is_destroyed) = (&state.stores[REAL], |at: u8| state.destroyed >> at & 1 == 1);
        let images = || state.nodes.iter().filter_map(|node| node.image);
        match promise {
            Promise::OneValuePerLsn => !state.ledger.has_two_values,
            Promise::AckedIsInLog => state.ledger.is_in_log(|at, value| match &store.manifest.open {
                Some(open) if lsn(at) >= open.first => opener(Opening::of(open)) == value,
                _ => store.read(at).map_or(is_destroyed(at) && lsn(at) < store.manifest.next_lsn, |it| it == value),
            }),
            Promise::AckedIsKept => state.ledger.acked.iter().all(|(at, value)| {
                is_destroyed(at)
                    || images().any(|image| image.records.get(at) == Some(value))
                    || store.contents().any(|record| record == (at, value))
            }),
            Promise::CopyStaysOut => {
                let real = images().filter(|image| self.side(opener(image.opening())) == REAL);
                real.flat_map(|image| image.records.iter()).chain(store.contents()).all(|(_, by)| self.side(by) == REAL)
            }
            _ => panic!("{promise:?} means nothing here"),
        }
    }
}
