//! The exact bytes of datagrams. Changing them needs a new format version.

use btrlog_proto::net::Outbox;
use btrlog_proto::wire::{
    Body, Datagram, Direction, Envelope, Frame, HEADER_SIZE, Header, Held, Malformed, Notice, Reason, Subject,
    Versions, Watch,
};
use btrlog_proto::{Epoch, Lsn, NodeId};

use crate::samples::{self, NONCE, STAMP};
use crate::{hex, repair, rig};

const TASK_AND_STAMP: &str = "0d0c0b0a 8877665544332211 0200000000000000";
const PING_AND_COMMIT: &str = "624c5702 ef746d01 0100000000000000 00 0900000000000000 0004 0000 1700 09
     0d0c0b0a 8877665544332211 0200000000000000 2700 04 0d0c0b0a 8877665544332211 0200000000000000
     f200000000000000 0700000000000000";

/// The kind and the body of each of `samples::bodies`.
#[rustfmt::skip]
const FRAMES: [(u8, &str); 34] = [
    (1, "f200000000000000 03 612f62 0700000000000000 02 02 0100000000000000 00000000000000000000ffffc0000201
         581b 0300000000000000 20010db8000000000000000000000003 591b"),
    (2, "f200000000000000 0600000000000000 0700000000000000 02000000 765fcbcf 6869"),
    (3, "f200000000000000 0600000000000000 0800000000000000 d0070000 10000000 6869"),
    (4, "f200000000000000 0700000000000000"),
    (5, "f200000000000000 03 612f62 0700000000000000 02 02 0100000000000000 00000000000000000000ffffc0000201
         581b 0300000000000000 20010db8000000000000000000000003 591b 0700000000000000 0900000000000000 01000000
         02000000 00100000"),
    (6, "03 612f62 f200000000000000 0700000000000000 0900000000000000 01000000 02000000 00100000 01"),
    (7, "03 612f62"),
    (8, "03 612f62 0500000000000000 0300000000000000"),
    (9, ""),
    (10, "0300000000000000 0400000000000000 0500000000000000 591b"),
    (11, "00000000000000000000ffffc0000200 581b"),
    (12, "03 612f62"),
    (13, "0300000000000000"),
    (14, "0500000000000000 0600000000000000"),
    (15, "03 612f62"),
    (16, "0300000000000000 0c00000000000000 0200"),
    (17, "f200000000000000 0300000000000000"),
    (18, "0300000000000000 0400000000000000 0500000000000000 0600000000000000"),
    (64, "0100000000000000 0300000000000000 0400000000000000 0500000000000000"),
    (65, "0500000000000000 0600000000000000 0700000000000000 0900000000000000 0b00000000000000
         0c00000000000000"),
    (66, "0700000000000000"),
    (67, ""),
    (68, ""),
    (69, ""),
    (70, "01000000 02000000 6869"),
    (71, "01000000 02000000 0400000000000000 0500000000000000 0600000000000000 0700000000000000
         0900000000000000 0b00000000000000 01 00 0c000000"),
    (72, "0100000000000000 0200000000000000 0300000000000000 0400000000000000 0500000000000000
         0600000000000000 0700000000000000 0800000000000000 01 0900000000000000 0a00000000000000
         0b00000000000000 0c00000000000000 0d00000000000000"),
    (73, ""),
    (74, "0700000000000000 01 e8030000"),
    (75, ""),
    (76, "0200000000000000 0600000000000000 0700000000000000 f200000000000000 03 612f62 0700000000000000 02 02 0100000000000000
         00000000000000000000ffffc0000201 581b 0300000000000000 20010db8000000000000000000000003 591b"),
    (77, "0c00000000000000 0200"),
    (78, "0400000000000000"),
    (79, "0300000000000000 0400000000000000 0500000000000000 0600000000000000 01 0100000000000000 0200000000000000"),
];

fn frame(body: Body<'_>) -> Result<Frame<'_>, Malformed> {
    Ok(Frame { task: 0x0a0b_0c0d, stamp: STAMP, body })
}

fn datagram_of(kind: u8, body: &str) -> Vec<u8> {
    let (header, rest) = (&hex(PING_AND_COMMIT)[..HEADER_SIZE], [hex(TASK_AND_STAMP), hex(body)].concat());
    let mut bytes = [header, &(3 + rest.len() as u16).to_le_bytes(), &[kind], &rest].concat();
    repair::tagged(&mut bytes);
    bytes
}

#[test]
fn headers() {
    for (direction, golden) in [
        (Direction::Request, "624c5702 18064d8d 0100000000000000 00 0900000000000000 0004 0000"),
        (Direction::Reply, "624c5702 7d3e9fbd 0100000000000000 01 0900000000000000 0004 0000"),
        (Direction::WrongId, "624c5702 d276e9ec 0100000000000000 02 0900000000000000 0004 0000"),
    ] {
        assert_eq!(samples::datagram(direction, &[]), hex(golden));
        assert_eq!(Datagram::parse(&hex(golden)).unwrap().header, samples::header(direction));
    }
}

#[test]
fn frames_follow_each_other() {
    let (golden, bodies) = (hex(PING_AND_COMMIT), [Body::Ping, Body::Commit { nonce: NONCE, commit: Lsn(7) }]);
    assert_eq!(samples::datagram(Direction::Request, &bodies), golden);
    assert_eq!(Datagram::parse(&golden).unwrap().collect::<Vec<_>>(), bodies.map(frame));
}

#[test]
fn every_frame_kind() {
    let records = samples::records(STAMP, Lsn(7), &[b"hi"]);
    let bodies: [Body; FRAMES.len()] = samples::bodies(&records).try_into().unwrap();
    for (body, (kind, golden)) in bodies.into_iter().zip(FRAMES) {
        let golden = datagram_of(kind, golden);
        assert_eq!(samples::datagram(Direction::Request, std::slice::from_ref(&body)), golden, "kind {kind}");
        assert_eq!(Datagram::parse(&golden).unwrap().collect::<Vec<_>>(), [frame(body)]);
    }
}

#[test]
fn every_kind_of_watch() {
    let parse = |byte: u8| {
        let golden = datagram_of(6, &format!("03 612f62 f200000000000000 {} {byte:02x}", "01000000".repeat(7)));
        let body = Datagram::parse(&golden).unwrap().next().unwrap().ok()?.body;
        assert_eq!(samples::datagram(Direction::Request, std::slice::from_ref(&body)), golden);
        if let Body::Read { watch, .. } = body { Some(watch) } else { panic!("it is {body:?}") }
    };
    assert_eq!([0, 1, 2, 3].map(parse), [Some(Watch::No), Some(Watch::News), Some(Watch::Urgent), None]);
}

#[test]
fn held_has_an_epoch_of_its_own_and_no_members_once_that_is_closed() {
    let mut assignment = samples::assignment();
    (assignment.open.epoch, assignment.open.members) = (Epoch(5), Vec::new());
    let body = Body::Held(Held { assignment, commit: Lsn(9), last: Lsn(10) });
    let golden = datagram_of(
        76,
        "0500000000000000 0900000000000000 0a00000000000000 f200000000000000 03 612f62 0700000000000000 02 00",
    );
    assert_eq!(samples::datagram(Direction::Request, std::slice::from_ref(&body)), golden);
    assert_eq!(Datagram::parse(&golden).unwrap().collect::<Vec<_>>(), [frame(body)]);
}

/// Also fails for a new kind that `FRAMES` lacks, if one of their bodies fits it.
#[test]
fn other_frame_kinds_are_malformed() {
    for kind in (0..=u8::MAX).filter(|&kind| FRAMES.iter().all(|known| known.0 != kind)) {
        for (_, body) in FRAMES {
            assert_eq!(Datagram::parse(&datagram_of(kind, body)).unwrap().collect::<Vec<_>>(), [Err(Malformed)]);
        }
    }
}

#[test]
fn a_newer_version_is_not_read_and_its_notice_names_the_node() {
    let mut bytes = hex(PING_AND_COMMIT);
    bytes[3] += 1;
    repair::tagged(&mut bytes);
    assert!(matches!(Envelope::parse(&bytes), Some(Envelope::Foreign)));

    bytes[4..8].fill(0);
    let notice = Notice::about(&bytes, Reason::Version, Versions::OURS).unwrap();
    let golden = hex("624c4e01 21382b77 00 02 02 624c5703 00000000 0100000000000000");
    assert_eq!((notice.encode().to_vec(), notice.subject()), (golden.clone(), Some(Subject::Clear(NodeId(1)))));
    assert!(matches!(Envelope::parse(&golden), Some(Envelope::Notice(parsed)) if parsed == notice));
}

#[test]
fn a_datagram_that_is_nearly_as_long_as_the_last_is_padded_with_zeros() {
    let (mut outbox, bytes) = (Outbox::default(), [7; 1000]);
    let body = |size| Body::Data { serial: 1, offset: 0, bytes: &bytes[..size] };
    let frames = [900, 850, 600, 890, 880].map(|size| frame(body(size)));
    let mut packer = outbox.pack(rig::address(1), Header { reply_to: 7001, ..samples::header(Direction::Reply) }, None);
    frames.iter().flatten().for_each(|frame| packer.push(frame));
    drop(packer);
    let sizes: Vec<_> = outbox.iter().map(|(_, bytes)| bytes.len() - HEADER_SIZE - Body::DATA_SIZE).collect();
    assert_eq!(sizes, [900, 900, 600, 890, 880]);
    assert!(outbox.iter().all(|(_, bytes)| bytes[27..HEADER_SIZE] == hex("591b")));
    assert_eq!(outbox.iter().flat_map(|(_, bytes)| Datagram::parse(bytes).unwrap()).collect::<Vec<_>>(), frames);
}
