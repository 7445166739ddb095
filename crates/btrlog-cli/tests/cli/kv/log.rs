//! `kv` on a log: who is the primary, and how another directory takes its place.

use std::fs;

use btrlog::RECORD_SIZE_MAX;
use rustix::process::Signal;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::process::{Outcome, eventually};
use crate::kv::faults::{count_entries, feed, last_ack};
use crate::kv::local::{entries, noise, without_nodes};

/// Runs each scenario on a store where a new log gets mode quorum, and on one where it gets mode bucket.
macro_rules! in_both_modes {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            use crate::harness::cluster::{Cluster, Setup};

            #[test]
            fn quorum() {
                super::$scenario(Cluster::in_memory(Setup::AUTO));
            }

            #[test]
            fn bucket() {
                super::$scenario(crate::kv::local::without_nodes());
            }
        }
    )*};
}
pub(crate) use in_both_modes;

in_both_modes!(
    an_empty_directory_takes_over_from_a_running_primary,
    a_killed_primary_reopens,
    a_value_may_span_records,
    a_recreated_log_is_another_log,
);

/// Runs a command on the directory `name` and the log `shop`.
#[track_caller]
pub fn on(cluster: &Cluster, name: &str, command: &str) -> Outcome {
    cluster.run(&format!("kv --db {name} --log shop {command}"))
}

fn an_empty_directory_takes_over_from_a_running_primary(cluster: Cluster) {
    let mut old = cluster.spawn("kv --db a --log shop import --acks --lease 300ms");
    let feeder = feed(&mut old);
    (1..=20).for_each(|line| assert_eq!(old.line(), line.to_string()));
    assert_eq!(cluster.json("info shop")["mode"], if cluster.nodes.is_empty() { "bucket" } else { "quorum" });
    assert_eq!(on(&cluster, "b", "restore --json").json()["restored"], true);
    let outcome = old.wait();
    feeder.join().unwrap();
    outcome.exits(5, "");
    let (acked, count) = (last_ack(&outcome, 20), count_entries(&cluster, "--db b --log shop"));
    assert!((acked..=acked + 1).contains(&count), "{count} are left of {acked}");

    cluster.pipe("kv --db b --log shop import", entries(count + 1..=count + 100)).quiet();
    on(&cluster, "a", "put too late").exits(5, "--take-over");
    assert_eq!(count_entries(&cluster, "--db a --log shop"), count + 100);
    assert_eq!(count_entries(&cluster, "--db a --log shop --take-over"), count + 100);
    on(&cluster, "b", "shrink").exits(5, "");

    on(&cluster, "a", "delete key00000001").quiet();
    on(&cluster, "a", "snapshot").quiet();
    let mut primary = cluster.spawn("kv --db a --log shop import --acks");
    assert_eq!(primary.commit("a\t1"), 1);
    on(&cluster, "b", "check --take-over").exits(7, "restore");
    assert_eq!(primary.commit("a\t2"), 2);
    primary.finish("").quiet();
    assert!(on(&cluster, "c", "scan --take-over").quiet() == "a\t2\n".to_owned() + &entries(2..=count + 100));
}

#[test]
#[ignore = "needs MinIO: run it under .ci/with-minio"]
fn an_empty_directory_takes_over_on_minio() {
    an_empty_directory_takes_over_from_a_running_primary(Cluster::in_memory(Setup::MINIO));
}

fn a_killed_primary_reopens(cluster: Cluster) {
    let mut importer = cluster.spawn("kv --db a --log shop import --acks --sync-interval 1h --lease 300ms");
    let feeder = feed(&mut importer);
    (1..=20).for_each(|line| assert_eq!(importer.line(), line.to_string()));
    let acked = last_ack(&importer.stop(Signal::KILL), 20);
    feeder.join().unwrap();
    let count = count_entries(&cluster, "--db a --log shop");
    assert!((acked..=acked + 1).contains(&count), "{count} are left of {acked}");
    on(&cluster, "a", "shrink").quiet();
    assert_eq!(cluster.json("info shop")["open"], false);
    assert!((count..=acked + 1).contains(&count_entries(&cluster, "--db a --log shop")));
}

