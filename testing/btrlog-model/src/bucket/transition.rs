//! Ending an epoch and opening the next: load, audit, walk, seal, swap.

use btrlog_proto::Nonce;
use btrlog_proto::format::manifest::{Ending, Manifest, NextEpoch, Standing};
use btrlog_proto::rules::Rule;
use btrlog_proto::transition::{Goal, Plan};

use super::bounds::Role;
use super::state::{Client, SLOTS, Slot, State};
use super::world::Bucket;
use super::writer::Writer;
use crate::audit::Audit;
use crate::cache::Shared;
use crate::image::Opening;
use crate::properties::Sight;
use crate::records::{Records, lsn, small};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Stage {
    Auditing,
    Reading,
    Sealing,
    Uploading,
    Swapping,
    /// The swap has lost, or the walk has ended below a segment.
    Reloading,
}

/// One try at a transition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Attempt {
    pub loaded: Shared<Manifest>,
    pub stage: Stage,
    /// The last record of the open epoch that the audit has found in a segment.
    last_archived: u8,
    pub slot: u8,
    end: u8,
    /// Read, and not yet uploaded.
    records: Records,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Phase {
    #[default]
    Waiting,
    Changing(Attempt),
    Writing,
    /// It has met a seal or other bytes.
    Stopped,
    Finished,
}

impl Bucket {
    fn goal(&self, client: Client, who: u8) -> Goal {
        let owner = Nonce(who.into());
        match (self.bounds.clients[usize::from(who)], client.writer) {
            (Role::Fencer, _) => Goal::Fence { force: false },
            (_, None) => Goal::Open { owner, take_over: true, term: 0 },
            (_, Some(_)) => Goal::Release { owner },
        }
    }

    pub(super) fn load(&self, state: &mut State, who: u8) -> Option<Sight> {
        let client = &mut state.clients[usize::from(who)];
        let loaded = state.store.manifest;
        let goal = self.goal(*client, who);
        if client.writer.is_some_and(|own| own.opening.standing(&loaded, own.commit()) == Standing::Foreign) {
            return Some(Sight::RefusedFromMemory);
        }
        let is_within_bounds = !goal.opens() || small(loaded.epoch.0) < self.bounds.epochs;
        if goal.plan(&loaded, Nonce(who.into())) != Ok(Plan::Proceed) || !is_within_bounds {
            return None;
        }
        let slot = loaded.floor.map_or(0, |floor| small(floor.slot));
        let end = small(loaded.archived().0);
        let fresh =
            Attempt { loaded, stage: Stage::Auditing, last_archived: 0, slot, end, records: Records::default() };
        client.phase = Phase::Changing(match (client.phase, client.writer) {
            (Phase::Changing(last), _)
                if loaded.revision < last.loaded.revision && !self.bounds.trusts_older_manifest =>
            {
                fresh
            }
            // An audit is not repeated for the same epoch, or for none.
            (Phase::Changing(_), _) if loaded.open.is_none() => Attempt { stage: Stage::Swapping, ..fresh },
            (Phase::Changing(last), _) if last.loaded.open == loaded.open && Rule::LostSwapWalksAgain.holds() => {
                Attempt { stage: Stage::Reading, last_archived: last.last_archived, ..fresh }
            }
            (Phase::Changing(last), _) if last.loaded.open == loaded.open => {
                Attempt { loaded, stage: Stage::Swapping, ..last }
            }
            (_, Some(own)) if loaded.is_open(own.opening.id().0) => {
                Attempt { slot: own.committed, end: own.commit(), records: own.unarchived(who), ..fresh }
            }
            _ => fresh,
        });
        client.writer.iter_mut().for_each(|writer| writer.confirmed = 0);
        Some(Sight::Nothing)
    }

    pub(super) fn advance(&self, state: &mut State, who: u8) -> Option<Sight> {
        let client = state.clients[usize::from(who)];
        let Phase::Changing(mut attempt) = client.phase else { return None };
        let store = &mut state.store;
        let epoch = small(attempt.loaded.epoch.0);
        let mut sight = Sight::Nothing;
        attempt.stage = match attempt.stage {
            Stage::Auditing => {
                let fresh = if self.bounds.skips_reread { attempt.loaded } else { store.manifest };
                let audit = Audit { from: attempt.end + 1, ..Audit::new(attempt.loaded, fresh, store.objects()) };
                match audit.run(&self.audits) {
                    Ok(last_archived) => attempt.last_archived = last_archived,
                    Err(refusal) => return Some(refusal),
                }
                if attempt.loaded.open.is_some() { Stage::Reading } else { Stage::Swapping }
            }
            Stage::Reading => match store.slot(epoch, attempt.slot) {
                Slot::Record(value) => {
                    attempt.slot += 1;
                    attempt.end += 1;
                    (attempt.end <= self.bounds.lsns).then(|| attempt.records.set(attempt.end, value))?;
                    Stage::Reading
                }
                Slot::Empty if Rule::TakeoverSeals.holds() => Stage::Sealing,
                Slot::Empty | Slot::Seal => Stage::Uploading,
            },
            Stage::Sealing if store.create(epoch, attempt.slot, Slot::Seal) == Slot::Empty => {
                sight = Sight::FoldedSlotSealed.when(store.segments[epoch].get(attempt.end + 1).is_some());
                Stage::Uploading
            }
            Stage::Sealing => Stage::Reading,
            Stage::Uploading if !store.upload(epoch, attempt.records) => return Some(Sight::RefusedForTakenKey),
            Stage::Uploading => {
                attempt.records = Records::default();
                Stage::Swapping
            }
            Stage::Swapping if store.manifest != attempt.loaded => {
                sight = Sight::SwapLost;
                Stage::Reloading
            }
            Stage::Swapping if attempt.end < attempt.last_archived && Rule::EndIsListed.holds() => {
                return Some(Sight::RefusedForShortWalk);
            }
            Stage::Swapping => return Some(self.swap(state, who, attempt)),
            Stage::Reloading => return self.load(state, who),
        };
        state.clients[usize::from(who)].phase = Phase::Changing(attempt);
        Some(sight)
    }

    fn swap(&self, state: &mut State, who: u8, Attempt { loaded, end, .. }: Attempt) -> Sight {
        let client = &mut state.clients[usize::from(who)];
        let goal = self.goal(*client, who);
        let ending = Ending { end: lsn(end), tail: None, forced: false };
        let next = goal.apply(Manifest::clone(&loaded), Some(ending), Some(NextEpoch::Bucket), Nonce(who.into()));
        client.phase = Phase::Finished;
        if let Some(open) = &next.open {
            *client = Client { phase: Phase::Writing, writer: Some(Writer::new(Opening::of(open))) };
        }
        state.store.manifest = self.manifests.share(Manifest { revision: next.revision + 1, ..next });
        state.ledger.is_suspect = false;
        Sight::SwapAfterFault.when(state.ledger.has_struck && loaded.open.is_some())
    }

    /// A seal ahead of the walk, for a writer that is faster than it.
    pub(super) fn poll_seal_ahead(&self, state: &mut State, who: u8) -> Option<Sight> {
        let Phase::Changing(Attempt { loaded, slot, .. }) = state.clients[usize::from(who)].phase else { return None };
        (slot + 2 < SLOTS).then(|| state.store.create(small(loaded.epoch.0), slot + 2, Slot::Seal))?;
        Some(Sight::Nothing)
    }
}
