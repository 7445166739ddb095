//! Looking after logs and nodes.

use std::time::Duration;

use btrlog::{ClientOptions, ErrorKind};

use crate::cluster::{Cluster, OneLog, contents};

#[test]
fn verify_reports_damage_in_its_result() {
    let cluster = Cluster::start().unwrap();
    let log = cluster.create(Default::default());
    log.append(&["one", "two"]).unwrap();
    log.tidy().unwrap();
    let verified = log.verify().unwrap();
    assert_eq!((verified.lsns, verified.problem_count), (1..3, 0));

    assert!(!cluster.segments().is_empty());
    for path in cluster.segments() {
        std::fs::write(path, "damaged").unwrap();
    }
    assert_eq!(cluster.log().verify().unwrap().problems[0].0.start, 1);
}

#[test]
fn a_forced_close_says_whether_records_may_be_lost() {
    let mut cluster = Cluster::start().unwrap();
    let log = cluster.create(Default::default());
    let writer = log.open().unwrap();
    writer.sync(writer.append(b"kept").unwrap()).unwrap();
    let closed = log.force_close().unwrap();
    assert_eq!((closed.end_lsn, closed.loss_possible), (1, false));

    let writer = log.open().unwrap();
    writer.sync(writer.append(b"at risk").unwrap()).unwrap();
    drop(writer);
    (0..2).for_each(|index| cluster.stop_node(index));
    let impatient = cluster.client_with(ClientOptions::default().timeout(Duration::from_secs(2)));
    assert!(impatient.log("log").unwrap().force_close().unwrap().loss_possible);
}

#[test]
fn a_node_is_drained_and_forgotten_under_a_writer() {
    let mut cluster = Cluster::with_nodes(4).unwrap();
    let client = cluster.client();
    let log = cluster.create(Default::default());
    let writer = log.open().unwrap();
    writer.sync(writer.append(b"before").unwrap()).unwrap();
    let id = log.info().unwrap().members[0].node_id.clone();
    let status = || client.nodes().unwrap().into_iter().find(|node| node.node_id == id);
    assert!(status().is_some_and(|node| !node.draining && node.load.unwrap().journal_size > 0));
    assert_eq!(client.forget_node(&id).unwrap_err().kind(), ErrorKind::Conflict);

    assert_eq!(client.drain_node(&id).unwrap().unreadable_logs, [""; 0]);
    writer.sync(writer.append(b"after").unwrap()).unwrap();
    assert!(log.info().unwrap().members.iter().all(|member| member.node_id != id));
    cluster.stop_node((0..4).find(|&index| cluster.node_id(index).unwrap() == id).unwrap());
    assert!(status().is_some_and(|node| node.draining && node.load.is_none()));

    client.forget_node(&id).unwrap();
    assert!(status().is_none());
    assert_eq!(client.drain_node(&id).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(client.drain_node("no id").unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(contents(&log), [&b"before"[..], b"after"]);
}
