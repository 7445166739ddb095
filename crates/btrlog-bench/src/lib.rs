//! Workloads, statistics and plots for btrlog. **Internal: this crate has no stable API.**

mod append;
mod arrivals;
mod cold;
mod digest;
mod idle;
pub mod kv;
mod latency;
mod parallel;
mod payload;
mod plot;
mod rows;
mod scan;
mod scratch;
pub mod store;
mod takeover;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub use append::{AppendReport, AppendWorkload, Callers, Interval, Measurement, Sweep};
use btrlog::blocking::Client;
use btrlog::{ClientOptions, ErrorKind, LogOptions};
pub use cold::{ColdCosts, Fetched};
pub use idle::{IdleReport, IdleWorkload};
pub use latency::Latencies;
pub use payload::{Payload, Payloads};
pub use plot::{LineChart, bars_svg, figure, latency_svg, sweep_svg};
pub use scan::{ScanReport, ScanWorkload};
pub use scratch::with_log;
pub use takeover::{TakeoverReport, TakeoverWorkload};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What every workload runs against.
#[derive(Clone, Debug)]
pub struct Setup {
    pub store: String,
    pub client_options: ClientOptions,
    pub log_options: LogOptions,
    /// The timeout of `client_options` again, for waits that the client does not time.
    pub timeout: Duration,
    /// Setting it skips to the deletion of the logs.
    pub stop: Arc<AtomicBool>,
}

impl Setup {
    fn connect(&self) -> Result<Client> {
        Ok(Client::connect_with(&self.store, self.client_options.clone())?)
    }
}

fn check_stop(stop: &AtomicBool) -> Result<()> {
    if stop.load(Ordering::Relaxed) {
        Err(Error::other("interrupted before the benchmark had finished"))
    } else {
        Ok(())
    }
}

/// Refuses a workload's settings.
fn require(is_valid: bool, problem: impl Into<String>) -> Result<()> {
    if is_valid { Ok(()) } else { Err(Error::new(ErrorKind::Invalid, problem)) }
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Error {
        Error { kind, message: message.into() }
    }

    pub fn other(message: impl Into<String>) -> Error {
        Error::new(ErrorKind::Other, message)
    }
}

impl From<btrlog::Error> for Error {
    fn from(error: btrlog::Error) -> Error {
        Error::new(error.kind(), error.to_string())
    }
}

impl From<btrlog_kv::Error> for Error {
    fn from(error: btrlog_kv::Error) -> Error {
        Error::new(btrlog_kv::internal::nearest_kind(error.kind()), error.to_string())
    }
}

impl From<btrlog_proto::Error> for Error {
    fn from(error: btrlog_proto::Error) -> Error {
        btrlog::internal::error(error).into()
    }
}

impl From<btrlog_store::Failure> for Error {
    fn from(failure: btrlog_store::Failure) -> Error {
        btrlog_proto::Error::from(failure).into()
    }
}
