//! Write amplification under uniform overwrites, on a simulated compressing drive.

mod meter;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering};
use std::time::Instant;

use btrlog_kv::internal::{Directory, OptionsExt, Tuning};
use btrlog_kv::{Db, Options};
use fastrand::Rng;
use serde::Serialize;

use self::meter::{Bytes, Meter, Written};
use crate::kv::buffered::Buffered;
use crate::kv::engine::{for_loading, load, with_db};
use crate::kv::records::{mix, randomize};
use crate::kv::{Key, Records, check_threads, wrong_data};
use crate::{Error, Result, check_stop, parallel, require};

/// A load leaves all pages at the start of their cycle from base to base. This many cycles spread them out.
const WARM_UP_CYCLES: u64 = 4;
/// Under some settings a delta never outgrows its block. It stops growing once its records have all been overwritten.
const WARM_UP_WRITES_FOR_EACH_RECORD: u64 = 4;
const WRITES_FOR_EACH_PAGE: u64 = 5;
const WRITES_MIN: u64 = 1000;

#[derive(Debug)]
pub struct WriteAmp {
    pub records: Records,
    /// How many writes are measured. By default there are a few for each page.
    pub writes: Option<u64>,
    pub threads: usize,
    pub options: Options,
    pub tuning: Tuning,
    /// The measured writes skip direct I/O and syncs, as the others do. With one thread it hardly changes the bytes.
    pub is_buffered: bool,
}

/// Bytes written for each byte of the records that were overwritten.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Amplification {
    /// Everything but the log, after compression.
    pub data_wa: f64,
    pub log_wa: f64,
    /// The same two before compression.
    pub logical_wa: f64,
    pub logical_log_wa: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub whole: Amplification,
    /// The figures for each half of the writes, which agree if the state was steady.
    pub halves: [Amplification; 2],
    /// The size of every file but the log for each byte of the records; their allocated size; that after compression.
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

    /// `directory` is empty. `announce` is told of each step.
    pub fn run(&self, directory: &Path, stop: &AtomicBool, announce: impl Fn(&str)) -> Result<Report> {
        self.validate()?;
        let meter = Meter::default();
        let buffered = meter.attach(Buffered::disk(directory));
        let options = self.options.clone().tuning(self.tuning);
        // Settings that loading replaces are refused now, and not after it.
        with_db(&options, buffered.clone(), directory, |_| Ok(()))?;
        let versions = (0..self.records.count).map(|_| AtomicU16::new(0)).collect();
        let model = Model { records: self.records, versions, stop };

        announce("loading");
        let loading = for_loading(&options, self.records).tuning(Tuning { cache_pages: None, ..self.tuning });
        with_db(&loading, buffered.clone(), directory, |db| {
            load(db, self.records, stop, |index, value| record(index, 0, value))
        })?;

        announce("warming up");
        let mut random = Rng::with_seed(1);
        let warm = with_db(&options, buffered.clone(), directory, |db| {
            let pages = db.stats().pages_used;
            let writes_max = WARM_UP_WRITES_FOR_EACH_RECORD * self.records.count;
            while db.stats().bases_written < WARM_UP_CYCLES * pages && db.stats().commits < writes_max {
                model.overwrite(db, pages.max(100), 1, random.u64(..))?;
            }
            Ok(db.stats())
        })?;

        let disk = match self.is_buffered {
            true => buffered,
            false => {
                Buffered::flush(directory)?;
                meter.attach(Arc::new(Directory::lock(directory)?))
            }
        };
        let writes = self.writes.unwrap_or((WRITES_FOR_EACH_PAGE * warm.pages_used).max(WRITES_MIN));
        let counts = [writes / 2, writes - writes / 2];
        announce(&format!("measuring {writes} writes"));
        let (halves, seconds, stats, verified) = with_db(&options, disk, directory, |db| {
            let began = Instant::now();
            // Each half starts with a clean cache, and pays for all that it has changed.
            let mut half = |count| {
                let seed = random.u64(..);
                meter.count(|| {
                    model.overwrite(db, count, self.threads, seed)?;
                    Ok(db.checkpoint()?)
                })
            };
            let halves = [half(counts[0])?, half(counts[1])?];
            let seconds = began.elapsed().as_secs_f64();
            let stats = db.stats();
            announce("verifying");
            Ok((halves, seconds, stats, model.verify(db)?))
        })?;

        let space = meter.space(directory, || stop.load(Ordering::Relaxed));
        check_stop(stop)?;
        let space =
            space.map_err(|error| Error::other(format!("the files in {directory:?} cannot be read: {error}")))?;
        let against_data = |bytes: u64| bytes as f64 / self.records.bytes() as f64;
        Ok(Report {
            whole: self.amplification(&halves, writes),
            halves: [0, 1].map(|half| self.amplification(&halves[half..=half], counts[half])),
            file_amp: against_data(space.size),
            space_amp: against_data(space.allocated),
            compressed_space_amp: against_data(space.compressed),
            page_size: stats.page_size,
            pages: stats.pages_used,
            warm_up_writes: warm.commits,
            warm_up_cycles: warm.bases_written as f64 / warm.pages_used as f64,
            writes,
            bases: stats.bases_written,
            deltas: stats.deltas_written,
            log_syncs: stats.log_syncs,
            checkpoints: stats.checkpoints,
            seconds,
            verified,
        })
    }

    fn amplification(&self, parts: &[Written], writes: u64) -> Amplification {
        let ratios = |of: fn(&Written) -> Bytes| {
            let ratio = |bytes: u64| bytes as f64 / (writes as f64 * self.records.size as f64);
            let parts = parts.iter().map(of);
            (ratio(parts.clone().map(|it| it.compressed).sum()), ratio(parts.map(|it| it.logical).sum()))
        };
        let (data_wa, logical_wa) = ratios(|it| it.data);
        let (log_wa, logical_log_wa) = ratios(|it| it.log);
        Amplification { data_wa, log_wa, logical_wa, logical_log_wa }
    }
}

