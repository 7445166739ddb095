//! A node with a secret, against callers that skip every check of the real client.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::format::manifest::{Member, OpenEpoch};
use crate::format::name::{LogName, Prefix};
use crate::format::quota::Quota;
use crate::format::record::{self, Stamp};
use crate::format::registry::Registry;
use crate::node::{Capacity, Outboxes, Policy, Replay, Seat, Settings, Worker};
use crate::secure::{Dial, Dialer, Key, Keyring, Rights, Secret, Secrets};
use crate::wire::{Assignment, Body, Direction, Envelope, Fetch, Frame, Header, Outbox, Reason, Refusal};
use crate::{Epoch, Instant, LogId, Lsn, NodeId, Rng};

const NODE: NodeId = NodeId(1);
const STAMP: Stamp = Stamp { log: LogId(7), epoch: Epoch(1) };
const FETCH: Fetch = Fetch { serial: 1, from: Lsn(1), offset: 0, through: Lsn(9), size_max: 4096 };
const PAYLOAD: &[u8] = b"the account of a tenant";

fn secret() -> Secret {
    Secret::from_bytes([1; 32])
}

fn key(rights: Rights, prefix: &str) -> Key {
    secret().issue(rights, Prefix::new(prefix).unwrap())
}

fn address(host: u8) -> SocketAddr {
    ([192, 0, 2, host], 7000).into()
}

fn assignment(name: &str, epoch: u64) -> Assignment {
    let members = vec![Member { id: NODE, address: address(0), zone: None }];
    let open = OpenEpoch { epoch: Epoch(epoch), first: Lsn(1), members, write_quorum: 1 };
    Assignment { name: LogName::new(name).unwrap(), open }
}

fn record(lsn: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    record::encode(STAMP, Lsn(lsn), PAYLOAD, false, &mut bytes);
    bytes
}

struct Node {
    worker: Worker,
    now: Instant,
}

impl Node {
    fn new() -> Node {
        let (now, replay) = (Instant(1), Replay::new(Capacity { size: 1 << 20, record_size: 8 << 10 }));
        let worker = Worker::new(now, NODE, Settings::default(), Seat::ONLY, replay, None, Rng::from_seed(1));
        let mut node = Node { worker, now };
        node.follow(&Registry::default());
        node
    }

    /// With log `a/log`, which has one record, and its writer.
    fn with_log() -> (Node, Caller) {
        let mut node = Node::new();
        let mut writer = Caller::connect(&mut node, 1, key(Rights::Write, "a/"));
        writer.ask(&mut node, STAMP, &[Body::Open(assignment("a/log", 1))]);
        writer.ask(&mut node, STAMP, &[Body::Append { commit: Lsn(0), first: Lsn(1), records: &record(1) }]);
        assert_eq!(node.state(), (Epoch(1), Lsn(1), Lsn(0), false));
        (node, writer)
    }

    fn follow(&mut self, registry: &Registry) {
        self.worker
            .handle_policy(self.now, Arc::new(Policy::default().succeed(Some(Secrets(vec![secret()])), registry)));
    }

    /// Epoch, last record, floor and seal.
    fn state(&self) -> (Epoch, Lsn, Lsn, bool) {
        let replica = self.worker.replicas().find(|replica| replica.state.log == STAMP.log).unwrap();
        (replica.epoch(), replica.last(), replica.state.floor, replica.state.sealed)
    }

    fn take(&mut self, from: SocketAddr, bytes: &[u8]) -> Vec<(SocketAddr, Vec<u8>)> {
        let mut outboxes = Outboxes::default();
        self.worker.handle_datagram(self.now, from, bytes);
        self.worker.poll_transmit(self.now, &mut outboxes);
        outboxes.own.iter().map(|(to, bytes)| (to, bytes.to_vec())).collect()
    }

    /// Also checks that it is no larger than what it answers.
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
            let Some(Envelope::SealedReply(sealed)) = Envelope::parse(bytes) else { panic!("it answered {bytes:?}") };
            frames.extend(self.dialer.open(&sealed, &mut plain).unwrap().map(|it| format!("{:?}", it.unwrap().body)));
        }
        frames
    }

    fn ask(&mut self, node: &mut Node, stamp: Stamp, bodies: &[Body<'_>]) -> Vec<String> {
        let request = self.seal(node.now, stamp, bodies);
        self.read(&node.take(self.address, &request))
    }
}

fn denied() -> String {
    format!("{:?}", Body::Refused(Refusal::Denied))
}

#[test]
fn no_request_touches_a_log_without_the_right_to() {
    let second = record(2);
    let read = [Body::Read { name: "a/log", fetch: FETCH, watch: true }];
    let write = [
        Body::Append { commit: Lsn(1), first: Lsn(2), records: &second },
        Body::Fragment { commit: Lsn(1), lsn: Lsn(2), size: second.len() as u32, offset: 0, bytes: &second },
        Body::Commit(Lsn(1)),
        Body::Probe(assignment("a/log", 1), FETCH),
        Body::Open(assignment("a/log", 1)),
        Body::Closed("a/log"),
    ];
    let peer = [
        Body::Archived { name: "a/log", floor: Lsn(1), by: NodeId(2) },
        Body::Flushing("a/log"),
        Body::Origin(address(9)),
        Body::Refresh(9),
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
    }
}

