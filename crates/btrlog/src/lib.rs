//! The client of btrlog, a write-ahead log for cloud databases.
//!
//! One writer sends each record to three log nodes, and the record commits when two have synced it: one round trip.
//! History goes to an object store, whose URL is all that a client needs to know. With no nodes, a log commits to the
//! store itself; see [`Mode`].
//!
//! ```
//! # fn redo(_: btrlog::Lsn, _: &[u8]) {}
//! # let cluster = btrlog::testing::Cluster::start().unwrap();
//! # let store = cluster.store();
//! # pollster::block_on(async {
//! let client = btrlog::Client::connect(store).await?; // such as "s3://bucket/wal"
//! let log = client.create_if_missing("accounts", Default::default()).await?;
//!
//! // Fence the last writer, and replay all that it committed.
//! let writer = log.take_over().await?;
//! let mut replay = log.scan(..writer.next_lsn());
//! while let Some(record) = replay.next().await? {
//!     redo(record.lsn(), record.data());
//! }
//!
//! let transfer = writer.append_batch(&["debit a 10", "credit b 10"]).await?; // both or neither
//! writer.sync(transfer.end - 1).await?; // both are durable
//! writer.close().await
//! # }).unwrap();
//! ```
//!
//! The futures run on any executor. [`blocking`] has the same API for threads. With the feature `testing`, the module of
//! that name runs nodes inside your tests.

#![warn(missing_docs)]

mod admin;
mod append;
mod attachments;
pub mod blocking;
mod claim;
mod client;
mod consumers;
mod document;
mod driver;
mod error;
mod info;
#[doc(hidden)]
pub mod internal;
mod log;
mod options;
mod record;
mod scan;
mod shards;
mod stats;
#[cfg(feature = "testing")]
pub mod testing;
mod writer;

pub use admin::{Drained, ForceClosed, NodeLoad, NodeStatus, Tidied, Verified};
pub use attachments::Attachments;
pub use claim::WriterOptions;
pub use client::Client;
pub use consumers::Consumer;
pub use document::{Document, Nonce};
pub use error::{Error, ErrorKind, Result};
pub use info::{Holder, LogInfo, Member};
pub use log::Log;
pub use options::{ClientOptions, Compression, LogOptions, Mode};
pub use record::{Appendable, NewRecord, Record};
pub use scan::Scan;
pub use stats::{ClientStats, NodeStats};
pub use writer::{Progress, Writer};

/// A record's position in its log. LSNs start at 1 and have no gaps; 0 stands for "no record yet".
pub type Lsn = u64;

/// The size of the largest record: 8 MiB.
pub const RECORD_SIZE_MAX: usize = btrlog_proto::limits::RECORD_SIZE_MAX;

/// The size of the largest batch, where each record counts 16 bytes more than it has: 16 MiB.
pub const BATCH_SIZE_MAX: usize = btrlog_proto::limits::BATCH_SIZE_MAX;
