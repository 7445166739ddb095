//! The gates that an object store must pass to hold logs, the [`doctor`] and the [`inspect`]or of files.
//! **Internal: this crate has no stable API.**
//!
//! A gate can show that a store is unsafe, never that it is safe. `docs/operating/stores.md` says what each one does.

pub mod doctor;
pub mod inspect;

mod followers;
mod notes;
mod orphans;
mod probe;
mod race;
mod scratch_log;
mod sequential;
mod takeover;
mod visibility;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use btrlog::{Error, Result};
use btrlog_proto::ErrorKind;
use btrlog_proto::format::keys;
use btrlog_store::{Failure, FailureKind, Request, Store};
use probe::Probe;
use race::{RaceKind, Races};

pub const ROUNDS_MAX: usize = 100_000;

#[derive(Clone, Debug)]
pub struct Check {
    pub store: String,
    /// The rounds that each race gate runs.
    pub rounds: usize,
    /// After this long, a race gate starts no further round.
    pub race_time: Duration,
    /// How long to wait for the store without progress.
    pub timeout: Duration,
    /// Setting it skips to the clean-up.
    pub stop: Arc<AtomicBool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Pass,
    Fail,
    /// The gate saw nothing wrong, but ran out of time. That is no pass.
    Incomplete,
    /// Not run, because an earlier gate has failed.
    Skipped,
    /// Not a gate: something in which stores differ, and which btrlog copes with.
    Note,
}

#[derive(Clone, Debug)]
pub struct Finding {
    pub name: &'static str,
    pub status: Status,
    pub detail: String,
    pub time: Duration,
}

pub trait Observer {
    /// The gate `name` has done this many of its `total` steps.
    fn progress(&mut self, name: &str, done: usize, total: usize);
    fn found(&mut self, finding: &Finding);
    /// The scratch prefix could not be emptied.
    fn left_over(&mut self, url: &str, cause: &Failure);
}

/// Why a gate did not pass.
#[derive(Debug)]
enum GateError {
    Violation(String),
    OutOfTime(String),
    /// It says nothing about the store's correctness, and ends the whole check.
    Abort(Error),
}

/// A gate's evidence for a pass, or the reason why there is none.
type GateResult<T = String> = std::result::Result<T, GateError>;

impl GateError {
    fn abort(kind: ErrorKind, message: impl Into<String>) -> GateError {
        GateError::Abort(btrlog::internal::error(kind.because(message)))
    }
}

impl From<Failure> for GateError {
    fn from(failure: Failure) -> GateError {
        match failure.kind {
            // The settings are known to work by now, so the store has refused a feature.
            FailureKind::Invalid | FailureKind::Broken => GateError::Violation(failure.message),
            _ => GateError::Abort(btrlog::internal::error(failure.into())),
        }
    }
}

impl From<Error> for GateError {
    fn from(error: Error) -> GateError {
        match error.kind() {
            btrlog::ErrorKind::Unavailable | btrlog::ErrorKind::Unauthorized => GateError::Abort(error),
            _ => GateError::Violation(error.to_string()),
        }
    }
}

fn require(holds: bool, violation: impl Into<String>) -> GateResult<()> {
    if holds { Ok(()) } else { Err(GateError::Violation(violation.into())) }
}

struct Recorder<'a> {
    observer: &'a mut dyn Observer,
    findings: Vec<Finding>,
}

impl Recorder<'_> {
    fn gate(
        &mut self,
        name: &'static str,
        work: impl FnOnce(&mut dyn FnMut(usize, usize)) -> GateResult,
    ) -> Result<()> {
        self.record(name, Status::Pass, Status::Fail, work)
    }

    /// A gate on logs, which cannot be expected to work on a store that has failed one already.
    fn log_gate(&mut self, name: &'static str, work: impl FnOnce() -> GateResult) -> Result<()> {
        match self.findings.iter().any(|finding| finding.status == Status::Fail) {
            true => self.record(name, Status::Skipped, Status::Skipped, |_| Ok("an earlier gate has failed".into())),
            false => self.gate(name, |_| work()),
        }
    }

    fn note(&mut self, name: &'static str, work: impl FnOnce() -> GateResult) -> Result<()> {
        self.record(name, Status::Note, Status::Note, |_| work())
    }

    fn record(
        &mut self,
        name: &'static str,
        good: Status,
        bad: Status,
        work: impl FnOnce(&mut dyn FnMut(usize, usize)) -> GateResult,
    ) -> Result<()> {
        let began = Instant::now();
        self.observer.progress(name, 0, 1);
        let (status, detail) = match work(&mut |done, total| self.observer.progress(name, done, total)) {
            Ok(evidence) => (good, evidence),
            Err(GateError::Violation(violation)) => (bad, violation),
            Err(GateError::OutOfTime(detail)) => (Status::Incomplete, detail),
            Err(GateError::Abort(error)) => return Err(error),
        };
        let finding = Finding { name, status, detail, time: began.elapsed() };
        self.observer.found(&finding);
        self.findings.push(finding);
        Ok(())
    }
}

