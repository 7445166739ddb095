//! Inputs that are well-formed but absurd, none of which may cause a panic.

use btrlog_proto::admin::{Repair, Verify};
use btrlog_proto::format::document::Document;
use btrlog_proto::format::keys::{self, SegmentKey};
use btrlog_proto::format::manifest::Manifest;
use btrlog_proto::tidy::Tidy;
use btrlog_proto::transition::{Goal, Transition};
use btrlog_proto::{Epoch, ErrorKind, Lsn, Nonce};

use crate::harness::finish;
use crate::repair;
use crate::rig::Rig;
use crate::samples::{self, STAMP};

#[test]
fn change_that_would_make_a_manifest_inconsistent_is_refused() {
    let manifest = Manifest { revision: u64::MAX - 1, ..samples::manifest() };
    let (mut rig, mut result) = (Rig::new(samples::store(&manifest)), None);
    let fence = rig.client.run(rig.now, Transition::new(samples::log(), Goal::Fence { force: false }));
    rig.run_until(|rig| {
        result = rig.client.result(&fence);
        result.is_some()
    });
    assert_eq!(result.unwrap().unwrap_err().kind, ErrorKind::Corrupt);
    assert_eq!(rig.store.0[&keys::manifest(&samples::log().name)], manifest.encode());
}

#[test]
fn tidying_spares_a_slot_with_the_highest_number() {
    let (log, mut rig) = (samples::log(), Rig::new(samples::store(&samples::bucket_manifest())));
    let key = log.slot(STAMP.epoch, u64::MAX);
    rig.store.0.insert(key.clone(), samples::slot(0));
    assert_eq!(finish(&mut rig, Tidy::new(log.name)).unwrap().removed, 0);
    assert!(rig.store.0.contains_key(&key));
}

#[test]
fn repair_refuses_or_outlasts_a_slot_with_the_highest_number() {
    let (log, mut rig) = (samples::log(), Rig::new(samples::store(&samples::bucket_manifest())));
    let earlier = SegmentKey::untimed(Lsn(1)..Lsn(7), Epoch(1));
    rig.store.0.insert(log.segment(&earlier), samples::object(log.id, &earlier));
    rig.store.0.insert(log.slot(STAMP.epoch, u64::MAX), samples::slot(0));
    let result = finish(&mut rig, Repair::new(log.name));
    assert!(result.as_ref().err().is_none_or(|error| error.kind == ErrorKind::Corrupt), "{result:?}");
}

#[test]
fn repair_is_refused_if_no_revision_is_left_above_a_blob() {
    let (log, manifest) = (samples::log(), samples::chain_manifest());
    let mut rig = Rig::new(samples::store(&manifest));
    rig.store.0.insert(log.blob(u64::MAX, Nonce(0xc)), samples::blob(Nonce(0xc)));
    assert_eq!(finish(&mut rig, Repair::new(log.name.clone())).unwrap_err().kind, ErrorKind::Corrupt);
    assert_eq!(rig.store.0[&keys::manifest(&log.name)], manifest.encode());
}

#[test]
fn delete_ends_on_a_manifest_with_shards_and_an_open_epoch() {
    let (key, mut rig) = (keys::manifest(&samples::log().name), Rig::new(samples::store(&samples::manifest())));
    let mut edited = str::from_utf8(&rig.store.0[&key]).unwrap().replace(r#""shards":1"#, r#""shards":2"#).into_bytes();
    repair::document(&mut edited);
    rig.store.0.insert(key.clone(), edited.clone().into());
    let result = finish(&mut rig, Transition::new(samples::log(), Goal::Delete));
    assert_eq!(result.is_err(), rig.store.0[&key] == edited, "it either deletes the log, or fails and changes nothing");
}

#[test]
fn a_writer_whose_manifest_has_been_made_a_chain_is_refused() {
    let mut manifest = samples::chain_manifest();
    manifest.owner = Some(Nonce(7));
    let goal = Goal::Resume { owner: Nonce(7), epoch: manifest.epoch };
    let result = finish(&mut Rig::new(samples::store(&manifest)), Transition::new(samples::log(), goal));
    assert_eq!(result.unwrap_err().kind, ErrorKind::Corrupt);
}

/// The members have forgotten the log, and only its manifest was put back. The fence's probes make them join again.
#[test]
fn old_manifest_is_still_noticed_after_a_fence_has_refused_it() {
    let (log, mut rig) = (samples::log(), Rig::new(samples::store(&samples::manifest())));
    for (lsns, epoch) in [(Lsn(1)..Lsn(7), Epoch(1)), (Lsn(7)..Lsn(9), Epoch(3))] {
        let key = SegmentKey::untimed(lsns, epoch);
        rig.store.0.insert(log.segment(&key), samples::object(log.id, &key));
    }
    let verify = |rig: &mut Rig| finish(rig, Verify::new(log.clone())).map(|it| it.lsns).map_err(|it| it.kind);
    assert_eq!(verify(&mut rig), Err(ErrorKind::Corrupt));
    let fence = Transition::new(log.clone(), Goal::Fence { force: false });
    assert_eq!(finish(&mut rig, fence).unwrap_err().kind, ErrorKind::Corrupt);
    let verified = verify(&mut rig);
    let repaired = finish(&mut rig, Repair::new(log.name.clone())).map(|it| it.lsns);
    assert_eq!((verified, repaired), (Err(ErrorKind::Corrupt), Ok(Lsn(2)..Lsn(9))));
}
