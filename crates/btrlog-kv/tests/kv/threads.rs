//! Real threads that commit and read during background checkpoints. A seed picks their work, but not their timing.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use btrlog_kv::internal::Tuning;
use btrlog_kv::internal::names::{MAPS, PACKED, SUPER};
use btrlog_kv::{Db, ErrorKind, Result, WriteTransaction};

use crate::dice::{Dice, for_seeds};
use crate::disk::{Call, Fault, SimDisk, Trap};
use crate::model::{self, History, Map};
use crate::tally::Tally;
use crate::workload::{
    LAYOUTS, NEVER, Shape, Workload, durability, file_of_pages, fill, new_db, new_disk, numbered, plain_options,
    threaded_options, wait_until,
};

const WRITERS: usize = 4;
const ACCOUNTS: usize = 60;
const BALLAST: usize = 1000;
const BANK: u8 = b'$';

fn account(number: usize) -> [u8; 2] {
    [BANK, number as u8]
}

/// A missing account holds nothing, so the sum is always zero.
fn number(value: Option<&Vec<u8>>) -> i64 {
    value.map_or(0, |value| i64::from_le_bytes(*value.first_chunk().unwrap()))
}

fn sum(accounts: &Map) -> i64 {
    accounts.values().map(|value| number(Some(value))).sum()
}

/// Sizes change, so that accounts move between pages, and to pages of their own.
fn transfer(transaction: &mut WriteTransaction<'_>, dice: &mut Dice) -> Result<()> {
    let amount = dice.within(1..1000) as i64;
    for change in [amount, -amount] {
        let key = account(dice.below(ACCOUNTS));
        let mut value = (number(transaction.get(key)?.as_ref()) + change).to_le_bytes().to_vec();
        value.resize(8 + dice.pick(&[0, 1000, 1800, 1800, 9000]), 1);
        transaction.put(key, value)?;
    }
    Ok(())
}

fn audit(db: &Db, dice: &mut Dice) -> Result<()> {
    let total = match dice.below(3) {
        0 => sum(&model::collect(db.prefix([BANK]))?),
        1 => db.prefix([BANK]).rev().map(|entry| Ok(number(Some(&model::pair(entry?).1)))).sum::<Result<_>>()?,
        _ => {
            let snapshot = db.begin_read()?;
            (0..ACCOUNTS).map(|index| Ok(number(snapshot.get(account(index))?.as_ref()))).sum::<Result<_>>()?
        }
    };
    assert_eq!(total, 0, "a reader sees part of a transfer");
    Ok(())
}

/// Runs `read` again and again on two threads, for as long as `write` takes.
fn while_reading<T>(dice: &mut Dice, read: impl Fn(&mut Dice) + Sync, write: impl FnOnce() -> T) -> T {
    struct Finish<'a>(&'a AtomicBool);
    impl Drop for Finish<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let (is_done, read) = (&AtomicBool::new(false), &read);
    thread::scope(|scope| {
        let _finish = Finish(is_done);
        for mut dice in [dice.split(), dice.split()] {
            scope.spawn(move || {
                while !is_done.load(Relaxed) {
                    read(&mut dice);
                    thread::sleep(Duration::from_micros(200));
                }
            });
        }
        write()
    })
}

fn threaded(shape: Shape) -> Shape {
    Shape { tuning: Tuning { threads: true, ..shape.tuning }, ..shape }
}

#[test]
fn syncs_and_checkpoints_happen_by_the_clock() {
    let moment = Duration::from_millis(5);
    let syncing = threaded_options().durability(durability(false, moment));
    let checkpointing = threaded_options().durability(durability(false, NEVER)).checkpoint_interval(moment);
    for options in [syncing, checkpointing] {
        let (disk, mut map) = (new_disk(), Map::new());
        let db = disk.open(&options).unwrap();
        let syncs = db.stats().log_syncs;
        fill(&db, &mut map, 0..1, 100, &mut Dice::new(0));
        wait_until("the commit is durable", || db.stats().log_syncs > syncs);
        disk.crash(Fault::PowerCut);
        drop(db);
        model::assert_holds(&disk.open(&options).unwrap(), &map);
    }
}

