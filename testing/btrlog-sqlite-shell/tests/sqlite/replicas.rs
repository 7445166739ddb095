//! Replicas and standbys.

use btrlog_sqlite::internal::restore;

use crate::world::{DIGEST, MODES, Shell, World, assert_says, eventually, insert_blobs};

#[track_caller]
fn assert_follows(replica: &mut Shell, primary: &mut Shell) {
    replica.run(&format!("PRAGMA btrlog_wait = {}", primary.run("PRAGMA btrlog_position")));
    assert_eq!(replica.run(DIGEST), primary.run(DIGEST));
}

#[test]
fn replicas_follow_through_any_change() {
    let world = World::new(3);
    for mode in MODES {
        let (mut db, file) = (world.create(mode, ""), format!("{mode}-replica.db&role=replica"));
        db.run(&format!("{}; PRAGMA btrlog_snapshot; {}", insert_blobs(50, 2000), insert_blobs(5, 20)));
        let mut replicas = vec![world.open(&file, mode), world.open(&file, mode)];
        assert_eq!(replicas[0].run(DIGEST), db.run(DIGEST), "opening catches up");
        assert_eq!(replicas[1].run("PRAGMA journal_mode = wal; PRAGMA btrlog_role"), format!("{mode} replica"));
        assert_says(&replicas[1].fail("DELETE FROM t"), "readonly");
        for sql in [
            // In WAL mode, this leaves the first page alone.
            "UPDATE t SET v = randomblob(2000) WHERE k = 7".into(),
            "CREATE INDEX by_v ON t (v)".into(),
            format!("PRAGMA journal_mode = delete; PRAGMA page_size = 1024; VACUUM; PRAGMA journal_mode = {mode}"),
            insert_blobs(3, 900_000),
            "DELETE FROM t WHERE k > 9; VACUUM".into(),
        ] {
            db.run(&sql);
            replicas.iter_mut().for_each(|replica| assert_follows(replica, &mut db));
            // The one that was following the log dies.
            replicas.remove(0);
            replicas.push(world.open(&file, mode));
        }
        assert_says(&world.refusal(&format!("{mode}-replica.db"), mode), "open as a replica");
    }
}

#[test]
fn a_replicas_transaction_keeps_its_view_and_others_can_still_read() {
    let world = World::new(0);
    let mut db = world.create("wal", "");
    let [mut slow, mut quick] = [0; 2].map(|_| world.open("replica.db&role=replica&timeout=1s", "wal"));
    slow.run("BEGIN; SELECT * FROM t");
    let position = db.run("INSERT INTO t VALUES (1, 1); PRAGMA btrlog_position");
    assert_says(&quick.fail(&format!("PRAGMA btrlog_wait = {position}")), "end its open transactions");
    assert_eq!(quick.run("PRAGMA busy_timeout = 0; SELECT count(*) FROM t"), "0 0");
    assert_eq!(slow.run("SELECT count(*) FROM t; COMMIT"), "0");
    eventually("the commit", || quick.run("SELECT count(*) FROM t") == "1");
}

#[test]
fn a_replica_survives_a_crash_at_any_step() {
    let world = World::new(3);
    let mut db = world.create("wal", "");
    for (step, has_company) in (1..14).flat_map(|step| [(step, false), (step, true)]) {
        let mut replica = world.open("replica.db&role=replica", "wal");
        assert_follows(&mut replica, &mut db);
        let mut other = has_company.then(|| world.open("replica.db&role=replica", "wal"));
        replica.ask(&format!(".crash {step}"));
        let position = db.run(&format!("{}; PRAGMA btrlog_position", insert_blobs(2, 5000)));
        replica.ask(&format!("PRAGMA btrlog_wait = {position}"));
        drop(replica);
        other.iter_mut().for_each(|other| assert_follows(other, &mut db));
    }
}

