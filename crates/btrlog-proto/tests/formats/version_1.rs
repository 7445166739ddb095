//! The exact bytes of version 1 of the formats that have moved on. What it stored is read whole, and its wire is refused.
//!
//! These bytes never change.

use std::borrow::Cow;
use std::fmt::Debug;

use btrlog_proto::admin::Fence;
use btrlog_proto::format::content::Content;
use btrlog_proto::format::document::Document;
use btrlog_proto::format::keys::{self, SegmentKey};
use btrlog_proto::format::manifest::Manifest;
use btrlog_proto::format::record::Run;
use btrlog_proto::format::registry::Registry;
use btrlog_proto::journal::{self, BLOCK_SIZE, Entry, HEAD_SIZE, LogState};
use btrlog_proto::node::Identity;
use btrlog_proto::{Lsn, Nonce};

use crate::golden_journal::block;
use crate::golden_session::exchange;
use crate::harness::{finish, payloads};
use crate::rig::{self, GEOMETRY, Rig, Store};
use crate::samples::{self, STAMP};
use crate::{hex, repair};
use btrlog_proto::format::segment;

const MANIFEST: &str = concat!(
    "btrlog-manifest 1 d22ff727\n",
    r#"{"revision":4,"log_id":"1122334455667788","deleted":false,"predecessors":["000000000000000d"],"#,
    r#""settings":{"mode":"quorum","falls_back":false,"replicas":3,"write_quorum":2,"segment_size":1024,"#,
    r#""puts_in_flight":4,"puts_per_second":200,"shards":1},"trim_lsn":2,"#,
    r#""holds":{"backup":3},"owner":"000000000000000a","epoch":2,"next_lsn":7,"open":{"epoch":2,"first":7,"#,
    r#""members":[{"id":"0000000000000001","address":"192.0.2.1:7000","zone":null},{"id":"0000000000000003","#,
    r#""address":"[2001:db8::3]:7001","zone":null}],"write_quorum":2},"closed":[{"epoch":1,"first":1,"end":6,"#,
    r#""tail":{"first":5,"nonce":"000000000000000b"},"forced":false,"operation":"000000000000000c"}]}"#,
    "\n"
);
const BUCKET_MANIFEST: &str = concat!(
    "btrlog-manifest 1 768e64c8\n",
    r#"{"revision":4,"log_id":"1122334455667788","deleted":false,"predecessors":["000000000000000d"],"#,
    r#""settings":{"mode":"quorum","falls_back":true,"replicas":3,"write_quorum":2,"segment_size":1024,"#,
    r#""puts_in_flight":4,"puts_per_second":200,"shards":1},"trim_lsn":2,"holds":{"backup":3},"#,
    r#""owner":"000000000000000a","epoch":2,"next_lsn":7,"open":{"epoch":2,"first":7,"members":[],"write_quorum":0},"#,
    r#""closed":[{"epoch":1,"first":1,"end":6,"tail":{"first":5,"nonce":"000000000000000b"},"forced":false,"#,
    r#""operation":"000000000000000c"}],"floor":{"slot":0,"lsn":7},"tidied":{"lsn":3,"epoch":1}}"#,
    "\n"
);
const CHAIN_MANIFEST: &str = concat!(
    "btrlog-manifest 1 607d80d3\n",
    r#"{"revision":4,"log_id":"1122334455667788","deleted":false,"predecessors":[],"settings":{"mode":"chain","#,
    r#""falls_back":false,"replicas":3,"write_quorum":2,"segment_size":1024,"puts_in_flight":4,"#,
    r#""puts_per_second":200,"shards":1},"trim_lsn":1,"holds":{},"owner":null,"epoch":1,"next_lsn":5,"open":null,"#,
    r#""closed":[],"links":[{"id":"000000000000000a","count":1,"inline":"AgAAAAUFJYRoaQ=="},"#,
    r#"{"id":"000000000000000b","count":1,"blob":{"revision":3,"size":10}}],"blobs_from":2}"#,
    "\n"
);
const REGISTRY: &str = concat!(
    "btrlog-registry 1 74efb232\n",
    r#"{"revision":3,"store_id":"000000000000000e","nodes":[{"id":"0000000000000001","address":"192.0.2.1:7000","#,
    r#""zone":null,"memory_only":false,"draining":false},{"id":"0000000000000002","address":"192.0.2.2:7000","#,
    r#""zone":null,"memory_only":true,"draining":false},{"id":"0000000000000003","address":"192.0.2.3:7000","#,
    r#""zone":"east","memory_only":false,"draining":false}]}"#,
    "\n"
);
const IDENTITY: &str = concat!(
    "btrlog-node 1 e4b64338\n",
    r#"{"node_id":"0000000000000001","previous_id":"000000000000000f","store_id":"000000000000000e","#,
    r#""store_url":"s3://bucket/wal","journal":{"nonce":"0123456789abcdef","size":67108864,"path":null,"#,
    r#""is_formatted":true,"trusted_from":[5]}}"#,
    "\n"
);

