//! The exact bytes of records, segments, keys and documents. Changing them needs a new format version.

use std::fmt::Debug;

use btrlog_proto::admin::Repair;
use btrlog_proto::format::document::Document;
use btrlog_proto::format::keys::{self, ObjectKey, SegmentKey};
use btrlog_proto::format::lease::{Ending, LeaseDocument};
use btrlog_proto::format::manifest::Manifest;
use btrlog_proto::format::name::LogName;
use btrlog_proto::format::record::{self, Marks, Record, Stamp};
use btrlog_proto::format::registry::Registry;
use btrlog_proto::format::segment;
use btrlog_proto::format::settings::LogSettings;
use btrlog_proto::node::Identity;
use btrlog_proto::{Epoch, ErrorKind, LogId, Lsn, Nonce};

use crate::harness::{finish, payloads};
use crate::hex;
use crate::rig::Rig;
use crate::samples::{self, STAMP};
use btrlog_proto::format::consumer::Position;
use btrlog_proto::format::content::Content;

const FULL_RECORD: &str = "18000078 bcdb30b4 00809828 17650600 0a000000 01000000 6b010000 00766869";
const LEASE: &str = r#"btrlog-lease 2 1911ec9f
{"revision":3,"id":"000000000000000a","renewals":2,"length_millis":300,"renewed_at":1800000000000000,"revoked":[["1122334455667788",2]],"ending":"expired"}
"#;
const ONE_SECTION: &str =
    "624c5302 7865641a 02000000 88776655 44332211 07000000 00000000 01000000 01000000 02000000 00000000
     01000000 01000000 0a000000 0a000000 00000000 00000000 00000000 00000000 02000000 765fcbcf 6869";
const TWO_SECTIONS: &str =
    "624c5302 75ca6ecd 03000000 88776655 44332211 06000000 00000000 02000000 01000000 01000000 00000000
     01000000 02000000 00000000 02000000 03000000 1d000000 1d000000 00000000 00000000 00000000 00000000
     00000000 00000000 00000000 03000000 92be0646 6f6c6402 00000076 5fcbcf68 69000000 00f2cff6 1c";
const MANIFEST: &str = concat!(
    "btrlog-manifest 2 30696848\n",
    r#"{"revision":4,"name":"a/b","log_id":"1122334455667788","deleted":false,"predecessors":["000000000000000d"],"#,
    r#""settings":{"mode":"quorum","falls_back":false,"replicas":3,"write_quorum":2,"segment_size":1024,"#,
    r#""puts_in_flight":4,"puts_per_second":200,"shards":1},"trim_lsn":2,"holds":{"backup":3},"#,
    r#""owner":"000000000000000a","epoch":2,"next_lsn":7,"open":{"epoch":2,"nonce":"00000000000000f2","first":7,"#,
    r#""members":[{"id":"0000000000000001","address":"192.0.2.1:7000","zone":null},{"id":"0000000000000003","#,
    r#""address":"[2001:db8::3]:7001","zone":null}],"write_quorum":2},"closed":[{"epoch":1,"#,
    r#""nonce":"00000000000000f1","first":1,"end":6,"tail":{"first":5,"nonce":"000000000000000b"},"forced":false,"#,
    r#""operation":"000000000000000c"}]}"#,
    "\n"
);
const BUCKET_MANIFEST: &str = concat!(
    "btrlog-manifest 2 caccff53\n",
    r#"{"revision":4,"name":"a/b","log_id":"1122334455667788","deleted":false,"predecessors":["000000000000000d"],"#,
    r#""settings":{"mode":"quorum","falls_back":true,"replicas":3,"write_quorum":2,"segment_size":1024,"#,
    r#""puts_in_flight":4,"puts_per_second":200,"shards":1},"trim_lsn":2,"holds":{"backup":3},"#,
    r#""owner":"000000000000000a","epoch":2,"next_lsn":7,"open":{"epoch":2,"nonce":"00000000000000f2","first":7,"#,
    r#""members":[],"write_quorum":0},"closed":[{"epoch":1,"nonce":"00000000000000f1","first":1,"end":6,"#,
    r#""tail":{"first":5,"nonce":"000000000000000b"},"forced":false,"operation":"000000000000000c"}],"#,
    r#""floor":{"slot":0,"lsn":7},"window":4,"tidied":{"lsn":3,"epoch":1}}"#,
    "\n"
);
const CHAIN_MANIFEST: &str = concat!(
    "btrlog-manifest 2 8d8e7b3d\n",
    r#"{"revision":4,"name":"a/b","log_id":"1122334455667788","deleted":false,"predecessors":[],"#,
    r#""settings":{"mode":"chain","falls_back":false,"replicas":3,"write_quorum":2,"segment_size":1024,"#,
    r#""puts_in_flight":4,"puts_per_second":200,"shards":1},"trim_lsn":1,"holds":{},"owner":null,"epoch":1,"#,
    r#""next_lsn":5,"open":null,"closed":[],"links":[{"id":"000000000000000a","count":1,"#,
    r#""inline":"AgAAAAUFJYRoaQ=="},{"id":"000000000000000b","count":1,"blob":{"revision":3,"size":10}}],"#,
    r#""blobs_from":2}"#,
    "\n"
);
const UNFINISHED_MANIFEST: &str = concat!(
    "btrlog-manifest 2 bc0783d1\n",
    r#"{"revision":1,"name":"a/b","log_id":"1122334455667788","deleted":false,"unfinished":true,"predecessors":[],"#,
    r#""settings":{"mode":"quorum","falls_back":false,"replicas":3,"write_quorum":2,"segment_size":1024,"#,
    r#""puts_in_flight":4,"puts_per_second":200,"shards":2},"trim_lsn":1,"holds":{},"owner":null,"epoch":0,"#,
    r#""next_lsn":1,"open":null,"closed":[]}"#,
    "\n"
);
const REGISTRY: &str = concat!(
    "btrlog-registry 2 d4a923ff\n",
    r#"{"revision":3,"store_id":"000000000000000e","nodes":[{"id":"0000000000000001","address":"192.0.2.1:7000","#,
    r#""zone":null,"memory_only":false,"draining":false},{"id":"0000000000000002","address":"192.0.2.2:7000","#,
    r#""zone":null,"memory_only":true,"draining":false},{"id":"0000000000000003","address":"192.0.2.3:7000","#,
    r#""zone":"east","memory_only":false,"draining":false,"starts":2,"forgettings":6}],"mark":"000000000000001f"}"#,
    "\n"
);
const IDENTITY: &str = concat!(
    "btrlog-node 2 57668ef9\n",
    r#"{"node_id":"0000000000000001","previous_id":"000000000000000f","store_id":"000000000000000e","#,
    r#""store_url":"s3://bucket/wal","journal":{"nonce":"0123456789abcdef","size":67108864,"path":null,"#,
    r#""is_formatted":true,"trusted_from":[5]},"starts":2,"forgettings":6}"#,
    "\n"
);

