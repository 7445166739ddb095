//! Deciding what an old manifest should have become, from what the store and the nodes have.

use super::inventory::Inventory;
use super::locate::Located;
use crate::format::manifest::{ClosedEpoch, Ending, Manifest, OpenEpoch, Standing};
use crate::format::settings::Mode;
use crate::format::slot::Position;
use crate::wire::Held;
use crate::{Epoch, ErrorKind, Lsn, Nonce, Result};

#[derive(Debug)]
pub(super) struct Evidence<'a> {
    pub inventory: &'a Inventory,
    pub held: &'a [Held],
    pub latest: Epoch,
    /// Where the slots of the latest epoch end, if it has any.
    pub position: Option<Position>,
    /// The nodes belong to the original, and have no say.
    pub is_detaching: bool,
}

fn is_foreign(manifest: &Manifest, held: &Held) -> bool {
    let open = &held.assignment.open;
    manifest.standing(open.epoch, open.nonce, Lsn(0)) == Standing::Foreign
}

/// Fails if the manifest has gone on with other records than a node holds. No single log can have both.
pub(super) fn check_one_history(Located { manifest, is_rebuilt, .. }: &Located, held: &[Held]) -> Result<()> {
    let with_records =
        || held.iter().filter(|it| !it.is_closed() && it.commit.max(it.last) >= it.assignment.open.first);
    for lost in with_records().filter(|it| is_foreign(manifest, it)) {
        let open = &lost.assignment.open;
        let has_twin =
            with_records().any(|it| it.assignment.open.epoch == open.epoch && it.assignment.open.nonce != open.nonce);
        // A rebuilt manifest ends where the first object begins, and an epoch before that has only been trimmed.
        if has_twin || open.first < manifest.end() && !is_rebuilt {
            return Err(ErrorKind::Corrupt.because(format!(
                "it has two histories from LSN {} on, one in this store and one in epoch {} on its nodes: see whether \
                 those nodes are on the right store; to keep this store's, save theirs with `btrlog inspect`, and \
                 restart them on empty directories",
                open.first, open.epoch
            )));
        }
    }
    Ok(())
}

/// The result may have an open epoch, which the caller then ends as any other. `nonce` is a fresh one.
pub(super) fn roll_forward(mut manifest: Manifest, evidence: &Evidence<'_>, nonce: Nonce) -> Manifest {
    let Evidence { inventory, held, latest, position, is_detaching } = *evidence;
    manifest.time = manifest.time.max(inventory.time);
    if manifest.is_chain() {
        manifest.drop_links_below(inventory.last() + 1);
        if manifest.links.is_empty() {
            manifest.next_lsn = manifest.next_lsn.max(inventory.last() + 1);
        }
        return manifest;
    }
    let resumed = epoch_to_end(&manifest, evidence);
    let was_open = manifest.open.take();
    let folded = manifest.floor.take().map_or(Lsn(0), |floor| floor.lsn);
    let window = manifest.window.take();
    drop_false_entries(&mut manifest, evidence);
    if let Some(open) = resumed {
        manifest.closed.retain(|closed| closed.epoch < open.epoch);
        if !was_open.is_some_and(|was| was.epoch == open.epoch && was.nonce == open.nonce) {
            manifest.owner = Some(nonce);
        }
        if open.members.is_empty() {
            manifest.floor = position;
            manifest.window = window;
        } else if manifest.settings.mode == Mode::Quorum && open.members.len() > manifest.settings.replicas {
            manifest.settings.replicas = open.members.len();
            manifest.settings.write_quorum = open.write_quorum;
        }
        manifest.epoch = open.epoch;
        manifest.next_lsn = open.first;
        manifest.open = Some(open);
        return manifest;
    }
    // No LSN is given out twice, even if its record is lost.
    let known = held.iter().map(|it| it.commit + 1).chain([inventory.last() + 1, folded, manifest.trim_lsn]);
    manifest.next_lsn = known.fold(manifest.next_lsn, Lsn::max);
    if was_open.is_some() || manifest.epoch < latest {
        manifest.drop_owner();
    }
    manifest.epoch = latest;
    if is_detaching {
        end_with_the_copy(&mut manifest, was_open.filter(|open| open.epoch == latest), inventory, nonce);
    }
    manifest
}

/// The epoch that may still have a writer, or records that only its members or its slots know of.
fn epoch_to_end(manifest: &Manifest, evidence: &Evidence<'_>) -> Option<OpenEpoch> {
    let Evidence { inventory, held, latest, position, is_detaching } = *evidence;
    let own = manifest.open.clone().filter(|open| open.epoch == latest);
    if let Some(position) = position {
        let unknown =
            OpenEpoch { epoch: latest, nonce: Nonce(0), first: position.lsn, members: Vec::new(), write_quorum: 0 };
        return Some(own.unwrap_or(unknown)).filter(|_| position.lsn > inventory.last());
    }
    let is_closed = |open: &OpenEpoch| {
        let is_same = |other: &OpenEpoch| (other.epoch, other.nonce) == (open.epoch, open.nonce);
        held.iter().any(|it| it.is_closed() && is_same(&it.assignment.open))
    };
    // Attempts to open the log by the old manifest may have used up its number, and later ones, on empty epochs.
    let is_last = |open: &OpenEpoch| open.epoch == latest || latest == manifest.epoch && open.first >= manifest.end();
    let lost = held.iter().filter(|it| !it.is_closed() && is_foreign(manifest, it) && is_last(&it.assignment.open));
    let lost =
        lost.max_by_key(|it| (it.commit.max(it.last), it.assignment.open.epoch)).map(|it| it.assignment.open.clone());
    lost.or(own).filter(|open| !is_closed(open) && !is_detaching)
}

/// Every tail that is left is in a segment by now.
fn drop_false_entries(manifest: &mut Manifest, Evidence { inventory, held, .. }: &Evidence<'_>) {
    manifest.closed.iter_mut().for_each(|closed| closed.ending.tail = None);
    manifest.closed.retain(|closed| {
        let is_twin = |it: &Held| it.assignment.open.epoch == closed.epoch && it.assignment.open.nonce != closed.nonce;
        !held.iter().any(is_twin)
            && inventory.last_records.get(&closed.epoch).is_none_or(|&last| last <= closed.ending.end)
    });
}

/// A copy is not made at one moment, so its manifest may also be newer than its objects.
fn end_with_the_copy(manifest: &mut Manifest, was_open: Option<OpenEpoch>, inventory: &Inventory, nonce: Nonce) {
    let mut next = (inventory.last() + 1).max(manifest.trim_lsn);
    if let Some(open) = &was_open {
        next = next.min(inventory.covered.first_missing(open.first.max(manifest.trim_lsn)));
    }
    if was_open.is_some() || next < manifest.next_lsn {
        let (epoch, ending) = (manifest.epoch, Ending { end: next - 1, tail: None, forced: true });
        manifest.closed.retain(|closed| closed.ending.end < next && closed.epoch < epoch);
        // With another nonce, a node that reads this store by mistake keeps its records.
        let first = was_open.map_or(next, |open| open.first.min(next));
        manifest.closed.push(ClosedEpoch { epoch, nonce, first, ending, operation: nonce });
        manifest.next_lsn = next;
    }
}
