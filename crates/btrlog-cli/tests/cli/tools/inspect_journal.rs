//! `inspect`, on node directories and journals.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::cluster::{Cluster, JOURNAL_SIZE, Setup};
use crate::harness::files::{self, BLOCK};
use crate::harness::process::{Process, eventually, numbered};
use crate::tools::inspect::{described, inspect};

/// One stopped node, whose journal has three records of the open log `a`, each in a block of its own.
pub fn stopped_node(setup: Setup) -> (Cluster, PathBuf) {
    let mut cluster = Cluster::start_with(setup, 1, "");
    cluster.run("create a --replicas 1").ok();
    let mut writer = cluster.spawn("append a --acks");
    ["first record", "second record", "third record"].into_iter().for_each(|record| _ = writer.commit(record));
    cluster.terminate(0).ok();
    let journal = cluster.node_directory(0).join("journal");
    (cluster, journal)
}

fn log<'a>(description: &'a Value, name: &str) -> &'a Value {
    description["logs"].as_array().unwrap().iter().find(|log| log["name"] == name).unwrap_or(&Value::Null)
}

#[test]
fn a_live_node_is_read_without_a_lock_and_a_stopped_one_is_left_as_it_is() {
    let mut cluster = Cluster::start_with(Setup::AUTO, 1, "");
    let mut writers = ["a", "b", "done"].map(|name| {
        cluster.run(&format!("create {name} --replicas 1")).ok();
        cluster.spawn(&format!("append {name} --acks"))
    });
    for writer in &mut writers {
        writer.send(&numbered(1..=50));
        while writer.line() != "50" {}
    }
    let [_a, _b, done] = writers;
    done.finish("").ok();
    eventually("the node has heard of the close", || log(&cluster.json("inspect node-0"), "done")["closed"] == true);
    cluster.kill([0]);

    let before = files::fingerprint(cluster.node_directory(0));
    let node = described(&cluster, "node-0", 0, "");
    assert!(
        node["kind"] == "node" && node["node_id"] == cluster.nodes[0].id() && node["size"] == JOURNAL_SIZE,
        "{node}"
    );
    assert_eq!(node["regions"][0]["blocks"], JOURNAL_SIZE / BLOCK - 3);
    let (open, closed) = (log(&node, "a"), log(&node, "done"));
    assert!(open["epoch"] == 1 && open["sealed"] == false && open["archived_lsn"] == 0, "{open}");
    assert_eq!((&open["held"], &closed["held"]), (&json!([{ "first_lsn": 1, "last_lsn": 50 }]), &json!([])));
    assert!(inspect(&cluster, "node-0", "").quiet().contains("1..50"));

    inspect(&cluster, "node-0", "--records").exits(2, "choose with --log");
    inspect(&cluster, "node-0", "--records --log c").exits(3, "no log \"c\"");
    assert_eq!(inspect(&cluster, "node-0", "--records --log done").exits(0, "the store has all"), "");
    for choice in ["a", open["log_id"].as_str().unwrap()] {
        assert_eq!(inspect(&cluster, "node-0/journal", &format!("--records --log {choice}")).ok(), numbered(1..=50));
    }
    assert_eq!(files::fingerprint(cluster.node_directory(0)), before);
}

#[test]
fn records_without_a_known_commit_are_marked_and_can_be_appended_elsewhere() {
    let mut cluster = Cluster::start_with(Setup::AUTO, 2, "");
    cluster.run("create a --replicas 2 --write-quorum 2").ok();
    let mut writer = cluster.spawn("append a --acks --timeout 1h");
    writer.commit("acknowledged");
    cluster.pause(1);
    writer.send("doubtful\n");
    eventually("one node has both", || inspect(&cluster, "node-0", "--records").ok().contains("doubtful"));
    cluster.kill([0, 1]);
    drop(writer);

    let salvaged = inspect(&cluster, "node-0", "--records --json").exits(0, "2..2 are not known to be committed");
    let marks = salvaged.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["known_committed"].clone());
    assert_eq!(marks.collect::<Vec<_>>(), [true, false]);
    assert_eq!(inspect(&cluster, "node-0", "--records --committed-only").ok(), "acknowledged\n");
    cluster.run("create b --mode bucket").ok();
    cluster.pipe("append b --format jsonl", salvaged).ok();
    assert_eq!(cluster.run("read b").quiet(), "acknowledged\ndoubtful\n");
}

#[test]
fn a_seal_shows() {
    let mut cluster = Cluster::start_with(Setup::AUTO, 3, "");
    cluster.run("create a").ok();
    let mut writer = cluster.spawn("append a --acks");
    writer.commit("1");
    drop(writer);
    cluster.kill([1, 2]);
    eventually("the last node is sealed", || {
        cluster.run("fence a --timeout 200ms").exits(6, "");
        log(&cluster.json("inspect node-0"), "a")["sealed"] == true
    });
    assert_eq!(log(&cluster.json("inspect node-0"), "a")["closed"], false);
}

