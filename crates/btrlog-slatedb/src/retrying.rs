//! SlateDB's store, with SlateDB's retries. It keeps its own wrapper private, and gives a WAL the bare store.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryFutureExt, TryStreamExt};
use slatedb::object_store::path::Path;
use slatedb::object_store::{
    CopyOptions, Error, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use slatedb_common::retry::should_retry;

const PAUSE_FIRST: Duration = Duration::from_millis(100);
const PAUSE_MAX: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub(crate) struct Retrying {
    pub(crate) store: Arc<dyn ObjectStore>,
    /// `None` for no limit.
    pub(crate) retries_max: Option<u32>,
}

impl Retrying {
    async fn retry<T, F: Future<Output = Result<T>>>(&self, attempt: impl Fn() -> F) -> Result<T> {
        let (mut retries_left, mut pause) = (self.retries_max, PAUSE_FIRST);
        loop {
            match attempt().await {
                Err(error) if should_retry(&error) && retries_left != Some(0) => {
                    tracing::warn!("the WAL waits for SlateDB's store: {error}");
                }
                outcome => return outcome,
            }
            tokio::time::sleep(pause).await;
            retries_left = retries_left.map(|left| left - 1);
            pause = PAUSE_MAX.min(2 * pause);
        }
    }
}

impl fmt::Display for Retrying {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.store)
    }
}

#[async_trait]
impl ObjectStore for Retrying {
    /// `AlreadyExists` means that the object has been seen. It may be from an earlier attempt of this call.
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.retry(|| async {
            match self.store.put_opts(path, payload.clone(), options.clone()).await {
                // S3's 409 comes as this too, and says only that another write was under way, which may have failed.
                Err(taken @ Error::AlreadyExists { .. }) => Err(match self.store.head(path).await {
                    Ok(_) => taken,
                    Err(Error::NotFound { .. }) => Error::Generic { store: "conflict", source: taken.into() },
                    Err(error) => error,
                }),
                outcome => outcome,
            }
        })
        .await
    }

    /// Reads the body at once, so that a failure in the middle of it is retried too.
    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.retry(|| async {
            let found = self.store.get_opts(path, options.clone()).await?;
            if options.head {
                return Ok(found);
            }
            let meta = found.meta.clone();
            let range = found.range.clone();
            let attributes = found.attributes.clone();
            let extensions = found.extensions.clone();
            let payload = GetResultPayload::Stream(stream::iter([Ok(found.bytes().await?)]).boxed());
            Ok(GetResult { payload, meta, range, attributes, extensions })
        })
        .await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let this = self.clone();
        let delete = move |path: Path| {
            let this = this.clone();
            async move { this.retry(|| this.store.delete(&path)).await.map(|()| path) }
        };
        paths.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let this = self.clone();
        let prefix = prefix.cloned();
        let all = async move { this.retry(|| this.store.list(prefix.as_ref()).try_collect::<Vec<_>>()).await };
        all.map_ok(|objects| stream::iter(objects).map(Ok)).try_flatten_stream().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.retry(|| self.store.list_with_delimiter(prefix)).await
    }

    async fn put_multipart_opts(&self, path: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.retry(|| self.store.put_multipart_opts(path, options.clone())).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.retry(|| self.store.copy_opts(from, to, options.clone())).await
    }
}
