//! Copying a manifest's links into segments, so that a later swap can drop them and the manifest stays small.

use std::task::{Poll, ready};

use super::Links;
use crate::archive::Writes;
use crate::client::{Context, Settings};
use crate::format::keys::{LogRef, SegmentKey};
use crate::format::link::{Place, SEGMENT_EPOCH};
use crate::format::manifest::Manifest;
use crate::format::segment::{self, Section};
use crate::reader::Fetched;
use crate::rules::Rule;
use crate::store::Request;
use crate::{Lsn, Result};

/// Every commit uploads all inline records again.
pub const INLINE_SIZE_DUE: u64 = 32 << 10;
/// Bounds a fold's memory. The links beyond are left to the next one.
pub const FOLD_SIZE_MAX: u64 = 64 << 20;

/// How many folds' worth of links the manifest holds.
pub(super) fn backlog(manifest: &Manifest, settings: &Settings) -> u64 {
    let inline = manifest.links.iter().filter(|link| matches!(link.place, Place::Inline(_)));
    let by_inline = inline.map(|link| link.size()).sum::<u64>() / INLINE_SIZE_DUE;
    let by_size = manifest.links.iter().map(|link| link.size()).sum::<u64>() / FOLD_SIZE_MAX;
    by_inline.max(by_size).max((manifest.links.len() / settings.fold_commits.div_ceil(2)) as u64)
}

/// Segments hold every untrimmed record below `end`.
#[derive(Debug)]
pub(super) struct Folded {
    pub end: Lsn,
    /// They can go once a manifest no longer names them.
    pub blobs: Vec<String>,
}

#[derive(Debug)]
pub(super) struct Fold {
    log: LogRef,
    links: Links,
    segment_size: u64,
    /// Consecutive, and ending at `next`.
    sections: Vec<Section>,
    next: Lsn,
    writes: Writes,
    folded: Option<Folded>,
}

impl Fold {
    pub fn new(log: &LogRef, manifest: &Manifest) -> Fold {
        let (mut folded, mut size) = (Folded { end: manifest.next_lsn, blobs: Vec::new() }, 0);
        for (lsns, link) in manifest.placed_links() {
            if size >= FOLD_SIZE_MAX {
                break;
            }
            (size, folded.end) = (size + link.size(), lsns.end);
            folded.blobs.extend(log.blob_of(link));
        }
        Fold {
            log: log.clone(),
            // Trimmed links are not read, so a trim gets a log past a damaged blob.
            links: Links::new(log, manifest, manifest.trim_lsn..folded.end),
            segment_size: manifest.settings.segment_size,
            sections: Vec::new(),
            next: manifest.next_lsn,
            writes: Writes::default(),
            folded: Some(folded),
        }
    }

    /// `None` if a blob has gone, because somebody else was faster.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Folded>>> {
        loop {
            let _ = self.writes.poll(cx)?;
            match ready!(self.links.poll(cx))? {
                Fetched::Batches(batches) => {
                    for batch in batches {
                        self.next = batch.wanted().end;
                        self.sections.push(batch.into_section()?);
                    }
                    let size: usize = self.sections.iter().flat_map(|it| &it.parts).map(|part| part.len()).sum();
                    if size as u64 >= self.segment_size {
                        self.end_segment();
                    }
                }
                Fetched::Stale => return Poll::Ready(Ok(None)),
                Fetched::Damaged(damage) => return Poll::Ready(Err(damage.error)),
                Fetched::Exhausted => break,
            }
        }
        self.end_segment();
        if self.writes.poll(cx)?.is_pending() && Rule::FoldBeforeDrop.holds() {
            return Poll::Pending;
        }
        Poll::Ready(Ok(self.folded.take()))
    }

    fn end_segment(&mut self) {
        let first = self.next - self.sections.iter().map(|section| section.count).sum();
        if first < self.next {
            let key = self.log.segment(&SegmentKey { lsns: first..self.next, epoch: SEGMENT_EPOCH });
            let body = segment::encode(self.log.id, first, std::mem::take(&mut self.sections));
            self.writes.add(Request::Create { key, body });
        }
    }
}
