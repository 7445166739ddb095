//! The few threads on which any number of requests to a bucket run.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::mpsc;

use tokio::runtime::{Builder, Handle, Runtime};

use super::resolver::LOOKUPS_MAX;
use crate::queues::Queue;

/// Each of the two runtimes has a thread for each core, within these bounds.
const WORKERS_MIN: usize = 2;
const WORKERS_MAX: usize = 4;

pub(crate) struct Threads {
    /// Drives all connections and timers, and every request but the uploads.
    http: Workers,
    /// Signing an upload hashes its body in one go, which would hold up the small requests on the same thread.
    uploads: Workers,
}

impl Threads {
    pub fn start() -> io::Result<Threads> {
        let count = std::thread::available_parallelism().map_or(0, usize::from).clamp(WORKERS_MIN, WORKERS_MAX);
        let start = |builder: &mut Builder| {
            btrlog_io::without_signals(|| builder.worker_threads(count).build()).map(|runtime| Workers(Some(runtime)))
        };
        let mut http = Builder::new_multi_thread();
        // Only lookups block. Those of the store's name leave a thread for the service that gives credentials.
        http.thread_name("btrlog-http").enable_all().max_blocking_threads(LOOKUPS_MAX + 1);
        Ok(Threads {
            http: start(&mut http)?,
            uploads: start(Builder::new_multi_thread().thread_name("btrlog-upload"))?,
        })
    }

    pub fn spawn(&self, queue: Queue, request: impl Future<Output = ()> + Send + 'static) {
        if queue != Queue::Upload {
            self.http.runtime().spawn(request);
            return;
        }
        let http = self.http.runtime().handle().clone();
        self.uploads.runtime().spawn(async move {
            let mut request = pin!(request);
            poll_fn(|context| {
                // A connection that it opens may serve a small request next, so that must not be driven from here.
                let _inside = http.enter();
                request.as_mut().poll(context)
            })
            .await
        });
    }

    /// Waits for `request`, on this thread if that is possible.
    pub fn wait<T: Send + 'static>(&self, queue: Queue, request: impl Future<Output = T> + Send + 'static) -> T {
        if Handle::try_current().is_err_and(|error| error.is_missing_context()) {
            return self.http.runtime().block_on(request);
        }
        // Inside another runtime, `block_on` would panic.
        let (reply, outcome) = mpsc::sync_channel(1);
        self.spawn(queue, async move { _ = reply.send(request.await) });
        outcome.recv().expect("the request's task panicked")
    }
}

/// It is `None` only during the drop, which has to move it out.
struct Workers(Option<Runtime>);

impl Workers {
    fn runtime(&self) -> &Runtime {
        self.0.as_ref().expect("the runtime lives until the drop")
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        // A plain drop waits for the threads, which panics inside a runtime.
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
