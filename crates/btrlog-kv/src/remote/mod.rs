//! A btrlog log as the redo log, and its store as the home of snapshots.
//!
//! The log fences processes. The **catalog** fences directories: it names the one that may open the log and publish
//! snapshots, so a former primary that restarts does not take the log back.

mod catalog;
mod snapshot;

use btrlog::blocking::{Log, Writer};
use btrlog::internal::LogExt;
use btrlog::{Lsn, Mode};
use catalog::Claim;
pub use catalog::{Remote, Snapshot};
pub use snapshot::Upload;

use crate::redo::{Fragment, Position, RedoLog, Replay};
use crate::storage::Redo;
use crate::{Error, ErrorKind, Result};

const VERSION: u8 = 1;
/// `kv`, the low half of the log's id, the version and the flags.
const HEADER_SIZE: usize = 8;
const TAG_SIZE: usize = 6;
const FRAGMENT_SIZE_MAX: usize = 1 << 20;

/// How a superblock names this log.
pub fn describe(log: &Log) -> Result<Redo> {
    log.check_single_writer()?;
    Ok(Redo::Remote { id: log.id(), name: log.name().into() })
}

#[derive(Debug)]
pub struct RemoteLog {
    writer: Writer,
    tag: [u8; TAG_SIZE],
    groups_in_flight_max: usize,
}

impl Remote {
    /// Brings the tree up to the log's end, and becomes its writer.
    pub fn recover(&self, claim: Claim, replay: &mut Replay<'_>) -> Result<RemoteLog> {
        let previous = claim.previous;
        self.catch_up(claim, replay).inspect_err(|error| {
            if let Some(previous) = previous.filter(|_| error.kind() != ErrorKind::Unavailable) {
                let _ = self.give_back(previous);
            }
        })
    }

    fn catch_up(&self, claim: Claim, replay: &mut Replay<'_>) -> Result<RemoteLog> {
        let Claim { snapshot, is_new, previous } = claim;
        let caught_up = (|| {
            if let Some(snapshot) = &snapshot {
                self.download(snapshot, replay)?;
                replay.position = Position { lsn: snapshot.lsn, bytes: snapshot.log_bytes };
            }
            if is_new {
                self.hold_after(replay.position.lsn)?;
            }
            // The old primary serves until the fence, so as little as possible is left for after it.
            if previous.is_some() { self.replay(replay, None) } else { Ok(()) }
        })();
        // A third directory's claim explains a failure, and must not be fenced by this one.
        self.check_owner().and(caught_up)?;
        let writer = self.log.take_over()?;
        self.check_owner()?;
        let needed = snapshot.map_or(replay.position.lsn, |snapshot| snapshot.until.max(replay.position.lsn));
        if writer.next_lsn() <= needed {
            return Err(Error::damaged(format!("log {:?} ends before record {needed}", self.log.name())));
        }
        self.replay(replay, Some(writer.next_lsn()))?;
        // A store takes long enough that commits should not wait for those before them.
        let groups_in_flight_max = if self.log.info()?.active_mode == Mode::Quorum { 2 } else { 8 };
        Ok(RemoteLog { writer, tag: self.tag(), groups_in_flight_max })
    }

    fn tag(&self) -> [u8; TAG_SIZE] {
        let [a, b, c, d, ..] = self.log.id().to_le_bytes();
        [b'k', b'v', a, b, c, d]
    }

    fn replay(&self, replay: &mut Replay<'_>, end: Option<Lsn>) -> Result<()> {
        let (from, tag) = (replay.position.lsn + 1, self.tag());
        for record in end.map_or_else(|| self.log.scan_partial(from..), |end| self.log.scan(from..end)) {
            let record = record?;
            let lsn = record.lsn();
            match record.data().strip_prefix(&tag) {
                Some(&[VERSION, flags, ref bytes @ ..]) => replay.take(Fragment { lsn, flags, bytes })?,
                Some(&[version, ..]) if version > VERSION => {
                    return Err(Error::newer(format!("record {lsn}"), version));
                }
                // A stray `append` to the wrong log is no commit, and must not cost the database.
                _ => {
                    tracing::warn!(log = self.log.name(), lsn, "skipping a record that the database did not write");
                    replay.position.lsn = lsn;
                }
            }
        }
        match end {
            Some(end) if replay.position.lsn + 1 != end => {
                let message = format!("log {:?} could not be read to its end: try again", self.log.name());
                Err(ErrorKind::Unavailable.because(message))
            }
            _ => Ok(()),
        }
    }
}

impl RedoLog for RemoteLog {
    fn fragment_size_max(&self) -> usize {
        FRAGMENT_SIZE_MAX - HEADER_SIZE
    }

    fn groups_in_flight_max(&self) -> usize {
        self.groups_in_flight_max
    }

    fn append(&self, Fragment { lsn, flags, bytes }: Fragment<'_>) -> Result<()> {
        let appended = self.writer.append(&[&self.tag[..], &[VERSION, flags], bytes].concat())?;
        assert_eq!(appended, lsn, "only the queue appends with this writer");
        Ok(())
    }

    fn wait_durable(&self, lsn: Lsn) -> Result<()> {
        Ok(self.writer.sync(lsn)?)
    }

    fn close(&self) -> Result<()> {
        Ok(self.writer.close()?)
    }
}
