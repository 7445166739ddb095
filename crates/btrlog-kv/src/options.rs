//! The settings of a database, and their checks.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use btrlog::WriterOptions;
use btrlog::blocking::Log;

use crate::disk::Disk;
use crate::start::Start;
use crate::{ErrorKind, Result};

const LEASES: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(3600);
const RETAIN_MAX: Duration = Duration::from_secs(3650 * 86_400);

/// How pages are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// Compressed and side by side, for any disk. Deleted data gives its space back by itself.
    #[default]
    Packed,
    /// At fixed places that are mostly zeros, as in the B⁻-tree paper. It is for a drive that compresses, and on any
    /// other takes five times the space.
    Sparse,
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Layout::Packed { "packed" } else { "sparse" })
    }
}

/// How the sparse layout writes a changed page. Any policy reads what any other wrote.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Policy {
    /// Its changes in 16-byte segments, until that costs more than the average write since the last whole page.
    #[default]
    Adaptive,
    /// Its changed segments while they are within a threshold, as in the B⁻-tree paper.
    Paper {
        /// The paper's *T*, in bytes: at most 4096.
        threshold: usize,
        /// The size of a segment in bytes: a power of two from 16 to 1024.
        segment_size: usize,
    },
    /// Always the whole page.
    FullPage,
}

impl Policy {
    /// The paper's own settings.
    pub const PAPER: Policy = Policy::Paper { threshold: 2048, segment_size: 128 };
}

/// What the sparse layout does with a page's old copies after a checkpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Release {
    /// Nothing, which is fastest.
    #[default]
    Keep,
    /// They are overwritten with zeros, which frees their space on a compressing drive.
    Zero,
    /// They become holes in the file, which frees their space on any drive, and slows the next write there.
    Trim,
}

/// When a commit becomes durable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Durability {
    /// Before it returns, and before anybody can read it.
    #[default]
    EachCommit,
    /// Within about this time, or at [`Db::sync`](crate::Db::sync). A crash may lose the latest commits, but never part of one.
    Interval(Duration),
}

/// What only tests and benchmarks change.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// The size of a new local log's segments, which must be a multiple of 16 KiB.
    pub redo_segment_size: usize,
    /// A new local log packs its records, and so writes its last block again and again: the paper's baseline.
    pub packed_redo: bool,
    /// The size of a new packed layout's segments, a multiple of 4 KiB. It is raised to what the largest record needs.
    pub segment_size: usize,
    /// Without threads, commits take the checkpoints, and one caller always causes the same I/O.
    pub threads: bool,
    /// Replaces the number of pages that the cache's size allows: 24 or more.
    pub cache_pages: Option<usize>,
    /// The bytes of entries in each object of a snapshot.
    pub snapshot_object_size: usize,
    /// The least growth of a remote log that leads to a snapshot.
    pub snapshot_after: u64,
}

impl Default for Tuning {
    fn default() -> Tuning {
        Tuning {
            redo_segment_size: 2 << 20,
            packed_redo: false,
            segment_size: 256 << 10,
            threads: true,
            cache_pages: None,
            snapshot_object_size: 8 << 20,
            snapshot_after: 256 << 20,
        }
    }
}

/// How to open a database. Only the layout, the page size and the log are fixed when it is created.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) cache_size: usize,
    pub(crate) history_size: usize,
    pub(crate) history_disk_size: u64,
    pub(crate) page_size: Option<usize>,
    pub(crate) layout: Option<Layout>,
    pub(crate) policy: Option<Policy>,
    pub(crate) release: Option<Release>,
    pub(crate) durability: Durability,
    pub(crate) checkpoint_size: u64,
    pub(crate) checkpoint_interval: Duration,
    pub(crate) log: Option<Log>,
    pub(crate) auto_snapshot: bool,
    pub(crate) retain: Option<Duration>,
    pub(crate) lease: Duration,
    pub(crate) name: Option<String>,
    pub(crate) address: Option<String>,
    pub(crate) tuning: Tuning,
    pub(crate) disk: Option<Arc<dyn Disk>>,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            cache_size: 256 << 20,
            history_size: 64 << 20,
            history_disk_size: 64 << 30,
            page_size: None,
            layout: None,
            policy: None,
            release: None,
            durability: Durability::default(),
            checkpoint_size: 64 << 20,
            checkpoint_interval: Duration::from_secs(60),
            log: None,
            auto_snapshot: true,
            retain: None,
            lease: Duration::from_secs(3),
            name: None,
            address: None,
            tuning: Tuning::default(),
            disk: None,
        }
    }
}

