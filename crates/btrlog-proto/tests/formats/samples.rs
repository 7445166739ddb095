//! Valid values of every format, and the harness inputs that mutation starts from.

use std::borrow::Cow;
use std::ops::Range;
use std::time::Duration;

use btrlog_proto::format::document::Document;
use btrlog_proto::format::keys::{self, LogRef, SegmentKey};
use btrlog_proto::format::lease::{self, Holder, LeaseDocument};
use btrlog_proto::format::link::{self, Link, Place};
use btrlog_proto::format::manifest::{Bookmark, ClosedEpoch, Ending, Manifest, Member, OpenEpoch, TailObject};
use btrlog_proto::format::name::LogName;
use btrlog_proto::format::quota::Limit;
use btrlog_proto::format::record::{self, Marks, Run, Stamp};
use btrlog_proto::format::registry::{Registration, Registry};
use btrlog_proto::format::segment::{Packing, Records, Section};
use btrlog_proto::format::settings::{Compression, LogSettings, Mode, Retention};
use btrlog_proto::format::slot::{self, Position};
use btrlog_proto::journal::{BLOCK_SIZE, Entry, HEAD_SIZE, Journal, LogState};
use btrlog_proto::net::Outbox;
use btrlog_proto::node::{Identity, JournalInfo};
use btrlog_proto::wire::{
    Assignment, Body, Direction, Fetch, Frame, Header, Held, Holdings, NodeLoad, Ranges, Refusal, Renewal, Renewed,
    Watch,
};
use btrlog_proto::{Epoch, Instant, KeyId, LogId, Lsn, NodeId, Nonce, SessionId, Time};
use bytes::Bytes;

use crate::harness::{Scene, join};
use crate::repair;
use crate::rig::{self, GEOMETRY, Store, address};
use btrlog_proto::format::consumer;
use btrlog_proto::format::content::{Content, put_header};

pub const STAMP: Stamp = Stamp { log: LogId(0x1122_3344_5566_7788), epoch: Epoch(2) };
/// That of the epoch of [`STAMP`].
pub const NONCE: Nonce = Nonce(0xf2);
pub const SETTINGS: LogSettings = LogSettings { segment_size: 1024, ..LogSettings::DEFAULT };
/// The tail of the first epoch of [`manifest`].
pub const TAIL: Range<Lsn> = Lsn(5)..Lsn(7);

pub const TIME: Time = Time(1_800_000_000_000_000);
/// LSNs 6 to 8, of two epochs.
pub const OBJECT_OF_VERSION_1: &str =
    "624c5301 ea768bae 02000000 8877665544332211 0600000000000000 0100000000000000 0100000000000000
     0b00000000000000 0200000000000000 0200000000000000 1200000000000000 03000000 92be0646 6f6c64
     02000000 765fcbcf 6869 00000000 f2cff61c";
/// LSNs 6 to 11, a microsecond apart. Its zstd frame holds the columns as they are, so that mutations reach them.
pub const OBJECT_IN_COLUMNS: &str =
    "624c5302 3322bbe8 02000000 88776655 44332211 06000000 00000000 01000000 01000000 02000000 00000000
     06000000 06000000 6c000000 61000000 a5d6d305 05809828 17650600 00000000 28b52ffd 2058c102 006a949b
     8e0a0a0a 0a0a0a00 00000000 00000000 00000010 10101010 10000101 01010180 00000000 00980000 00000028
     00000000 00170000 00000065 00000000 00060000 00000000 00000000 00686968 69686968 69686968 69";

pub fn log() -> LogRef {
    LogRef { name: LogName::new("a/b").unwrap(), id: STAMP.log }
}

fn member(host: u8) -> Member {
    Member { id: NodeId(host.into()), address: address(host), zone: None }
}

pub fn assignment() -> Assignment {
    let members = vec![member(1), Member { address: "[2001:db8::3]:7001".parse().unwrap(), ..member(3) }];
    let open = OpenEpoch { epoch: STAMP.epoch, nonce: NONCE, first: Lsn(7), members, write_quorum: 2 };
    Assignment { name: log().name, open }
}

