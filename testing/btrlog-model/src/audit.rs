//! Looking past a manifest's end. The shipped [`Findings`] judge real keys; which keys are listed is modelled.

use btrlog_proto::audit::{self, Findings};
use btrlog_proto::format::keys::{LogRef, SegmentKey};
use btrlog_proto::format::manifest::Manifest;
use btrlog_proto::format::slot::SEAL_SIZE;
use btrlog_proto::store::Entry;
use btrlog_proto::wire::Held;
use btrlog_proto::{Epoch, Nonce};

use crate::cache::{Memo, Shared};
use crate::image::Image;
use crate::properties::Sight;
use crate::records::{LOG, lsn, members, name, small};

/// Each segment has one record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Object {
    Segment { epoch: u8, at: u8 },
    Tail { epoch: u8, nonce: u8 },
    Slot { epoch: u8, slot: u8, is_seal: bool },
    Blob { revision: u8, id: u8 },
}

impl Object {
    fn entry(self, log: &LogRef) -> Entry {
        let key = match self {
            Object::Segment { epoch, at } => {
                log.segment(&SegmentKey::untimed(lsn(at)..lsn(at + 1), Epoch(epoch.into())))
            }
            Object::Tail { epoch, nonce } => log.tail(Epoch(epoch.into()), Nonce(nonce.into())),
            Object::Slot { epoch, slot, .. } => log.slot(Epoch(epoch.into()), slot.into()),
            Object::Blob { revision, id } => log.blob(revision.into(), Nonce(id.into())),
        };
        Entry {
            key,
            size: if matches!(self, Object::Slot { is_seal: true, .. }) { SEAL_SIZE } else { 2 * SEAL_SIZE },
            written_at: Default::default(),
        }
    }
}

/// A node's answer to an inquiry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Answer {
    pub image: Option<Image>,
    pub is_store_behind: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Audit {
    pub loaded: Shared<Manifest>,
    /// The manifest as it is after the listing.
    pub fresh: Shared<Manifest>,
    /// Segments are listed from this LSN on.
    pub from: u8,
    pub objects: Vec<Object>,
    pub answers: Vec<Answer>,
}

pub(crate) type Audits = Memo<Audit, Result<u8, Sight>>;

impl Audit {
    /// For a client that knows nothing of the open epoch, and asks no node.
    pub fn new(loaded: Shared<Manifest>, fresh: Shared<Manifest>, objects: Vec<Object>) -> Audit {
        let from = small(loaded.end().max(loaded.archived() + 1).0);
        Audit { loaded, fresh, from, objects, answers: Vec::new() }
    }

    /// The last record of the open epoch that it has found in a segment, or why it refuses.
    pub fn run(self, memo: &Audits) -> Result<u8, Sight> {
        memo.get_by(self, Audit::judge)
    }

    fn judge(&self) -> Result<u8, Sight> {
        let (loaded, fresh) = (&*self.loaded, &*self.fresh);
        let mut findings = self.list();
        // Evidence is added in stages, so that the refusal can say which kind it took.
        let refutes = |findings: &Findings| findings.contradict(loaded).and(findings.contradict(fresh)).is_some();
        if refutes(&findings) {
            return Err(Sight::RefusedForObject);
        }
        let is_needed = fresh.is_open(loaded.epoch) && fresh.floor.is_some_and(|it| it.slot <= findings.next_slot);
        if findings.has_gap(loaded.slots_in_flight()) && is_needed {
            return Err(Sight::RefusedForGap);
        }
        for (index, member) in members().into_iter().enumerate() {
            let answer = match self.answers.get(index) {
                Some(Answer { image: Some(image), .. }) => {
                    let last = image.replica().last();
                    let state = image.replica().state;
                    audit::Answer::Held(Held { assignment: state.assignment, commit: state.commit, last })
                }
                Some(Answer { is_store_behind: true, .. }) => audit::Answer::StoreIsBehind,
                Some(_) => audit::Answer::Nothing,
                None => audit::Answer::Silent,
            };
            findings.add_answer(member, answer);
        }
        if refutes(&findings) {
            let is_by_count = self.answers.iter().all(|answer| answer.image.is_none());
            return Err(if is_by_count { Sight::RefusedForCount } else { Sight::RefusedForNode });
        }
        Ok(small(findings.last_archived().0))
    }

    fn list(&self) -> Findings {
        let log = LogRef { name: name(), id: LOG };
        let manifest = &*self.loaded;
        let rest = match manifest.floor {
            Some(floor) => log.before_slot(manifest.epoch, floor.slot),
            None => log.before_slot(manifest.epoch.next(), 0),
        };
        let listed = self.objects.iter().filter_map(|&object| {
            let entry = object.entry(&log);
            let is_listed = match object {
                Object::Segment { .. } => entry.key > log.before_segments_reaching(lsn(self.from)),
                Object::Blob { .. } => manifest.is_chain(),
                Object::Slot { .. } | Object::Tail { .. } => entry.key > rest,
            };
            is_listed.then_some(entry)
        });
        let mut entries = listed.collect::<Vec<_>>();
        let mut findings = Findings::new(manifest);
        entries.sort_by(|a, b| a.key.cmp(&b.key));
        entries.into_iter().for_each(|entry| findings.add(&log, manifest, entry));
        findings
    }
}
