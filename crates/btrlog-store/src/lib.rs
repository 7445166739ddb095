//! Carries out [`btrlog_proto::store`] requests on a directory, S3, Google Cloud Storage or Azure Blob Storage.
//!
//! This crate is internal to btrlog and has no stable API. It keeps Tokio and HTTP to itself: everything that it
//! exposes is synchronous. `docs/operating/stores.md` lists the URLs and variables.

// A build that leaves out a cloud has no use for some of what the clouds share.
#![cfg_attr(not(all(feature = "s3", feature = "gcs", feature = "azure")), allow(dead_code))]

#[cfg(feature = "cloud")]
mod cloud;
mod counts;
mod directory;
mod downloads;
mod key;
mod location;
mod machines;
mod pool;
mod queues;

mod store;
mod variables;

pub use btrlog_proto::store::{Entry, Failure, FailureKind, Outcome, Request, Response, Version};
pub use counts::Requests;
pub use location::is_missing_directory;
pub use machines::{clock, from_system_time, new_rng, to_system_time};
pub use store::Store;

fn failure(kind: FailureKind, message: impl Into<String>) -> Failure {
    Failure { kind, message: message.into() }
}

/// 32 hex digits that no other process or attempt will pick.
fn nonce() -> std::io::Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| std::io::Error::other(format!("no random numbers: {error}")))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}