#[test]
fn a_tear_is_told_from_damage_as_the_node_tells_it() {
    let (mut cluster, journal) = stopped_node(Setup::AUTO);
    let id = cluster.nodes[0].id();
    let end = described(&cluster, &journal, 0, "")["regions"][0]["in_use"]["last_block"].as_u64().unwrap() + 1;
    files::alter(&journal, (2 + end) * BLOCK, |block| block[..4].copy_from_slice(b"bLJ\x01"));
    assert_eq!(described(&cluster, &journal, 0, "")["regions"][0]["torn"]["first_block"], end);
    assert!(inspect(&cluster, &journal, "").quiet().contains("torn"));

    let at = files::locate(&journal, "second record");
    files::flip(&journal, at, 1);
    let message = format!("block {} at byte {} is damaged", at / BLOCK - 2, at / BLOCK * BLOCK);
    assert_eq!(described(&cluster, "node-0", 8, &message)["regions"][0]["damaged_blocks"], 1);
    let salvaged = inspect(&cluster, "node-0", "--records").exits(8, "records 2..2 are not in this journal");
    assert_eq!(salvaged, "first record\nthird record\n");

    cluster.restart([0]);
    assert_ne!(cluster.nodes[0].id(), id);
    cluster.terminate(0).ok();
    described(&cluster, "node-0", 0, "");
}

#[test]
fn a_journal_needs_no_identity_file_nor_its_exact_size() {
    for setup in [Setup::AUTO, Setup::AUTO.restless()] {
        let (cluster, journal) = stopped_node(setup);
        let expected = described(&cluster, "node-0", 0, "");
        fs::remove_file(journal.with_file_name("identity")).unwrap();
        let found = described(&cluster, &journal, 0, "");
        assert_eq!(inspect(&cluster, &journal, "--records").ok(), "first record\nsecond record\nthird record\n");
        assert_eq!((&found["regions"], &found["logs"]), (&expected["regions"], &expected["logs"]));

        files::truncate(&journal, expected["size"].as_u64().unwrap() - (1 << 20) - 5);
        assert_eq!(described(&cluster, "node-0", 8, "cut short")["logs"], expected["logs"]);
        for size in [3 * BLOCK + 1, BLOCK, 100] {
            files::truncate(&journal, size);
            described(&cluster, &journal, 8, "");
        }
    }
}

/// The writer stays, so that the idle log's record is copied forward as the ring wraps.
fn wrap_around(cluster: &mut Cluster) {
    ["idle", "busy"].into_iter().for_each(|name| _ = cluster.run(&format!("create {name} --replicas 1")).ok());
    let mut writer = cluster.spawn("append idle --acks");
    writer.commit("old");
    cluster.pipe("append busy", ("x".repeat(1 << 20) + "\n").repeat(70)).ok();
    writer.commit("new");
    cluster.terminate(0).ok();
}

#[test]
fn a_ring_that_has_wrapped_shows_its_own_size() {
    let mut cluster = Cluster::start_with(Setup::AUTO, 1, "");
    wrap_around(&mut cluster);
    let expected = described(&cluster, "node-0", 0, "");
    assert!(expected["regions"][0]["in_use"]["last_block"].as_u64() > Some(JOURNAL_SIZE / BLOCK), "{expected}");
    // As an image of a larger device.
    let image = cluster.directory.path().join("image");
    fs::rename(cluster.node_directory(0).join("journal"), &image).unwrap();
    files::truncate(&image, JOURNAL_SIZE + (3 << 20));
    let found = described(&cluster, &image, 0, "");
    assert_eq!((&found["regions"], &found["logs"]), (&expected["regions"], &expected["logs"]));
    described(&cluster, "node-0", 8, "is missing");
}

#[test]
#[ignore = "needs root, for a loop device"]
fn a_journal_is_found_on_a_larger_device() {
    struct Device(String);
    impl Drop for Device {
        fn drop(&mut self) {
            let _ = Command::new("losetup").args(["--detach", &self.0]).status();
        }
    }
    let mut cluster = Cluster::start_with(Setup::AUTO, 0, "");
    let backing = cluster.directory.path().join("backing");
    fs::File::create(&backing).unwrap().set_len(1 << 36).unwrap();
    let attached = Process::spawn(Command::new("losetup").args(["--find", "--show"]).arg(&backing)).wait();
    let device = Device(attached.ok().trim().into());
    cluster.add(None, &format!("--journal {}", device.0));
    // The node holds the device exclusively.
    described(&cluster, &device.0, 0, "");
    wrap_around(&mut cluster);
    let (expected, found) = (described(&cluster, "node-0", 0, ""), described(&cluster, &device.0, 0, ""));
    assert_eq!((&found["regions"], &found["logs"]), (&expected["regions"], &expected["logs"]));
}
