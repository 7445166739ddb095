//! Nodes that come back with their disks, at other addresses.

use std::net::SocketAddr;

use crate::harness::cluster::{Cluster, Setup, private_address};
use crate::harness::load::Load;
use crate::harness::process::{eventually, numbered};

crate::end_to_end!(
    a_writer_goes_on_through_a_node_that_has_moved,
    a_writer_goes_on_through_nodes_that_have_swapped_addresses,
    records_that_only_moved_nodes_hold_are_recovered,
    a_follower_finds_nodes_that_have_all_moved,
);

fn start(setup: Setup) -> (Cluster, [SocketAddr; 3]) {
    let (mut cluster, addresses) = (Cluster::start_with(setup, 0, ""), [0, 1, 2].map(private_address));
    addresses.iter().for_each(|address| _ = cluster.add(None, &format!("--listen {address}")));
    (cluster, addresses)
}

#[track_caller]
fn restart_at(cluster: &mut Cluster, index: usize, address: SocketAddr) {
    let id = cluster.nodes[index].id();
    cluster.set_arguments(index, &format!("--listen {address}"));
    cluster.restart([index]);
    assert_eq!(cluster.nodes[index].id(), id);
    assert_eq!(cluster.status_of(index)["address"], address.to_string());
}

fn a_writer_goes_on_through_a_node_that_has_moved(setup: Setup) {
    let (mut cluster, addresses) = start(setup);
    let mut load = Load::start(&cluster, 1, "");
    let writer = load.writer(&cluster, "");
    writer.await_commits();
    // From here on each commit needs both of the others.
    cluster.kill([2]);
    restart_at(&mut cluster, 0, SocketAddr::new(private_address(3).ip(), addresses[0].port()));
    writer.await_commits();
    restart_at(&mut cluster, 1, SocketAddr::new(addresses[1].ip(), private_address(1).port()));
    writer.await_commits();
    assert_eq!(cluster.json("status")["nodes"].as_array().unwrap().len(), 3);
    writer.finish();
    load.check(&cluster);
}

fn a_writer_goes_on_through_nodes_that_have_swapped_addresses(setup: Setup) {
    let (mut cluster, addresses) = start(setup);
    let mut load = Load::start(&cluster, 1, "");
    let writer = load.writer(&cluster, "");
    writer.await_commits();
    cluster.kill(0..3);
    restart_at(&mut cluster, 0, addresses[1]);
    restart_at(&mut cluster, 1, addresses[0]);
    writer.await_commits();
    assert_eq!(cluster.json("status")["nodes"].as_array().unwrap().len(), 3);
    writer.finish();
    load.check(&cluster);
}

fn records_that_only_moved_nodes_hold_are_recovered(setup: Setup) {
    let (mut cluster, addresses) = start(setup);
    cluster.run("create a").ok();
    let mut writer = cluster.spawn("append a --acks");
    (1..=20).for_each(|lsn| assert_eq!(writer.commit(&lsn.to_string()), lsn));
    cluster.kill(0..3);
    drop(writer);
    // The manifest now names the wrong node for each address.
    restart_at(&mut cluster, 0, addresses[1]);
    restart_at(&mut cluster, 1, addresses[0]);
    assert_eq!(cluster.json("fence a")["end_lsn"], 20);
    assert_eq!(cluster.run("read a").quiet(), numbered(1..=20));
}

fn a_follower_finds_nodes_that_have_all_moved(setup: Setup) {
    let (mut cluster, addresses) = start(setup);
    cluster.run("create a").ok();
    let (mut writer, follower) = (cluster.spawn("append a --acks"), cluster.spawn("read a --follow --timeout 90s"));
    let mut pass_one = || {
        let lsn = writer.commit("record");
        assert_eq!(follower.line(), "record");
        lsn
    };
    pass_one();
    cluster.kill(0..3);
    for (index, address) in [addresses[1], addresses[0], private_address(3)].into_iter().enumerate() {
        restart_at(&mut cluster, index, address);
    }
    // While nodes miss each other they archive early, and a follower could live off the store.
    eventually("the follower sees a record that the store lacks", || {
        pass_one() > cluster.json("info a")["archived_lsn"].as_u64().unwrap()
    });
}
