//! The few of PostgreSQL's records whose content matters here.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::Patches;
use crate::{Position, Time};

pub const HEADER_SIZE: usize = 24;
/// The checksum ends the header. It covers the rest of the record, and then the header before it.
pub const CHECKSUM_OFFSET: usize = 20;

const OF_THE_WAL: u8 = 0;
const OF_TRANSACTIONS: u8 = 1;
const OF_TABLESPACES: u8 = 5;
/// The size of a checkpoint record's data, which is the same from version 15 to 18.
const CHECKPOINT_SIZE: usize = 88;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Meaning {
    /// It commits, aborts or prepares a transaction.
    Transaction(Time),
    /// A recovery has ended then. If it is a checkpoint that says so, it may have been up to a second later.
    Opening(Time),
    Tablespace(NewTablespace),
    DroppedTablespace(u32),
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NewTablespace {
    pub oid: u32,
    pub path: PathBuf,
    /// They empty the path. A server then takes whatever `pg_tblspc` has under the OID, and goes nowhere else.
    pub patches: Patches,
}

pub fn number<const N: usize>(bytes: &[u8], offset: usize) -> Option<u64> {
    Some(bytes.get(offset..offset + N)?.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte)))
}

/// The record's resource manager, and its type among that manager's records.
fn kind(head: &[u8]) -> Option<(u8, u8)> {
    Some((*head.get(17)?, head[16] & 0xf0))
}

pub fn is_switch(head: &[u8]) -> bool {
    kind(head) == Some((OF_THE_WAL, 0x40))
}

/// For a record that names no page. Its origin and its top transaction may come before the size of its data.
fn data_offset(head: &[u8]) -> Option<usize> {
    let mut offset = HEADER_SIZE;
    loop {
        match head.get(offset)? {
            252 => offset += 5,
            253 => offset += 3,
            254 => return Some(offset + 5),
            255 => return Some(offset + 2),
            _ => return None,
        }
    }
}

impl Meaning {
    /// `head` is the record, or its start if it is long. `place` gives the position of an offset in it.
    pub(super) fn of(head: &[u8], place: impl Fn(usize) -> Position) -> Option<Meaning> {
        let kind = kind(head)?;
        let data = data_offset(head)?;
        let time = |offset| number::<8>(head, data + offset).map(|micros| Time::of_postgres(micros as i64));
        match kind {
            (OF_TRANSACTIONS, info) => match info & 0x70 {
                0x00 | 0x20 | 0x30 | 0x40 => time(0).map(Meaning::Transaction),
                0x10 => time(16).map(Meaning::Transaction),
                _ => None,
            },
            (OF_THE_WAL, 0x90) => time(0).map(Meaning::Opening),
            (OF_THE_WAL, 0x00) if head.len() == data + CHECKPOINT_SIZE => {
                Some(Meaning::Opening(Time(number::<8>(head, data + 64)?.checked_mul(1_000_000)? as i64)))
            }
            (OF_TABLESPACES, 0x00) => new_tablespace(head, data, place).map(Meaning::Tablespace),
            (OF_TABLESPACES, 0x10) => number::<4>(head, data).map(|oid| Meaning::DroppedTablespace(oid as u32)),
            _ => None,
        }
    }
}

/// `None` if it has no path to begin with.
fn new_tablespace(record: &[u8], data: usize, place: impl Fn(usize) -> Position) -> Option<NewTablespace> {
    let oid = number::<4>(record, data)? as u32;
    let path_offset = data + 4;
    let path = record[path_offset..].split(|byte| *byte == 0).next().filter(|path| !path.is_empty())?;
    let mut covered = [&record[HEADER_SIZE..], &record[..CHECKSUM_OFFSET]].concat();
    covered[path_offset - HEADER_SIZE] = 0;
    let checksum = (CHECKSUM_OFFSET..).zip(crc_fast::crc32_iscsi(&covered).to_le_bytes());
    let bytes = checksum.chain([(path_offset, 0)]).map(|(offset, byte)| (place(offset), byte)).collect();
    Some(NewTablespace { oid, path: OsStr::from_bytes(path).into(), patches: Patches { bytes } })
}
