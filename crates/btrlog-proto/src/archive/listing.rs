//! Finding segments by listing.

use std::ops::Range;
use std::task::{Poll, ready};

use super::download::Object;
use crate::format::keys::{self, LogRef, ObjectKey, SegmentKey};
use crate::format::name::LogName;
use crate::runtime::{Call, Context};
use crate::store::{Entry, Request, Response};
use crate::{Epoch, Lsn, Nonce, RangeSet, Result, Time};

/// Most readers want the first few objects only.
const PAGE_FIRST: usize = 64;
const PAGE_MAX: usize = 1000;

#[derive(Clone, Debug)]
pub(crate) struct Listed {
    pub key: String,
    pub size: u64,
    pub segment: SegmentKey,
    pub written_at: Time,
}

impl Listed {
    /// A tail object, which only the manifest describes.
    pub fn tail(log: &LogRef, (epoch, nonce, lsns): (Epoch, Nonce, Range<Lsn>)) -> Listed {
        let segment = SegmentKey::untimed(lsns, epoch);
        Listed { key: log.tail(epoch, nonce), size: 0, segment, written_at: Time::NONE }
    }

    /// About what its records take once they are inflated.
    pub fn records_size(&self) -> u64 {
        self.size.max(self.segment.records_size)
    }
}

impl From<Listed> for Object {
    fn from(Listed { key, size, segment, .. }: Listed) -> Object {
        Object { key, lsns: segment.lsns, size: Some(size) }
    }
}

#[derive(Debug)]
pub(crate) struct Listing {
    folder: String,
    prefix: String,
    after: Option<String>,
    limit: usize,
    call: Option<Call>,
    is_done: bool,
}

impl Listing {
    /// The segments that end at or after `from`, in the order of their ends.
    pub fn new(log: &LogRef, from: Lsn) -> Listing {
        Listing { prefix: log.segments(), after: Some(log.before_segments_reaching(from)), ..Listing::all(&log.name) }
    }

    /// The log's objects that sort after `key`.
    pub fn after(log: &LogRef, key: String) -> Listing {
        let after = Some(key).filter(|key| !key.is_empty());
        Listing { prefix: log.objects(), after, limit: PAGE_MAX, ..Listing::all(&log.name) }
    }

    pub fn blobs(log: &LogRef) -> Listing {
        Listing { prefix: log.objects() + "blob/", limit: PAGE_MAX, ..Listing::all(&log.name) }
    }

    /// The objects of every log that has had this name.
    pub fn all(name: &LogName) -> Listing {
        let folder = keys::folder(name);
        Listing { prefix: folder.clone(), folder, after: None, limit: PAGE_FIRST, call: None, is_done: false }
    }

    pub fn in_full_pages(self) -> Listing {
        Listing { limit: PAGE_MAX, ..self }
    }

    /// Goes on after `key`, unless the listing is past it.
    pub fn skip_to(&mut self, key: String) {
        self.after = self.after.take().max(Some(key));
    }

    pub fn is_past(&self, key: &str) -> bool {
        self.after.as_deref() > Some(key)
    }

    pub fn is_done(&self) -> bool {
        self.is_done
    }

    pub fn poll_entries(&mut self, cx: &mut Context<'_>) -> Poll<Result<Vec<Entry>>> {
        let request = || Request::List { prefix: self.prefix.clone(), after: self.after.clone(), limit: self.limit };
        let entries = match ready!(cx.store(&mut self.call, request))? {
            Response::Listed(entries) => entries,
            other => return Poll::Ready(Err(other.unexpected())),
        };
        self.is_done = entries.len() < self.limit;
        self.after = entries.last().map(|entry| entry.key.clone());
        self.limit = PAGE_MAX;
        Poll::Ready(Ok(entries))
    }

    pub fn poll_page(&mut self, cx: &mut Context<'_>) -> Poll<Result<Vec<Listed>>> {
        let entries = ready!(self.poll_entries(cx))?;
        let segments =
            entries.into_iter().filter_map(|Entry { key, size, written_at }| match keys::parse(&self.folder, &key)? {
                (_, ObjectKey::Segment(segment)) => Some(Listed { key, size, segment, written_at }),
                _ => None,
            });
        Poll::Ready(Ok(segments.collect()))
    }
}

/// Which records of one epoch the store holds, from some LSN on.
#[derive(Debug)]
pub(crate) struct Coverage {
    listing: Listing,
    epoch: Epoch,
    covered: RangeSet<Lsn>,
    /// The latest time of those records.
    pub time: Time,
}

impl Coverage {
    pub fn new(log: &LogRef, epoch: Epoch, from: Lsn) -> Coverage {
        Coverage { listing: Listing::new(log, from), epoch, covered: RangeSet::default(), time: Time::NONE }
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<RangeSet<Lsn>>> {
        while !self.listing.is_done() {
            // Another epoch's object may reach into these LSNs if that epoch was closed by force.
            for listed in ready!(self.listing.poll_page(cx))?.into_iter().filter(|it| it.segment.epoch == self.epoch) {
                self.time = self.time.max(listed.segment.time);
                self.covered.insert(listed.segment.lsns);
            }
        }
        Poll::Ready(Ok(self.covered.clone()))
    }
}
