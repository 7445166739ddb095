//! Nodes that are replaced under a writer, and nodes that are gone for good.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::load::{LOG, Load};
use crate::harness::process::{eventually, numbered};

crate::end_to_end!(all_nodes_are_wiped_in_turn_under_load, all_nodes_are_drained_in_turn_under_load);

/// One writer runs throughout. `replace` returns the index of the node that it has started.
fn replace_all_nodes(setup: Setup, replace: fn(&mut Cluster, usize) -> usize) {
    let mut cluster = Cluster::start(setup);
    let mut load = Load::start(&cluster, 1, "");
    let writer = load.writer(&cluster, "");
    writer.await_commits();
    for index in 0..3 {
        let old = cluster.nodes[index].id();
        let successor = replace(&mut cluster, index);
        eventually("the writer has moved to the new node", || {
            let members = cluster.members(LOG);
            members.contains(&cluster.nodes[successor].id()) && !members.contains(&old)
        });
        writer.await_commits();
    }
    writer.finish();
    load.check(&cluster);
}

fn all_nodes_are_wiped_in_turn_under_load(setup: Setup) {
    replace_all_nodes(setup, |cluster, index| {
        cluster.wipe(index);
        cluster.restart([index]);
        index
    });
}

fn all_nodes_are_drained_in_turn_under_load(setup: Setup) {
    replace_all_nodes(setup, |cluster, index| {
        let (old, successor) = (cluster.nodes[index].id(), cluster.add(None, ""));
        cluster.run(&format!("drain {old}")).ok();
        assert!(!cluster.members(LOG).contains(&old));
        cluster.wipe(index);
        cluster.run(&format!("forget {old}")).ok();
        assert_eq!(cluster.json("status")["nodes"].as_array().unwrap().len(), 3);
        successor
    });
}

#[test]
fn only_force_closes_a_log_that_has_lost_two_nodes_and_its_writer() {
    let mut cluster = Cluster::start(Setup::AUTO);
    cluster.run("create a").ok();
    let mut writer = cluster.spawn("append a --acks");
    assert_eq!(writer.commit("1"), 1);
    // From here on each commit needs the node that will survive.
    cluster.wipe(0);
    (2..=20).for_each(|lsn| assert_eq!(writer.commit(&lsn.to_string()), lsn));
    // Paused first, or it would rescue the log from its own memory.
    writer.signal(Signal::STOP);
    cluster.wipe(1);
    drop(writer);
    cluster.restart(0..2);

    cluster.run("fence a --timeout 2s").exits(6, "force-close");
    assert_eq!(cluster.json("info a")["forced_ends"], json!([]));
    assert_eq!(
        cluster.json("force-close a --yes --timeout 2s"),
        json!({ "name": "a", "end_lsn": 20, "loss_possible": true })
    );
    assert_eq!(cluster.pipe("append a", "21\n").ok(), "committed 21..21\n");
    assert_eq!(cluster.json("info a")["forced_ends"], json!([20]));
    assert!(cluster.run("info a").ok().contains("records may be lost after LSN 20"));
    assert_eq!(cluster.run("read a").quiet(), numbered(1..=21));
    assert_eq!(cluster.json("verify a")["ok"], true);
}
