//! How long after a commit's return a replica in another process can read it.
//!
//! The primary tells the replica of some commits through a pipe, with the time of their return. The pipe's own delay
//! can only make a lag longer.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{ChildStdin, ChildStdout, Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use btrlog::blocking::Log;
use btrlog::{ErrorKind, Lsn, Mode};
use btrlog_kv::{Db, Options};
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::records::randomize;
use super::{Records, ScratchDirectory, check_threads, wrong_data};
use crate::append::check_duration;
use crate::arrivals::Arrivals;
use crate::{Error, Latencies, Result, Setup, check_stop, parallel, with_log};

const KEYS: u64 = 100_000;
const RECORD_SIZE: usize = 128;
/// One commit in this many is timed, so that the timing takes little of the machine.
const PROBE_INTERVAL: u64 = 8;
const LEASE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct LagWorkload {
    /// Each commits one row at a time.
    pub threads: usize,
    /// Of the closed loop that finds the peak, and then of the measurement.
    pub duration: Duration,
    /// Where both processes make their scratch directories.
    pub directory: PathBuf,
}

#[derive(Debug)]
pub struct LagReport {
    pub mode: Mode,
    /// Commits a second in a closed loop, with the replica following.
    pub peak_per_s: f64,
    /// What the primary achieved when it was offered half of that.
    pub ops_per_s: f64,
    pub lags: Latencies,
}

/// A commit that has returned. Each key has one thread, whose versions rise.
#[derive(Deserialize, Serialize)]
struct Probe {
    position: Lsn,
    key: u64,
    version: u64,
    returned_at: SystemTime,
}

fn broken(error: impl std::fmt::Display) -> Error {
    Error::other(format!("the primary and the replica's process have lost touch: {error}"))
}

struct Primary<'a> {
    workload: &'a LagWorkload,
    setup: &'a Setup,
    db: &'a Db,
    probes: Mutex<ChildStdin>,
    versions: AtomicU64,
}

impl Primary<'_> {
    fn commit(&self, key: u64, value: &mut [u8], is_timed: bool) -> Result<()> {
        let version = self.versions.fetch_add(1, Relaxed);
        value[..8].copy_from_slice(&version.to_be_bytes());
        self.db.put(key.to_be_bytes(), value)?;
        if is_timed {
            let returned_at = SystemTime::now();
            let probe = Probe { position: self.db.position()?, key, version, returned_at };
            let line = serde_json::to_string(&probe).map_err(broken)? + "\n";
            self.probes.lock().map_err(broken)?.write_all(line.as_bytes()).map_err(broken)?;
        }
        Ok(())
    }

    /// Runs a closed loop, or offers `rate` commits a second and times some. Returns the commits a second.
    fn load(&self, records: Records, rate: Option<f64>) -> Result<f64> {
        let (threads, start, before) = (self.workload.threads as u64, Instant::now(), self.versions.load(Relaxed));
        let end = start + self.workload.duration;
        parallel::on_threads(self.workload.threads, |number| {
            let (mut random, mut value) = (Rng::with_seed(number as u64), records.blank_value());
            let mut arrivals = rate.map(|rate| Arrivals::new(number as u64, rate / threads as f64, 1, start));
            for count in 0u64.. {
                if let Some(arrivals) = &mut arrivals {
                    thread::sleep(arrivals.next_at().min(end).saturating_duration_since(Instant::now()));
                    arrivals.take_due(Instant::now());
                }
                check_stop(&self.setup.stop)?;
                // Each thread commits at least once, so that even the shortest run has a figure.
                if count > 0 && Instant::now() >= end {
                    break;
                }
                randomize(&mut value, &mut random);
                let key = random.u64(..KEYS / threads) * threads + number as u64;
                self.commit(key, &mut value, rate.is_some() && count % PROBE_INTERVAL == 0)?;
            }
            Ok(())
        })?;
        Ok((self.versions.load(Relaxed) - before) as f64 / start.elapsed().as_secs_f64())
    }

    /// Consumes the pipe, whose end tells the replica to exit.
    fn measure(self, records: Records, mode: Mode, answers: ChildStdout, on_start: impl FnOnce()) -> Result<LagReport> {
        let mut answers = BufReader::new(answers)
            .lines()
            .map(|line| Ok::<_, Error>(Duration::from_nanos(line.map_err(broken)?.parse().map_err(broken)?)));
        let mut await_replica = || {
            self.commit(KEYS, &mut records.blank_value(), true)?;
            answers.next().unwrap_or_else(|| Err(broken("it has ended")))
        };
        await_replica()?;
        let peak_per_s = self.load(records, None)?;
        await_replica()?;
        on_start();
        thread::scope(|scope| {
            let collector = scope.spawn(|| {
                let mut lags = Latencies::default();
                answers.try_for_each(|lag| lag.map(|lag| lags.record(lag))).map(|()| lags)
            });
            let ops_per_s = self.load(records, Some(peak_per_s / 2.0));
            drop(self);
            let lags = collector.join().expect("it only parses lines")?;
            Ok(LagReport { mode, peak_per_s, ops_per_s: ops_per_s?, lags })
        })
    }
}

