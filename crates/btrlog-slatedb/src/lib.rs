//! A write-ahead log for [SlateDB](slatedb) that commits to [btrlog]: a durable write takes one round trip to the log's
//! nodes, instead of a PUT.
//!
//! ```
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let cluster = btrlog::testing::Cluster::start()?;
//! # let url = cluster.store();
//! # let store = std::sync::Arc::new(slatedb::object_store::memory::InMemory::new());
//! let client = btrlog::Client::connect(url).await?; // such as "s3://bucket/wal"
//! let wal = btrlog_slatedb::Wal::new(client, "shop", store);
//!
//! // Fences the last writer, and replays all that it committed.
//! let db = wal.db_builder(Default::default()).build().await?;
//! db.put("apples", "7").await?.await_durable().await?;
//! db.close().await?;
//! # Ok(())
//! # }
//! ```

#![warn(missing_docs)]

mod admin;
mod binding;
mod collector;
mod detach;
mod error;
mod folder;
mod hold;
mod open;
mod reader;
mod record;
mod retrying;
mod writer;

use std::ops::Range;
use std::sync::{Arc, Mutex};

use btrlog::{Client, LogOptions};
pub use slatedb;
use slatedb::admin::{Admin, AdminBuilder};
use slatedb::object_store::ObjectStore;
use slatedb::object_store::path::Path;
use slatedb::wal::{WalAdmin, WalError};
use slatedb::{DbBuilder, DbReaderBuilder, GarbageCollectorBuilder, Settings, VersionedManifest};

use crate::binding::Binding;
use crate::reader::Polled;
use crate::retrying::Retrying;

type Result<T, E = WalError> = std::result::Result<T, E>;

/// The write-ahead log of one database. Clones are cheap.
///
/// Its builders are SlateDB's own, with the log plugged in. To do that yourself, use its implementations of
/// [`WriterInit`](slatedb::wal::WriterInit), [`WalReader`](slatedb::wal::WalReader) and [`WalAdmin`], which has the
/// collector.
#[derive(Clone, Debug)]
pub struct Wal {
    client: Client,
    path: Path,
    /// For the WAL's own requests. SlateDB gets the bare store, which it wraps itself.
    objects: Retrying,
    log_prefix: String,
    log_options: LogOptions,
    /// SlateDB deletes a database's objects before its WAL, so by then only this says which log was its own.
    last_binding: Arc<Mutex<Option<Binding>>>,
}

impl Wal {
    /// For the database at `path` in `store`. The first writer creates the log, and ties the database to it.
    pub fn new(client: Client, path: impl Into<Path>, store: Arc<dyn ObjectStore>) -> Wal {
        let log_prefix = "slatedb/".into();
        let log_options = LogOptions::default();
        let objects = Retrying { store, retries_max: None };
        Wal { client, path: path.into(), objects, log_prefix, log_options, last_binding: Arc::default() }
    }

    /// A log's name is this, followed by its database's path. Default: `slatedb/`.
    #[must_use]
    pub fn log_prefix(self, prefix: impl Into<String>) -> Wal {
        Wal { log_prefix: prefix.into(), ..self }
    }

    /// The settings of a log that has to be created. It cannot be a chain or have shards.
    #[must_use]
    pub fn log_options(self, log_options: LogOptions) -> Wal {
        Wal { log_options, ..self }
    }

    /// Opens the database for writing. Its garbage collector, if `settings` has one, trims the log.
    pub fn db_builder(&self, settings: Settings) -> DbBuilder<Path> {
        let mut wal = self.clone();
        wal.objects.retries_max = settings.object_store_max_retries;
        let mut builder = DbBuilder::new(self.path.clone(), self.store()).with_wal_writer(Box::new(wal.clone()));
        if let Some(options) = settings.garbage_collector_options.clone() {
            let collector = GarbageCollectorBuilder::new(self.path.clone(), self.store()).with_options(options);
            builder = builder.with_gc_builder(collector.with_wal_gc(wal.garbage_collector(&self.path)));
        }
        builder.with_settings(settings)
    }

    /// Opens the database, or a checkpoint, for reading.
    pub fn reader_builder(&self) -> DbReaderBuilder<Path> {
        DbReaderBuilder::new(self.path.clone(), self.store()).with_wal_reader(Arc::new(Polled::new(self.clone())))
    }

    /// Collects garbage, clones and deletes. It first looks up which log is the database's, and deletes no other.
    pub async fn admin_builder(&self) -> Result<AdminBuilder<Path>> {
        self.binding().await?;
        Ok(Admin::builder(self.path.clone(), self.store()).with_wal_admin(Arc::new(self.clone())))
    }

    /// The same for another database in the store.
    fn at(&self, path: &Path) -> Wal {
        let last_binding = if *path == self.path { self.last_binding.clone() } else { Arc::default() };
        Wal { path: path.clone(), last_binding, ..self.clone() }
    }

    fn store(&self) -> Arc<dyn ObjectStore> {
        self.objects.store.clone()
    }

    fn log_name(&self) -> String {
        format!("{}{}", self.log_prefix, self.path)
    }

    /// Reads the manifest with this `id`, or without one the latest.
    async fn manifest(&self, id: Option<u64>) -> Result<Option<VersionedManifest>> {
        let admin = Admin::builder(self.path.clone(), self.store()).build();
        admin.read_manifest(id).await.map_err(error::unavailable)
    }

    /// The WAL IDs that the database and each of its checkpoints would replay, and up to which sequence number their
    /// tables have the rows already.
    async fn replays(&self, latest: &VersionedManifest) -> Result<Vec<(Range<u64>, u64)>> {
        let mut replays = vec![(latest.replay_after_wal_id() + 1..u64::MAX, latest.last_l0_seq())];
        for checkpoint in latest.checkpoints() {
            if let Some(it) = self.manifest(Some(checkpoint.manifest_id)).await? {
                replays.push((it.replay_after_wal_id() + 1..it.next_wal_sst_id(), it.last_l0_seq()));
            }
        }
        Ok(replays)
    }
}
