//! `kv --standby`, `--replica` and `follow`.

use rustix::process::Signal;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::files;
use crate::harness::process::{Process, eventually};
use crate::kv::faults::count_entries;
use crate::kv::local::{entries, without_nodes};
use crate::kv::log::{in_both_modes, on};

in_both_modes!(a_signal_hands_over_at_once, a_killed_primary_is_replaced_and_rejoins);

/// Returns once it has caught up.
fn standby(cluster: &Cluster, name: &str, lease: &str) -> Process {
    let process =
        cluster.spawn(&format!("kv --db {name} --log shop --standby --lease {lease} --name {name} import --acks"));
    eventually("it stands by", || process.stderr().contains("standing by for shop"));
    process
}

fn has_taken_over(process: &Process) -> bool {
    process.stderr().contains("took over shop")
}

/// With a lease of an hour, only a handover lets this test end.
fn a_signal_hands_over_at_once(cluster: Cluster) {
    cluster.run("create shop").ok();
    let mut waiting: Vec<_> = ["a", "b", "c"].map(|name| standby(&cluster, name, "1h")).into();
    for line in 1..=2 {
        eventually("one takes over", || waiting.iter().any(has_taken_over));
        let mut primary = waiting.remove(waiting.iter().position(has_taken_over).unwrap());
        assert_eq!(primary.commit(entries(line..=line).trim_end()), 1);
        assert!(!waiting.iter().any(has_taken_over));
        if line == 2 {
            let stopped = waiting.pop().unwrap().stop(Signal::TERM);
            assert!(stopped.code.is_none() && !stopped.stderr.contains("error"));
        }
        assert_eq!(primary.stop(Signal::TERM).code, None);
    }
    // This one is stuck in its output, which nobody reads.
    cluster.pipe("kv --db a --log shop --standby import", entries(3..=3000)).ok();
    let (scan, _unread) =
        Process::spawn_unread(&mut cluster.command("kv --db b --log shop --take-over --lease 1h scan"));
    eventually("it is stuck", || scan.is_writing());
    scan.stop(Signal::TERM).ends_by(Signal::TERM);
    on(&cluster, "c", "--standby delete absent").exits(0, "took over");
    assert_eq!(count_entries(&cluster, "--db c --log shop"), 3000);
}

fn a_killed_primary_is_replaced_and_rejoins(cluster: Cluster) {
    let mut old = cluster.spawn("kv --db a --log shop import --acks --lease 1s");
    assert_eq!(old.commit(entries(1..=1).trim_end()), 1);
    let mut new = standby(&cluster, "b", "1h");
    on(&cluster, "b", "--standby put twice at-once").exits(4, "in use");
    assert_eq!(old.stop(Signal::KILL).code, None);
    assert_eq!(new.commit(entries(2..=2).trim_end()), 1);
    assert_eq!(cluster.json("info shop")["holder"]["name"], "b");

    on(&cluster, "a", "put too late").exits(5, "--standby");
    let old = standby(&cluster, "a", "1s");
    new.finish("").ok();
    assert_eq!(old.finish(entries(3..=3)).ok(), "1\n");
    assert_eq!(count_entries(&cluster, "--db b --log shop --replica"), 3);
}

#[test]
fn an_idle_import_exits_5_once_it_is_deposed() {
    let cluster = without_nodes();
    let mut old = cluster.spawn("kv --db a --log shop import --acks --lease 100ms");
    assert_eq!(old.commit("k\t1"), 1);
    on(&cluster, "b", "restore").quiet();
    old.wait().exits(5, "everything up to line 1 is committed");
}

#[test]
fn a_replica_needs_only_a_key_that_reads_and_outlasts_outages_and_crashes() {
    let mut cluster = Cluster::start(Setup::AUTO.secure());
    cluster.run("key issue --secret secret --prefix shop --rights read --out reader").quiet();
    cluster.pipe("kv --db a --log shop import", entries(1..=100)).ok();
    on(&cluster, "a", "snapshot").quiet();
    let follower = cluster.spawn("kv --db r --log shop --key reader --timeout 500ms --json follow");
    assert_eq!(follower.json_line()["position"], cluster.json("info shop")["committed_lsn"]);

    let mut primary = cluster.spawn("kv --db a --log shop import --acks");
    assert_eq!(primary.commit(entries(101..=101).trim_end()), 1);
    cluster.kill(0..3);
    cluster.restart(0..3);
    primary.finish(entries(102..=110)).ok();
    // A backup shows what the follower's own checkpoint and the log have, and leaves it running.
    on(&cluster, "r", "--key reader backup saved").quiet();
    assert_eq!(count_entries(&cluster, "--db saved"), 110);
    assert_eq!(follower.stop(Signal::KILL).code, None);

    let position = cluster.pipe("kv --db a --log shop --json import", entries(111..=120)).json()["position"].clone();
    on(&cluster, "a", "snapshot").quiet();
    let scan = format!("--key reader --replica --wait-for {position} scan");
    assert!(on(&cluster, "r", &scan).exits(0, "loads a snapshot") == entries(1..=120));
    on(&cluster, "r", "--key reader --standby put k v").exits(9, "");
    let follower = cluster.spawn("kv --db r --log shop --key reader follow");
    assert!(follower.line().contains("has caught up"));
    follower.stop(Signal::TERM).quiet();
}

#[test]
fn a_follower_ends_when_its_log_is_deleted() {
    let cluster = without_nodes();
    on(&cluster, "a", "put k v").ok();
    let follower = cluster.spawn("kv --db r --log shop follow");
    follower.line();
    cluster.run("delete shop --yes").ok();
    follower.wait().exits(3, "shop");
}

#[test]
fn mistakes_with_replicas_change_nothing() {
    let cluster = without_nodes();
    let position = on(&cluster, "a", "put k v --json").json()["position"].as_u64().unwrap();
    let before = files::fingerprint(cluster.directory.path());
    for (arguments, code, words) in [
        ("--log shpo --standby put k v", 3, "btrlog create"),
        ("--log shpo --replica get k", 3, "not found in this store"),
        ("--log shpo follow", 3, "not found in this store"),
        ("--standby import", 2, "add --log"),
        ("--replica get k", 2, "add --log"),
        ("--retain 7d put k v", 2, "add --log"),
        ("follow", 2, "add --log"),
        ("--log shop --replica put k v", 2, "only for get, scan, tables and check"),
        ("--log shop --standby get k", 2, "only reads"),
        ("--log shop --retain 7d get k", 2, "only reads"),
        ("--log shop --standby --take-over put k v", 2, "exclude each other"),
        ("--log shop --standby restore", 2, "drop --standby"),
        ("--log shop --standby follow", 2, "no use for --standby"),
        ("--log shop --wait-for 1 get k", 2, "add --replica"),
        ("--log shop --replica --wait-for -1 get k", 2, "--wait-for"),
        ("--log shop --standby --lease 5ms put k v", 2, "100 ms to 1 hour"),
        ("--log new --lease 2h put k v", 2, "100 ms to 1 hour"),
        ("--log shop --take-over --retain 7 put k v", 2, "needs a unit"),
    ] {
        cluster.run(&format!("kv --db r {arguments}")).exits(code, words);
    }
    assert_eq!(files::fingerprint(cluster.directory.path()), before);
    assert_eq!(on(&cluster, "r", &format!("get k --replica --wait-for {position}")).quiet(), "v\n");
    on(&cluster, "r", "get k --replica --wait-for 99 --timeout 1s").exits(6, "has not reached 99");
}
