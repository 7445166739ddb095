//! What the operator does to the store, and the creation of a log that seems not to exist.

use btrlog_proto::format::manifest::Manifest;
use btrlog_proto::rules::Rule;

use super::appender::{Appender, Phase};
use super::bounds::{Fault, Survivors};
use super::state::{JUNK, State};
use super::world::Chain;
use crate::properties::Sight;
use crate::records::{LSNS_MAX, lsn};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mishap {
    BackUp,
    PutBack,
    LoseManifest,
    TakeKey(u8),
}

/// Whether any object shows that `backup` is old. It is stated apart from the shipped audit, which it judges.
fn has_witness(state: &State, backup: &Manifest) -> bool {
    state.store.segments.iter().any(|(at, _)| lsn(at) >= backup.end())
        || state.store.blobs().any(|(revision, _)| u64::from(revision) > backup.revision)
}

impl Chain {
    pub(super) fn offer_mishaps(&self, state: &State, mut offer: impl FnMut(Mishap)) {
        let is_free = !self.bounds.needs_witness;
        match (self.bounds.fault.filter(|_| !state.ledger.has_struck), state.backup) {
            (Some(Fault::ManifestBack(_)), None) => offer(Mishap::BackUp),
            (Some(Fault::ManifestBack(_)), Some(backup)) if is_free || has_witness(state, &backup) => {
                offer(Mishap::PutBack)
            }
            (Some(Fault::LostManifest), _) if is_free || !state.store.objects().is_empty() => {
                offer(Mishap::LoseManifest)
            }
            (Some(Fault::TakenKey), _) => {
                let unwritten = (1..=LSNS_MAX as u8).filter(|&at| state.store.segments.get(at).is_none());
                unwritten.for_each(|at| offer(Mishap::TakeKey(at)));
            }
            _ => {}
        }
    }

    pub(super) fn suffer(&self, state: &mut State, mishap: Mishap) -> Option<Sight> {
        match mishap {
            Mishap::BackUp => state.backup = state.store.manifest,
            Mishap::TakeKey(at) => {
                state.store.segments.set(at, JUNK);
                state.ledger.has_struck = true;
            }
            Mishap::PutBack | Mishap::LoseManifest => {
                state.store.manifest = state.backup.take();
                state.ledger.suspect();
                for appender in &mut state.appenders {
                    let survives = |head: &Manifest| match (self.bounds.fault, state.store.manifest) {
                        (Some(Fault::ManifestBack(Survivors::Informed)), Some(old)) => head.revision > old.revision,
                        (fault, _) => fault == Some(Fault::ManifestBack(Survivors::All)),
                    };
                    if appender.head.is_some_and(|head| !survives(&head)) {
                        *appender = Appender::STOPPED;
                    } else if matches!(appender.phase, Phase::Auditing(_)) {
                        appender.phase = Phase::Loading;
                    }
                }
            }
        }
        Some(Sight::Nothing)
    }

    /// The new log has another id, so the objects of the old one are nothing to it.
    pub(super) fn create(&self, state: &mut State) -> Sight {
        if !state.store.objects().is_empty() && Rule::CreateSparesObjects.holds() {
            return Sight::RefusedForObject;
        }
        state.store = self.empty;
        Sight::Nothing
    }
}
