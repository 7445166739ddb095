//! The bridge: what it acknowledges, what it outlasts and which servers it refuses.

use std::fs;

use rustix::process::Signal;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::postgres::{Site, assert_has};
use crate::harness::process::{Process, eventually};

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_commit_waits_for_the_quorum_and_the_bridge_outlasts_failures() {
    let site = Site::new();
    let (server, bridge) = site.protected("one");
    let mut keys = server.insert(5);

    [0, 1].into_iter().for_each(|node| site.cluster.pause(node));
    let before = server.query("SELECT pg_current_wal_insert_lsn()");
    let session = server.hanging_insert();
    eventually("it warns", || bridge.stderr().contains("the log does not commit"));
    let confirmed = format!(
        "SELECT greatest(write_lsn, flush_lsn) <= '{before}' FROM pg_stat_replication WHERE state = 'streaming'"
    );
    assert_eq!(server.query(&confirmed), "t");
    [0, 1].into_iter().for_each(|node| site.cluster.resume(node));
    keys.insert(session.line());

    let load = server.load();
    for _ in 0..3 {
        keys.extend(load.take(30));
        server.query("SELECT pg_terminate_backend(pid) FROM pg_stat_replication");
        assert_eq!(bridge.json_line()["event"], "streaming");
    }
    // A second bridge replaces the first, and the slot is made again if it is lost.
    let second = site.bridge(&server);
    bridge.wait().exits(5, "");
    keys.extend(load.take(30));
    second.stop(Signal::TERM).ok();
    assert_eq!(site.cluster.json("info db")["open"], false);
    let slot = "SELECT active FROM pg_replication_slots";
    eventually("the slot is free", || server.query(slot) == "f");
    server.query("SELECT pg_drop_replication_slot('btrlog')");
    let bridge = site.bridge(&server);
    keys.extend(load.take(300));

    // It crashes, and comes back at the same address.
    let backend = server.query("SELECT pid FROM pg_stat_activity WHERE backend_type = 'checkpointer'");
    rustix::process::kill_process(rustix::process::Pid::from_raw(backend.parse().unwrap()).unwrap(), Signal::KILL)
        .unwrap();
    keys.extend(load.finish());
    assert_eq!(bridge.json_line()["event"], "streaming");
    keys.extend(server.insert(5));
    server.shut_down();
    assert_has(&site.restored("two", &[]), &keys);
    bridge.wait().exits(5, "");
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_server_that_does_not_continue_the_log_is_refused_without_harm() {
    let site = Site::new();
    let (server, bridge) = site.protected("one");
    server.shut_down();
    bridge.stop(Signal::TERM).ok();
    site.copy("one", "clone");
    let (server, clone) = (site.start("one"), site.start("clone"));
    let bridge = site.bridge(&server);
    server.insert(20);

    let epoch = site.cluster.json("info db")["epoch"].clone();
    site.spawn("pg stream db", &site.create("other")).wait().exits(4, "belongs to system");
    site.spawn("pg stream db", &clone).wait().exits(4, "it ends at");
    site.spawn("pg stream db --application-name typo", &server).wait().exits(2, "waits for btrlog");
    clone.alone("INSERT INTO keys SELECT gen_random_uuid(), repeat('z', 1000) FROM generate_series(1, 200)");
    site.spawn("pg stream db", &clone).wait().exits(4, "is different");
    server.churn(4);
    site.spawn("pg backup db", &clone).wait().exits(4, "another server's");
    assert_eq!(site.cluster.json("info db")["epoch"], epoch);

    site.cluster.run("create used").ok();
    site.cluster.pipe("append used", "x\n").ok();
    site.spawn("pg stream used", &server).wait().exits(4, "other records");
    site.cluster.pipe("append db --take-over", "x\n").exits(5, "term");

    // The server gives up on the slot while the bridge is down.
    bridge.stop(Signal::TERM).ok();
    server.set("max_slot_wal_keep_size", "1MB");
    server.alone("SELECT pg_logical_emit_message(true, '', repeat('y', 5000000))");
    (0..2).for_each(|_| _ = server.query("CHECKPOINT"));
    for _ in 0..2 {
        site.spawn("pg stream db", &server).wait().exits(8, "Stream to a new log");
    }
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn it_follows_a_promoted_standby_unless_that_lacks_commits() {
    let site = Site::new();
    let (primary, bridge) = site.protected("primary");
    let standbys = ["lagging", "current"].map(|name| {
        let replica = site.replica(name, &primary);
        replica.set("wal_keep_size", "64MB");
        replica
    });
    let [lagging, current] = &standbys;
    lagging.query("SELECT pg_promote()");
    let mut keys = primary.insert(5);
    site.spawn("pg stream db", lagging).wait().exits(4, "lacks WAL that the log has");

    // The standby gets further than the log, and the bridge finds it among two hosts.
    bridge.stop(Signal::TERM).ok();
    keys.insert(primary.alone("INSERT INTO keys DEFAULT VALUES RETURNING key").trim().into());
    let (ip, ports) = (current.address.ip(), [primary.address.port(), current.address.port()]);
    let address = primary.address;
    primary.shut_down();
    let source = format!("postgresql://bridge@{ip}:{},{ip}:{}", ports[0], ports[1]);
    let bridge = Process::spawn(&mut site.command("pg stream db --json", &source));
    eventually("it waits", || bridge.stderr().contains("it is a standby"));
    current.query("SELECT pg_promote()");
    assert_eq!([1, 2].map(|_| bridge.json_line()["timeline"].clone()), [1, 2]);
    keys.extend(current.insert(5));

    // The old primary comes back, and is the first of the hosts.
    let _primary = site.launch_at("primary", address).ready();
    current.query("SELECT pg_terminate_backend(pid) FROM pg_stat_replication");
    assert_eq!(bridge.json_line()["timeline"], 2);
    keys.extend(current.insert(5));
    assert_eq!(site.restored("new", &["--take-over"]).keys(), keys);
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_log_that_ends_within_a_record_restores_and_goes_on() {
    let site = Site::new();
    site.cluster.run("create db --mode bucket --puts-per-second 5 --segment-size 1MiB").ok();
    let (server, bridge) = site.protected("one");
    let keys = server.insert(2);
    let end = || {
        let end = site.cluster.json("pg info db")["timelines"][0]["end"].as_str().unwrap().to_owned();
        u64::from_str_radix(end.strip_prefix("0/").unwrap(), 16).unwrap()
    };
    let before = end();
    let _session =
        Process::spawn(server.psql().args(["-c", "SELECT pg_logical_emit_message(true, '', repeat('y', 80000000))"]));
    eventually("a part is in the log", || end() > before + (3 << 20));
    drop((bridge, server));
    fs::remove_dir_all(site.path("one")).unwrap();

    let restored = site.restore("two", &[]).json();
    let until = u64::from_str_radix(restored["wal_end"].as_str().unwrap().strip_prefix("0/").unwrap(), 16).unwrap();
    assert!(until + (2 << 20) < end(), "the whole record has arrived");
    let server = site.start("two");
    let _bridge = site.bridge(&server);
    let keys = &keys | &server.insert(2);
    assert_eq!(site.restored("three", &["--take-over"]).keys(), keys);
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn it_says_which_settings_to_change_and_its_remedies_work() {
    let site = Site::new();
    let server = site.create("one");
    let wrong = [
        ("synchronous_standby_names", "*"),
        ("synchronous_commit", "local"),
        ("max_slot_wal_keep_size", "-1"),
        ("fsync", "off"),
    ];
    wrong.iter().for_each(|(setting, value)| server.set(setting, value));
    let warnings = || {
        let bridge = site.spawn("pg stream db --application-name Log-1", &server);
        assert!(bridge.line().starts_with("streaming timeline 1 from 0/"));
        bridge.stop(Signal::TERM).stderr
    };
    let said = warnings();
    let remedies: Vec<_> = said.lines().filter_map(|line| Some(line.split_once("Run: ")?.1)).collect();
    assert_eq!(remedies.len(), wrong.len(), "{said}");
    Process::spawn(&mut server.psql()).finish(remedies.join("\n")).ok();
    server.reload();
    let said = warnings();
    assert!(said.contains("no base backup") && !said.contains("Run: "), "{said}");
    assert_eq!(server.query("SELECT slot_name FROM pg_replication_slots"), "log_1");
}

#[test]
fn mistakes_are_refused_before_anything_is_done() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    let address = crate::harness::cluster::private_address(0);
    let source = format!("--source postgresql://me:hunter2@{address}");
    for misplaced in ["--source port=1 password=hunter2", "--source x=y postgres://me:hunter2@db"] {
        let outcome = cluster.run(&format!("pg stream db {misplaced}"));
        assert!(outcome.code == Some(2) && !outcome.stderr.contains("hunter2"), "{}", outcome.stderr);
    }
    cluster.run("pg stream db --source hunter2").exits(2, "connection string is malformed");
    cluster.run(&format!("pg stream db {source} --application-name a*")).exits(2, "application name");
    cluster.run(&format!("pg stream db {source} --slot A\"")).exits(2, "slot's name");
    cluster.run("create chain --mode chain").ok();
    cluster.run(&format!("pg stream chain {source}")).exits(2, "quorum or bucket");
    cluster.run("pg restore db --pgdata data").exits(3, "");
    assert!(!cluster.directory.path().join("data").exists());
    let outcome = cluster.run(&format!("pg stream db {source} --timeout 100ms"));
    outcome.exits(6, "check that the server is running");
    assert!(!outcome.stderr.contains("hunter2"));
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn a_bridge_whose_output_nobody_reads_goes_on_and_stops() {
    let site = Site::new();
    let (server, first) = site.protected("one");
    first.stop(Signal::TERM).ok();
    let (bridge, _reader) = Process::spawn_unread(&mut site.command("pg stream db", &server.source()));
    for _ in 0..2 {
        assert_eq!(server.insert(2).len(), 2);
        server.query("SELECT pg_terminate_backend(pid) FROM pg_stat_replication");
    }
    bridge.stop(Signal::TERM).ok();
    assert_eq!(site.cluster.json("info db")["open"], false);
}
