//! What each request means in a bucket.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use btrlog_proto::limits::DOCUMENT_SIZE_MAX;
use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStoreExt, PutMode, PutPayload, PutResult, UpdateVersion};

use super::errors::Error;
use super::settings::Connection;
use crate::counts::Counters;
use crate::downloads::Downloads;
use crate::location::{Bucket, Provider};
use crate::{FailureKind, Outcome, Request, Response, Version};

/// An exchange may take this long, and a second more for each [`BYTES_PER_SECOND_MIN`] that it moves.
const TIMEOUT_BASE: Duration = Duration::from_secs(15);
const BYTES_PER_SECOND_MIN: u64 = 128 << 10;
const CUT_OFF_KEYS_MAX: usize = 1024;

pub(super) struct Client {
    pub connection: Connection,
    pub bucket: Bucket,
    pub counters: Arc<Counters>,
    pub has_listed_out_of_order: AtomicBool,
    /// Keys whose last write got no answer. A server may refuse a large write by hanging up in mid-upload, and would
    /// do so every time; so the next write to such a key looks before it sends. Forgetting one costs an attempt.
    cut_off: Mutex<HashSet<String>>,
    downloads: Downloads,
}

impl Client {
    pub fn new(connection: Connection, bucket: Bucket, counters: Arc<Counters>) -> Self {
        let (has_listed_out_of_order, cut_off, downloads) = Default::default();
        Self { connection, bucket, counters, has_listed_out_of_order, cut_off, downloads }
    }

    pub async fn perform(&self, request: Request) -> Outcome {
        self.attempt(request).await.map_err(|error| self.connection.explainer.explain(error))
    }

    async fn attempt(&self, request: Request) -> Result<Response, Error> {
        Ok(match request {
            Request::Get { key, size_max } => {
                self.read(&key, size_max, None).await?.map_or(Response::Missing, |(body, _)| Response::Object(body))
            }
            Request::Load { key } => self.load(&key, None).await?,
            Request::Reload { key, known } => self.reload(&key, &known).await?,
            Request::Create { key, body } => match self.write(&key, None, body.into_iter().collect()).await? {
                Some(_) => Response::Created,
                None => Response::Exists,
            },
            Request::Swap { key, expected, body } => match self.write(&key, expected.as_ref(), body.into()).await? {
                Some(put) => Response::Swapped(self.version(put.e_tag, put.version)?),
                None => Response::Conflict,
            },
            Request::Delete { key } => self.delete(&key).await?,
            Request::List { prefix, after, limit } => Response::Listed(self.list(&prefix, after, limit).await?),
            Request::Folders { prefix } => Response::Folders(self.folders(&prefix).await?),
        })
    }

    async fn load(&self, key: &str, unless_e_tag: Option<String>) -> Result<Response, Error> {
        Ok(match self.read(key, DOCUMENT_SIZE_MAX, unless_e_tag).await? {
            Some((body, meta)) => Response::Document { body, version: self.version(meta.e_tag, meta.version)? },
            None => Response::Missing,
        })
    }

    /// The ETag decides on GCS too, where it may be a hash: no two versions of a document have the same bytes.
    async fn reload(&self, key: &str, known: &Version) -> Result<Response, Error> {
        match self.load(key, condition(known).ok().and_then(|known| known.e_tag)).await {
            Err(error) if error.status() == Some(304) => Ok(Response::Unchanged),
            // The server ignored the condition.
            Ok(Response::Document { version, .. }) if version == *known => Ok(Response::Unchanged),
            other => other,
        }
    }

    async fn delete(&self, key: &str) -> Result<Response, Error> {
        let path = self.path(key)?;
        self.counters.delete();
        match timed(0, self.connection.service.delete(&path)).await {
            Ok(()) => Ok(Response::Deleted),
            Err(error) if error.is_missing_key() => Ok(Response::Deleted),
            Err(error) => Err(error),
        }
    }