const FORMATTED: [&str; 2] = [
    "624c4d01 ba2ffe05 0000 0000 efcdab8967452301 0000000000000000 0000000000000000 0000000000000000
     0000000000000000",
    "624c4d01 71ff5838 0000 0000 efcdab8967452301 0100000000000000 0000000000000000 0000000000000000
     0000000000000000",
];
/// Block 0 of generation 1, with a state entry and a records entry.
const RING: &str = "624c4a01 fd6a909c a400 0000 efcdab8967452301 0000000000000000 0100000000000000 0000000000000000
     0000000000000000 75000000 01 8877665544332211 0200000000000000 0700000000000000 0600000000000000
     0100000000000000 01 00 03000000 03 612f62 0700000000000000 02 02 0100000000000000
     00000000000000000000ffffc0000201 581b 0300000000000000 20010db8000000000000000000000003 591b
     2f000000 02 8877665544332211 0200000000000000 0600000000000000 0700000000000000 02000000 765fcbcf
     6869";
/// Says that block 0 is durable.
const WITNESS: &str = "624c4d01 9791560b 0000 0000 efcdab8967452301 0300000000000000 0100000000000000 0100000000000000
     0000000000000000";

const PING_AND_COMMIT: &str = "624c5701 31fb23d8 0100000000000000 00 0900000000000000 0004 0000 1700 09
     0d0c0b0a 8877665544332211 0200000000000000 1f00 04 0d0c0b0a 8877665544332211 0200000000000000
     0700000000000000";
/// For the log of `MANIFEST`.
const OPEN: &str = "624c5701 00000000 0100000000000000 00 0000000000000000 0004 0000 5900 01
     0d0c0b0a 8877665544332211 0200000000000000 03 612f62 0700000000000000 02 02 0100000000000000
     00000000000000000000ffffc0000201 581b 0300000000000000 20010db8000000000000000000000003 591b";

fn check_document<D: Document + PartialEq + Debug>(golden: &str, document: D) {
    assert_eq!(D::decode("file", golden.as_bytes()), Ok(document));
}

#[test]
fn manifests_have_no_name_no_nonces_and_no_window() {
    for (golden, mut manifest) in [
        (MANIFEST, samples::manifest()),
        (BUCKET_MANIFEST, samples::bucket_manifest()),
        (CHAIN_MANIFEST, samples::chain_manifest()),
    ] {
        manifest.open.iter_mut().for_each(|open| open.nonce = Nonce(0));
        manifest.closed.iter_mut().for_each(|closed| closed.nonce = Nonce(0));
        check_document(golden, Manifest { name: String::new(), window: None, ..manifest });
    }
}

#[test]
fn registry_and_identity_have_no_counts() {
    let mut registry = Registry { mark: Nonce(0), ..samples::registry() };
    registry.nodes.iter_mut().for_each(|node| (node.starts, node.forgettings) = (0, 0));
    check_document(REGISTRY, registry);
    check_document(IDENTITY, Identity { starts: 0, forgettings: 0, ..samples::identity() });
}

#[test]
fn segment_has_sections_and_records_without_a_time() {
    let object = hex(samples::OBJECT_OF_VERSION_1).into();
    let [mut old, new] = segment::decode("key", &object, STAMP.log, Lsn(6)..Lsn(9)).unwrap().try_into().unwrap();
    assert_eq!((old.epoch().0, new.epoch().0), (1, 2));
    let (lsn, record) = old.next_record().unwrap().unwrap();
    assert_eq!((lsn, record.content(), record.marks()), (Lsn(6), Content::of(b"old"), Default::default()));
    assert_eq!(payloads(new), Some(vec![(Lsn(7), "hi".into()), (Lsn(8), "".into())]));
}

