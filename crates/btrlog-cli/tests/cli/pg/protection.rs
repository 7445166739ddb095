//! A bridge that runs protects its server, and a restore stops none that is healthy.

use rustix::process::Signal;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::postgres::{Site, assert_has};
use crate::harness::process::{Process, btrlog, eventually};

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_restore_is_refused_only_while_the_server_lives() {
    for mode in ["quorum", "bucket"] {
        let site = Site::new();
        site.cluster.run(&format!("create db --mode {mode}")).ok();
        let (server, bridge) = site.protected("one");
        site.restore("two", &[]).exits(4, "--take-over");
        assert!(!site.path("two").exists());
        let keys = server.insert(5);

        // Its connection stays open, as when a machine vanishes.
        let sender = server.query("SELECT active_pid FROM pg_replication_slots");
        let sender = rustix::process::Pid::from_raw(sender.parse().unwrap()).unwrap();
        rustix::process::kill_process(sender, Signal::STOP).unwrap();
        let outcome = site.restore("two", &[]);
        rustix::process::kill_process(sender, Signal::CONT).unwrap();
        outcome.ok();
        bridge.wait().exits(5, "");
        assert_has(&site.start("two"), &keys);
    }
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_server_gets_no_second_log_unless_that_is_asked_for() {
    let site = Site::new();
    site.cluster.run("create db --mode bucket").ok();
    let (server, bridge) = site.protected("one");
    bridge.stop(Signal::TERM).ok();
    site.spawn("pg stream typo", &server).wait().exits(4, "belongs to another log");
    site.spawn("pg stream db --store elsewhere", &server).wait().exits(4, "belongs to another log");
    site.spawn("pg stream typo --slot other", &server).wait().exits(4, "belongs to another log");
    assert_eq!(site.cluster.run("list").ok(), "db\n");
    site.cluster.run("create empty").ok();
    site.spawn("pg stream empty", &server).wait().exits(4, "belongs to another log");

    // A log that the server has left would lack commits from then on, or its successor would.
    let moved = site.spawn("pg stream empty --take-slot --json", &server);
    assert_eq!(moved.json_line()["event"], "streaming");
    server.insert(3);
    moved.stop(Signal::TERM).ok();
    site.spawn("pg stream db", &server).wait().exits(4, "another log has the rest");
    let back = site.spawn("pg stream db --take-slot --json", &server);
    assert_eq!(back.json_line()["event"], "streaming");
    server.insert(1);

    // This one has no slot yet.
    let restored = site.restored("two", &["--take-over"]);
    site.spawn("pg stream typo", &restored).wait().exits(4, "restored from a log \"db\"");
    assert_eq!(restored.keys().len(), 4);
    let copy = site.restored("copy", &["--copy"]);
    assert_eq!(site.spawn("pg stream fork --json", &copy).json_line()["event"], "streaming");
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_slot_that_a_failed_start_has_made_is_not_taken_for_another_logs() {
    let mut site = Site::with(Setup::AUTO, "");
    let (server, bridge) = site.protected("one");
    server.set("wal_keep_size", "64MB");
    bridge.stop(Signal::TERM).ok();
    eventually("the slot is free", || server.query("SELECT active FROM pg_replication_slots") == "f");
    server.query("SELECT pg_drop_replication_slot('btrlog')");
    server.alone("INSERT INTO keys DEFAULT VALUES");
    server.query("CHECKPOINT");
    site.cluster.kill(0..3);
    site.spawn("pg stream db --timeout 2s", &server).wait().exits(6, "");
    assert_eq!(server.query("SELECT count(*) FROM pg_replication_slots"), "1");
    site.cluster.restart(0..3);
    let _bridge = site.bridge(&server);
    assert_eq!(server.insert(1).len(), 1);
}

#[test]
fn a_bridge_creates_no_log_in_a_store_that_nobody_has_named() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    let run = |arguments: &str| Process::spawn(btrlog(cluster.directory.path()).args(arguments.split(' '))).wait();
    run("pg stream db --source host=/nowhere").exits(2, "BTRLOG_STORE");
    assert_eq!(run("list").ok(), "");
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_bridge_ends_when_commits_do_not_wait_for_it() {
    let site = Site::new();
    let server = site.create("one");
    let stream = |options: &str| {
        let bridge = site.spawn(&format!("pg stream db --json {options}"), &server);
        assert_eq!(bridge.json_line()["event"], "streaming");
        bridge
    };
    for (setting, wrong, right) in
        [("synchronous_commit", "local", "on"), ("synchronous_standby_names", "ANY 1 (btrlog, other)", "btrlog")]
    {
        let bridge = stream("--timeout 3s");
        server.set(setting, wrong);
        bridge.wait().exits(1, &format!("once it streams, run: ALTER SYSTEM SET {setting}"));
        assert_eq!(site.cluster.json("info db")["open"], false);
        server.set(setting, right);
    }
    server.set("synchronous_standby_names", "");
    stream("--timeout 3s").wait().exits(1, "--asynchronous");

    // Each warning shows that it has looked again, the last one well after its timeout.
    let bridge = stream("--timeout 3s --asynchronous");
    for (setting, wrong) in [("fsync", "off"), ("max_slot_wal_keep_size", "-1"), ("fsync", "off")] {
        let warnings = || bridge.stderr().matches(&format!("{setting} is")).count();
        let before = warnings();
        server.query("ALTER SYSTEM RESET fsync");
        server.query("ALTER SYSTEM RESET max_slot_wal_keep_size");
        server.set(setting, wrong);
        eventually("it warns", || warnings() > before);
    }
    bridge.stop(Signal::TERM).ok();
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn the_newest_segment_can_be_fetched_under_a_busy_bridge() {
    let site = Site::new();
    let (server, _bridge) = site.protected("one");
    let load = server.load();
    load.take(10);
    let reader = std::thread::spawn(move || load.finish());
    for _ in 0..10 {
        let name = server.query("SELECT pg_walfile_name(restart_lsn) FROM pg_replication_slots");
        site.cluster.run(&format!("pg fetch-wal db {name} segment")).ok();
    }
    site.cluster.run("verify db").ok();
    drop(server);
    reader.join().unwrap();
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_backup_relays_each_warning() {
    let site = Site::new();
    let (server, _bridge) = site.protected("one");
    let names = ["first link", "second link", "third link"];
    names.iter().for_each(|name| std::os::unix::fs::symlink("/nowhere", server.data.join(name)).unwrap());
    let outcome = site.spawn("pg backup db", &server).wait();
    assert!(outcome.code == Some(0) && names.iter().all(|name| outcome.stderr.contains(name)), "{}", outcome.stderr);
}