impl Options {
    /// The most memory that pages take, changed ones included: 1 MiB to 1 TiB, and within the machine's. Default 256 MiB.
    pub fn cache_size(self, bytes: usize) -> Options {
        Options { cache_size: bytes, ..self }
    }

    /// The most memory for the old values that open transactions see. Beyond it they move to the disk, unless it is less
    /// than 64 KiB: see [`history_disk_size`](Options::history_disk_size). Default 64 MiB.
    pub fn history_size(self, bytes: usize) -> Options {
        Options { history_size: bytes, ..self }
    }

    /// The most disk space for old values, in nameless files in the database's directory. Beyond it, or on a full disk,
    /// the oldest transactions fail with [`Conflict`](ErrorKind::Conflict). While the files are merged, they may take
    /// twice as much. Default 64 GiB.
    pub fn history_disk_size(self, bytes: u64) -> Options {
        Options { history_disk_size: bytes, ..self }
    }

    /// 8192, the default, or 16384. An existing database must match.
    pub fn page_size(self, bytes: usize) -> Options {
        Options { page_size: Some(bytes), ..self }
    }

    /// An existing database must match; see [`convert`](Options::convert). By default a new one is packed, unless a
    /// [`policy`](Options::policy) or a [`release`](Options::release) is set.
    pub fn layout(self, layout: Layout) -> Options {
        Options { layout: Some(layout), ..self }
    }

    /// How the sparse layout writes a changed page. A packed database has no use for it.
    pub fn policy(self, policy: Policy) -> Options {
        Options { policy: Some(policy), ..self }
    }

    /// What the sparse layout does with a page's old copies. A packed database has no use for it.
    pub fn release(self, release: Release) -> Options {
        Options { release: Some(release), ..self }
    }

    /// When a commit becomes durable.
    pub fn durability(self, durability: Durability) -> Options {
        Options { durability, ..self }
    }

    /// A checkpoint begins after this many bytes of redo log, and commits wait for it at twice as many. It bounds the
    /// time that recovery takes. At least 16 KiB; default 64 MiB.
    pub fn checkpoint_size(self, bytes: u64) -> Options {
        Options { checkpoint_size: bytes, ..self }
    }

    /// A checkpoint also begins after this time, if anything has changed. Default 60 s.
    pub fn checkpoint_interval(self, interval: Duration) -> Options {
        Options { checkpoint_interval: interval, ..self }
    }

    /// Commits to this log, in mode `quorum` or `bucket`, and not to a local file. The log holds one database and
    /// nothing else.
    pub fn log(self, log: Log) -> Options {
        Options { log: Some(log), ..self }
    }

    /// Whether [`Db::upload_snapshot`](crate::Db::upload_snapshot) runs by itself, whenever the log has grown by the
    /// size of the data and by 256 MiB. Default true.
    pub fn auto_snapshot(self, auto_snapshot: bool) -> Options {
        Options { auto_snapshot, ..self }
    }

    /// Keeps the snapshots and the log that [`restore_copy`](Options::restore_copy) and [`Changes`](crate::Changes) need
    /// to go back this far, up to 3,650 days. Without it, each snapshot removes all before it.
    ///
    /// The primary stores it with the database, so it holds until one is given another time. Zero lifts it.
    pub fn retain(self, time: Duration) -> Options {
        Options { retain: Some(time), ..self }
    }

