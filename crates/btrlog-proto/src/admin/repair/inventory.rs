//! All that the store has of one log, by the objects' keys.

use std::collections::BTreeMap;
use std::ops::Range;
use std::task::{Poll, ready};

use crate::archive::Listing;
use crate::format::keys::{self, LogRef, ObjectKey, SegmentKey};
use crate::format::manifest::Manifest;
use crate::format::slot::SEAL_SIZE;
use crate::runtime::Context;
use crate::store::Entry;
use crate::{Epoch, Lsn, Nonce, RangeSet, Result, Time};

#[derive(Debug, Default)]
pub(super) struct Inventory {
    /// What the segments hold, but for what a forced close has cut off.
    pub covered: RangeSet<Lsn>,
    /// The last of those records in each epoch.
    pub last_records: BTreeMap<Epoch, Lsn>,
    /// The latest time of any of them.
    pub time: Time,
    pub last_segment: Option<SegmentKey>,
    pub tails: Vec<(Epoch, Nonce)>,
    /// The latest epoch that has a slot or a seal, with those of its slots that have records.
    pub row: Option<(Epoch, Vec<u64>)>,
    /// The blobs' keys, with the revision of each.
    pub blobs: Vec<(u64, String)>,
}

impl Inventory {
    /// Ready once `listing` is done.
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        listing: &mut Listing,
        log: &LogRef,
        manifest: Option<&Manifest>,
    ) -> Poll<Result<()>> {
        while !listing.is_done() {
            ready!(listing.poll_entries(cx))?.into_iter().for_each(|entry| self.add(log, manifest, entry));
        }
        Poll::Ready(Ok(()))
    }

    fn add(&mut self, log: &LogRef, manifest: Option<&Manifest>, Entry { key, size, .. }: Entry) {
        match keys::parse(&keys::folder(&log.name), &key).map(|(_, object)| object) {
            Some(ObjectKey::Segment(segment)) => {
                let forced = manifest.and_then(|it| it.closed_epoch(segment.epoch)).filter(|it| it.ending.forced);
                let end = forced.map_or(Lsn::MAX, |closed| closed.ending.end + 1).min(segment.lsns.end);
                self.add_records(segment.epoch, segment.lsns.start..end, segment.time);
                self.last_segment = Some(segment);
            }
            Some(ObjectKey::Tail(epoch, nonce)) => self.tails.push((epoch, nonce)),
            Some(ObjectKey::Slot(epoch, slot)) => {
                self.row.take_if(|(earlier, _)| *earlier < epoch);
                self.row.get_or_insert((epoch, Vec::new())).1.extend((size != SEAL_SIZE).then_some(slot));
            }
            Some(ObjectKey::Blob(revision, _)) => self.blobs.push((revision, key)),
            Some(ObjectKey::Attachment) | None => {}
        }
    }

    pub fn add_records(&mut self, epoch: Epoch, lsns: Range<Lsn>, time: Time) {
        self.time = self.time.max(time);
        if !lsns.is_empty() {
            self.last_records.entry(epoch).and_modify(|last| *last = (lsns.end - 1).max(*last)).or_insert(lsns.end - 1);
            self.covered.insert(lsns);
        }
    }

    pub fn has_records(&self) -> bool {
        let has_slots = self.row.as_ref().is_some_and(|(_, slots)| !slots.is_empty());
        self.last_segment.is_some() || !self.tails.is_empty() || has_slots || !self.blobs.is_empty()
    }

    /// The last record that a segment has, or 0.
    pub fn last(&self) -> Lsn {
        self.covered.ranges().last().map_or(Lsn(0), |last| last.end - 1)
    }

    pub fn latest_epoch(&self) -> Epoch {
        let others = self.tails.iter().map(|(epoch, _)| epoch).chain(self.row.iter().map(|(epoch, _)| epoch));
        others.chain(self.last_records.keys()).max().copied().unwrap_or_default()
    }

    /// The untrimmed records up to `archived`, and those of links, that no object has.
    pub fn missing(&self, log: &LogRef, manifest: &Manifest, archived: Lsn) -> Vec<Range<Lsn>> {
        let mut present = self.covered.clone();
        let tails = manifest.tails().filter(|&(epoch, nonce, _)| self.tails.contains(&(epoch, nonce)));
        let has_blob = |key: String| self.blobs.iter().any(|(_, other)| *other == key);
        let links = manifest.placed_links().filter(|(_, link)| log.blob_of(link).is_none_or(has_blob));
        tails.map(|(.., lsns)| lsns).chain(links.map(|(lsns, _)| lsns)).for_each(|lsns| present.insert(lsns));
        present.gaps(manifest.trim_lsn..manifest.end().max(archived + 1)).collect()
    }
}
