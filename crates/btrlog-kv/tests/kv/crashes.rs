//! Seeded crashes and I/O errors under one thread, so that a seed repeats exactly.

use std::io;

use btrlog_kv::internal::names::{REDO, SUPER};
use btrlog_kv::{Checked, Db, Error, ErrorKind, Layout, Options, Result};

use crate::dice::{Dice, for_seeds};
use crate::disk::{Call, DIRECTORY, Fault, SimDisk, Trap};
use crate::model::{self, History, Map};
use crate::tally::Tally;
use crate::workload::{LAYOUTS, NEVER, Shape, Workload, durability, file_of_pages, files, fill};

const SEEDS: u64 = 300;
/// Openings of one disk.
const LIVES: usize = 12;

/// A broken promise is an `Err`, and not a panic, so that a test can demand one.
type Verdict<T = ()> = Result<T, String>;

struct Trial {
    dice: Dice,
    disk: SimDisk,
    shape: Shape,
    workload: Workload,
    history: History,
    tally: Tally,
    /// The disk's counts when this life began.
    crashes: u64,
    faults: u64,
}

impl Trial {
    fn new(layout: Layout, mut dice: Dice) -> Trial {
        Trial {
            disk: SimDisk::new(&mut dice),
            shape: Shape::of(layout, &mut dice),
            workload: Workload::random(&mut dice, b"").with_tables(),
            history: History::default(),
            tally: Tally::default(),
            crashes: 0,
            faults: 0,
            dice,
        }
    }

    fn run(mut self) -> Verdict<Tally> {
        for life in 0..LIVES {
            let is_each_commit = self.dice.percent(65);
            let options = self.shape.options(&mut self.dice).durability(durability(is_each_commit, NEVER));
            let verdict = self.live(&options, is_each_commit).and_then(|()| self.inspect(&options));
            verdict.map_err(|flaw| format!("life {life}: {flaw}\n{options:?}"))?;
        }
        self.tally.merge(&self.disk.tally());
        Ok(self.tally)
    }

    /// Aiming at one file reaches the narrow steps of a checkpoint far more often.
    fn set_trap(&mut self, horizon: usize) {
        let dice = &mut self.dice;
        let error = Fault::Error(dice.pick(&[io::ErrorKind::Other, io::ErrorKind::StorageFull]));
        let fault = if dice.percent(15) { error } else { self.any_crash() };
        let dice = &mut self.dice;
        let (anywhere, few) = (Trap::at_change(fault, dice.below(horizon)), dice.below(horizon / 50 + 2));
        self.disk.set_trap(Some(match dice.below(10) {
            0..3 if fault == error => Trap { calls: &[Call::Read], ..anywhere },
            3..6 => Trap { file: Some(dice.pick(files(self.shape.layout))), after: few, ..anywhere },
            6 => Trap { file: Some(dice.pick(files(self.shape.layout))), calls: &[Call::Sync], after: few, fault },
            _ => anywhere,
        }));
    }

    fn any_crash(&mut self) -> Fault {
        if self.dice.percent(75) { Fault::PowerCut } else { Fault::Kill }
    }

    fn has_crashed(&self) -> bool {
        self.disk.crashes() > self.crashes
    }

    /// `None` is a failure that the disk has caused.
    fn excuse<T>(&self, result: Result<T>) -> Verdict<Option<T>> {
        let is_excused = |error: &Error| matches!(error.kind(), ErrorKind::Other | ErrorKind::DiskFull);
        match result {
            Err(error) if self.disk.faults() == self.faults || !is_excused(&error) => Err(format!("{error:?}")),
            result => Ok(result.ok()),
        }
    }

    /// From an opening to a crash, a fatal error or a close.
    fn live(&mut self, options: &Options, is_each_commit: bool) -> Verdict {
        let is_new = self.disk.space() == 0;
        (self.crashes, self.faults) = (self.disk.crashes(), self.disk.faults());
        if self.dice.percent(if is_new { 60 } else { 20 }) {
            let horizon = self.dice.pick(&[8, 20, 40]);
            self.set_trap(horizon);
        }
        let opened = self.excuse(self.disk.open(options))?;
        self.disk.set_trap(None);
        self.tally.note(if is_new { "crashes in creation" } else { "crashes in recovery" }, self.has_crashed());
        if let Some(db) = opened {
            if !self.history.is_certain() {
                self.history.settle(model::all(&db).map_err(|error| format!("{error:?}"))?)?;
            }
            self.work(&db, is_each_commit)?;
            self.end(db)?;
        }
        self.disk.set_trap(None);
        self.disk.set_capacity(None);
        if !self.has_crashed() && self.dice.percent(50) {
            self.disk.crash(Fault::PowerCut);
        }
        Ok(())
    }

