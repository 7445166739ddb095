//! A COMMIT that returns is in the log, and one that the log refuses is nowhere.

use btrlog_sqlite::internal::Point;

use crate::world::{DIGEST, MODES, TABLE, World, assert_says, insert_blobs};

#[test]
fn a_commit_is_in_the_log_in_every_mode() {
    let world = World::new(0);
    for mode in ["wal", "delete", "truncate", "persist", "memory"] {
        let mut db = world.create(mode, "stale_reads=on");
        for locking in ["normal", "exclusive"] {
            for level in ["off", "normal", "full", "extra"] {
                db.run(&format!("PRAGMA locking_mode = {locking}; PRAGMA synchronous = {level}"));
                db.run(&format!("{}; UPDATE t SET v = randomblob(90) WHERE k % 3 = 0", insert_blobs(5, 3000)));
                world.assert_logged(&mut db, mode);
            }
        }
        let digest = db.run(DIGEST);
        db.close();
        assert_eq!(world.plain(&format!("{mode}.db")).run(DIGEST), digest);
        // That reader has changed nothing.
        let mut db = world.open(&format!("{mode}.db&stale_reads=on"), mode);
        db.run("PRAGMA locking_mode = exclusive; INSERT INTO t (v) VALUES (1); INSERT INTO t (v) VALUES (2)");
        world.assert_logged(&mut db, mode);
    }
}

#[test]
fn spills_rollbacks_vacuums_and_new_page_sizes_are_logged() {
    let world = World::new(0);
    for mode in MODES {
        let mut db = world.create(mode, "");
        db.run(&format!("PRAGMA cache_size = 5; PRAGMA mmap_size = 1000000; {}", insert_blobs(300, 5000)));
        for sql in [
            "DELETE FROM t WHERE k > 100".into(),
            // Free pages are not journalled, so these keep what is rolled back.
            format!("BEGIN; {}; ROLLBACK; {}", insert_blobs(150, 5000), insert_blobs(150, 100)),
            format!(
                "BEGIN; SAVEPOINT s; {}; ROLLBACK TO s; {}; COMMIT",
                insert_blobs(400, 5000),
                insert_blobs(9, 9000)
            ),
            "DELETE FROM t WHERE k % 2; VACUUM".into(),
            format!("PRAGMA journal_mode = delete; PRAGMA page_size = 512; VACUUM; PRAGMA journal_mode = {mode}"),
            insert_blobs(20, 700),
            format!("PRAGMA journal_mode = delete; PRAGMA page_size = 65536; VACUUM; PRAGMA journal_mode = {mode}"),
            format!("PRAGMA auto_vacuum = full; VACUUM; {}; DELETE FROM t WHERE k > 50", insert_blobs(9, 200_000)),
            format!("PRAGMA wal_checkpoint(TRUNCATE); {}", insert_blobs(3, 100_000)),
            "CREATE TEMP TABLE scratch AS SELECT * FROM t; UPDATE t SET v = v".into(),
        ] {
            db.run(&sql);
            world.assert_logged(&mut db, mode);
        }
        assert_eq!(
            world.in_copy(mode, Point::Latest, "PRAGMA page_size; PRAGMA journal_mode"),
            format!("65536 {mode}")
        );
        assert_eq!(db.printed(), "");
    }
}

#[test]
fn a_large_transaction_takes_bounded_memory() {
    let world = World::new(0);
    for mode in MODES {
        let mut db = world.create(mode, "");
        db.run(&insert_blobs(1, 1).replace("i < 1", "i < 300").replace("randomblob(1)", "zeroblob(999999) || i"));
        let memory: u64 = db.run(".memory").parse().unwrap();
        assert!(memory < 150 << 10, "{memory} KiB for 300 MB");
        assert_eq!(world.in_copy(mode, Point::Latest, "SELECT count(*) FROM t"), "300");
    }
}

#[test]
fn a_small_insert_logs_little() {
    let world = World::new(3);
    let mut db = world.create("wal", "");
    db.run("CREATE INDEX by_v ON t (substr(v, 1, 16))");
    (0..300).for_each(|_| _ = db.run("INSERT INTO t (v) VALUES (randomblob(100))"));
    let bytes: usize = world.log("wal").scan(..).map(|record| record.unwrap().data().len()).sum();
    assert!(bytes < 300 * 1024, "{bytes}");
}

#[test]
fn a_refused_commit_leaves_nothing() {
    let world = World::new(0);
    for mode in MODES {
        let mut db = world.create(mode, "lease=1s");
        db.run("INSERT INTO t VALUES (1, 'kept')");
        db.run(&format!("PRAGMA cache_size = 5; BEGIN; {}", insert_blobs(100, 3000)));
        world.log(mode).fence().unwrap();
        assert_says(&db.fail("COMMIT"), "no longer the primary");
        assert_says(&db.fail("SELECT * FROM t"), "no longer the primary");
        assert_eq!(db.run("PRAGMA btrlog_role"), "stopped");
        drop(db);
        assert_eq!(world.plain(&format!("{mode}.db")).run("SELECT * FROM t"), "1|kept");
        assert_eq!(world.in_copy(mode, Point::Latest, "SELECT * FROM t"), "1|kept");
        // Nobody else has become the primary.
        world.open(&format!("{mode}.db"), mode).run("INSERT INTO t VALUES (2, 'again')");
    }
}

