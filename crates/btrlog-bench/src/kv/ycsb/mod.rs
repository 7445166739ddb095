//! YCSB's workloads and three plain ones, as closed loops on any [`Engine`].

mod data;
#[cfg(test)]
mod tests;
mod workload;

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde::Serialize;

pub use self::data::Data;
use self::workload::{Chooser, Operation, SCAN_LENGTH_MAX};
pub use self::workload::{Distribution, Workload};
use crate::kv::records::mix;
use crate::kv::{Engine, check_threads, wrong_data};
use crate::{Latencies, Result, check_stop, parallel, require};

/// Without commits, reading the clock would be a large part of an operation, so only one in this many is timed.
const READS_FOR_EACH_SAMPLE: u64 = 32;
const DURATION_MAX: Duration = Duration::from_secs(24 * 3600);

const WARMING_UP: u8 = 0;
const MEASURING: u8 = 1;
const DONE: u8 = 2;

#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub workload: Workload,
    pub threads: usize,
    pub warm_up: Duration,
    pub duration: Duration,
    pub seed: u64,
}

/// The figures for the operations that began within the duration. Latencies are `None` without a sample.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub workload: &'static str,
    pub distribution: &'static str,
    pub threads: usize,
    pub ops_per_s: f64,
    /// A scan counts as one read.
    pub reads: u64,
    pub read_p50_us: Option<f64>,
    pub read_p99_us: Option<f64>,
    pub read_p999_us: Option<f64>,
    pub commits: u64,
    pub commit_p50_us: Option<f64>,
    pub commit_p99_us: Option<f64>,
    pub commit_p999_us: Option<f64>,
    /// Attempts that were made again, within their commit's latency.
    pub conflicts: u64,
    /// The checkpoints and rounds of cleaning that ended within the duration.
    pub checkpoints: u64,
    /// The commits that overlapped one of those.
    pub commits_during: u64,
    pub during_p999_us: Option<f64>,
    pub commits_between: u64,
    pub between_p999_us: Option<f64>,
}

#[derive(Default)]
struct Counts {
    reads: u64,
    conflicts: u64,
    /// The read-modify-writes, with those of the warm-up.
    modifications: u32,
    read: Latencies,
    during: Latencies,
    between: Latencies,
}

impl Counts {
    /// Fails unless the records' counters have risen by one for each modification, which shows a lost update.
    fn check_sum(&self, added: u32) -> Result<()> {
        let committed = self.modifications;
        if added != committed {
            return Err(wrong_data(format_args!("{committed} transactions each added 1, and the sum rose by {added}")));
        }
        Ok(())
    }

    fn add(&mut self, other: &Counts) {
        self.reads += other.reads;
        self.conflicts += other.conflicts;
        self.modifications = self.modifications.wrapping_add(other.modifications);
        self.read.add(&other.read);
        self.during.add(&other.during);
        self.between.add(&other.between);
    }
}

impl Run {
    pub fn validate(&self) -> Result<()> {
        check_threads(self.threads)?;
        let is_valid = !self.duration.is_zero() && self.duration.max(self.warm_up) <= DURATION_MAX;
        require(is_valid, "--duration must be more than zero, and like --warm-up at most 24 hours")
    }

    pub fn on(&self, engine: &impl Engine, data: &Data, stop: &AtomicBool) -> Result<Report> {
        self.validate()?;
        let sum_before = self.counter_sum(engine, data, stop)?;
        let stage = AtomicU8::new(WARMING_UP);
        let shared = Mutex::new((Counts::default(), Duration::ZERO, 0));
        let lock = || shared.lock().unwrap_or_else(PoisonError::into_inner);
        parallel::on_threads(self.threads + 1, |thread| {
            if thread > 0 {
                let counts = self.work(engine, data, thread, &stage);
                stage.store(DONE, Ordering::Relaxed);
                lock().0.add(&counts?);
                return Ok(());
            }
            wait(self.warm_up, &stage, stop);
            let began = Instant::now();
            let phase = engine.checkpoint_phase();
            stage.fetch_max(MEASURING, Ordering::Relaxed);
            wait(self.duration, &stage, stop);
            stage.store(DONE, Ordering::Relaxed);
            let elapsed = began.elapsed();
            let checkpoints = engine.checkpoint_phase() / 2 - phase / 2;
            let mut shared = lock();
            shared.1 = elapsed;
            shared.2 = checkpoints;
            check_stop(stop)
        })?;
        let (counts, elapsed, checkpoints) = &*lock();
        counts.check_sum(self.counter_sum(engine, data, stop)?.wrapping_sub(sum_before))?;
        Ok(self.report(counts, *elapsed, *checkpoints))
    }

    /// The sum of all records' counters, if this workload adds to them.
    fn counter_sum(&self, engine: &impl Engine, data: &Data, stop: &AtomicBool) -> Result<u32> {
        match self.workload.write {
            Operation::ReadModifyWrite => data.tally(engine, stop).map(|(_, sum)| sum),
            _ => Ok(0),
        }
    }