/// Fills a blank value, and returns its key.
fn record(index: u64, version: u16, value: &mut [u8]) -> Key {
    randomize(value, &mut Rng::with_seed(mix(index << 16 | u64::from(version))));
    index.to_be_bytes()
}

/// What the database should hold.
struct Model<'a> {
    records: Records,
    versions: Vec<AtomicU16>,
    stop: &'a AtomicBool,
}

impl Model<'_> {
    fn overwrite(&self, db: &Db, writes: u64, threads: usize, seed: u64) -> Result<()> {
        // Each thread has every n-th record to itself, so that the last version of each is known.
        parallel::on_threads(threads, |thread| {
            let (thread, threads) = (thread as u64, threads as u64);
            let share = |total: u64| total.saturating_sub(thread).div_ceil(threads);
            let mut random = Rng::with_seed(mix(seed ^ thread));
            let mut value = self.records.blank_value();
            (0..share(writes)).try_for_each(|_| {
                check_stop(self.stop)?;
                let index = random.u64(..share(self.records.count)) * threads + thread;
                let version = self.versions[index as usize].fetch_add(1, Ordering::Relaxed).wrapping_add(1);
                let key = record(index, version, &mut value);
                Ok(db.put(key, &value)?)
            })
        })
    }

    fn verify(&self, db: &Db) -> Result<u64> {
        let mut entries = db.range(..);
        let mut value = self.records.blank_value();
        for (index, version) in (0..).zip(&self.versions) {
            check_stop(self.stop)?;
            let key = record(index, version.load(Ordering::Relaxed), &mut value);
            let entry = entries.next().transpose()?;
            if !entry.is_some_and(|entry| entry.key() == key && entry.value() == value) {
                return Err(wrong_data(format_args!("record {index} is missing or wrong")));
            }
        }
        entries.next().map_or(Ok(self.records.count), |_| Err(wrong_data("it has a record too many")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_write_is_found() {
        let (directory, records) = (tempfile::tempdir().unwrap(), Records::new(10, 16).unwrap());
        let versions = (0..10).map(|_| AtomicU16::new(0)).collect();
        let model = Model { records, versions, stop: &AtomicBool::new(false) };
        let outcome = with_db(&Options::default(), Buffered::disk(directory.path()), directory.path(), |db| {
            load(db, records, model.stop, |index, value| record(index, 0, value))?;
            model.overwrite(db, 50, 3, 1)?;
            assert_eq!((db.stats().commits, model.verify(db)?), (60, 10));
            model.versions[7].fetch_add(1, Ordering::Relaxed);
            model.verify(db)
        });
        assert!(outcome.unwrap_err().message.contains("record 7"));
    }
}
