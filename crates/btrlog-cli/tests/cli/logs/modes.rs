//! Logs without nodes, shards, and logs that change their mode.

use std::collections::BTreeMap;

use rustix::process::Signal;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::process::{Process, btrlog, eventually, numbered, scratch};

crate::end_to_end!(a_log_outlives_every_node_and_returns, a_live_log_changes_its_mode);

/// Runs each scenario with no nodes, on a directory and on MinIO.
macro_rules! without_nodes {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            use crate::harness::cluster::{Cluster, Setup};

            #[test]
            fn directory() {
                super::$scenario(Cluster::start_with(Setup::AUTO, 0, ""));
            }

            #[test]
            #[ignore = "needs MinIO: run it under .ci/with-minio"]
            fn minio() {
                super::$scenario(Cluster::start_with(Setup::MINIO, 0, ""));
            }
        }
    )*};
}

without_nodes!(
    processes_append_to_a_chain_at_once,
    a_paused_bucket_writer_is_fenced_after_a_trim,
    every_command_works_without_nodes,
    shards_have_lsns_of_their_own,
);

#[test]
fn a_fresh_machine_needs_no_node_and_no_setting() {
    let directory = scratch();
    let run =
        |arguments: &[&str], input| Process::spawn(btrlog(directory.path()).args(arguments)).finish(input).quiet();
    assert!(run(&["create", "orders"], "").contains("mode bucket, because the store has no nodes"));
    assert_eq!(run(&["append", "orders"], "a\nb\n"), "committed 1..2\n");
    assert_eq!(run(&["read", "orders"], ""), "a\nb\n");
}