    fn work(&self, engine: &impl Engine, data: &Data, thread: usize, stage: &AtomicU8) -> Result<Counts> {
        let workload = self.workload;
        let chooser = Chooser::new(workload.distribution, data.records.count);
        let random = Rng::with_seed(mix(mix(self.seed) ^ thread as u64));
        let mut client = Client { engine, data, random, value: data.records.blank_value() };
        let mut counts = Counts::default();
        loop {
            let is_measured = match stage.load(Ordering::Relaxed) {
                DONE => return Ok(counts),
                stage => stage == MEASURING,
            };
            let key = data::key(chooser.next(&mut client.random));
            if workload.writes() && client.random.u32(..100) < workload.write_percent {
                let phase = engine.checkpoint_phase();
                let began = Instant::now();
                let conflicts = client.perform(workload.write, key)?;
                let latency = began.elapsed();
                let is_modification = workload.write == Operation::ReadModifyWrite;
                counts.modifications = counts.modifications.wrapping_add(is_modification.into());
                if is_measured {
                    let is_during = phase % 2 == 1 || engine.checkpoint_phase() != phase;
                    if is_during { &mut counts.during } else { &mut counts.between }.record(latency);
                    counts.conflicts += conflicts;
                }
            } else {
                let is_timed = is_measured && (workload.writes() || counts.reads % READS_FOR_EACH_SAMPLE == 0);
                let began = is_timed.then(Instant::now);
                client.perform(workload.read, key)?;
                if let Some(began) = began {
                    counts.read.record(began.elapsed());
                }
                counts.reads += u64::from(is_measured);
            }
        }
    }

    fn report(&self, counts: &Counts, elapsed: Duration, checkpoints: u64) -> Report {
        let mut commit = counts.during.clone();
        commit.add(&counts.between);
        let at = |latencies: &Latencies, quantile| (latencies.count() > 0).then(|| latencies.quantile_us(quantile));
        Report {
            workload: self.workload.name,
            distribution: self.workload.distribution.name(),
            threads: self.threads,
            ops_per_s: ((counts.reads + commit.count()) as f64 / elapsed.as_secs_f64() * 10.0).round() / 10.0,
            reads: counts.reads,
            read_p50_us: at(&counts.read, 0.5),
            read_p99_us: at(&counts.read, 0.99),
            read_p999_us: at(&counts.read, 0.999),
            commits: commit.count(),
            commit_p50_us: at(&commit, 0.5),
            commit_p99_us: at(&commit, 0.99),
            commit_p999_us: at(&commit, 0.999),
            conflicts: counts.conflicts,
            checkpoints,
            commits_during: counts.during.count(),
            during_p999_us: at(&counts.during, 0.999),
            commits_between: counts.between.count(),
            between_p999_us: at(&counts.between, 0.999),
        }
    }
}

/// Ends early at a failure or a signal.
fn wait(duration: Duration, stage: &AtomicU8, stop: &AtomicBool) {
    let began = Instant::now();
    while began.elapsed() < duration && stage.load(Ordering::Relaxed) != DONE && !stop.load(Ordering::Relaxed) {
        std::thread::sleep(duration.saturating_sub(began.elapsed()).min(Duration::from_millis(50)));
    }
}

/// One thread's state.
struct Client<'a, E> {
    engine: &'a E,
    data: &'a Data,
    random: Rng,
    value: Vec<u8>,
}

impl<E: Engine> Client<'_, E> {
    /// Returns the number of conflicts.
    #[inline]
    fn perform(&mut self, operation: Operation, key: u64) -> Result<u64> {
        let Client { engine, data, random, value } = self;
        let (mut conflicts, mut is_sound) = (0, true);
        match operation {
            Operation::Read => is_sound = engine.read(&key.to_be_bytes(), |it| data.is_sound(key, it))? == Some(true),
            Operation::Scan => _ = data.scan(*engine, key, SCAN_LENGTH_MAX, |_| {})?,
            Operation::ShortScan => _ = data.scan(*engine, key, random.usize(1..=SCAN_LENGTH_MAX), |_| {})?,
            Operation::Update => engine.put(&data::fill(key, value, random), value)?,
            Operation::Insert => engine.put(&data::fill(data.new_key(key), value, random), value)?,
            Operation::ReadModifyWrite => {
                let mut change = |value: &mut [u8]| match data.is_sound(key, value) {
                    true => data::advance(key, value, random),
                    false => is_sound = false,
                };
                while !engine.modify(&key.to_be_bytes(), &mut change)? {
                    conflicts += 1;
                }
            }
        }
        if is_sound { Ok(conflicts) } else { Err(wrong_data(format_args!("key {key:#x} is missing or wrong"))) }
    }
}
