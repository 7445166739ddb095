//! The background threads. Each job has its own, since any of them may take long.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::Engine;
use crate::{Durability, Error, Result};

const IDLE_AFTER: Duration = Duration::from_millis(100);
const SNAPSHOT_POLL_INTERVAL: Duration = Duration::from_millis(250);
const SNAPSHOT_RETRY_DELAY: Duration = Duration::from_secs(60);

/// Dropping it stops the threads and waits for them.
#[derive(Debug)]
pub struct Workers {
    engine: Arc<Engine>,
    threads: Vec<JoinHandle<()>>,
}

impl Workers {
    pub fn spawn(engine: &Arc<Engine>) -> Result<Workers> {
        let mut workers = Workers { engine: engine.clone(), threads: Vec::new() };
        if !engine.options.tuning.threads || engine.is_read_only {
            return Ok(workers);
        }
        workers.add("kv-checkpoint", Engine::keep_checkpointing)?;
        engine.checkpoint_thread.get_or_init(|| workers.threads[0].thread().clone());
        if let Durability::Interval(interval) = engine.options.durability {
            workers.add("kv-sync", move |engine| engine.keep_syncing(interval))?;
        }
        if engine.primary.is_none() {
            workers.add("kv-mark", Engine::keep_marking)?;
        } else if engine.options.auto_snapshot {
            workers.add("kv-snapshot", Engine::keep_taking_snapshots)?;
        }
        Ok(workers)
    }

    fn add(&mut self, name: &str, job: impl FnOnce(&Engine) -> Result<()> + Send + 'static) -> Result<()> {
        let engine = self.engine.clone();
        // A job fails only when the engine has, and every call reports that.
        let run = move || job(&engine).unwrap_or_else(|error| tracing::error!(%error, "a background job has ended"));
        let thread = thread::Builder::new().name(name.into()).spawn(run);
        self.threads.push(thread.map_err(|error| Error::io("start a thread", error))?);
        Ok(())
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.engine.is_stopping.store(true, Relaxed);
        self.threads.iter().for_each(|thread| thread.thread().unpark());
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Engine {
    /// Sleeps until the time is up or the thread is woken. Returns false once the database is closing.
    fn sleep(&self, duration: Duration) -> bool {
        // Waiting for a lock or for the log may have used up the signal to stop.
        if !self.is_stopping.load(Relaxed) {
            thread::park_timeout(duration);
        }
        !self.is_stopping.load(Relaxed)
    }

    fn keep_checkpointing(&self) -> Result<()> {
        let mut last = Instant::now();
        let interval = self.options.checkpoint_interval;
        while self.sleep(interval.saturating_sub(last.elapsed())) {
            if last.elapsed() >= interval || self.backlog() >= self.options.checkpoint_size {
                self.checkpoint()?;
                last = Instant::now();
            }
        }
        Ok(())
    }

    fn keep_syncing(&self, interval: Duration) -> Result<()> {
        while self.sleep(interval) {
            self.queue.wait(self.applied.load(Acquire))?;
        }
        Ok(())
    }

    /// Puts an empty record after the last commit once none follows, so that damage to it cannot pass for a tear.
    fn keep_marking(&self) -> Result<()> {
        let (mut seen, mut marked) = (0, 0);
        while self.sleep(IDLE_AFTER) {
            let commits = self.commits.load(Relaxed);
            if commits == seen && commits != marked && self.queue.durable() == self.applied.load(Acquire) {
                marked = commits;
                self.sync().or_else(|_| self.health.check())?;
            }
            seen = commits;
        }
        Ok(())
    }

    fn keep_taking_snapshots(&self) -> Result<()> {
        let mut delay = SNAPSHOT_POLL_INTERVAL;
        while self.sleep(delay) {
            delay = SNAPSHOT_POLL_INTERVAL;
            if self.is_snapshot_due()
                && let Err(error) = self.upload_snapshot()
                && !self.is_stopping.load(Relaxed)
            {
                self.health.check()?;
                tracing::warn!(%error, "a snapshot has failed, and will be tried again");
                delay = SNAPSHOT_RETRY_DELAY;
            }
        }
        Ok(())
    }
}
