//! Write amplification and space in the steady state of uniform overwrites.

mod meter;
mod model;
mod switch;

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use btrlog_kv::internal::{OptionsExt, Tuning, names};
use btrlog_kv::{Db, Options, Stats};
use serde::Serialize;

use self::meter::{Bytes, Meter, Written};
pub use self::model::Model;
use self::switch::Switch;
use crate::kv::buffered::Buffered;
use crate::kv::engine::{for_loading, with_db};
use crate::kv::{Footprint, KernelCount, Records, check_threads};
use crate::{Error, Result, check_stop, require};

/// A load leaves all pages at the start of their cycle from base to base. This many cycles spread them out, and take
/// the packed layout's cleaning through all its segments more than once.
const WARM_UP_CYCLES: u64 = 4;
/// Under some settings a delta never outgrows its block. It stops growing once its records have all been overwritten.
const WARM_UP_WRITES_FOR_EACH_RECORD: u64 = 4;
const SPARSE_WRITES_FOR_EACH_PAGE: u64 = 5;
const WRITES_MIN: u64 = 1000;

#[derive(Debug)]
pub struct WriteAmp {
    pub records: Records,
    /// How many writes are measured. The default depends on the layout.
    pub writes: Option<u64>,
    pub threads: usize,
    pub options: Options,
    pub tuning: Tuning,
    /// The options choose the sparse layout, so the drive that it is made for is simulated.
    pub is_sparse: bool,
    /// The measured writes skip direct I/O and syncs, as the others do. With one thread it hardly changes the bytes.
    pub is_buffered: bool,
}

/// Bytes written for each byte of the records that were overwritten.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Amplification {
    /// What reaches the file system: everything but the log, and the log.
    pub logical_wa: f64,
    pub logical_log_wa: f64,
    /// The same two after the drive's compression, if that is simulated.
    pub data_wa: f64,
    pub log_wa: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub whole: Amplification,
    /// The figures for each half of the writes, which agree if the state was steady.
    pub halves: [Amplification; 2],
    /// `logical_wa` by the kernel's count of what went to a drive. `None` if nothing had to.
    pub kernel_wa: Option<f64>,
    /// The most that was allocated during the measured writes, for each byte of the records: but for the log, and to it.
    pub peak_space_amp: f64,
    pub peak_log_space_amp: f64,
    /// After closing: the size of every file but the log; their allocated size; that after the drive's compression.
    pub file_amp: f64,
    pub space_amp: f64,
    pub compressed_space_amp: f64,
    pub page_size: usize,
    pub pages: u64,
    pub warm_up_writes: u64,
    /// How often the average page was written whole in the warm-up.
    pub warm_up_cycles: f64,
    pub writes: u64,
    pub bases: u64,
    pub deltas: u64,
    pub log_syncs: u64,
    pub checkpoints: u64,
    pub seconds: f64,
    pub verified: u64,
}

impl WriteAmp {
    pub fn validate(&self) -> Result<()> {
        check_threads(self.threads)?;
        require(self.threads as u64 <= self.records.count, "--threads must be at most --records")?;
        require(self.writes.is_none_or(|writes| writes >= 2), "--writes must be at least 2")
    }

