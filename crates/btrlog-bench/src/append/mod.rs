//! The append benchmark: its settings, and the steps of a run.

mod callers;
mod load;
mod meter;
mod outstanding;
mod sweep;

use std::time::Duration;

use btrlog::blocking::Client;
use btrlog::{ClientOptions, Mode, RECORD_SIZE_MAX};
pub use callers::Callers;
pub use meter::{Interval, Measurement};
pub use sweep::Sweep;

use crate::scratch::{Scratch, check_log_count};
use crate::{Payload, Result, Setup, require};

const THREADS_MAX: usize = 10_000;
const TASKS_MAX: usize = 100_000;

const IN_FLIGHT_MAX: usize = 1 << 20;
const OPEN_LOOP_IN_FLIGHT: usize = 4096;
const RATE_MAX: f64 = 10_000_000.0;
const DURATION_MAX: Duration = Duration::from_secs(86_400);
const INTERVAL_MIN: Duration = Duration::from_millis(10);
const INTERVALS_MAX: u32 = 100_000;
const OUTSTANDING_SIZE_MAX: usize = 1 << 30;
/// This is more than a writer spends on a record besides its data.
const RECORD_OVERHEAD: usize = 64;
const WINDOW_SIZE_MIN: usize = 16 << 20;

#[derive(Clone, Debug)]
pub struct AppendWorkload {
    pub logs: usize,
    /// The records in flight for each log. A closed loop keeps this many outstanding, and an open one sheds arrivals
    /// beyond it.
    pub in_flight: Option<usize>,
    /// Arrivals a second, for all logs together. Without it, the loop is closed.
    pub rate: Option<f64>,
    /// The callers are dealt out to the logs. Without them, one thread keeps all records in flight.
    pub callers: Option<Callers>,
    pub seed: u64,
    pub payload: Payload,
    /// How long it measures, after the warm-up.
    pub duration: Duration,
    pub interval: Option<Duration>,
}

#[derive(Debug)]
pub struct AppendReport {
    pub mode: Mode,
    pub measurement: Measurement,
    /// The first log's epoch when the measurement ended. It is above 1 if the log's nodes changed.
    pub epoch: u64,
    /// All acknowledged records, with those of the warm-up and those that were in flight at the end.
    pub acked: u64,
    pub verified: u64,
}

pub(crate) fn check_record_size(size: usize) -> Result<()> {
    require(size <= RECORD_SIZE_MAX, "a record has at most 8 MiB: lower --size")
}

pub(crate) fn check_duration(duration: Duration) -> Result<()> {
    require(!duration.is_zero() && duration <= DURATION_MAX, "--duration must be above zero, and at most 24h")
}

impl AppendWorkload {
    pub fn in_flight(&self) -> usize {
        if let Some(callers) = self.callers {
            return callers.count().div_ceil(self.logs.max(1));
        }
        let fitting = OUTSTANDING_SIZE_MAX / self.logs.max(1) / self.payload.size().saturating_add(RECORD_OVERHEAD);
        self.in_flight.unwrap_or(if self.rate.is_some() { fitting.clamp(1, OPEN_LOOP_IN_FLIGHT) } else { 1 })
    }

    /// Checks the workload, and makes a client that suits it.
    pub fn connect(&self, setup: &Setup) -> Result<Client> {
        self.check()?;
        Ok(Client::connect_with(&setup.store, self.client_options(setup))?)
    }

    fn client_options(&self, setup: &Setup) -> ClientOptions {
        // The window is large enough that `in_flight` is the only bound.
        setup.client_options.clone().window_size(self.window_size().max(WINDOW_SIZE_MIN))
    }

    /// Creates logs, measures, reads them back and deletes them. Calls `on_start` at the end of the warm-up.
    pub fn run(&self, setup: &Setup, client: &Client, on_start: impl FnOnce()) -> Result<AppendReport> {
        self.check()?;
        self.payload.prepare();
        let opens = !matches!(self.callers, Some(Callers::Tasks(_)));
        Scratch::with_logs(setup, client, self.logs, opens, |scratch| {
            let mode = scratch.mode()?;
            let (measurement, digests) = match self.callers {
                None => (load::measure(self, setup, scratch, mode, on_start)?, Vec::new()),
                Some(Callers::Threads(count)) => callers::on_threads(self, setup, count, &scratch.writers, on_start)?,
                Some(Callers::Tasks(count)) => callers::on_tasks(self, setup, count, &scratch.logs, on_start)?,
            };
            let epoch = scratch.logs[0].info()?.epoch;
            let (acked, verified) = match self.callers {
                None => scratch.close_and_verify(self.payload, &setup.stop)?,
                Some(_) => scratch.close_and_compare(&digests, &setup.stop)?,
            };
            Ok(AppendReport { mode, measurement, epoch, acked, verified })
        })
    }

    fn window_size(&self) -> usize {
        self.in_flight().saturating_mul(self.payload.size() + RECORD_OVERHEAD)
    }

    fn check(&self) -> Result<()> {
        check_log_count(self.logs)?;
        check_record_size(self.payload.size())?;
        check_duration(self.duration)?;
        if let Some(callers) = self.callers {
            let (flag, most) = match callers {
                Callers::Threads(_) => ("--threads", THREADS_MAX),
                Callers::Tasks(_) => ("--tasks", TASKS_MAX),
            };
            let problem = format!("{flag} must be at least --logs, and from 1 to {most}");
            require((self.logs..=most).contains(&callers.count()), problem)?;
        }
        require(
            (1..=IN_FLIGHT_MAX).contains(&self.in_flight()),
            format!("--in-flight must be from 1 to {IN_FLIGHT_MAX}"),
        )?;
        require(
            self.rate.is_none_or(|rate| (1.0..=RATE_MAX).contains(&rate)),
            format!("a rate must be from 1 to {RATE_MAX} appends a second"),
        )?;
        let shortest = INTERVAL_MIN.max(self.duration / INTERVALS_MAX);
        require(
            self.interval.is_none_or(|interval| (shortest..=self.duration).contains(&interval)),
            format!("--interval must be at least {shortest:?}, and no longer than --duration"),
        )?;
        require(
            self.window_size().saturating_mul(self.logs) <= OUTSTANDING_SIZE_MAX,
            "more than 1 GiB would be in flight: lower --logs, --in-flight or --size",
        )
    }
}
