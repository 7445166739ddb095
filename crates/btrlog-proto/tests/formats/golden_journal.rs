//! The exact bytes of the journal. Changing them needs a new format version.

use std::borrow::Cow;

use btrlog_proto::format::record::Run;
use btrlog_proto::journal::{self, BLOCK_SIZE, Entry, Geometry, HEAD_SIZE};
use btrlog_proto::{Lsn, Nonce};

use crate::rig::{self, GEOMETRY, Rig, Store};
use crate::samples::{self, STAMP};
use crate::{hex, repair};

const FORMATTED: [&str; 2] = [
    "624c4d02 69424eb6 0000 0000 efcdab8967452301 0000000000000000 0000000000000000 0000000000000000
     0000000000000000",
    "624c4d02 a292e88b 0000 0000 efcdab8967452301 0100000000000000 0000000000000000 0000000000000000
     0000000000000000",
];
/// Block 0 of generation 1, with a state entry and a records entry.
const RING: &str = "624c4a02 4c6abd3f ac00 0000 efcdab8967452301 0000000000000000 0100000000000000 0000000000000000
     0000000000000000 7d000000 03 8877665544332211 0200000000000000 0700000000000000 0600000000000000
     0100000000000000 01 00 03000000 f200000000000000 03 612f62 0700000000000000 02 02 0100000000000000
     00000000000000000000ffffc0000201 581b 0300000000000000 20010db8000000000000000000000003 591b
     2f000000 02 8877665544332211 0200000000000000 0600000000000000 0700000000000000 02000000 765fcbcf
     6869";
/// Says that block 0 is durable.
const WITNESS: &str = "624c4d02 44fce6b8 0000 0000 efcdab8967452301 0300000000000000 0100000000000000 0100000000000000
     0000000000000000";
/// The entry that voids a log.
const ERASED: &str = "1d000000 04 8877665544332211 0000000000000000 0000000000000000";

pub fn block(golden: &str) -> Vec<u8> {
    let mut block = hex(golden);
    block.resize(BLOCK_SIZE, 0);
    block
}

fn golden_disk() -> Vec<u8> {
    ["", WITNESS, RING, "", "", "", "", ""].map(block).concat()
}

#[test]
fn formatting_writes_two_witnesses() {
    let mut head = [0xff; HEAD_SIZE];
    journal::format(GEOMETRY.nonce, &mut head);
    assert_eq!(head[..], FORMATTED.map(block).concat());
    assert_eq!(journal::owner(&block(FORMATTED[1])), Some(GEOMETRY.nonce));
}

#[test]
pub fn blocks_and_entries_are_written() {
    let disk = samples::disk(samples::state(), &[b"hi"]);
    assert_eq!(disk[HEAD_SIZE..][..BLOCK_SIZE], block(RING));
    assert_eq!(disk[BLOCK_SIZE..HEAD_SIZE], block(WITNESS));
}

#[test]
pub fn blocks_and_entries_are_read() {
    let records = samples::records(STAMP, Lsn(7), &[b"hi"]);
    let run = Run { first: Lsn(7), count: 1, bytes: &records };
    let entries = [Entry::State(Cow::Owned(samples::state())), Entry::Records { stamp: STAMP, commit: Lsn(6), run }];
    let mut expected = entries.into_iter();
    let recovered =
        rig::recover(&golden_disk(), 0, |entry, block| assert_eq!((Some(entry), block), (expected.next(), 0)));
    assert_eq!((expected.next(), recovered.is_damaged, recovered.journal.head()), (None, false, 1));
}

#[test]
fn erasure_is_written_and_read_and_voids_only_what_came_before_it() {
    let (disk, mut entries) = (samples::erased_disk(), Vec::new());
    assert_eq!(disk[HEAD_SIZE + 52 + samples::state().entry_size()..][..BLOCK_SIZE], block(ERASED));
    rig::recover(&disk, 0, |entry, _| entries.push(entry == Entry::Erased(STAMP.log)));
    assert_eq!(entries, [false, true]);

    let count = |disk| Rig::on_disk(Store::default(), disk, 0).nodes[0].replicas().count();
    assert_eq!([disk.clone(), samples::disk_after(disk, samples::state(), &[b"hi"])].map(count), [0, 1]);
}

#[test]
fn newer_blocks_are_never_replayed() {
    let mut disk = golden_disk();
    for block in disk.chunks_mut(BLOCK_SIZE).filter(|block| block[3] == 2) {
        block[3] = 3;
        repair::block(block);
    }
    assert_eq!(journal::owner(&disk), None);
    assert_eq!(rig::recover(&disk, 0, |entry, _| panic!("replayed {entry:?}")).newer_version, Some(3));
}

#[test]
fn any_one_newer_block_is_noticed_and_a_changed_version_alone_is_not_one() {
    for start in [BLOCK_SIZE, 2 * BLOCK_SIZE] {
        for version in 3..=u8::MAX {
            let mut disk = golden_disk();
            disk[start + 3] = version;
            assert_eq!(rig::recover(&disk, 0, |_, _| {}).newer_version, None);
            repair::block(&mut disk[start..][..BLOCK_SIZE]);
            assert_eq!(rig::recover(&disk, 0, |_, _| {}).newer_version, Some(version));
        }
    }
}

#[test]
fn regions_share_all_but_the_last_block() {
    let (nonce, size) = (GEOMETRY.nonce, 101 * BLOCK_SIZE as u64 + 5);
    let third = Geometry { nonce: Nonce(nonce.0 + 2), blocks: 31 };
    assert_eq!(Geometry::region(nonce, size, 3, 2), (66 * BLOCK_SIZE as u64, third));
    assert_eq!(Geometry::scratch_offset(size), 100 * BLOCK_SIZE as u64);
}
