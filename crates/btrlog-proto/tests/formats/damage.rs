//! Every truncation and every single-bit flip of a valid sample is refused, or changes nothing.

use btrlog_proto::format::document::Document;
use btrlog_proto::format::record::Run;
use btrlog_proto::format::segment;
use btrlog_proto::format::slot::{self, Slot};
use btrlog_proto::journal::{BLOCK_SIZE, HEAD_SIZE};
use btrlog_proto::wire::Datagram;
use btrlog_proto::{Lsn, Nonce};

use crate::harness::payloads;
use crate::samples::{self, STAMP};
use crate::{hex, rig};

fn damaged(valid: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let flipped = |bit: usize| {
        let mut bytes = valid.to_vec();
        bytes[bit / 8] ^= 1 << (bit % 8);
        bytes
    };
    (0..valid.len()).map(|size| valid[..size].to_vec()).chain((0..8 * valid.len()).map(flipped))
}

fn assert_refused(valid: &[u8], accepts: impl Fn(&[u8]) -> bool) {
    assert!(accepts(valid));
    damaged(valid).for_each(|bytes| assert!(!accepts(&bytes), "accepted {}", bytes.escape_ascii()));
}

#[test]
fn record() {
    for valid in [samples::records(STAMP, Lsn(7), &[b"hi"]), samples::full_record(Lsn(7))] {
        assert_refused(&valid, |bytes| Run::verify(STAMP, Lsn(7), bytes).is_some());
    }
}

#[test]
fn datagrams() {
    samples::requests().iter().for_each(|valid| assert_refused(valid, |bytes| Datagram::parse(bytes).is_some()));
}

#[test]
fn segment() {
    for valid in
        [samples::object_of_two_epochs(), samples::compressed_object(), hex(samples::OBJECT_OF_VERSION_1).into()]
    {
        assert_refused(&valid, |bytes| {
            let batches = segment::decode("key", &bytes.to_vec().into(), STAMP.log, Lsn(6)..Lsn(9));
            batches.is_ok_and(|batches| batches.into_iter().all(|batch| payloads(batch).is_some()))
        });
    }
}

#[test]
fn slots() {
    for number in [0, 2] {
        assert_refused(&samples::slot(number), |bytes| {
            match slot::decode("key", &bytes.to_vec().into(), STAMP, number) {
                Ok(Slot::Records(batch)) => payloads(batch).is_some(),
                other => other.is_ok(),
            }
        });
    }
}

#[test]
fn blob() {
    let link = &samples::chain_manifest().links[1];
    assert_refused(&samples::blob(Nonce(0xb)), |bytes| link.placed(STAMP.log, Lsn(6), bytes, "key").is_ok());
}

#[test]
fn documents() {
    fn check<D: Document>(document: D) {
        assert_refused(&document.encode(), |bytes| D::decode("file", bytes).is_ok());
    }
    check(samples::manifest());
    check(samples::chain_manifest());
    check(samples::registry());
    check(samples::identity());
}

/// A node fills a short journal with zeros, so that is what a truncated block looks like.
#[test]
fn journal() {
    let recover = |disk: &[u8]| {
        let mut entries = Vec::new();
        let is_damaged = rig::recover(disk, 0, |entry, _| entries.push(format!("{entry:?}"))).is_damaged;
        Some(entries).filter(|_| !is_damaged)
    };
    let valid = &samples::disk(samples::state(), &[b"hi", b"ho"])[..8 * BLOCK_SIZE];
    let entries = recover(valid).unwrap();
    assert_eq!(entries.len(), 3);
    for start in (0..4).map(|block| block * BLOCK_SIZE) {
        // Covers the block's header, its payload and some of its padding.
        let place = start..start + 256;
        for mut bytes in damaged(&valid[place.clone()]) {
            bytes.resize(place.len(), 0);
            let disk = [&valid[..place.start], &bytes, &valid[place.end..]].concat();
            match recover(&disk) {
                Some(found) => assert_eq!(found, entries),
                None => assert!(start >= HEAD_SIZE, "one witness may be lost"),
            }
        }
    }
}
