//! A record of a btrlog log.

use btrlog::Record;
use btrlog::blocking::Log;

use crate::redo::Fragment;
use crate::{Error, Result};

const VERSION: u8 = 2;
/// The tag, the version, the flags and the session.
pub const HEADER_SIZE: usize = 16;

/// What the database's records start with: `kv`, and the low half of the log's id.
#[derive(Clone, Copy, Debug)]
pub struct Tag([u8; 6]);

impl Tag {
    pub fn of(log: &Log) -> Tag {
        let [a, b, c, d, ..] = log.id().to_le_bytes();
        Tag([b'k', b'v', a, b, c, d])
    }

    pub fn encode(self, session: u64, Fragment { flags, bytes, .. }: Fragment<'_>) -> Vec<u8> {
        [&self.0[..], &[VERSION, flags], &session.to_le_bytes(), bytes].concat()
    }

    /// Its session and its fragment, or `None` if something else has written it.
    pub fn decode(self, record: &Record) -> Result<Option<(u64, Fragment<'_>)>> {
        let lsn = record.lsn();
        Ok(match record.data().strip_prefix(&self.0) {
            Some(&[1, flags, ref bytes @ ..]) => Some((0, Fragment { lsn, flags, bytes })),
            Some(&[VERSION, flags, ref rest @ ..]) => rest
                .split_first_chunk()
                .map(|(session, bytes)| (u64::from_le_bytes(*session), Fragment { lsn, flags, bytes })),
            Some(&[version, ..]) if version > VERSION => return Err(Error::newer(format!("record {lsn}"), version)),
            _ => None,
        })
    }
}
