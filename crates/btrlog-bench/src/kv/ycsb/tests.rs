//! The driver, on a map that can misbehave.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use super::*;
use crate::kv::{Key, Records};

/// The run ends after this many calls, however slow the machine.
const CALLS: u64 = 3000;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Fault {
    #[default]
    None,
    ReadsAnotherKey,
    SkipsInScans,
    LosesWrites,
}

#[derive(Default)]
struct Map {
    entries: Mutex<BTreeMap<Key, Vec<u8>>>,
    fault: Fault,
    calls: AtomicU64,
    stage: AtomicU8,
}

impl Map {
    fn call(&self) -> std::sync::MutexGuard<'_, BTreeMap<Key, Vec<u8>>> {
        if self.calls.fetch_add(1, Ordering::Relaxed) + 1 == CALLS {
            self.stage.store(DONE, Ordering::Relaxed);
        }
        self.entries.lock().unwrap()
    }
}

impl Engine for Map {
    fn load(&self, batch: &[(Key, Vec<u8>)]) -> Result<()> {
        self.entries.lock().unwrap().extend(batch.iter().cloned());
        Ok(())
    }

    fn read<T>(&self, key: &Key, inspect: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        let skipped = usize::from(self.fault == Fault::ReadsAnotherKey);
        Ok(self.call().range(*key..).nth(skipped).map(|(_, value)| inspect(value)))
    }

    fn scan(&self, from: &Key, limit: usize, mut visit: impl FnMut(&[u8], &[u8])) -> Result<()> {
        let step = 1 + usize::from(self.fault == Fault::SkipsInScans);
        self.call().range(*from..).step_by(step).take(limit).for_each(|(key, value)| visit(key, value));
        Ok(())
    }

    fn put(&self, key: &Key, value: &[u8]) -> Result<()> {
        let mut entries = self.call();
        if self.fault != Fault::LosesWrites {
            entries.insert(*key, value.into());
        }
        Ok(())
    }

    fn modify(&self, key: &Key, change: impl FnOnce(&mut [u8])) -> Result<bool> {
        let mut entries = self.call();
        let is_conflict = self.calls.load(Ordering::Relaxed).is_multiple_of(10);
        if !is_conflict && self.fault != Fault::LosesWrites {
            change(entries.get_mut(key).unwrap());
        }
        Ok(!is_conflict)
    }

    /// Odd for 10 calls in each 100.
    fn checkpoint_phase(&self) -> u64 {
        let calls = self.calls.load(Ordering::Relaxed);
        calls / 100 * 2 + u64::from(calls % 100 >= 90)
    }
}

/// Runs one client on this thread, with the checks that follow a run.
fn work(workload: &str, fault: Fault, seed: u64) -> Result<Report> {
    let stop = AtomicBool::new(false);
    let map = Map { fault, stage: MEASURING.into(), ..Map::default() };
    let data = Data::load(&map, Records::new(300, 16)?, &stop)?;
    let workload = workload.parse().unwrap();
    let run = Run { workload, threads: 1, warm_up: Duration::ZERO, duration: Duration::from_secs(1), seed };
    let sum_before = run.counter_sum(&map, &data, &stop)?;
    let counts = run.work(&map, &data, 1, &map.stage)?;
    counts.check_sum(run.counter_sum(&map, &data, &stop)?.wrapping_sub(sum_before))?;
    data.verify(&map, &stop)?;
    Ok(run.report(&counts, run.duration, 0))
}

#[test]
fn each_workload_has_its_share_of_writes() {
    let shares = [("a", 0.5), ("b", 0.05), ("c", 0.0), ("e", 0.05), ("f", 0.5), ("read", 0.0), ("scan", 0.0)];
    for (workload, share) in shares {
        for seed in 0..5 {
            let report = work(workload, Fault::None, seed).unwrap();
            let operations = (report.commits + report.reads) as f64;
            let deviation = f64::sqrt(share * (1.0 - share) / operations);
            assert!((report.commits as f64 / operations - share).abs() <= 5.0 * deviation, "seed {seed}: {report:?}");
            assert_eq!(report.conflicts > 0, workload == "f", "seed {seed}: {report:?}");
        }
    }
}

#[test]
fn a_commit_that_touches_a_checkpoint_counts_as_during_it() {
    let report = work("update", Fault::None, 0).unwrap();
    assert_eq!((report.commits_during, report.commits_between), (CALLS * 11 / 100, CALLS * 89 / 100));
}

#[test]
fn wrong_answers_and_lost_writes_fail_the_run() {
    let cases = [
        ("c", Fault::ReadsAnotherKey, "missing or wrong"),
        ("scan", Fault::SkipsInScans, "a scan from"),
        ("e", Fault::LosesWrites, "it has 300 records"),
        ("f", Fault::LosesWrites, "the sum rose by 0"),
    ];
    for (workload, fault, message) in cases {
        assert!(work(workload, fault, 0).unwrap_err().message.contains(message), "{fault:?}");
    }
}
