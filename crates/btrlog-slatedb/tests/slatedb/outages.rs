//! Errors from SlateDB's store, on the objects that the WAL keeps there.

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use btrlog_slatedb::Wal;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use slatedb::Settings;
use slatedb::object_store::path::Path;
use slatedb::object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, PutMode,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};

use crate::rig::*;

/// Answers the first request of each kind for each of the WAL's paths with `status`.
#[derive(Clone, Debug)]
struct Flaky {
    store: Arc<dyn ObjectStore>,
    status: u16,
    struck: Arc<Mutex<HashSet<(&'static str, String)>>>,
}

impl Flaky {
    async fn wal(rig: &Rig, status: u16) -> (Flaky, Wal) {
        let flaky = Flaky { store: rig.store(), status, struck: Arc::default() };
        (flaky.clone(), Wal::new(rig.client().await, "db", Arc::new(flaky)))
    }

    fn strike(&self, kind: &'static str, path: &Path) -> Result<()> {
        let (path, source) = (path.to_string(), format!("HTTP {}", self.status).into());
        let is_target = (path.starts_with("db/wal") || path == "db/btrlog") && (self.status != 409 || kind == "create");
        if !is_target || !self.struck.lock().unwrap().insert((kind, path.clone())) {
            return Ok(());
        }
        Err(match self.status {
            401 => Error::Unauthenticated { path, source },
            403 => Error::PermissionDenied { path, source },
            409 => Error::AlreadyExists { path, source },
            _ => Error::Generic { store: "flaky", source },
        })
    }

    fn has_struck(&self, kind: &str) -> bool {
        self.struck.lock().unwrap().iter().any(|(struck, _)| *struck == kind)
    }
}

impl fmt::Display for Flaky {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("flaky")
    }
}

#[async_trait]
impl ObjectStore for Flaky {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.strike(if options.mode == PutMode::Create { "create" } else { "put" }, path)?;
        self.store.put_opts(path, payload, options).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.strike("get", path)?;
        self.store.get_opts(path, options).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let this = self.clone();
        let spared = paths.and_then(move |path| std::future::ready(this.strike("delete", &path).map(|()| path)));
        self.store.delete_stream(spared.boxed())
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        match prefix.map_or(Ok(()), |prefix| self.strike("list", prefix)) {
            Ok(()) => self.store.list(prefix),
            Err(error) => stream::iter([Err(error)]).boxed(),
        }
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.store.list_with_delimiter(prefix).await
    }

    async fn put_multipart_opts(&self, path: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.store.put_multipart_opts(path, options).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.store.copy_opts(from, to, options).await
    }
}

#[tokio::test]
async fn a_database_outlasts_store_errors_from_its_adoption_to_its_detachment() {
    for status in [401, 403, 409, 503] {
        let rig = Rig::without_nodes();
        let native = rig.open_native().await.unwrap();
        put(&native, 0..2).await;
        stop(native).await;

        let (flaky, wal) = Flaky::wal(&rig, status).await;
        let db = wal.db_builder(settings()).build().await.unwrap();
        put(&db, 2..4).await;
        flush_memtable(&db).await;
        flaky.struck.lock().unwrap().clear();
        put(&db, 4..6).await;
        assert!(flaky.has_struck("create"), "the guard met no {status}");
        expect(&wal.reader_builder().build().await.unwrap(), 0..6).await;
        stop(db).await;
        assert!(rig.open_native().await.is_err(), "a guard is missing after {status}");
        expect(&rig.open().await, 0..6).await;

        let rig = Rig::without_nodes();
        let (flaky, wal) = Flaky::wal(&rig, status).await;
        let db = wal.db_builder(settings()).build().await.unwrap();
        put(&db, 0..2).await;
        db.close().await.unwrap();
        wal.detach().await.unwrap();
        assert_eq!(flaky.has_struck("delete"), status != 409);
        expect(&rig.open_native().await.unwrap(), 0..2).await;
    }
}

#[tokio::test]
async fn slatedbs_limit_on_retries_holds() {
    let rig = Rig::without_nodes();
    let impatient = Settings { object_store_max_retries: Some(0), ..settings() };
    assert_refused(Flaky::wal(&rig, 403).await.1.db_builder(impatient).build().await, "HTTP 403");
}