#[test]
fn concurrent_transfers_keep_their_sum() {
    let mut tally = Tally::default();
    let is_whole = for_seeds(6, |mut dice| {
        let disk = SimDisk::new(&mut dice);
        disk.slow_syncs();
        let options = threaded(Shape::random(&mut dice)).options(&mut dice);
        let options = options.durability(durability(dice.percent(60), Duration::from_millis(1)));
        // With so little history, snapshots often grow too old.
        let is_forgetful = dice.percent(40);
        let options = if is_forgetful { options.history_size(32 << 10) } else { options };
        let db = disk.open(&options).unwrap();
        // Reads of these push the accounts out of the cache.
        fill(&db, &mut Map::new(), 0..BALLAST, 1500, &mut dice);
        let (attempts, audits) = (AtomicU64::new(0), AtomicU64::new(0));
        let read = |dice: &mut Dice| {
            if let Err(error) = audit(&db, dice) {
                assert!(is_forgetful && error.kind() == ErrorKind::Conflict, "{error:?}");
            }
            (0..10).for_each(|_| assert!(db.get(numbered(dice.below(BALLAST))).unwrap().is_some()));
            if audits.fetch_add(1, Relaxed) % 50 == 49 {
                db.check().unwrap();
            }
        };
        let write = |mut dice: Dice| {
            for round in 0..150 {
                let body = |transaction: &mut WriteTransaction<'_>| {
                    attempts.fetch_add(1, Relaxed);
                    transfer(transaction, &mut dice)?;
                    // A lost update could keep the sum, but not this count.
                    let key = [b'#', round % 10];
                    transaction.put(key, (number(transaction.get(key)?.as_ref()) + 1).to_le_bytes())
                };
                db.transact(body).unwrap();
            }
        };
        let writers: [_; 8] = std::array::from_fn(|_| dice.split());
        while_reading(&mut dice, read, || thread::scope(|scope| drop(writers.map(|dice| scope.spawn(|| write(dice))))));
        let stats = db.stats();
        tally.add("conflicts", attempts.into_inner() - 1200);
        tally.add("audits", audits.into_inner());
        tally.add("checkpoints", stats.checkpoints);
        tally.add("cache misses", stats.pages_read);
        db.close().unwrap();

        let db = disk.open(&options).unwrap();
        let accounts = model::collect(db.prefix([BANK])).unwrap();
        assert_eq!((accounts.len(), sum(&accounts)), (ACCOUNTS, 0));
        assert_eq!(sum(&model::collect(db.prefix("#")).unwrap()), 1200);
    });
    println!("{tally:#?}");
    if is_whole {
        tally.require(10, &["conflicts", "audits", "checkpoints", "cache misses"]);
    }
}

/// Of a writer's entries, without its counter.
fn digest(entries: &Map) -> i64 {
    let weight =
        |bytes: &[u8]| bytes.len() as i64 + bytes.iter().rev().take(4).map(|&byte| i64::from(byte)).sum::<i64>();
    entries.iter().filter(|(key, _)| key.len() > 1).map(|(key, value)| weight(key) * (1 + weight(value))).sum()
}

/// Scans a writer's entries while their pages split and merge. Returns the number of its commits.
fn count_commits(db: &Db, prefix: u8) -> Result<u64> {
    let entries = model::read(&db.begin_read()?, &[prefix])?;
    let summary = entries.get(&[prefix][..]);
    assert_eq!(
        digest(&entries),
        number(summary.map(|summary| summary[8..].to_vec()).as_ref()),
        "a scan is no snapshot"
    );
    Ok(number(summary) as u64)
}

/// Besides its transfers it writes only keys of its own, so their history is known.
struct Writer {
    prefix: u8,
    dice: Dice,
    workload: Workload,
    history: History,
}