pub fn manifest() -> Manifest {
    let ending =
        Ending { end: TAIL.end - 1, tail: Some(TailObject { first: TAIL.start, nonce: Nonce(0xb) }), forced: false };
    Manifest {
        revision: 4,
        name: "a/b".into(),
        predecessors: vec![LogId(0xd)],
        trim_lsn: Lsn(2),
        holds: [("backup".into(), Lsn(3))].into(),
        owner: Some(Nonce(0xa)),
        epoch: STAMP.epoch,
        next_lsn: Lsn(7),
        open: Some(assignment().open),
        closed: vec![ClosedEpoch { epoch: Epoch(1), nonce: Nonce(0xf1), first: Lsn(1), ending, operation: Nonce(0xc) }],
        ..Manifest::new(STAMP.log, SETTINGS)
    }
}

pub fn bucket_manifest() -> Manifest {
    let open = OpenEpoch { members: Vec::new(), write_quorum: 0, ..assignment().open };
    let (settings, floor) = (LogSettings { falls_back: true, ..SETTINGS }, Position { slot: 0, lsn: open.first });
    let tidied = Bookmark { lsn: Lsn(3), epoch: Epoch(1) };
    Manifest { settings, open: Some(open), floor: Some(floor), window: Some(4), tidied, ..manifest() }
}

/// LSN 5 is inline, and LSN 6 is in [`blob`].
pub fn chain_manifest() -> Manifest {
    let (inline, size) = (Place::Inline(blob(Nonce(0xa))), blob(Nonce(0xb)).len() as u64);
    let links = [(0xa, inline), (0xb, Place::Blob { revision: 3, size })];
    let links = links
        .map(|(id, place)| Link { id: Nonce(id), count: 1, time: Time::NONE, written_at: Time::NONE, place })
        .into();
    let empty = Manifest::new(STAMP.log, LogSettings { mode: Mode::Chain, ..SETTINGS });
    Manifest { revision: 4, name: "a/b".into(), next_lsn: Lsn(5), links, blobs_from: 2, ..empty }
}

/// A chain with all that version 2 adds for time, retention and compression.
pub fn expiring_manifest() -> Manifest {
    let mut manifest = Manifest { time: Time(TIME.0 + 9), ..chain_manifest() };
    manifest.settings.retention = Retention { age: Some(60), size: Some(100) };
    manifest.settings.compression = Compression::None;
    manifest.links[1].time = TIME;
    manifest
}

/// A `bucket` epoch whose writer has a lease, and has yet to wait out its predecessor's.
pub fn leased_manifest() -> Manifest {
    let place = Some(lease::Place { home: log().name, number: 1, id: Nonce(0xa) });
    let holder = Holder { place, ..Holder::new("db".into(), Some("db:1".into()), Some(Duration::from_millis(300))) };
    Manifest { holder: Some(holder), grace_millis: 20, ..bucket_manifest() }
}

pub fn position() -> consumer::Position {
    consumer::Position { name: "a b".into(), saved_at: TIME, next: Lsn(7), expires_at: Time(TIME.0 + 5) }
}

/// The records of a link.
pub fn blob(id: Nonce) -> Bytes {
    records(link::stamp(STAMP.log, id), Lsn::FIRST, &[b"hi"]).into()
}

/// Slots 0 and 1 of [`bucket_manifest`] have a record each. The others have seals.
pub fn slot(number: u64) -> Bytes {
    if number >= 2 {
        return slot::seal(STAMP, number);
    }
    let lsn = Lsn(7 + number);
    slot::records(STAMP, lsn..lsn + 1, vec![records(STAMP, lsn, &[b"hi"]).into()]).concat().into()
}

pub fn registry() -> Registry {
    let node = |host| Registration {
        member: member(host),
        memory_only: host == 2,
        draining: false,
        secrets: Vec::new(),
        starts: 0,
        forgettings: 0,
    };
    let mut nodes = vec![node(1), node(2), node(3)];
    nodes[2].member.zone = Some("east".into());
    (nodes[2].starts, nodes[2].forgettings) = (2, 6);
    Registry { revision: 3, store_id: Nonce(0xe), nodes, mark: Nonce(0x1f), ..Registry::default() }
}

pub fn identity() -> Identity {
    let journal = JournalInfo { trusted_from: vec![5], ..JournalInfo::formatted(GEOMETRY.nonce, 64 << 20, 1) };
    Identity {
        node_id: NodeId(1),
        previous_id: Some(NodeId(0xf)),
        store_id: Some(Nonce(0xe)),
        store_url: Some("s3://bucket/wal".into()),
        journal: Some(journal),
        starts: 2,
        forgettings: 6,
    }
}