#[test]
fn records() {
    for (payload, ends_segment, golden) in
        [(&b"hi"[..], false, "02000000 765fcbcf 6869"), (b"", true, "00000080 91f94d2e")]
    {
        let (golden, mut encoded) = (hex(golden), Vec::new());
        record::encode(STAMP, Lsn(7), Content::of(payload), Marks { ends_segment, ..Marks::default() }, &mut encoded);
        assert_eq!(encoded, golden);
        let record = Record::parse(&golden).unwrap();
        assert_eq!((record.content().data, record.marks().ends_segment), (payload, ends_segment));
        assert!(record.is_intact(STAMP, Lsn(7)));
        assert!(!record.is_intact(STAMP, Lsn(8)));
        assert!(!record.is_intact(Stamp { epoch: Epoch(3), ..STAMP }, Lsn(7)));
        assert!(!record.is_intact(Stamp { log: LogId(1), ..STAMP }, Lsn(7)));
    }
}

#[test]
fn record_in_a_batch_with_a_time_and_a_header() {
    let golden = hex(FULL_RECORD);
    assert_eq!(samples::full_record(Lsn(7)), golden);
    let record = Record::parse(&golden).unwrap();
    assert_eq!(record.marks(), Marks { has_previous: true, has_next: true, ends_segment: false });
    let content = record.content();
    assert_eq!((content.time, content.data), (samples::TIME, &b"hi"[..]));
    assert_eq!(content.headers().collect::<Vec<_>>(), [(&b"k"[..], &b"v"[..])]);
}

#[test]
fn segment_of_one_section() {
    let (golden, lsns) = (hex(ONE_SECTION).into(), Lsn(7)..Lsn(8));
    assert_eq!(samples::object(STAMP.log, &SegmentKey::untimed(lsns.clone(), STAMP.epoch)), golden);
    let [batch] = segment::decode("key", &golden, STAMP.log, lsns).unwrap().try_into().unwrap();
    assert_eq!((batch.epoch(), payloads(batch)), (Epoch(2), Some(vec![(Lsn(7), "hi".into())])));
}

