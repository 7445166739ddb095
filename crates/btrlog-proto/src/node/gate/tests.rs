//! A node with a secret, against callers that skip every check of the real client.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use crate::format::content::Content;
use crate::format::document::Document;
use crate::format::keys::{self, LogRef, SegmentKey};
use crate::format::manifest::{Ending, Manifest, Member, OpenEpoch};
use crate::format::name::{LogName, Prefix};
use crate::format::quota::Quota;
use crate::format::record::{self, Stamp};
use crate::format::registry::Registry;
use crate::format::settings::LogSettings;
use crate::net::{Dial, Dialer, Outbox};
use crate::node::{Capacity, Outboxes, Policy, Replay, Settings, ThreadPlace, Worker};
use crate::secure::{Key, Keyring, Rights, Secret, Secrets};
use crate::store::{Entry, Request, Response, Version};
use crate::wire::{Assignment, Body, Direction, Envelope, Fetch, Frame, Header, Held, Reason, Refusal, Watch};
use crate::{Epoch, Instant, LogId, Lsn, NodeId, Nonce, Rng};

const NODE: NodeId = NodeId(1);
const STAMP: Stamp = Stamp { log: LogId(7), epoch: Epoch(1) };
const NONCE: Nonce = Nonce(0xf1);
const FETCH: Fetch = Fetch { serial: 1, from: Lsn(1), offset: 0, through: Lsn(9), size_max: 4096 };
const PAYLOAD: &[u8] = b"the account of a tenant";

fn secret() -> Secret {
    Secret::from_bytes([1; 32])
}

fn key(rights: Rights, prefix: &str) -> Key {
    secret().issue(rights, Prefix::new(prefix).unwrap())
}

/// What the nodes use among themselves.
fn peer_key() -> Key {
    Secrets(vec![secret()]).keyring().0.remove(0)
}

fn address(host: u8) -> SocketAddr {
    ([192, 0, 2, host], 7000).into()
}

fn assignment(name: &str, epoch: u64) -> Assignment {
    let members = vec![Member { id: NODE, address: address(0), zone: None }];
    let open = OpenEpoch { epoch: Epoch(epoch), nonce: NONCE, first: Lsn(1), members, write_quorum: 1 };
    Assignment { name: LogName::new(name).unwrap(), open }
}

fn manifest(log: LogId, open: &OpenEpoch) -> Manifest {
    let empty = Manifest::new(log, LogSettings::DEFAULT);
    Manifest { owner: Some(Nonce(1)), epoch: open.epoch, open: Some(open.clone()), ..empty }
}

fn record(lsn: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    record::encode(STAMP, Lsn(lsn), Content::of(PAYLOAD), Default::default(), &mut bytes);
    bytes
}

struct Node {
    worker: Worker,
    now: Instant,
    store: BTreeMap<String, Bytes>,
    /// The keys and prefixes that it has asked the store for.
    looks: Vec<String>,
}

impl Node {
    fn new() -> Node {
        let (now, replay) = (Instant(1), Replay::new(Capacity { size: 1 << 20, record_size: 8 << 10 }));
        let worker = Worker::new(now, NODE, Settings::default(), ThreadPlace::ONLY, replay, None, Rng::from_seed(1));
        let mut node = Node { worker, now, store: BTreeMap::new(), looks: Vec::new() };
        node.follow(&Registry::default());
        node
    }

    /// A node that has log `a/log` with one record, and that log's writer.
    fn with_log() -> (Node, Caller) {
        let mut node = Node::new();
        let mut writer = Caller::connect(&mut node, 1, key(Rights::Write, "a/"));
        writer.open(&mut node, STAMP, "a/log");
        writer.ask(
            &mut node,
            STAMP,
            &[Body::Append { nonce: NONCE, commit: Lsn(0), first: Lsn(1), records: &record(1) }],
        );
        assert_eq!(node.state(), (Epoch(1), Lsn(1), Lsn(0), false));
        node.looks.clear();
        (node, writer)
    }

    fn follow(&mut self, registry: &Registry) {
        let policy = Policy::default().succeed(Some(Secrets(vec![secret()])), registry);
        self.worker.handle_policy(self.now, Arc::new(policy.checked(0)));
    }