pub fn store(manifest: &Manifest) -> Store {
    Store([(keys::REGISTRY.into(), registry().encode()), (keys::manifest(&log().name), manifest.encode())].into())
}

pub fn records(stamp: Stamp, first: Lsn, payloads: &[&[u8]]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (at, payload) in (0..).zip(payloads) {
        record::encode(stamp, first + at, Content::of(payload), Marks::default(), &mut bytes);
    }
    bytes
}

/// Each is a microsecond after the last.
pub fn timed(first: Lsn, payloads: &[&[u8]]) -> Records {
    let mut bytes = Vec::new();
    for (at, data) in (0..).zip(payloads) {
        record::encode(
            STAMP,
            first + at,
            Content { time: Time(TIME.0 + at), ..Content::of(data) },
            Marks::default(),
            &mut bytes,
        );
    }
    let section = Section { epoch: STAMP.epoch, count: payloads.len() as u64, parts: vec![bytes.into()] };
    Records { log: STAMP.log, first, sections: vec![section] }
}

/// The middle record of a batch, with a time and a header.
pub fn full_record(lsn: Lsn) -> Vec<u8> {
    let (mut headers, mut bytes) = (Vec::new(), Vec::new());
    put_header(&mut headers, b"k", b"v");
    let marks = Marks { has_previous: true, has_next: true, ends_segment: false };
    record::encode(STAMP, lsn, Content { time: TIME, headers: &headers, data: b"hi" }, marks, &mut bytes);
    bytes
}

/// LSNs 6 to 8, in a block that is not compressed and two that are.
pub fn compressed_object() -> Bytes {
    let first = Section { epoch: STAMP.epoch, count: 1, parts: vec![full_record(Lsn(6)).into()] };
    let mut records = timed(Lsn(7), &[&[b'x'; 200], &[b'y'; 300]]);
    (records.first, records.sections) = (Lsn(6), [vec![first], records.sections].concat());
    records.encode(Packing { compression: Compression::Zstd, block_size: 100 }).concat().into()
}

fn plain_object(log: LogId, first: Lsn, sections: Vec<Section>) -> Bytes {
    Records { log, first, sections }.encode(Packing::PLAIN).concat().into()
}

fn section(stamp: Stamp, first: Lsn, payloads: &[&[u8]]) -> Section {
    Section { epoch: stamp.epoch, count: payloads.len() as u64, parts: vec![records(stamp, first, payloads).into()] }
}

/// What `key` promises, or less if that is more than 32 records.
pub fn object(log: LogId, key: &SegmentKey) -> Bytes {
    let (first, payloads) = (key.lsns.start, vec![&b"hi"[..]; (key.lsns.end.0 - key.lsns.start.0).min(32) as usize]);
    plain_object(log, first, vec![section(Stamp { log, epoch: key.epoch }, first, &payloads)])
}

/// LSNs 6 to 8.
pub fn object_of_two_epochs() -> Bytes {
    let earlier = section(Stamp { epoch: Epoch(1), ..STAMP }, Lsn(6), &[b"old"]);
    plain_object(STAMP.log, Lsn(6), vec![earlier, section(STAMP, Lsn(7), &[b"hi", b""])])
}

