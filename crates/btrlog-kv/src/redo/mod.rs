//! The redo log. It holds only keys with their new values, and ranges to be emptied. None of that depends on the data,
//! so replaying a record twice does no harm, and a snapshot taken while commits go on is as good a start as an exact one.
//!
//! Commits that wait together form a **group**, which is replayed whole or not at all. A large group is cut into
//! **fragments**, each of which is one record.

mod batch;
mod local;
mod queue;
mod record;
mod recover;
mod replay;
mod segments;

use std::fmt::Debug;

pub use batch::{Batch, Op, Ops, check_value};
use btrlog::Lsn;
pub use local::{LocalLayout, LocalLog};
pub use queue::{Position, Queue};
pub use replay::{Assembler, Replay};

use crate::{Error, Result};

const NOT_FIRST: u8 = 1;
const NOT_LAST: u8 = 2;

#[derive(Clone, Copy, Debug)]
pub struct Fragment<'a> {
    pub lsn: Lsn,
    /// Says whether it is not the first of its group, and not the last. It is 0 for a whole group.
    pub flags: u8,
    pub bytes: &'a [u8],
}

pub trait RedoLog: Debug + Send + Sync {
    fn fragment_size_max(&self) -> usize;

    /// How many groups may have been appended and not yet be durable.
    fn groups_in_flight_max(&self) -> usize {
        1
    }

    /// The session that its records carry; see [`Position`].
    fn session(&self) -> u64 {
        0
    }

    /// What a fragment of this size takes in the log.
    fn footprint(&self, size: usize) -> u64 {
        size as u64
    }

    fn has_room(&self, _size: usize) -> bool {
        true
    }

    /// Makes sure that there is room for so many more bytes. A failure has changed nothing.
    fn reserve(&self, _size: usize) -> Result<()> {
        Ok(())
    }

    /// Only one thread at a time may call it, in the order of LSNs.
    fn append(&self, fragment: Fragment<'_>) -> Result<()>;

    fn wait_durable(&self, lsn: Lsn) -> Result<()>;

    /// A durable checkpoint has the records up to `lsn`.
    fn release(&self, _lsn: Lsn) {}

    fn as_local(&self) -> Option<&LocalLog> {
        None
    }

    fn close(&self) -> Result<()> {
        Ok(())
    }
}

/// The log of a database that is only read, and so gets no commits.
#[derive(Debug)]
pub struct NoLog;

impl RedoLog for NoLog {
    fn fragment_size_max(&self) -> usize {
        usize::MAX
    }

    fn append(&self, _fragment: Fragment<'_>) -> Result<()> {
        Err(Error::read_only())
    }

    fn wait_durable(&self, _lsn: Lsn) -> Result<()> {
        Ok(())
    }
}