fn a_value_may_span_records(cluster: Cluster) {
    let value = noise(RECORD_SIZE_MAX + 1000);
    cluster.pipe("kv --db a --log shop put large --file -", &value).ok();
    on(&cluster, "b", "restore").quiet();
    on(&cluster, "b", "snapshot").quiet();
    assert!(on(&cluster, "c", "get large --raw --take-over").stdout == value);
}

fn a_recreated_log_is_another_log(cluster: Cluster) {
    on(&cluster, "a", "put old 1").exits(0, "created shop in mode");
    cluster.run("delete shop --yes").ok();
    on(&cluster, "a", "get old").exits(2, "deleted");
    on(&cluster, "b", "restore").exits(3, "not found");
    assert_eq!(cluster.run("list").quiet(), "");

    cluster.run("create shop").ok();
    on(&cluster, "a", "get old").exits(2, "log");
    on(&cluster, "b", "put new 2").quiet();
    on(&cluster, "a", "get old --take-over").exits(2, "log");
    assert_eq!(on(&cluster, "b", "scan").quiet(), "new\t2\n");
}

#[test]
fn a_refused_command_leaves_the_primary_alone() {
    let cluster = without_nodes();
    cluster.run("kv --db local put k local").quiet();
    cluster.run("kv --db other --log other put k other").ok();
    let mut primary = cluster.spawn("kv --db a --log shop import --acks");
    assert_eq!(primary.commit("k\t1"), 1);

    on(&cluster, "a", "restore").exits(4, "in use");
    on(&cluster, "new", "put k 2").exits(4, "restore");
    for name in ["local", "other"] {
        on(&cluster, name, "restore").exits(4, "empty");
        on(&cluster, name, "get k").exits(2, "log");
        on(&cluster, name, "get k --take-over").exits(2, "log");
        cluster.run(&format!("kv --db {name} --log typo get k")).exits(2, "log");
    }
    cluster.run("kv --db other get k").exits(2, "log");
    assert_eq!(primary.commit("k\t3"), 2);
    primary.finish("").ok();

    assert_eq!(cluster.run("list").quiet(), "other\nshop\n");
    on(&cluster, "a", "restore").exits(4, "empty");
    assert_eq!(cluster.run("kv --db local get k").quiet(), "local\n");
    assert_eq!(cluster.run("kv --db other --log other get k").quiet(), "other\n");
    on(&cluster, "new", "restore").quiet();
    assert_eq!(on(&cluster, "new", "get k").quiet(), "3\n");
}

#[test]
fn only_a_plain_and_unused_log_gets_a_database() {
    let cluster = without_nodes();
    for arguments in ["chained --mode chain", "sharded --shards 2", "used"] {
        cluster.run(&format!("create {arguments}")).ok();
    }
    cluster.run("kv --db a --log chained put k v").exits(2, "chain");
    cluster.run("kv --db a --log sharded put k v").exits(2, "shard");
    cluster.run("kv --db a --log a//b put k v").exits(2, "not a valid log name");
    let mut writer = cluster.spawn("append used --acks");
    assert_eq!(writer.commit("1"), 1);
    cluster.run("kv --db a --log used put k v").exits(4, "");
    cluster.run("kv --db a --log used restore").exits(3, "no database");
    assert_eq!(writer.commit("2"), 2);
    writer.finish("").ok();
    cluster.run("kv --db a --log used put k v").exits(4, "");
    assert_eq!(cluster.run("read used").quiet(), "1\n2\n");

    cluster.run("kv --db a --log sharded/@1 put k v").quiet();
    assert_eq!(cluster.run("kv --db b --log sharded/@1 get k --take-over").quiet(), "v\n");
}

#[test]
fn a_copy_of_the_primary_cannot_fork_the_database() {
    let cluster = without_nodes();
    on(&cluster, "a", "put first 1").ok();
    let root = cluster.directory.path();
    fs::create_dir(root.join("copy")).unwrap();
    for file in root.join("a").read_dir().unwrap().map(Result::unwrap) {
        fs::copy(file.path(), root.join("copy").join(file.file_name())).unwrap();
    }
    on(&cluster, "a", "put second 2").quiet();
    on(&cluster, "copy", "put third 3 --take-over").quiet();
    assert_eq!(on(&cluster, "a", "scan --take-over").quiet(), "first\t1\nsecond\t2\nthird\t3\n");
}

