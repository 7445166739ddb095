//! Limits on a prefix, with real nodes. The simulator checks the rates themselves.

use std::fs;

use serde_json::json;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::process::{eventually, numbered};
use crate::harness::scrape::Endpoint;

fn start() -> Cluster {
    let cluster = Cluster::start_with(Setup::AUTO.secure(), 3, "--memory-only --metrics 127.0.0.1:0");
    ["a/log", "b/log"].iter().for_each(|name| _ = cluster.run(&format!("create {name}")).ok());
    cluster
}

#[test]
fn limits_are_set_changed_listed_and_removed() {
    let cluster = start();
    assert_eq!(cluster.json("limit list"), json!({ "limits": 0 }));
    assert_eq!(cluster.json("limit set a/ --logs 10k --bytes-per-second 1.5MiB/s")["unconfirmed"], json!([]));
    cluster.run("limit set a/ --logs none --appends-per-second 600/min --unarchived-bytes 1G").quiet();
    let expected = json!({
        "prefix": "a/", "logs": null, "appends_per_second": 10, "bytes_per_second": 3 << 19, "unarchived_bytes": 1 << 30,
    });
    assert_eq!(cluster.json("limit list"), expected);
    for (arguments, message) in [
        ("a/", "required"),
        ("a/ --logs -1", "whole number"),
        ("a/ --appends-per-second 0", "above 0"),
        ("a/ --unarchived-bytes 1K", "at least 64 KiB"),
        ("a// --logs 1", "no valid log name"),
    ] {
        cluster.run(&format!("limit set {arguments}")).exits(2, message);
    }
    assert_eq!(cluster.json("limit list"), expected);
    cluster.run("limit remove a/").quiet();
    assert_eq!(cluster.json("limit list"), json!({ "limits": 0 }));
}

#[test]
fn a_tenant_creates_no_more_logs_than_it_may() {
    let cluster = start();
    cluster.run("limit set a/ --logs 3").quiet();
    cluster.run("limit set a/big/ --logs 100").exits(0, "only the longest prefix counts");
    cluster.run("create a/big/log --shards 4").ok();
    cluster.run("create a/sharded --shards 3").exits(10, "is 3, and this would make 4");
    cluster.run("create a/sharded --shards 2").ok();
    cluster.run("create a/more").exits(10, "limit on logs under \"a/\"");
    cluster.run("create a/log").exits(4, "exists already");
    cluster.run("create b/more").ok();
    cluster.run("delete a/log --yes").ok();
    cluster.run("create a/more").ok();

    // A limit that is lowered afterwards is left to the nodes.
    cluster.run("limit set a/ --logs 0").quiet();
    cluster.pipe("append a/more --timeout 1h", "1\n").exits(10, "as many logs on the nodes as it may");
    assert_eq!(cluster.pipe("append b/more", "1\n").ok(), "committed 1..1\n");
}

#[test]
fn a_tenant_over_its_rate_is_held_back_until_the_limit_is_lifted_and_the_other_is_not() {
    let cluster = start();
    cluster.run("limit set a/ --bytes-per-second 1").quiet();
    let mut writer = cluster.spawn("append a/log --acks --timeout 1h");
    // This leaves it in debt for a day.
    assert_eq!(writer.commit(&"x".repeat(100_000)), 1);
    writer.send("2\n");
    let endpoint = Endpoint::of(&cluster.nodes[0]);
    let refusals = "btrlog_tenant_refusals_total{limit=\"rate\",tenant=\"a/\"}";
    eventually("it is refused", || endpoint.scrape().samples().any(|it| it.0 == refusals && it.1 > 0.0));

    assert_eq!(cluster.pipe("append b/log", numbered(1..=20_000)).ok(), "committed 1..20000\n");
    assert_eq!(cluster.json("info a/log")["committed_lsn"], 1);
    cluster.run("create a/other").ok();
    cluster.pipe("append a/other --timeout 2s", "1\n").exits(10, "limit on the rate of appends");
    cluster.run("limit remove a/").quiet();
    assert_eq!(writer.line(), "2");
}

#[test]
fn a_tenant_at_its_unarchived_limit_is_archived_early_and_stops_only_with_the_store() {
    let cluster = start();
    cluster.run("limit set a/ --unarchived-bytes 256K").quiet();
    let records = |count| format!("{}\n", "x".repeat(999)).repeat(count);
    assert_eq!(cluster.pipe("append a/log", records(2000)).ok(), "committed 1..2000\n");

    let [mut limited, mut free] =
        ["a", "b"].map(|tenant| cluster.spawn(&format!("append {tenant}/log --acks --timeout 3s")));
    assert_eq!((limited.commit("a"), free.commit("b")), (2001, 1));
    fs::rename(&cluster.store, format!("{}-away", cluster.store)).unwrap();
    fs::write(&cluster.store, "").unwrap();
    let acked = limited.finish(records(2000)).exits(10, "as many unarchived bytes as it may").lines().count();
    assert!(acked <= 262, "{acked}");
    free.send(&records(2000));
    (2..=2001).for_each(|lsn| assert_eq!(free.line(), lsn.to_string()));
}
