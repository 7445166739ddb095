//! The harnesses get as far as they claim to. One that stopped at the first refusal would pass every input.

use std::collections::BTreeSet;

use btrlog_proto::admin::{Recall, Repair, Verify};
use btrlog_proto::format::document::Document;
use btrlog_proto::format::keys::{self, SegmentKey};
use btrlog_proto::format::manifest::Manifest;
use btrlog_proto::journal::LogState;
use btrlog_proto::wire::Datagram;
use btrlog_proto::{Epoch, ErrorKind, Lsn, NodeId, Nonce};

use crate::harness::{self, Scene, finish};
use crate::repair;
use crate::rig::{self, Rig, Store};
use crate::samples::{self, STAMP};

fn play(script: &[u8]) -> Scene {
    let mut scene = Scene::start();
    script.iter().for_each(|&control| scene.step(control));
    scene
}

#[test]
fn forged_requests_make_a_node_join_append_and_seal() {
    let mut scene = Scene::start();
    for request in &samples::requests()[..5] {
        scene.rig.nodes[0].handle_datagram(scene.rig.now, rig::address(0), request);
        scene.step(1);
    }
    let replica = scene.rig.nodes[0].replicas().find(|replica| replica.state.log == STAMP.log).unwrap();
    assert_eq!((replica.last(), replica.state.commit, replica.state.sealed), (Lsn(7), Lsn(7), true));
}

#[test]
fn checksums_of_records_in_datagrams_are_repaired() {
    let append = samples::requests().remove(1);
    let mut damaged = append.clone();
    damaged[append.len() - 3] ^= 1;
    repair::datagram(&mut damaged);
    assert_eq!(damaged, append);
}

#[test]
fn recorded_traffic_has_the_frames_of_writers_readers_peers_and_repairs() {
    let mut kinds = BTreeSet::new();
    // The first input has the forgeries.
    for (_, bytes) in samples::datagram_inputs()[1..].iter().flat_map(|input| harness::split(input)) {
        for frame in Datagram::parse(&bytes).into_iter().flatten() {
            let mut encoded = Vec::new();
            frame.unwrap().encode(&mut encoded);
            kinds.insert(encoded[2]);
        }
    }
    let wanted = BTreeSet::from([2, 3, 4, 5, 6, 7, 8, 15, 16, 65, 70, 71, 76, 77]);
    assert!(wanted.is_subset(&kinds), "it lacks {:?}", wanted.difference(&kinds).collect::<Vec<_>>());
}

#[test]
fn close_reaches_the_nodes_and_one_forgets_the_log() {
    let Scene { mut rig, .. } = play(&samples::scripts()[1]);
    rig.run_until(|rig| rig.nodes[0].replicas().count() == 0);
    assert_eq!(rig.nodes[1].replicas().map(|replica| replica.state.closed).collect::<Vec<_>>(), [true]);
}

#[test]
fn manifest_that_was_put_back_is_repaired_from_the_nodes() {
    let mut scene = play(&samples::scripts()[3]);
    let repaired = harness::await_result(&mut scene.rig, &scene.repairs[0]).unwrap();
    assert_eq!((repaired.is_changed, repaired.lsns, repaired.missing), (true, Lsn(1)..Lsn(3), Vec::new()));
    assert!(repaired.findings[0].starts_with("copied records of epoch 1"), "{:?}", repaired.findings);
    let verified = finish(&mut scene.rig, Verify::new(Scene::log())).unwrap();
    assert_eq!((verified.lsns, verified.problem_count), (Lsn(1)..Lsn(3), 0));
}

#[test]
fn peer_recalls_a_position_from_heartbeats() {
    let Scene { mut rig, .. } = play(&[Scene::APPEND, 0, 0, 2, 0, 0]);
    let recall = |position| Recall::new(NodeId(1), vec![position], &samples::registry());
    assert_eq!([0, 1000].map(|position| finish(&mut rig, recall(position))), [Ok(true), Ok(false)]);
}

#[test]
fn node_from_a_journal_closes_its_epoch_and_erases_it() {
    let disk = samples::disk(LogState { sealed: false, ..samples::state() }, &[b"hi"]);
    // No node forgets a log whose manifest names a tail that it cannot copy.
    let mut rig = Rig::on_disk(samples::store(&Manifest { closed: Vec::new(), ..samples::manifest() }), disk, 0);
    harness::pester(&mut rig);
    let manifest = Manifest::decode("file", &rig.store.0[&keys::manifest(&samples::log().name)]).unwrap();
    assert_eq!((manifest.open, manifest.next_lsn), (None, Lsn(8)));
    assert_eq!(rig.nodes[0].replicas().count(), 0);
    assert_eq!(Rig::on_disk(rig.store, rig.disk, 0).nodes[0].replicas().count(), 0, "a restart does not bring it back");
}

#[test]
fn writer_commits_in_every_mode_unless_the_audit_objects() {
    let log = samples::log();
    for manifest in [samples::manifest(), samples::bucket_manifest(), samples::chain_manifest()] {
        assert_eq!(harness::write(&mut Rig::new(samples::store(&manifest)), &log), Lsn(9));

        let mut rig = Rig::new(samples::store(&manifest));
        let key = SegmentKey::untimed(Lsn(7)..Lsn(9), Epoch(3));
        rig.store.0.insert(log.segment(&key), samples::object(log.id, &key));
        assert_eq!(finish(&mut rig, Verify::new(log.clone())).unwrap_err().kind, ErrorKind::Corrupt);
        assert_eq!(harness::write(&mut rig, &log), Lsn(0));
    }
}

#[test]
fn repair_gathers_a_row_of_tails_and_leaves_out_one_that_lost_its_race() {
    let (log, mut store) = (samples::log(), Store::default());
    for (nonce, (epoch, first, end)) in (0..).zip([(8, 1, 5), (8, 1, 3), (9, 3, 5), (10, 5, 6)]) {
        let key = SegmentKey::untimed(Lsn(first)..Lsn(end), Epoch(epoch));
        store.0.insert(log.tail(key.epoch, Nonce(nonce)), samples::object(log.id, &key));
    }
    let mut rig = Rig::new(store);
    let repaired = finish(&mut rig, Repair::new(log.name.clone())).unwrap();
    assert_eq!((repaired.lsns, repaired.missing), (Lsn(1)..Lsn(6), Vec::new()));
    assert!(rig.store.0.contains_key(&log.segment(&SegmentKey::untimed(Lsn(3)..Lsn(5), Epoch(9)))));
}

#[test]
fn repair_gathers_a_slot_or_a_tail_that_has_no_manifest() {
    let log = samples::log();
    for orphan in [log.slot(STAMP.epoch, 0), log.tail(STAMP.epoch, Nonce(0xb))] {
        let mut rig = Rig::new(Store([(orphan, samples::slot(0))].into()));
        assert_eq!(finish(&mut rig, Repair::new(log.name.clone())).unwrap().lsns.end, Lsn(8));
    }
}