    async fn read(
        &self,
        key: &str,
        size_max: u64,
        if_none_match: Option<String>,
    ) -> Result<Option<(Bytes, ObjectMeta)>, Error> {
        let (path, options) = (self.path(key)?, GetOptions { if_none_match, ..GetOptions::default() });
        self.counters.get();
        match timed(0, self.connection.service.get_opts(&path, options)).await {
            Ok(found) => {
                let meta = found.meta.clone();
                let mut download =
                    self.downloads.begin(meta.size, size_max).map_err(|it| Error::Other(FailureKind::Broken, it))?;
                let receive = found.into_stream().try_for_each(|part| {
                    self.counters.received(part.len());
                    download.bytes.extend_from_slice(&part);
                    std::future::ready(Ok(()))
                });
                timed(meta.size, receive).await?;
                Ok(Some((download.finish(), meta)))
            }
            Err(error) if error.is_missing_key() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// `None` if the condition is known to be false, and this attempt wrote nothing.
    async fn write(&self, key: &str, expected: Option<&Version>, body: PutPayload) -> Result<Option<PutResult>, Error> {
        let path = self.path(key)?;
        let mode = match expected {
            Some(version) => PutMode::Update(condition(version)?),
            None => PutMode::Create,
        };
        let was_cut_off = self.cut_off().remove(key);
        if was_cut_off && self.is_overtaken(&path, expected).await? {
            return Ok(None);
        }
        let size = body.content_length() as u64;
        self.counters.put(body.content_length());
        let error = match timed(size, self.connection.service.put_opts(&path, body, mode.into())).await {
            Ok(put) => return Ok(Some(put)),
            Err(error) => error,
        };
        match (error.status(), expected) {
            (Some(412), _) | (Some(304), None) => return Ok(None),
            (_, Some(_)) if error.is_missing_key() => return Ok(None),
            // On Azure this means "exists", but on S3 only that another write was in flight, which may yet fail.
            (Some(409), None) if self.is_overtaken(&path, None).await? => return Ok(None),
            _ => {}
        }
        if error.is_cut_off() {
            let mut keys = self.cut_off();
            if keys.len() >= CUT_OFF_KEYS_MAX {
                keys.clear();
            }
            keys.insert(key.into());
        }
        Err(error)
    }

    /// Whether the key is seen to exist, in a version other than `expected`.
    async fn is_overtaken(&self, path: &Path, expected: Option<&Version>) -> Result<bool, Error> {
        self.counters.get();
        match timed(0, self.connection.service.head(path)).await {
            Ok(meta) => Ok(Some(&self.version(meta.e_tag, meta.version)?) != expected),
            // S3 says 403 for a missing key to those who may not list.
            Err(error) if matches!(error.status(), Some(403 | 404)) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// `Path::from` would percent-encode the key.
    fn path(&self, key: &str) -> Result<Path, Error> {
        Path::parse(format!("{}{key}", self.bucket.prefix)).map_err(|error| Error::Store(error.into()))
    }

    /// The ETag, a newline, and on GCS the generation, which is what its conditions compare.
    fn version(&self, e_tag: Option<String>, generation: Option<String>) -> Result<Version, Error> {
        let generation = if self.bucket.provider == Provider::Google { generation } else { Some(String::new()) };
        let missing = "it names no version, so it lacks compare-and-swap; use another store";
        let (e_tag, generation) = e_tag.zip(generation).ok_or(Error::Other(FailureKind::Invalid, missing))?;
        Ok(Version(format!("{e_tag}\n{generation}")))
    }

    fn cut_off(&self) -> MutexGuard<'_, HashSet<String>> {
        self.cut_off.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn condition(version: &Version) -> Result<UpdateVersion, Error> {
    // A server would take an empty ETag for no condition at all.
    let (e_tag, generation) = (version.0.split_once('\n').filter(|(e_tag, _)| !e_tag.is_empty()))
        .ok_or(Error::Other(FailureKind::Invalid, "the expected version is from another store"))?;
    Ok(UpdateVersion { e_tag: Some(e_tag.into()), version: (!generation.is_empty()).then(|| generation.into()) })
}

pub(super) async fn timed<T>(bytes: u64, exchange: impl Future<Output = object_store::Result<T>>) -> Result<T, Error> {
    let limit = TIMEOUT_BASE + Duration::from_secs(bytes / BYTES_PER_SECOND_MIN);
    tokio::time::timeout(limit, exchange).await.map_err(|_| Error::TimedOut(limit))?.map_err(Error::Store)
}
