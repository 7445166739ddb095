//! Store requests, with the one retry policy that all machines share.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::task::{Poll, ready};
use std::time::Duration;

use super::Context;
use crate::format::registry::Registry;
use crate::store::{Failure, FailureKind, Outcome, Request, Response};
use crate::{Backoff, Error, ErrorKind, Instant, Result, TaskId};

const RETRY_FIRST: Duration = Duration::from_millis(10);
const RETRY_LONGEST: Duration = Duration::from_secs(2);
/// The slowest path that a transfer is given time for, in bytes a second.
const TRANSFER_RATE_MIN: usize = 512 << 10;
const TURN_INTERVAL: Duration = Duration::from_millis(500);

/// How long this many bytes may take on a slow path.
pub(crate) fn transfer_time(size: usize) -> Duration {
    Duration::from_secs((size / TRANSFER_RATE_MIN) as u64)
}

/// Why a request has had no definite answer, given how its last attempt failed.
pub(crate) fn unanswered(failure: Option<&Failure>) -> Error {
    let silence = || ErrorKind::Unavailable.because("the store does not answer; check that it is up, and its URL");
    failure.cloned().map_or_else(silence, Error::from)
}

/// Pairs a store request with its outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

/// Only one thread at a time steps a client; the lock is there to make the call `Send`.
type Mailbox = Mutex<Option<Outcome>>;

/// A request that is sent again, unchanged, until it has a definite answer. Dropping it abandons it.
#[derive(Debug)]
pub struct Call {
    request: Request,
    mailbox: Arc<Mailbox>,
    started_at: Instant,
    /// The bytes that must travel before it can be answered.
    size: usize,
    retry_at: Option<Instant>,
    pub(super) backoff: Backoff,
    last_failure: Option<Failure>,
}

impl Call {
    /// Gives a download time for `size` bytes: its own, and those that share the path with it.
    pub(crate) fn awaiting(self, size: u64) -> Call {
        Call { size: size as usize, ..self }
    }

    /// If there is one, an attempt may have taken effect without our hearing of it.
    pub(crate) fn last_failure(&self) -> Option<&Failure> {
        self.last_failure.as_ref()
    }
}

#[derive(Debug, Default)]
pub(crate) struct Calls {
    unsent: VecDeque<(Ticket, Request)>,
    unanswered: BTreeMap<Ticket, (TaskId, Weak<Mailbox>)>,
    issued: u64,
    /// The registry as it was last read, and when.
    pub registry: Option<(Instant, Registry)>,
    /// Until then, some task is reading it for all.
    pub registry_awaited_until: Instant,
    next_turn_at: Instant,
}

impl Calls {
    fn send(&mut self, task: TaskId, call: &Call) {
        self.issued += 1;
        self.unsent.push_back((Ticket(self.issued), call.request.clone()));
        self.unanswered.insert(Ticket(self.issued), (task, Arc::downgrade(&call.mailbox)));
    }

    pub fn poll_request(&mut self) -> Option<(Ticket, Request)> {
        self.unsent.pop_front()
    }

    /// Returns the task to step, unless the call was abandoned.
    pub fn complete(&mut self, ticket: Ticket, outcome: Outcome) -> Option<TaskId> {
        let (task, mailbox) = self.unanswered.remove(&ticket)?;
        *mailbox.upgrade()?.lock().unwrap_or_else(PoisonError::into_inner) = Some(outcome);
        Some(task)
    }
}

impl Response {
    /// The error for an answer that does not fit its question.
    pub(crate) fn unexpected(&self) -> Error {
        ErrorKind::Other.because("the store gave an answer that does not fit the request: this is a bug in btrlog")
    }
}

impl Context<'_> {
    pub(crate) fn issue(&mut self, request: Request) -> Call {
        let size = request.upload_size();
        let call = Call {
            request,
            mailbox: Default::default(),
            size,
            started_at: self.now,
            retry_at: None,
            backoff: Default::default(),
            last_failure: None,
        };
        self.calls.send(self.task, &call);
        call
    }

    pub(crate) fn poll_call(&mut self, call: &mut Call) -> Poll<Result<Response>> {
        let outcome = call.mailbox.lock().unwrap_or_else(PoisonError::into_inner).take();
        let is_write = matches!(call.request, Request::Create { .. } | Request::Swap { .. } | Request::Delete { .. });
        match outcome {
            None => {}
            Some(Ok(response)) => {
                *self.has_written |= is_write && !matches!(response, Response::Conflict | Response::Exists);
                return Poll::Ready(Ok(response));
            }
            // `Invalid` promises that nothing has happened.
            Some(Err(failure)) if failure.kind == FailureKind::Invalid && *self.has_written => {
                return Poll::Ready(Err(Error::from(failure).with_kind(ErrorKind::Other)));
            }
            Some(Err(failure)) if failure.kind != FailureKind::Transient => return Poll::Ready(Err(failure.into())),
            Some(Err(failure)) => {
                if call.backoff.tries() == 0 && self.sleep_for_timeout(call.started_at).is_ready() {
                    // Nobody looked for a while, as with a prefetch for a slow reader: it deserves its retries.
                    call.started_at = self.now;
                }
                call.retry_at = Some(self.now + call.backoff.next(RETRY_FIRST, RETRY_LONGEST, self.rng));
                call.last_failure = Some(failure);
                *self.has_written |= is_write;
            }
        }
        // A transfer shows no progress until it is done, so one that has not failed gets time for its bytes.
        let size = if call.last_failure.is_none() { call.size } else { 0 };
        if self.sleep_for_timeout(call.started_at + transfer_time(size)).is_ready() {
            let cause = unanswered(call.last_failure.as_ref());
            return Poll::Ready(Err(
                cause.within(format_args!("the store was unavailable for {:?}", self.settings.timeout))
            ));
        }
        if call.retry_at.is_some_and(|at| self.sleep_until(at).is_ready()) {
            call.retry_at = None;
            self.calls.send(self.task, call);
        }
        Poll::Pending
    }

    /// Issues `request` if `slot` is empty, and empties it again with the answer.
    pub(crate) fn store(
        &mut self,
        slot: &mut Option<Call>,
        request: impl FnOnce() -> Request,
    ) -> Poll<Result<Response>> {
        let call = slot.get_or_insert_with(|| self.issue(request()));
        let response = ready!(self.poll_call(call));
        *slot = None;
        Poll::Ready(response)
    }

    /// Rations requests that will probably find nothing, however many tasks have one to make.
    pub(crate) fn take_turn(&mut self) -> bool {
        let is_free = self.now >= self.calls.next_turn_at;
        if is_free {
            self.calls.next_turn_at = self.now + TURN_INTERVAL;
        }
        is_free
    }
}
