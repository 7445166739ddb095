//! The handle through which requests reach a backend.

mod purge;

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;

#[cfg(feature = "cloud")]
use crate::cloud::Cloud;
use crate::counts::{Counters, Requests};
use crate::directory::Directory;
use crate::location::{self, Location};
use crate::pool::Pool;
use crate::queues::{Admission, InFlightMax, JOBS_MAX, QUEUES, Queue, WAITING_MAX};
use crate::variables::Variables;
use crate::{Failure, FailureKind, Outcome, Request, failure, key};

/// A file system call blocks, so each request in flight takes a thread. Swaps and small creates get the most, because
/// syncs that wait together share a flush of the disk; more than these gained little on ext4.
const DIRECTORY_IN_FLIGHT_MAX: InFlightMax = [4, 32, 16, 4, 4, 4, 2, 4, JOBS_MAX, 1];
/// With a bucket, the pool only runs callbacks and jobs.
const CALLBACKS_MAX: InFlightMax = [1; QUEUES];

/// An open store. Clones share threads and connections.
///
/// It may be opened, used and dropped anywhere, inside a Tokio runtime and inside its own callbacks too. Dropping it
/// neither waits for submitted requests nor cancels them.
#[derive(Clone)]
pub struct Store {
    target: Arc<Target>,
}

struct Target {
    url: String,
    backend: Backend,
    counters: Arc<Counters>,
    admission: Admission,
    pool: Pool,
}

enum Backend {
    Directory(Directory),
    #[cfg(feature = "cloud")]
    Cloud(Cloud),
}

impl Store {
    /// With a lower limit on open files, a store keeps fewer requests in flight.
    pub const FILES_WANTED: u64 = crate::queues::FILES_WANTED;

    /// Opens a directory (created if missing), `file://`, `s3://`, `gs://` or `az://` store, configured by the
    /// environment. Makes no network request.
    pub fn open(url: &str) -> Result<Store, Failure> {
        let variables =
            std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        Self::open_with(url, variables)
    }

    /// Like [`Store::open`], with `vars` in place of the environment.
    pub fn open_with(url: &str, vars: impl IntoIterator<Item = (String, String)>) -> Result<Store, Failure> {
        let variables = Variables::new(vars);
        let counters = Arc::<Counters>::default();
        let opening = |url: &str, cause: Failure| failure(cause.kind, format!("cannot open store {url}: {cause}"));
        let (url, backend, in_flight_max) = match location::parse(url, variables.get("HOME"))? {
            Location::Directory(path) => {
                let (directory, url) = Directory::open(&path).map_err(|cause| opening(url, cause))?;
                (url, Backend::Directory(directory), DIRECTORY_IN_FLIGHT_MAX)
            }
            #[cfg(feature = "cloud")]
            Location::Bucket(bucket) => {
                let url = bucket.url();
                let in_flight_max = crate::cloud::in_flight_max();
                let cloud = Cloud::open(bucket, &variables, Arc::clone(&counters), in_flight_max)
                    .map_err(|cause| opening(&url, cause))?;
                (url, Backend::Cloud(cloud), in_flight_max)
            }
            #[cfg(not(feature = "cloud"))]
            Location::Bucket(bucket) => return Err(opening(&bucket.url(), bucket.provider.not_built_in())),
        };
        let mut threads_max = if matches!(backend, Backend::Directory(_)) { in_flight_max } else { CALLBACKS_MAX };
        threads_max[Queue::Compute as usize] =
            std::thread::available_parallelism().map_or(1, usize::from).min(JOBS_MAX);
        let pool = Pool::start(threads_max)
            .map_err(|error| opening(&url, failure(FailureKind::Transient, format!("no thread: {error}"))))?;
        Ok(Store {
            target: Arc::new(Target { url, backend, counters, admission: Admission::new(in_flight_max), pool }),
        })
    }

    /// The normalised URL, which opens the same store from any working directory. For a directory it is the path.
    pub fn url(&self) -> &str {
        &self.target.url
    }

    /// Whether it is a local directory, whose conditional writes are btrlog's own and need no check.
    pub fn is_directory(&self) -> bool {
        matches!(self.target.backend, Backend::Directory(_))
    }

    /// What this store and its clones have sent so far.
    pub fn requests(&self) -> Requests {
        self.target.counters.read()
    }

