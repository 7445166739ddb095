//! A linearizable object store that can be slow, down, or silent about what it did.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::Duration;

use btrlog_proto::Time;
use btrlog_proto::store::{Entry, Request, Response, Version};
use bytes::Bytes;

use crate::Process;

#[derive(Debug, Default)]
pub struct Store {
    pub latency: Duration,
    /// What a create takes on top of that.
    pub upload_latency: Duration,
    /// Such a request fails, but takes effect all the same: before its failure is reported, or much later.
    pub ambiguous_percent: u64,
    /// Such a request fails and has no effect.
    pub error_percent: u64,
    /// A proxy sends such a write twice, and passes the second answer on.
    pub repeat_percent: u64,
    pub is_down: bool,
    /// Requests of these processes fail.
    pub unreachable_from: BTreeSet<Process>,
    /// Requests of these processes get no answer.
    pub hangs_for: BTreeSet<Process>,
    pub fails_swaps: bool,
    /// It refuses to give a part of an object.
    pub refuses_parts: bool,
    pub objects: BTreeMap<String, Bytes>,
    pub written_at: BTreeMap<String, Time>,
    pub documents: BTreeMap<String, Bytes>,
    /// Requests that reached the store.
    pub requests: u64,
    pub creates: u64,
    pub downloaded_size: u64,
    /// Requests that failed without reaching it.
    pub refusals: u64,
}

/// As on real stores, the same bytes have the same version.
fn version(body: &[u8]) -> Version {
    Version(format!("{}-{:x}", &String::from_utf8_lossy(&body[..body.len().min(48)]), crc32c::crc32c(body)))
}

impl Store {
    pub fn heal(&mut self) {
        self.ambiguous_percent = 0;
        self.error_percent = 0;
        self.is_down = false;
        self.fails_swaps = false;
        self.repeat_percent = 0;
        self.unreachable_from.clear();
        self.hangs_for.clear();
    }

    pub(crate) fn below<'a>(
        map: &'a BTreeMap<String, Bytes>,
        prefix: &'a str,
        after: Option<&str>,
    ) -> impl Iterator<Item = (&'a String, &'a Bytes)> + use<'a> {
        let start = after.filter(|&after| after >= prefix).map_or(Bound::Included(prefix), Bound::Excluded);
        map.range::<str, _>((start, Bound::Unbounded)).take_while(move |(key, _)| key.starts_with(prefix))
    }

    pub(crate) fn apply(&mut self, request: &Request, now: Time) -> Response {
        self.requests += 1;
        let response = self.respond(request, now);
        if let Response::Object(bytes) = &response {
            self.downloaded_size += bytes.len() as u64;
        }
        response
    }

    fn respond(&mut self, request: &Request, now: Time) -> Response {
        match request {
            Request::Get { key, .. } => self.objects.get(key).cloned().map_or(Response::Missing, Response::Object),
            Request::GetPart { key, range } => self.objects.get(key).map_or(Response::Missing, |object| {
                Response::Object(
                    object.slice(object.len().min(range.start as usize)..object.len().min(range.end as usize)),
                )
            }),
            Request::Compute(job) => job.run(),
            Request::Create { key, body } => {
                self.creates += 1;
                if self.objects.contains_key(key) {
                    return Response::Exists;
                }
                self.objects.insert(key.clone(), body.concat().into());
                self.written_at.insert(key.clone(), now);
                Response::Created
            }
            Request::Delete { key } => {
                self.objects.remove(key);
                self.written_at.remove(key);
                Response::Deleted
            }
            Request::Reload { key, known } if self.documents.get(key).is_some_and(|body| version(body) == *known) => {
                Response::Unchanged
            }
            Request::Load { key } | Request::Reload { key, .. } => match self.documents.get(key) {
                Some(body) => Response::Document { body: body.clone(), version: version(body) },
                None => Response::Missing,
            },
            Request::Swap { key, expected, body } => {
                if self.documents.get(key).map(|body| version(body)) != *expected {
                    return Response::Conflict;
                }
                self.documents.insert(key.clone(), body.clone());
                Response::Swapped(version(body))
            }
            Request::List { prefix, after, limit } => {
                let entries = Store::below(&self.objects, prefix, after.as_deref()).take(*limit);
                let written_at = |key| self.written_at.get(key).copied().unwrap_or_default();
                let entry = |(key, body): (_, &Bytes)| Entry {
                    key: String::clone(key),
                    size: body.len() as u64,
                    written_at: written_at(key),
                };
                Response::Listed(entries.map(entry).collect())
            }
            Request::Folders { prefix } => {
                let keys = Store::below(&self.objects, prefix, None).chain(Store::below(&self.documents, prefix, None));
                let parent = prefix.trim_end_matches(|c| c != '/');
                let folders: BTreeSet<_> =
                    keys.filter_map(|(key, _)| Some(key[parent.len()..].split_once('/')?.0)).collect();
                Response::Folders(folders.into_iter().map(String::from).collect())
            }
        }
    }
}