    /// How long a primary on a log may be silent before a [standby](crate::Db::stand_by) takes over, and so how long it
    /// serves reads without hearing from the log. Whoever follows a primary that has not closed waits that long at
    /// most, a restart after a crash too. 100 ms to 1 hour; default 3 s.
    pub fn lease(self, lease: Duration) -> Options {
        Options { lease, ..self }
    }

    /// What the log's [`info`](Log::info) calls this primary: 1 to 255 bytes. The default is `host:pid`.
    pub fn name(self, name: impl Into<String>) -> Options {
        Options { name: Some(name.into()), ..self }
    }

    /// Where clients reach this primary, for the log's [`info`](Log::info) to tell them: any text of 1 to 255 bytes.
    pub fn address(self, address: impl Into<String>) -> Options {
        Options { address: Some(address.into()), ..self }
    }

    fn has_sparse_settings(&self) -> bool {
        self.policy.is_some() || self.release.is_some()
    }

    /// The layout of a new database.
    pub(crate) fn new_layout(&self) -> Layout {
        self.layout.unwrap_or(if self.has_sparse_settings() { Layout::Sparse } else { Layout::Packed })
    }

    pub(crate) fn writer_options(&self) -> WriterOptions {
        let options = WriterOptions::default().lease(Some(self.lease));
        let options = self.name.iter().fold(options, WriterOptions::name);
        self.address.iter().fold(options, WriterOptions::address)
    }

    /// Checks each setting by itself.
    pub(crate) fn validate_values(&self) -> Result<()> {
        require((1 << 20..=1 << 40).contains(&(self.cache_size as u64)), "the cache's size must be 1 MiB to 1 TiB")?;
        // The frames' bookkeeping, a hundredth of it, is allocated at once.
        let machine = rustix::system::sysinfo();
        let fits = self.cache_size as u128 <= u128::from(machine.totalram) * u128::from(machine.mem_unit);
        require(fits, "the cache's size is more than this machine's memory: choose a smaller one")?;
        require(matches!(self.page_size, None | Some(8192 | 16384)), "the page size must be 8 KiB or 16 KiB")?;
        require(
            self.layout != Some(Layout::Packed) || !self.has_sparse_settings(),
            "only the sparse layout has a policy and a release: leave them out, or choose that layout",
        )?;
        if let Some(Policy::Paper { threshold, segment_size }) = self.policy {
            require(threshold <= 4096, "the threshold must be at most 4 KiB")?;
            let is_valid = segment_size.is_power_of_two() && (16..=1024).contains(&segment_size);
            require(is_valid, "the segment size must be a power of two from 16 to 1024")?;
        }
        require(self.checkpoint_size >= 16 << 10, "the checkpoint size must be at least 16 KiB")?;
        require(!self.checkpoint_interval.is_zero(), "the checkpoint interval must be more than zero")?;
        require(self.durability != Durability::Interval(Duration::ZERO), "the sync interval must be more than zero")?;
        // The log would refuse these too, but only after the directory has claimed it.
        require(LEASES.contains(&self.lease), "the lease must be 100 ms to 1 hour")?;
        let is_label = |text: &String| (1..=255).contains(&text.len()) && !text.contains(char::is_control);
        require(self.name.iter().all(is_label), "the name must be 1 to 255 bytes, without control characters")?;
        require(self.address.iter().all(is_label), "the address must be 1 to 255 bytes, without control characters")?;
        require(self.retain.is_none_or(|time| time <= RETAIN_MAX), "the retained time must be at most 3,650 days")
    }

    pub(crate) fn validate(&self, start: Start) -> Result<()> {
        self.validate_values()?;
        let is_local = self.log.is_none() && start != Start::ReadWithoutLog;
        require(
            !is_local || self.retain.is_none(),
            "only a database with a log retains its past: take backups instead",
        )?;
        require(!is_local || start != Start::Replica, "only a database with a log has replicas: name its log")?;
        require(!start.may_fence() || self.log.is_some(), "only a database with a log can be restored: name its log")
    }
}

fn require(holds: bool, rule: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(ErrorKind::Invalid.because(rule)) }
}
