//! Nothing that is done on a copy of the store reaches the original.

use serde_json::json;

use super::{MODES, assert_whole, copy, path, write};
use crate::harness::cluster::{Cluster, Setup};
use crate::harness::files;
use crate::harness::process::numbered;

#[test]
fn no_command_on_a_copy_costs_the_original_a_record() {
    let cluster = Cluster::start(Setup::AUTO);
    let commands = ["append L --take-over", "fence L", "force-close L --yes", "delete L --yes", "set L --mode bucket"];
    let logs = || (0..commands.len()).map(|index| format!("log{index}"));
    logs().for_each(|log| _ = cluster.run(&format!("create {log}")).ok());
    let writers: Vec<_> = logs().map(|log| write(&cluster, &log, 1..=5)).collect();
    copy(&cluster, "store", "copy");
    drop(writers);
    for (log, command) in logs().zip(commands) {
        let _ = cluster.pipe(&format!("--store copy --timeout 2s {}", command.replace('L', &log)), "drill\n");
    }
    std::fs::remove_dir_all(path(&cluster, "copy")).unwrap();
    for log in logs() {
        assert_eq!(cluster.json(&format!("fence {log}"))["end_lsn"], 5);
        assert_whole(&cluster, &log, 5);
    }
}

#[test]
fn a_writer_on_a_copy_is_told_that_the_nodes_serve_another_store() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    cluster.run("create a").ok();
    copy(&cluster, "store", "copy");
    let acks = cluster.pipe("--store copy append a --acks", "drill\n").exits(8, "another store");
    assert_eq!(acks, "");
    write(&cluster, "a", 1..=3).finish("").ok();
    assert_whole(&cluster, "a", 3);
}

#[test]
fn a_node_that_is_moved_to_a_copy_makes_no_peer_drop_records() {
    let mut cluster = Cluster::start(Setup::AUTO);
    let logs = || (0..6).map(|index| format!("log{index}"));
    logs().for_each(|log| _ = cluster.run(&format!("create {log} --segment-size 1K")).ok());
    let mut writers: Vec<_> = logs().map(|log| write(&cluster, &log, 1..=1)).collect();
    copy(&cluster, "store", "copy");
    let address = cluster.nodes[0].address();
    cluster.set_arguments(0, &format!("--store copy --listen {address}"));
    cluster.restart([0]);
    for writer in &mut writers {
        (2..=200).for_each(|lsn| assert_eq!(writer.commit(&lsn.to_string()), lsn));
    }
    drop(writers);
    for log in logs() {
        assert_eq!(cluster.json(&format!("fence {log}"))["end_lsn"], 200);
        assert_eq!(cluster.run(&format!("read {log}")).ok(), numbered(1..=200));
    }
}

#[test]
fn a_detached_copy_is_a_store_of_its_own_in_every_mode() {
    let mut cluster = Cluster::in_memory(Setup::AUTO);
    let mut writers = Vec::new();
    for mode in MODES {
        cluster.run(&format!("create {mode} --mode {mode} --shards 2")).ok();
        write(&cluster, &format!("{mode}/@1"), 1..=3).finish("").ok();
        writers.push(write(&cluster, &format!("{mode}/@1"), 4..=5));
    }
    copy(&cluster, "store", "copy");
    let before = files::fingerprint(path(&cluster, "copy"));
    cluster.run("--store copy detach").exits(2, "add --yes");
    assert_eq!(files::fingerprint(path(&cluster, "copy")), before);
    cluster.run("detach --yes").exits(4, "this is no copy");
    assert!(cluster.run("--store copy detach --yes").ok().contains("from 3 nodes"));
    assert_eq!(cluster.json("--store copy detach --yes")["detached_nodes"], 0);
    writers.iter_mut().for_each(|writer| assert_eq!(writer.commit("6"), 6));

    cluster.store = "copy".into();
    assert_eq!(cluster.json("status")["nodes"], json!([]));
    cluster.run("set quorum --mode bucket").ok();
    // Only the nodes had the open epoch of the first.
    MODES.into_iter().zip([3, 5, 5]).for_each(|(mode, last)| assert_whole(&cluster, &format!("{mode}/@1"), last));
}

#[test]
fn silent_nodes_do_not_prove_a_store_a_copy() {
    let mut cluster = Cluster::in_memory(Setup::AUTO);
    cluster.kill(0..3);
    cluster.run("detach --yes").exits(6, "this may be the original");
    assert_eq!(cluster.json("detach --yes --force")["detached_nodes"], 3);
}

#[test]
fn a_copied_folder_cannot_claim_a_log() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    cluster.run("create a").ok();
    let mut writer = write(&cluster, "a", 1..=3);
    copy(&cluster, "store/logs/a@log", "store/logs/b@log");
    for command in ["fence b", "delete b --yes", "read b", "repair b"] {
        cluster.run(command).exits(8, "\"a\"");
    }
    assert_eq!(writer.commit("4"), 4);
    writer.finish("").ok();
    assert_whole(&cluster, "a", 4);
}
