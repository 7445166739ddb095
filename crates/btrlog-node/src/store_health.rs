//! How the store has been answering: for metrics, and for a line when it is lost or back. No worker comes here.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use btrlog_proto::store::{FailureKind, Outcome, Request};
use btrlog_store::Store;
use prometheus::core::Metric as _;
use prometheus::{Histogram, HistogramOpts, proto};
use tracing::{debug, info, warn};

use crate::NodeId;

pub(crate) const OPERATIONS: [&str; 6] = ["get", "create", "delete", "load", "swap", "list"];
pub(crate) const OUTCOMES: [&str; 3] = ["ok", "denied", "failed"];
const SECONDS_BUCKETS: [f64; 12] = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0];
/// So many failures in a row make the store unhealthy. Single failures are normal for a bucket.
const FAILURES_MAX: u32 = 3;

#[derive(Debug)]
pub(crate) struct StoreHealth {
    id: NodeId,
    store: Store,
    /// They are in the order of [`OPERATIONS`].
    tallies: [Tally; OPERATIONS.len()],
    /// The failures since the last success.
    failures: Mutex<u32>,
}

#[derive(Debug)]
pub(crate) struct Tally {
    times: Histogram,
    /// They are in the order of [`OUTCOMES`].
    counts: [AtomicU64; OUTCOMES.len()],
}

impl Tally {
    fn new() -> Tally {
        // The exposition gives it its real name.
        let options = HistogramOpts::new("requests", "requests").buckets(SECONDS_BUCKETS.into());
        Tally { times: Histogram::with_opts(options).expect("the buckets rise"), counts: Default::default() }
    }

    pub fn times(&self) -> proto::Metric {
        self.times.metric()
    }

    pub fn counts(&self) -> impl Iterator<Item = u64> {
        self.counts.iter().map(|count| count.load(Relaxed))
    }
}

impl StoreHealth {
    pub fn new(id: NodeId, store: Store) -> Arc<StoreHealth> {
        Arc::new(StoreHealth { id, store, tallies: OPERATIONS.map(|_| Tally::new()), failures: Mutex::default() })
    }

    fn failures(&self) -> MutexGuard<'_, u32> {
        self.failures.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_up(&self) -> bool {
        *self.failures() < FAILURES_MAX
    }

    pub fn tallies(&self) -> &[Tally] {
        &self.tallies
    }

    /// [`Store::submit`], measured.
    pub fn submit(self: &Arc<Self>, request: Request, done: impl FnOnce(Outcome) + Send + 'static) {
        let operation = match request {
            // It says nothing about the store.
            Request::Compute(_) => return self.store.submit(request, done),
            Request::Get { .. } | Request::GetPart { .. } => 0,
            Request::Create { .. } => 1,
            Request::Delete { .. } => 2,
            Request::Load { .. } | Request::Reload { .. } => 3,
            Request::Swap { .. } => 4,
            Request::List { .. } | Request::Folders { .. } => 5,
        };
        let health = self.clone();
        let began_at = Instant::now();
        self.store.submit(request, move |outcome| {
            health.record(operation, began_at.elapsed(), &outcome);
            done(outcome)
        });
    }

    fn record(&self, operation: usize, time: Duration, outcome: &Outcome) {
        let tally = &self.tallies[operation];
        tally.times.observe(time.as_secs_f64());
        let index = outcome.as_ref().map_or_else(|it| if it.kind == FailureKind::Denied { 1 } else { 2 }, |_| 0);
        tally.counts[index].fetch_add(1, Relaxed);
        match outcome {
            Ok(_) => self.answered(),
            Err(error) => {
                debug!(node_id = %self.id, operation = OPERATIONS[operation], %error, "a store request failed");
                self.failed(1, error);
            }
        }
    }

    pub fn answered(&self) {
        if std::mem::take(&mut *self.failures()) >= FAILURES_MAX {
            info!(node_id = %self.id, "the store is back");
        }
    }

    /// Marks the store as down at once, because this failure came after retries.
    pub fn lost(&self, error: &dyn std::error::Error) {
        self.failed(FAILURES_MAX, error);
    }

    fn failed(&self, count: u32, error: &dyn std::error::Error) {
        let mut failures = self.failures();
        let before = *failures;
        *failures = FAILURES_MAX.min(before + count);
        if before < FAILURES_MAX && *failures == FAILURES_MAX {
            warn!(node_id = %self.id, %error, "serving without the store for now");
        }
    }
}

#[cfg(test)]
mod tests {
    use btrlog_proto::store::{Failure, Response};

    use super::*;

    fn health(root: &tempfile::TempDir) -> Arc<StoreHealth> {
        let store = Store::open(root.path().join("store").to_str().unwrap()).unwrap();
        StoreHealth::new(NodeId(7), store)
    }

    #[test]
    fn only_failures_in_a_row_lose_the_store() {
        let health = health(&tempfile::tempdir().unwrap());
        let (good, bad) = (Ok(Response::Missing), Err(Failure { kind: FailureKind::Denied, message: "no".into() }));
        let is_up = [&bad, &bad, &good, &bad, &bad, &bad, &bad, &good].map(|outcome| {
            health.record(0, Duration::ZERO, outcome);
            health.is_up()
        });
        assert_eq!(is_up, [true, true, true, true, true, false, false, true]);
        assert_eq!(health.tallies[0].counts().collect::<Vec<_>>(), [2, 6, 0]);
    }
}
