//! What each request means in a bucket.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use btrlog_proto::limits::DOCUMENT_SIZE_MAX;
use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStoreExt, PutMode, PutPayload, PutResult, UpdateVersion};

use super::error_response::ErrorResponse;
use super::errors::{Error, explain};
use super::settings::Connection;
use super::timeouts::Timeouts;
use super::transport::Expires;
use crate::counts::Counters;
use crate::downloads::Downloads;
use crate::location::{Bucket, Provider};
use crate::{FailureKind, Outcome, Request, Response, Version, key};

/// An exchange gets a second more for each time that it moves this much.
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
    /// The server has refused a write for its checksum.
    omits_checksums: AtomicBool,
    downloads: Downloads,
    timeouts: Timeouts,
}

/// One attempt at a request, which may take several exchanges.
pub(super) struct Attempt<'a> {
    pub client: &'a Client,
    /// The time that each exchange may take, before the allowance for its bytes.
    limit: Duration,
}

impl Client {
    pub fn new(connection: Connection, timeouts: Timeouts, bucket: Bucket, counters: Arc<Counters>) -> Self {
        Self {
            connection,
            bucket,
            counters,
            has_listed_out_of_order: AtomicBool::new(false),
            cut_off: Mutex::default(),
            omits_checksums: AtomicBool::new(false),
            downloads: Downloads::default(),
            timeouts,
        }
    }

    pub async fn perform(&self, request: Request) -> Outcome {
        let Connection { cache, transport, redactor, .. } = &self.connection;
        let credentials = match cache {
            // A fetch has to connect first, and may take several exchanges.
            Some(cache) => Some((cache, cache.ready(2 * self.timeouts.first()).await?)),
            None => None,
        };
        let (verb, key) = key::describe(&request);
        let subject = (verb, key.to_owned());
        let limit = self.timeouts.limit(&subject);
        let error = match (Attempt { client: self, limit }).run(request).await {
            Ok(response) => {
                self.timeouts.succeeded(&subject);
                return Ok(response);
            }
            Err(error) => error,
        };
        if matches!(error, Error::TimedOut(_)) {
            self.timeouts.timed_out(subject, limit);
        }
        let mut redactor = redactor.clone();
        cache.iter().for_each(|cache| cache.add_secrets_to(&mut redactor));
        let mut failure = explain(&error, transport.origin(), &redactor);
        if error.response().is_some_and(ErrorResponse::rejects_token)
            && credentials.is_some_and(|(cache, serial)| cache.replace(serial))
        {
            failure.kind = FailureKind::Transient;
        }
        Err(failure)
    }
}

