//! Reading the records of a manifest's links, several blobs at a time.

use std::collections::VecDeque;
use std::ops::Range;
use std::task::{Poll, ready};

use bytes::Bytes;

use crate::archive::Fetched;
use crate::format::keys::{self, LogRef};
use crate::format::link::{Link, Place};
use crate::format::manifest::Manifest;
use crate::runtime::{Call, Context};
use crate::store::{Request, Response};
use crate::{Lsn, Result};

const DOWNLOADS_MAX: usize = 16;
const AHEAD_SIZE_MAX: u64 = 64 << 20;

/// A link with its records, which have not been checked yet.
#[derive(Debug)]
pub(super) struct Loaded {
    pub link: Link,
    pub first: Lsn,
    pub records: Bytes,
    /// The object that has the records.
    pub source: String,
}

#[derive(Debug)]
pub(super) enum Next {
    Loaded(Loaded),
    Exhausted,
    /// Its blob has been folded since the manifest was read.
    Stale,
}

#[derive(Debug)]
pub(crate) struct Links {
    log: LogRef,
    /// The links that are left, with the LSN of each one's first record.
    links: VecDeque<(Lsn, Link, Option<Call>)>,
}

impl Links {
    pub fn new(log: &LogRef, manifest: &Manifest, wanted: Range<Lsn>) -> Links {
        let links = manifest.placed_links().filter(|(lsns, _)| lsns.end > wanted.start && lsns.start < wanted.end);
        Links { log: log.clone(), links: links.map(|(lsns, link)| (lsns.start, link.clone(), None)).collect() }
    }

    /// The next link's records, for a reader.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Fetched>> {
        Poll::Ready(Ok(match ready!(self.poll_link(cx, AHEAD_SIZE_MAX))? {
            Next::Loaded(Loaded { link, first, records, source }) => {
                Fetched::Batches(vec![link.placed(self.log.id, first, &records, &source)?])
            }
            Next::Exhausted => Fetched::Exhausted,
            Next::Stale => Fetched::Stale,
        }))
    }

    /// Starts downloads until `ahead_size_max` bytes have been asked for and not yet taken.
    pub(super) fn poll_link(&mut self, cx: &mut Context<'_>, ahead_size_max: u64) -> Poll<Result<Next>> {
        let mut ahead = 0;
        for (_, link, call) in self.links.iter_mut().take(DOWNLOADS_MAX) {
            if let Some(key) = self.log.blob_of(link).filter(|_| ahead < ahead_size_max) {
                ahead += link.size();
                call.get_or_insert_with(|| cx.issue(Request::get(key)).awaiting(ahead));
            }
        }
        let Some((_, link, call)) = self.links.front_mut() else { return Poll::Ready(Ok(Next::Exhausted)) };
        let records = match &link.place {
            Place::Inline(records) => records.clone(),
            Place::Blob { .. } => {
                match ready!(cx.poll_call(call.as_mut().expect("the first blob is always asked for")))? {
                    Response::Object(records) => records,
                    Response::Missing => return Poll::Ready(Ok(Next::Stale)),
                    other => return Poll::Ready(Err(other.unexpected())),
                }
            }
        };
        let source = self.log.blob_of(link).unwrap_or_else(|| keys::manifest(&self.log.name));
        let (first, link, _) = self.links.pop_front().expect("it has just been looked at");
        Poll::Ready(Ok(Next::Loaded(Loaded { link, first, records, source })))
    }
}