fn disk(blocks: [&str; 3]) -> Vec<u8> {
    let mut disk = blocks.map(block).concat();
    disk.resize(GEOMETRY.size() as usize, 0);
    disk
}

fn state() -> LogState {
    let mut state = samples::state();
    state.assignment.open.nonce = Nonce(0);
    state
}

#[test]
fn formatted_journal_is_recognised_and_empty() {
    let disk = disk([FORMATTED[0], FORMATTED[1], ""]);
    assert!(journal::is_head(GEOMETRY.nonce, &disk[..HEAD_SIZE]));
    assert_eq!(journal::owner(&disk), Some(GEOMETRY.nonce));
    let recovered = rig::recover(&disk, 0, |entry, _| panic!("replayed {entry:?}"));
    assert_eq!((recovered.is_damaged, recovered.newer_version, recovered.journal.head()), (false, None, 0));
}

#[test]
fn state_of_kind_1_and_records_are_read() {
    let (disk, records) = (disk(["", WITNESS, RING]), samples::records(STAMP, Lsn(7), &[b"hi"]));
    let run = Run { first: Lsn(7), count: 1, bytes: &records };
    let entries = [Entry::State(Cow::Owned(state())), Entry::Records { stamp: STAMP, commit: Lsn(6), run }];
    let mut expected = entries.into_iter();
    let recovered = rig::recover(&disk, 0, |entry, block| assert_eq!((Some(entry), block), (expected.next(), 0)));
    assert_eq!((expected.next(), recovered.is_damaged, recovered.journal.head()), (None, false, 1));
    assert_eq!(samples::disk_of_version_1()[BLOCK_SIZE..], disk[BLOCK_SIZE..], "the fuzzer starts from the same");
}

#[test]
fn blocks_of_version_2_follow_in_the_same_ring() {
    let (disk, mut blocks) = (samples::disk_after(disk(["", WITNESS, RING]), state(), &[b"hi"]), Vec::new());
    assert_eq!([0, 1].map(|block| disk[HEAD_SIZE + block * BLOCK_SIZE + 3]), [1, 2]);
    assert!(!rig::recover(&disk, 0, |_, block| blocks.push(block)).is_damaged);
    assert_eq!(blocks, [0, 0, 1, 1]);
}

fn store() -> Store {
    Store([(keys::REGISTRY.into(), REGISTRY.into()), (keys::manifest(&samples::log().name), MANIFEST.into())].into())
}

#[test]
fn open_epoch_is_closed_with_the_record_that_only_a_journal_has() {
    let (log, mut rig) = (samples::log(), Rig::on_disk(store(), disk(["", WITNESS, RING]), 0));
    let fenced = finish(&mut rig, Fence::new(log.clone(), false)).unwrap();
    assert_eq!((fenced.end, fenced.is_forced), (Lsn(7), false));
    let key = SegmentKey::untimed(Lsn(7)..Lsn(8), STAMP.epoch);
    assert_eq!(rig.store.0[&log.segment(&key)], samples::object(log.id, &key));
    let stored = &rig.store.0[&keys::manifest(&log.name)];
    assert!(stored.starts_with(b"btrlog-manifest 2 "));
    assert_eq!(Manifest::decode("file", stored).unwrap().name, "a/b");
}

#[test]
fn datagram_gets_a_notice_and_changes_nothing() {
    let [mut node, _] = Rig::new(store()).nodes;
    for node in [&mut node, &mut rig::node_with_secret()] {
        for mut request in [PING_AND_COMMIT, OPEN].map(hex) {
            repair::tagged(&mut request);
            let mut notice = [&hex("624c4e01 00000000 00 02 02"), &request[..16]].concat();
            repair::tagged(&mut notice);
            assert_eq!(exchange(node, &request), notice);
        }
        assert_eq!((node.replicas().count(), node.poll_store().is_none()), (0, true));
    }
}
