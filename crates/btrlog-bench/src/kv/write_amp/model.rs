//! Uniform overwrites of any engine, and what it should hold after them.

use std::sync::atomic::{AtomicBool, AtomicU16, Ordering};

use fastrand::Rng;

use crate::kv::engine::load;
use crate::kv::records::{mix, randomize};
use crate::kv::{Engine, Key, Records, wrong_data};
use crate::{Result, check_stop, parallel};

const ENTRIES_FOR_EACH_SCAN: usize = 10_000;

/// Fills a blank value, and returns its key.
fn record(index: u64, version: u16, value: &mut [u8]) -> Key {
    randomize(value, &mut Rng::with_seed(mix(index << 16 | u64::from(version))));
    index.to_be_bytes()
}

#[derive(Debug)]
pub struct Model<'a> {
    records: Records,
    versions: Vec<AtomicU16>,
    stop: &'a AtomicBool,
}

impl<'a> Model<'a> {
    pub fn new(records: Records, stop: &'a AtomicBool) -> Model<'a> {
        Model { records, versions: (0..records.count).map(|_| AtomicU16::new(0)).collect(), stop }
    }

    /// Fills an empty engine, in a random order.
    pub fn load(&self, engine: &impl Engine) -> Result<()> {
        load(engine, self.records, self.stop, |index, value| record(index, 0, value))
    }

    pub fn overwrite(
        &self,
        writes: u64,
        threads: usize,
        seed: u64,
        put: impl Fn(&Key, &[u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        // Each thread has every n-th record to itself, so that the last version of each is known.
        parallel::on_threads(threads, |thread| {
            let (thread, threads) = (thread as u64, threads as u64);
            let share = |total: u64| total.saturating_sub(thread).div_ceil(threads);
            let mut random = Rng::with_seed(mix(mix(seed) ^ thread));
            let mut value = self.records.blank_value();
            (0..share(writes)).try_for_each(|_| {
                check_stop(self.stop)?;
                let index = random.u64(..share(self.records.count)) * threads + thread;
                let version = self.versions[index as usize].fetch_add(1, Ordering::Relaxed).wrapping_add(1);
                put(&record(index, version, &mut value), &value)
            })
        })
    }

    /// Returns the number of records.
    pub fn verify(&self, engine: &impl Engine) -> Result<u64> {
        let mut expected = self.records.blank_value();
        for first in (0..=self.records.count).step_by(ENTRIES_FOR_EACH_SCAN) {
            check_stop(self.stop)?;
            let (mut index, mut is_sound) = (first, true);
            engine.scan(&first.to_be_bytes(), ENTRIES_FOR_EACH_SCAN, |key, value| {
                let version = self.versions.get(index as usize).map(|version| version.load(Ordering::Relaxed));
                is_sound &= version.is_some_and(|it| key == record(index, it, &mut expected) && value == expected);
                index += u64::from(is_sound);
            })?;
            if !is_sound || index != self.records.count.min(first + ENTRIES_FOR_EACH_SCAN as u64) {
                return Err(wrong_data(format_args!("record {index} is missing, wrong or one too many")));
            }
        }
        Ok(self.records.count)
    }
}

#[cfg(test)]
mod tests {
    use btrlog_kv::Options;

    use super::*;
    use crate::kv::buffered::Buffered;
    use crate::kv::engine::with_db;

    #[test]
    fn a_lost_write_is_found() {
        let (directory, stop) = (tempfile::tempdir().unwrap(), AtomicBool::new(false));
        let model = Model::new(Records::new(10, 16).unwrap(), &stop);
        let outcome = with_db(&Options::default(), Buffered::disk(directory.path()), directory.path(), |db| {
            model.load(db)?;
            model.overwrite(50, 3, 1, |key, value| Ok(db.put(key, value)?))?;
            assert_eq!((db.stats().commits, model.verify(db)?), (60, 10));
            model.versions[7].fetch_add(1, Ordering::Relaxed);
            model.verify(db)
        });
        assert!(outcome.unwrap_err().message.contains("record 7"));
    }
}
