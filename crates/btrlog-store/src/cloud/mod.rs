//! S3, Google Cloud Storage and Azure Blob Storage, through `object_store`.

mod client;
mod credentials;
mod dialer;
mod error_response;
mod errors;
mod listing;
mod page;
mod resolver;
mod settings;
mod threads;
mod timeouts;
mod transport;
mod xml;

use std::sync::Arc;

use rustix::process::{Resource, getrlimit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::counts::Counters;
use crate::location::Bucket;
use crate::queues::{FILES_WANTED, InFlightMax, JOBS_MAX, QUEUES, Queue};
use crate::variables::Variables;
use crate::{Failure, FailureKind, Outcome, Request, failure};
use client::Client;
use threads::Threads;
use timeouts::Timeouts;

/// Each request in flight takes a socket and no thread, so the limit on open files decides how many there may be.
pub(crate) fn in_flight_max() -> InFlightMax {
    if getrlimit(Resource::Nofile).current.is_none_or(|limit| limit >= FILES_WANTED) {
        // This leaves room for 64 shards with 16 commits in flight each.
        [16, 256, 1024, 256, 256, 128, 32, 128, JOBS_MAX, 1]
    } else {
        // The total stays below the usual limit of 1,024 files.
        [16, 256, 256, 128, 64, 64, 32, 64, JOBS_MAX, 1]
    }
}

pub(crate) struct Cloud {
    client: Client,
    /// A request holds a permit of its queue while it is in flight.
    turns: [Arc<Semaphore>; QUEUES],
    pub threads: Threads,
}

impl Cloud {
    pub fn open(
        bucket: Bucket,
        variables: &Variables,
        counters: Arc<Counters>,
        in_flight_max: InFlightMax,
    ) -> Result<Self, Failure> {
        let connection = settings::connect(&bucket, variables)?;
        let timeouts = Timeouts::new(variables)?;
        let threads = Threads::start()
            .map_err(|error| failure(FailureKind::Transient, format!("cannot start the HTTP threads: {error}")))?;
        let turns = in_flight_max.map(|permits| Arc::new(Semaphore::new(permits)));
        Ok(Self { client: Client::new(connection, timeouts, bucket, counters), turns, threads })
    }

    /// Runs `request` once one more of the queue's may be in flight. The first to ask is the first to go.
    pub fn spawn<F>(&self, queue: Queue, request: impl FnOnce(OwnedSemaphorePermit) -> F + Send + 'static)
    where
        F: Future<Output = ()> + Send,
    {
        let turns = Arc::clone(&self.turns[queue as usize]);
        self.threads.spawn(queue, async move {
            let turn = turns.acquire_owned().await.expect("nobody closes the semaphore");
            request(turn).await
        });
    }

    pub fn lists_in_order(&self) -> bool {
        self.client.lists_in_order()
    }

    /// Must run on [`Cloud::threads`].
    pub async fn perform(&self, request: Request) -> Outcome {
        self.client.perform(request).await
    }
}
