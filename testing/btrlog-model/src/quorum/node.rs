//! A node: what it asks its own store before it hands a request to the shipped `Replica`.

use btrlog_proto::format::manifest::Standing;
use btrlog_proto::format::registry::{Registration, Registry};
use btrlog_proto::node::Identity;
use btrlog_proto::rules::Rule;
use btrlog_proto::{NodeId, Rng};

use super::bounds::{CLIENTS_MAX, Flaw};
use super::state::{State, Store};
use super::world::Quorum;
use crate::audit::Answer;
use crate::image::{Image, Opening};
use crate::properties::Sight;
use crate::records::{lsn, members, small, stamp};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Counts {
    pub starts: u8,
    pub forgettings: u8,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Health {
    #[default]
    Checked,
    Unchecked,
    /// It has a new identity, which no epoch of the run names.
    Renewed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Node {
    pub image: Option<Image>,
    /// For each writer, a bit for each LSN that has been acknowledged to it.
    pub acks: [u8; CLIENTS_MAX],
    pub is_on_copy: bool,
    pub disk: Counts,
    /// Its entry in each store's registry.
    pub entries: [Counts; 2],
    pub snapshot: Option<(Option<Image>, Counts)>,
    pub health: Health,
}

/// What the shipped `Replica` is asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Order {
    Write { caller: Opening, commit: u8 },
    Seal(Opening),
    RaiseFloor(u8),
    Close(Option<u8>),
}

impl Order {
    /// `None` if the replica refuses.
    fn apply(self, image: Image) -> Option<Image> {
        let mut replica = image.replica();
        match self {
            Order::Write { caller, commit } => {
                replica.check_writable(caller.id().0, caller.id().1).ok()?;
                replica.raise_commit(lsn(commit));
            }
            Order::Seal(caller) => {
                replica.check_caller(caller.id().0, caller.id().1).ok()?;
                replica.state.sealed = true;
            }
            Order::RaiseFloor(floor) => _ = replica.raise_floor(&mut Default::default(), lsn(floor)),
            Order::Close(end) => replica.close(end.map(lsn)),
        }
        Some(Image::of(&replica))
    }
}

impl Node {
    pub fn side(&self) -> usize {
        self.is_on_copy.into()
    }

    fn registry(&self) -> Registry {
        let Counts { starts, forgettings } = self.entries[self.side()];
        let member = members().remove(0);
        let starts = starts.into();
        let forgettings = forgettings.into();
        let entry =
            Registration { member, memory_only: false, draining: false, secrets: Vec::new(), starts, forgettings };
        Registry { nodes: vec![entry], ..Registry::default() }
    }

    fn is_store_behind(&self) -> bool {
        self.disk.forgettings > 0 && self.registry().is_behind(NodeId(0), self.disk.forgettings.into())
    }

    pub fn is_from_snapshot(&self) -> bool {
        let identity =
            Identity { node_id: NodeId(0), starts: self.disk.starts.into(), ..Identity::new(&mut Rng::from_seed(0)) };
        identity.is_from_snapshot(&self.registry())
    }

    pub fn may_vote(&self) -> bool {
        match self.health {
            Health::Checked => true,
            Health::Unchecked => !Rule::UncheckedNodeHasNoVote.holds(),
            Health::Renewed => false,
        }
    }

    /// `None` if it stays silent.
    pub fn answer(&self) -> Option<Answer> {
        let is_store_behind = self.image.is_none() && self.is_store_behind();
        (self.image.is_some() || is_store_behind || self.may_vote())
            .then_some(Answer { image: self.image, is_store_behind })
    }

    pub fn open_image(&self) -> Option<Image> {
        self.image.filter(|image| !image.closed)
    }

    pub fn forget(&mut self, stores: &mut [Store; 2], flaw: Option<Flaw>) -> Option<Sight> {
        let image = self.image?;
        let is_closed = || image.opening().standing(&stores[self.side()].manifest, image.commit) == Standing::Closed;
        if self.is_store_behind() || flaw != Some(Flaw::ForgetsUnseen) && !is_closed() {
            return None;
        }
        if flaw != Some(Flaw::ForgetsBesideTail) {
            stores[self.side()].promote_tails();
        }
        let entry = &mut self.entries[usize::from(self.is_on_copy)];
        entry.forgettings += 1;
        self.image = None;
        self.disk.forgettings = entry.forgettings;
        Some(Sight::Nothing)
    }
}

impl Quorum {
    fn order(&self, node: &mut Node, order: Order) -> Option<()> {
        let image = node.image?;
        node.image = Some(self.orders.get((image, order), || order.apply(image))?);
        Some(())
    }

    /// Drops the epoch that the node holds, if its own store has closed it.
    pub(super) fn look(&self, node: &mut Node, stores: &[Store; 2]) -> Option<Sight> {
        let image = node.open_image()?;
        let manifest = stores[node.side()].manifest;
        let has_notice = |store: &Store| store.manifest.closed.iter().any(|it| small(it.epoch.0) >= image.epoch);
        let end = if image.opening().standing(&manifest, image.commit) == Standing::Closed {
            manifest.closed_epoch(stamp(image.epoch).epoch).map(|closed| small(closed.ending.end.0))
        } else if !Rule::CloseNeedsOwnStore.holds() && stores.iter().any(has_notice) {
            None
        } else {
            return None;
        };
        self.order(node, Order::Close(end)).map(|()| Sight::Nothing)
    }

    /// Succeeds if the node now has the caller's epoch or a later one.
    fn join(&self, node: &mut Node, stores: &[Store; 2], caller: Opening) -> Result<Sight, Sight> {
        if node.image.is_some_and(|image| image.epoch >= caller.epoch) {
            return Ok(Sight::Nothing);
        }
        if Rule::JoinNeedsOwnStore.holds() {
            if !node.may_vote() {
                return Err(Sight::Nothing);
            }
            self.look(node, stores);
            if node.image.is_none() && node.is_store_behind() {
                return Err(Sight::JoinDeniedForCount);
            }
            match caller.standing(&stores[node.side()].manifest, 0) {
                Standing::Open if node.open_image().is_none() || !Rule::CloseNeedsOwnStore.holds() => {}
                Standing::Closed => return Err(Sight::Nothing),
                _ => return Err(Sight::JoinDenied),
            }
        }
        let has_forgotten = node.image.is_none() && node.disk.forgettings > 0;
        node.image = Some(self.openings.get(caller, || Image::new(caller)));
        Ok(Sight::JoinAfterForgetting.when(has_forgotten))
    }

    pub(super) fn probe(&self, node: &mut Node, stores: &[Store; 2], caller: Opening) -> Sight {
        let joined = self.join(node, stores, caller).inspect(|_| _ = self.order(node, Order::Seal(caller)));
        joined.unwrap_or_else(|sight| sight)
    }

    /// An `Open` from writer `who`, and perhaps its next record. The answer acknowledges all that the node holds.
    pub(super) fn append(&self, state: &mut State, node: usize, who: u8, has_record: bool) -> Option<Sight> {
        let node = &mut state.nodes[node];
        let caller = state.clients[usize::from(who)].opening?;

        let sight = match self.join(node, &state.stores, caller) {
            Ok(sight) => sight,
            Err(sight) => return Some(sight),
        };
        if self.order(node, Order::Write { caller, commit: 0 }).is_none() {
            return node.image.map(|it| Sight::NonceDenied.when(it.epoch == caller.epoch && it.nonce != caller.nonce));
        }
        let image = node.image.as_mut()?;
        let at = (image.records.reach(image.floor) + 1).max(caller.first);
        if has_record && at <= self.bounds.lsns {
            image.records.set(at, who);
        }
        node.acks[usize::from(who)] |= image.records.bits();
        Some(sight)
    }

    pub(super) fn watermark(&self, state: &mut State, node: usize, who: u8) -> Option<Sight> {
        let client = state.clients[usize::from(who)];
        self.order(&mut state.nodes[node], Order::Write { caller: client.opening?, commit: client.commit })?;
        Some(Sight::Nothing)
    }

    pub(super) fn flush(&self, state: &mut State, node: usize) -> Option<Sight> {
        let node = &mut state.nodes[node];
        let image = node.open_image()?;
        let store = &mut state.stores[node.side()];
        let committed = image.records.filter(|at| at <= image.commit);
        let segments = &mut store.segments[image.epoch];
        let is_taken = committed.iter().any(|(at, value)| segments.get(at).is_some_and(|other| other != value));
        if image.opening().standing(&store.manifest, 0) != Standing::Open || is_taken {
            return None;
        }
        segments.extend(committed);
        self.order(node, Order::RaiseFloor(committed.reach(image.floor))).map(|()| Sight::Nothing)
    }

    /// A peer's notice names the epoch by its number alone.
    pub(super) fn hear_floor(&self, state: &mut State, node: usize) -> Option<Sight> {
        let image = state.nodes[node].open_image()?;
        let side = state.nodes[node].side();
        let peers = state.nodes.iter().filter_map(|peer| peer.image).filter(|peer| peer.epoch == image.epoch);
        let claimed = peers.map(|peer| peer.floor).max().filter(|&claimed| claimed > image.floor)?;
        let stored = state.stores[side].segments[image.epoch].reach(image.floor);
        let floor = if Rule::PeerFloorIsChecked.holds() { stored } else { claimed };
        self.order(&mut state.nodes[node], Order::RaiseFloor(floor))?;
        Some(Sight::PeerFloorIgnored.when(floor < claimed))
    }
}
