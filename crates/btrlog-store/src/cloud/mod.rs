//! S3, Google Cloud Storage and Azure Blob Storage, through `object_store`.

mod client;
mod credentials;
mod dialer;
mod errors;
mod listing;
mod page;
mod refusal;
mod resolver;
mod settings;
mod threads;
mod timeouts;
mod transport;

use std::sync::Arc;

use crate::counts::Counters;
use crate::location::Bucket;
use crate::variables::Variables;
use crate::{Failure, FailureKind, Outcome, Request, failure};
use client::Client;
use threads::Threads;
use timeouts::Timeouts;

pub(crate) struct Cloud {
    client: Client,
    pub threads: Threads,
}

impl Cloud {
    pub fn open(bucket: Bucket, variables: &Variables, counters: Arc<Counters>) -> Result<Self, Failure> {
        let (connection, timeouts) = (settings::connect(&bucket, variables)?, Timeouts::new(variables)?);
        let threads = Threads::start()
            .map_err(|error| failure(FailureKind::Transient, format!("cannot start the HTTP threads: {error}")))?;
        Ok(Self { client: Client::new(connection, timeouts, bucket, counters), threads })
    }

    pub fn lists_in_order(&self) -> bool {
        self.client.lists_in_order()
    }

    /// Must run on [`Cloud::threads`].
    pub async fn perform(&self, request: Request) -> Outcome {
        self.client.perform(request).await
    }
}