/// One of each kind, in the order of their numbers.
pub fn bodies(records: &[u8]) -> Vec<Body<'_>> {
    let fetch = Fetch { serial: 1, from: Lsn(7), offset: 2, through: Lsn(9), size_max: 4096 };
    let (nonce, floor, commit) = (NONCE, Lsn(5), Lsn(6));
    let (held, silence) = (Lsn(7)..Lsn(9), Duration::from_millis(12));
    let holdings =
        Holdings { from: Lsn(4), floor, commit, held, last: Lsn(11), is_sure: true, is_final: false, silence };
    let (lease, incarnation) = (Nonce(3), Some(Nonce(4)));
    let ended = &[1, 0, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0];
    vec![
        Body::Open(assignment()),
        Body::Append { nonce, commit, first: Lsn(7), records },
        Body::Fragment { nonce, commit, lsn: Lsn(8), size: 2000, offset: 16, bytes: b"hi" },
        Body::Commit { nonce, commit: Lsn(7) },
        Body::Probe(assignment(), fetch),
        Body::Read { name: "a/b", nonce, fetch, watch: Watch::News },
        Body::Closed("a/b"),
        Body::Archived { name: "a/b", floor, by: NodeId(3) },
        Body::Ping,
        Body::Relay { to: NodeId(3), number: 4, port: 7001, session: SessionId(5) },
        Body::Origin(address(0)),
        Body::Flushing("a/b"),
        Body::Refresh(3),
        Body::Voucher { session: SessionId(5), key: KeyId(6) },
        Body::Inquire("a/b"),
        Body::Beat { from: NodeId(3), region: 2, position: 12 },
        Body::Bind { nonce, lease },
        Body::Renew(Renewal { lease, incarnation, seen: 5, sent_at: 6 }),
        Body::Receipt(Ranges::new([1..3, 4..5])),
        Body::Ack { floor, commit, held: Ranges::new([7..9, 11..12]) },
        Body::Refused(Refusal::Busy(Lsn(7))),
        Body::Refused(Refusal::Sealed),
        Body::Refused(Refusal::Superseded),
        Body::Refused(Refusal::Unknown),
        Body::Data { serial: 1, offset: 2, bytes: b"hi" },
        Body::Summary { serial: 1, sent: 2, holdings },
        Body::Load(NodeLoad {
            journal_size: 1,
            journal_used: 2,
            unarchived_size: 3,
            open_logs: 4,
            write_quorum_max: 5,
            junk_datagrams: 6,
            busy_replies: 7,
            throttled_log: Some(LogId(8)),
            refuses_logs: true,
            threads: 9,
            log_moves: 10,
            revision: 11,
            mark: Nonce(12),
            forgettings: 13,
        }),
        Body::Refused(Refusal::Denied),
        Body::Refused(Refusal::Limited { lsn: Lsn(7), limit: Limit::Rate, wait: Duration::from_millis(1) }),
        Body::Refused(Refusal::Foreign),
        Body::Held(Held { assignment: assignment(), commit, last: commit + 1 }),
        Body::Recalled { region: 2, position: 12 },
        Body::Bound(Nonce(4)),
        Body::Renewed(Renewed { lease, incarnation, seen: 5, sent_at: 6, has_more: true, ended }),
    ]
}

pub fn header(direction: Direction) -> Header {
    Header { direction, node: NodeId(1), number: 9, datagram_size: 1024, reply_to: 0 }
}

