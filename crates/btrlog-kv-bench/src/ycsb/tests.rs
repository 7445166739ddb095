//! The driver, on a map that can misbehave.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use super::*;
use crate::{Key, Records};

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

fn prepare(workload: &str, fault: Fault) -> (Run, Map, Data) {
    let map = Map { fault, stage: MEASURING.into(), ..Map::default() };
    let data = Data::load(&map, Records::new(300, 16).unwrap(), &AtomicBool::new(false)).unwrap();
    let (workload, duration) = (workload.parse().unwrap(), Duration::from_millis(20));
    (Run { workload, threads: 1, warm_up: Duration::ZERO, duration, seed: 1 }, map, data)
}

fn work(workload: &str, fault: Fault) -> Result<Report> {
    let (run, map, data) = prepare(workload, fault);
    let counts = run.work(&map, &data, 1, &map.stage)?;
    data.verify(&map, &AtomicBool::new(false))?;
    Ok(run.report(&counts, run.duration, 0))
}

#[test]
fn each_workload_has_its_share_of_writes() {
    let shares = [("a", 0.5), ("b", 0.05), ("c", 0.0), ("e", 0.05), ("f", 0.5), ("read", 0.0), ("scan", 0.0)];
    for (workload, share) in shares {
        let report = work(workload, Fault::None).unwrap();
        let measured = report.commits as f64 / (report.commits + report.reads) as f64;
        assert!((measured - share).abs() <= share / 5.0 && (report.conflicts > 0) == (workload == "f"), "{report:?}");
    }
}

#[test]
fn a_commit_that_touches_a_checkpoint_counts_as_during_it() {
    let report = work("update", Fault::None).unwrap();
    assert_eq!((report.commits_during, report.commits_between), (CALLS * 11 / 100, CALLS * 89 / 100));
}

#[test]
fn wrong_answers_and_lost_writes_fail_the_run() {
    let cases = [
        ("c", Fault::ReadsAnotherKey, "missing or wrong"),
        ("scan", Fault::SkipsInScans, "a scan from"),
        ("e", Fault::LosesWrites, "it has 300 records"),
    ];
    for (workload, fault, message) in cases {
        assert!(work(workload, fault).unwrap_err().message.contains(message), "{fault:?}");
    }
    let (run, map, data) = prepare("f", Fault::LosesWrites);
    // A run may end before its thread has had a turn.
    let error = std::iter::repeat_with(|| run.on(&map, &data, &AtomicBool::new(false))).take(500).find_map(Result::err);
    assert!(error.unwrap().message.contains("the sum rose by 0"));
}
