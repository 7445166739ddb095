//! A read is whole, or it fails.

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::process::numbered;

#[test]
fn a_read_just_after_a_writers_death_has_its_last_commit() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    for (log, command) in ["read", "read --last 1", "verify"].into_iter().enumerate() {
        cluster.run(&format!("create {log}")).ok();
        let mut writer = cluster.spawn(&format!("append {log} --acks"));
        (1..=20).for_each(|lsn| assert_eq!(writer.commit(&lsn.to_string()), lsn));
        drop(writer);
        let printed = cluster.run(&format!("{command} {log}")).ok();
        assert!(printed.contains("20"), "{command}: {printed}");
    }
}

#[test]
fn with_its_nodes_down_an_open_log_is_read_only_in_part_and_on_request() {
    let mut cluster = Cluster::start(Setup::AUTO);
    cluster.run("create a").ok();
    cluster.pipe("append a", numbered(1..=5)).ok();
    let mut writer = cluster.spawn("append a --acks");
    assert_eq!(writer.commit("6"), 6);
    drop(writer);
    cluster.kill(0..3);
    for command in ["read a", "read a --last 1", "read a --from 6", "verify a"] {
        cluster.run(&format!("--timeout 1s {command}")).exits(6, "btrlog status");
    }
    assert_eq!(cluster.run("--timeout 1s read a --to 5").quiet(), numbered(1..=5));
    assert_eq!(cluster.run("--timeout 1s read a --partial").exits(0, "may"), numbered(1..=5));
    cluster.restart(0..2);
    assert_eq!(cluster.run("read a").quiet(), numbered(1..=6));
}

#[test]
fn a_start_more_than_one_past_the_end_is_an_error() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    for mode in ["quorum", "bucket", "chain"] {
        cluster.run(&format!("create {mode} --mode {mode}")).ok();
        let mut writer = cluster.spawn(&format!("append {mode} --acks"));
        assert_eq!(writer.commit("1"), 1);
        let check = || {
            assert_eq!(cluster.run(&format!("read {mode} --from 2")).quiet(), "");
            cluster.run(&format!("read {mode} --from 3")).exits(3, "LSN 3");
            cluster.run(&format!("read {mode} --from 3 --follow")).exits(3, "LSN 3");
        };
        check();
        writer.finish("").ok();
        check();
    }
}
