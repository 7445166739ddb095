//! Segment objects: consecutive records of one log, in blocks. Tail objects and slots have the same format.
//!
//! The header is an index of the blocks, so a reader fetches only those that it wants. Version 1 is only read.

mod batch;
mod columns;
mod header;
mod records;

use std::ops::Range;
use std::sync::Arc;

use batch::damaged;
pub use batch::{Batch, Section};
use bytes::Bytes;
pub use header::{Block, Extent, Header};
pub use records::{Packing, Records};

use super::newer;
use crate::{LogId, Lsn, Result};

/// Parses the header that begins `start`, and checks it against what the object's key and size promise.
pub fn check_header(key: &str, start: &[u8], size: u64, log: LogId, lsns: Range<Lsn>) -> Result<Header> {
    if let Some(version) = Header::newer_version(start) {
        return Err(newer::refusal(format_args!("object {key}"), version));
    }
    let fits = |it: &Header| it.is_intact && it.log == log && it.lsns == lsns && it.size == size;
    Header::parse(start).filter(fits).ok_or_else(|| damaged(key, lsns.clone()))
}

/// The records of a whole object, a block at a time. Each is inflated only when its turn comes.
fn batches(
    key: &str,
    object: &Bytes,
    log: LogId,
    lsns: Range<Lsn>,
) -> Result<impl Iterator<Item = Result<Vec<Batch>>>> {
    let header = check_header(key, object, object.len() as u64, log, lsns)?;
    let source = Arc::from(key);
    Ok((0..header.blocks.len()).map(move |index| {
        let block = &header.blocks[index];
        header.batches(block, object.slice(block.bytes.start as usize..block.bytes.end as usize), &source)
    }))
}

/// The records of a whole object. They are checked as they are taken.
pub fn decode(key: &str, object: &Bytes, log: LogId, lsns: Range<Lsn>) -> Result<Vec<Batch>> {
    batches(key, object, log, lsns)?.collect::<Result<Vec<_>>>().map(|blocks| blocks.concat())
}

/// How many bytes a check of the object goes through, going by its header.
pub fn work_size(object: &Bytes) -> usize {
    Header::parse(object).map_or(0, |header| header.records_size() as usize).max(object.len())
}

/// Checks the header and every record.
pub fn check(key: &str, object: &Bytes, log: LogId, lsns: Range<Lsn>) -> Result<()> {
    batches(key, object, log, lsns)?
        .try_for_each(|block| block?.into_iter().try_for_each(|it| it.into_section().map(drop)))
}

/// Checks an object's records from `first` on, for copying into another.
pub fn copy(key: &str, object: &Bytes, log: LogId, lsns: Range<Lsn>, first: Lsn) -> Result<Records> {
    let mut records = Records { log, first, sections: Vec::new() };
    for batch in decode(key, object, log, lsns)?.into_iter().filter_map(|batch| batch.clip(first..Lsn::MAX)) {
        records.push(batch.into_section()?);
    }
    Ok(records)
}