    fn work(&mut self, db: &Db, is_each_commit: bool) -> Verdict {
        let horizon = self.dice.pick(&[10, 150, 400]);
        self.set_trap(horizon);
        if self.dice.percent(10) {
            self.disk.set_capacity(Some(self.disk.space() + self.dice.skewed(1 << 20)));
        }
        for _ in 0..self.dice.below(80) {
            let before = db.stats();
            let result = self.step(db, is_each_commit)?;
            let has_stopped = result.as_ref().is_err_and(Error::needs_reopen);
            let has_failed = self.excuse(result)?.is_none();
            if self.has_crashed() {
                self.tally.note("crashes in a checkpoint", self.disk.has_struck_a_checkpoint());
                self.tally.note("crashes while cleaning", db.stats().segments_cleaned > before.segments_cleaned);
                break;
            }
            self.tally.note(if has_stopped { "fatal errors" } else { "passing errors" }, has_failed);
            if has_stopped {
                if db.get("a").is_ok() || db.put("a", "b").is_ok() || db.sync().is_ok() || db.checkpoint().is_ok() {
                    return Err("a handle that has stopped goes on".into());
                }
                break;
            }
        }
        let stats = db.stats();
        self.tally.add("bases", stats.bases_written);
        self.tally.add("deltas", stats.deltas_written);
        self.tally.add("checkpoints", stats.checkpoints);
        self.tally.add("cleaned segments", stats.segments_cleaned);
        self.tally.add("cache misses", stats.pages_read);
        Ok(())
    }

    fn step(&mut self, db: &Db, is_each_commit: bool) -> Verdict<Result<()>> {
        let (result, is_durable) = match self.dice.below(100) {
            0..3 => (db.checkpoint(), true),
            3..7 => (db.sync(), true),
            7 => (db.shrink(), false),
            8..15 => {
                let key = self.workload.any_key();
                match model::get(db, &key) {
                    Ok(value) if value.as_ref() != self.history.latest.get(&key) => return Err("a wrong read".into()),
                    result => (result.map(drop), false),
                }
            }
            _ => {
                let writes = self.workload.next(&self.history.latest);
                let size: usize =
                    writes.iter().map(|(key, value)| key.len() + value.as_ref().map_or(0, Vec::len)).sum();
                let result = model::commit(db, &writes);
                let is_long = size > self.shape.tuning.redo_segment_size;
                self.tally.note("crashes in a commit of several segments", is_long && self.has_crashed());
                self.history.record(writes, &result);
                (result, is_each_commit)
            }
        };
        if is_durable && result.is_ok() {
            self.history.all_is_durable();
        }
        Ok(result)
    }

    fn end(&mut self, db: Db) -> Verdict {
        if self.has_crashed() {
            return Ok(());
        }
        if self.dice.percent(50) {
            let crash = self.any_crash();
            self.disk.crash(crash);
            return Ok(());
        }
        self.set_trap(12);
        if self.excuse(db.close())?.is_some() {
            self.history.all_is_durable();
        }
        self.tally.note("crashes in closing", self.has_crashed());
        Ok(())
    }

    /// Recovers a copy, since `check` takes a checkpoint, which would hide what a second crash does to the same log.
    fn inspect(&mut self, options: &Options) -> Verdict {
        let (found, checked) = recover(&self.disk.fork(), options).map_err(|error| format!("{error:?}"))?;
        if (checked.entries, checked.bytes) != (found.len() as u64, model::size(&found)) {
            return Err(format!("a scan finds {} entries, against {checked:?}", found.len()));
        }
        let losses = self.history.losses(&found)?;
        self.inspect_read_only(options, &found)?;
        self.tally.note("recoveries without an unsure commit", losses > 0);
        self.tally.note("recoveries with an unsure commit", losses == 0 && !self.history.is_certain());
        self.tally.note("recoveries with named tables", checked.tables > 0);
        self.tally.note("trees of three levels or more", checked.depth >= 3);
        self.tally.note("trees with large values", found.values().any(|value| value.len() > self.shape.page_size));
        if self.dice.percent(25) { self.inspect_with_a_flip(options) } else { Ok(()) }
    }

    /// A reader finds what a recovery does, and writes nothing.
    fn inspect_read_only(&mut self, options: &Options, recovered: &Map) -> Verdict {
        let copy = self.disk.fork();
        copy.set_trap(Some(Trap { calls: &[Call::Write, Call::Trim], ..Trap::at_change(Fault::Kill, 0) }));
        match copy.read(options).and_then(|db| Ok((model::all(&db)?, db.check()?))) {
            Ok((found, checked)) if found == *recovered && checked.entries == found.len() as u64 => Ok(()),
            Ok(_) => Err("a reader finds other entries than a recovery".into()),
            // The crash came before the database was whole.
            Err(error) if error.kind() == ErrorKind::NotFound && recovered.is_empty() => Ok(()),
            Err(error) => Err(format!("a reader gets {error:?}")),
        }
    }

