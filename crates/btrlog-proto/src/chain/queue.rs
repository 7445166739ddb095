//! What waits to be appended to a chain: batches of records, and those who wait for them.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, Weak};
use std::task::Poll;

use bytes::Bytes;

use crate::format::content::Content;
use crate::format::keys::LogRef;
use crate::format::link::{self, Link, Place};
use crate::format::manifest::Manifest;
use crate::format::record::{self, Marks};
use crate::rules::Rule;
use crate::runtime::{Call, Context};
use crate::store::Request;
use crate::{Epoch, Lsn, Nonce, Result, Time};

const SHARED_SIZE_MAX: usize = 8 << 20;
const UPLOADS_MAX: usize = 4;

/// What must hold for records to be appended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Condition {
    /// The first record gets this LSN.
    pub lsn: Option<Lsn>,
    /// Nobody has fenced the log since it had this epoch.
    pub epoch: Option<Epoch>,
}

/// Dropping it withdraws the records, unless they are on their way or share a batch with others.
#[derive(Debug)]
pub struct Promise(Arc<OnceLock<Result<Lsn>>>);

impl Promise {
    /// The LSN of the first record, once they are all committed.
    pub fn outcome(&self) -> Option<Result<Lsn>> {
        self.0.get().cloned()
    }
}

#[derive(Debug)]
enum Body {
    /// More records may join.
    Open(Vec<u8>),
    Frozen(Bytes),
    Uploading(Bytes, u64, Call),
    Uploaded(Bytes, u64),
}

/// Becomes one link. It keeps its id through lost races, because each bid is settled before the next is made.
#[derive(Debug)]
pub(super) struct Batch {
    pub id: Nonce,
    pub count: u64,
    /// That of its last record.
    pub time: Time,
    pub condition: Condition,
    /// The manifest has been read again since the batch was queued.
    pub is_rechecked: bool,
    size: usize,
    body: Body,
    /// Each waiter has the number of records that come before its own.
    waiters: Vec<(u64, Weak<OnceLock<Result<Lsn>>>)>,
}

impl Batch {
    pub fn is_wanted(&self) -> bool {
        self.waiters.iter().any(|(_, waiter)| waiter.strong_count() > 0)
    }

    fn freeze(&mut self) -> Bytes {
        match &mut self.body {
            Body::Open(bytes) => {
                let bytes = Bytes::from(std::mem::take(bytes));
                self.body = Body::Frozen(bytes.clone());
                bytes
            }
            Body::Frozen(bytes) | Body::Uploading(bytes, ..) | Body::Uploaded(bytes, _) => bytes.clone(),
        }
    }

    /// `None` while it has yet to be uploaded. `time` is the log's so far.
    pub fn link(&mut self, inline_size: usize, time: Time, now: Time) -> Option<Link> {
        let place = match self.body {
            Body::Uploaded(_, revision) => Place::Blob { revision, size: self.size as u64 },
            _ if self.size <= inline_size => Place::Inline(self.freeze()),
            _ => return None,
        };
        Some(Link { id: self.id, count: self.count, time, written_at: now, place })
    }
}

#[derive(Debug, Default)]
pub(super) struct Queue {
    pub batches: VecDeque<Batch>,
}

impl Queue {
    pub fn size(&self) -> usize {
        self.batches.iter().map(|batch| batch.size).sum()
    }

    /// `size` is that of the encoded records.
    pub fn push<'a>(
        &mut self,
        cx: &mut Context<'_>,
        log: &LogRef,
        records: impl Iterator<Item = (Content<'a>, Marks)>,
        size: usize,
        condition: Condition,
    ) -> Promise {
        let is_shared = |batch: &Batch| {
            [condition, batch.condition] == [Condition::default(); 2]
                && matches!(batch.body, Body::Open(_))
                && batch.size + size <= SHARED_SIZE_MAX
        };
        if !self.batches.back().is_some_and(is_shared) {
            let id = Nonce(cx.rng.word());
            let body = Body::Open(Vec::with_capacity(size));
            let waiters = Vec::new();
            self.batches.push_back(Batch {
                id,
                count: 0,
                time: Time::NONE,
                condition,
                is_rechecked: false,
                size: 0,
                body,
                waiters,
            });
        }
        let promise = Promise(Arc::default());
        let Some(Batch { id, count, time, size, body: Body::Open(bytes), waiters, .. }) = self.batches.back_mut()
        else {
            unreachable!("the last batch is open")
        };
        waiters.push((*count, Arc::downgrade(&promise.0)));
        for (content, marks) in records {
            *count += 1;
            let marks = Marks { ends_segment: false, ..marks };
            record::encode(link::stamp(log.id, *id), Lsn(*count), content.timed(cx.clock(), time), marks, bytes);
        }
        *size = bytes.len();
        promise
    }

    /// Tells the first batch's waiters its first LSN, or why it has none, and returns its number of records.
    pub fn finish_first(&mut self, cx: &mut Context<'_>, outcome: Result<Lsn>) -> u64 {
        let batch = self.batches.pop_front().expect("there is a batch to finish");
        for (offset, waiter) in batch.waiters {
            waiter.upgrade().inspect(|waiter| _ = waiter.set(outcome.clone().map(|first| first + offset)));
        }
        cx.notify();
        batch.count
    }

    /// Uploads the large batches after the first `skipped`, and again those whose blobs have been condemned.
    pub fn upload(&mut self, cx: &mut Context<'_>, log: &LogRef, head: &Manifest, skipped: usize) -> Result<()> {
        let (mut uploads, inline_size) = (0, cx.settings.inline_size);
        for batch in self.batches.iter_mut().skip(skipped).filter(|batch| batch.size > inline_size) {
            if let Body::Uploading(bytes, revision, call) = &mut batch.body
                && let Poll::Ready(outcome) = cx.poll_call(call)
            {
                batch.body = if outcome.is_ok() {
                    Body::Uploaded(bytes.clone(), *revision)
                } else {
                    Body::Frozen(bytes.clone())
                };
                outcome?;
            }
            let is_due = match batch.body {
                Body::Uploaded(_, revision) => revision < head.blobs_from && Rule::CondemnedBlobIsNotNamed.holds(),
                Body::Uploading(..) => false,
                Body::Open(_) | Body::Frozen(_) => uploads < UPLOADS_MAX,
            };
            if is_due {
                let bytes = batch.freeze();
                let call =
                    cx.issue(Request::Create { key: log.blob(head.revision, batch.id), body: vec![bytes.clone()] });
                batch.body = Body::Uploading(bytes, head.revision, call);
            }
            if let Body::Uploading(_, _, call) = &mut batch.body {
                uploads += 1;
                if is_due {
                    // Only to set its timer.
                    let _ = cx.poll_call(call);
                }
            }
        }
        Ok(())
    }
}