impl Writer {
    /// Its key for the number of its commits and the digest of its data. It sorts before all that its workload touches.
    fn counter(&self) -> Vec<u8> {
        vec![self.prefix]
    }

    fn write(&mut self, db: &Db, is_each_commit: bool) -> Result<()> {
        for _ in 0..40 {
            let mut writes = self.workload.next(&self.history.latest);
            let count = number(self.history.latest.get(&self.counter())) + 1;
            let undo = model::apply(&mut self.history.latest, writes.clone());
            let summary = [count, digest(&self.history.latest)].map(i64::to_le_bytes).concat();
            model::apply(&mut self.history.latest, undo);
            writes.push((self.counter(), Some(summary)));
            let result = db.transact(|transaction| {
                model::stage(transaction, &writes)?;
                if self.dice.percent(50) { transfer(transaction, &mut self.dice) } else { Ok(()) }
            });
            self.history.record(writes, &result);
            result?;
            if is_each_commit || self.dice.percent(10) && db.sync().is_ok() {
                self.history.all_is_durable();
            }
        }
        Ok(())
    }
}

/// Returns the highest count of each writer that a reader has seen.
fn crash(disk: &SimDisk, db: &Db, writers: &mut [Writer], is_each_commit: bool, dice: &mut Dice) -> [u64; WRITERS] {
    let (crashes, fault) = (disk.crashes(), dice.pick(&[Fault::PowerCut, Fault::PowerCut, Fault::Kill]));
    // An error must release every thread that waits, too.
    let first = if dice.percent(20) { Fault::Error(io::ErrorKind::Other) } else { fault };
    let faults = disk.faults();
    let files = if db.stats().layout == btrlog_kv::Layout::Packed {
        [SUPER, PACKED, PACKED]
    } else {
        [SUPER, MAPS[0], MAPS[1]]
    };
    let in_checkpoint = Trap { file: Some(dice.pick(&files)), ..Trap::at_change(first, dice.below(8)) };
    disk.set_trap(Some(if dice.percent(30) { in_checkpoint } else { Trap::at_change(first, dice.below(600)) }));
    let excuse = |result: Result<()>| {
        let Err(error) = result else { return };
        assert!(disk.faults() > faults && error.kind() == ErrorKind::Other, "{error:?}");
    };
    let seen = [const { AtomicU64::new(0) }; WRITERS];
    let read = |dice: &mut Dice| {
        excuse(audit(db, dice));
        let index = dice.below(WRITERS);
        excuse(count_commits(db, index as u8 + b'a').map(|count| _ = seen[index].fetch_max(count, Relaxed)));
        for (index, seen) in seen.iter().enumerate() {
            let count = db.get([index as u8 + b'a']);
            excuse(count.map(|count| _ = seen.fetch_max(number(count.as_ref()) as u64, Relaxed)));
        }
        match dice.below(30) {
            0 => excuse(db.shrink()),
            1 => excuse(db.check().map(drop)),
            _ => {}
        }
    };
    while_reading(dice, read, || {
        thread::scope(|scope| {
            writers.iter_mut().for_each(|writer| _ = scope.spawn(|| excuse(writer.write(db, is_each_commit))));
        });
    });
    disk.set_trap(None);
    if disk.crashes() == crashes {
        disk.crash(fault);
    }
    seen.map(AtomicU64::into_inner)
}

