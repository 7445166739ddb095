use btrlog::{LogOptions, Mode};

use crate::cluster::{Cluster, OneLog, eventually};

#[test]
fn a_client_counts_its_records_and_knows_which_nodes_answer() {
    let mut cluster = Cluster::start().unwrap();
    let client = cluster.client();
    let writer = client.create("log", LogOptions::default()).unwrap().open().unwrap();
    (0..10).for_each(|_| writer.sync(writer.append(&[7; 100]).unwrap()).unwrap());
    client.create("chain", LogOptions::default().mode(Mode::Chain)).unwrap().append(&[b"a", b"b"]).unwrap();
    let stats = client.stats();
    assert_eq!((stats.appended_records, stats.appended_bytes, stats.committed_records), (12, 1002, 12));
    assert!(stats.store_requests > 0 && stats.store_failures == 0 && stats.nodes.len() == 3, "{stats:?}");
    eventually("every node has synced", || client.stats().nodes.iter().all(|node| node.round_trip.is_some()));

    let id = cluster.node_id(0).unwrap();
    cluster.stop_node(0);
    eventually("the stopped node shows as down", || {
        writer.sync(writer.append(b"more").unwrap()).unwrap();
        client.stats().nodes.iter().all(|node| node.up == (node.node_id != id))
    });
    assert!(client.stats().retransmissions > 0);
}
