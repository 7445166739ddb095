//! Points in time, copies, tablespaces and retention.

use std::fs;

use crate::harness::postgres::{Keys, Site, assert_has, hand_over};
use crate::pg::drill::objects;

fn union<const N: usize>(parts: [&Keys; N]) -> Keys {
    parts.into_iter().flatten().cloned().collect()
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_restore_goes_back_to_a_time_or_a_position_and_across_branches() {
    let site = Site::new();
    let (server, bridge) = site.protected("one");
    let first = server.insert(5);
    let (time, position) = (server.query("SELECT now()"), server.query("SELECT pg_current_wal_insert_lsn()"));
    let second = server.insert(5);
    site.back_up(&server, "");
    let third = server.insert(5);
    let late = server.query("SELECT now()");
    server.query("CHECKPOINT");

    // Neither a refusal nor a copy disturbs the primary.
    site.restore("x", &["--target-time", "2001-01-01 00:00Z"]).exits(3, "ends before the target");
    site.restore("x", &["--target-time", "2020-01-01 00:00"]).exits(2, "offset from UTC");
    site.restore("x", &["--target-lsn", "5/0"]).exits(3, "before the target");
    site.restore("x", &["--timeline", "2"]).exits(3, "no timeline 2");
    site.restore("x", &["--backup", "12"]).exits(3, "no backup \"12\"");
    site.restore("one", &[]).exits(4, "not empty");
    assert!(!site.path("x").exists());
    let copy = site.restored("copy", &["--copy", "--target-lsn", &position]);
    assert_eq!((copy.keys(), copy.insert(1).len()), (first.clone(), 1));
    site.spawn("pg stream db", &copy).wait().exits(4, "is a copy");
    server.churn(0);

    let two = site.restored("two", &["--target-time", &time, "--take-over"]);
    bridge.wait().exits(5, "");
    let _bridge = site.bridge(&two);
    assert_eq!(two.keys(), first);
    let branch = two.insert(5);

    // The newer backup is on the abandoned branch.
    assert!(site.cluster.run("pg info db").ok().contains("abandoned"));
    assert_eq!(site.restored("end", &["--copy"]).keys(), union([&first, &branch]));
    assert_eq!(site.restored("late", &["--copy", "--target-time", &late]).keys(), union([&first, &second, &third]));

    let three = site.restored("three", &["--timeline", "1", "--take-over"]);
    let _bridge = site.bridge(&three);
    let last = three.insert(5);
    assert_eq!(site.restored("four", &["--take-over"]).keys(), union([&first, &second, &third, &last]));
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn retention_trims_only_to_the_oldest_backup_kept() {
    let site = Site::new();
    site.cluster.run("create db --segment-size 1MiB").ok();
    let (server, _bridge) = site.protected("one");
    let mut keys = server.insert(5);
    server.churn(3);
    let first_lsn = || site.cluster.json("info db")["first_lsn"].as_u64().unwrap();
    assert_eq!(site.cluster.json("trim db --before 5")["first_lsn"], 1);

    let server = site.restored("two", &["--take-over"]);
    let _bridge = site.bridge(&server);
    let second = site.back_up(&server, "--keep 2");
    let before = (first_lsn(), objects(&site, "/files-"));
    keys.extend(server.insert(5));
    server.churn(3);
    site.back_up(&server, "--keep 2");
    let info = site.cluster.json("pg info db");
    assert_eq!((&info["backups"][0], &info["timelines"][0]["timeline"]), (&second, &2.into()));
    assert!(first_lsn() > before.0 && !before.1[0].exists() && objects(&site, "/files-").len() == 2);
    assert!(objects(&site, "/index/00000001").is_empty());
    site.cluster.run("pg fetch-wal db 000000010000000000000003 out").exits(207, "no longer keeps");

    // A restore that is under way keeps its backup.
    site.restore("three", &["--take-over", "--backup", second["backup"].as_str().unwrap()]).ok();
    assert_eq!(site.cluster.json("pg prune db --keep 1")["removed"], 0);
    let server = site.start("three");
    let _bridge = site.bridge(&server);
    keys.extend(server.insert(5));
    assert_eq!(site.cluster.json("pg prune db --keep 1")["removed"], 1);
    site.cluster.run("pg prune db --keep 0").exits(2, "1 or more");
    assert_eq!(site.restored("four", &["--take-over"]).keys(), keys);
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn tablespaces_move_and_a_damaged_backup_leaves_nothing() {
    let site = Site::new();
    let server = site.create("one");
    site.spawn("pg backup db --timeout 1s", &server).wait().exits(3, "");
    let _bridge = site.bridge(&server);
    site.restore("two", &[]).exits(3, "no base backup");
    let space = site.path("old space");
    fs::create_dir(&space).unwrap();
    hand_over(&space);
    server.query(&format!("CREATE TABLESPACE other LOCATION '{}'", space.display()));
    server.query("ALTER TABLE keys SET TABLESPACE other");
    let mut keys = server.insert(5);
    site.back_up(&server, "");

    let mapping = format!("{}/=new space", space.display());
    site.restore("two", &[]).exits(4, "--tablespace");
    site.restore("two", &["--tablespace", "/typo=x"]).exits(2, "old space");
    let object = objects(&site, "/pack-").pop().unwrap();
    let mut bytes = fs::read(&object).unwrap();
    fs::remove_file(&object).unwrap();
    site.restore("two", &["--tablespace", &mapping]).exits(8, "is missing");
    keys.extend(server.insert(5));

    bytes[99] ^= 1;
    fs::write(&object, &bytes).unwrap();
    site.restore("two", &["--tablespace", &mapping, "--take-over"]).exits(8, "is damaged: put it back");
    site.cluster.run("verify db").exits(8, "is damaged: put it back");
    keys.extend(server.insert(1));
    assert!(!site.path("two").exists() && !site.path("new space").exists());
    bytes[99] ^= 1;
    fs::write(&object, &bytes).unwrap();
    site.cluster.run("verify db").ok();
    drop(server);
    fs::remove_dir_all(space).unwrap();
    assert_eq!(site.restored("two", &["--tablespace", &mapping]).keys(), keys);
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn without_the_nodes_a_restore_fails_and_fences_nothing() {
    let mut site = Site::with(crate::harness::cluster::Setup::AUTO, "");
    let (server, bridge) = site.protected("one");
    let load = server.load();
    let busy = load.take(100);
    let reader = std::thread::spawn(move || load.finish());
    assert_has(&site.restored("busy", &["--copy"]), &busy);

    site.cluster.kill(0..3);
    drop(bridge);
    site.restore("two", &["--copy", "--timeout", "2s"]).exits(6, "last commits cannot be read");
    site.restore("two", &["--timeout", "2s"]).exits(6, "");
    site.cluster.restart(0..3);
    let _bridge = site.bridge(&server);
    let keys = server.insert(5);
    drop(server);
    assert_has(&site.restored("two", &[]), &(&keys | &reader.join().unwrap()));
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_restored_server_waits_for_its_bridge_and_keeps_its_wal_until_then() {
    let site = Site::new();
    let server = site.create("one");
    // The backup is from before the server was told to wait.
    server.set("synchronous_standby_names", "FIRST 2 (btrlog, retired)");
    server.set("synchronous_commit", "local");
    let _bridge = site.bridge(&server);
    site.back_up(&server, "");

    let server = site.restored("two", &["--take-over"]);
    let session = server.hanging_insert();
    for _ in 0..2 {
        server.alone("SELECT pg_logical_emit_message(true, '', repeat('y', 2000000))");
        server.query("CHECKPOINT");
    }
    let _bridge = site.bridge(&server);
    let keys = Keys::from([session.line()]);
    assert_eq!(site.restored("three", &["--take-over"]).keys(), keys);
}
