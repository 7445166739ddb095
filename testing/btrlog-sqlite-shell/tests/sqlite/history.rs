//! Snapshots, retention, and restores to a point.

use std::fs;
use std::time::{Duration, SystemTime};

use btrlog::ErrorKind;
use btrlog_sqlite::internal::{Point, copy, past, verify};

use crate::world::{DIGEST, MODES, World, assert_says, eventually, insert_blobs};

fn objects(world: &World, log: &str) -> Vec<std::path::PathBuf> {
    let attachments = world.log(log).attachments("sqlite");
    let names = attachments.list("snapshots/", None, 1000).unwrap();
    names.iter().map(|name| std::path::Path::new(world.cluster.store()).join(attachments.key(name))).collect()
}

#[test]
fn any_point_in_the_window_can_be_restored() {
    let (world, too_early) = (World::new(0), SystemTime::now() - Duration::from_secs(1));
    let (mut db, mut points) = (world.create("wal", ""), Vec::new());
    for round in 0..6 {
        db.run(&insert_blobs(2, if round == 2 { 900_000 } else { 50 }));
        points.push((db.run("PRAGMA btrlog_position").parse::<u64>().unwrap(), SystemTime::now(), db.run(DIGEST)));
        std::thread::sleep(Duration::from_millis(5));
        if round % 3 == 1 {
            assert_eq!(db.run("PRAGMA btrlog_snapshot"), points[round].0.to_string());
        }
    }
    for (position, time, digest) in &points {
        assert_eq!(world.in_copy("wal", Point::Position(*position), DIGEST), *digest);
        assert_eq!(world.in_copy("wal", Point::Time(*time), DIGEST), *digest);
    }
    assert_eq!(world.in_copy("wal", Point::Position(points[2].0 - 1), DIGEST), points[1].2, "half of a commit");
    let refusal = |point| copy(&world.log("wal"), &world.path("copy.db"), point).unwrap_err().kind;
    assert_eq!(refusal(Point::Time(too_early)), ErrorKind::Trimmed);
    assert_eq!(refusal(Point::Time(SystemTime::now() + Duration::from_secs(3600))), ErrorKind::Invalid);
    assert_eq!(refusal(Point::Position(1000)), ErrorKind::NotFound);
    assert!(!world.path("copy.db").exists() && !world.path("copy.db-restoring").exists());
}

#[test]
fn the_log_and_the_store_stay_bounded_by_themselves() {
    let world = World::new(0);
    for mode in MODES {
        let (mut db, log) = (world.create(mode, "retain=1s"), world.log(mode));
        db.run(&insert_blobs(10, 500_000));
        for _ in 0..4 {
            db.run("UPDATE t SET v = randomblob(500000)");
        }
        let position: u64 = db.run("PRAGMA btrlog_position").parse().unwrap();
        db.run("UPDATE t SET v = 1 WHERE k = 1");
        eventually("a trim", || log.info().unwrap().first_lsn > position && past(&log).unwrap().snapshots.len() == 1);
        eventually("a sweep", || objects(&world, mode).len() <= 3);
        world.assert_logged(&mut db, mode);
        assert_eq!(copy(&log, &world.path("copy.db"), Point::Position(3)).unwrap_err().kind, ErrorKind::Trimmed);
        assert_eq!((verify(&log).unwrap().unwrap().problems, db.printed()), (vec![], String::new()));
    }
}

#[test]
fn short_lived_processes_finish_a_snapshot_that_is_overdue() {
    let world = World::new(0);
    let mut db = world.create("wal", "");
    db.run(&insert_blobs(26, 1 << 20));
    let position: u64 = db.run("PRAGMA btrlog_position").parse().unwrap();
    db.close();
    assert_eq!(past(&world.log("wal")).unwrap().snapshots.last().unwrap().position, position);
}

#[test]
fn a_snapshot_under_load_is_exact_and_uploads_only_what_has_changed() {
    let world = World::new(3);
    for mode in MODES {
        let mut db = world.create(mode, "");
        db.run(&format!("{}; PRAGMA btrlog_snapshot", insert_blobs(140, 90_000)));
        let before = objects(&world, mode).len();
        db.run("PRAGMA wal_checkpoint(TRUNCATE); UPDATE t SET v = 1 WHERE k = 70; PRAGMA btrlog_snapshot");
        assert!(objects(&world, mode).len() <= before + 3, "of four parts, two have changed");

        let mut writer = world.open(&format!("{mode}.db"), mode);
        std::thread::scope(|scope| {
            let load = scope.spawn(|| {
                for round in 0..150 {
                    writer.run(&format!("UPDATE t SET v = randomblob(abs(random() % 99999)) WHERE k = {round}"));
                }
                writer.run("DELETE FROM t WHERE k > 70; VACUUM; PRAGMA btrlog_snapshot");
            });
            while !load.is_finished() {
                db.run("PRAGMA btrlog_snapshot");
            }
        });
        world.assert_logged(&mut db, mode);
        assert_eq!(verify(&world.log(mode)).unwrap().unwrap().problems, [""; 0]);
    }
}

#[test]
fn damage_in_the_store_is_found_and_the_primary_makes_up_for_it() {
    let world = World::new(0);
    let (mut db, log) = (world.create("delete", ""), world.log("delete"));
    db.run(&format!("{}; PRAGMA btrlog_snapshot", insert_blobs(5, 1 << 20)));
    let part = objects(&world, "delete").into_iter().find(|path| path.ends_with("00000001")).unwrap();
    fs::write(&part, "damaged").unwrap();
    assert_says(&verify(&log).unwrap().unwrap().problems[0], "00000001 is damaged");
    assert_says(&copy(&log, &world.path("copy.db"), Point::Latest).unwrap_err().message, "PRAGMA btrlog_snapshot");
    fs::remove_file(part).unwrap();
    db.run("PRAGMA btrlog_snapshot");
    world.assert_logged(&mut db, "delete");
    db.close();

    // An operator appends to the wrong log, and then trims it.
    log.append(&["a stray line"]).unwrap();
    let mut db = world.open("delete.db", "delete");
    db.run("DELETE FROM t WHERE k = 1");
    world.assert_logged(&mut db, "delete");
    db.close();
    log.release("sqlite").unwrap();
    log.trim(log.info().unwrap().committed_lsn + 1).unwrap();
    assert!(!verify(&log).unwrap().unwrap().problems.is_empty());
    let mut db = world.open("delete.db", "delete");
    eventually("a new snapshot", || verify(&log).unwrap().unwrap().problems.is_empty());
    world.assert_logged(&mut db, "delete");
}
