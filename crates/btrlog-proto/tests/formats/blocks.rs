//! Compressed blocks: what goes in comes out, and a block that lies about itself is refused.

use btrlog_proto::format::segment::{self, Header, Packing};
use btrlog_proto::format::settings::Compression;
use btrlog_proto::{ErrorKind, Lsn, Rng, Time};
use bytes::Bytes;

use crate::samples::{self, STAMP, TIME};
use crate::{hex, repair};

const SMALL_BLOCKS: Packing = Packing { compression: Compression::Zstd, block_size: 1024 };

#[test]
fn columns_give_back_the_records_with_their_checksums() {
    let copied = segment::copy("key", &hex(samples::OBJECT_IN_COLUMNS).into(), STAMP.log, Lsn(6)..Lsn(12), Lsn(6));
    assert!(copied.unwrap().is_same(&samples::timed(Lsn(6), &[&b"hi"[..]; 6])));
}

#[test]
fn only_the_blocks_that_shrink_are_compressed() {
    let mut rng = Rng::from_seed(1);
    let random: Vec<_> = std::iter::repeat_with(|| rng.word() as u8).take(1000).collect();
    let records = samples::timed(Lsn(6), &[&[0; 1000], &random, &[7; 5000], b"", &random]);
    let object = Bytes::from(records.encode(SMALL_BLOCKS).concat());
    let blocks = Header::parse(&object).unwrap().blocks;
    let blocks: Vec<_> = blocks.iter().map(|it| (it.lsns.start.0, it.is_compressed(), it.time.0 - TIME.0)).collect();
    assert_eq!(blocks, [(6, true, 0), (7, false, 1), (8, true, 2), (9, false, 3), (10, false, 4)]);
    assert!(segment::copy("key", &object, STAMP.log, records.lsns(), Lsn(6)).unwrap().is_same(&records));

    let plain = records.encode(Packing { compression: Compression::None, ..SMALL_BLOCKS }).concat();
    assert!(Header::parse(&plain).unwrap().blocks.iter().all(|block| !block.is_compressed()));
    assert_eq!(records.key(STAMP.epoch).time, Time(TIME.0 + 4));
}

#[test]
fn a_block_that_inflates_to_another_size_than_it_states_is_damaged() {
    let records = samples::timed(Lsn(6), &[&vec![0; 4 << 20]]);
    let object = records.encode(SMALL_BLOCKS).concat();
    for (stated, problem) in [
        (1000, "does not inflate to its stated size"),
        (records.size() + 1, "not those that were written"),
        (1 << 30, "records 6..6 are damaged in key:"),
    ] {
        let mut object = object.clone();
        object[52..56].copy_from_slice(&(stated as u32).to_le_bytes());
        repair::segment(&mut object);
        let error = segment::decode("key", &object.into(), STAMP.log, records.lsns()).unwrap_err();
        assert!(error.kind == ErrorKind::Corrupt && error.message.contains(problem), "{error}");
    }
}

#[test]
fn a_block_whose_data_changed_before_its_checksum_was_taken_is_damaged() {
    let mut object = hex(samples::OBJECT_IN_COLUMNS);
    *object.last_mut().unwrap() ^= 1;
    repair::segment(&mut object);
    let error = segment::decode("key", &object.into(), STAMP.log, Lsn(6)..Lsn(12)).unwrap_err();
    assert!(error.message.contains("not those that were written"), "{error}");
}