pub fn datagram(direction: Direction, bodies: &[Body<'_>]) -> Vec<u8> {
    let mut outbox = Outbox::default();
    let mut packer = outbox.pack(address(1), header(direction), None);
    packer.begin();
    bodies.iter().for_each(|body| packer.push(&Frame { task: 0x0a0b_0c0d, stamp: STAMP, body: body.clone() }));
    drop(packer);
    assert_eq!(outbox.datagrams().len(), 1);
    outbox.bytes().to_vec()
}

/// A datagram of each kind, sent as a request.
pub fn requests() -> Vec<Vec<u8>> {
    let records = records(STAMP, Lsn(7), &[b"hi"]);
    bodies(&records).into_iter().map(|body| datagram(Direction::Request, &[body])).collect()
}

pub fn state() -> LogState {
    let (assignment, member) = (assignment(), NodeId(1));
    LogState {
        log: STAMP.log,
        assignment,
        member,
        sealed: true,
        closed: false,
        floor: Lsn(6),
        commit: Lsn(7),
        moves: 3,
    }
}

/// Controls for [`Scene::step`]: commits, a flush and a close, a fence, and the repair of a manifest that was put back.
pub fn scripts() -> [Vec<u8>; 4] {
    let (append, large) = (Scene::APPEND, Scene::APPEND_LARGE);
    let repair = [append, 0, 0, append, 0, 0, 1, 0, 0, 2, 0, 0, Scene::REPAIR, 0, 0, 0, 0, 0, 0, 0, 2, 2, 2, 2];
    [
        vec![append, 0, 0, append, 1, 1, 1, 0, 0, 0, 0, 0],
        [&[large, 0, 0, 1, 1, 1][..], &[2, 0, 0].repeat(8), &[Scene::CLOSE, 0, 0, 1], &[0; 8]].concat(),
        [&[append, 0, append, Scene::FENCE][..], &[0; 10], &[append, 2]].concat(),
        [&repair[..], &[0; 24]].concat(),
    ]
}

/// Forgeries of every kind, and real traffic, whose task numbers and serials reach the client's tasks.
pub fn datagram_inputs() -> Vec<Vec<u8>> {
    let mut inputs = vec![join(requests().into_iter().map(|bytes| (1, bytes)).collect())];
    for script in scripts() {
        let (mut scene, mut pieces) = (Scene::start(), Vec::new());
        for control in script {
            // A copy of one of the datagrams that this round delivers, so that mutations arrive ahead of it.
            pieces.push((control, scene.rig.in_flight.iter().map(|it| it.2.clone()).collect::<Vec<_>>()));
            scene.step(control);
        }
        assert!(scene.rig.client.get(&scene.writer).commit() >= Lsn::FIRST, "the rig commits records");
        for pick in 0..4 {
            let one = |sent: &[Vec<u8>]| sent.iter().rev().cycle().nth(pick).cloned().unwrap_or_default();
            inputs.push(join(pieces.iter().map(|(control, sent)| (*control, one(sent))).collect()));
        }
    }
    inputs
}

/// A journal with a state and then one write for each record.
pub fn disk(state: LogState, payloads: &[&[u8]]) -> Vec<u8> {
    disk_after(rig::blank_disk(GEOMETRY), state, payloads)
}

/// The same, written after a restart on `disk`.
pub fn disk_after(mut disk: Vec<u8>, state: LogState, payloads: &[&[u8]]) -> Vec<u8> {
    let mut journal = rig::recover(&disk, 0, |_, _| {}).journal;
    journal.push(&Entry::State(Cow::Owned(state)));
    for (lsn, payload) in (7..).map(Lsn).zip(payloads) {
        let bytes = records(STAMP, lsn, &[payload]);
        journal.push(&Entry::Records { stamp: STAMP, commit: lsn - 1, run: Run::verify(STAMP, lsn, &bytes).unwrap() });
        settle(&mut journal, &mut disk);
    }
    disk
}

fn settle(journal: &mut Journal, disk: &mut [u8]) {
    let mut buffer = [0; 2 * BLOCK_SIZE];
    journal.hurry();
    while let Some(write) = journal.poll_write(Instant(0), &mut buffer) {
        disk[write.offset as usize..][..write.size].copy_from_slice(&buffer[..write.size]);
        journal.handle_written(Instant(0));
        journal.hurry();
    }
}

/// A journal with a state, and then the entry that voids it.
pub fn erased_disk() -> Vec<u8> {
    let mut disk = rig::blank_disk(GEOMETRY);
    let mut journal = rig::recover(&disk, 0, |_, _| {}).journal;
    journal.push(&Entry::State(Cow::Owned(state())));
    journal.push(&Entry::Erased(STAMP.log));
    settle(&mut journal, &mut disk);
    disk
}

/// What version 1 wrote in place of `disk(state(), &[b"hi"])`.
pub fn disk_of_version_1() -> Vec<u8> {
    let mut disk = disk(state(), &[b"hi"]);
    let block = &mut disk[HEAD_SIZE..][..BLOCK_SIZE];
    // Without its nonce, the state is of kind 1, and it and the block's payload are shorter.
    block.copy_within(111.., 103);
    (block[8], block[52], block[56]) = (block[8] - 8, block[52] - 8, 1);
    for block in disk.chunks_mut(BLOCK_SIZE).filter(|block| block[3] == 2) {
        block[3] = 1;
        repair::block(block);
    }
    disk
}

pub fn journal_inputs() -> Vec<Vec<u8>> {
    let open = LogState { sealed: false, ..state() };
    let reopened = disk_after(erased_disk(), open.clone(), &[b"hi"]);
    let disks = [
        disk(state(), &[b"hi"]),
        disk(open.clone(), &[b"hi", &[0; 9000], b""]),
        disk(open, &[&b"x"[..]; 21]),
        disk_of_version_1(),
        reopened,
    ];
    let trimmed = |block: &[u8]| block[..block.iter().rposition(|&byte| byte != 0).map_or(0, |at| at + 1)].to_vec();
    let input = |disk: &Vec<u8>| {
        let blocks = (0..).zip(disk.chunks(BLOCK_SIZE).map(trimmed)).filter(|(_, block)| !block.is_empty());
        join([(0, vec![0; 8])].into_iter().chain(blocks).collect())
    };
    disks.iter().map(input).collect()
}

pub fn segment_inputs() -> Vec<Vec<u8>> {
    let one = object(STAMP.log, &SegmentKey::untimed(Lsn(6)..Lsn(9), STAMP.epoch));
    let input = |(lsns, object): ([u64; 2], Bytes)| [lsns.map(u64::to_le_bytes).as_flattened(), &object].concat();
    let of_three = [one, object_of_two_epochs(), hex(OBJECT_OF_VERSION_1).into(), compressed_object()];
    let others = [([7, 7], slot(0)), ([6, 11], hex(OBJECT_IN_COLUMNS).into())];
    of_three.map(|object| ([6, 8], object)).into_iter().chain(others).map(input).collect()
}

pub fn manifest_inputs() -> Vec<Vec<u8>> {
    let segment = |first, end| log().segment(&SegmentKey::untimed(Lsn(first)..Lsn(end), Epoch(1)));
    let keys = [segment(1, 3), segment(3, 5), log().tail(Epoch(1), Nonce(0xb))].map(Bytes::from);
    let input = |goal: u8| {
        let manifest = Manifest { open: manifest().open.filter(|_| goal < 7), ..manifest() };
        let others = [identity().encode(), registry().encode()].into_iter().filter(|_| goal == 7);
        let texts: Vec<_> = [manifest.encode()].into_iter().chain(keys.clone()).chain(others).collect();
        [vec![goal], texts.join(&0)].concat()
    };
    // Enough small segments for a merge, and a log that is about to run out of LSNs.
    let idle = |trim_lsn, next_lsn| {
        Manifest { trim_lsn, next_lsn, epoch: Epoch(1), ..Manifest::new(STAMP.log, SETTINGS) }.encode()
    };
    let small = (1..9).map(|first| Bytes::from(segment(first, first + 1)));
    let texts: Vec<_> = [idle(Lsn(1), Lsn(9))].into_iter().chain(small).collect();
    let others = [texts.join(&0), idle(Lsn::MAX - 2, Lsn::MAX - 2).to_vec()].map(|texts| [vec![0], texts].concat());
    let slots = [0, 1, 3].map(|number| log().slot(STAMP.epoch, number));
    let blobs = [(3, 0xb), (1, 0xc), (4, 0xd)].map(|(revision, id)| log().blob(revision, Nonce(id)));
    let nodeless = [(bucket_manifest(), slots), (chain_manifest(), blobs)].into_iter().flat_map(|(manifest, own)| {
        let texts: Vec<_> = [manifest.encode()].into_iter().chain(keys.clone()).chain(own.map(Bytes::from)).collect();
        [0, 5, 6].map(|goal| [vec![goal], texts.join(&0)].concat())
    });
    // Manifests that were put back, with objects that they do not lead to.
    let later = [segment(7, 9), log().tail(Epoch(3), Nonce(0xb)), log().slot(Epoch(4), 0), log().blob(9, Nonce(0xb))];
    let outdated = (0..).zip([manifest(), bucket_manifest(), chain_manifest()]).map(|(goal, manifest)| {
        let objects = keys.clone().into_iter().chain(later.clone().map(Bytes::from));
        let texts: Vec<_> = [manifest.encode()].into_iter().chain(objects).collect();
        [vec![goal], texts.join(&0)].concat()
    });
    let timed = [1, 3].map(|first| log().segment(&timed(Lsn(first), &[b"hi", b"hi"]).key(Epoch(1))));
    let texts = timed.into_iter().chain([position().key(&log())]).map(Bytes::from);
    let texts: Vec<_> = [expiring_manifest().encode()].into_iter().chain(texts).collect();
    let expiring = [vec![4], texts.join(&0)].concat();
    let lease = LeaseDocument { id: Nonce(0xa), revoked: vec![(STAMP.log, STAMP.epoch)], ..LeaseDocument::default() };
    let leased = [vec![0], [leased_manifest().encode(), lease.encode()].join(&0)].concat();
    (0..9).map(input).chain(others).chain(nodeless).chain(outdated).chain([expiring, leased]).collect()
}

/// White space only separates the fields.
pub fn hex(text: &str) -> Vec<u8> {
    let digits: String = text.split_whitespace().collect();
    (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap()).collect()
}
