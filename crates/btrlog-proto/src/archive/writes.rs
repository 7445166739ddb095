//! A set of creates and deletes, run a few at a time.

use std::collections::VecDeque;
use std::ops::Range;
use std::task::{Poll, ready};

use bytes::Bytes;

use crate::format::keys::LogRef;
use crate::format::newer;
use crate::format::segment::{self, Packing, Records, Section};
use crate::format::settings::LogSettings;
use crate::limits::OBJECT_SIZE_MAX;
use crate::rules::Rule;
use crate::runtime::{Call, Context, Work};
use crate::store::{Request, Response};
use crate::{Epoch, ErrorKind, Lsn, Nonce, RecordBuffer, Result, Time};

const CALLS_MAX: usize = 8;
/// They must keep up with a `bucket` writer's slots.
const DELETES_MAX: usize = 64;
/// How often a key may be taken, and then gone when it is read.
const VANISHINGS_MAX: u8 = 8;

#[derive(Debug)]
enum Step {
    Encode(Work<Vec<Bytes>>),
    /// It is the request itself, or the reading back of an object that was there already.
    Call(Call),
    Compare(Work<Result<()>>),
}

#[derive(Debug)]
struct Write {
    /// With `records`, its body is filled in once they are encoded.
    request: Request,
    records: Option<Records>,
    size: usize,
    vanishings: u8,
}

/// Fails unless `found` has the same bytes, or else the same records. Others may have packed those differently.
fn check_same(key: &str, found: &Bytes, body: &[Bytes], records: Option<Records>) -> Result<()> {
    let mut rest = &found[..];
    if body.iter().all(|part| rest.split_off(..part.len()) == Some(part)) && rest.is_empty() {
        return Ok(());
    }
    newer::check_object(key, found)?;
    let is_same =
        |own: Records| segment::copy(key, found, own.log, own.lsns(), own.first).is_ok_and(|it| it.is_same(&own));
    if records.is_some_and(is_same) {
        return Ok(());
    }
    Err(ErrorKind::Corrupt.because(format!(
        "object {key} is damaged, or has other records than its name says: move it out of the store, so that it can be \
         written again"
    )))
}

impl Write {
    fn begin(&self, cx: &mut Context<'_>, packing: Packing) -> Step {
        match self.records.clone() {
            Some(records) => Step::Encode(cx.start_work(self.size, move || records.encode(packing))),
            None => Step::Call(cx.issue(self.request.clone())),
        }
    }

