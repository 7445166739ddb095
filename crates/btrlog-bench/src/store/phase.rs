//! The phases, and how much each may send.

use btrlog::Mode;
use btrlog_cost::Usage;
use btrlog_proto::runtime::Settings;

use super::StoreBench;
use super::logs::{PUTS_IN_FLIGHT, SATURATING_RATE};
use super::objects::WRITERS;

/// The allowances assume that no store answers sooner than in 2 ms. One that does gets shorter windows.
const ROUND_TRIPS_PER_S_MAX: f64 = 500.0;
/// The most that a chain's manifest or a slot takes, on average.
const COMMIT_SIZE_MAX: usize = 64 << 10;
/// The requests to set a phase up, and to check it and remove it afterwards.
const PHASE_REQUESTS: f64 = 200.0;
const LOG_REQUESTS: f64 = 40.0;
/// How many operations each worker may make beyond the limit: one under way, one to measure, and one under way then.
const OVERRUN: f64 = 3.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Phase {
    pub name: &'static str,
    pub(super) kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Objects { size: usize, read_name: &'static str },
    Swaps,
    Chain { shards: usize },
    Bucket,
    Open(Mode),
    Follow(Mode),
}

/// Phases that are compared run close together.
const ALL: [Phase; 13] = [
    Phase { name: "write-4k", kind: Kind::Objects { size: 4 << 10, read_name: "read-4k" } },
    Phase { name: "write-1m", kind: Kind::Objects { size: 1 << 20, read_name: "read-1m" } },
    Phase { name: "write-16m", kind: Kind::Objects { size: 16 << 20, read_name: "read-16m" } },
    Phase { name: "cas", kind: Kind::Swaps },
    Phase { name: "chain-1", kind: Kind::Chain { shards: 1 } },
    Phase { name: "chain-16", kind: Kind::Chain { shards: 16 } },
    Phase { name: "chain-32", kind: Kind::Chain { shards: 32 } },
    Phase { name: "chain-64", kind: Kind::Chain { shards: 64 } },
    Phase { name: "bucket-16", kind: Kind::Bucket },
    Phase { name: "open-chain", kind: Kind::Open(Mode::Chain) },
    Phase { name: "open-bucket", kind: Kind::Open(Mode::Bucket) },
    Phase { name: "follow-chain", kind: Kind::Follow(Mode::Chain) },
    Phase { name: "follow-bucket", kind: Kind::Follow(Mode::Bucket) },
];

impl Phase {
    /// Each of `names` is that of a row, or the part before its dash. None at all chooses every phase.
    pub fn choose(names: &[String]) -> crate::Result<Vec<Phase>> {
        for name in names {
            let known = ALL.iter().flat_map(Phase::row_names).collect::<Vec<_>>().join(", ");
            let problem = format!("there is no phase {name:?}: choose from {known}, or give the part before a dash");
            crate::require(ALL.iter().any(|phase| phase.answers_to(name)), problem)?;
        }
        let is_chosen = |phase: &Phase| names.is_empty() || names.iter().any(|name| phase.answers_to(name));
        Ok(ALL.into_iter().filter(is_chosen).collect())
    }

    pub fn row_names(&self) -> Vec<&'static str> {
        match self.kind {
            Kind::Objects { read_name, .. } => vec![self.name, read_name],
            _ => vec![self.name],
        }
    }

    fn answers_to(&self, name: &str) -> bool {
        let spellings = self.row_names().into_iter().flat_map(|row| [row, row.split('-').next().unwrap_or(row)]);
        spellings.into_iter().any(|spelling| spelling.eq_ignore_ascii_case(name.trim()))
    }

    /// How many writes it has in flight, and the size of one.
    fn shape(&self) -> (f64, f64) {
        let (workers, size) = match self.kind {
            Kind::Objects { size, .. } => (WRITERS, size),
            Kind::Chain { shards } => (shards, COMMIT_SIZE_MAX),
            Kind::Bucket | Kind::Open(Mode::Bucket) => (PUTS_IN_FLIGHT, COMMIT_SIZE_MAX),
            Kind::Swaps | Kind::Open(_) | Kind::Follow(_) => (1, COMMIT_SIZE_MAX),
        };
        (workers as f64, size as f64)
    }

    /// The load stops when it has sent this much of anything.
    pub(super) fn limit(&self, bench: &StoreBench) -> Usage {
        let (workers, size) = self.shape();
        let per_s = match self.kind {
            Kind::Bucket => SATURATING_RATE,
            // A record makes at most one commit. The rest is for chance and for housekeeping.
            Kind::Open(_) => 2.0 * bench.rate + 100.0,
            _ => workers * ROUND_TRIPS_PER_S_MAX,
        };
        let requests = per_s * (bench.warm_up + bench.duration).as_secs_f64();
        let requests = requests.min(bench.requests_max as f64).ceil();
        let bytes = (requests * size).min(bench.size_max as f64);
        let requests = if let Kind::Objects { .. } = self.kind { (bytes / size).ceil() } else { requests };
        Usage { puts: requests, gets: requests, bytes_put: bytes, bytes_got: bytes }
    }

    /// The limit, and what it takes to stop, to read back and to clean up.
    pub(super) fn bound(&self, bench: &StoreBench) -> Usage {
        let limit = self.limit(bench);
        let (workers, size) = self.shape();
        let logs = if let Kind::Chain { shards } = self.kind { shards as f64 } else { 1.0 };
        let fixed = PHASE_REQUESTS + LOG_REQUESTS * logs + OVERRUN * workers;
        // An open loop may fill its writer's window before the first commit, and again before it stops.
        let windows =
            if matches!(self.kind, Kind::Bucket | Kind::Open(_)) { 2 * Settings::default().window_size } else { 0 };
        let written = limit.bytes_put + windows as f64 + OVERRUN * workers * size + fixed * 4096.0;
        // A log's last records are folded and merged after the load.
        let copies = if let Kind::Objects { .. } = self.kind { 1.0 } else { 4.0 };
        Usage {
            // Listings take a request for 1,000 keys.
            puts: (1.02 * limit.puts + fixed).ceil(),
            gets: limit.gets + limit.puts + fixed,
            bytes_put: copies * written,
            bytes_got: limit.bytes_got + copies * written,
        }
    }
}
