//! Threads that run blocking jobs. They start when they are needed, up to a share for each queue.

use std::collections::VecDeque;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::queues::{InFlightMax, QUEUES, Queue};

const IDLE_MAX: Duration = Duration::from_secs(30);

type Job = Box<dyn FnOnce() + Send>;

struct Jobs {
    waiting: VecDeque<Job>,
    running: usize,
    running_max: usize,
}

impl Jobs {
    fn runnable(&self) -> usize {
        self.waiting.len().min(self.running_max - self.running)
    }
}

struct State {
    queues: [Jobs; QUEUES],
    threads: usize,
    closed: bool,
}

struct Shared {
    state: Mutex<State>,
    wake: Condvar,
}

/// Dropping the pool waits for nothing, so a job may do it. The threads finish all jobs and then exit.
pub(crate) struct Pool(Arc<Shared>);

impl Pool {
    pub fn start(running_max: InFlightMax) -> io::Result<Self> {
        let queues = running_max.map(|running_max| Jobs { waiting: VecDeque::new(), running: 0, running_max });
        let state = Mutex::new(State { queues, threads: 1, closed: false });
        let pool = Self(Arc::new(Shared { state, wake: Condvar::new() }));
        // One thread always exists, so that jobs still run if the system refuses more.
        pool.spawn(true)?;
        Ok(pool)
    }

    /// The caller bounds the number of jobs that wait.
    pub fn run(&self, queue: Queue, job: impl FnOnce() + Send + 'static) {
        let mut state = self.0.lock();
        state.queues[queue as usize].waiting.push_back(Box::new(job));
        let grow = state.threads < state.queues.iter().map(|queue| queue.running + queue.runnable()).sum();
        state.threads += usize::from(grow);
        drop(state);
        self.0.wake.notify_one();
        if grow && self.spawn(false).is_err() {
            self.0.lock().threads -= 1;
        }
    }

    /// The jobs that wait or run.
    pub fn unfinished(&self) -> usize {
        self.0.lock().queues.iter().map(|queue| queue.waiting.len() + queue.running).sum()
    }

    fn spawn(&self, permanent: bool) -> io::Result<()> {
        let shared = Arc::clone(&self.0);
        let thread = std::thread::Builder::new().name("btrlog-store".into());
        btrlog_io::without_signals(|| thread.spawn(move || shared.work(permanent))).map(drop)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.0.lock().closed = true;
        self.0.wake.notify_all();
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self, permanent: bool) {
        let mut state = self.lock();
        let mut rested = false;
        loop {
            if let Some(index) = state.queues.iter().position(|queue| queue.runnable() > 0) {
                let job = state.queues[index].waiting.pop_front().expect("a runnable queue has a job");
                state.queues[index].running += 1;
                drop(state);
                // The panic hook has reported a callback's panic, and the other callers still need this thread.
                let _ = catch_unwind(AssertUnwindSafe(job));
                state = self.lock();
                state.queues[index].running -= 1;
                rested = false;
            } else if state.closed || (rested && !permanent) {
                state.threads -= 1;
                return;
            } else {
                let (guard, wait) = self.wake.wait_timeout(state, IDLE_MAX).unwrap_or_else(PoisonError::into_inner);
                state = guard;
                rested = wait.timed_out();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::mpsc::channel;

    const TIMEOUT: Duration = Duration::from_secs(60);

    #[test]
    fn a_stuck_lane_holds_up_no_other() {
        let pool = Pool::start([1; QUEUES]).unwrap();
        let (release, released) = channel::<()>();
        let (report, reports) = channel();
        pool.run(Queue::Upload, move || released.recv().unwrap());
        let run = |queue, input| {
            let report = report.clone();
            pool.run(queue, move || report.send(input).unwrap());
        };
        (1..=100).for_each(|input| run(Queue::Upload, input));
        run(Queue::Document, 0);
        assert_eq!(reports.recv_timeout(TIMEOUT), Ok(0));
        assert_eq!(pool.0.lock().threads, 2);

        drop((pool, report));
        release.send(()).unwrap();
        assert!(reports.iter().eq(1..=100), "queued jobs outlive the pool");
    }

    #[test]
    fn a_panic_does_not_cost_the_lane_its_thread() {
        let pool = Pool::start([1; QUEUES]).unwrap();
        let (report, reports) = channel();
        pool.run(Queue::Document, || panic!("on purpose"));
        pool.run(Queue::Document, move || report.send(7).unwrap());
        assert_eq!(reports.recv_timeout(TIMEOUT), Ok(7));
    }
}
