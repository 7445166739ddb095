//! The background threads. Each job has its own, since any of them may take long.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use super::{Engine, POLL_INTERVAL, Replica};
use crate::remote::Primary;
use crate::{Durability, Error, Result};

const IDLE_AFTER: Duration = Duration::from_millis(100);
const SNAPSHOT_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The log is trimmed no sooner after a snapshot has begun, so that replicas and feeds have read that far.
const SNAPSHOT_GRACE: Duration = Duration::from_secs(1);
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
        if engine.is_replica() {
            workers.add("kv-follow", Engine::keep_following)?;
        }
        if !engine.options.tuning.threads || engine.is_read_only {
            return Ok(workers);
        }
        let checkpointing = workers.add("kv-checkpoint", Engine::keep_checkpointing)?;
        engine.checkpoint_thread.get_or_init(|| checkpointing);
        if engine.tree.storage.packed().is_some() {
            let cleaning = workers.add("kv-clean", Engine::keep_cleaning)?;
            engine.cleaning_thread.get_or_init(|| cleaning);
        }
        workers.add("kv-collect", Engine::keep_collecting)?;
        if let Durability::Interval(interval) = engine.options.durability {
            workers.add("kv-sync", move |engine| engine.keep_syncing(interval))?;
        }
        if engine.remote.is_none() {
            workers.add("kv-mark", Engine::keep_marking)?;
        } else {
            workers.add("kv-watch", Engine::keep_watching)?;
            workers.add("kv-snapshot", Engine::keep_taking_snapshots)?;
        }
        Ok(workers)
    }

    fn add(&mut self, name: &str, job: impl FnOnce(&Engine) -> Result<()> + Send + 'static) -> Result<Thread> {
        let engine = self.engine.clone();
        // A job fails only when the engine has, and every call reports that.
        let run = move || job(&engine).unwrap_or_else(|error| tracing::error!(%error, "a background job has ended"));
        let running = thread::Builder::new().name(name.into()).spawn(run);
        let running = running.map_err(|error| Error::io("start a thread", error))?;
        let thread = running.thread().clone();
        self.threads.push(running);
        Ok(thread)
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.engine.is_stopping.store(true, SeqCst);
        self.engine.replica.iter().for_each(Replica::interrupt);
        self.threads.iter().for_each(|thread| thread.thread().unpark());
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Engine {
    /// Sleeps until the time is up or the thread is woken. Returns false once the database is closing.
    pub(super) fn sleep(&self, duration: Duration) -> bool {
        // Waiting for a lock or for the log may have used up the signal to stop.
        if !self.is_stopping.load(Relaxed) {
            thread::park_timeout(duration);
        }
        !self.is_stopping.load(Relaxed)
    }

    fn keep_checkpointing(&self) -> Result<()> {
        let [mut last, mut period_began] = [Instant::now(); 2];
        let interval = self.options.checkpoint_interval;
        let wait = |last: Instant| match self.wants_checkpoint.load(Relaxed) {
            true => Duration::ZERO,
            false => interval.saturating_sub(last.elapsed()),
        };
        while self.sleep(wait(last)) {
            let is_wanted = self.wants_checkpoint.swap(false, Relaxed);
            let is_due = self.backlog() >= self.options.checkpoint_size || self.has_room_to_free();
            if is_wanted || is_due || last.elapsed() >= interval {
                if self.try_checkpoint()? {
                    last = Instant::now();
                    if last - period_began >= interval {
                        period_began = last;
                        self.give_back_unneeded_log()?;
                    }
                } else {
                    // Each commit would wake it again.
                    thread::sleep(POLL_INTERVAL);
                    self.wants_checkpoint.store(true, Relaxed);
                }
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
        // Any other primary does this as it opens. A standby is in a hurry.
        let mut must_check = self.replica.is_some();
        while self.sleep(delay) {
            delay = SNAPSHOT_POLL_INTERVAL;
            let Some(Primary { source, .. }) = self.primary().filter(|_| self.is_primary()) else { continue };
            let is_lost = || source.newest_snapshot()?.map_or(Ok(false), |newest| source.has_lost(&newest));
            if must_check && let Ok(is_lost) = is_lost() {
                must_check = false;
                if is_lost {
                    self.replace_lost_snapshot()?;
                }
            }
            if self.options.auto_snapshot
                && self.is_snapshot_due()
                && let Err(error) = self.upload_snapshot_in(SNAPSHOT_GRACE)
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
