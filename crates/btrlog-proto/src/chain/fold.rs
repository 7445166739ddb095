//! Copying a manifest's links into segments, so that a later swap can drop them and the manifest stays small.

use std::ops::Range;
use std::task::{Poll, ready};

use super::links::{Links, Loaded, Next};
use crate::archive::Writes;
use crate::format::keys::LogRef;
use crate::format::link::{self, Place, SEGMENT_EPOCH};
use crate::format::manifest::Manifest;
use crate::format::segment::{Records, Section};
use crate::rules::Rule;
use crate::runtime::{Context, Settings};

use crate::{Epoch, Lsn, RecordBuffer, Result};

/// Every commit uploads all inline records again.
pub const INLINE_SIZE_DUE: u64 = 32 << 10;
/// The links beyond are left to the next fold.
pub const FOLD_SIZE_MAX: u64 = 64 << 20;
/// A fold passes its records through, and these two bound how many it has in memory. This is for blobs on their way in.
const AHEAD_SIZE_MAX: u64 = 12 << 20;
/// It takes no further blob while this much waits for the store. With that blob, it still fits the client's pool.
const HELD_SIZE_MAX: usize = 24 << 20;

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
    /// Those that the store has yet to confirm. Their memory goes back to the client's pool, since buffers that come and
    /// go on several threads would pile up in the allocator.
    records: RecordBuffer,
    /// The links of the segment that is being filled, and the size of their records.
    sections: Vec<(Epoch, Range<Lsn>)>,
    sections_size: u64,
    /// The records below this are in segments that have been sent.
    sent_end: Lsn,
    writes: Writes,
    folded: Option<Folded>,
}

impl Fold {
    pub fn new(log: &LogRef, manifest: &Manifest) -> Fold {
        let mut folded = Folded { end: manifest.next_lsn, blobs: Vec::new() };
        let mut size = 0;
        for (lsns, link) in manifest.placed_links() {
            if size >= FOLD_SIZE_MAX {
                break;
            }
            size += link.size();
            folded.end = lsns.end;
            folded.blobs.extend(log.blob_of(link));
        }
        Fold {
            log: log.clone(),
            // Trimmed links are not read, so a trim gets a log past a damaged blob.
            links: Links::new(log, manifest, manifest.trim_lsn..folded.end),
            segment_size: manifest.settings.segment_size,
            records: RecordBuffer::default(),
            sections: Vec::new(),
            sections_size: 0,
            sent_end: manifest.next_lsn,
            writes: Writes::new(&manifest.settings),
            folded: Some(folded),
        }
    }

    /// `None` if a blob has gone, because somebody else was faster.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Folded>>> {
        loop {
            // Without an upload nothing would make room, as with segments that are larger than the bound.
            if self.poll_uploads(cx)?.is_pending() && self.records.size() >= HELD_SIZE_MAX {
                return Poll::Pending;
            }
            match ready!(self.links.poll_link(cx, AHEAD_SIZE_MAX))? {
                Next::Loaded(loaded) => self.add(cx, loaded)?,
                Next::Stale => return Poll::Ready(Ok(None)),
                Next::Exhausted => break,
            }
        }
        self.end_segment();
        if self.poll_uploads(cx)?.is_pending() && Rule::FoldBeforeDrop.holds() {
            return Poll::Pending;
        }
        Poll::Ready(Ok(self.folded.take()))
    }

    fn poll_uploads(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(self.writes.poll(cx))?;
        self.records.recycle_through(cx.pool, self.sent_end - 1);
        Poll::Ready(Ok(()))
    }

    /// Checks a link's records, and encodes them with the LSNs that they have in the log.
    fn add(&mut self, cx: &mut Context<'_>, Loaded { link, first, records, source }: Loaded) -> Result<()> {
        let stamp = link::stamp(self.log.id, link.id);
        for (index, record) in link.checked(self.log.id, first, &records, &source)?.records() {
            self.records.push(cx.pool, stamp, first + (index.0 - 1), link.content(record), record.marks());
        }
        self.sections.push((stamp.epoch, first..first + link.count));
        self.sections_size += records.len() as u64;
        if self.sections_size >= self.segment_size {
            self.end_segment();
        }
        Ok(())
    }

    fn end_segment(&mut self) {
        let Some(((_, first), (_, last))) = self.sections.first().zip(self.sections.last()) else { return };
        let lsns = first.start..last.end;
        let sections = self.sections.drain(..).map(|(epoch, lsns)| Section {
            epoch,
            count: lsns.end.0 - lsns.start.0,
            parts: self.records.share(lsns),
        });
        let records = Records { log: self.log.id, first: lsns.start, sections: sections.collect() };
        self.sections_size = 0;
        self.sent_end = lsns.end;
        self.writes.add_segment(&self.log, SEGMENT_EPOCH, records);
    }
}
