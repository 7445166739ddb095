//! Empties a prefix of a bucket, where documents are listed and deleted like any object.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use super::Store;
use crate::{Failure, FailureKind, Request, Response, failure};

const BATCH_KEYS_MAX: usize = 1000;
const RETRY_DELAY: Duration = Duration::from_millis(200);

/// Ends on an empty listing, so that it also catches a write that landed meanwhile.
pub(crate) fn run(store: &Store, prefix: &str, timeout: Duration) -> Result<(), Failure> {
    let mut progress_at = Instant::now();
    let mut previous = Vec::new();
    let mut cause = None;
    loop {
        let left = timeout.saturating_sub(progress_at.elapsed());
        let list = Request::List { prefix: prefix.into(), after: None, limit: BATCH_KEYS_MAX };
        match send(store, vec![list], left, &mut cause)?.pop() {
            Some(Response::Listed(entries)) if entries.is_empty() => return Ok(()),
            Some(Response::Listed(entries)) => {
                // Only a listing shows progress, since a store may acknowledge a delete and keep the key.
                if entries == previous {
                    thread::sleep(RETRY_DELAY);
                } else {
                    progress_at = Instant::now();
                }
                let deletes = entries.iter().map(|entry| Request::Delete { key: entry.key.clone() }).collect();
                send(store, deletes, timeout, &mut cause)?;
                previous = entries;
            }
            _ => thread::sleep(RETRY_DELAY),
        }
        if progress_at.elapsed() >= timeout {
            let message =
                format!("{prefix:?} in store {} is not empty after {timeout:?}; check the store", store.url());
            return Err(cause.unwrap_or_else(|| failure(FailureKind::Transient, message)));
        }
    }
}

/// The responses that came with no gap longer than `timeout`. Keeps the last transient failure in `cause`.
fn send(
    store: &Store,
    requests: Vec<Request>,
    timeout: Duration,
    cause: &mut Option<Failure>,
) -> Result<Vec<Response>, Failure> {
    let (report, outcomes) = mpsc::sync_channel(requests.len());
    for request in requests {
        let report = report.clone();
        store.submit(request, move |outcome| _ = report.send(outcome));
    }
    drop(report);
    let mut responses = Vec::new();
    while let Ok(outcome) = outcomes.recv_timeout(timeout) {
        match outcome {
            Ok(response) => responses.push(response),
            Err(failure) if failure.kind == FailureKind::Transient => *cause = Some(failure),
            Err(failure) => return Err(failure),
        }
    }
    Ok(responses)
}