#[test]
fn segment_of_two_sections() {
    let golden = hex(TWO_SECTIONS).into();
    assert_eq!(samples::object_of_two_epochs(), golden);
    let [old, new] = segment::decode("key", &golden, STAMP.log, Lsn(6)..Lsn(9)).unwrap().try_into().unwrap();
    assert_eq!((old.epoch(), payloads(old)), (Epoch(1), Some(vec![(Lsn(6), "old".into())])));
    assert_eq!((new.epoch(), payloads(new)), (Epoch(2), Some(vec![(Lsn(7), "hi".into()), (Lsn(8), "".into())])));
}

#[test]
fn segment_under_the_wrong_key_is_refused() {
    for (log, first, end) in [(LogId(1), 6, 9), (STAMP.log, 7, 9), (STAMP.log, 6, 8), (STAMP.log, 6, 10)] {
        let error = segment::decode("key", &hex(TWO_SECTIONS).into(), log, Lsn(first)..Lsn(end)).unwrap_err();
        assert_eq!(error.kind, ErrorKind::Corrupt);
    }
}

#[test]
fn newer_segment_is_refused() {
    let mut newer = hex(ONE_SECTION);
    newer[3] = 3;
    crate::repair::segment(&mut newer);
    let error = segment::decode("key", &newer.into(), STAMP.log, Lsn(7)..Lsn(8)).unwrap_err();
    assert!(error.message.contains("newer format (3)"), "{error}");
}

#[test]
fn slots_and_blobs() {
    assert_eq!(samples::slot(0), hex(ONE_SECTION));
    assert_eq!(samples::slot(3), hex("624c5a01 2431e8d5 8877665544332211 0200000000000000 0300000000000000"));
    assert_eq!(samples::blob(Nonce(0xb)), hex("02000000 0a818ba9 6869"));
}

#[test]
fn keys() {
    let (log, folder) = (samples::log(), "logs/a/b@log/");
    assert_eq!(keys::REGISTRY, "registry");
    assert_eq!(keys::manifest(&log.name), "logs/a/b@log/manifest");
    assert_eq!(keys::manifest(&LogName::new("café 1/.a@b.c.").unwrap()), "logs/café=201/=2Ea=40b.c=2E@log/manifest");

    let golden = "logs/a/b@log/1122334455667788/seg/00000000000000000120-00000000000000000007-12";
    let key = SegmentKey::untimed(Lsn(7)..Lsn(121), Epoch(12));
    assert_eq!(log.segment(&key), golden);
    assert_eq!(keys::parse(folder, golden), Some((log.id, ObjectKey::Segment(key))));

    let golden = "logs/a/b@log/1122334455667788/seg/00000000000000000008-00000000000000000007-12-1800000000000001-36";
    let key = samples::timed(Lsn(7), &[b"hi", b"ho"]).key(Epoch(12));
    assert_eq!(log.segment(&key), golden);
    assert_eq!(keys::parse(folder, golden), Some((log.id, ObjectKey::Segment(key))));

    let golden = "logs/a/b@log/1122334455667788/app/consumers/a=20b/00001800000000000000-7-1800000000000005";
    assert_eq!(samples::position().key(&log), golden);
    assert_eq!(Position::parse(&log, golden), Some(samples::position()));

    let golden = "logs/a/b@log/1122334455667788/tail/12-00000000000000ab";
    assert_eq!(log.tail(Epoch(12), Nonce(0xab)), golden);
    assert_eq!(keys::parse(folder, golden), Some((log.id, ObjectKey::Tail(Epoch(12), Nonce(0xab)))));
    assert_eq!(keys::parse(folder, "logs/a/b@log/manifest"), None);

    let golden = "logs/a/b@log/1122334455667788/slot/00000000000000000012/00000000000000000003";
    assert_eq!(log.slot(Epoch(12), 3), golden);
    assert_eq!(keys::parse(folder, golden), Some((log.id, ObjectKey::Slot(Epoch(12), 3))));

    let golden = "logs/a/b@log/1122334455667788/blob/12-00000000000000ab";
    assert_eq!(log.blob(12, Nonce(0xab)), golden);
    assert_eq!(keys::parse(folder, golden), Some((log.id, ObjectKey::Blob(12, Nonce(0xab)))));

    let shard = log.shard(10).unwrap();
    assert_eq!((keys::manifest(&shard.name), shard.id.0), ("logs/a/b@10@log/manifest".into(), log.id.0 + 11));
}

fn check_document<D: Document + PartialEq + Debug>(document: D, golden: &str) {
    assert_eq!(str::from_utf8(&document.encode()), Ok(golden));
    assert_eq!(D::decode("file", golden.as_bytes()), Ok(document));

    let mut newer = golden.replacen(" 2 ", " 3 ", 1).into_bytes();
    assert_eq!(D::decode("file", &newer).unwrap_err().kind, ErrorKind::Corrupt);
    // Not `Corrupt`, which would have a node replace its identity file.
    crate::repair::document(&mut newer);
    assert_eq!(D::decode("file", &newer), Err(btrlog_proto::format::newer::refusal("file", 3)));
}

