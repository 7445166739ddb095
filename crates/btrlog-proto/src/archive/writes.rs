//! A set of creates and deletes, run a few at a time.

use std::collections::VecDeque;
use std::ops::Range;
use std::task::Poll;

use super::OBJECT_SIZE_MAX;
use crate::format::keys::{LogRef, SegmentKey};
use crate::format::newer;
use crate::format::segment::{self, Section};
use crate::rules::Rule;
use crate::runtime::{Call, Context};
use crate::store::{Request, Response};
use crate::{Epoch, ErrorKind, Lsn, Nonce, RecordBuffer, Result};

use bytes::Bytes;

const CALLS_MAX: usize = 8;
/// They must keep up with a `bucket` writer's slots.
const DELETES_MAX: usize = 64;
/// How often a key may be taken, and then gone when it is read.
const VANISHINGS_MAX: u8 = 8;

fn is_same(mut object: &[u8], parts: &[Bytes]) -> bool {
    parts.iter().all(|part| object.split_off(..part.len()) == Some(part)) && object.is_empty()
}

#[derive(Debug)]
struct Running {
    request: Request,
    size: usize,
    /// It is the request itself, or the reading back of an object that was there already.
    call: Call,
    vanishings: u8,
}

#[derive(Debug, Default)]
pub(crate) struct Writes {
    waiting: VecDeque<(Request, usize)>,
    running: Vec<Running>,
    size: usize,
    created: usize,
    /// Records are not uploaded, because the log is being deleted, perhaps from a store that is full.
    pub discards_records: bool,
}

impl Writes {
    /// The bytes that are not in the store yet.
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// How many objects were not there before.
    pub fn created(&self) -> usize {
        self.created
    }

    pub fn add(&mut self, request: Request) {
        let size = request.upload_size();
        self.size += size;
        self.waiting.push_back((request, size));
    }

    /// Adds the records of `committed` that `records` holds, as objects that span no hole and no segment's end.
    pub fn add_segments(&mut self, log: &LogRef, epoch: Epoch, records: &RecordBuffer, committed: Range<Lsn>) {
        for held in records.held().from(committed.start) {
            let mut first = held.start.max(committed.start);
            let end = held.end.min(committed.end);
            while first < end {
                let lsns = first..records.segment_end(first).map_or(end, |last| end.min(last + 1));
                first = lsns.end;
                let key = log.segment(&SegmentKey { lsns: lsns.clone(), epoch });
                self.add_object(key, log, epoch, records, lsns);
            }
        }
    }

    pub fn add_tail(&mut self, log: &LogRef, epoch: Epoch, nonce: Nonce, records: &RecordBuffer, lsns: Range<Lsn>) {
        self.add_object(log.tail(epoch, nonce), log, epoch, records, lsns);
    }

    fn add_object(&mut self, key: String, log: &LogRef, epoch: Epoch, records: &RecordBuffer, lsns: Range<Lsn>) {
        if self.discards_records {
            return;
        }
        assert!(records.held().first_missing(lsns.start) >= lsns.end, "an object has no holes");
        let section = Section { epoch, count: lsns.end.0 - lsns.start.0, parts: records.share(lsns.clone()) };
        self.add(Request::Create { key, body: segment::encode(log.id, lsns.start, vec![section]) });
    }

    /// Ready once everything that was added is done.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let mut index = 0;
        loop {
            let is_delete = matches!(self.waiting.front(), Some((Request::Delete { .. }, _)));
            if self.running.len() < if is_delete { DELETES_MAX } else { CALLS_MAX }
                && let Some((request, size)) = self.waiting.pop_front()
            {
                self.running.push(Running { call: cx.issue(request.clone()), request, size, vanishings: 0 });
                continue;
            }
            let Some(Running { request, size, call, vanishings }) = self.running.get_mut(index) else { break };
            let Poll::Ready(response) = cx.poll_call(call)? else {
                index += 1;
                continue;
            };
            match (response, &*request) {
                // It may be damaged, or come from another history of the log. Callers drop their own copy on our word.
                (Response::Exists, Request::Create { key, .. }) if Rule::TakenKeyIsChecked.holds() => {
                    *call =
                        cx.issue(Request::Get { key: key.clone(), size_max: OBJECT_SIZE_MAX }).awaiting(*size as u64);
                }
                (Response::Object(found), Request::Create { key, body }) if !is_same(&found, body) => {
                    newer::check_object(key, &found)?;
                    return Poll::Ready(Err(ErrorKind::Corrupt.because(format!(
                        "object {key} is damaged, or has other records than its name says: move it out of the store, \
                         so that it can be written again"
                    ))));
                }
                // Merged or trimmed just now.
                (Response::Missing, _) if *vanishings < VANISHINGS_MAX => {
                    *call = cx.issue(request.clone());
                    *vanishings += 1;
                }
                (Response::Missing, Request::Create { key, .. }) => {
                    let message =
                        format!("the store says that {key} exists, but does not show it; run `btrlog store check`");
                    return Poll::Ready(Err(ErrorKind::Unavailable.because(message)));
                }
                (response @ (Response::Created | Response::Exists | Response::Object(_) | Response::Deleted), _) => {
                    self.created += usize::from(response == Response::Created);
                    self.size -= self.running.remove(index).size;
                }
                (other, _) => return Poll::Ready(Err(other.unexpected())),
            }
        }
        if self.running.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }
}
