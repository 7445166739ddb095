//! Callers that each append a record and wait for it, as the sessions of a database do.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use btrlog::Lsn;
use btrlog::blocking::{Log, Writer};

use super::load::WARM_UP;
use super::{AppendWorkload, Measurement};
use crate::digest::Digest;
use crate::{Error, Payloads, Result, Setup, check_stop};

/// A caller reports this many latencies at a time, so that the benchmark's own lock costs nothing.
const BATCH: usize = 256;

#[derive(Clone, Copy, Debug)]
pub enum Callers {
    /// This many threads use the blocking client.
    Threads(usize),
    /// This many tasks use the async client, in Tokio's default runtime.
    Tasks(usize),
}

struct Shared {
    start: Instant,
    end: Instant,
    stop: Arc<AtomicBool>,
    has_failed: AtomicBool,
    /// What the callers have reported so far, with a digest for each log.
    results: Mutex<(Measurement, Vec<Digest>)>,
}

struct Caller {
    shared: Arc<Shared>,
    log: usize,
    payloads: Payloads,
    digest: Digest,
    began_at: Instant,
    latencies: Vec<Duration>,
    commits: u64,
}

impl Callers {
    pub fn count(self) -> usize {
        let (Callers::Threads(count) | Callers::Tasks(count)) = self;
        count
    }
}

impl Shared {
    fn new(workload: &AppendWorkload, setup: &Setup) -> Arc<Shared> {
        let measurement = Measurement { elapsed: workload.duration, ..Measurement::default() };
        let start = Instant::now() + WARM_UP;
        let results = Mutex::new((measurement, vec![Digest::default(); workload.logs]));
        let end = start + workload.duration;
        let stop = setup.stop.clone();
        Arc::new(Shared { start, end, stop, has_failed: AtomicBool::new(false), results })
    }

    fn caller(self: &Arc<Self>, workload: &AppendWorkload, index: usize) -> Caller {
        Caller {
            shared: self.clone(),
            log: index % workload.logs,
            payloads: workload.payload.for_log(&index.to_string()),
            digest: Digest::default(),
            began_at: Instant::now(),
            latencies: Vec::with_capacity(BATCH),
            commits: 0,
        }
    }

    fn await_start(&self) {
        std::thread::sleep(self.start.saturating_duration_since(Instant::now()));
    }

    fn finish(&self) -> Result<(Measurement, Vec<Digest>)> {
        check_stop(&self.stop)?;
        Ok(std::mem::take(&mut *self.results.lock().expect("a caller has panicked")))
    }
}

impl Caller {
    fn next_record(&mut self) -> Option<&[u8]> {
        let Shared { end, stop, has_failed, .. } = &*self.shared;
        self.began_at = Instant::now();
        let goes_on = self.began_at < *end && !stop.load(Relaxed) && !has_failed.load(Relaxed);
        goes_on.then(|| self.payloads.get(self.digest.count))
    }

    /// A commit after the end counts for latency, lest a last stall go unseen, but not for throughput.
    fn note_commit(&mut self, lsn: Lsn) {
        let now = Instant::now();
        self.digest.add(lsn, self.payloads.last());
        if now >= self.shared.start {
            self.latencies.push(now - self.began_at);
            self.commits += u64::from(now <= self.shared.end);
        }
        if self.latencies.len() == BATCH {
            self.report(Digest::default());
        }
    }

    fn report(&mut self, digest: Digest) {
        let (total, digests) = &mut *self.shared.results.lock().expect("a caller has panicked");
        digests[self.log].merge(digest);
        total.commits += std::mem::take(&mut self.commits);
        for latency in self.latencies.drain(..) {
            total.latencies.record(latency);
            total.stall_max = total.stall_max.max(latency);
        }
    }

    fn end(mut self, outcome: btrlog::Result<()>) -> Result<()> {
        self.shared.has_failed.fetch_or(outcome.is_err(), Relaxed);
        self.report(self.digest);
        Ok(outcome?)
    }

    fn commit_blocking(&mut self, writer: &Writer) -> btrlog::Result<()> {
        while let Some(record) = self.next_record() {
            let lsn = writer.append(record)?;
            writer.sync(lsn)?;
            self.note_commit(lsn);
        }
        Ok(())
    }

    async fn commit(&mut self, writer: &btrlog::Writer) -> btrlog::Result<()> {
        while let Some(record) = self.next_record() {
            let lsn = writer.append(record).await?;
            writer.sync(lsn).await?;
            self.note_commit(lsn);
        }
        Ok(())
    }
}

pub(super) fn on_threads(
    workload: &AppendWorkload,
    setup: &Setup,
    count: usize,
    writers: &[Writer],
    on_start: impl FnOnce(),
) -> Result<(Measurement, Vec<Digest>)> {
    let shared = Shared::new(workload, setup);
    std::thread::scope(|scope| {
        let spawn = |index| {
            let mut caller = shared.caller(workload, index);
            let work = move || {
                let outcome = caller.commit_blocking(&writers[caller.log]);
                caller.end(outcome)
            };
            std::thread::Builder::new().spawn_scoped(scope, work).map_err(|error| {
                shared.has_failed.store(true, Relaxed);
                Error::other(format!("a thread cannot be started: {error}; lower --threads"))
            })
        };
        let threads = (0..count).map(spawn).collect::<Result<Vec<_>>>()?;
        shared.await_start();
        on_start();
        threads.into_iter().try_for_each(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })?;
    shared.finish()
}

/// Opens the logs with a client of its own, and closes them.
pub(super) fn on_tasks(
    workload: &AppendWorkload,
    setup: &Setup,
    count: usize,
    logs: &[Log],
    on_start: impl FnOnce(),
) -> Result<(Measurement, Vec<Digest>)> {
    let runtime =
        tokio::runtime::Runtime::new().map_err(|error| Error::other(format!("Tokio cannot start: {error}")))?;
    runtime.block_on(async {
        let client = btrlog::Client::connect_with(&setup.store, workload.client_options(setup)).await?;
        let mut writers = Vec::new();
        for log in logs {
            check_stop(&setup.stop)?;
            writers.push(Arc::new(client.log(log.name()).await?.open().await?));
        }
        let shared = Shared::new(workload, setup);
        let spawn = |index| {
            let mut caller = shared.caller(workload, index);
            let writer = writers[caller.log].clone();
            tokio::spawn(async move {
                let outcome = caller.commit(&writer).await;
                caller.end(outcome)
            })
        };
        let tasks: Vec<_> = (0..count).map(spawn).collect();
        shared.await_start();
        on_start();
        let mut outcome = Ok(());
        for task in tasks {
            outcome = outcome.and(task.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())));
        }
        for writer in writers {
            outcome = outcome.and(writer.close().await.map_err(Into::into));
        }
        outcome.and_then(|()| shared.finish())
    })
}