#[test]
fn no_commit_that_was_acknowledged_or_read_is_lost_in_a_crash_among_threads() {
    let mut tally = Tally::default();
    let is_whole = for_seeds(25, |mut dice| {
        let (disk, shape) = (SimDisk::new(&mut dice), threaded(Shape::random(&mut dice)));
        disk.slow_syncs();
        let mut writers: [_; WRITERS] = std::array::from_fn(|index| {
            let prefix = index as u8 + b'a';
            let workload = Workload::random(&mut dice, &[prefix]).with_tables();
            Writer { prefix, dice: dice.split(), workload, history: History::default() }
        });
        for _ in 0..6 {
            let is_each_commit = dice.percent(70);
            let options = shape.options(&mut dice).durability(durability(is_each_commit, Duration::from_millis(1)));
            // With the small history, old values move to the disk.
            let options = options.history_size(dice.pick(&[64 << 10, 64 << 20]));
            let (db, faults) = (disk.open(&options).unwrap(), disk.faults());
            let seen = crash(&disk, &db, &mut writers, is_each_commit, &mut dice);
            let stats = db.stats();
            tally.add("checkpoints", stats.checkpoints);
            tally.add("commits that shared a sync", stats.commits.saturating_sub(stats.log_syncs));
            tally.note("crashes in a checkpoint", disk.faults() > faults && disk.has_struck_a_checkpoint());
            drop(db);

            let db = disk.fork().open(&options).unwrap();
            assert_eq!(sum(&model::collect(db.prefix([BANK])).unwrap()), 0, "part of a transfer is lost");
            db.check().unwrap();
            for (writer, seen) in writers.iter_mut().zip(seen) {
                writer.history.settle(model::read(&db.begin_read().unwrap(), &[writer.prefix]).unwrap()).unwrap();
                let count = number(writer.history.latest.get(&writer.counter())) as u64;
                assert!(count >= seen || !is_each_commit, "commit {seen} was read, and only {count} are left");
            }
        }
        tally.merge(&disk.tally());
    });
    println!("{tally:#?}");
    if is_whole {
        tally.require(5, &["checkpoints", "commits that shared a sync", "crashes in a checkpoint", "torn writes"]);
    }
}

/// The sync takes unsynced pages and values with it, and readers miss them before it has returned.
#[test]
fn a_read_during_a_failing_sync_reports_that_failure_and_no_damage() {
    for_seeds(30, |mut dice| {
        let (disk, mut map) = (SimDisk::new(&mut dice), Map::new());
        let (count, size) = dice.pick(&[(20, 9000), (600, 1500)]);
        let layout = dice.pick(&LAYOUTS);
        let options = plain_options().layout(layout).checkpoint_size(1 << 30);
        let db = disk.open(&options).unwrap();
        fill(&db, &mut map, 0..count, size, &mut dice);
        disk.slow_syncs();
        let fault = Fault::Error(io::ErrorKind::Other);
        disk.set_trap(Some(Trap { fault, calls: &[Call::Sync], file: Some(file_of_pages(layout)), after: 0 }));
        let read =
            || map.iter().try_for_each(|(key, value)| db.get(key).map(|it| assert_eq!(it.as_ref(), Some(value))));
        let error = thread::scope(|scope| {
            scope.spawn(|| db.checkpoint().unwrap_err());
            std::iter::repeat_with(read).find_map(Result::err).unwrap()
        });
        assert!(error.needs_reopen() && error.kind() == ErrorKind::Other, "{error:?}");
        drop(db);
        model::assert_holds(&disk.open(&options).unwrap(), &map);
    });
}

#[test]
fn a_transaction_that_always_loses_gets_its_way_in_the_end() {
    let (db, is_done) = (new_db(), AtomicBool::new(false));
    let mut attempts = 0;
    thread::scope(|scope| {
        scope.spawn(|| {
            (0u64..)
                .take_while(|_| !is_done.load(Relaxed))
                .for_each(|count| db.put("hot", count.to_le_bytes()).unwrap())
        });
        let outcome = db.transact(|transaction| {
            let seen = transaction.get("hot")?;
            attempts += 1;
            if attempts <= 8 {
                wait_until("the key has changed", || db.get("hot").unwrap() != seen);
            } else {
                // Long enough for the other thread to commit many times, if it could.
                thread::sleep(Duration::from_millis(20));
            }
            transaction.put("copy", seen.unwrap_or_default())
        });
        is_done.store(true, Relaxed);
        outcome.unwrap();
    });
    assert!(attempts > 1 && db.get("copy").unwrap().is_some(), "{attempts} attempts");
}