/// A tenant gives its own log the id of another's, here or on a peer that then speaks for it.
#[test]
fn a_log_that_shares_only_its_id_is_left_alone() {
    let (mut node, _) = Node::with_log();
    let mut peer = Caller::connect(&mut node, 3, Secrets(vec![secret()]).keyring().0.remove(0));
    for body in [
        Body::Open(assignment("b/log", 1)),
        Body::Probe(assignment("b/log", 1), FETCH),
        Body::Read { name: "b/log", fetch: FETCH, watch: false },
        Body::Archived { name: "b/log", floor: Lsn(9), by: NodeId(2) },
        Body::Closed("b/log"),
    ] {
        assert_eq!(peer.ask(&mut node, STAMP, &[body]), [""; 0]);
    }
    assert_eq!(node.state(), (Epoch(1), Lsn(1), Lsn(0), false));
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
    tenant.ask(&mut node, STAMP, &[Body::Open(open)]);
    node.now = node.now + Duration::from_secs(1);
    node.worker.handle_timeout(node.now);
    let relay = Body::Relay { to: NodeId(2), number: 1, port: 53, session: Default::default() };
    let request = tenant.seal(node.now, STAMP, &[relay, Body::Commit(Lsn(0))]);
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
        tenant.ask(&mut node, own_stamp(log, 1), &[Body::Probe(assignment("b/log", 1), FETCH)]);
    }
    assert!(node.worker.replicas().count() <= 65);
    assert!(tenant.ask(&mut node, own_stamp(1, 2), &[Body::Open(assignment("b/log", 2))])[0].contains("limit: Logs"));

    let mut churn =
        |log| tenant.ask(&mut node, own_stamp(log, 1), &[Body::Open(assignment("c/log", 1)), Body::Closed("c/log")]);
    assert!((2000..4000).any(|log| churn(log)[0].contains("limit: History")));
    assert!(tenant.ask(&mut node, STAMP, &[Body::Open(assignment("a/log", 1))])[0].starts_with("Ack"));
}

#[test]
fn records_that_never_become_whole_leave_room_for_another_key() {
    let (mut node, mut writer) = Node::with_log();
    let mut hog = Caller::connect(&mut node, 2, key(Rights::Write, "b/"));
    hog.ask(&mut node, own_stamp(0, 1), &[Body::Open(assignment("b/log", 1))]);
    let fragment = |lsn, size| [Body::Fragment { commit: Lsn(0), lsn: Lsn(lsn), size, offset: 0, bytes: &[1] }];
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
        &[Body::Read { name: "a/log", fetch: FETCH, watch: false }],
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
fn watching_a_log_before_it_opens_shows_another_tenant_nothing() {
    let mut node = Node::new();
    let mut spy = Caller::connect(&mut node, 2, key(Rights::Write, "b/"));
    spy.ask(&mut node, STAMP, &[Body::Read { name: "b/log", fetch: FETCH, watch: true }]);
    let mut writer = Caller::connect(&mut node, 1, key(Rights::Write, "a/"));
    let open = writer.seal(node.now, STAMP, &[Body::Open(assignment("a/log", 1)), Body::Commit(Lsn(1))]);
    assert_eq!(spy.read(&node.take(writer.address, &open)), [""; 0]);
}

#[test]
fn relayed_records_have_the_rights_of_their_writer_and_only_a_peer_can_vouch() {
    let (mut node, writer) = Node::with_log();
    let writer_key = writer.dialer.keys().unwrap().0[0].scope.id;
    let other_key = key(Rights::Write, "b/");
    let mut other = Caller::connect(&mut node, 2, other_key.clone());
    let mut peer = Caller::connect(&mut node, 3, Secrets(vec![secret()]).keyring().0.remove(0));
    let [own, others] = [&writer, &other].map(|it| it.dialer.remote_id(node.now, (NODE, 0)).unwrap());
    let second = record(2);
    let relayed = |session, key| {
        [Body::Voucher { session, key }, Body::Append { commit: Lsn(0), first: Lsn(2), records: &second }]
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
    let append = writer.seal(node.now, STAMP, &[Body::Append { commit: Lsn(0), first: Lsn(2), records: &record(2) }]);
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
        let Some(Envelope::SealedReply(sealed)) = Envelope::parse(bytes) else { panic!() };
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
    assert_eq!((node.worker.replicas().count(), node.worker.listener.session_count()), (0, 0));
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
    assert!(writer.ask(&mut node, STAMP, &[Body::Commit(Lsn(1))])[0].starts_with("Ack"));
}

#[test]
fn a_key_with_too_many_sessions_loses_its_own() {
    let (mut node, mut writer) = Node::with_log();
    let greedy = key(Rights::Read, "b/");
    for _ in 0..9000 {
        node.now = node.now + Duration::from_millis(3);
        Caller::connect(&mut node, 2, greedy.clone()).ask(&mut node, Stamp::default(), &[Body::Ping]);
        assert!(node.worker.listener.session_count() <= 8192);
    }
    assert!(writer.ask(&mut node, STAMP, &[Body::Commit(Lsn(1))])[0].starts_with("Ack"));
}
