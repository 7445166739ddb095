//! The gates that an object store must pass to hold logs, the [`doctor`] and the [`inspect`]or of files.
//! **Internal: this crate has no stable API.**
//!
//! A gate can show that a store is unsafe, never that it is safe. `docs/stores.md` says what each one does.

pub mod doctor;
pub mod inspect;

mod followers;
mod habits;
mod orphans;
mod probe;
mod race;
mod sequential;
mod takeover;
mod trial;
mod visibility;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use btrlog::{Error, Result};
use btrlog_proto::ErrorKind;
use btrlog_proto::format::keys;
use btrlog_store::{Failure, FailureKind, Request, Store};
use probe::Probe;
use race::{Contest, Races};

pub const ROUNDS_MAX: usize = 100_000;

#[derive(Clone, Debug)]
pub struct Check {
    pub store: String,
    /// Of each race gate.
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
enum Halt {
    Violation(String),
    OutOfTime(String),
    /// It says nothing about the store's correctness, and ends the whole check.
    Abort(Error),
}

/// A gate's evidence for a pass, or the reason why there is none.
type Verdict<T = String> = std::result::Result<T, Halt>;

impl Halt {
    fn abort(kind: ErrorKind, message: impl Into<String>) -> Halt {
        Halt::Abort(btrlog::internal::error(kind.because(message)))
    }
}

impl From<Failure> for Halt {
    fn from(failure: Failure) -> Halt {
        match failure.kind {
            // The settings are known to work by now, so the store has refused a feature.
            FailureKind::Invalid | FailureKind::Broken => Halt::Violation(failure.message),
            _ => Halt::Abort(btrlog::internal::error(failure.into())),
        }
    }
}

impl From<Error> for Halt {
    fn from(error: Error) -> Halt {
        match error.kind() {
            btrlog::ErrorKind::Unavailable | btrlog::ErrorKind::Unauthorized => Halt::Abort(error),
            _ => Halt::Violation(error.to_string()),
        }
    }
}

fn require(holds: bool, violation: impl Into<String>) -> Verdict<()> {
    if holds { Ok(()) } else { Err(Halt::Violation(violation.into())) }
}

struct Recorder<'a> {
    observer: &'a mut dyn Observer,
    findings: Vec<Finding>,
}

impl Recorder<'_> {
    fn gate(&mut self, name: &'static str, work: impl FnOnce(&mut dyn FnMut(usize, usize)) -> Verdict) -> Result<()> {
        self.record(name, Status::Pass, Status::Fail, work)
    }

    /// A gate on logs, which cannot be expected to work on a store that has failed one already.
    fn log_gate(&mut self, name: &'static str, work: impl FnOnce() -> Verdict) -> Result<()> {
        match self.findings.iter().any(|finding| finding.status == Status::Fail) {
            true => self.record(name, Status::Skipped, Status::Skipped, |_| Ok("an earlier gate has failed".into())),
            false => self.gate(name, |_| work()),
        }
    }

    fn note(&mut self, name: &'static str, work: impl FnOnce() -> Verdict) -> Result<()> {
        self.record(name, Status::Note, Status::Note, |_| work())
    }

    fn record(
        &mut self,
        name: &'static str,
        good: Status,
        bad: Status,
        work: impl FnOnce(&mut dyn FnMut(usize, usize)) -> Verdict,
    ) -> Result<()> {
        let began = Instant::now();
        self.observer.progress(name, 0, 1);
        let (status, detail) = match work(&mut |done, total| self.observer.progress(name, done, total)) {
            Ok(evidence) => (good, evidence),
            Err(Halt::Violation(violation)) => (bad, violation),
            Err(Halt::OutOfTime(detail)) => (Status::Incomplete, detail),
            Err(Halt::Abort(error)) => return Err(error),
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
        let (root, prefix) = (open(&self.store)?, format!("{}{nonce:016x}/", keys::CHECKS));
        let probe = Probe::new(open(&format!("{}/{prefix}", root.url()))?, self);
        let mut recorder = Recorder { observer, findings: Vec::new() };
        let outcome = reach(&probe).and_then(|()| self.examine(&probe, &mut recorder));
        if root.is_directory() || probe.store.requests().puts > 0 {
            recorder.observer.progress("clean-up", 0, 1);
            probe.await_stragglers();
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
        recorder.gate("create-race", |progress| races.run(Contest::Create, progress))?;
        recorder.gate("swap-race", |progress| races.run(Contest::Swap, progress))?;

        let mut trials = Vec::new();
        recorder.log_gate("payloads", || trial::payloads(probe, &mut trials))?;
        recorder.log_gate("followers", || followers::converge(probe, &mut trials))?;
        recorder.log_gate("stale-writer", || takeover::stale_writer(probe, &mut trials))?;
        recorder.log_gate("no-orphans", || orphans::none_left(probe, &trials))?;
        drop(trials);

        recorder.note("swap-of-missing-key", || habits::swap_of_missing_key(probe))?;
        recorder.note("a-b-a", || habits::a_b_a(probe))?;
        recorder.note("not-modified", || habits::not_modified(probe))?;
        recorder.note("list-order", || habits::list_order(probe))?;
        recorder.note("race-latency", || Ok(races.latencies()))
    }
}

/// Tells wrong settings from a wrong store, before anything is written.
fn reach(probe: &Probe) -> Result<()> {
    match probe.ask(Request::List { prefix: "reach/".into(), after: None, limit: 1 }) {
        Ok(_) => Ok(()),
        Err(Halt::Abort(error)) => Err(error),
        Err(Halt::Violation(cause) | Halt::OutOfTime(cause)) => {
            Err(btrlog::internal::error(ErrorKind::Other.because(cause)))
        }
    }
}
