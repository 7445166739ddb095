//! Which files may have a log, and what happens to those that are not what they were.

use std::fs;

use btrlog::ErrorKind;
use btrlog_proto::Rng;
use btrlog_sqlite::internal::{Point, copy, restore};

use crate::world::{DIGEST, MODES, TABLE, World, assert_says, copy_tree, insert_blobs};

#[test]
fn an_existing_database_is_adopted_even_after_a_crash() {
    let world = World::new(0);
    for mode in MODES {
        let mut plain = world.plain(&format!("{mode}.db"));
        plain.run(&format!("PRAGMA journal_mode = {mode}; {TABLE}; {}", insert_blobs(900, 9000)));
        let digest = plain.run(&format!("DELETE FROM t WHERE k = 1; {DIGEST}"));
        plain.run("PRAGMA cache_size = 5; BEGIN; UPDATE t SET v = 'uncommitted'");
        drop(plain);
        let mut db = world.open(&format!("{mode}.db"), mode);
        assert_eq!(world.assert_logged(&mut db, mode), digest);
        db.run("UPDATE t SET v = 'new' WHERE k = 500");
        world.assert_logged(&mut db, mode);
    }
    fs::write(world.path("text.db"), "These are notes, and no database.".repeat(99)).unwrap();
    assert_says(&world.refusal("text.db", "text"), "not a database");
}

#[test]
fn an_empty_stale_or_copied_file_never_starts_over_a_log() {
    let world = World::new(0);
    world.create("wal", "").close();
    fs::copy(world.path("wal.db"), world.path("stale")).unwrap();
    let mut db = world.open("wal.db", "wal");
    db.run("INSERT INTO t VALUES (1, 'kept')");
    db.close();
    fs::copy(world.path("wal.db"), world.path("twin.db")).unwrap();
    copy_tree(&world.path("wal.db-btrlog"), &world.path("twin.db-btrlog"));
    for file in ["empty.db", "stale", "twin.db"] {
        assert_says(&world.refusal(file, "wal"), "its primary is another file");
    }
    assert!(!world.path("empty.db").exists() && !world.path("empty.db-btrlog").exists());
    assert_says(&world.refusal("stale&role=replica", "wal"), "data of its own");
    assert_says(&world.refusal("wal.db", "wall"), "it belongs to log \"wal\"");
    assert_says(&world.refusal(&format!("wal.db&store={}", world.path("").display()), "wal"), "does not have");

    fs::copy(world.path("stale"), world.path("wal.db")).unwrap();
    assert_says(&world.refusal("wal.db", "wal"), "changes that its log lacks");
    assert_eq!(restore(&world.log("wal"), &world.path("wal.db")).unwrap_err().kind, ErrorKind::Conflict);
    fs::write(world.path("wal.db"), "").unwrap();
    assert_says(&world.refusal("wal.db", "wal"), "missing or empty");
    assert_eq!(copy(&world.log("wal"), &world.path("wal.db"), Point::Latest).unwrap_err().kind, ErrorKind::Conflict);
    restore(&world.log("wal"), &world.path("wal.db")).unwrap();
    assert_eq!(world.open("wal.db", "wal").run("SELECT * FROM t"), "1|kept");
}

#[test]
fn a_restore_fences_the_old_primary_and_a_copy_does_not() {
    let world = World::new(3);
    let mut old = world.create("wal", "");
    world.in_copy("wal", Point::Latest, DIGEST);
    old.run("INSERT INTO t VALUES (1, 'old')");
    restore(&world.log("wal"), &world.path("new.db")).unwrap();
    assert_says(&old.fail("SELECT * FROM t"), "no longer the primary");
    old.close();
    assert_says(&world.refusal("wal.db", "wal"), "new.db");
    let mut new = world.open("new.db", "wal");
    assert_eq!(new.run("INSERT INTO t VALUES (2, 'new'); PRAGMA journal_mode; SELECT k FROM t"), "wal 1 2");
    assert_eq!(world.open("wal.db&role=replica", "wal").run("SELECT k FROM t"), "1 2");
}

#[test]
fn a_write_that_bypassed_the_log_is_noticed_and_kept() {
    let world = World::new(0);
    for mode in MODES {
        for when in ["closed", "killed", "unused", "open", "checkpointed"] {
            let (name, file) = (format!("{mode}-{when}"), format!("{mode}-{when}.db"));
            let mut db = world.open(&file, &name);
            db.run(&format!("PRAGMA journal_mode = {mode}; {TABLE}; INSERT INTO t VALUES (1, 'logged')"));
            match when {
                "closed" => std::mem::replace(&mut db, world.shell()).close(),
                "killed" => db = world.shell(),
                "unused" => db.open(&file, &name),
                _ => {}
            }
            let mut plain = world.plain(&file);
            plain.run("UPDATE t SET v = 'bypass'");
            if when == "checkpointed" {
                plain.run("PRAGMA wal_checkpoint(TRUNCATE)");
            }
            plain.close();
            if !matches!(when, "closed" | "killed") {
                assert_says(&db.fail("INSERT INTO t VALUES (2, 'next')"), "changes that its log lacks");
                db.close();
            }
            assert_says(&world.refusal(&file, &name), "changes that its log lacks");
            assert_eq!(world.plain(&file).run("SELECT * FROM t"), "1|bypass", "{name}");
            assert_eq!(world.in_copy(&name, Point::Latest, "SELECT * FROM t"), "1|logged", "{name}");
        }
    }
    fs::remove_dir_all(world.path("wal-open.db-btrlog")).unwrap();
    world.assert_logged(&mut world.open("wal-open.db", "fresh"), "fresh");
}