impl Check {
    /// Works under a random prefix, which it empties however it ends. A gate that fails is a finding; an error means
    /// that the store could not be judged.
    pub fn run(&self, observer: &mut dyn Observer) -> Result<Vec<Finding>> {
        let error = |kind: ErrorKind, message: String| btrlog::internal::error(kind.because(message));
        if !(1..=ROUNDS_MAX).contains(&self.rounds) {
            return Err(error(ErrorKind::Invalid, format!("--rounds must be from 1 to {ROUNDS_MAX}")));
        }
        let open = |url: &str| Store::open(url).map_err(|failure| btrlog::internal::error(failure.into()));
        let nonce = getrandom::u64().map_err(|cause| error(ErrorKind::Other, format!("no randomness: {cause}")))?;
        let root = open(&self.store)?;
        let prefix = format!("{}{nonce:016x}/", keys::CHECKS);
        let probe = Probe::new(open(&format!("{}/{prefix}", root.url()))?, self);
        let mut recorder = Recorder { observer, findings: Vec::new() };
        let outcome = reach(&probe).and_then(|()| self.examine(&probe, &mut recorder));
        if root.is_directory() || probe.store.requests().puts > 0 {
            recorder.observer.progress("clean-up", 0, 1);
            probe.await_abandoned();
            if let Err(cause) = root.purge(&prefix, self.timeout) {
                recorder.observer.left_over(probe.store.url(), &cause);
            }
        }
        outcome.map(|()| recorder.findings)
    }

    fn examine(&self, probe: &Probe, recorder: &mut Recorder<'_>) -> Result<()> {
        recorder.gate("create-only", |_| sequential::create_only(probe))?;
        recorder.gate("compare-and-swap", |_| sequential::compare_and_swap(probe))?;
        recorder.gate("read-after-write", |_| visibility::read_after_write(probe))?;
        recorder.gate("list-after-write", |_| visibility::list_after_write(probe))?;
        let mut races = Races::new(probe, self);
        recorder.gate("create-race", |progress| races.run(RaceKind::Create, progress))?;
        recorder.gate("swap-race", |progress| races.run(RaceKind::Swap, progress))?;

        let mut logs = Vec::new();
        recorder.log_gate("payloads", || scratch_log::payloads(probe, &mut logs))?;
        recorder.log_gate("followers", || followers::converge(probe, &mut logs))?;
        recorder.log_gate("stale-writer", || takeover::stale_writer(probe, &mut logs))?;
        recorder.log_gate("no-orphans", || orphans::none_left(probe, &logs))?;
        drop(logs);

        recorder.note("swap-of-missing-key", || notes::swap_of_missing_key(probe))?;
        recorder.note("a-b-a", || notes::a_b_a(probe))?;
        recorder.note("not-modified", || notes::not_modified(probe))?;
        recorder.note("list-order", || notes::list_order(probe))?;
        recorder.note("race-latency", || Ok(races.latencies()))
    }
}

/// Tells wrong settings from a wrong store, before anything is written.
fn reach(probe: &Probe) -> Result<()> {
    match probe.ask(Request::List { prefix: "reach/".into(), after: None, limit: 1 }) {
        Ok(_) => Ok(()),
        Err(GateError::Abort(error)) => Err(error),
        Err(GateError::Violation(cause) | GateError::OutOfTime(cause)) => {
            Err(btrlog::internal::error(ErrorKind::Other.because(cause)))
        }
    }
}