impl LagWorkload {
    /// `replica` makes the command of a process that calls [`follow`](Self::follow) for the log of that name.
    pub fn run(
        &self,
        setup: &Setup,
        replica: impl FnOnce(&str) -> Command,
        on_start: impl FnOnce(),
    ) -> Result<LagReport> {
        check_threads(self.threads)?;
        check_duration(self.duration)?;
        let records = Records::new(KEYS, RECORD_SIZE)?;
        let directory = ScratchDirectory::new(&self.directory, records)?;
        with_log(setup, |log| {
            let (mode, db) = (log.info()?.mode, options(log).open(directory.path())?);
            let mut child = replica(log.name()).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().map_err(broken)?;
            let (probes, answers) = child.stdin.take().zip(child.stdout.take()).expect("both were piped");
            let primary =
                Primary { workload: self, setup, db: &db, probes: Mutex::new(probes), versions: AtomicU64::new(0) };
            let report = primary.measure(records, mode, answers, on_start);
            let status = child.wait().map_err(broken)?;
            check_stop(&setup.stop)?;
            if !status.success() {
                return Err(Error::other(format!("the replica has failed ({status}): see above")));
            }
            db.close()?;
            report
        })
    }

    /// The replica's side. It answers each probe with its lag in nanoseconds, until they end.
    pub fn follow(&self, setup: &Setup, name: &str, probes: impl BufRead, mut answers: impl Write) -> Result<()> {
        let directory = ScratchDirectory::new(&self.directory, Records::new(KEYS, RECORD_SIZE)?)?;
        let db = options(&setup.connect()?.log(name)?).open_replica(directory.path())?;
        for line in probes.lines() {
            let probe: Probe = serde_json::from_str(&line.map_err(broken)?).map_err(broken)?;
            if !db.wait_for(probe.position, setup.timeout)? {
                let message = format!("the replica has not caught up in {:?}: see `btrlog status`", setup.timeout);
                return Err(Error::new(ErrorKind::Unavailable, message));
            }
            let value = db.get(probe.key.to_be_bytes())?;
            let lag = probe.returned_at.elapsed().map_err(|_| Error::other("the clock was set back: run it again"))?;
            if value.and_then(|value| value.first_chunk().copied()).map(u64::from_be_bytes) < Some(probe.version) {
                return Err(wrong_data(format!("the replica lacks a commit up to position {}", probe.position)));
            }
            writeln!(answers, "{}", lag.as_nanos()).and_then(|()| answers.flush()).map_err(broken)?;
        }
        Ok(db.close()?)
    }
}

fn options(log: &Log) -> Options {
    Options::default().log(log.clone()).lease(LEASE)
}
