//! The handle through which requests reach a backend.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use rustix::process::{Resource, getrlimit};

use crate::cloud::Cloud;
use crate::counts::{Counters, Requests};
use crate::directory::Directory;
use crate::lanes::{LANES, Lane, Lanes, QUEUE_MAX};
use crate::location::{self, Location};
use crate::pool::Pool;
use crate::variables::Variables;
use crate::{Failure, FailureKind, Outcome, Request, failure, key, purge};

/// Requests in flight in each [`Lane`]. A file system call blocks, so each takes a thread. Swaps and small creates get
/// the most, because syncs that wait together share a flush of the disk; more than these gained little on ext4.
const DIRECTORY_WIDTHS: [usize; LANES] = [32, 16, 4, 4, 4, 2, 4, 1];
/// Each takes a socket and no thread. The total stays below the usual limit of 1,024 files.
const CLOUD_WIDTHS: [usize; LANES] = [256, 256, 128, 64, 64, 32, 64, 1];
/// For a process that may open [`Store::FILES_WANTED`]: room for 64 shards with 16 commits in flight each.
const WIDE_CLOUD_WIDTHS: [usize; LANES] = [256, 1024, 256, 256, 128, 32, 128, 1];
/// With a bucket, the pool only runs callbacks.
const CALLBACK_WIDTHS: [usize; LANES] = [1; LANES];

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
    lanes: Lanes,
    pool: Pool,
}

enum Backend {
    Directory(Directory),
    Cloud(Cloud),
}

impl Store {
    /// With a lower limit on open files, a store keeps fewer requests in flight.
    pub const FILES_WANTED: u64 = 4096;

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
        let (url, backend, widths) = match location::parse(url, variables.get("HOME"))? {
            Location::Directory(path) => {
                let (directory, url) = Directory::open(&path).map_err(|cause| opening(url, cause))?;
                (url, Backend::Directory(directory), DIRECTORY_WIDTHS)
            }
            Location::Bucket(bucket) => {
                let url = bucket.url();
                let cloud =
                    Cloud::open(bucket, &variables, Arc::clone(&counters)).map_err(|cause| opening(&url, cause))?;
                let has_files = getrlimit(Resource::Nofile).current.is_none_or(|limit| limit >= Store::FILES_WANTED);
                (url, Backend::Cloud(cloud), if has_files { WIDE_CLOUD_WIDTHS } else { CLOUD_WIDTHS })
            }
        };
        let pool = Pool::start(if matches!(backend, Backend::Cloud(_)) { CALLBACK_WIDTHS } else { widths })
            .map_err(|error| opening(&url, failure(FailureKind::Transient, format!("no thread: {error}"))))?;
        Ok(Store { target: Arc::new(Target { url, backend, counters, lanes: Lanes::new(widths), pool }) })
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
        self.target.lanes.is_empty() && self.target.pool.unfinished() == 0
    }

    /// False if the server is known to list keys out of order. Listings are right all the same, but read every page.
    pub fn lists_in_order(&self) -> bool {
        match &self.target.backend {
            Backend::Directory(_) => true,
            Backend::Cloud(cloud) => cloud.lists_in_order(),
        }
    }

    /// Makes one attempt at `request`, without blocking. Requests run in no particular order.
    ///
    /// `done` is called exactly once, on one of the store's threads and never from within this call. It occupies that
    /// thread, so it may call [`Store::execute`] but should not wait for another callback. If too many requests are
    /// waiting, the outcome is a transient failure.
    pub fn submit(&self, request: Request, done: impl FnOnce(Outcome) + Send + 'static) {
        let (lane, store) = (Lane::of(&request), self.clone());
        let Some(place) = self.target.lanes.enter(lane) else {
            let message = format!("store {} has {QUEUE_MAX} requests waiting; try again later", self.url());
            return self.target.pool.run(Lane::Refusal, || done(Err(failure(FailureKind::Transient, message))));
        };
        match &self.target.backend {
            Backend::Directory(_) => self.target.pool.run(lane, move || {
                let _place = place;
                done(store.execute(request))
            }),
            Backend::Cloud(cloud) => cloud.threads.spawn(lane, async move {
                let turn = store.target.lanes.turn(lane).await;
                // Boxed, so that a request takes little memory while it waits for its turn.
                let outcome = Box::pin(store.target.perform(request)).await;
                // A callback may block, which no connection should feel. It keeps the turn, so that answers cannot pile up.
                store.target.pool.run(lane, move || {
                    let _held = (place, turn);
                    done(outcome)
                });
            }),
        }
    }

    /// Makes one attempt at `request` and waits for it. It uses the caller's thread and so joins no queue.
    pub fn execute(&self, request: Request) -> Outcome {
        match &self.target.backend {
            Backend::Directory(_) => self.target.perform(request).now_or_never().expect("a directory blocks instead"),
            Backend::Cloud(cloud) => {
                let target = Arc::clone(&self.target);
                cloud.threads.wait(Lane::of(&request), async move { Box::pin(target.perform(request)).await })
            }
        }
    }

    /// Removes everything below `prefix` (which ends in `/`), documents too. Blocks, and retries until it has made no
    /// progress for `patience`.
    ///
    /// Only for a scratch prefix that nobody will use again: removing a document lets a stale create succeed.
    pub fn purge(&self, prefix: &str, patience: Duration) -> Result<(), Failure> {
        let Backend::Directory(directory) = &self.target.backend else { return purge::run(self, prefix, patience) };
        (key::check_prefix(prefix).map_err(|cause| failure(FailureKind::Invalid, cause)))
            .and_then(|()| directory.purge(prefix))
            .map_err(|cause| failure(cause.kind, format!("cannot remove {prefix:?} in store {}: {cause}", self.url())))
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
            key::check_request(&request).map_err(|cause| failure(FailureKind::Invalid, cause))?;
            match &self.backend {
                Backend::Directory(directory) => self.counters.around(request, |request| directory.perform(request)),
                Backend::Cloud(cloud) => cloud.perform(request).await,
            }
        };
        // The caller is owed an answer even if a dependency panics, as it does on a credential that fits no header.
        (AssertUnwindSafe(attempt).catch_unwind().await)
            .unwrap_or_else(|_| Err(failure(FailureKind::Broken, "the request panicked; check the store's settings")))
            .map_err(|cause| failure(cause.kind, format!("cannot {verb} {key:?} in store {}: {cause}", self.url)))
    }
}
