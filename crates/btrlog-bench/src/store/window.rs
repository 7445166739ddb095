//! A phase's warm-up and its measuring window. Each ends with its time, or with its share of what the phase may send.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use btrlog_cost::Usage;

use super::Row;
use super::context::PhaseContext;
use crate::{Latencies, Result, check_stop, parallel};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    WarmUp,
    Measuring,
    Over { elapsed: Duration, is_cut_short: bool },
}

struct State {
    stage: Stage,
    since: Instant,
    shown_at: Instant,
    operations: u64,
    latencies: Latencies,
}

pub(super) struct Window<'a> {
    context: &'a PhaseContext<'a>,
    limit: Usage,
    /// What the phase had sent before the warm-up, which does not count against the limit.
    prepared: Usage,
    state: Mutex<State>,
}

impl<'a> Window<'a> {
    pub fn start(context: &'a PhaseContext<'a>) -> Window<'a> {
        let now = Instant::now();
        let latencies = Latencies::default();
        let state = State { stage: Stage::WarmUp, since: now, shown_at: now, operations: 0, latencies };
        Window {
            context,
            limit: context.phase.limit(context.bench),
            prepared: context.sent(),
            state: Mutex::new(state),
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the load is to go on.
    pub fn is_open(&self) -> Result<bool> {
        let bench = self.context.bench;
        check_stop(&bench.stop)?;
        let sent = self.context.sent();
        let mut state = self.lock();
        let has_spent = |share: f64| !sent.fits_in(&(self.prepared + self.limit * share));
        let now = Instant::now();
        let warm_up_share = bench.warm_up.div_duration_f64(bench.warm_up + bench.duration);
        let elapsed = now - state.since;
        let (doing, length) = match state.stage {
            Stage::Over { .. } => return Ok(false),
            Stage::WarmUp if elapsed >= bench.warm_up || has_spent(warm_up_share) => {
                state.stage = Stage::Measuring;
                state.since = now;
                return Ok(true);
            }
            // However short it is, it waits for something to measure.
            Stage::Measuring if state.operations > 0 && (elapsed >= bench.duration || has_spent(1.0)) => {
                state.stage = Stage::Over { elapsed, is_cut_short: elapsed < bench.duration };
                return Ok(false);
            }
            Stage::WarmUp => ("warming up", bench.warm_up),
            Stage::Measuring => ("measuring", bench.duration),
        };
        if now - state.shown_at >= PROGRESS_INTERVAL {
            state.shown_at = now;
            self.context.progress(&format!("{doing}, {:.1} s of {length:?}", elapsed.as_secs_f64()));
        }
        Ok(true)
    }

    /// These operations have just finished.
    pub fn count(&self, operations: u64) {
        let mut state = self.lock();
        state.operations += if state.stage == Stage::Measuring { operations } else { 0 };
    }

    /// Records a latency. Operations that were outstanding at the end count too, lest a last stall go unseen.
    pub fn time(&self, latency: Duration) {
        let mut state = self.lock();
        if state.stage != Stage::WarmUp {
            state.latencies.record(latency);
        }
    }

    /// A closed loop on each of `workers` threads. `operation` gets the worker's number, and returns its latency.
    pub fn repeat(&self, workers: usize, operation: impl Fn(usize) -> Result<Duration> + Sync) -> Result<()> {
        parallel::on_threads(workers, |worker| {
            while self.is_open()? {
                let latency = operation(worker).inspect_err(|_| {
                    self.lock().stage = Stage::Over { elapsed: Duration::ZERO, is_cut_short: true };
                })?;
                self.time(latency);
                self.count(1);
            }
            Ok(())
        })
    }

    pub fn row(&self) -> Row {
        let state = self.lock();
        let Stage::Over { elapsed, is_cut_short } = state.stage else { panic!("the load ends with the window") };
        Row {
            cut_short: is_cut_short,
            ..Row::new(self.context.phase.name, state.operations, elapsed, &state.latencies)
        }
    }
}

/// Runs `operation`, and says how long it took.
pub(super) fn timed<T, E>(operation: impl FnOnce() -> Result<T, E>) -> Result<(T, Duration), E> {
    let began = Instant::now();
    operation().map(|output| (output, began.elapsed()))
}

#[cfg(test)]
mod tests {
    use btrlog_store::Request;

    use super::super::context::with_context;
    use super::*;

    #[test]
    fn the_warm_up_takes_its_share_of_the_limit_and_is_not_measured() {
        with_context("cas", |context| {
            let (store, window) = (context.open().unwrap(), Window::start(context));
            let operation = |_| {
                store.execute(Request::get("k".into()))?;
                Ok(Duration::from_secs(if store.requests().gets <= 11 { 9 } else { 1 }))
            };
            window.repeat(1, operation).unwrap();
            let row = window.row();
            assert_eq!((store.requests().gets, window.lock().operations, row.cut_short), (41, 30, true));
            assert!(row.p99_us < 2e6, "{row:?}");
        });
    }
}