    fn put_manifest(&mut self, name: &str, manifest: &Manifest) {
        self.store.insert(keys::manifest(&LogName::new(name).unwrap()), manifest.encode());
    }

    /// Has the store show that epoch open.
    fn put_open(&mut self, log: LogId, Assignment { name, open }: &Assignment) {
        self.put_manifest(name.as_str(), &manifest(log, open));
    }

    /// Has the store show the first epoch closed.
    fn put_closed(&mut self, log: LogId, name: &str, end: Lsn) {
        let mut manifest = manifest(log, &assignment(name, 1).open);
        manifest.close_epoch(Ending { end, tail: None, forced: false }, Nonce(2));
        self.put_manifest(name, &manifest);
    }

    /// Has the store list the first record of `a/log`.
    fn put_segment(&mut self) {
        let log = LogRef { name: LogName::new("a/log").unwrap(), id: STAMP.log };
        self.store.insert(log.segment(&SegmentKey::untimed(Lsn(1)..Lsn(2), STAMP.epoch)), Bytes::new());
    }

    fn serve_store(&mut self) {
        while let Some((ticket, request)) = self.worker.poll_store() {
            let (key, response) = match request {
                Request::Load { key } => {
                    let document =
                        |body: &Bytes| Response::Document { body: body.clone(), version: Version(key.clone()) };
                    (key.clone(), self.store.get(&key).map_or(Response::Missing, document))
                }
                Request::List { prefix, after, .. } => {
                    let found = self.store.keys().filter(|key| key.starts_with(&prefix) && Some(*key) > after.as_ref());
                    let entries =
                        found.map(|key| Entry { key: key.clone(), size: 100, written_at: crate::Time::NONE }).collect();
                    (prefix, Response::Listed(entries))
                }
                other => panic!("it asked for {other:?}"),
            };
            self.looks.push(key);
            self.worker.handle_store(self.now, ticket, Ok(response));
        }
    }

    /// Epoch, last record, floor and seal.
    fn state(&self) -> (Epoch, Lsn, Lsn, bool) {
        let replica = self.worker.replicas().find(|replica| replica.state.log == STAMP.log).unwrap();
        (replica.epoch(), replica.last(), replica.state.floor, replica.state.sealed)
    }

    fn take(&mut self, from: SocketAddr, bytes: &[u8]) -> Vec<(SocketAddr, Vec<u8>)> {
        let mut outboxes = Outboxes::default();
        self.worker.handle_datagram(self.now, from, bytes);
        self.serve_store();
        self.worker.poll_transmit(self.now, &mut outboxes);
        outboxes.own.iter().map(|(to, bytes)| (to, bytes.to_vec())).collect()
    }

    /// Returns the notice that `bytes` draw, and checks that it is no larger than they are.
    fn notice(&mut self, from: SocketAddr, bytes: &[u8]) -> Option<Reason> {
        let mut answers = self.take(from, bytes);
        assert!(answers.iter().map(|(_, answer)| answer.len()).sum::<usize>() <= bytes.len());
        let (_, answer) = answers.pop()?;
        let Some(Envelope::Notice(notice)) = Envelope::parse(&answer) else { panic!("it answered {answer:?}") };
        Some(notice.reason)
    }
}

struct Caller {
    address: SocketAddr,
    dialer: Dialer,
}

impl Caller {
    fn new(host: u8, key: Key) -> Caller {
        let mut dialer = Dialer::default();
        dialer.set_keys(Keyring(vec![key]));
        Caller { address: address(host), dialer }
    }

    fn hello(&mut self, now: Instant) -> Vec<u8> {
        let mut outbox = Outbox::default();
        self.dialer.dial(now, (NODE, 0), address(0), &mut outbox);
        outbox.bytes().to_vec()
    }

    fn connect(node: &mut Node, host: u8, key: Key) -> Caller {
        let mut caller = Caller::new(host, key);
        let hello = caller.hello(node.now);
        let (_, welcome) = node.take(caller.address, &hello).pop().expect("a welcome");
        assert!(welcome.len() < hello.len());
        let Some(Envelope::Welcome(welcome)) = Envelope::parse(&welcome) else { panic!("it was refused") };
        assert_eq!(caller.dialer.handle_welcome(node.now, &welcome), Some(NODE));
        caller
    }

