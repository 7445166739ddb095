//! The client of btrlog, a write-ahead log for cloud databases.
//!
//! One writer sends each record to three log nodes, and the record commits when two have synced it: one round trip.
//! History goes to an object store, whose URL is all that a client needs to know. With no nodes, a log commits to the
//! store itself; see [`Mode`].
//!
//! ```no_run
//! # async fn example() -> btrlog::Result<()> {
//! # fn redo(_: btrlog::Lsn, _: &[u8]) {}
//! let client = btrlog::Client::connect("s3://bucket/wal").await?;
//! let log = client.create_if_missing("accounts", Default::default()).await?;
//!
//! // Fence the last writer, and replay all that it committed.
//! let writer = log.take_over().await?;
//! let mut replay = log.scan(..writer.next_lsn());
//! while let Some(record) = replay.next().await? {
//!     redo(record.lsn(), record.data());
//! }
//!
//! writer.append(b"debit a 10").await?;
//! let commit = writer.append(b"credit b 10").await?;
//! writer.sync(commit).await?; // both records are durable
//! writer.close().await
//! # }
//! ```
//!
//! The futures run on any executor. [`blocking`] has the same API for threads.

#![warn(missing_docs)]

mod append;
#[doc(hidden)]
pub mod attachments;
pub mod blocking;
mod client;
mod driver;
mod error;
mod log;
mod options;
mod scan;
mod shards;
mod stats;
mod writer;

pub use client::Client;
pub use error::{Error, ErrorKind, Result};
pub use log::{Log, LogInfo, Member};
pub use options::{ClientOptions, LogOptions, Mode};
pub use scan::{Record, Scan};
pub use stats::{ClientStats, NodeStats};
pub use writer::Writer;

/// A record's position in its log. LSNs start at 1 and have no gaps; 0 stands for "no record yet".
pub type Lsn = u64;

/// The size of the largest record: 8 MiB.
pub const RECORD_SIZE_MAX: usize = btrlog_proto::limits::RECORD_SIZE_MAX;