#[test]
fn a_commit_whose_outcome_was_unknown_takes_effect_before_the_next() {
    let mut world = World::new(3);
    for mode in MODES {
        let mut db = world.create(mode, "timeout=2s");
        db.run("BEGIN; INSERT INTO t VALUES (1, 'in doubt')");
        (0..2).for_each(|node| world.cluster.stop_node(node));
        assert_says(&db.fail("COMMIT"), "may yet take effect");
        (0..2).for_each(|node| world.cluster.start_node(node).unwrap());
        crate::world::eventually("a commit", || db.ask("INSERT OR IGNORE INTO t VALUES (2, 'next')").unwrap().is_ok());
        assert_eq!(db.run("SELECT k FROM t"), "1 2");
        world.assert_logged(&mut db, mode);
    }
}

/// SQLite before 3.50.2 leaves the first commit without a checksum, and loses both at a crash.
#[test]
fn a_commit_after_a_spill_and_a_rollback_to_survives_a_crash() {
    let world = World::new(0);
    for (file, has_company) in [("alone", false), ("beside", true)] {
        let mut db = world.open(file, file);
        db.run(&format!("PRAGMA journal_mode = wal; {TABLE}"));
        // It has the file open, and has not read it yet.
        let other = has_company.then(|| world.open(file, file));
        db.run(&format!("PRAGMA cache_size = 1; BEGIN; SAVEPOINT s; {}", insert_blobs(6, 3000)));
        db.run("UPDATE t SET v = randomblob(3000) WHERE k > 3; ROLLBACK TO s; INSERT INTO t (v) VALUES (1); COMMIT");
        db.run("INSERT INTO t (v) VALUES (2)");
        drop(db);
        let mut db = other.unwrap_or_else(|| world.open(file, file));
        assert_eq!(db.run("SELECT v FROM t; INSERT INTO t (v) VALUES (3)"), "1 2");
        world.assert_logged(&mut db, file);
    }
}

#[test]
fn a_rollback_that_has_spilled_into_free_pages_logs_nothing() {
    let world = World::new(0);
    let mut db = world.create("delete", "stale_reads=on");
    db.run(&format!("PRAGMA cache_size = 5; {}; DELETE FROM t", insert_blobs(200, 5000)));
    for locking in ["normal", "exclusive", "exclusive"] {
        let position = db.run("PRAGMA btrlog_position");
        db.run(&format!("PRAGMA locking_mode = {locking}; BEGIN; {}; ROLLBACK", insert_blobs(150, 5000)));
        assert_eq!(db.run("PRAGMA btrlog_position"), position);
        db.run(&insert_blobs(20, 5000));
        world.assert_logged(&mut db, "delete");
    }
}

#[test]
fn what_cannot_be_made_safe_is_refused() {
    let world = World::new(0);
    let mut db = world.create("delete", "");
    world.plain("plain.db").run(&format!("{TABLE}; INSERT INTO t VALUES (7, 7)"));
    db.run(&format!("ATTACH '{}' AS other; CREATE TABLE other.u (k)", World::uri("other.db", "other")));
    db.run("ATTACH 'plain.db' AS plain; INSERT INTO t SELECT * FROM plain.t; VACUUM INTO 'export.db'");
    for (sql, cause) in [
        ("PRAGMA journal_mode = OFF", "without a journal"),
        ("PRAGMA locking_mode = EXCLUSIVE", "stale_reads=on"),
        ("PRAGMA btrlog_postion", "no such pragma"),
        ("BEGIN; DELETE FROM t; INSERT INTO u VALUES (1); COMMIT", "cannot commit together"),
        ("DELETE FROM plain.t", "vfs=unix"),
    ] {
        assert_says(&db.fail(sql), cause);
    }
    assert_eq!(db.run("SELECT count(*) FROM u; SELECT k FROM t"), "0 7");
    assert_says(&db.run("PRAGMA btrlog_error"), "vfs=unix");
    assert_eq!(world.plain("export.db").run(DIGEST), world.assert_logged(&mut db, "delete"));

    for (more, cause) in [
        ("rol=replica", "\"rol\" is unknown"),
        ("role=leader", "choose primary"),
        ("nolock=1", "leave it out"),
        ("cache=shared", "stale_reads=on"),
        ("retain=7", "no duration"),
        ("lease=1ms", "100ms to 1h"),
        ("log=twice", "given twice"),
        ("store=", "no store is named"),
        ("role=replica", "start the primary first"),
    ] {
        assert_says(&world.refusal(&format!("new.db&{more}"), "new"), cause);
    }
    assert_says(&world.shell().fail(".open file:new.db?vfs=btrlog"), "add log=NAME");
    for log in ["new?role=replica", "new;role=replica", "new%20", "%22new%22"] {
        assert_says(&world.refusal("new.db", log), "part parameters with &");
    }
    assert_says(&world.refusal("absent/new.db", "new"), "check its path");
    assert!(!world.path("new.db").exists() && world.client.log("new").is_err());
    world.client.create("events", Default::default()).unwrap().append(&["event"]).unwrap();
    assert_says(&world.refusal("events.db", "events"), "other records");
}
