//! A record of the log: a run of WAL bytes, and where they belong.

use btrlog::{ErrorKind, Record};

use crate::{Error, Position, Result};

const MAGIC: &[u8; 3] = b"wal";
const VERSION: u8 = 1;

#[derive(Debug, PartialEq, Eq)]
pub struct Run<'a> {
    pub timeline: u32,
    pub start: Position,
    pub bytes: &'a [u8],
}

/// Starts a record. The caller appends the WAL from `start` on.
pub fn write_header(record: &mut Vec<u8>, timeline: u32, start: Position) {
    record.extend(MAGIC);
    record.push(VERSION);
    record.extend(timeline.to_le_bytes());
    record.extend(start.0.to_le_bytes());
}

impl Run<'_> {
    pub fn of(record: &Record) -> Result<Run<'_>> {
        Run::parse(record.data()).map_err(|error| error.about(format_args!("record {}", record.lsn())))
    }

    fn parse(record: &[u8]) -> Result<Run<'_>> {
        let foreign = || Error::new(ErrorKind::Corrupt, "it is no WAL: only `btrlog pg stream` may write to this log");
        let (&version, rest) = record.strip_prefix(MAGIC).and_then(<[u8]>::split_first).ok_or_else(foreign)?;
        if version != VERSION {
            return Err(if version > VERSION { Error::newer("it", version) } else { foreign() });
        }
        let (timeline, rest) = rest.split_first_chunk().ok_or_else(foreign)?;
        let (start, bytes) = rest.split_first_chunk().ok_or_else(foreign)?;
        let start = Position::new(u64::from_le_bytes(*start)).ok_or_else(foreign)?;
        Ok(Run { timeline: u32::from_le_bytes(*timeline), start, bytes })
    }

    pub fn end(&self) -> Position {
        self.start + self.bytes.len() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn golden_bytes() {
        let golden = b"wal\x01\x03\0\0\0\x28\0\0\x01\x02\0\0\0xy";
        let mut record = Vec::new();
        write_header(&mut record, 3, Position(0x2_0100_0028));
        assert_eq!(record, golden[..16]);
        assert_eq!(Run::parse(golden).unwrap(), Run { timeline: 3, start: Position(0x2_0100_0028), bytes: b"xy" });
        assert!((0..16).all(|size| Run::parse(&golden[..size]).unwrap_err().kind == ErrorKind::Corrupt));
        assert!(Run::parse(b"wal\x02").unwrap_err().message.contains("upgrade"));
    }
}
