//! What has been put back from a backup is noticed, and repaired.

use serde_json::json;

use super::{MODES, assert_whole, copy, manifest, path, write};
use crate::harness::cluster::{Cluster, Setup};
use crate::harness::files;
use crate::harness::process::{eventually, numbered};

#[test]
fn an_old_manifest_is_refused_until_it_is_repaired_in_every_mode() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    for (mode, was_open) in MODES.into_iter().flat_map(|mode| [(mode, false), (mode, true)]) {
        cluster.run(&format!("create {mode}-{was_open} --mode {mode} --shards 2")).ok();
        let log = &format!("{mode}-{was_open}/@1");
        let writer = Some(write(&cluster, log, 1..=2)).filter(|_| was_open);
        if !was_open {
            cluster.run(&format!("fence {log}")).ok();
        }
        copy(&cluster, manifest(log), "old");
        writer.into_iter().for_each(|writer| _ = writer.finish("").ok());
        // A chain's commits are in its manifest alone, until 64 of them are folded.
        write(&cluster, log, 3..=64).finish("").ok();
        copy(&cluster, "old", manifest(log));

        for command in ["read", "verify", "fence", "append --take-over"] {
            cluster.pipe(&format!("{command} {log}"), "new\n").exits(8, "btrlog repair");
        }
        let _ = cluster.run(&format!("tidy {log}"));
        let report = cluster.run(&format!("repair {mode}-{was_open}")).ok();
        assert!(report.contains(&format!("repaired {log}: records 1..64")), "{report}");
        assert_whole(&cluster, log, 64);
    }
    assert_eq!(cluster.json("repair")["repaired"], 0);
}

#[test]
fn the_nodes_give_back_what_an_old_store_lacks() {
    let mut cluster = Cluster::start(Setup::AUTO);
    cluster.run("create a").ok();
    write(&cluster, "a", 1..=5).finish("").ok();
    copy(&cluster, "store", "backup");
    drop(write(&cluster, "a", 6..=9));
    cluster.kill(0..3);
    copy(&cluster, "backup", "store");
    cluster.restart(0..3);
    assert_eq!(cluster.pipe("append a --acks", "new\n").exits(8, "btrlog repair"), "");
    cluster.run("read a").exits(8, "btrlog repair");
    cluster.kill(0..2);
    cluster.run("--timeout 1s repair a").exits(6, "do not answer");
    cluster.restart(0..2);
    assert_eq!(cluster.json("repair a")["last_lsn"], 9);
    assert_whole(&cluster, "a", 9);
}

#[test]
fn records_that_went_with_the_store_are_named_and_their_lsns_are_not_used_again() {
    let mut cluster = Cluster::start(Setup::AUTO);
    cluster.run("create a").ok();
    write(&cluster, "a", 1..=5).finish("").ok();
    copy(&cluster, "store", "backup");
    write(&cluster, "a", 6..=9).finish("").ok();
    drop(write(&cluster, "a", 10..=12));
    cluster.kill(0..3);
    copy(&cluster, "backup", "store");
    cluster.restart(0..3);
    let report: serde_json::Value =
        serde_json::from_str(&cluster.run("--json repair a").exits(8, "trim past")).unwrap();
    assert_eq!(report["missing"], json!([{ "first_lsn": 6, "last_lsn": 9 }]));
    assert_eq!(cluster.run("read a").exits(8, "LSN 6"), numbered(1..=5));
    cluster.run("trim a --before 10").ok();
    write(&cluster, "a", 13..=13).finish("").ok();
    assert_eq!(cluster.run("read a").ok(), numbered(10..=13));
}

#[test]
fn a_node_from_a_snapshot_takes_a_new_identity() {
    let mut cluster = Cluster::start(Setup::AUTO);
    cluster.run("create a").ok();
    let (id, mut writer) = (cluster.nodes[0].id(), write(&cluster, "a", 1..=1));
    cluster.kill([0, 2]);
    copy(&cluster, "node-0", "snapshot");
    cluster.restart([0]);
    assert_eq!(cluster.nodes[0].id(), id);
    (2..=3).for_each(|lsn| assert_eq!(writer.commit(&lsn.to_string()), lsn));
    drop(writer);
    cluster.kill([0, 1]);
    copy(&cluster, "snapshot", "node-0");
    cluster.restart([0, 2]);
    assert_ne!(cluster.nodes[0].id(), id);
    cluster.run("--timeout 1s fence a").exits(6, "");
    cluster.restart([1]);
    assert_eq!(cluster.json("fence a")["end_lsn"], 3);
}

#[test]
fn running_nodes_return_to_a_registry_that_is_older_than_they_are() {
    let mut cluster = Cluster::start_with(Setup::AUTO, 1, "--memory-only");
    copy(&cluster, "store/.registry.doc", "old");
    (0..2).for_each(|_| _ = cluster.add(None, ""));
    copy(&cluster, "old", "store/.registry.doc");
    eventually("all are registered", || cluster.json("status")["nodes_up"] == 3);
}

#[test]
fn an_old_registry_brings_back_no_revoked_key() {
    let mut cluster = Cluster::start(Setup::AUTO.secure());
    cluster.run("create a").ok();
    cluster.run("key issue --secret secret --prefix a --rights read,write --out old.key").ok();
    cluster.pipe("--key old.key append a", "1\n").ok();
    copy(&cluster, "store/.registry.doc", "old");
    cluster.run("key revoke old.key").ok();
    cluster.kill(0..3);
    copy(&cluster, "old", "store/.registry.doc");
    cluster.restart(0..3);
    cluster.pipe("--key old.key --timeout 3s append a --take-over", "2\n").exits(9, "revoked");
    let has_it = |file| std::fs::read_to_string(file).is_ok_and(|text| text.contains("\"revoked\":[\""));
    eventually("the registry has it again", || {
        files::find(path(&cluster, "store/.registry.doc"), "body").into_iter().any(has_it)
    });
}
