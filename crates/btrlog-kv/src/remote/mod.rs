//! A btrlog log as the redo log, and its store as the home of snapshots.
//!
//! The log fences processes. The **catalog** fences directories: it names the one that may open the log and publish
//! snapshots, so neither a former primary that restarts nor a copy takes the log.

mod catalog;
mod home;
mod primary;
mod record;
mod snapshot;
mod source;
mod verify;

use std::sync::Arc;

use btrlog::Lsn;
use btrlog::blocking::{Log, Writer};
pub use catalog::Snapshot;
pub use home::Home;
pub use primary::{Candidate, Primary};
use record::{HEADER_SIZE, Tag};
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

#[derive(Debug)]
pub struct RemoteLog {
    writer: Arc<Writer>,
    tag: Tag,
    session: u64,
    groups_in_flight_max: usize,
}

impl RedoLog for RemoteLog {
    fn fragment_size_max(&self) -> usize {
        RECORD_SIZE_MAX - HEADER_SIZE
    }

    fn groups_in_flight_max(&self) -> usize {
        self.groups_in_flight_max
    }

    fn session(&self) -> u64 {
        self.session
    }

    fn append(&self, fragment: Fragment<'_>) -> Result<()> {
        let appended = self.writer.append(&self.tag.encode(self.session, fragment))?;
        assert_eq!(appended, fragment.lsn, "only the queue appends with this writer");
        Ok(())
    }

    fn wait_durable(&self, lsn: Lsn) -> Result<()> {
        Ok(self.writer.sync(lsn)?)
    }

    fn close(&self) -> Result<()> {
        Ok(self.writer.close()?)
    }
}
