//! What the operator does to the store and to disks.

use btrlog_proto::rules::Rule;

use super::bounds::{Fault, Witness};
use super::client::{Client, Phase};
use super::node::{Counts, Health, Node};
use super::state::{REAL, SPARE, State};
use super::world::{Action, Quorum};
use crate::properties::Sight;
use crate::records::NODES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mishap {
    CopyStore,
    Move { node: usize },
    PutBack,
    LoseSegment { epoch: u8, at: u8 },
    TakeSnapshot { node: usize },
    StartFromSnapshot { node: usize },
    CheckDisk { node: usize },
}

fn check_disk(node: &mut Node, do_peers_object: bool) -> Sight {
    let is_caught = node.is_from_snapshot() || do_peers_object;
    node.health = if is_caught { Health::Renewed } else { Health::Checked };
    node.image.take_if(|_| is_caught);
    Sight::SnapshotCaught.when(is_caught)
}

impl Quorum {
    pub(super) fn offer_mishaps(&self, state: &State, offer: &mut impl FnMut(Action)) {
        let mut offer = |mishap| offer(Action::Fault(mishap));
        match self.bounds.fault {
            Fault::Copy { moves } if state.has_spare => {
                (0..NODES).filter(|_| state.moves < moves).for_each(|node| offer(Mishap::Move { node }));
            }
            _ if state.ledger.has_struck => {
                let unchecked = (0..NODES).filter(|&node| state.nodes[node].health == Health::Unchecked);
                unchecked.for_each(|node| offer(Mishap::CheckDisk { node }));
            }
            Fault::ManifestBack | Fault::StoreBack if state.has_spare => offer(Mishap::PutBack),
            Fault::Copy { .. } | Fault::ManifestBack | Fault::StoreBack => offer(Mishap::CopyStore),
            Fault::LostSegment => {
                for epoch in 1..=self.bounds.epochs {
                    state.stores[REAL].segments[epoch]
                        .iter()
                        .for_each(|(at, _)| offer(Mishap::LoseSegment { epoch, at }));
                }
            }
            Fault::Snapshot(_) => match state.nodes.iter().position(|node| node.snapshot.is_some()) {
                Some(node) => offer(Mishap::StartFromSnapshot { node }),
                None => (0..NODES).for_each(|node| offer(Mishap::TakeSnapshot { node })),
            },
        }
    }

    pub(super) fn suffer(&self, state: &mut State, mishap: Mishap) -> Option<Sight> {
        let fault = self.bounds.fault;
        match mishap {
            Mishap::CopyStore if fault == Fault::ManifestBack => {
                state.stores[SPARE].manifest = state.stores[REAL].manifest;
                state.has_spare = true;
            }
            Mishap::CopyStore => {
                state.stores[SPARE] = state.stores[REAL];
                state.has_spare = true;
                state.nodes.iter_mut().for_each(|node| node.entries[SPARE] = node.entries[REAL]);
            }
            Mishap::Move { node } => {
                state.nodes[node].is_on_copy ^= true;
                state.moves += 1;
                state.ledger.has_struck = true;
            }
            Mishap::PutBack => self.put_back(state),
            Mishap::LoseSegment { epoch, at } => {
                state.stores[REAL].segments[epoch].remove(at);
                state.destroyed = 1 << at;
                state.ledger.has_struck = true;
            }
            Mishap::TakeSnapshot { node } => {
                let node = &mut state.nodes[node];
                node.snapshot = Some((node.image, node.disk));
                if matches!(fault, Fault::Snapshot(Witness::Registry | Witness::LateRegistry)) {
                    node.disk.starts += 1;
                    node.entries[REAL].starts = node.disk.starts;
                }
            }
            Mishap::StartFromSnapshot { node } => {
                self.interrupt_writers(state);
                let node = &mut state.nodes[node];
                let (image, disk) = node.snapshot.take()?;
                let has_lost_writes = std::mem::replace(&mut node.image, image) != image;
                node.disk = disk;
                node.health = Health::Unchecked;
                state.ledger.has_struck = true;
                if fault != Fault::Snapshot(Witness::LateRegistry) {
                    let do_peers_recall = fault == Fault::Snapshot(Witness::Peers) && Rule::PeersRecallPosition.holds();
                    return Some(check_disk(node, do_peers_recall && has_lost_writes));
                }
            }
            Mishap::CheckDisk { node } => return Some(check_disk(&mut state.nodes[node], false)),
        }
        Some(Sight::Nothing)
    }

    fn put_back(&self, state: &mut State) {
        let backup = std::mem::replace(&mut state.stores[SPARE], self.empty);
        if self.bounds.fault == Fault::StoreBack {
            let lost = state.stores[REAL].contents().filter(|&record| backup.contents().all(|other| other != record));
            state.destroyed = lost.fold(0, |bits, (at, _)| bits | 1 << at);
            state.stores[REAL] = backup;
            state.nodes.iter_mut().for_each(|node| node.entries = [node.entries[SPARE], Counts::default()]);
        }
        state.stores[REAL].manifest = backup.manifest;
        state.has_spare = false;
        state.ledger.suspect();
        for client in state.clients.iter_mut().filter(|client| matches!(client.phase, Phase::Swapping { .. })) {
            client.phase = Phase::Loading;
        }
        self.interrupt_writers(state);
    }

    fn interrupt_writers(&self, state: &mut State) {
        for client in state.clients.iter_mut().filter(|it| it.opening.is_some() && !self.bounds.writers_survive) {
            *client = Client::FINISHED;
        }
    }
}