fn processes_append_to_a_chain_at_once(cluster: Cluster) {
    cluster.run("create a --mode chain").quiet();
    let follower = cluster.spawn("read a --follow");
    let append = |process, mut appender: Process| {
        let records = (0..40).map(|count| format!("{process} {count}"));
        let acked: Vec<_> = records.map(|record| (appender.commit(&record), record)).collect();
        appender.finish("").quiet();
        acked
    };
    let appenders = (0..4).map(|process| (process, cluster.spawn("append a --acks")));
    let acked: BTreeMap<_, _> = std::thread::scope(|scope| {
        let threads: Vec<_> =
            appenders.map(|(process, appender)| scope.spawn(move || append(process, appender))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(acked.keys().copied().eq(1..=160));
    acked.values().for_each(|record| assert_eq!(follower.line(), *record));
    cluster.pipe("append a --expect-lsn 160", "x\n").exits(4, "next LSN is 161");
    assert_eq!(cluster.pipe("append a --expect-lsn 161", "x\n").quiet(), "committed 161..161\n");
}

fn a_paused_bucket_writer_is_fenced_after_a_trim(cluster: Cluster) {
    cluster.run("create a").quiet();
    let mut old = cluster.spawn("append a --acks");
    assert_eq!(old.commit("1"), 1);
    old.signal(Signal::STOP);
    cluster.pipe("append a", "2\n").exits(4, "take it over");
    assert_eq!(cluster.pipe("append a --take-over", numbered(2..=50)).quiet(), "committed 2..50\n");
    cluster.run("trim a --before 50").quiet();
    cluster.run("tidy a").quiet();
    old.signal(Signal::CONT);
    assert_eq!(old.finish("stale\n").exits(5, "fenced"), "");
    assert_eq!(cluster.run("read a").quiet(), "50\n");
}

fn every_command_works_without_nodes(cluster: Cluster) {
    for mode in ["bucket", "chain"] {
        assert_eq!(cluster.json(&format!("create {mode} --mode {mode} --segment-size 4K"))["mode"], mode);
        let run = |command: &str, options: &str| cluster.run(&format!("{command} {mode} {options}")).quiet();
        assert_eq!(cluster.pipe(&format!("append {mode}"), numbered(1..=20_000)).quiet(), "committed 1..20000\n");
        let mut killed = cluster.spawn(&format!("append {mode} --acks"));
        assert_eq!(killed.commit("20001"), 20_001);
        drop(killed);
        assert_eq!(run("read", "--last 3"), numbered(19_999..=20_001));
        assert_eq!(cluster.json(&format!("verify {mode}"))["last_lsn"], 20_001);
        assert_eq!(cluster.json(&format!("fence {mode}"))["end_lsn"], 20_001);
        run("trim", "--before 15000");
        run("tidy", "");
        assert_eq!(run("read", ""), numbered(15_000..=20_001));
        let info = cluster.json(&format!("info {mode}"));
        assert!(info["mode"] == mode && info["open"] == false && info["committed_lsn"] == 20_001, "{info}");
        run("delete", "--yes");
    }
    assert_eq!(cluster.run("list").quiet(), "");
}

fn shards_have_lsns_of_their_own(cluster: Cluster) {
    cluster.run("create a --shards 4").quiet();
    cluster.pipe("append a", "x\n").exits(2, "--shard-key");
    cluster.run("read a --shard 4").exits(2, "0 to 3");
    assert_eq!(cluster.pipe("append a --shard-key 123456789", "x\ny\n").quiet(), "committed 1..2\n");
    assert_eq!(cluster.pipe("append a --shard 0", "z\n").quiet(), "committed 1..1\n");
    assert_eq!(cluster.run("read a --shard 3").quiet(), "x\ny\n");
    assert_eq!(cluster.json("info a")["shard_infos"][3]["committed_lsn"], 2);
    assert_eq!(cluster.run("verify a").quiet().lines().count(), 4);
    assert_eq!(cluster.json("set a --puts-in-flight 9")["puts_in_flight"], 9);
    assert_eq!(cluster.json("info a --shard 2")["puts_in_flight"], 9);
    cluster.run("delete a --yes").quiet();
    cluster.run("read a/@3").exits(3, "not found");
}

fn a_log_outlives_every_node_and_returns(setup: Setup) {
    let mut cluster = Cluster::start(setup);
    cluster.run("create a --fallback bucket").quiet();
    let (mut writer, follower) = (cluster.spawn("append a --acks"), cluster.spawn("read a --follow"));
    let mut commit = |lsns: std::ops::RangeInclusive<u64>| {
        for lsn in lsns {
            assert_eq!((writer.commit(&lsn.to_string()), follower.line()), (lsn, lsn.to_string()));
        }
    };
    commit(1..=20);
    assert_eq!(cluster.json("info a")["archived_lsn"], 0, "only the nodes and the writer have these");
    (0..3).for_each(|index| cluster.wipe(index));
    commit(21..=40);
    assert_eq!(cluster.json("info a")["active_mode"], "bucket");
    assert_eq!(cluster.run("read a").quiet(), numbered(1..=40));

    cluster.restart(0..3);
    eventually("the log is back on the nodes", || cluster.members("a").len() >= 2);
    commit(41..=60);
    writer.finish("").ok();
    assert_eq!(cluster.run("read a").quiet(), numbered(1..=60));
}

fn a_live_log_changes_its_mode(setup: Setup) {
    let cluster = Cluster::in_memory(setup);
    cluster.run("create a").quiet();
    let (mut writer, follower) = (cluster.spawn("append a --acks"), cluster.spawn("read a --follow"));
    for (lsn, mode) in (1..).zip(["quorum", "bucket", "quorum", "bucket"]) {
        assert_eq!(cluster.json(&format!("set a --mode {mode}"))["mode"], mode);
        assert_eq!((writer.commit(mode), follower.line()), (lsn, mode.to_owned()));
        assert_eq!(cluster.members("a").is_empty(), mode == "bucket");
    }
    cluster.run("set a --mode chain").exits(2, "cannot change to or from mode chain");
    cluster.run("set a").exits(2, "nothing to set");
    writer.finish("").quiet();
    assert_eq!(follower.stderr(), "");
}

/// Enough for several folds of a chain, each of which reads 64 MiB back.
#[test]
fn a_long_append_needs_little_memory() {
    const RECORDS: u64 = 256;
    let line = "x".repeat(1 << 20) + "\n";
    for mode in ["chain", "bucket"] {
        let cluster = Cluster::start_with(Setup::AUTO, 0, "");
        cluster.run(&format!("create long --mode {mode}")).ok();
        let mut append = cluster.spawn("append long --acks");
        (0..RECORDS).for_each(|_| append.send(&line));
        (1..=RECORDS).for_each(|lsn| assert_eq!(append.line(), lsn.to_string()));
        let status = std::fs::read_to_string(format!("/proc/{}/status", append.pid())).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap().trim();
        assert!(peak.trim_end_matches(" kB").parse::<u64>().unwrap() < 128 << 10, "{peak} in mode {mode}");
        append.finish("").ok();
        cluster.run("verify long").ok();
    }
}