impl Attempt<'_> {
    async fn run(&self, request: Request) -> Result<Response, Error> {
        Ok(match request {
            Request::Get { key, size_max } => self.get(&key, size_max, GetOptions::default()).await?,
            Request::GetPart { key, range } => {
                self.get(
                    &key,
                    range.end - range.start,
                    GetOptions { range: Some(range.into()), ..GetOptions::default() },
                )
                .await?
            }
            Request::Compute(_) => unreachable!("the store runs a job itself"),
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

    async fn get(&self, key: &str, size_max: u64, options: GetOptions) -> Result<Response, Error> {
        Ok(self.read(key, size_max, options).await?.map_or(Response::Missing, |(body, _)| Response::Object(body)))
    }

    async fn load(&self, key: &str, if_none_match: Option<String>) -> Result<Response, Error> {
        Ok(match self.read(key, DOCUMENT_SIZE_MAX, GetOptions { if_none_match, ..GetOptions::default() }).await? {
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
        self.client.counters.delete();
        match self.timed(0, self.client.connection.service.delete(&path)).await {
            Ok(()) => Ok(Response::Deleted),
            Err(error) if error.is_missing_key() => Ok(Response::Deleted),
            Err(error) => Err(error),
        }
    }

    async fn read(&self, key: &str, size_max: u64, options: GetOptions) -> Result<Option<(Bytes, ObjectMeta)>, Error> {
        let path = self.path(key)?;

        self.client.counters.get();
        match self.timed(0, self.client.connection.service.get_opts(&path, options)).await {
            Ok(found) => {
                let (meta, size) = (found.meta.clone(), found.range.end.saturating_sub(found.range.start));
                let mut download =
                    self.client.downloads.begin(size, size_max).map_err(|it| Error::Other(FailureKind::Broken, it))?;
                let mut parts = found.into_stream();
                // A download shows its progress, so a dead connection need not use up the allowance for its bytes.
                let receive = async {
                    while let Some(part) = self.within(self.limit, parts.try_next()).await?.map_err(Error::Store)? {
                        self.client.counters.received(part.len());
                        download.extend(&part);
                    }
                    Ok(())
                };
                self.within(self.limit + allowance(size), receive).await??;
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
        let error = match self.put(&path, body, mode).await {
            // Only the first-use check fails for this, since stopping a log that is in use would save none of it.
            Ok(put) if key::is_probe(key) && put.extensions.get::<Expires>().is_some() => {
                let message = "an expiry rule would delete the logs' records; take it off the prefix, or use another";
                return Err(Error::Other(FailureKind::Broken, message));
            }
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

    /// Sends a checksum or none, as the server will have it. A write that is refused for that has had no effect.
    async fn put(&self, path: &Path, body: PutPayload, mode: PutMode) -> Result<PutResult, Error> {
        let Client { connection, counters, omits_checksums, .. } = self.client;
        let send = |omits_checksum: bool| {
            let service =
                connection.without_checksums.as_ref().filter(|_| omits_checksum).unwrap_or(&connection.service);
            counters.put(body.content_length());
            self.timed(body.content_length() as u64, service.put_opts(path, body.clone(), mode.clone().into()))
        };
        let omitted = omits_checksums.load(Relaxed);
        match send(omitted).await {
            Err(error) if error.response().is_some_and(ErrorResponse::is_about_checksum) => {
                omits_checksums.store(!omitted, Relaxed);
                send(!omitted).await
            }
            outcome => outcome,
        }
    }

    /// Whether the key is seen to exist, in a version other than `expected`.
    async fn is_overtaken(&self, path: &Path, expected: Option<&Version>) -> Result<bool, Error> {
        self.client.counters.get();
        match self.timed(0, self.client.connection.service.head(path)).await {
            Ok(meta) => Ok(Some(&self.version(meta.e_tag, meta.version)?) != expected),
            // S3 says 403 for a missing key to those who may not list. Its 400 has no body here to say why.
            Err(error) if matches!(error.status(), Some(400 | 403 | 404)) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// `Path::from` would percent-encode the key.
    fn path(&self, key: &str) -> Result<Path, Error> {
        Path::parse(format!("{}{key}", self.client.bucket.prefix)).map_err(|error| Error::Store(error.into()))
    }

    /// The ETag, a newline, and on GCS the generation, which is what its conditions compare.
    fn version(&self, e_tag: Option<String>, generation: Option<String>) -> Result<Version, Error> {
        let generation = if self.client.bucket.provider == Provider::Google { generation } else { Some(String::new()) };
        let missing = "it names no version, so it lacks compare-and-swap; use another store";
        let (e_tag, generation) = e_tag.zip(generation).ok_or(Error::Other(FailureKind::Broken, missing))?;
        Ok(Version(format!("{e_tag}\n{generation}")))
    }

    /// Waits for an exchange that sends this many bytes.
    pub async fn timed<T>(
        &self,
        bytes: u64,
        exchange: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T, Error> {
        let began = Instant::now();
        let outcome = self.within(self.limit + allowance(bytes), exchange).await?.map_err(Error::Store);
        if allowance(bytes).is_zero() && !outcome.as_ref().is_err_and(Error::is_cut_off) {
            self.client.timeouts.observe(began.elapsed());
        }
        outcome
    }

    async fn within<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Result<T, Error> {
        let began = Instant::now();
        tokio::time::timeout(limit, work).await.map_err(|_| {
            self.client.connection.transport.discard_connections(began);
            Error::TimedOut(limit)
        })
    }

    fn cut_off(&self) -> MutexGuard<'_, HashSet<String>> {
        self.client.cut_off.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn allowance(bytes: u64) -> Duration {
    Duration::from_secs(bytes / BYTES_PER_SECOND_MIN)
}

fn condition(version: &Version) -> Result<UpdateVersion, Error> {
    // A server would take an empty ETag for no condition at all.
    let (e_tag, generation) = (version.0.split_once('\n').filter(|(e_tag, _)| !e_tag.is_empty()))
        .ok_or(Error::Other(FailureKind::Invalid, "the expected version is from another store"))?;
    Ok(UpdateVersion { e_tag: Some(e_tag.into()), version: (!generation.is_empty()).then(|| generation.into()) })
}
