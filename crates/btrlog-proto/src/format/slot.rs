//! Slots: the numbered objects of a `bucket` epoch. Each holds either records, laid out as a segment, or a seal.

use std::ops::Range;

use bytes::{BufMut, Bytes};
use serde::{Deserialize, Serialize};

use super::codec::{self, Input};
use super::newer;
use super::record::Stamp;
use super::segment::{self, Batch, Header, Packing, Records, Section};
use crate::{Epoch, ErrorKind, LogId, Lsn, Result};

/// A seal has this size in every version. Records take more than this, so a listing tells the two apart.
pub const SEAL_SIZE: u64 = 32;
/// Parsers refuse a higher slot, so that arithmetic on one cannot overflow.
pub const SLOT_MAX: u64 = 1 << 62;
const SEAL_TAG: [u8; 4] = *b"bLZ\x01";

/// A slot, and the LSN that its first record has or would have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Position {
    pub slot: u64,
    pub lsn: Lsn,
}

#[derive(Debug)]
pub enum Slot {
    Records(Batch),
    Seal,
}

/// It names no closer, so that all who seal a slot write the same bytes.
pub fn seal(stamp: Stamp, slot: u64) -> Bytes {
    let mut bytes = SEAL_TAG.to_vec();
    bytes.put_u32_le(0);
    [stamp.log.0, stamp.epoch.0, slot].into_iter().for_each(|word| bytes.put_u64_le(word));
    codec::write_checksum(&mut bytes);
    bytes.into()
}

/// Whether it is a seal of any version, even one with a damaged tag.
pub fn is_recognised_seal(object: &[u8]) -> bool {
    object.starts_with(&SEAL_TAG[..3]) || codec::was_tagged(object, SEAL_TAG)
}

/// What an intact seal seals: its epoch and its slot.
pub fn parse_seal(object: &[u8]) -> Option<(Stamp, u64)> {
    let mut input = Input(object.get(codec::CHECKED_FROM..)?);
    let stamp = Stamp { log: LogId(input.u64()?), epoch: Epoch(input.u64()?) };
    let slot = input.u64()?;
    (*object == seal(stamp, slot)).then_some((stamp, slot))
}

pub(super) fn newer_version(object: &[u8]) -> Option<u8> {
    codec::newer_version(object, SEAL_TAG)
}

/// A commit waits for it, and it is soon folded, so it is not compressed.
pub fn records(stamp: Stamp, lsns: Range<Lsn>, parts: Vec<Bytes>) -> Vec<Bytes> {
    let section = Section { epoch: stamp.epoch, count: lsns.end.0 - lsns.start.0, parts };
    Records { log: stamp.log, first: lsns.start, sections: vec![section] }.encode(Packing::PLAIN)
}

/// Records are checked as they are taken from the batch.
pub fn decode(key: &str, object: &Bytes, stamp: Stamp, slot: u64) -> Result<Slot> {
    if *object == seal(stamp, slot) {
        return Ok(Slot::Seal);
    }
    newer::check_object(key, object)?;
    let header =
        Header::parse(object).filter(|it| !it.lsns.is_empty() && it.lsns.end < Lsn::MAX && it.blocks.len() == 1);
    let batches = header.and_then(|header| segment::decode(key, object, stamp.log, header.lsns).ok());
    let batch = batches.filter(|it| it.len() == 1 && it[0].epoch() == stamp.epoch).and_then(|mut it| it.pop());
    batch.map(Slot::Records).ok_or_else(|| damaged(key))
}

pub(crate) fn damaged(key: &str) -> crate::Error {
    ErrorKind::Corrupt.because(format!(
        "object {key} is damaged: restore it from a backup, or end the log before it with `btrlog force-close --yes`"
    ))
}
