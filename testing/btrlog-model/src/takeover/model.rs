//! The scheduling: what may happen next in each state.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use btrlog_proto::format::manifest::{Manifest, Standing};
use btrlog_proto::format::settings::LogSettings;
use stateright::{Model, Property};

use super::bounds::{Bounds, Flaw, Role};
use super::client::{Phase, Step, Turn};
use super::node::{Audience, Node, Request};
use super::properties::Promise;
use super::recovery::{Walk, endings};
use super::state::State;
use crate::cache::{Memo, Pool, Shared};
use crate::commits::commit_points;
use crate::records::{Batch, LOG, NODES, stamp};

/// One step of one node or client. Nodes are numbered by their place in the sorted state, which changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Action(Event);

impl fmt::Debug for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Event {
    Deliver { node: usize, epoch: u8, request: Request },
    Upload { node: usize, at: u8 },
    Wipe { node: usize },
    Client(u8, Step),
}

type Nodes = [Shared<Node>; NODES];
type Delivery = (Shared<Node>, u8, Request, Audience);

/// The model, for [`Model::checker`].
pub struct Takeover {
    bounds: Bounds,
    before_step: Box<dyn Fn() + Send + Sync>,
    manifests: Pool<Manifest>,
    nodes: Pool<Node>,
    deliveries: Memo<Delivery, Option<Shared<Node>>>,
    tidied: Memo<(Shared<Node>, Audience), Shared<Node>>,
    commit_points: Memo<(u8, [u8; NODES]), Arc<BTreeSet<u8>>>,
    endings: Memo<(Shared<Manifest>, Nodes), Arc<BTreeSet<Walk>>>,
}

impl fmt::Debug for Takeover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Takeover").field("bounds", &self.bounds).finish_non_exhaustive()
    }
}

impl Takeover {
    pub fn new(bounds: Bounds) -> Takeover {
        Takeover {
            bounds,
            before_step: Box::new(|| {}),
            manifests: Pool::new(),
            nodes: Pool::new(),
            deliveries: Memo::new(),
            tidied: Memo::new(),
            commit_points: Memo::new(),
            endings: Memo::new(),
        }
    }

    /// Runs `hook` ahead of the shipped code on whichever thread calls it, since the rules' switches are per thread.
    pub fn before_each_step(self, hook: impl Fn() + Send + Sync + 'static) -> Takeover {
        Takeover { before_step: Box::new(hook), ..self }
    }

    /// Whatever was once sent can arrive now, for the first time or again.
    fn offer_requests(&self, state: &State, epoch: u8, mut offer: impl FnMut(Request)) {
        let first = state.first(epoch);
        let ends_batch = |at: &u8| !state.batch.is_split_after(*at);
        // Any number of recoverers may have probed and then stopped.
        offer(Request::Probe { first });
        for (writer, commit) in state.writers(epoch) {
            offer(Request::Open { first });
            (first..=self.bounds.lsns).for_each(|at| offer(Request::Append { at, writer }));
            if self.bounds.archiving {
                (first..=commit).filter(ends_batch).for_each(|commit| offer(Request::Watermark(commit)));
            }
        }
        if self.bounds.archiving {
            let skips_holes = self.bounds.flaw == Some(Flaw::FloorSkipsHoles);
            let is_stored = |&at: &u8| state.segments[epoch].get(at).is_some();
            let floors = (first..=self.bounds.lsns).take_while(|at| skips_holes || is_stored(at));
            floors.filter(is_stored).filter(ends_batch).for_each(|floor| offer(Request::Archived(floor)));
        }
        if let Some(end) = state.end(epoch).filter(|_| self.bounds.closed_notices) {
            offer(Request::Closed { end });
        }
    }

