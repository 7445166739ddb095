//! Threads that run blocking jobs. Each lane has its own queue and its own share, so that none starves another.

use std::collections::VecDeque;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

const IDLE_MAX: Duration = Duration::from_secs(30);

/// How many jobs may wait in one lane. Further ones are refused.
pub(crate) const QUEUE_MAX: usize = 4096;

/// In the order in which a free thread serves them.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Lane {
    Document,
    /// Small creates, such as the commits of a `bucket` log.
    Create,
    Read,
    Upload,
    Listing,
    Delete,
}

pub(crate) const LANES: usize = 6;

/// Refusals are answered in one more lane. It cannot refuse in turn, because every caller is owed an answer and none
/// may be blocked; but it does no I/O, and holds callbacks only.
const REFUSALS: usize = LANES;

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
    queues: [Queue; LANES + 1],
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
        let queues = std::array::from_fn(|lane| Queue {
            jobs: VecDeque::new(),
            running: 0,
            running_max: widths.get(lane).copied().unwrap_or(1),
        });
        let state = Mutex::new(State { queues, threads: 1, closed: false });
        let pool = Self(Arc::new(Shared { state, wake: Condvar::new() }));
        // One thread always exists, so that jobs still run if the system refuses more.
        pool.spawn(true)?;
        Ok(pool)
    }

    /// Runs `job(Some(input))`, or drops `input` and runs `job(None)` if the lane's queue is full.
    pub fn run<T: Send + 'static>(&self, lane: Lane, input: T, job: impl FnOnce(Option<T>) + Send + 'static) {
        let mut state = self.0.lock();
        if state.queues[lane as usize].jobs.len() < QUEUE_MAX {
            state.queues[lane as usize].jobs.push_back(Box::new(move || job(Some(input))));
        } else {
            state.queues[REFUSALS].jobs.push_back(Box::new(move || job(None)));
        }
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
    fn a_full_lane_refuses_and_holds_up_no_other() {
        let pool = Pool::start([1; LANES]).unwrap();
        let (release, released) = channel::<()>();
        let (report, reports) = channel();
        let started = report.clone();
        pool.run(Lane::Upload, 0, move |input| {
            started.send(input).unwrap();
            released.recv().unwrap();
        });
        assert_eq!(reports.recv_timeout(PATIENCE), Ok(Some(0)));
        let run = |lane, input| {
            let report = report.clone();
            pool.run(lane, input, move |input| report.send(input).unwrap());
        };
        (1..=QUEUE_MAX + 1).for_each(|input| run(Lane::Upload, input));
        assert_eq!(reports.recv_timeout(PATIENCE), Ok(None));
        run(Lane::Document, usize::MAX);
        assert_eq!(reports.recv_timeout(PATIENCE), Ok(Some(usize::MAX)));
        assert!(pool.0.lock().threads <= 4);

        drop((pool, report));
        release.send(()).unwrap();
        assert!(reports.iter().eq((1..=QUEUE_MAX).map(Some)), "queued jobs outlive the pool");
    }

    #[test]
    fn a_panic_does_not_cost_the_lane_its_thread() {
        let pool = Pool::start([1; LANES]).unwrap();
        let (report, reports) = channel();
        pool.run(Lane::Document, (), |_| panic!("on purpose"));
        pool.run(Lane::Document, 7, move |input| report.send(input).unwrap());
        assert_eq!(reports.recv_timeout(PATIENCE), Ok(Some(7)));
    }
}
