//! Reading consecutive records from the store, several objects at a time.

use std::collections::VecDeque;
use std::ops::Range;
use std::task::{Poll, ready};

use super::Listing;
use super::download::{Damage, Download, Object, Piece};
use crate::format::keys::LogRef;
use crate::format::manifest::Manifest;
use crate::format::segment::Batch;
use crate::runtime::Context;
use crate::{ErrorKind, Lsn, Result};

const OBJECTS_MAX: usize = 16;
const SIZE_MAX: u64 = 64 << 20;
/// A tail's size is not recorded. It is at most a writer's window.
const TAIL_SIZE_GUESS: u64 = 4 << 20;
/// If this many objects lie beyond a position and none holds it, there is a gap.
const CANDIDATES_MAX: usize = 10_000;

#[derive(Debug)]
pub(crate) enum Fetched {
    Batches(Vec<Batch>),
    /// The store has no next record, as far as this manifest and listing show.
    Exhausted,
    /// The store has moved on since the manifest was read.
    Stale,
    /// Another object may have the same records.
    Damaged(Damage),
}

#[derive(Debug)]
pub(crate) struct Prefetch {
    damage: Vec<Damage>,
    listing: Listing,
    /// Each comes with the part of its records that belongs to the log.
    candidates: Vec<(Object, Range<Lsn>)>,
    downloads: VecDeque<Download>,
    /// The records that no download covers yet.
    unplanned: Range<Lsn>,
}

fn size_of(object: &Object) -> u64 {
    object.size.unwrap_or(TAIL_SIZE_GUESS)
}

impl Prefetch {
    pub fn new(log: &LogRef, manifest: &Manifest, wanted: Range<Lsn>, damage: Vec<Damage>) -> Prefetch {
        let tails = manifest.tails();
        let tails = tails
            .map(|(epoch, nonce, lsns)| (Object { key: log.tail(epoch, nonce), lsns: lsns.clone(), size: None }, lsns));
        let listing = Listing::new(log, wanted.start);
        Prefetch { damage, listing, candidates: tails.collect(), downloads: VecDeque::new(), unplanned: wanted }
    }

    /// It is not polled again after anything but batches.
    pub fn poll(&mut self, cx: &mut Context<'_>, log: &LogRef, manifest: &Manifest) -> Poll<Result<Fetched>> {
        loop {
            let planning = self.plan(cx, log, manifest)?;
            self.downloads.iter_mut().for_each(|download| download.load(cx));
            let Some(download) = self.downloads.front_mut() else { return planning.map(Ok) };
            return Poll::Ready(Ok(match (ready!(download.poll_piece(cx))?, &download.object) {
                (Piece::Batches(batches), _) => Fetched::Batches(batches),
                (Piece::Damaged(damage), _) => Fetched::Damaged(damage),
                // The manifest may name a tail long after a segment has taken its place.
                (Piece::Missing, Object { key, lsns, size: None }) => {
                    let error = ErrorKind::Corrupt.because(format!(
                        "object {key} is missing from the store: restore it from a backup, or see what is left with \
                         `btrlog repair`"
                    ));
                    Fetched::Damaged(Damage { key: key.clone(), through: lsns.end - 1, error })
                }
                // Merged or trimmed since it was listed.
                (Piece::Missing, _) => Fetched::Stale,
                (Piece::End, _) => {
                    self.downloads.pop_front();
                    continue;
                }
            }));
        }
    }

    /// Starts downloads. Ready with the reason when no further one will start.
    fn plan(&mut self, cx: &mut Context<'_>, log: &LogRef, manifest: &Manifest) -> Poll<Result<Fetched>> {
        while self.unplanned.start < self.unplanned.end {
            let size: u64 = self.downloads.iter().map(|download| size_of(&download.object)).sum();
            if self.downloads.len() >= OBJECTS_MAX || size >= SIZE_MAX {
                return Poll::Pending;
            }
            let next = self.unplanned.start;
            self.candidates.retain(|(_, valid)| valid.end > next);
            let is_damaged = |object: &Object| self.damage.iter().any(|it| it.key == object.key && next <= it.through);
            let holders = self
                .candidates
                .iter()
                .enumerate()
                .filter(|(_, (object, valid))| valid.start <= next && !is_damaged(object));
            if let Some((index, _)) = holders.max_by_key(|(_, (_, valid))| valid.end) {
                let (object, valid) = self.candidates.swap_remove(index);
                self.unplanned.start = valid.end;
                let size_ahead = size + size_of(&object);
                let wanted = next..valid.end.min(self.unplanned.end);
                self.downloads.push_back(Download::start(cx, log.id, object, wanted, size_ahead));
                continue;
            }
            if self.listing.is_done() || self.candidates.len() > CANDIDATES_MAX {
                break;
            }
            // A later epoch's object can only be trusted with a manifest that knows how this one ended.
            for listed in
                ready!(self.listing.poll_page(cx))?.into_iter().filter(|it| it.segment.epoch <= manifest.epoch)
            {
                let valid = manifest.clip(&listed.segment);
                self.candidates.push((listed.into(), valid));
            }
        }
        Poll::Ready(Ok(Fetched::Exhausted))
    }
}
