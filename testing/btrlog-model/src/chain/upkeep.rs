//! Folding links into segments, and removing blobs.

use btrlog_proto::format::link::Place;
use btrlog_proto::format::manifest::Manifest;
use btrlog_proto::rules::Rule;

use super::state::State;
use super::world::Chain;
use crate::audit::Audit;
use crate::properties::Sight;
use crate::records::small;

fn is_named(manifest: &Manifest, (revision, id): (u8, u8)) -> bool {
    let place = Place::Blob { revision: revision.into(), size: 0 };
    manifest.links.iter().any(|link| small(link.id.0) == id && link.place == place)
}

pub(super) fn is_garbage(manifest: &Manifest, blob @ (revision, _): (u8, u8)) -> bool {
    (u64::from(revision) < manifest.blobs_from || !Rule::BlobIsCondemnedFirst.holds()) && !is_named(manifest, blob)
}

impl Chain {
    pub(super) fn fold(&self, state: &mut State, who: usize) -> Option<Sight> {
        let head = state.appenders[who].head.filter(|head| !head.links.is_empty())?;
        let store = &mut state.store;
        for (lsns, link) in head.placed_links().filter(|_| Rule::FoldBeforeDrop.holds()) {
            let at = small(lsns.start.0);
            let value = store.fetch(link)?;
            match store.segments.get(at) {
                None => store.segments.set(at, value),
                Some(other) if other != value && Rule::TakenKeyIsChecked.holds() => {
                    return Some(Sight::RefusedForTakenKey);
                }
                Some(_) => {}
            }
        }
        state.appenders[who].folded = small(head.end().0);
        Some(Sight::Nothing)
    }

    /// A swap that rules out every bid with a blob that no link names yet.
    pub(super) fn condemn(&self, state: &mut State) -> Option<Sight> {
        let manifest = state.store.manifest?;
        let unnamed = state.store.blobs().filter(|&blob| !is_named(&manifest, blob)).map(|(it, _)| u64::from(it));
        let last = unnamed.filter(|revision| (manifest.blobs_from..=manifest.revision).contains(revision)).max()?;
        if self.bounds.tidying_audits
            && let Err(refusal) = Audit::new(manifest, manifest, state.store.objects()).run(&self.audits)
        {
            return Some(refusal);
        }
        let next = Manifest { revision: manifest.revision + 1, blobs_from: last + 1, ..Manifest::clone(&manifest) };
        state.store.manifest = Some(self.manifests.share(next));
        state.has_condemned = true;
        Some(Sight::Nothing)
    }
}
