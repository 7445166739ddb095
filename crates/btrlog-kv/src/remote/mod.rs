//! A btrlog log as the redo log, and its store as the home of snapshots.
//!
//! The log fences processes. The **catalog** fences directories: it names the one that may open the log and publish
//! snapshots, so neither a former primary that restarts nor a copy takes the log.

mod catalog;
mod claim;
mod groups;
mod home;
mod past;
mod primary;
mod record;
mod snapshot;
mod source;
mod verify;

use std::sync::OnceLock;

use btrlog::Lsn;
use btrlog::blocking::Log;
pub use catalog::Snapshot;
pub use claim::{Candidate, Claimant};
pub use groups::{Group, Groups};
pub use home::Home;
pub use past::{Past, Point, past};
pub use primary::Primary;
use record::HEADER_SIZE;
pub use snapshot::Upload;
pub use source::Source;
pub use verify::{Verified, verify};

use crate::Result;
use crate::redo::{Fragment, RedoLog};
use crate::storage::Redo;

/// Keeps retention and `btrlog trim` from what a restore needs.
const HOLD: &str = "kv";
const RECORD_SIZE_MAX: usize = 1 << 20;

/// How a superblock names this log.
pub fn describe(log: &Log) -> Result<Redo> {
    log.check_single_writer()?;
    Ok(Redo::Remote { id: log.id(), name: log.name().into() })
}

/// A replica's has no writer, until it becomes the primary.
#[derive(Debug, Default)]
pub struct RemoteLog(OnceLock<Primary>);

impl RemoteLog {
    #[inline]
    pub fn primary(&self) -> Option<&Primary> {
        self.0.get()
    }

    pub fn lead(&self, primary: Primary) {
        self.0.set(primary).expect("a handle becomes the primary once");
    }

    fn writing(&self) -> &Primary {
        self.primary().expect("only a primary queues commits")
    }
}

impl RedoLog for RemoteLog {
    fn fragment_size_max(&self) -> usize {
        RECORD_SIZE_MAX - HEADER_SIZE
    }

    fn groups_in_flight_max(&self) -> usize {
        self.writing().groups_in_flight_max
    }

    fn session(&self) -> u64 {
        self.writing().opening.session.0
    }

    fn append(&self, fragment: Fragment<'_>) -> Result<()> {
        let Primary { source, writer, .. } = self.writing();
        let appended = writer.append(&source.tag.encode(self.session(), fragment))?;
        assert_eq!(appended, fragment.lsn, "only the queue appends with this writer");
        Ok(())
    }

    fn wait_durable(&self, lsn: Lsn) -> Result<()> {
        Ok(self.writing().writer.sync(lsn)?)
    }

    fn close(&self) -> Result<()> {
        Ok(self.primary().map_or(Ok(()), |primary| primary.writer.close())?)
    }
}
