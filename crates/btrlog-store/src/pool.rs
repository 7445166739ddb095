//! Threads that run blocking jobs. They start when they are needed, up to a share for each lane.

use std::collections::VecDeque;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::lanes::{LANES, Lane};

const IDLE_MAX: Duration = Duration::from_secs(30);

type Job = Box<dyn FnOnce() + Send>;

struct Queue {
    jobs: VecDeque<Job>,
    running: usize,
    running_max: usize,
}

impl Queue {
    fn runnable(&self) -> usize {
        self.jobs.len().min(self.running_max - self.running)
    }
}

struct State {
    queues: [Queue; LANES],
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
    /// `widths` says how many jobs of each [`Lane`] run at once.
    pub fn start(widths: [usize; LANES]) -> io::Result<Self> {
        let queues = widths.map(|running_max| Queue { jobs: VecDeque::new(), running: 0, running_max });
        let state = Mutex::new(State { queues, threads: 1, closed: false });
        let pool = Self(Arc::new(Shared { state, wake: Condvar::new() }));
        // One thread always exists, so that jobs still run if the system refuses more.
        pool.spawn(true)?;
        Ok(pool)
    }

    /// The caller bounds the number of jobs that wait.
    pub fn run(&self, lane: Lane, job: impl FnOnce() + Send + 'static) {
        let mut state = self.0.lock();
        state.queues[lane as usize].jobs.push_back(Box::new(job));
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
        self.0.lock().queues.iter().map(|queue| queue.jobs.len() + queue.running).sum()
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
            if let Some(lane) = state.queues.iter().position(|queue| queue.runnable() > 0) {
                let job = state.queues[lane].jobs.pop_front().expect("a runnable queue has a job");
                state.queues[lane].running += 1;
                drop(state);
                // The panic hook has reported a callback's panic, and the other callers still need this thread.
                let _ = catch_unwind(AssertUnwindSafe(job));
                state = self.lock();
                state.queues[lane].running -= 1;
                rested = false;
            } else if state.closed || (rested && !permanent) {
                state.threads -= 1;
                return;
            } else {
                let (guard, wait) = self.wake.wait_timeout(state, IDLE_MAX).unwrap_or_else(PoisonError::into_inner);
                (state, rested) = (guard, wait.timed_out());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::mpsc::channel;

    const PATIENCE: Duration = Duration::from_secs(60);

    #[test]
    fn a_stuck_lane_holds_up_no_other() {
        let pool = Pool::start([1; LANES]).unwrap();
        let (release, released) = channel::<()>();
        let (report, reports) = channel();
        pool.run(Lane::Upload, move || released.recv().unwrap());
        let run = |lane, input| {
            let report = report.clone();
            pool.run(lane, move || report.send(input).unwrap());
        };
        (1..=100).for_each(|input| run(Lane::Upload, input));
        run(Lane::Document, 0);
        assert_eq!(reports.recv_timeout(PATIENCE), Ok(0));
        assert_eq!(pool.0.lock().threads, 2);

        drop((pool, report));
        release.send(()).unwrap();
        assert!(reports.iter().eq(1..=100), "queued jobs outlive the pool");
    }

    #[test]
    fn a_panic_does_not_cost_the_lane_its_thread() {
        let pool = Pool::start([1; LANES]).unwrap();
        let (report, reports) = channel();
        pool.run(Lane::Document, || panic!("on purpose"));
        pool.run(Lane::Document, move || report.send(7).unwrap());
        assert_eq!(reports.recv_timeout(PATIENCE), Ok(7));
    }
}