    fn offer_steps(&self, state: &State, who: usize, mut offer: impl FnMut(Step)) {
        let (client, role) = (&state.clients[who], self.bounds.clients[who]);
        match client.phase {
            Phase::Loading => match role {
                Role::Writer { after } | Role::Resumer { after } if state.last_epoch() < after => {}
                _ => offer(Step::Load),
            },
            Phase::Loaded(loaded, None) if loaded.open.is_some() => {
                let open = loaded.open.as_ref().expect("an open epoch");
                let walk = || Arc::new(endings(open, state.nodes.each_ref().map(|node| &**node), state.batch));
                self.endings.get((loaded, state.nodes), walk).iter().for_each(|&walk| offer(Step::Recover(walk)));
                if loaded.is_open(stamp(client.epoch).epoch) {
                    offer(Step::EndOwnEpoch);
                }
            }
            Phase::Loaded(..) => {
                offer(Step::Swap { is_heard: true });
                if self.bounds.unheard_swaps {
                    offer(Step::Swap { is_heard: false });
                }
            }
            Phase::Replicating => {
                let commit = client.commit();
                let sent = state.nodes.map(|node| node.acks[who]);
                let points =
                    || Arc::new(commit_points(commit, sent, state.manifest.settings.write_quorum, state.batch));
                self.commit_points.get((commit, sent), points).iter().for_each(|&point| offer(Step::Commit(point)));
                if matches!(role, Role::Resumer { .. }) {
                    offer(Step::Load);
                }
            }
            Phase::Fenced => {}
        }
    }
}

impl Model for Takeover {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        vec![State {
            manifest: self.manifests.share(Manifest::new(LOG, LogSettings::default())),
            segments: Default::default(),
            tails: Default::default(),
            nodes: [self.nodes.share(Node::default()); NODES],
            clients: Default::default(),
            wipes: 0,
            batch: Batch(self.bounds.batch),
            shown: Default::default(),
            has_alarm: false,
        }]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Action>) {
        (self.before_step)();
        let mut offer = |event| actions.push(Action(event));
        let distinct = || (0..NODES).filter(|&node| node == 0 || state.nodes[node] != state.nodes[node - 1]);
        for epoch in state.epochs() {
            self.offer_requests(state, epoch, |request| {
                distinct().for_each(|node| offer(Event::Deliver { node, epoch, request }));
            });
        }
        for (node, image) in distinct().filter_map(|node| Some((node, state.nodes[node].image?))) {
            let committed = image.records.filter(|at| at <= image.commit);
            committed.iter().for_each(|(at, _)| offer(Event::Upload { node, at }));
            if state.wipes < self.bounds.wipes {
                offer(Event::Wipe { node });
            }
        }
        for who in 0..self.bounds.clients.len() {
            self.offer_steps(state, who, |step| offer(Event::Client(who as u8, step)));
        }
    }

    fn next_state(&self, state: &State, Action(event): Action) -> Option<State> {
        (self.before_step)();
        let (mut next, flaw) = (*state, self.bounds.flaw);
        match event {
            Event::Deliver { node, epoch, request } => {
                let before = state.nodes[node];
                let audience = state.audience();
                if matches!(request, Request::Closed { .. })
                    && state.standing(epoch, before.image?.commit) != Standing::Closed
                {
                    return None;
                }
                let handle = || Some(self.nodes.share(before.handle(epoch, request, audience, flaw)?));
                let after = self.deliveries.get((before, epoch, request, audience), handle);
                next.nodes[node] = after.filter(|&after| after != before)?;
            }
            Event::Upload { node, at } => {
                let image = state.nodes[node].image?;
                next.archive(image.epoch, image.records.filter(|held| held == at));
            }
            Event::Wipe { node } => {
                next.nodes[node] = self.nodes.share(state.nodes[node].wipe(state.last_epoch(), flaw));
                next.wipes += 1;
            }
            Event::Client(who, step) => {
                Turn { state: &mut next, who, bounds: &self.bounds, manifests: &self.manifests }.take(step)?;
                let audience = next.audience();
                let tidy = |node: Shared<Node>| self.nodes.share(Node::clone(&node).heard_by(audience));
                next.nodes = next.nodes.map(|node| self.tidied.get((node, audience), || tidy(node)));
            }
        }
        // Reading changes nothing, so all that can be read counts as read.
        for image in next.nodes.into_iter().filter_map(|node| node.image) {
            next.readable(image).iter().for_each(|(at, writer)| next.show(at, writer));
        }
        next.nodes.sort_unstable();
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let sights = self.bounds.sights.iter().map(|sight| sight.property());
        Promise::ALL.iter().map(|promise| promise.property()).chain(sights).collect()
    }
}
