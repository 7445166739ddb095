use std::error::Error;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use btrlog::testing::Cluster;
use btrlog::{Client, ClientOptions, Log};
use btrlog_slatedb::Wal;
use slatedb::config::{
    CheckpointOptions, CheckpointScope, CloseOptions, FlushOptions, FlushType, GarbageCollectorDirectoryOptions,
    GarbageCollectorOptions,
};
use slatedb::object_store::ObjectStore;
use slatedb::object_store::local::LocalFileSystem;
use slatedb::{CheckpointCreateResult, CloseReason, Db, DbReadOps, ErrorKind, Settings};

pub const HOLD: &str = "slatedb-wal";

/// Three nodes, and a directory with SlateDB's store and a link to theirs, which other processes can use.
pub struct Rig {
    pub cluster: Cluster,
    pub root: tempfile::TempDir,
}

impl Rig {
    pub fn start() -> Rig {
        Rig::with_nodes(3)
    }

    /// Its logs are in mode `bucket`.
    pub fn without_nodes() -> Rig {
        Rig::with_nodes(0)
    }

    fn with_nodes(count: usize) -> Rig {
        let (cluster, root) = (Cluster::with_nodes(count).unwrap(), tempfile::tempdir().unwrap());
        if count > 0 {
            std::os::unix::fs::symlink(cluster.store(), url(root.path())).unwrap();
        }
        Rig { cluster, root }
    }

    pub fn store(&self) -> Arc<dyn ObjectStore> {
        store(self.root.path())
    }

    pub async fn client(&self) -> Client {
        self.client_with(ClientOptions::default()).await
    }

    pub async fn client_with(&self, options: ClientOptions) -> Client {
        Client::connect_with(&url(self.root.path()), options).await.unwrap()
    }

    /// With a client of its own, as another process would have.
    pub async fn wal(&self) -> Wal {
        wal(self.root.path(), "db").await
    }

    pub async fn log(&self) -> Log {
        self.client().await.log("slatedb/db").await.unwrap()
    }

    pub async fn try_open(&self) -> Result<Db, slatedb::Error> {
        self.wal().await.db_builder(settings()).build().await
    }

    pub async fn open(&self) -> Db {
        self.try_open().await.unwrap()
    }

    /// With SlateDB's own WAL.
    pub async fn open_native(&self) -> Result<Db, slatedb::Error> {
        Db::builder("db", self.store()).with_settings(settings()).build().await
    }

    pub async fn collect(&self, min_age: Duration, dry_run: bool) {
        let wal_options = Some(GarbageCollectorDirectoryOptions { interval: None, min_age, dry_run });
        let admin = self.wal().await.admin_builder().await.unwrap().build();
        admin.run_gc_once(GarbageCollectorOptions { wal_options, ..Default::default() }).await.unwrap();
    }
}

fn url(root: &Path) -> String {
    root.join("logs").to_str().unwrap().into()
}

fn store(root: &Path) -> Arc<dyn ObjectStore> {
    Arc::new(LocalFileSystem::new_with_prefix(root).unwrap())
}

pub async fn wal(root: &Path, path: &str) -> Wal {
    Wal::new(Client::connect(&url(root)).await.unwrap(), path, store(root))
}

/// Nothing happens in the background. Above all, a writer does not learn from the manifest that it is deposed.
pub fn settings() -> Settings {
    Settings {
        flush_interval: Some(Duration::from_millis(1)),
        manifest_poll_interval: Duration::from_secs(3600),
        compactor_options: None,
        garbage_collector_options: None,
        l0_max_ssts: 10_000,
        l0_max_ssts_per_key: 10_000,
        ..Settings::default()
    }
}

pub async fn try_put(db: &Db, key: u32) -> Result<(), slatedb::Error> {
    db.put(key.to_be_bytes(), key.to_string()).await?.await_durable().await
}

pub async fn put(db: &Db, keys: Range<u32>) {
    for key in keys {
        try_put(db, key).await.unwrap();
    }
}

/// It has these keys from `put`, and no others.
pub async fn expect(db: &(impl DbReadOps + Sync), keys: Range<u32>) {
    let (mut rows, mut found) = (db.scan(..).await.unwrap(), Vec::new());
    while let Some(row) = rows.next().await.unwrap() {
        let key = u32::from_be_bytes(row.key[..].try_into().unwrap());
        assert_eq!(row.value, key.to_string());
        found.push(key);
    }
    assert_eq!(found, Vec::from_iter(keys));
}

pub async fn flush_memtable(db: &Db) {
    db.flush_with_options(FlushOptions { flush_type: FlushType::MemTable }).await.unwrap();
}

/// Leaves the memtable's writes in the WAL alone.
pub async fn stop(db: Db) {
    db.close_with_options(CloseOptions { flush_type: None }).await.unwrap();
}

pub async fn checkpoint(db: &Db) -> CheckpointCreateResult {
    db.create_checkpoint(CheckpointScope::Durable, &CheckpointOptions::default()).await.unwrap()
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T, impl Error>, words: &str) {
    let error = result.err().expect("it was not refused").to_string();
    assert!(error.contains(words), "{error}");
}

#[track_caller]
pub fn assert_fenced<T>(result: Result<T, slatedb::Error>) {
    assert_eq!(result.err().map(|error| error.kind()), Some(ErrorKind::Closed(CloseReason::Fenced)));
}

pub async fn eventually(what: &str, mut is_so: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !is_so().await {
        assert!(began.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}
