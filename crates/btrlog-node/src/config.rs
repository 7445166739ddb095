//! What a node is told at its start.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use btrlog_proto::format::name::check_label;
use btrlog_proto::limits::{JOURNAL_SIZES, THREADS_MAX};

use crate::{DriverKind, ErrorKind, Result, Settings};

const JOURNAL_SIZE_DEFAULT: u64 = 1 << 30;
/// Unless it is told otherwise, a node has no more threads than get this much each.
const REGION_SIZE_DEFAULT: u64 = 256 << 20;
const SPIN_MAX: Duration = Duration::from_secs(1);

/// The threads that a new journal of this size gets.
pub(crate) fn default_threads(journal_size: u64) -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from).min(THREADS_MAX);
    cores.min((journal_size / REGION_SIZE_DEFAULT) as usize).max(1)
}

#[derive(Clone, Debug)]
pub struct Config {
    pub store: String,
    pub dir: PathBuf,
    /// Port 0 picks a free one.
    pub listen: SocketAddr,
    /// Where others reach the node, if not at `listen`. Port 0 is the port that it listens on.
    pub advertise: Option<SocketAddr>,
    pub zone: Option<String>,
    /// The file with the cluster's secret. Without one, the node serves anybody in the clear.
    pub secret: Option<PathBuf>,
    /// Allows that beyond loopback.
    pub insecure: bool,
    /// A file or a block device. By default, a file in `dir`.
    pub journal: Option<PathBuf>,
    /// If it is unset, the journal keeps its size. Half of it bounds the records in memory, on a memory-only node too.
    pub journal_size: Option<u64>,
    /// The size of a new journal, if `journal_size` is unset.
    pub first_journal_size: u64,
    pub memory_only: bool,
    /// Each has a region of the journal. By default, as many as that has, and for a new one, one for each core.
    pub threads: Option<usize>,
    /// The port of the second thread; later threads take the next ones. By default, any that are free.
    pub thread_ports: Option<u16>,
    /// How long a thread goes on polling after an event, before it sleeps.
    pub spin: Duration,
    /// Keeps each thread on a core of its own.
    pub pin: bool,
    pub io: DriverKind,
    /// How long a node that is not registered yet waits for the store.
    pub timeout: Duration,
    /// Where to serve `/metrics`, `/healthz` and `/readyz` over HTTP. Port 0 picks a free one.
    pub metrics: Option<SocketAddr>,
    /// Counted by whoever prints the node's `tracing` events.
    pub dropped_log_lines: Arc<AtomicU64>,
    /// For tests: the process kills itself after this many writes of a resize.
    pub crash_in_resize: Option<u32>,
    pub settings: Settings,
}

impl Config {
    pub fn new(store: impl Into<String>, dir: impl Into<PathBuf>, listen: SocketAddr) -> Config {
        Config {
            store: store.into(),
            dir: dir.into(),
            listen,
            advertise: None,
            zone: None,
            secret: None,
            insecure: false,
            journal: None,
            journal_size: None,
            first_journal_size: JOURNAL_SIZE_DEFAULT,
            memory_only: false,
            threads: None,
            thread_ports: None,
            spin: Duration::ZERO,
            pin: false,
            io: DriverKind::Auto,
            timeout: Duration::from_secs(30),
            metrics: None,
            dropped_log_lines: Arc::default(),
            crash_in_resize: None,
            settings: Settings::default(),
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let zone = self.zone.as_deref().map_or(Ok(()), |zone| check_label("zone", zone));
        zone.map_err(|error| error.kind.because(format!("{error}; correct --zone")))?;
        let problem = if !JOURNAL_SIZES.contains(&self.journal_size()) {
            let least = JOURNAL_SIZES.start() >> 20;
            let most = JOURNAL_SIZES.end() >> 30;
            format!(
                "a journal of {} bytes is not possible: choose {least} MiB to {most} GiB as --journal-size",
                self.journal_size()
            )
        } else if self.threads.is_some_and(|count| !(1..=THREADS_MAX).contains(&count)) {
            format!("--threads must be from 1 to {THREADS_MAX}")
        } else if self.thread_ports == Some(0) {
            "--thread-ports must be above 0; without it, threads take any free ports".into()
        } else if self.spin > SPIN_MAX {
            "--spin is at most 1s".into()
        } else if self.memory_only && self.journal.is_some() {
            "a memory-only node has no journal: drop --journal or --memory-only".into()
        } else if self.is_exposed() && !self.insecure {
            format!(
                "anybody who reaches {} could read and fence every log: give --secret with a file from `btrlog key \
                 init`, or --insecure on a network that you trust",
                self.listen
            )
        } else if self.advertise.unwrap_or(self.listen).ip().is_unspecified() {
            format!(
                "clients cannot reach it at {}: say where they can with --advertise",
                self.advertise.unwrap_or(self.listen)
            )
        } else {
            return Ok(());
        };
        Err(ErrorKind::Invalid.because(problem))
    }

    pub(crate) fn is_exposed(&self) -> bool {
        self.secret.is_none() && !self.listen.ip().to_canonical().is_loopback()
    }

    pub(crate) fn journal_size(&self) -> u64 {
        self.journal_size.unwrap_or(self.first_journal_size)
    }

    /// The threads for a journal of this size. The `last` count outranks the cores, so that another machine changes
    /// nothing unasked.
    pub(crate) fn thread_count(&self, journal_size: u64, last: Option<usize>) -> Result<usize> {
        let last = last.filter(|&count| journal_size / count as u64 >= *JOURNAL_SIZES.start());
        let count = self.threads.or(last).unwrap_or_else(|| default_threads(journal_size));
        if journal_size / (count as u64) < *JOURNAL_SIZES.start() {
            let each = JOURNAL_SIZES.start() >> 20;
            let all = (count as u64 * JOURNAL_SIZES.start()) >> 20;
            return Err(ErrorKind::Invalid.because(format!(
                "each thread needs {each} MiB of the journal: lower --threads, or raise --journal-size to {all}MiB"
            )));
        }
        // Refused now, before a journal is written for them.
        self.cores_to_pin(count).map(|_| count)
    }

    /// None without `pin`, or if the machine has lost cores and nobody insists on this many threads.
    pub(crate) fn cores_to_pin(&self, count: usize) -> Result<Vec<usize>> {
        if !self.pin {
            return Ok(Vec::new());
        }
        let cores = btrlog_io::allowed_cores().map_err(crate::failed("its cores are unknown"))?;
        if cores.len() < count && self.threads.is_some() {
            return Err(ErrorKind::Invalid.because(format!(
                "{count} threads cannot be pinned to the {} cores that it may use; lower --threads, or drop --pin",
                cores.len()
            )));
        }
        Ok(if cores.len() < count { Vec::new() } else { cores })
    }

    /// The address to register, given the one that the socket got.
    pub(crate) fn address(&self, bound: SocketAddr) -> SocketAddr {
        let address = self.advertise.unwrap_or(bound);
        SocketAddr::new(address.ip().to_canonical(), if address.port() == 0 { bound.port() } else { address.port() })
    }
}
