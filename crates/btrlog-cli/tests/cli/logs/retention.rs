//! Retention and compression, as settings and in effect.

use std::fs;
use std::time::{Duration, SystemTime};

use serde_json::json;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::files;
use crate::harness::process::{eventually, numbered};
use crate::logs::times::append_old;
use crate::logs::{in_every_mode, with_log};

in_every_mode!(tidy_applies_retention_as_far_as_holds_allow, an_append_applies_retention_before_it_exits);

fn first_lsn(cluster: &Cluster) -> u64 {
    cluster.json("info a")["first_lsn"].as_u64().unwrap()
}

/// It is dated ahead, so it outlasts a short retention however slow the test is.
fn append_new(cluster: &Cluster) {
    let time = chrono::DateTime::<chrono::Utc>::from(SystemTime::now() + Duration::from_secs(3600)).to_rfc3339();
    cluster.pipe("append a --format jsonl", json!({ "data": "MTE=", "time": time }).to_string()).quiet();
}

#[test]
fn the_settings_are_shown_changed_and_lifted() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    let settings = |command: &str| {
        let json = cluster.json(command);
        json!([json["compression"], json["retain_age_s"], json["retain_size"]])
    };
    assert_eq!(settings("create plain"), json!(["zstd", null, null]));
    assert!(cluster.run("info plain").quiet().contains("keeps all"));
    let retention = "trims segments older than 7d or beyond the newest 1.5 GiB";
    for command in ["create a --shards 2 --retain-age 7d --retain-size 1.5G --compression none", "info a", "info a/@1"]
    {
        assert!(cluster.run(command).quiet().contains(retention), "{command}");
    }
    assert_eq!(settings("set a --retain-age none"), json!(["none", null, 3 << 29]));
    assert_eq!(settings("set a --retain-size NONE --compression zstd --retain-age 90min"), json!(["zstd", 5400, null]));
    assert_eq!(settings("info a --shard 1"), json!(["zstd", 5400, null]));
    cluster.run("set a --retain-age 0s").exits(2, "none to keep all");
    cluster.run("set a --retain-size 0").exits(2, "none to keep all");
}

fn tidy_applies_retention_as_far_as_holds_allow(mode: &str) {
    let cluster = with_log(mode, "--segment-size 1K");
    append_old(&cluster, 1..=200);
    cluster.run("hold set a backup --at 1").ok();
    cluster.run("hold set a later --at 150").ok();
    assert_eq!(cluster.json("info a")["blocking_hold"], json!(null));
    cluster.run("set a --retain-age 1s").ok();
    let tidy = || cluster.run("tidy a").quiet();
    eventually("the hold is in the way", || (tidy(), cluster.json("info a")).1["blocking_hold"].is_string());
    tidy();
    assert_eq!((first_lsn(&cluster), &cluster.json("info a")["blocking_hold"]), (1, &json!("backup")));
    let text = cluster.run("info a").quiet();
    assert!(text.contains("backup at LSN 1: it keeps records") && text.contains("later at LSN 150\n"), "{text}");

    for hold in ["backup", "later"] {
        cluster.run(&format!("hold release a {hold}")).ok();
    }
    eventually("all has expired", || (tidy(), first_lsn(&cluster)).1 == 201);
    assert_eq!(cluster.json("info a")["blocking_hold"], json!(null));
    assert!(files::find(&cluster.store, "/seg/").is_empty());
}

fn an_append_applies_retention_before_it_exits(mode: &str) {
    let cluster = with_log(mode, "");
    append_old(&cluster, 1..=10);
    cluster.run("set a --retain-age 1s").ok();
    std::thread::sleep(Duration::from_millis(1100));
    append_new(&cluster);
    assert_eq!(cluster.run("read a").quiet(), "11\n");
}

#[test]
fn retention_by_size_counts_what_the_store_holds() {
    let [plain, compressed] = ["none", "zstd"].map(|compression| {
        let cluster = with_log("bucket", &format!("--segment-size 16K --retain-size 48K --compression {compression}"));
        cluster.pipe("append a", numbered(1..=8000)).quiet();
        assert_eq!(cluster.run("read a").quiet(), numbered(first_lsn(&cluster)..=8000));
        let sizes = files::find(&cluster.store, "/seg/").into_iter().map(|path| fs::metadata(path).unwrap().len());
        (first_lsn(&cluster), sizes.sum::<u64>())
    });
    assert!(plain.0 > compressed.0 && (48 << 10..68 << 10).contains(&plain.1), "{plain:?} and {compressed:?}");
}

#[test]
#[ignore = "waits up to 10 s for a node's round"]
fn a_node_applies_retention_to_a_closed_log() {
    let cluster = Cluster::start_with(Setup::AUTO, 1, "--memory-only");
    cluster.run("create a --replicas 1").ok();
    append_old(&cluster, 1..=10);
    append_new(&cluster);
    cluster.run("set a --retain-age 1s").ok();
    eventually("the old segment is gone", || first_lsn(&cluster) == 11);
    assert_eq!(cluster.run("read a").quiet(), "11\n");
}
