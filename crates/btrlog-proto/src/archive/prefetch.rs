//! Reading consecutive records from the store, several objects at a time.

use std::collections::VecDeque;
use std::ops::Range;
use std::task::{Poll, ready};

use super::Listing;
use crate::format::keys::LogRef;
use crate::format::manifest::Manifest;
use crate::format::segment::{self, Batch};
use crate::runtime::{Call, Context};
use crate::store::{Request, Response};
use crate::{Error, ErrorKind, Lsn, Result};

const OBJECTS_MAX: usize = 16;
const SIZE_MAX: u64 = 64 << 20;
/// A tail's size is not recorded. It is at most a writer's window.
const TAIL_SIZE_GUESS: u64 = 4 << 20;
/// If this many objects lie beyond a position and none holds it, there is a gap.
const CANDIDATES_MAX: usize = 10_000;

#[derive(Debug)]
struct Object {
    key: String,
    size: u64,
    stored: Range<Lsn>,
    /// The part of `stored` that belongs to the log.
    valid: Range<Lsn>,
}

#[derive(Debug)]
struct Download {
    object: Object,
    call: Call,
    response: Option<Result<Response>>,
}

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

/// An object that has failed to give the records up to `through`.
#[derive(Clone, Debug)]
pub(crate) struct Damage {
    pub key: String,
    pub through: Lsn,
    pub error: Error,
}

#[derive(Debug)]
pub(crate) struct Prefetch {
    damage: Vec<Damage>,
    listing: Listing,
    candidates: Vec<Object>,
    downloads: VecDeque<Download>,
    /// The records that no download covers yet.
    unplanned: Range<Lsn>,
}

impl Prefetch {
    pub fn new(log: &LogRef, manifest: &Manifest, wanted: Range<Lsn>, damage: Vec<Damage>) -> Prefetch {
        let tails = manifest.tails().map(|(epoch, nonce, lsns)| Object {
            key: log.tail(epoch, nonce),
            size: TAIL_SIZE_GUESS,
            stored: lsns.clone(),
            valid: lsns,
        });
        let listing = Listing::new(log, wanted.start);
        let candidates = tails.collect();
        Prefetch { damage, listing, candidates, downloads: VecDeque::new(), unplanned: wanted }
    }

    pub fn poll(&mut self, cx: &mut Context<'_>, log: &LogRef, manifest: &Manifest) -> Poll<Result<Fetched>> {
        let planning = self.plan(cx, manifest)?;
        for download in self.downloads.iter_mut().filter(|download| download.response.is_none()) {
            if let Poll::Ready(response) = cx.poll_call(&mut download.call) {
                download.response = Some(response);
            }
        }
        let Some(download) = self.downloads.front_mut() else { return planning.map(Ok) };
        let Some(response) = download.response.take() else { return Poll::Pending };
        let Object { key, stored, valid, .. } = &download.object;
        let fetched = match response? {
            Response::Object(bytes) => match segment::decode(key, &bytes, log.id, stored.clone()) {
                Ok(batches) => {
                    Fetched::Batches(batches.into_iter().filter_map(|batch| batch.clip(valid.clone())).collect())
                }
                Err(error) if error.kind == ErrorKind::Corrupt => {
                    Fetched::Damaged(Damage { key: key.clone(), through: stored.end - 1, error })
                }
                Err(error) => return Poll::Ready(Err(error)),
            },
            // The manifest may name it long after a segment has taken its place.
            Response::Missing if !key.starts_with(&log.segments()) => {
                let error = ErrorKind::Corrupt.because(format!("object {key} is missing from the store: restore it from a backup, or see what is left with `btrlog repair`"));
                Fetched::Damaged(Damage { key: key.clone(), through: stored.end - 1, error })
            }
            // Merged or trimmed since it was listed.
            Response::Missing => Fetched::Stale,
            other => return Poll::Ready(Err(other.unexpected())),
        };
        self.downloads.pop_front();
        let _ = self.plan(cx, manifest)?;
        Poll::Ready(Ok(fetched))
    }

    /// Starts downloads. Ready with the reason when no further one will start.
    fn plan(&mut self, cx: &mut Context<'_>, manifest: &Manifest) -> Poll<Result<Fetched>> {
        while self.unplanned.start < self.unplanned.end {
            let size: u64 = self.downloads.iter().map(|download| download.object.size).sum();
            if self.downloads.len() >= OBJECTS_MAX || size >= SIZE_MAX {
                return Poll::Pending;
            }
            let next = self.unplanned.start;
            self.candidates.retain(|object| object.valid.end > next);
            let is_damaged = |object: &Object| self.damage.iter().any(|it| it.key == object.key && next <= it.through);
            let holders =
                self.candidates.iter().enumerate().filter(|(_, it)| it.valid.start <= next && !is_damaged(it));
            if let Some((index, _)) = holders.max_by_key(|(_, object)| object.valid.end) {
                let object = self.candidates.swap_remove(index);
                self.unplanned.start = object.valid.end;
                let call = cx.issue(Request::get(object.key.clone())).awaiting(size + object.size);
                self.downloads.push_back(Download { object, call, response: None });
                continue;
            }
            if self.listing.is_done() || self.candidates.len() > CANDIDATES_MAX {
                break;
            }
            for listed in ready!(self.listing.poll_page(cx))? {
                // A later epoch's object can only be trusted with a manifest that knows how this one ended.
                if listed.segment.epoch <= manifest.epoch {
                    let valid = manifest.clip(&listed.segment);
                    self.candidates.push(Object {
                        key: listed.key,
                        size: listed.size,
                        stored: listed.segment.lsns,
                        valid,
                    });
                }
            }
        }
        Poll::Ready(Ok(Fetched::Exhausted))
    }
}