#[test]
fn manifest() {
    check_document::<Manifest>(samples::manifest(), MANIFEST);
    check_document::<Manifest>(samples::bucket_manifest(), BUCKET_MANIFEST);
    check_document::<Manifest>(samples::chain_manifest(), CHAIN_MANIFEST);
    let sharded = Manifest::new(STAMP.log, LogSettings { shards: 2, ..samples::SETTINGS });
    check_document(Manifest { revision: 1, name: "a/b".into(), ..sharded }, UNFINISHED_MANIFEST);
}

#[test]
fn manifest_with_times_retention_and_compression() {
    let encoded = samples::expiring_manifest().encode();
    let text = str::from_utf8(&encoded).unwrap();
    for golden in [
        r#""shards":1,"compression":"none","retention":{"age":60,"size":100}}"#,
        r#""count":1,"time":1800000000000000,"blob""#,
        r#""time":1800000000000009"#,
    ] {
        assert!(text.contains(golden), "{text}");
    }
    assert_eq!(Manifest::decode("file", &encoded), Ok(samples::expiring_manifest()));
}

#[test]
fn manifest_with_a_lease() {
    let encoded = samples::leased_manifest().encode();
    let golden = r#""holder":{"name":"db","address":"db:1","lease_millis":300,"place":{"home":"a/b","number":1,"id":"000000000000000a"}},"grace_millis":20"#;
    assert!(str::from_utf8(&encoded).unwrap().contains(golden), "{encoded:?}");
    assert_eq!(Manifest::decode("file", &encoded), Ok(samples::leased_manifest()));
    assert_eq!(samples::leased_manifest().holder.unwrap().place.unwrap().key(), "logs/a/b@lease/1");

    for (sound, bad) in
        [("300", "99"), (r#""db""#, r#""d\nb""#), (r#""home":"a/b""#, r#""home":"../b""#), (":20", ":3600001")]
    {
        let edited = str::from_utf8(&encoded).unwrap().replacen(golden, &golden.replacen(sound, bad, 1), 1);
        let mut edited = edited.into_bytes();
        crate::repair::document(&mut edited);
        assert_eq!(Manifest::decode("file", &edited).unwrap_err().kind, ErrorKind::Corrupt, "{bad}");
    }
}

#[test]
fn lease() {
    let document = LeaseDocument {
        revision: 3,
        id: Nonce(0xa),
        renewals: 2,
        length_millis: 300,
        renewed_at: samples::TIME,
        revoked: vec![(STAMP.log, STAMP.epoch)],
        ending: Some(Ending::Expired),
    };
    check_document(document, LEASE);
}

#[test]
fn manifest_names_its_log_as_keys_do_and_fits_no_other_key() {
    let (mut manifest, key) = (Manifest::new(STAMP.log, samples::SETTINGS), "logs/café=201@3@log/manifest");
    assert_eq!((manifest.bind(key), manifest.name.as_str()), (Ok(()), "café=201@3"));
    assert_eq!(manifest.bind(key), Ok(()));
    assert_eq!(manifest.bind("logs/a/b@log/manifest").unwrap_err().kind, ErrorKind::Corrupt);
}

#[test]
fn repair_keeps_the_manifest_that_it_replaces_and_the_blobs_that_it_cannot_place() {
    let (log, mut rig) = (samples::log(), Rig::new(samples::store(&samples::chain_manifest())));
    rig.store.0.insert(log.blob(9, Nonce(0xc)), samples::blob(Nonce(0xc)));
    assert!(finish(&mut rig, Repair::new(log.name)).unwrap().is_changed);
    let folder = "logs/a/b@log/1122334455667788/app/repair/";
    let kept: Vec<_> = rig.store.0.iter().filter_map(|(key, body)| Some((key.strip_prefix(folder)?, body))).collect();
    let [blob, (key, manifest)] = kept[..] else { panic!("it has kept {kept:?}") };
    assert_eq!(blob, ("blob/9-000000000000000c", &samples::blob(Nonce(0xc))));
    assert!(key.strip_prefix("manifest-").is_some_and(|nonce| nonce.parse::<Nonce>().is_ok()), "{key}");
    assert_eq!(manifest, CHAIN_MANIFEST);
}

#[test]
fn registry() {
    check_document::<Registry>(samples::registry(), REGISTRY);
}

#[test]
fn node_identity() {
    check_document::<Identity>(samples::identity(), IDENTITY);
}