    /// Damage next to what a crash has torn is the hardest to tell from it.
    fn inspect_with_a_flip(&mut self, options: &Options) -> Verdict {
        let name = self.dice.pick(&[REDO, REDO, SUPER, file_of_pages(self.shape.layout)]);
        let (copy, bit) = (self.disk.fork(), self.dice.below(8));
        let Some(offset) = copy.telling_offset(name, &mut self.dice) else { return Ok(()) };
        copy.flip(name, offset, bit);
        let verdict = match recover(&copy, options) {
            Ok((found, _)) => self.history.losses(&found).map(|_| "harmless flips"),
            Err(error) if error.kind() == ErrorKind::Corrupt => Ok("reported flips"),
            Err(error) => Err(format!("{error:?}")),
        };
        self.tally
            .note(verdict.map_err(|flaw| format!("with bit {bit} of byte {offset} in {name} flipped, {flaw}"))?, true);
        Ok(())
    }
}

fn recover(disk: &SimDisk, options: &Options) -> Result<(Map, Checked)> {
    let db = disk.open(options)?;
    Ok((model::all(&db)?, db.check()?))
}

#[test]
fn no_acknowledged_commit_is_lost_in_thousands_of_crashes_when_packed() {
    if let Some(tally) = crash_thousands_of_times(Layout::Packed) {
        assert_eq!(tally.count("packed writes into holes"), 0, "on a full disk, these would stop the database");
        tally.require(1000, &["cleaned segments"]);
        tally.require(50, &["crashes while cleaning", "dropped sizes"]);
    }
}

#[test]
fn no_acknowledged_commit_is_lost_in_thousands_of_crashes_when_sparse() {
    crash_thousands_of_times(Layout::Sparse);
}

/// Returns the counts, if all the usual seeds have run.
fn crash_thousands_of_times(layout: Layout) -> Option<Tally> {
    let mut tally = Tally::default();
    let is_whole =
        for_seeds(SEEDS, |dice| tally.merge(&Trial::new(layout, dice).run().unwrap_or_else(|flaw| panic!("{flaw}"))));
    println!("{tally:#?}");
    if is_whole {
        tally.require(3000, &["crashes", "bases", "deltas", "checkpoints", "cache misses"]);
        tally.require(300, &["power cuts", "kills", "torn writes", "dropped writes", "reorderings"]);
        tally.require(100, &["recoveries with an unsure commit", "recoveries without an unsure commit"]);
        tally.require(
            100,
            &["trees of three levels or more", "trees with large values", "recoveries with named tables"],
        );
        tally.require(
            50,
            &["crashes in creation", "crashes in recovery", "crashes in a checkpoint", "crashes in closing"],
        );
        tally.require(20, &["crashes in a commit of several segments", "dropped trims", "lost growths", "lost names"]);
        tally.require(20, &["fatal errors", "passing errors", "failed syncs", "writes without room"]);
        tally.require(20, &["harmless flips", "reported flips"]);
    }
    is_whole.then_some(tally)
}

/// A checkpoint writes only what has changed in a map or a table.
#[test]
fn a_map_or_table_of_several_blocks_survives_crashes() {
    let mut layouts = LAYOUTS.into_iter().cycle();
    for_seeds(4, |dice| {
        let mut trial = Trial::new(layouts.next().unwrap(), dice);
        (trial.shape.page_size, trial.workload) = (8192, Workload::random(&mut trial.dice, b"work"));
        let db = trial.disk.open(&trial.shape.options(&mut trial.dice).checkpoint_size(1 << 20)).unwrap();
        // Each takes a page, so the workload's pages lie on both sides of the first block's end.
        fill(&db, &mut trial.history.latest, 0..4060, 4100, &mut trial.dice);
        assert!((4070..4096).contains(&db.stats().pages_used), "{:?}", db.stats());
        db.close().unwrap();
        trial.run().unwrap_or_else(|flaw| panic!("{flaw}"));
    });
}

#[test]
fn a_disk_that_ignores_the_syncs_of_any_one_file_is_caught() {
    let names = |layout| files(layout).iter().chain(&[DIRECTORY]).map(move |name| (layout, *name));
    for (layout, name) in LAYOUTS.into_iter().flat_map(names) {
        let flaw = |seed| {
            let trial = Trial::new(layout, Dice::new(seed));
            trial.disk.ignore_syncs_of(name);
            Some((seed, trial.run().err()?))
        };
        let (seed, flaw) = (0..SEEDS).find_map(flaw).unwrap_or_else(|| panic!("nothing went wrong with {name:?}"));
        println!("without syncs of {name:?}, seed {seed} fails in {}", flaw.lines().next().unwrap());
        assert!(Trial::new(layout, Dice::new(seed)).run().is_ok(), "seed {seed} fails on a sound disk too");
    }
}

#[test]
fn a_seed_repeats_exactly() {
    for (seed, layout) in (0..8).zip(LAYOUTS.into_iter().cycle()) {
        let run = || format!("{:?}", Trial::new(layout, Dice::new(seed)).run());
        assert_eq!(run(), run(), "seed {seed}");
    }
}
