//! Compressing a block of records.
//!
//! As they are, records compress badly: each has a random checksum and a time in the middle of the data. So the
//! checksums are left out and computed again, and sizes and times go into columns of their own. One checksum of all
//! the records' checksums is kept, so a reader still gets what the writer made, or an error.

use bytes::BufMut;

use crate::Lsn;
use crate::format::codec::{Crc, Input};
use crate::format::content::TIME_SIZE;
use crate::format::record::{self, HAS_TIME, HEADER_SIZE, Record, Stamp};

/// A node compresses on the cores that commit, and higher levels gain little on blocks of this size.
const LEVEL: i32 = 1;
/// A record's first word and the step in its time. Each of those bytes has a column, and most are all zeros.
const COLUMNS: usize = 4 + TIME_SIZE;
const DIGEST_SIZE: usize = 4;

fn time_size(word: u32) -> usize {
    if word & HAS_TIME != 0 && record::body_size(word) >= TIME_SIZE { TIME_SIZE } else { 0 }
}

/// It is worth keeping for an object's blocks.
pub(super) struct Compressor {
    zstd: zstd::bulk::Compressor<'static>,
    columns: Vec<u8>,
    checksums: Vec<u8>,
}

impl Compressor {
    pub fn new() -> Option<Compressor> {
        Some(Compressor { zstd: zstd::bulk::Compressor::new(LEVEL).ok()?, columns: Vec::new(), checksums: Vec::new() })
    }

    /// `None` unless that saves an eighth of `size`, which is what makes it worth a reader's time.
    pub fn compress<'a>(
        &mut self,
        records: impl Iterator<Item = Record<'a>>,
        count: usize,
        size: usize,
    ) -> Option<Vec<u8>> {
        let Compressor { zstd, columns, checksums } = self;
        checksums.clear();
        columns.clear();
        columns.resize(DIGEST_SIZE + COLUMNS * count, 0);
        let mut last_time = 0;
        for (index, record) in records.enumerate().take(count) {
            let (time, rest) = record.encoded()[HEADER_SIZE..].split_at(time_size(record.word()));
            let time = Input(time).u64().unwrap_or(last_time);
            let step = time.wrapping_sub(std::mem::replace(&mut last_time, time));
            let row = (u128::from(step) << 32 | u128::from(record.word())).to_le_bytes();
            (0..COLUMNS).for_each(|column| columns[DIGEST_SIZE + column * count + index] = row[column]);
            columns.put_slice(rest);
            checksums.put_u32_le(record.checksum());
        }
        columns[..DIGEST_SIZE].copy_from_slice(&crc_fast::crc32_iscsi(checksums).to_le_bytes());
        let mut compressed = Vec::with_capacity(size - size / 8);
        zstd.compress_to_buffer(columns, &mut compressed).ok().filter(|&used| used < size - size / 8)?;
        compressed.shrink_to_fit();
        Some(compressed)
    }
}

/// Makes the encoded records again and checks them. They take `size` bytes. `places` has the stamp and the LSN of
/// each. An error says what is wrong with the block.
pub(super) fn inflate(
    compressed: &[u8],
    places: impl Iterator<Item = (Stamp, Lsn)>,
    count: usize,
    size: usize,
) -> Result<Vec<u8>, &'static str> {
    let mut columns = Vec::with_capacity(DIGEST_SIZE + (COLUMNS - HEADER_SIZE) * count + size);
    zstd::bulk::Decompressor::new()
        .and_then(|mut zstd| zstd.decompress_to_buffer(compressed, &mut columns))
        .map_err(|_| "a block does not inflate to its stated size")?;
    interleave(&columns, places, count, size).ok_or("a block's records are not those that were written")
}

fn interleave(
    columns: &[u8],
    places: impl Iterator<Item = (Stamp, Lsn)>,
    count: usize,
    size: usize,
) -> Option<Vec<u8>> {
    let mut input = Input(columns);
    let digest = input.u32()?;
    let rows = input.bytes(COLUMNS * count)?;
    let rows: [&[u8]; COLUMNS] = std::array::from_fn(|column| &rows[column * count..][..count]);
    let (mut records, mut time) = (Vec::with_capacity(size), 0u64);
    for index in 0..count {
        let row = rows.map(|column| column[index]);
        let word = u32::from_le_bytes(std::array::from_fn(|at| row[at]));
        time = time.wrapping_add(u64::from_le_bytes(std::array::from_fn(|at| row[4 + at])));
        let rest = input.bytes(record::body_size(word) - time_size(word))?;
        if records.len() + HEADER_SIZE + record::body_size(word) > size {
            return None;
        }
        records.extend_from_slice(&u64::from(word).to_le_bytes());
        if time_size(word) > 0 {
            records.extend_from_slice(&time.to_le_bytes());
        }
        records.extend_from_slice(rest);
    }
    // In a pass of their own, the checksums do not wait for the stores before them.
    let (mut crc, mut checksums, mut start) = (Crc::new(), Vec::with_capacity(4 * count), 0);
    for (stamp, lsn) in places.take(count) {
        let record = Record::parse(&records[start..]).filter(|record| record.is_well_formed())?;
        let checksum = record::checksum(&mut crc, stamp, lsn, record.word(), &record.encoded()[HEADER_SIZE..]);
        let end = start + record.encoded().len();
        records[start + 4..start + HEADER_SIZE].copy_from_slice(&checksum.to_le_bytes());
        checksums.extend_from_slice(&checksum.to_le_bytes());
        start = end;
    }
    (records.len() == size && input.0.is_empty() && crc_fast::crc32_iscsi(&checksums) == digest).then_some(records)
}
