//! The test cluster itself.

use std::path::PathBuf;

use btrlog::ErrorKind;

use crate::cluster::{Cluster, OneLog, contents};

#[test]
fn a_stopped_node_keeps_its_id_and_a_wiped_one_does_not() {
    let mut cluster = Cluster::start().unwrap();
    let writer = cluster.create(Default::default()).open().unwrap();
    writer.sync(writer.append(b"kept").unwrap()).unwrap();
    let ids = [0, 1].map(|index| cluster.node_id(index).unwrap());

    cluster.stop_node(0);
    assert_eq!(cluster.node_id(0), None);
    cluster.start_node(0).unwrap();
    cluster.wipe_node(1).unwrap();
    cluster.start_node(1).unwrap();
    assert_eq!(cluster.node_id(0).unwrap(), ids[0]);
    assert_ne!(cluster.node_id(1).unwrap(), ids[1]);

    let log = cluster.log();
    assert_eq!(log.fence().unwrap(), 1);
    assert_eq!(contents(&log), [b"kept"]);
}

#[test]
fn it_leaves_no_file_behind() {
    let cluster = Cluster::with_nodes(1).unwrap();
    let store = PathBuf::from(cluster.store());
    assert!(store.exists());
    drop(cluster);
    assert!(!store.parent().unwrap().exists());
}

#[test]
fn too_many_nodes_are_refused() {
    assert_eq!(Cluster::with_nodes(65).unwrap_err().kind(), ErrorKind::Invalid);
}
