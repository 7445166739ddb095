//! Which of a log's objects are garbage.

use std::collections::BTreeMap;

use super::Tidy;
use crate::Epoch;
use crate::archive::Listed;
use crate::format::keys::{self, ObjectKey};
use crate::format::manifest::Manifest;
use crate::format::slot::SEAL_SIZE;
use crate::rules::Rule;
use crate::store::Entry;
use crate::tidy::removal::Garbage;

/// Enough to find the inputs of a merge that was cut short.
const REMEMBERED_MAX: usize = 1024;
/// A routine pass takes a blob for abandoned once this many swaps have not named it. Its appender would upload it again.
const BLOB_AGE_MAX: u64 = 1024;

impl Tidy {
    /// The revision below which this pass wants blobs condemned, if `entries` has any such that no link names.
    pub(super) fn doubtful_blobs(&self, entries: &[Entry], manifest: &Manifest) -> Option<u64> {
        let folder = keys::folder(&self.name);
        let age = if self.is_routine { BLOB_AGE_MAX } else { 0 };
        let doubtful = entries.iter().filter_map(|entry| match keys::parse(&folder, &entry.key)? {
            (log, ObjectKey::Blob(revision, _)) if log == manifest.log_id && !manifest.deleted => {
                let is_old = revision >= manifest.blobs_from && manifest.revision.checked_sub(revision)? >= age;
                (is_old && !self.names_blob(manifest, &entry.key)).then_some(revision + 1)
            }
            _ => None,
        });
        doubtful.max().filter(|_| Rule::BlobIsCondemnedFirst.holds())
    }

    /// It compares the whole key, since a link that was uploaded twice has two blobs with its id.
    fn names_blob(&self, manifest: &Manifest, key: &str) -> bool {
        manifest.links.iter().any(|link| self.log(manifest).blob_of(link).as_deref() == Some(key))
    }

    /// The keys among `entries`, and among those seen before, that can go.
    pub(super) fn judge(&mut self, entries: Vec<Entry>, manifest: &Manifest) -> Vec<Garbage> {
        let folder = keys::folder(&self.name);
        let mut garbage = Vec::new();
        let log = Some(self.log(manifest)).filter(|_| !manifest.deleted);
        if self.kept_for != log {
            self.kept_for = log;
            self.kept = Vec::new();
        }
        self.kept.drain(..self.kept.len().saturating_sub(REMEMBERED_MAX));
        let mut slots = BTreeMap::<Epoch, Vec<Entry>>::new();
        for Entry { key, size, written_at } in entries {
            let parsed = keys::parse(&folder, &key);
            let is_garbage = match parsed.clone() {
                None => key == keys::knock_beside(&keys::manifest(&self.name)) && !self.is_routine,
                // It is all that stops a writer that has slept, even through a delete.
                Some((_, ObjectKey::Slot(..))) if size == SEAL_SIZE && Rule::SealIsKept.holds() => false,
                Some((id, _)) if id != manifest.log_id => manifest.predecessors.contains(&id),
                Some(_) if manifest.deleted => true,
                Some((_, ObjectKey::Attachment)) => false,
                // While its epoch is open, a swap that names it may still land.
                Some((_, ObjectKey::Tail(epoch, nonce))) => {
                    let is_named = manifest.tails().any(|tail| (tail.0, tail.1) == (epoch, nonce));
                    let is_closed = epoch <= manifest.epoch && !manifest.is_open(epoch);
                    (is_closed || !Rule::SweepSparesOpenTail.holds()) && !is_named
                }
                Some((_, ObjectKey::Slot(epoch, slot))) if manifest.is_open(epoch) => {
                    // The last that was folded stays, to show a repair where the writer is.
                    manifest.floor.is_some_and(|floor| slot < floor.slot.saturating_sub(1))
                }
                Some((_, ObjectKey::Slot(epoch, _))) => epoch <= manifest.epoch,
                Some((_, ObjectKey::Blob(revision, _))) => {
                    let is_named = self.names_blob(manifest, &key);
                    (revision < manifest.blobs_from || !Rule::BlobIsCondemnedFirst.holds()) && !is_named
                }
                Some((_, ObjectKey::Segment(segment))) => {
                    let valid = manifest.clip(&segment);
                    let is_needed = valid.end > valid.start.max(manifest.trim_lsn);
                    if is_needed && valid == segment.lsns && segment.epoch <= manifest.epoch {
                        self.keep(
                            Listed { key: key.clone(), size, segment: segment.clone(), written_at },
                            &mut garbage,
                        );
                    }
                    // Only a forced close explains records beyond an epoch's end. Otherwise the manifest is at fault.
                    let is_cut_off = manifest.closed_epoch(segment.epoch).is_some_and(|it| it.ending.forced);
                    !is_needed && (is_cut_off || segment.lsns.end <= manifest.trim_lsn)
                }
            };
            if !is_garbage {
                self.passed += u64::from(size == SEAL_SIZE);
                continue;
            }
            match parsed.filter(|(id, _)| *id == manifest.log_id && !manifest.deleted).map(|(_, object)| object) {
                Some(ObjectKey::Slot(epoch, _)) => {
                    slots.entry(epoch).or_default().push(Entry { key, size, written_at })
                }
                Some(ObjectKey::Segment(segment)) if segment.lsns.end <= manifest.trim_lsn => {
                    garbage.push(Garbage::certain(key))
                }
                Some(ObjectKey::Segment(_) | ObjectKey::Tail(..)) => garbage.push(Garbage::unless_newer(key)),
                // A blob has the version of the manifest.
                Some(ObjectKey::Blob(..) | ObjectKey::Attachment) | None => garbage.push(Garbage::certain(key)),
            }
        }
        slots.into_values().for_each(|slots| self.condemn_slots(slots, &mut garbage));
        garbage
    }

    /// An epoch has one writer, so its smallest slot shows the format of all. Reading each would double the traffic
    /// of a writer, whose passes remove every slot that it writes.
    fn condemn_slots(&self, slots: Vec<Entry>, garbage: &mut Vec<Garbage>) {
        let is_thorough = self.merges && !self.is_routine;
        let sample = slots.iter().min_by_key(|slot| slot.size).filter(|_| !is_thorough).map(|slot| slot.key.clone());
        garbage.extend(slots.into_iter().map(|Entry { key, .. }| match &sample {
            Some(sample) => Garbage { depends_on: vec![sample.clone()], ..Garbage::certain(key) },
            None => Garbage::unless_newer(key),
        }));
    }

    /// Segments come in the order of their ends, and the longest first among those that end together.
    fn keep(&mut self, listed: Listed, garbage: &mut Vec<Garbage>) {
        let lsns = &listed.segment.lsns;
        if let Some(last) = self.kept.last().filter(|last| last.segment.lsns.end >= lsns.end) {
            let outer = &last.segment.lsns;
            garbage.extend((outer.start <= lsns.start && outer != lsns).then(|| Garbage::within(listed.key, last)));
            return;
        }
        while let Some(inner) = self.kept.pop_if(|last| last.segment.lsns.start >= lsns.start) {
            garbage.push(Garbage::within(inner.key, &listed));
        }
        self.kept.push(listed);
        self.passed += 1;
    }
}