#[test]
fn a_reader_without_the_extension_is_in_nobodys_way() {
    let world = World::new(0);
    let mut db = world.create("wal", "");
    let mut reader = world.plain("wal.db");
    for count in 1..4 {
        db.run("INSERT INTO t (v) VALUES (0)");
        assert_eq!(reader.run("SELECT count(*) FROM t"), count.to_string());
        if count == 1 {
            db.close()
        } else {
            drop(db)
        }
        db = world.open("wal.db", "wal");
    }
    world.assert_logged(&mut db, "wal");
}

#[test]
fn damage_that_no_commit_touches_is_found_by_a_snapshot() {
    let world = World::new(0);
    let mut db = world.create("wal", "");
    db.run(&format!("{}; PRAGMA wal_checkpoint(TRUNCATE); INSERT INTO t (v) VALUES (1)", insert_blobs(9, 9000)));
    let digest = db.run(DIGEST);
    let file = fs::File::options().write(true).open(world.path("wal.db")).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&file, b"rot", 9000).unwrap();
    assert_says(&db.fail("PRAGMA btrlog_snapshot"), "changes that its log lacks");
    assert_eq!(world.in_copy("wal", Point::Latest, DIGEST), digest);
}

#[test]
fn a_bypassing_commit_in_the_wal_is_noticed_after_a_reboot() {
    let world = World::new(0);
    world.create("wal", "").close();
    world.plain("wal.db").run("INSERT INTO t VALUES (1, 'bypass')");
    world.forget_boot("wal.db");
    assert_says(&world.refusal("wal.db", "wal"), "changes that its log lacks");
    assert_eq!(world.plain("wal.db").run("SELECT v FROM t"), "bypass");
}

/// A simulation of a power loss in which SQLite's WAL loses its end.
#[test]
fn a_wal_that_is_cut_short_costs_no_commit() {
    let world = World::new(0);
    let mut db = world.create("wal", "");
    (0..9).for_each(|_| _ = db.run(&insert_blobs(3, 4000)));
    let digest = db.run(DIGEST);
    drop(db);
    fs::File::options().write(true).open(world.path("wal.db-wal")).unwrap().set_len(70_000).unwrap();
    world.forget_boot("wal.db");
    assert_eq!(world.open("wal.db", "wal").run(DIGEST), digest);
}

/// A simulation: each sector of the file is as it was at some commit since the last sync, and its WAL is gone.
#[test]
fn a_power_loss_costs_no_commit() {
    let (world, mut rng) = (World::new(0), Rng::from_seed(1));
    for mode in MODES {
        world.create(mode, "").close();
        let file = format!("{mode}.db");
        let (mut db, anchor) = (world.open(&file, mode), world.path(&format!("{file}-btrlog/anchor")));
        let (path, synced, mut versions) = (world.path(&file), fs::read(&anchor).unwrap(), Vec::new());
        for round in 0..12 {
            versions.push(fs::read(&path).unwrap());
            db.run(&format!(
                "PRAGMA wal_autocheckpoint = 20; {}; DELETE FROM t WHERE k % 5 = {round}",
                insert_blobs(9, 4000)
            ));
        }
        let digest = db.run(DIGEST);
        drop(db);
        let sector = |at: usize| versions[rng.below(12) as usize].get(at..at + 512).unwrap_or(&[0; 512]).to_vec();
        fs::write(&path, (0..versions[8].len()).step_by(512).flat_map(sector).collect::<Vec<_>>()).unwrap();
        fs::write(world.path(&format!("{file}-wal")), "").unwrap();
        fs::write(anchor, synced).unwrap();
        world.forget_boot(&file);
        assert_eq!(world.open(&file, mode).run(DIGEST), digest);
    }
}

#[test]
fn a_log_that_has_gone_back_is_refused() {
    let world = World::new(0);
    world.create("wal", "").close();
    copy_tree(world.cluster.store().as_ref(), &world.path("backup"));
    let mut db = world.open("wal.db", "wal");
    db.run("INSERT INTO t VALUES (1, 'only here')");
    db.close();
    for entry in fs::read_dir(world.cluster.store()).unwrap() {
        let path = entry.unwrap().path();
        fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path)).unwrap();
    }
    copy_tree(&world.path("backup/."), world.cluster.store().as_ref());
    assert_says(&world.refusal("wal.db", "wal"), "lacks commits that this file has had");
    assert_eq!(world.plain("wal.db").run("SELECT v FROM t"), "only here");
}

#[test]
fn the_files_that_each_release_has_left_at_a_kill_open() {
    let releases = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../compatibility/fixtures")).unwrap();
    let mut archives: Vec<_> = releases.map(|release| release.unwrap().path().join("sqlite.tar.gz")).collect();
    archives.retain(|archive| archive.exists());
    assert!(!archives.is_empty());
    for archive in archives {
        let world = World::new(0);
        let mut tar = std::process::Command::new("tar");
        assert!(tar.arg("xzf").arg(archive).current_dir(world.path("")).status().unwrap().success());
        let expected = fs::read_to_string(world.path("expected/rows")).unwrap().trim().replace('\n', " ");
        for mode in MODES {
            // Unpacked, it is a copy of the primary, which may only follow.
            let mut db = world.open(&format!("{mode}.db&store=store&role=replica"), mode);
            assert!(db.run("PRAGMA integrity_check; SELECT * FROM t") == format!("ok {expected}"), "{mode}");
        }
    }
}