#[test]
fn a_replica_that_retention_has_left_behind_starts_again() {
    let world = World::new(0);
    let mut db = world.create("delete", "retain=0s");
    world.open("closed.db&role=replica", "delete").close();
    let mut paused = world.open("paused.db&role=replica", "delete");
    paused.run(DIGEST);
    paused.signal("STOP");
    db.run(&format!("{}; PRAGMA btrlog_snapshot", insert_blobs(5, 5000)));
    db.close();
    let mut db = world.open("delete.db", "delete");
    let position = db.run("INSERT INTO t (v) VALUES (1); PRAGMA btrlog_snapshot");
    assert!(world.log("delete").info().unwrap().first_lsn > position.parse().unwrap());
    paused.signal("CONT");
    assert_follows(&mut paused, &mut db);
    assert_follows(&mut world.open("closed.db&role=replica", "delete"), &mut db);
}

#[test]
fn a_replica_that_cannot_follow_says_so() {
    let world = World::new(0);
    let mut db = world.create("wal", "");
    let mut replica = world.open("replica.db&role=replica", "wal");
    world.plain("replica.db").run("CREATE TABLE bypass (k)");
    db.run("INSERT INTO t VALUES (1, 1)");
    eventually("a stop", || replica.run("PRAGMA btrlog_role") == "stopped");
    assert_says(&replica.fail("SELECT * FROM t"), "changes that its log lacks");
}

#[test]
fn a_standby_takes_over_and_the_old_primary_serves_nothing() {
    for (nodes, mode) in [(3, "wal"), (0, "delete")] {
        let world = World::new(nodes);
        // Both machines have the same configuration.
        let mut old = world.create(mode, "role=standby&lease=1s");
        let mut beside = world.open(&format!("{mode}.db&role=standby&lease=1s"), mode);
        let mut new = world.open("new.db&role=standby&lease=1s", mode);
        let mut replica = world.open("replica.db&role=replica", mode);
        // A visit does not make that one a standby for good.
        world.open("replica.db&role=standby", mode).close();
        old.run("INSERT INTO t VALUES (1, 'old')");
        assert_eq!(beside.run("SELECT v FROM t"), "old");
        assert_says(&new.fail("DELETE FROM t"), "it is a replica");

        [&old, &beside].iter().for_each(|process| process.signal("STOP"));
        eventually("a takeover", || new.run("PRAGMA btrlog_role") == "primary");
        assert_eq!(new.run("UPDATE t SET v = 'new'; PRAGMA journal_mode; SELECT v FROM t"), format!("{mode} new"));
        [&old, &beside].iter().for_each(|process| process.signal("CONT"));
        for deposed in [&mut beside, &mut old] {
            assert_says(&deposed.fail("SELECT v FROM t"), "no longer the primary");
            deposed.fail("INSERT INTO t VALUES (2, 'lost')");
        }
        assert_follows(&mut replica, &mut new);

        // It comes back as a standby, and takes over in its turn.
        beside.close();
        old.open(&format!("{mode}.db&role=standby&lease=1s"), mode);
        assert_follows(&mut old, &mut new);
        new.run("INSERT INTO t VALUES (3, 'last')");
        new.close();
        // Its reads meet no lock meanwhile.
        old.run("PRAGMA busy_timeout = 0");
        let began = std::time::Instant::now();
        while old.run("PRAGMA btrlog_role; SELECT min(k) FROM t") != "primary 1" {
            assert!(began.elapsed().as_secs() < 90, "no second takeover");
        }
        old.run("PRAGMA busy_timeout = 60000");
        assert_eq!(old.run("INSERT INTO t VALUES (4, 'back'); SELECT v FROM t"), "new last back");
        assert_follows(&mut replica, &mut old);
        world.assert_logged(&mut old, mode);

        restore(&world.log(mode), &world.path("restored.db")).unwrap();
        let mut restored = world.open("restored.db", mode);
        restored.run("DELETE FROM t WHERE k = 1");
        assert_follows(&mut replica, &mut restored);
    }
}