#[test]
fn an_import_commits_while_stdin_is_idle() {
    let cluster = without_nodes();
    cluster.run("create shop").ok();
    let mut importer = cluster.spawn("kv --db a --log shop import");
    importer.send("a\t1\nb\thalf a li");
    eventually("the line is committed", || cluster.json("info shop")["committed_lsn"] == 1);
    assert_eq!(importer.stop(Signal::TERM).ends_by(Signal::TERM), "imported 1 line, and was stopped after line 1\n");
    assert_eq!(cluster.json("info shop")["open"], false);
    assert_eq!(on(&cluster, "a", "scan").quiet(), "a\t1\n");
}

#[test]
fn a_stray_append_fences_the_primary_and_harms_nothing() {
    let cluster = without_nodes();
    let mut primary = cluster.spawn("kv --db a --log shop import --acks --lease 300ms");
    assert_eq!(primary.commit("a\t1"), 1);
    cluster.pipe("append shop --take-over", "stray\n").ok();
    assert_eq!(primary.finish("b\t2\n").exits(5, "fenced"), "");
    on(&cluster, "a", "put c 3").quiet();
    assert_eq!(on(&cluster, "b", "scan --take-over").quiet(), "a\t1\nc\t3\n");
}

#[test]
fn a_directory_with_commits_that_the_log_has_lost_cannot_rejoin() {
    let mut cluster = Cluster::start_with(Setup::AUTO, 3, "--memory-only --flush-age 1h");
    let mut old = cluster.spawn("kv --db a --log shop import --acks --checkpoint-size 16K --lease 300ms");
    // Far enough past the checkpoint size to have waited for one.
    (1..=3).for_each(|line| assert_eq!(old.commit(&format!("lost\t{}", "x".repeat(40_000))), line));
    let follower = cluster.spawn("kv --db r --log shop follow");
    assert!(follower.line().contains("at position 3"));
    drop(old);
    (0..3).for_each(|index| cluster.wipe(index));
    assert_eq!(cluster.json("force-close shop --yes --timeout 2s")["loss_possible"], true);
    cluster.run("set shop --mode bucket").ok();

    on(&cluster, "a", "scan").exits(8, "no longer has");
    on(&cluster, "a", "put k v").exits(8, "no longer has");
    on(&cluster, "b", "restore").quiet();
    cluster.pipe("kv --db b --log shop import --acks", entries(1..=5)).quiet();
    on(&cluster, "a", "scan --take-over").exits(8, "no longer has");
    // The new primary's records go on where the follower's end, and must not be applied to those.
    follower.wait().exits(8, "no longer has");
    assert_eq!(count_entries(&cluster, "--db b --log shop"), 5);
    // The forced close counts against no directory from after it.
    on(&cluster, "c", "restore").quiet();
    assert_eq!(count_entries(&cluster, "--db b --log shop --take-over"), 5);
}

#[test]
fn a_lost_quorum_exits_6() {
    let mut cluster = Cluster::start(Setup::AUTO);
    let mut importer = cluster.spawn("kv --db a --log shop import --acks --timeout 3s");
    assert_eq!(importer.commit(entries(1..=1).trim_end()), 1);
    cluster.kill(0..2);
    importer.send(&entries(2..=2));
    assert_eq!(importer.wait().exits(6, "everything up to line 1 is committed"), "");
    cluster.restart(0..2);
    assert!(count_entries(&cluster, "--db a --log shop") >= 1);
}

#[test]
fn a_tenant_keeps_a_database_under_its_prefix() {
    let cluster = Cluster::in_memory(Setup::AUTO.secure());
    cluster.run("key issue --secret secret --prefix t/ --rights read,write --out writer").quiet();
    cluster.run("key issue --secret secret --prefix t/ --rights read --out reader").quiet();
    cluster.run("kv --db a --log shop --key writer put k v").exits(9, "");
    cluster.pipe("kv --db a --log t/shop --key writer import", entries(1..=10)).exits(0, "mode quorum");
    cluster.run("kv --db a --log t/shop --key writer snapshot").quiet();
    cluster.run("kv --db b --log t/shop --key reader restore").exits(9, "");
    cluster.pipe("kv --db a --log t/shop --key writer import", entries(11..=20)).quiet();
    cluster.run("kv --db b --log t/shop --key writer restore").quiet();
    assert_eq!(count_entries(&cluster, "--db b --log t/shop --key writer"), 20);
}