    fn seal(&mut self, now: Instant, stamp: Stamp, bodies: &[Body<'_>]) -> Vec<u8> {
        let mut outbox = Outbox::default();
        let Dial::Send(session) = self.dialer.dial(now, (NODE, 0), address(0), &mut outbox) else { panic!() };
        let header = Header { direction: Direction::Request, node: NODE, number: 0, datagram_size: 1200, reply_to: 0 };
        let mut packer = outbox.pack(address(0), header, session);
        for body in bodies {
            let stamp = if matches!(body, Body::Voucher { .. } | Body::Origin(_) | Body::Relay { .. }) {
                Stamp::default()
            } else {
                stamp
            };
            packer.push(&Frame { task: 1, stamp, body: body.clone() });
        }
        drop(packer);
        outbox.bytes().to_vec()
    }

    /// The frames that this caller can read among `answers`, as text.
    fn read(&mut self, answers: &[(SocketAddr, Vec<u8>)]) -> Vec<String> {
        let (mut frames, mut plain) = (Vec::new(), Vec::new());
        for (_, bytes) in answers.iter().filter(|(to, _)| *to == self.address) {
            assert!(!bytes.windows(PAYLOAD.len()).any(|window| window == PAYLOAD));
            let Some(Envelope::EncryptedReply(sealed)) = Envelope::parse(bytes) else {
                panic!("it answered {bytes:?}")
            };
            frames.extend(self.dialer.open(&sealed, &mut plain).unwrap().map(|it| format!("{:?}", it.unwrap().body)));
        }
        frames
    }

    fn ask(&mut self, node: &mut Node, stamp: Stamp, bodies: &[Body<'_>]) -> Vec<String> {
        let request = self.seal(node.now, stamp, bodies);
        self.read(&node.take(self.address, &request))
    }

    /// Opens an epoch as a writer does: in the store, and then on the node.
    fn open(&mut self, node: &mut Node, stamp: Stamp, name: &str) -> Vec<String> {
        let assignment = assignment(name, stamp.epoch.0);
        node.put_open(stamp.log, &assignment);
        self.ask(node, stamp, &[Body::Open(assignment)])
    }
}

fn text(body: Body<'_>) -> String {
    format!("{body:?}")
}

fn denied() -> String {
    text(Body::Refused(Refusal::Denied))
}

#[test]
fn no_request_touches_a_log_without_the_right_to() {
    let second = record(2);
    let read = [
        Body::Read { name: "a/log", nonce: NONCE, fetch: FETCH, watch: Watch::News },
        Body::Read { name: "a/log", nonce: NONCE, fetch: FETCH, watch: Watch::Urgent },
        Body::Inquire("a/log"),
    ];
    let write = [
        Body::Append { nonce: NONCE, commit: Lsn(1), first: Lsn(2), records: &second },
        Body::Fragment {
            nonce: NONCE,
            commit: Lsn(1),
            lsn: Lsn(2),
            size: second.len() as u32,
            offset: 0,
            bytes: &second,
        },
        Body::Commit { nonce: NONCE, commit: Lsn(1) },
        Body::Probe(assignment("a/log", 1), FETCH),
        Body::Open(assignment("a/log", 1)),
        Body::Open(assignment("a/log", 2)),
        Body::Closed("a/log"),
    ];
    let peer = [
        Body::Archived { name: "a/log", floor: Lsn(1), by: NodeId(2) },
        Body::Flushing("a/log"),
        Body::Origin(address(9)),
        Body::Refresh(9),
        Body::Beat { from: NodeId(2), region: 0, position: 9 },
    ];
    for (key, forbidden) in [
        (key(Rights::Admin, "b/"), [&read[..], &write, &peer].concat()),
        (key(Rights::Write, "a/log2"), [&read[..], &write, &peer].concat()),
        (key(Rights::Read, ""), [&write[..], &peer].concat()),
        (key(Rights::Admin, "a/"), peer.to_vec()),
    ] {
        let (mut node, _) = Node::with_log();
        let mut caller = Caller::connect(&mut node, 2, key.clone());
        for body in forbidden {
            assert_eq!(caller.ask(&mut node, STAMP, std::slice::from_ref(&body)), [denied()], "{key:?}: {body:?}");
        }
        assert_eq!(node.state(), (Epoch(1), Lsn(1), Lsn(0), false));
        assert!(!node.worker.poll_refresh());
        assert_eq!(node.looks, [""; 0]);
    }
}

/// A tenant gives its own log the id of another's, here or on a peer that then speaks for it.
#[test]
fn a_log_that_shares_only_its_id_is_left_alone() {
    let (mut node, _) = Node::with_log();
    let mut peer = Caller::connect(&mut node, 3, peer_key());
    node.put_closed(STAMP.log, "b/log", Lsn(1));
    node.put_segment();
    for body in [
        Body::Open(assignment("b/log", 1)),
        Body::Probe(assignment("b/log", 1), FETCH),
        Body::Read { name: "b/log", nonce: NONCE, fetch: FETCH, watch: Watch::No },
        Body::Archived { name: "b/log", floor: Lsn(9), by: NodeId(2) },
        Body::Closed("b/log"),
        Body::Inquire("b/log"),
    ] {
        assert_eq!(peer.ask(&mut node, STAMP, &[body]), [""; 0]);
    }
    assert_eq!(node.state(), (Epoch(1), Lsn(1), Lsn(0), false));
    assert_eq!(node.looks, [""; 0]);
    peer.ask(&mut node, STAMP, &[Body::Archived { name: "a/log", floor: Lsn(1), by: NodeId(2) }]);
    assert_eq!(node.state().2, Lsn(1));
}

fn own_stamp(log: u64, epoch: u64) -> Stamp {
    Stamp { log: LogId(100 + log), epoch: Epoch(epoch) }
}

#[test]
fn a_node_sends_nothing_to_members_that_are_not_registered() {
    let mut node = Node::new();
    let mut open = assignment("b/log", 1);
    open.open.members.push(Member { id: NodeId(2), address: address(9), zone: None });
    let mut tenant = Caller::connect(&mut node, 2, key(Rights::Write, "b/"));
    node.put_open(STAMP.log, &open);
    tenant.ask(&mut node, STAMP, &[Body::Open(open)]);
    node.now = node.now + Duration::from_secs(1);
    node.worker.handle_timeout(node.now);
    let relay = Body::Relay { to: NodeId(2), number: 1, port: 53, session: Default::default() };
    let request = tenant.seal(node.now, STAMP, &[relay, Body::Commit { nonce: NONCE, commit: Lsn(0) }]);
    assert_eq!(node.take(tenant.address, &request).iter().map(|(to, _)| *to).collect::<Vec<_>>(), [tenant.address]);
    assert_eq!(node.worker.stats(node.now).load.open_logs, 1);
}

#[test]
fn probes_get_a_tenant_neither_past_its_limit_on_logs_nor_all_the_room_for_them() {
    let mut node = Node::new();
    let quota = |logs| Quota { logs, ..Quota::default() };
    let limits = [("b/", quota(Some(1))), ("c/", quota(None))].map(|(prefix, it)| (Prefix::new(prefix).unwrap(), it));
    node.follow(&Registry { limits: limits.into(), ..Registry::default() });
    let mut tenant = Caller::connect(&mut node, 2, key(Rights::Write, ""));
    for log in 0..2000 {
        node.put_open(own_stamp(log, 1).log, &assignment("b/log", 1));
        tenant.ask(&mut node, own_stamp(log, 1), &[Body::Probe(assignment("b/log", 1), FETCH)]);
    }
    assert_eq!(node.worker.replicas().count(), 65);
    assert!(tenant.open(&mut node, own_stamp(1, 2), "b/log")[0].contains("limit: Logs"));

    let mut churn = |log| {
        let (stamp, name) = (own_stamp(log, 1), "c/log");
        let answers = tenant.open(&mut node, stamp, name);
        node.put_closed(stamp.log, name, Lsn(0));
        tenant.ask(&mut node, stamp, &[Body::Closed(name)]);
        answers
    };
    assert!((2000..4000).any(|log| churn(log)[0].contains("limit: History")));
    assert_eq!(node.worker.load().open_logs, 65);
    assert!(tenant.open(&mut node, STAMP, "a/log")[0].starts_with("Ack"));
}

#[test]
fn records_that_never_become_whole_leave_room_for_another_key() {
    let (mut node, mut writer) = Node::with_log();
    let mut hog = Caller::connect(&mut node, 2, key(Rights::Write, "b/"));
    assert!(hog.open(&mut node, own_stamp(0, 1), "b/log")[0].starts_with("Ack"));
    let fragment =
        |lsn, size| [Body::Fragment { nonce: NONCE, commit: Lsn(0), lsn: Lsn(lsn), size, offset: 0, bytes: &[1] }];
    let refusals = (1..200).flat_map(|lsn| hog.ask(&mut node, own_stamp(0, 1), &fragment(lsn, 8000 / lsn as u32)));
    assert!(refusals.count() > 0);
    assert_eq!(writer.ask(&mut node, STAMP, &fragment(2, 8000)), [""; 0]);
}

#[test]
fn a_read_key_reads_and_a_write_key_seals() {
    let (mut node, _) = Node::with_log();
    let answer = Caller::connect(&mut node, 2, key(Rights::Read, "a/")).ask(
        &mut node,
        STAMP,
        &[Body::Read { name: "a/log", nonce: NONCE, fetch: FETCH, watch: Watch::No }],
    );
    assert!(answer[0].starts_with("Data") && answer[1].starts_with("Summary"), "{answer:?}");
    Caller::connect(&mut node, 3, key(Rights::Write, "a")).ask(
        &mut node,
        STAMP,
        &[Body::Probe(assignment("a/log", 1), FETCH)],
    );
    assert_eq!(node.state(), (Epoch(1), Lsn(1), Lsn(0), true));
}

#[test]
fn a_read_key_inquires_only_about_its_own_logs() {
    let (mut node, _) = Node::with_log();
    let mut reader = Caller::connect(&mut node, 2, key(Rights::Read, "a/"));
    let held = Held { assignment: assignment("a/log", 1), commit: Lsn(0), last: Lsn(1) };
    let any_epoch = Stamp { epoch: Epoch(0), ..STAMP };
    assert_eq!(reader.ask(&mut node, any_epoch, &[Body::Inquire("a/log")]), [text(Body::Held(held))]);
    let unknown = text(Body::Refused(Refusal::Unknown));
    assert_eq!(reader.ask(&mut node, own_stamp(0, 0), &[Body::Inquire("a/other")]), [unknown]);
    assert_eq!(reader.ask(&mut node, own_stamp(0, 0), &[Body::Inquire("b/other")]), [denied()]);
    // Its own name does not get it another's log by that one's id.
    let mut other = Caller::connect(&mut node, 3, key(Rights::Admin, "b/"));
    assert_eq!(other.ask(&mut node, any_epoch, &[Body::Inquire("b/log")]), [""; 0]);
}

/// A position that is too high would cost that node its identity at its next start.
#[test]
fn only_a_peer_reports_a_position_or_hears_one() {
    let (mut node, _) = Node::with_log();
    let beat = |position| [Body::Beat { from: NodeId(2), region: 1, position }];
    let mut operator = Caller::connect(&mut node, 2, key(Rights::Admin, ""));
    assert_eq!(operator.ask(&mut node, Stamp::default(), &beat(99)), [denied()]);
    let mut peer = Caller::connect(&mut node, 3, peer_key());
    for (position, recalled) in [(5, 5), (3, 5), (8, 8)] {
        let answer = text(Body::Recalled { region: 1, position: recalled });
        assert_eq!(peer.ask(&mut node, Stamp::default(), &beat(position)), [answer]);
    }
}

#[test]
fn no_key_opens_closes_or_archives_without_the_word_of_the_store() {
    let (mut node, _) = Node::with_log();
    let (mut peer, foreign) = (Caller::connect(&mut node, 3, peer_key()), text(Body::Refused(Refusal::Foreign)));
    let twin =
        Assignment { open: OpenEpoch { nonce: Nonce(9), ..assignment("a/log", 1).open }, ..assignment("a/log", 1) };
    for (stamp, body) in [
        (own_stamp(0, 1), Body::Open(assignment("a/other", 1))),
        (Stamp { epoch: Epoch(2), ..STAMP }, Body::Open(assignment("a/log", 2))),
        (STAMP, Body::Append { nonce: Nonce(9), commit: Lsn(1), first: Lsn(2), records: &record(2) }),
        (STAMP, Body::Probe(twin, FETCH)),
    ] {
        assert_eq!(peer.ask(&mut node, stamp, &[body]), [foreign.as_str()]);
    }
    peer.ask(
        &mut node,
        STAMP,
        &[Body::Closed("a/log"), Body::Archived { name: "a/log", floor: Lsn(1), by: NodeId(2) }],
    );
    assert_eq!((node.state(), node.worker.replicas().count()), ((Epoch(1), Lsn(1), Lsn(0), false), 1));

    node.put_closed(STAMP.log, "a/log", Lsn(1));
    peer.ask(&mut node, STAMP, &[Body::Closed("a/log")]);
    assert_eq!(node.worker.load().open_logs, 0);
}

#[test]
fn a_node_whose_disk_is_unchecked_joins_nothing_and_denies_nothing() {
    let mut node = Node::new();
    let unchecked = Policy::default().succeed(Some(Secrets(vec![secret()])), &Registry::default());
    node.worker.handle_policy(node.now, Arc::new(unchecked));
    let mut writer = Caller::connect(&mut node, 1, key(Rights::Write, "a/"));
    assert_eq!(writer.open(&mut node, STAMP, "a/log"), [""; 0]);
    assert_eq!(writer.ask(&mut node, STAMP, &[Body::Inquire("a/log")]), [""; 0]);
    node.follow(&Registry::default());
    assert!(writer.open(&mut node, STAMP, "a/log")[0].starts_with("Ack"));
}

/// The store was put back, and other nodes have archived an epoch with the same number.
#[test]
fn segments_of_an_epoch_with_another_nonce_raise_no_floor() {
    let (mut node, _) = Node::with_log();
    node.put_manifest("a/log", &manifest(STAMP.log, &OpenEpoch { nonce: Nonce(9), ..assignment("a/log", 1).open }));
    node.put_segment();
    let mut peer = Caller::connect(&mut node, 3, peer_key());
    peer.ask(&mut node, STAMP, &[Body::Archived { name: "a/log", floor: Lsn(1), by: NodeId(2) }]);
    assert_eq!(node.state(), (Epoch(1), Lsn(1), Lsn(0), false));
}

/// The manifest of an earlier log of this name was put back.
#[test]
fn a_namesake_that_does_not_know_a_log_costs_it_no_records_however_often_the_name_was_used() {
    for count in [15, 16] {
        let (mut node, mut writer) = Node::with_log();
        let predecessors = (0..count).map(|earlier| LogId(100 + earlier)).collect();
        node.put_manifest("a/log", &Manifest { predecessors, ..Manifest::new(LogId(99), LogSettings::DEFAULT) });
        writer.ask(&mut node, STAMP, &[Body::Closed("a/log")]);
        assert_eq!(node.state(), (Epoch(1), Lsn(1), Lsn(0), false), "after {count} logs of its name");
    }
}

#[test]
fn a_flood_of_epochs_that_no_manifest_has_keeps_no_other_key_waiting() {
    let mut node = Node::new();
    let limits = [(Prefix::new("b/").unwrap(), Quota { logs: Some(1), ..Quota::default() })];
    node.follow(&Registry { limits: limits.into(), ..Registry::default() });
    let mut flooder = Caller::connect(&mut node, 2, key(Rights::Write, "b/"));
    let mut writer = Caller::connect(&mut node, 1, key(Rights::Write, "a/"));
    for log in 0..5000 {
        let request = flooder.seal(node.now, own_stamp(log, 1), &[Body::Open(assignment("b/log", 1))]);
        node.worker.handle_datagram(node.now, flooder.address, &request);
    }
    assert!(writer.open(&mut node, STAMP, "a/log")[0].starts_with("Ack"));
    let ahead = node.looks.iter().position(|key| key.starts_with("logs/a/")).unwrap();
    assert!(ahead <= 256, "{ahead} requests to the store came first");
}

#[test]
fn watching_a_log_before_it_opens_shows_another_tenant_nothing() {
    let mut node = Node::new();
    let mut spy = Caller::connect(&mut node, 2, key(Rights::Write, "b/"));
    spy.ask(&mut node, STAMP, &[Body::Read { name: "b/log", nonce: NONCE, fetch: FETCH, watch: Watch::News }]);
    let mut writer = Caller::connect(&mut node, 1, key(Rights::Write, "a/"));
    node.put_open(STAMP.log, &assignment("a/log", 1));
    for body in [Body::Open(assignment("a/log", 1)), Body::Commit { nonce: NONCE, commit: Lsn(1) }] {
        let request = writer.seal(node.now, STAMP, &[body]);
        let answers = node.take(writer.address, &request);
        assert!(writer.read(&answers)[0].starts_with("Ack"));
        assert_eq!(spy.read(&answers), [""; 0]);
    }
}

#[test]
fn relayed_records_have_the_rights_of_their_writer_and_only_a_peer_can_vouch() {
    let (mut node, writer) = Node::with_log();
    let writer_key = writer.dialer.keys().unwrap().0[0].scope.id;
    let other_key = key(Rights::Write, "b/");
    let mut other = Caller::connect(&mut node, 2, other_key.clone());
    let mut peer = Caller::connect(&mut node, 3, peer_key());
    let [own, others] = [&writer, &other].map(|it| it.dialer.remote_id(node.now, (NODE, 0)).unwrap());
    let second = record(2);
    let relayed = |session, key| {
        [Body::Voucher { session, key }, Body::Append { nonce: NONCE, commit: Lsn(0), first: Lsn(2), records: &second }]
    };

    assert_eq!(other.ask(&mut node, STAMP, &relayed(own, writer_key)), [denied(), denied()]);
    peer.ask(&mut node, STAMP, &relayed(own, other_key.scope.id));
    let request = peer.seal(node.now, STAMP, &relayed(others, other_key.scope.id));
    assert_eq!(other.read(&node.take(peer.address, &request)), [denied()]);
    assert_eq!(node.state().1, Lsn(1));

    let (request, mut writer) = (peer.seal(node.now, STAMP, &relayed(own, writer_key)), writer);
    assert!(writer.read(&node.take(peer.address, &request))[0].starts_with("Ack"));
    assert_eq!(node.state().1, Lsn(2));
}

#[test]
fn a_replayed_altered_or_misaddressed_datagram_does_nothing() {
    let (mut node, mut writer) = Node::with_log();
    let append = writer.seal(
        node.now,
        STAMP,
        &[Body::Append { nonce: NONCE, commit: Lsn(0), first: Lsn(2), records: &record(2) }],
    );
    assert!(!append.windows(PAYLOAD.len()).any(|window| window == PAYLOAD));
    for bit in 0..8 * append.len() {
        let mut altered = append.clone();
        altered[bit / 8] ^= 1 << (bit % 8);
        node.notice(writer.address, &altered);
        node.notice(writer.address, &append[..bit / 8]);
    }
    assert_eq!(node.notice(address(9), &append), Some(Reason::UnknownSession));
    assert_eq!(node.state().1, Lsn(1));

    // None of that has used up its nonce.
    assert!(writer.read(&node.take(writer.address, &append))[0].starts_with("Ack"));
    assert_eq!(node.take(writer.address, &append), []);
    assert_eq!(Node::with_log().0.notice(writer.address, &append), Some(Reason::UnknownSession));
}

#[test]
fn a_client_takes_a_reply_once_and_never_its_own_request() {
    let (mut node, mut writer) = Node::with_log();
    let mut request = writer.seal(node.now, Stamp::default(), &[Body::Ping]);
    let (_, reply) = node.take(writer.address, &request).remove(0);
    request[..12].copy_from_slice(&reply[..12]);
    let opens = [&request, &reply, &reply].map(|bytes| {
        let Some(Envelope::EncryptedReply(sealed)) = Envelope::parse(bytes) else { panic!() };
        writer.dialer.open(&sealed, &mut Vec::new()).is_some()
    });
    assert_eq!(opens, [false, true, false]);
}

#[test]
fn no_key_a_foreign_one_and_one_with_an_edited_scope_get_only_a_notice() {
    let (mut node, mut outbox) = (Node::new(), Outbox::default());
    let header = Header { direction: Direction::Request, node: NODE, number: 0, datagram_size: 1200, reply_to: 0 };
    outbox.pack(address(0), header, None).push(&Frame { task: 1, stamp: STAMP, body: Body::Open(assignment("a", 1)) });
    assert_eq!(node.notice(address(1), outbox.bytes()), Some(Reason::KeyNeeded));

    let foreign = Secret::from_bytes([2; 32]).issue(Rights::Admin, Prefix::ALL);
    let mut disguised = foreign.clone();
    disguised.secret = secret().fingerprint();
    let mut edited = key(Rights::Read, "a/");
    edited.scope.rights = Rights::Write;
    for key in [foreign, disguised, edited] {
        assert_eq!(node.notice(address(1), &Caller::new(1, key).hello(node.now)), Some(Reason::UnknownKey));
    }
    let hello = Caller::new(1, key(Rights::Read, "a/")).hello(node.now);
    for bit in 0..8 * hello.len() {
        let mut altered = hello.clone();
        altered[bit / 8] ^= 1 << (bit % 8);
        node.notice(address(1), &altered);
    }
    assert_eq!((node.worker.replicas().count(), node.worker.gate.listener.session_count()), (0, 0));
    assert_eq!(node.looks, [""; 0]);
}

#[test]
fn revoking_a_key_or_its_secret_ends_its_sessions() {
    for revokes_secret in [false, true] {
        let (mut node, mut writer) = Node::with_log();
        let key = writer.dialer.keys().unwrap().0[0].clone();
        node.follow(&Registry {
            revoked: [if revokes_secret { key.secret } else { key.scope.id }].into(),
            ..Registry::default()
        });
        let close = writer.seal(node.now, STAMP, &[Body::Closed("a/log")]);
        assert_eq!(node.notice(writer.address, &close), Some(Reason::UnknownSession));
        assert_eq!(node.notice(writer.address, &Caller::new(1, key).hello(node.now)), Some(Reason::Revoked));
        assert!(!node.state().3);
    }
}

#[test]
fn a_flood_of_handshakes_is_bounded_and_shuts_no_other_key_out() {
    let (mut node, mut writer) = Node::with_log();
    let flooder = key(Rights::Read, "b/");
    let hellos: Vec<_> = (0..3000).map(|_| Caller::new(2, flooder.clone()).hello(node.now)).collect();
    for (index, hello) in hellos.iter().cycle().take(20_000).enumerate() {
        node.now = node.now + Duration::from_millis(1);
        node.take(address(2), hello);
        if index % 1000 == 0 {
            Caller::connect(&mut node, 3, key(Rights::Read, "c/"));
        }
    }
    let stats = node.worker.stats(node.now);
    assert!(stats.sessions <= 1025 && stats.handshakes.shed > 1500, "{stats:?}");
    assert!(stats.handshakes.accepted <= 3000 + 21, "no replay is accepted twice: {stats:?}");
    assert_eq!(node.notice(address(2), &hellos[2999][..54]), None);
    assert!(writer.ask(&mut node, STAMP, &[Body::Commit { nonce: NONCE, commit: Lsn(1) }])[0].starts_with("Ack"));
}

#[test]
fn a_key_with_too_many_sessions_loses_its_own() {
    let (mut node, mut writer) = Node::with_log();
    let greedy = key(Rights::Read, "b/");
    for _ in 0..9000 {
        node.now = node.now + Duration::from_millis(3);
        Caller::connect(&mut node, 2, greedy.clone()).ask(&mut node, Stamp::default(), &[Body::Ping]);
        assert!(node.worker.gate.listener.session_count() <= 8192);
    }
    assert!(writer.ask(&mut node, STAMP, &[Body::Commit { nonce: NONCE, commit: Lsn(1) }])[0].starts_with("Ack"));
}
