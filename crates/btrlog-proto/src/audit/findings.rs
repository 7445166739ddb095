//! What lies at and past a manifest's end, and whether a manifest can explain it.

use std::collections::BTreeMap;

use super::inquiry::Answer;
use crate::format::keys::{self, LogRef, ObjectKey};
use crate::format::manifest::{Manifest, Member, Standing};
use crate::format::slot::SEAL_SIZE;
use crate::rules::Rule;
use crate::store::Entry;
use crate::{Epoch, Lsn, RangeSet, Time};

#[derive(Debug, Default)]
pub struct Findings {
    /// What the listed segments of the open epoch hold.
    pub covered: RangeSet<Lsn>,
    /// The latest time of those records.
    pub time: Time,
    /// In an open `bucket` epoch, the first slot from its floor on that has no records.
    pub next_slot: u64,
    /// Whether that slot has a seal.
    pub is_sealed: bool,
    last_slot: Option<u64>,
    /// The latest epoch that has an object, with that object's key.
    latest_epoch: Option<(Epoch, String)>,
    /// The blob with the highest revision, and its key.
    latest_blob: Option<(u64, String)>,
    /// The last record that each epoch has in a segment, with that segment's key.
    last_records: BTreeMap<Epoch, (Lsn, String)>,
    pub(super) answers: Vec<(Member, Answer)>,
}

impl Findings {
    pub fn new(manifest: &Manifest) -> Findings {
        Findings { next_slot: manifest.floor.map_or(0, |floor| floor.slot), ..Findings::default() }
    }

    /// The last record of the open epoch that a segment has, which is therefore committed.
    pub fn last_archived(&self) -> Lsn {
        self.covered.ranges().last().map_or(Lsn(0), |last| last.end - 1)
    }

    pub fn add(&mut self, log: &LogRef, manifest: &Manifest, Entry { key, size, .. }: Entry) {
        let Some((_, object)) = keys::parse(&keys::folder(&log.name), &key) else { return };
        let epoch = match object {
            ObjectKey::Segment(segment) => {
                // Segments come in the order of their ends.
                self.last_records.insert(segment.epoch, (segment.lsns.end - 1, key.clone()));
                if manifest.is_open(segment.epoch) {
                    self.time = self.time.max(segment.time);
                    self.covered.insert(segment.lsns);
                }
                segment.epoch
            }
            ObjectKey::Slot(epoch, slot) if manifest.is_open(epoch) => {
                let has_records = size != SEAL_SIZE;
                if slot == self.next_slot {
                    self.next_slot += u64::from(has_records);
                    self.is_sealed = !has_records;
                }
                self.last_slot = self.last_slot.max(has_records.then_some(slot));
                epoch
            }
            ObjectKey::Slot(epoch, _) | ObjectKey::Tail(epoch, _) => epoch,
            ObjectKey::Blob(revision, _) => {
                return self.latest_blob = self.latest_blob.take().max(Some((revision, key)));
            }
            ObjectKey::Attachment => return,
        };
        self.latest_epoch = self.latest_epoch.take().max(Some((epoch, key)));
    }

    /// Lets the model check give an answer, since it has no network to run an inquiry on.
    pub fn add_answer(&mut self, member: Member, answer: Answer) {
        self.answers.push((member, answer));
    }

    /// Whether the first slot without records seems to have been committed.
    pub fn has_gap(&self, window: u64) -> bool {
        self.last_slot.is_some_and(|last| last >= self.next_slot + window) && Rule::GapIsNotEnd.holds()
    }

    /// What shows that `manifest` is not the log's latest, if anything does.
    pub fn contradict(&self, manifest: &Manifest) -> Option<String> {
        let object = self.unexplained_object(manifest).filter(|_| Rule::EndIsListed.holds());
        let object = object.map(|key| format!("object {key} lies beyond what its manifest knows"));
        object.or_else(|| self.contradicting_nodes(manifest))
    }

    fn unexplained_object(&self, manifest: &Manifest) -> Option<&String> {
        let of_later_epoch = self.latest_epoch.iter().filter(|(epoch, _)| *epoch > manifest.epoch).map(|it| &it.1);
        let of_later_swap = self.latest_blob.iter().filter(|(revision, _)| *revision > manifest.revision);
        let past_end = self.last_records.iter().filter(|&(&epoch, (last, _))| match manifest.closed_epoch(epoch) {
            // A node that returns after a forced close may upload more.
            Some(closed) => *last > closed.ending.end && !closed.ending.forced,
            None => *last >= manifest.end() && !manifest.is_open(epoch),
        });
        of_later_epoch.chain(of_later_swap.map(|it| &it.1)).chain(past_end.map(|(_, it)| &it.1)).next()
    }

    fn contradicting_nodes(&self, manifest: &Manifest) -> Option<String> {
        for (member, answer) in &self.answers {
            if let Answer::Held(held) = answer
                && let open = &held.assignment.open
                && manifest.standing(open.epoch, open.nonce, Lsn(0)) == Standing::Foreign
            {
                return Some(format!(
                    "the node at {} knows an epoch {} of it that its manifest lacks, so these nodes serve another \
                     store, or this one has gone back",
                    member.address, open.epoch
                ));
            }
        }
        // One node may itself be on the wrong store, so it stops no log as long as all others answer. But in a cluster
        // of any size, only a write quorum need have seen what the store has lost.
        let count = |wanted: Answer| self.answers.iter().filter(|(_, answer)| *answer == wanted).count();
        let behind = count(Answer::StoreIsBehind);
        let is_enough = behind >= manifest.settings.write_quorum.min(2) || behind == self.answers.len();
        (behind > 0 && (is_enough || count(Answer::Silent) > 0))
            .then(|| "the nodes say that the store is older than one that they have seen".into())
    }
}
