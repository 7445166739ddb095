//! Clients: their transitions, each decided by the shipped [`Goal`], and committing.

use btrlog_proto::Nonce;
use btrlog_proto::format::manifest::{Ending, Manifest, NextEpoch, Standing, TailObject};
use btrlog_proto::rules::Rule;
use btrlog_proto::transition::{Goal, Plan};

use super::bounds::{CLIENTS_MAX, Flaw, Role};
use super::node::Node;
use super::recovery::{Recovered, recover};
use super::state::{REAL, SPARE, State};
use super::world::Quorum;
use crate::audit::Audit;
use crate::cache::Shared;
use crate::image::Opening;
use crate::properties::Sight;
use crate::records::{NODES, Records, lsn, members, small};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Phase {
    #[default]
    Loading,
    Swapping {
        loaded: Shared<Manifest>,
        next: Shared<Manifest>,
    },
    Writing,
    Finished,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Client {
    pub phase: Phase,
    /// The last epoch that it has opened.
    pub opening: Option<Opening>,
    pub commit: u8,
    /// It has dropped its records up to here.
    pub floor: u8,
}

impl Client {
    pub const FINISHED: Client = Client { phase: Phase::Finished, opening: None, commit: 0, floor: 0 };

    /// No two epochs of a run have the same, and it tells who has opened them.
    fn next_nonce(&self, who: u8) -> Nonce {
        Nonce(self.opening.map_or(who, |last| last.nonce + CLIENTS_MAX as u8).into())
    }
}

pub(super) fn opener(opening: Opening) -> u8 {
    opening.nonce % CLIENTS_MAX as u8
}

impl Quorum {
    pub(super) fn side(&self, who: u8) -> usize {
        if self.bounds.clients[usize::from(who)] == Role::WriterOnCopy { SPARE } else { REAL }
    }

    fn goal(&self, client: Client, who: u8) -> Goal {
        let owner = Nonce(who.into());
        match (self.bounds.clients[usize::from(who)], client.opening) {
            (Role::Fencer, _) => Goal::Fence { force: false },
            (_, None) => Goal::Open { owner, take_over: true, term: 0 },
            (_, Some(own)) => Goal::Resume { owner, epoch: own.id().0 },
        }
    }

    /// All of a transition before its swap. `heard` has a bit for each node that answers.
    pub(super) fn prepare(&self, state: &mut State, who: u8, heard: u8) -> Option<Sight> {
        let client = state.clients[usize::from(who)];
        let side = self.side(who);
        let loaded = state.stores[side].manifest;
        let goal = self.goal(client, who);
        let nonce = client.next_nonce(who);
        if client.opening.is_some_and(|own| own.standing(&loaded, client.commit) == Standing::Foreign) {
            return Some(Sight::RefusedFromMemory);
        }
        if goal.plan(&loaded, nonce) != Ok(Plan::Proceed) || goal.opens() && small(loaded.epoch.0) == self.bounds.epochs
        {
            return None;
        }
        let nodes = std::array::from_fn(|node| Some(state.nodes[node]).filter(|_| heard >> node & 1 == 1));
        let recovered = match self.audit(state, who, nodes).and_then(|()| self.find_end(state, who, nodes)) {
            Ok(recovered) => recovered,
            Err(sight) => return (side == REAL).then_some(sight),
        };
        let ending = recovered.map(|Recovered { end, segments, tail }| {
            let store = &mut state.stores[side];
            let epoch = small(loaded.epoch.0);
            store.segments[epoch].extend(segments);
            let first = tail.iter().next().map(|(first, _)| lsn(first));
            if first.is_some() {
                store.tails[usize::from(who)] = (epoch, tail);
            }
            Ending {
                end: lsn(end),
                tail: first.map(|first| TailObject { first, nonce: Nonce(who.into()) }),
                forced: false,
            }
        });
        let next = self.successors.get((loaded, goal, ending, nonce), || {
            let next = goal.apply(Manifest::clone(&loaded), ending, Some(NextEpoch::Quorum(members())), nonce);
            self.manifests.share(Manifest { revision: next.revision + 1, ..next })
        });
        state.clients[usize::from(who)].phase = Phase::Swapping { loaded, next };
        Some(Sight::Nothing)
    }

    fn audit(&self, state: &State, who: u8, nodes: [Option<Node>; NODES]) -> Result<(), Sight> {
        let client = state.clients[usize::from(who)];
        let store = &state.stores[self.side(who)];
        let mut audit = Audit::new(store.manifest, store.manifest, store.objects());
        if client.opening.is_some_and(|own| store.manifest.is_open(own.id().0)) {
            audit.from = client.commit + 1;
        }
        let is_due = store.manifest.open.is_none() || self.bounds.flaw != Some(Flaw::OpenEpochIsTrusted);
        if is_due && Rule::NodesAreAsked.holds() {
            audit.answers = nodes.iter().flatten().filter_map(Node::answer).collect();
            if (audit.answers.len() as u32) < self.bounds.heard {
                return Err(Sight::Nothing);
            }
        }
        audit.run(&self.audits).map(drop)
    }

    /// `None` if no epoch is open.
    fn find_end(&self, state: &State, who: u8, nodes: [Option<Node>; NODES]) -> Result<Option<Recovered>, Sight> {
        let client = state.clients[usize::from(who)];
        let store = &state.stores[self.side(who)];
        let Some(open) = &store.manifest.open else { return Ok(None) };
        let stored = store.segments[small(open.epoch.0)];
        let recovered = if client.opening.is_some_and(|own| own.id().0 == open.epoch) {
            let mut segments = Records::default();
            (client.floor + 1..=client.commit).for_each(|at| segments.set(at, who));
            Recovered { end: client.commit, segments, tail: Records::default() }
        } else {
            let sealed = nodes.map(|node| node.filter(Node::may_vote)?.image.filter(|image| image.sealed));
            self.recoveries.get((Opening::of(open), stored, sealed), || recover(open, stored, sealed))?
        };
        let is_taken = recovered.segments.iter().any(|(at, value)| stored.get(at).is_some_and(|other| other != value));
        if is_taken { Err(Sight::RefusedForTakenKey) } else { Ok(Some(recovered)) }
    }

    pub(super) fn swap(&self, state: &mut State, who: u8) -> Option<Sight> {
        let client = &mut state.clients[usize::from(who)];
        let side = self.side(who);
        let Phase::Swapping { loaded, next } = std::mem::take(&mut client.phase) else { return None };
        if state.stores[side].manifest != loaded {
            return Some(Sight::SwapLost);
        }
        state.stores[side].manifest = next;
        *client = Client::FINISHED;
        if let Some(opening) = next.open.as_ref().map(Opening::of) {
            let commit = opening.first - 1;
            *client = Client { phase: Phase::Writing, opening: Some(opening), commit, floor: commit };
        }
        state.ledger.is_suspect &= side != REAL;
        let sight =
            if side == REAL { Sight::SwapAfterFault.when(state.ledger.has_struck) } else { Sight::CopyEndsEpoch };
        Some(sight.when(loaded.open.is_some()))
    }

    pub(super) fn commit(&self, state: &mut State, who: u8, point: u8) -> Option<Sight> {
        let client = &mut state.clients[usize::from(who)];
        let before = std::mem::replace(&mut client.commit, point);
        if self.side(who) == SPARE {
            return Some(Sight::CopyCommits);
        }
        (before + 1..=point).for_each(|at| state.ledger.acknowledge(at, who));
        Some(Sight::LaterEpochWritten.when(client.opening?.epoch > 1))
    }

    /// A writer drops the records that a member has archived.
    pub(super) fn take_floor(&self, state: &mut State, who: u8) -> Option<Sight> {
        let client = &mut state.clients[usize::from(who)];
        let own = client.opening?;
        let members = state.nodes.iter().filter_map(|node| node.image).filter(|image| image.opening() == own);
        let claimed = members.map(|image| image.floor.min(client.commit)).max().filter(|&it| it > client.floor)?;
        let stored = state.stores[REAL].segments[own.epoch].reach(client.floor);
        client.floor = if Rule::WriterChecksFloor.holds() { stored.min(claimed) } else { claimed };
        Some(Sight::MemberFloorIgnored.when(client.floor < claimed))
    }
}
