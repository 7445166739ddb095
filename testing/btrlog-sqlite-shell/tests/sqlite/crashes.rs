//! Random transactions, with a crash or a full disk at each step. `BTRLOG_SEED` gives the first seed.

use btrlog_proto::Rng;
use btrlog_sqlite::internal::restore;

use crate::world::{DIGEST, MODES, Shell, TABLE, World};

fn seed(offset: u64) -> Rng {
    let seed = std::env::var("BTRLOG_SEED").map_or(0, |seed| seed.parse().unwrap()) + offset;
    println!("seed {seed}");
    Rng::from_seed(seed)
}

/// Its effect depends only on the rows, so a database without the extension can be the model.
fn transaction(rng: &mut Rng) -> String {
    let statement = |rng: &mut Rng| {
        let (key, tag, most) = (rng.below(30), rng.word() % 10_000, [50, 3000, 12_000][rng.below(3) as usize]);
        let value = format!("printf('%.*c{tag}', {}, '{}')", rng.below(most), tag % 10);
        match rng.below(5) {
            0 => format!("DELETE FROM t WHERE k BETWEEN {key} AND {key} + 2"),
            1 => format!("UPDATE t SET v = {value} WHERE k BETWEEN {key} AND {key} + 1"),
            _ => format!("REPLACE INTO t VALUES ({key}, {value})"),
        }
    };
    let [first, second, third] = [0; 3].map(|_| statement(rng));
    match rng.below(12) {
        0 => "VACUUM".into(),
        1 => format!("BEGIN; {first}; {second}; ROLLBACK"),
        2..5 => format!("BEGIN; {first}; SAVEPOINT s; {second}; ROLLBACK TO s; {third}; COMMIT"),
        5..8 => format!("BEGIN; {first}; {second}; COMMIT"),
        _ => first,
    }
}

fn open(world: &World, mode: &str) -> Shell {
    let mut db = world.open(&format!("{mode}.db&lease=100ms"), mode);
    db.run("PRAGMA cache_size = 2; PRAGMA wal_autocheckpoint = 8");
    db
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    /// The next process recovers the file.
    CrashAlone,
    /// Another process has the file open throughout, and repairs it.
    CrashBesideAnother,
    FullDisk,
}

/// Each transaction is tried with the fault one step later each time, until it has taken effect.
fn check(fault: Fault, mode: &str, mut rng: Rng, faults_min: usize) {
    let world = World::new(3);
    let mut model = world.plain(":memory:");
    model.run(TABLE);
    let mut other = Some(world.create(mode, "lease=100ms")).filter(|_| fault != Fault::CrashAlone);
    let (mut db, mut faults, mut rolled_forward) = (open(&world, mode), 0, 0);
    while faults < faults_min || rolled_forward < 2 {
        let (sql, before) = (transaction(&mut rng), model.run(DIGEST));
        model.run(&sql);
        let after = model.run(DIGEST);
        // Many steps in a row are alike, so the tries land on different ones.
        let mut step = 0;
        loop {
            step += 1 + rng.below(3);
            db.run(&format!("{} {step}", if fault == Fault::FullDisk { ".fail" } else { ".crash" }));
            let is_acknowledged = db.ask(&sql).is_some_and(|outcome| outcome.is_ok());
            if db.ask(".crash 0").is_some() {
                db.run(".fail 0");
                db.ask("ROLLBACK");
            } else {
                // The lock for writing is what settles a commit whose process has died.
                other.iter_mut().for_each(|other| _ = other.run("BEGIN IMMEDIATE; COMMIT"));
                db = open(&world, mode);
            }
            let found = db.run(DIGEST);
            assert!(found == after || found == before && !is_acknowledged, "step {step} of {sql}");
            other.iter_mut().for_each(|other| assert_eq!(other.run(DIGEST), found));
            faults += usize::from(!is_acknowledged);
            rolled_forward += usize::from(!is_acknowledged && found != before);
            if is_acknowledged || found != before {
                break;
            }
        }
        assert_eq!(world.assert_logged(&mut db, mode), after);
    }
}

#[test]
fn a_crash_at_any_step_in_wal_mode_loses_nothing() {
    check(Fault::CrashAlone, "wal", seed(0), 30);
    check(Fault::CrashBesideAnother, "wal", seed(1), 150);
}

#[test]
fn a_crash_at_any_step_in_rollback_mode_loses_nothing() {
    check(Fault::CrashAlone, "delete", seed(2), 30);
    check(Fault::CrashBesideAnother, "delete", seed(3), 150);
}

#[test]
fn a_failure_of_any_write_loses_nothing() {
    for (offset, mode) in (4..).zip(MODES) {
        check(Fault::FullDisk, mode, seed(offset), 200);
    }
}

#[test]
fn every_acknowledged_row_outlives_the_process_and_its_disk() {
    let (world, mut rng) = (World::new(3), seed(6));
    for mode in MODES {
        let (mut db, file, mut acknowledged) = (world.create(mode, ""), format!("{mode}.db"), 0);
        for _ in 0..3 {
            db.run(&format!(".crash {}", 50 + rng.below(900)));
            while let Some(outcome) = db.ask(&format!("REPLACE INTO t VALUES ({acknowledged} + 1, randomblob(500))")) {
                outcome.unwrap();
                acknowledged += 1;
            }
            world.remove(&file);
            restore(&world.log(mode), &world.path(&file)).unwrap();
            db = world.open(&file, mode);
            let sql = format!("PRAGMA integrity_check; SELECT count(*) FROM t WHERE k <= {acknowledged}");
            assert_eq!(db.run(&sql), format!("ok {acknowledged}"));
        }
    }
}
