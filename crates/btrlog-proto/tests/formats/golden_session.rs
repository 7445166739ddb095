//! A client of wire version 2 in an encrypted session. It follows `docs/understanding/formats.md`, and shares no code
//! with btrlog's.

use btrlog_proto::Instant;
use btrlog_proto::node::{Outboxes, Worker};
use ring::digest::{SHA256, digest};
use snow::HandshakeState;
use snow::resolvers::{DefaultResolver, FallbackResolver, RingResolver};

use crate::{hex, repair, rig};

/// The key of `golden_keys`, and its scope.
const KEY: &str = "dc16118b6d9cd52cb4f823263851bdd7e6d0e2c256e986dc27a2e2143e271702";
const SCOPE: &str = "0700000000000000 01 02 612f";
const CLIENT_ID: &str = "0102030405060708";
const FINGERPRINT: &str = "64af49b77f4b2c53";
/// A datagram from its offset 8 on, with a read of the log `a/b`; and one with the answer that the node lacks it.
const READ: &str = "0100000000000000 00 0000000000000000 0004 0000 4000 06 0d0c0b0a 8877665544332211 0200000000000000
     03 612f62 f200000000000000 0700000000000000 0900000000000000 01000000 00000000 00100000 00";
const UNKNOWN: &str =
    "0100000000000000 01 0000000000000000 0004 0000 1700 45 0d0c0b0a 8877665544332211 0200000000000000";

pub fn exchange(node: &mut Worker, request: &[u8]) -> Vec<u8> {
    let (now, mut outboxes) = (Instant(1), Outboxes::default());
    node.handle_datagram(now, rig::address(0), request);
    node.poll_transmit(now, &mut outboxes);
    let replies: Vec<_> = outboxes.own.iter().map(|(_, bytes)| bytes.to_vec()).collect();
    let [reply] = replies.try_into().unwrap();
    reply
}

/// From a client that speaks these versions, the oldest first.
fn hello(versions: &str) -> (Vec<u8>, HandshakeState) {
    let (mut scope, mut buffer) = (hex(SCOPE), [0; 1024]);
    let prologue =
        [hex(&format!("624c4801 {CLIENT_ID} {versions} {FINGERPRINT}")), digest(&SHA256, &scope).as_ref().into()];
    let (prologue, key) = (prologue.concat(), hex(KEY).try_into().unwrap());
    let resolver = Box::new(FallbackResolver::new(Box::new(RingResolver), Box::new(DefaultResolver)));
    let noise = snow::Builder::with_resolver("Noise_NNpsk0_25519_AESGCM_SHA256".parse().unwrap(), resolver);
    let mut noise = noise.psk(0, &key).unwrap().prologue(&prologue).unwrap().build_initiator().unwrap();
    scope.resize(265, 0);
    let size = noise.write_message(&scope, &mut buffer).unwrap();
    ([&prologue, &buffer[..size]].concat(), noise)
}

#[test]
fn a_hello_of_version_1_gets_a_notice_and_no_session() {
    let mut node = rig::node_with_secret();
    let mut notice = hex(&format!("624c4e01 00000000 00 02 02 624c4801 {CLIENT_ID} 01 01 64af"));
    repair::tagged(&mut notice);
    assert_eq!(exchange(&mut node, &hello("01 01").0), notice);
    assert_eq!((node.stats(Instant(1)).sessions, node.poll_store().is_none()), (0, true));
    assert!(exchange(&mut node, &hello("01 03").0).starts_with(b"bLC"), "one that speaks version 2 as well gets in");
}

#[test]
fn a_handshake_a_request_and_its_reply() {
    let (mut node, (hello, mut noise), mut buffer) = (rig::node_with_secret(), hello("02 02"), [0; 1024]);
    let welcome = exchange(&mut node, &hello);
    let message = welcome.strip_prefix(&hex(&format!("624c4301 {CLIENT_ID}"))[..]).unwrap();
    assert_eq!((noise.read_message(message, &mut buffer), buffer[8]), (Ok(9), 2));
    let (session, noise) = (buffer[..8].to_vec(), noise.into_stateless_transport_mode().unwrap());

    let size = noise.write_message(5, &hex(READ), &mut buffer).unwrap();
    let reply = exchange(&mut node, &[&hex("624c5102"), &session, &5u64.to_le_bytes()[..], &buffer[..size]].concat());
    let message = reply.strip_prefix(&hex(&format!("624c4102 {CLIENT_ID} 0000000000000000"))[..]).unwrap();
    let size = noise.read_message(0, message, &mut buffer).unwrap();
    assert_eq!(buffer[..size], hex(UNKNOWN));
}
