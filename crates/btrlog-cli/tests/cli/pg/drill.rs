//! PostgreSQL survives the loss of its machine, and never opens with commits missing.

use std::fs;
use std::path::PathBuf;

use rustix::process::Signal;

use crate::harness::cluster::Setup;
use crate::harness::postgres::{Site, assert_has};
use crate::harness::process::Process;

fn drill(setup: Setup) {
    let mut site = Site::with(setup, "");
    let (mut server, mut bridge) = site.protected("data");
    let mut acknowledged = server.insert(10);
    for round in 0..3 {
        let load = server.load();
        acknowledged.extend(load.take(200));
        server.churn(2);
        acknowledged.extend(load.take(100 + 37 * round));
        // Commits are in flight at each of them.
        site.cluster.kill([round]);
        bridge.signal(Signal::KILL);
        server.kill();
        acknowledged.extend(load.finish());
        fs::remove_dir_all(&server.data).unwrap();

        assert_eq!(site.restore("data", &[]).json()["new_timeline"], round + 2);
        server = site.launch("data");
        bridge = site.bridge(&server);
        assert_has(&server, &acknowledged);
        assert!(!server.data.join("btrlog.recovery.conf").exists());
        site.cluster.restart([round]);
    }
    assert_eq!(server.insert(1).len(), 1);
    let info = site.cluster.json("pg info db");
    assert_eq!((info["backups"].as_array().unwrap().len(), &info["timelines"][3]["timeline"]), (1, &4.into()));
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn three_losses_from_one_backup() {
    drill(Setup::AUTO);
}

#[test]
#[ignore = "needs PostgreSQL and MinIO: run it under .ci/with-postgres and .ci/with-minio"]
fn three_losses_on_minio() {
    drill(Setup::MINIO);
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn the_old_primary_gets_no_more_commits() {
    let site = Site::new();
    let (mut old, bridge) = site.protected("old");
    let load = old.load();
    let mut acknowledged = load.take(50);
    let reader = std::thread::spawn(move || load.finish());
    site.restore("new", &[]).exits(4, "streaming from a live server");
    site.restore("new", &["--take-over"]).ok();
    bridge.wait().exits(5, "");
    // Not even if a supervisor starts its bridge again.
    site.spawn("pg stream db", &old).wait().exits(5, "timeline 2 has replaced this server");
    let new = site.start("new");
    let new_bridge = site.bridge(&new);
    site.spawn("pg stream db", &old).wait().exits(5, "timeline 2 has replaced this server");
    site.spawn("pg backup db", &old).wait().exits(5, "timeline 2 has replaced this server");

    let session = old.hanging_insert();
    acknowledged.extend(new.insert(5));
    old.kill();
    assert_eq!(session.wait().stdout, b"");
    acknowledged.extend(reader.join().unwrap());
    assert_has(&new, &acknowledged);

    // An idle bridge learns of it too, and the second restore replaces the first.
    site.restore("third", &["--take-over"]).ok();
    new_bridge.wait().exits(5, "");
    assert_eq!(site.restore("fourth", &[]).json()["new_timeline"], 4);
    assert!(site.launch("third").never_opens().contains("another restore has replaced this one"));
    let fourth = site.start("fourth");
    assert_eq!(site.spawn("pg stream db --json", &fourth).json_line()["timeline"], 4);
    assert_has(&fourth, &acknowledged);
}

/// The store's files that have `part` in their paths, in order.
pub fn objects(site: &Site, part: &str) -> Vec<PathBuf> {
    let found =
        Process::spawn(std::process::Command::new("find").args([&site.cluster.store, "-type", "f"])).wait().ok();
    let mut paths: Vec<_> = found.lines().filter(|path| path.contains(part)).map(PathBuf::from).collect();
    paths.sort();
    paths
}

#[test]
#[ignore = "needs PostgreSQL: run it under .ci/with-postgres"]
fn recovery_stops_rather_than_opening_a_shortened_database() {
    let site = Site::new();
    site.cluster.run("create db --segment-size 1MiB").ok();
    let (server, _bridge) = site.protected("old");
    let mut acknowledged = server.insert(20);
    server.churn(5);
    acknowledged.extend(server.insert(20));
    site.restore("new", &["--timeout", "1s", "--take-over"]).ok();
    let aside = site.path("aside");

    fs::rename(&site.cluster.store, &aside).unwrap();
    assert!(site.launch("new").never_opens().contains("exit code 20"));
    fs::rename(&aside, &site.cluster.store).unwrap();

    let segments = objects(&site, "/seg/");
    for object in [&segments[segments.len() - 3], &segments[segments.len() - 1]] {
        fs::rename(object, &aside).unwrap();
        assert!(site.launch("new").never_opens().contains("exit code 208"));
        fs::rename(&aside, object).unwrap();
    }

    // The second guard: something between the server and btrlog turns a failure into exit 1.
    let settings = site.path("new/btrlog.recovery.conf");
    let text = fs::read_to_string(&settings).unwrap();
    fs::write(&settings, text.replace("%f %p'", "%f %p || exit 1'")).unwrap();
    fs::rename(&segments[segments.len() - 1], &aside).unwrap();
    assert!(site.launch("new").never_opens().contains("recovery ended before configured recovery target"));
    fs::rename(&aside, &segments[segments.len() - 1]).unwrap();

    // The index is not needed.
    let index = objects(&site, "/index/");
    assert!(index.len() > 5);
    index.iter().for_each(|entry| fs::remove_file(entry).unwrap());
    assert_has(&site.start("new"), &acknowledged);
}

#[test]
fn fetch_wal_never_fails_with_a_code_that_means_the_end() {
    let cluster = crate::harness::cluster::Cluster::start_with(Setup::AUTO, 0, "");
    let fetch = "pg fetch-wal db 000000010000000000000001 out";
    cluster.run(fetch).exits(203, "");
    cluster.run("create db").ok();
    cluster.run(fetch).exits(203, "holds no PostgreSQL server");
    for mistake in ["pg fetch-wal", "pg fetch-wal db x", "--what pg fetch-wal a b c", "pg fetch-wal a b c --timeout x"]
    {
        cluster.run(mistake).exits(202, "error");
    }
    cluster.run(&format!("{fetch} --store ftp://x")).exits(202, "");
    cluster.run(&format!("{fetch} --key missing")).exits(209, "missing");
    assert!(!cluster.directory.path().join("out").exists());

    let mock = btrlog_mock::MockStore::with(Default::default());
    let cluster = cluster.on_mock(&mock);
    cluster.run("create db").ok();
    drop(mock);
    cluster.run(&format!("{fetch} --timeout 200ms")).exits(206, "");
}