    /// `directory` is empty. `announce` is told of each step. Nothing else in the process may write meanwhile.
    pub fn run(&self, directory: &Path, stop: &AtomicBool, announce: impl Fn(&str)) -> Result<Report> {
        self.validate()?;
        let (meter, model) = (Meter::new(self.is_sparse), Model::new(self.records, stop));
        let switch = Switch::new(directory)?;
        let disk = meter.attach(switch.clone());
        let options = self.options.clone().tuning(self.tuning);
        // Settings that loading replaces are refused now, and not after it.
        with_db(&options, disk.clone(), directory, |_| Ok(()))?;

        announce("loading");
        let loading = for_loading(&options, self.records).tuning(Tuning { cache_pages: None, ..self.tuning });
        with_db(&loading, disk.clone(), directory, |db| model.load(db))?;

        // It stays open from here on, since a close would tidy up what a steady state has.
        announce("warming up");
        let db = options.disk(disk).open(directory)?;
        let warm = self.warm_up(&db, &model)?;
        if !self.is_buffered {
            switch.become_real();
            Buffered::flush(directory)?;
        }

        let writes = self.writes.unwrap_or_else(|| self.default_writes(&warm));
        let counts = [writes / 2, writes - writes / 2];
        announce(&format!("measuring {writes} writes"));
        // Each half starts with a clean cache, and pays for all that it has changed.
        let half = |half: usize| {
            meter.count(|| {
                model.overwrite(counts[half], self.threads, half as u64, |key, value| Ok(db.put(key, value)?))?;
                Ok(db.checkpoint()?)
            })
        };
        let began = Instant::now();
        let ((halves, kernel), peak) =
            Footprint::peak(directory, is_log, || KernelCount::of(|| Ok([half(0)?, half(1)?])))?;
        let (seconds, stats) = (began.elapsed().as_secs_f64(), db.stats());
        let stored = check_count(&halves, kernel)?.filter(|_| !self.is_buffered);

        announce("verifying");
        let verified = model.verify(&db)?;
        db.close()?;
        let closed = Footprint::of(directory, is_log)?;
        let compressed = match self.is_sparse {
            true => meter.compressed_space(directory, || stop.load(Ordering::Relaxed)),
            false => Ok(closed.allocated),
        };
        check_stop(stop)?;
        let compressed =
            compressed.map_err(|error| Error::other(format!("the files in {directory:?} cannot be read: {error}")))?;
        let against_data = |bytes: u64| bytes as f64 / self.records.bytes() as f64;
        Ok(Report {
            whole: self.amplification(&halves, writes),
            halves: [0, 1].map(|half| self.amplification(&halves[half..=half], counts[half])),
            kernel_wa: stored.map(|bytes| self.against_writes(bytes, writes)),
            peak_space_amp: against_data(peak.allocated),
            peak_log_space_amp: against_data(peak.log_allocated),
            file_amp: against_data(closed.size),
            space_amp: against_data(closed.allocated),
            compressed_space_amp: against_data(compressed),
            page_size: stats.page_size,
            pages: stats.pages_used,
            warm_up_writes: warm.commits,
            warm_up_cycles: warm.bases_written as f64 / warm.pages_used as f64,
            writes,
            bases: stats.bases_written - warm.bases_written,
            deltas: stats.deltas_written - warm.deltas_written,
            log_syncs: stats.log_syncs - warm.log_syncs,
            checkpoints: stats.checkpoints - warm.checkpoints,
            seconds,
            verified,
        })
    }

    fn warm_up(&self, db: &Db, model: &Model<'_>) -> Result<Stats> {
        let pages = db.stats().pages_used;
        let writes_max = WARM_UP_WRITES_FOR_EACH_RECORD * self.records.count;
        while db.stats().bases_written < WARM_UP_CYCLES * pages && db.stats().commits < writes_max {
            model.overwrite(pages.max(100), 1, !db.stats().commits, |key, value| Ok(db.put(key, value)?))?;
        }
        db.checkpoint()?;
        Ok(db.stats())
    }

    /// Cleaning comes in waves, so the packed layout is measured for a whole cycle.
    fn default_writes(&self, warm: &Stats) -> u64 {
        match self.is_sparse {
            true => SPARSE_WRITES_FOR_EACH_PAGE * warm.pages_used,
            false => warm.commits / WARM_UP_CYCLES,
        }
        .max(WRITES_MIN)
    }

    fn against_writes(&self, bytes: u64, writes: u64) -> f64 {
        bytes as f64 / (writes as f64 * self.records.size as f64)
    }

    fn amplification(&self, parts: &[Written], writes: u64) -> Amplification {
        let ratios = |of: fn(&Written) -> Bytes| {
            let ratio = |bytes| self.against_writes(bytes, writes);
            let parts = parts.iter().map(of);
            (ratio(parts.clone().map(|it| it.compressed).sum()), ratio(parts.map(|it| it.logical).sum()))
        };
        let (data_wa, logical_wa) = ratios(|it| it.data);
        let (log_wa, logical_log_wa) = ratios(|it| it.log);
        Amplification { data_wa, log_wa, logical_wa, logical_log_wa }
    }
}

fn is_log(name: &str) -> bool {
    name == names::REDO
}

/// Fails if the process has written what the meter has not seen. Returns what the kernel has stored, but for the log.
fn check_count(halves: &[Written], kernel: KernelCount) -> Result<Option<u64>> {
    /// A background thread may be in the middle of a write where a count begins or ends.
    const SLACK: u64 = 4 << 20;
    let (data, log) = halves.iter().fold((0, 0), |sum, it| (sum.0 + it.data.logical, sum.1 + it.log.logical));
    if kernel.passed.abs_diff(data + log) > SLACK {
        let (counted, passed) = (data + log, kernel.passed);
        return Err(Error::other(format!("the benchmark has counted {counted} bytes, and the kernel {passed}")));
    }
    Ok(kernel.stored.checked_sub(log))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_that_the_kernel_contradicts_is_refused() {
        let bytes = |logical| Bytes { logical, compressed: 0 };
        let halves = [Written { data: bytes(10 << 20), log: bytes(40 << 20) }; 2];
        let check = |passed: u64, stored: u64| check_count(&halves, KernelCount { passed, stored });
        assert_eq!(check(100 << 20, 101 << 20).unwrap(), Some(21 << 20));
        assert_eq!(check(100 << 20, 0).unwrap(), None);
        assert!(check(110 << 20, 110 << 20).is_err());
    }
}
