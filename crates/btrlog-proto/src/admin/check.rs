//! The check that a store must pass before it is trusted with a log.
//!
//! It takes four round trips, on two keys so that no two writes to one key overlap:
//!
//! | | One key | The other |
//! |---|---|---|
//! | 1 | Create | Create |
//! | 2 | Create again, which must fail | Swap |
//! | 3 | | Swap from the first version, which must fail; and a read, which must show the second |
//! | 4 | Delete | Delete |
//!
//! It cannot show that conditions also hold under races. `btrlog store check` does.

use std::task::{Poll, ready};
use std::time::Duration;

use bytes::Bytes;

use crate::runtime::{Call, Context, Machine};
use crate::store::{Request, Response, Version};
use crate::{Error, ErrorKind, Instant, Result};

const CREATE_ONLY: &str = "create-only writes (If-None-Match)";
const SWAP: &str = "compare-and-swap (If-Match)";
const READ_AFTER_WRITE: &str = "read-after-write consistency";
/// Enough for a store that takes one write a second to each key.
const CLEANUP_TIME_MAX: Duration = Duration::from_secs(3);
const REPEATS_MAX: u8 = 3;

/// Fails with [`ErrorKind::Invalid`] if the store ignores a condition or hides a write.
///
/// It is meant for buckets: a directory store would keep the two keys, because it deletes no document.
#[derive(Debug)]
pub struct CheckStore {
    prefix: String,
    keys: [String; 2],
    step: Step,
}

#[derive(Debug)]
enum Step {
    Begin,
    Create([Write; 2]),
    Replace { again: Write, swap: Write, first: Version },
    Stale { swap: Write, load: Option<Call>, second: Version },
    Remove { verdict: Result<()>, deletes: Vec<Call>, until: Instant },
}

impl CheckStore {
    /// Works on random keys directly below `prefix`, which ends in `/`.
    pub fn new(prefix: impl Into<String>) -> CheckStore {
        CheckStore { prefix: prefix.into(), keys: Default::default(), step: Step::Begin }
    }

    /// The outer error is a failed request; the inner one is the verdict.
    fn poll_verdict(&mut self, cx: &mut Context<'_>) -> Poll<Result<Result<()>>> {
        let lacks = |feature, evidence| Poll::Ready(Ok(Err(lacks(feature, evidence))));
        loop {
            let [one, other] = &self.keys;
            self.step = match &mut self.step {
                Step::Begin => {
                    let nonce = cx.rng.word();
                    self.keys = [1, 2].map(|index| format!("{}check-{nonce:016x}-{index}", self.prefix));
                    Step::Create(self.keys.each_ref().map(|key| Write::start(cx, key, None, 1)))
                }
                Step::Create(writes) => {
                    let [left, right] = writes.each_mut().map(|write| write.poll(cx));
                    let (left, right) = (left?, right?);
                    let (Some(_), Some(first)) = (ready!(left), ready!(right)) else {
                        return lacks(CREATE_ONLY, "it refused to create a new key");
                    };
                    let again = Write::start(cx, one, None, 2);
                    Step::Replace { again, swap: Write::start(cx, other, Some(first.clone()), 2), first }
                }
                Step::Replace { again, swap, first } => {
                    let again = again.poll(cx)?;
                    let swap = swap.poll(cx)?;
                    let second = match (ready!(again), ready!(swap)) {
                        (Some(_), _) => return lacks(CREATE_ONLY, "it overwrote an existing key"),
                        (None, None) => return lacks(SWAP, "it refused to replace the current version"),
                        (None, Some(second)) => second,
                    };
                    let swap = Write::start(cx, other, Some(first.clone()), 3);
                    Step::Stale { swap, load: Some(cx.issue(Request::Load { key: other.clone() })), second }
                }
                Step::Stale { swap, load, second } => {
                    if ready!(swap.poll(cx))?.is_some() {
                        return lacks(SWAP, "it accepted a write against a stale version");
                    }
                    let shown = ready!(cx.store(load, || Request::Load { key: other.clone() }))?;
                    if shown != (Response::Document { body: body(other, 2), version: second.clone() }) {
                        return lacks(READ_AFTER_WRITE, "a read did not show the last accepted write");
                    }
                    return Poll::Ready(Ok(Ok(())));
                }
                Step::Remove { verdict, .. } => return Poll::Ready(Ok(verdict.clone())),
            };
        }
    }
}

impl Machine for CheckStore {
    type Output = ();

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        loop {
            if let Step::Remove { verdict, deletes, until } = &mut self.step {
                // A leftover harms nothing, and a writer's credentials need not allow deletes.
                deletes.retain_mut(|delete| cx.poll_call(delete).is_pending());
                return if deletes.is_empty() || cx.sleep_until(*until).is_ready() {
                    Poll::Ready(verdict.clone())
                } else {
                    Poll::Pending
                };
            }
            let verdict = ready!(self.poll_verdict(cx))?;
            let deletes = self.keys.iter().map(|key| cx.issue(Request::Delete { key: key.clone() })).collect();
            self.step = Step::Remove { verdict, deletes, until: cx.now + CLEANUP_TIME_MAX };
        }
    }
}

fn lacks(feature: &str, evidence: &str) -> Error {
    ErrorKind::Invalid.because(format!(
        "the store lacks {feature}: {evidence}; upgrade it or use another store, and try it with `btrlog store check`"
    ))
}

/// Distinct for each write, since an ETag is often the hash of the content.
fn body(key: &str, number: u8) -> Bytes {
    format!("{key} {number}\n").into()
}

/// A conditional write. Its result is the new version, or `None` if it was refused.
#[derive(Debug)]
struct Write {
    key: String,
    expected: Option<Version>,
    body: Bytes,
    call: Call,
    has_failed: bool,
    repeats: u8,
    result: Option<Option<Version>>,
}

impl Write {
    fn start(cx: &mut Context<'_>, key: &str, expected: Option<Version>, number: u8) -> Write {
        let body = body(key, number);
        let call = cx.issue(Request::Swap { key: key.into(), expected: expected.clone(), body: body.clone() });
        Write { key: key.into(), expected, body, call, has_failed: false, repeats: 0, result: None }
    }

    /// Stays ready.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Version>>> {
        while self.result.is_none() {
            // Its keys are scratch, so it has changed nothing that a caller could miss.
            *cx.has_written = false;
            match ready!(cx.poll_call(&mut self.call))? {
                Response::Swapped(version) => self.result = Some(Some(version)),
                // An earlier attempt may have landed unannounced, whether it was ours or a proxy's.
                Response::Conflict => {
                    self.has_failed |= self.call.last_failure().is_some();
                    self.call = cx.issue(Request::Load { key: self.key.clone() });
                }
                Response::Document { body, version } if body == self.body => self.result = Some(Some(version)),
                // A retry may be refused on the word of a read, which says nothing about the store's conditions.
                Response::Document { .. } if std::mem::take(&mut self.has_failed) && self.repeats < REPEATS_MAX => {
                    let key = self.key.clone();
                    let expected = self.expected.clone();
                    let body = self.body.clone();
                    self.call = cx.issue(Request::Swap { key, expected, body });
                    self.repeats += 1;
                }
                Response::Document { .. } | Response::Missing => self.result = Some(None),
                other => return Poll::Ready(Err(other.unexpected())),
            }
        }
        Poll::Ready(Ok(self.result.clone().flatten()))
    }
}