    /// Ready with whether it has created an object.
    fn poll(&mut self, cx: &mut Context<'_>, step: &mut Step) -> Poll<Result<bool>> {
        loop {
            *step = match (&mut *step, &mut self.request) {
                (Step::Encode(work), Request::Create { body, .. }) => {
                    *body = ready!(cx.poll_work(work))?;
                    Step::Call(cx.issue(self.request.clone()))
                }
                (Step::Encode(_), _) => unreachable!("only a create has records"),
                (Step::Compare(work), _) => return Poll::Ready(ready!(cx.poll_work(work))?.map(|()| false)),
                (Step::Call(call), request) => match (ready!(cx.poll_call(call))?, request) {
                    // It may be damaged, or come from another history of the log. Callers drop their own copy on our word.
                    (Response::Exists, Request::Create { key, .. }) if Rule::TakenKeyIsChecked.holds() => {
                        let read = Request::Get { key: key.clone(), size_max: OBJECT_SIZE_MAX };
                        Step::Call(cx.issue(read).awaiting(self.size as u64))
                    }
                    (Response::Object(found), Request::Create { key, body }) => {
                        let (key, body, records) = (key.clone(), body.clone(), self.records.clone());
                        let size = self.size.max(found.len());
                        Step::Compare(cx.start_work(size, move || check_same(&key, &found, &body, records)))
                    }
                    // Merged or trimmed just now.
                    (Response::Missing, request) if self.vanishings < VANISHINGS_MAX => {
                        self.vanishings += 1;
                        Step::Call(cx.issue(request.clone()))
                    }
                    (Response::Missing, Request::Create { key, .. }) => {
                        let message =
                            format!("the store says that {key} exists, but does not show it; run `btrlog store check`");
                        return Poll::Ready(Err(ErrorKind::Unavailable.because(message)));
                    }
                    (Response::Created, _) => return Poll::Ready(Ok(true)),
                    (Response::Exists | Response::Deleted, _) => return Poll::Ready(Ok(false)),
                    (other, _) => return Poll::Ready(Err(other.unexpected())),
                },
            };
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Writes {
    packing: Packing,
    waiting: VecDeque<Write>,
    running: Vec<(Write, Step)>,
    size: usize,
    created: usize,
    time: Time,
    /// Records are not uploaded, because the log is being deleted, perhaps from a store that is full.
    pub discards_records: bool,
}

impl Writes {
    /// For records of a log with these settings.
    pub fn new(settings: &LogSettings) -> Writes {
        Writes { packing: Packing::of(settings), ..Writes::default() }
    }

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

    /// The latest time of any record that has been added.
    pub fn time(&self) -> Time {
        self.time
    }

    pub fn add(&mut self, request: Request) {
        self.push(Write { size: request.upload_size(), request, records: None, vanishings: 0 });
    }

    fn push(&mut self, write: Write) {
        self.size += write.size;
        self.waiting.push_back(write);
    }

    /// Adds the records of `committed` that `records` holds, as objects that span no hole and no segment's end.
    pub fn add_segments(&mut self, log: &LogRef, epoch: Epoch, records: &RecordBuffer, committed: Range<Lsn>) {
        for held in records.held().from(committed.start) {
            let mut first = held.start.max(committed.start);
            let end = held.end.min(committed.end);
            while first < end {
                let lsns = first..records.segment_end(first).map_or(end, |last| end.min(last + 1));
                first = lsns.end;
                self.add_segment(log, epoch, share(log, epoch, records, lsns));
            }
        }
    }

    /// `epoch` goes into the key.
    pub fn add_segment(&mut self, log: &LogRef, epoch: Epoch, records: Records) {
        self.add_object(log.segment(&records.key(epoch)), records);
    }

    pub fn add_tail(&mut self, log: &LogRef, epoch: Epoch, nonce: Nonce, records: &RecordBuffer, lsns: Range<Lsn>) {
        self.add_object(log.tail(epoch, nonce), share(log, epoch, records, lsns));
    }

    fn add_object(&mut self, key: String, records: Records) {
        self.time = self.time.max(records.time());
        if !self.discards_records {
            let request = Request::Create { key, body: Vec::new() };
            self.push(Write { request, size: records.size(), records: Some(records), vanishings: 0 });
        }
    }

    /// Ready once everything that was added is done.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let mut index = 0;
        loop {
            let is_delete = self.waiting.front().is_some_and(|it| matches!(it.request, Request::Delete { .. }));
            if self.running.len() < if is_delete { DELETES_MAX } else { CALLS_MAX }
                && let Some(write) = self.waiting.pop_front()
            {
                let step = write.begin(cx, self.packing);
                self.running.push((write, step));
                continue;
            }
            let Some((write, step)) = self.running.get_mut(index) else { break };
            match write.poll(cx, step)? {
                Poll::Pending => index += 1,
                Poll::Ready(is_created) => {
                    self.created += usize::from(is_created);
                    self.size -= self.running.remove(index).0.size;
                }
            }
        }
        if self.running.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }
}

fn share(log: &LogRef, epoch: Epoch, records: &RecordBuffer, lsns: Range<Lsn>) -> Records {
    assert!(records.held().first_missing(lsns.start) >= lsns.end, "an object has no holes");
    let section = Section { epoch, count: lsns.end.0 - lsns.start.0, parts: records.share(lsns.clone()) };
    Records { log: log.id, first: lsns.start, sections: vec![section] }
}
