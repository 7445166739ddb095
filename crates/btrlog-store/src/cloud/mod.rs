//! S3, Google Cloud Storage and Azure Blob Storage, through `object_store`.

mod client;
mod credentials;
mod dialer;
mod errors;
mod listing;
mod page;
mod refusal;
mod settings;
mod timeouts;
mod transport;

use std::sync::{Arc, mpsc};

use tokio::runtime::{Handle, Runtime};

use crate::counts::Counters;
use crate::location::Bucket;
use crate::variables::Variables;
use crate::{Failure, FailureKind, Outcome, Request, failure};
use client::Client;
use timeouts::Timeouts;

pub(crate) struct Cloud {
    client: Arc<Client>,
    /// Drives the connections and timers. `None` only while being dropped.
    runtime: Option<Runtime>,
}

impl Cloud {
    pub fn open(bucket: Bucket, variables: &Variables, counters: Arc<Counters>) -> Result<Self, Failure> {
        let (connection, timeouts) = (settings::connect(&bucket, variables)?, Timeouts::new(variables)?);
        let client = Arc::new(Client::new(connection, timeouts, bucket, counters));
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime =
            btrlog_io::without_signals(|| builder.worker_threads(2).thread_name("btrlog-http").enable_all().build())
                .map_err(|error| failure(FailureKind::Transient, format!("cannot start the HTTP threads: {error}")))?;
        Ok(Self { client, runtime: Some(runtime) })
    }

    pub fn lists_in_order(&self) -> bool {
        self.client.lists_in_order()
    }

    pub fn perform(&self, request: Request) -> Outcome {
        let runtime = self.runtime.as_ref().expect("the runtime lives until the drop");
        if Handle::try_current().is_err_and(|error| error.is_missing_context()) {
            // Hashing a large body then takes this thread's time, and delays no other request.
            return runtime.block_on(self.client.perform(request));
        }
        // Inside another runtime, `block_on` would panic.
        let (client, (reply, outcome)) = (Arc::clone(&self.client), mpsc::sync_channel(1));
        runtime.spawn(async move { reply.send(client.perform(request).await) });
        outcome.recv().expect("the request's task panicked")
    }
}

impl Drop for Cloud {
    fn drop(&mut self) {
        // A plain drop waits for the threads, which panics inside another runtime.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
