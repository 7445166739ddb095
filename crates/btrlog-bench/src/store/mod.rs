//! The benchmark of a store itself. `docs/operating/store-bench.md` states the method.

mod context;
mod follow;
mod logs;
mod objects;
mod open_loop;
mod orphans;
mod phase;
mod plot;
mod report;
mod window;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use btrlog_cost::Usage;
use btrlog_proto::admin::CheckStore;
use btrlog_proto::runtime::LoadRegistry;
use btrlog_store::Store;
use context::{PhaseContext, usage};
use phase::Kind;
pub use phase::Phase;
pub use plot::runs_svg;
pub use report::{RUNS_MAX, Ratio, Row, Run, check_label};

use crate::append::check_duration;
use crate::{Error, Result, check_stop, require};

const WARM_UP_MAX: Duration = Duration::from_secs(3600);
const RATE_MAX: f64 = 100_000.0;
const REQUESTS_MAX: u64 = 10_000_000;
const SIZE_MAX: u64 = 1 << 40;
/// What a run sends for reaching and checking the store, and for removing the prefix.
const OVERHEAD: Usage = Usage { puts: 32.0, gets: 32.0, bytes_put: 4096.0, bytes_got: 4096.0 };

#[derive(Clone, Debug)]
pub struct StoreBench {
    pub store: String,
    pub phases: Vec<Phase>,
    pub warm_up: Duration,
    pub duration: Duration,
    /// Records a second in the open loops.
    pub rate: f64,
    /// A phase ends early once it has made this many requests of a class, or moved this many bytes one way.
    pub requests_max: u64,
    pub size_max: u64,
    pub timeout: Duration,
    /// Setting it skips to the clean-up.
    pub stop: Arc<AtomicBool>,
}

pub trait Observer: Sync {
    /// Shows what the run is doing, in place of the last such text.
    fn progress(&self, text: &str);
    fn measured(&self, row: &Row);
}

impl StoreBench {
    /// Checks the settings, and returns the most that a run sends. It does not open the store.
    pub fn bound(&self) -> Result<Usage> {
        check_duration(self.duration)?;
        require(self.warm_up <= WARM_UP_MAX, "--warm-up must be at most 1h")?;
        require((1.0..=RATE_MAX).contains(&self.rate), format!("--rate must be from 1 to {RATE_MAX} a second"))?;
        require(
            (1..=REQUESTS_MAX).contains(&self.requests_max),
            format!("--max-requests must be from 1 to {REQUESTS_MAX}"),
        )?;
        require((1..=SIZE_MAX).contains(&self.size_max), "--max-bytes must be above zero, and at most 1 TiB")?;
        Ok(self.phases.iter().fold(OVERHEAD, |sum, phase| sum + phase.bound(self)))
    }

    /// Works under a random prefix, which it empties however it ends. Returns the rows, and all that was sent.
    pub fn run(&self, observer: &dyn Observer) -> Result<(Vec<Row>, Usage)> {
        self.bound()?;
        let nonce = getrandom::u64().map_err(|error| Error::other(format!("no randomness: {error}")))?;
        let root = Store::open(&self.store)?;
        let prefix = format!("bench-{nonce:016x}/");
        let url = format!("{}/{prefix}", root.url());
        observer.progress("reaching the store");
        // Wrong settings show here, with nothing written that would have to be removed.
        let scratch = Store::open(&url)?;
        if !root.is_directory() {
            scratch.run(LoadRegistry::default(), self.timeout)?;
        }
        let outcome = self.run_phases(&scratch, observer);
        observer.progress("cleaning up");
        match (outcome, root.purge(&prefix, self.timeout)) {
            (Ok((rows, sent)), Ok(())) => Ok((rows, sent + usage(root.requests()) + usage(scratch.requests()))),
            (Err(error), Ok(())) => Err(error),
            (outcome, Err(cause)) => {
                let first = outcome.err().unwrap_or(cause.into());
                Err(Error::new(
                    first.kind,
                    format!("{first}; keys may be left below {url}, and can be removed by hand"),
                ))
            }
        }
    }

    fn run_phases(&self, scratch: &Store, observer: &dyn Observer) -> Result<(Vec<Row>, Usage)> {
        if !scratch.is_directory() {
            scratch.run(CheckStore::new("check/"), self.timeout)?;
        }
        let mut rows = Vec::new();
        let mut sent = Usage::default();
        for &phase in &self.phases {
            check_stop(&self.stop)?;
            let context = PhaseContext::new(self, phase, scratch.url(), observer);
            context.progress("preparing");
            let measured = match phase.kind {
                Kind::Objects { size, read_name } => objects::write_and_read(&context, size, read_name)?.into(),
                Kind::Swaps => vec![objects::swap(&context)?],
                Kind::Chain { shards } => vec![logs::chain(&context, shards)?],
                Kind::Bucket => vec![logs::bucket(&context)?],
                Kind::Open(mode) => vec![logs::open(&context, mode)?],
                Kind::Follow(mode) => vec![follow::run(&context, mode)?],
            };
            measured.iter().for_each(|row| observer.measured(row));
            rows.extend(measured);
            // Now, so that the store never holds more than one phase's bytes.
            context.progress("cleaning up");
            scratch.purge(&format!("{}/", phase.name), self.timeout)?;
            sent = sent + context.sent();
        }
        Ok((rows, sent))
    }
}