    /// Whether every submitted request has been answered.
    pub fn is_idle(&self) -> bool {
        self.target.admission.is_empty() && self.target.pool.unfinished() == 0
    }

    /// False if the server is known to list keys out of order. Listings are right all the same, but read every page.
    pub fn lists_in_order(&self) -> bool {
        match &self.target.backend {
            Backend::Directory(_) => true,
            #[cfg(feature = "cloud")]
            Backend::Cloud(cloud) => cloud.lists_in_order(),
        }
    }

    /// Makes one attempt at `request`, without blocking. Requests run in no particular order.
    ///
    /// `done` is called exactly once, on one of the store's threads and never from within this call. It occupies that
    /// thread, so it may call [`Store::execute`] but should not wait for another callback. If too many requests are
    /// waiting, the outcome is a transient failure.
    pub fn submit(&self, request: Request, done: impl FnOnce(Outcome) + Send + 'static) {
        let queue = Queue::of(&request);
        let store = self.clone();
        let Some(place) = self.target.admission.enter(queue) else {
            let message = format!("store {} has {WAITING_MAX} requests waiting; try again later", self.url());
            return self.target.pool.run(Queue::Overflow, || done(Err(failure(FailureKind::Transient, message))));
        };
        match &self.target.backend {
            #[cfg(feature = "cloud")]
            Backend::Cloud(cloud) if queue != Queue::Compute => cloud.spawn(queue, move |turn| async move {
                // The future is boxed, so that a request takes little memory while it waits for its turn.
                let outcome = Box::pin(store.target.perform(request)).await;
                // A callback may block, which no connection should feel. It keeps the turn, so that answers cannot pile up.
                store.target.pool.run(queue, move || {
                    let _held = (place, turn);
                    done(outcome)
                });
            }),
            _ => self.target.pool.run(queue, move || {
                let _place = place;
                done(store.execute(request))
            }),
        }
    }

    /// Makes one attempt at `request` and waits for it. It uses the caller's thread and so joins no queue.
    pub fn execute(&self, request: Request) -> Outcome {
        match &self.target.backend {
            #[cfg(feature = "cloud")]
            Backend::Cloud(cloud) if !matches!(request, Request::Compute(_)) => {
                let target = Arc::clone(&self.target);
                cloud.threads.wait(Queue::of(&request), async move { Box::pin(target.perform(request)).await })
            }
            _ => self.target.perform(request).now_or_never().expect("a directory and a job block instead"),
        }
    }

    /// Removes everything below `prefix` (which ends in `/`), documents too. Blocks, and retries until it has made no
    /// progress for `timeout`.
    ///
    /// Use it only on a scratch prefix that nobody will use again: removing a document lets a stale create succeed.
    #[cfg_attr(not(feature = "cloud"), expect(unused_variables, reason = "only a bucket needs retries"))]
    pub fn purge(&self, prefix: &str, timeout: Duration) -> Result<(), Failure> {
        match &self.target.backend {
            Backend::Directory(directory) => (key::check_prefix(prefix))
                .map_err(|cause| failure(FailureKind::Invalid, cause))
                .and_then(|()| directory.purge(prefix))
                .map_err(|it| failure(it.kind, format!("cannot remove {prefix:?} in store {}: {it}", self.url()))),
            #[cfg(feature = "cloud")]
            Backend::Cloud(_) => purge::run(self, prefix, timeout),
        }
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Store").field(&self.url()).finish()
    }
}

impl Target {
    async fn perform(&self, request: Request) -> Outcome {
        let (verb, key) = key::describe(&request);
        let key = key.to_owned();
        let attempt = async {
            if let Request::Compute(job) = &request {
                return Ok(job.run());
            }
            key::check_request(&request).map_err(|cause| failure(FailureKind::Invalid, cause))?;
            match &self.backend {
                Backend::Directory(directory) => self.counters.around(request, |request| directory.perform(request)),
                #[cfg(feature = "cloud")]
                Backend::Cloud(cloud) => cloud.perform(request).await,
            }
        };
        // The caller is owed an answer even if a dependency panics, as it does on a credential that fits no header.
        (AssertUnwindSafe(attempt).catch_unwind().await)
            .unwrap_or_else(|_| Err(failure(FailureKind::Broken, "the request panicked; check the store's settings")))
            .map_err(|cause| failure(cause.kind, format!("cannot {verb} {key:?} in store {}: {cause}", self.url)))
    }
}
