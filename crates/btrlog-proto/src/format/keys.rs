//! Where everything lives in the store.

use std::ops::Range;

use super::link::{Link, Place};
use super::name::LogName;
use crate::{Epoch, LogId, Lsn, Nonce, Result, Time};

/// Where nodes and `btrlog store check` try the store out.
pub const CHECKS: &str = "checks/";
pub const REGISTRY: &str = "registry";
pub const LOGS: &str = "logs/";
/// Ends a log's folder. Names cannot produce it, so the prefix of log `a` never contains log `a/b`.
pub const LOG_MARKER: &str = "@log";
pub const LEASE_MARKER: &str = "@lease";

/// Holds the manifest and the objects of every log that has had this name.
pub fn folder(name: &LogName) -> String {
    format!("{LOGS}{}{LOG_MARKER}/", name.escaped())
}

/// Where a client tries the store out before it creates this log: within what its tenant may write.
pub fn checks_for(name: &LogName) -> String {
    format!("{LOGS}{}@check/", name.escaped())
}

/// One of the documents for the leases of this log's writers, which may cover their other logs too.
pub fn lease(name: &LogName, number: u32) -> String {
    format!("{LOGS}{}{LEASE_MARKER}/{number}", name.escaped())
}

pub fn manifest(name: &LogName) -> String {
    folder(name) + "manifest"
}

/// The name, as it appears in keys, of the log whose manifest has this key.
pub(crate) fn name_in(manifest_key: &str) -> &str {
    let folder = manifest_key.strip_suffix("/manifest").and_then(|folder| folder.strip_suffix(LOG_MARKER));
    folder.and_then(|folder| folder.strip_prefix(LOGS)).unwrap_or(manifest_key)
}

/// Asks a chain's appender to let others have a turn.
pub fn knock_beside(manifest_key: &str) -> String {
    format!("{}knock", manifest_key.trim_end_matches("manifest"))
}

/// One creation of a log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogRef {
    pub name: LogName,
    pub id: LogId,
}

/// What a segment's key says about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SegmentKey {
    pub lsns: Range<Lsn>,
    /// The epoch of the last record.
    pub epoch: Epoch,
    /// The time of the last record, so that a listing is enough to seek and to expire.
    pub time: Time,
    /// The size of the records once they are inflated. It is 0 if they have no time, and they are then not compressed.
    pub records_size: u64,
}

impl SegmentKey {
    /// For records that have no time, or whose time does not matter.
    pub fn untimed(lsns: Range<Lsn>, epoch: Epoch) -> SegmentKey {
        SegmentKey { lsns, epoch, time: Time::NONE, records_size: 0 }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ObjectKey {
    Segment(SegmentKey),
    Tail(Epoch, Nonce),
    Slot(Epoch, u64),
    /// A chain's blob, with the manifest's revision when it was written, and its link's id.
    Blob(u64, Nonce),
    /// See [`LogRef::attachments`].
    Attachment,
}

impl LogRef {
    /// Holds all of its objects.
    pub fn objects(&self) -> String {
        format!("{}{}/", folder(&self.name), self.id)
    }

    /// The folder for what an application keeps beside its log, such as snapshots. It stays until the log is deleted.
    pub fn attachments(&self) -> String {
        format!("{}{}/app/", folder(&self.name), self.id)
    }

    pub fn segments(&self) -> String {
        format!("{}{}/seg/", folder(&self.name), self.id)
    }

    /// The last LSN leads, so that one listing finds the segment that holds an LSN, and all later ones.
    pub fn segment(&self, key: &SegmentKey) -> String {
        let start = format!("{}{:020}-{:020}-{}", self.segments(), (key.lsns.end - 1).0, key.lsns.start.0, key.epoch);
        if key.time == Time::NONE { start } else { format!("{start}-{}-{}", key.time.0, key.records_size) }
    }

    /// Sorts just before every segment that ends at or after `lsn`.
    pub fn before_segments_reaching(&self, lsn: Lsn) -> String {
        format!("{}{:020}", self.segments(), lsn.0)
    }

    pub fn tail(&self, epoch: Epoch, nonce: Nonce) -> String {
        format!("{}{}/tail/{epoch}-{nonce}", folder(&self.name), self.id)
    }

    pub fn slots(&self, epoch: Epoch) -> String {
        format!("{}{}/slot/{:020}/", folder(&self.name), self.id, epoch.0)
    }

    pub fn slot(&self, epoch: Epoch, slot: u64) -> String {
        format!("{}{slot:020}", self.slots(epoch))
    }

    /// Sorts just before that slot, and after all earlier ones.
    pub fn before_slot(&self, epoch: Epoch, slot: u64) -> String {
        slot.checked_sub(1)
            .map_or_else(|| self.slots(epoch).trim_end_matches('/').into(), |last| self.slot(epoch, last))
    }

    pub fn blob(&self, revision: u64, id: Nonce) -> String {
        format!("{}{}/blob/{revision}-{id}", folder(&self.name), self.id)
    }

    pub fn blob_of(&self, link: &Link) -> Option<String> {
        if let Place::Blob { revision, .. } = link.place { Some(self.blob(revision, link.id)) } else { None }
    }

    /// The id of the log whose shard `index` has this one.
    pub fn parent_id(shard: LogId, index: usize) -> LogId {
        LogId(shard.0.wrapping_sub(1 + index as u64))
    }

    /// One of a sharded log's logs. Its id follows from this one's, so that all who create it create the same.
    pub fn shard(&self, index: usize) -> Result<LogRef> {
        Ok(LogRef { name: self.name.shard(index)?, id: LogId(self.id.0.wrapping_add(1 + index as u64)) })
    }
}

/// Reads a key below `folder`. `None` for the manifest, and for anything that we did not write.
pub fn parse(folder: &str, key: &str) -> Option<(LogId, ObjectKey)> {
    let (id, rest) = key.strip_prefix(folder)?.split_once('/')?;
    let lsn =
        |text: &str| text.parse().ok().map(Lsn).filter(|lsn| text.len() == 20 && (Lsn::FIRST..Lsn::MAX).contains(lsn));
    let object = match rest.split_once('/')? {
        ("seg", name) => {
            let (last, name) = name.split_once('-')?;
            let (first, name) = name.split_once('-')?;
            let lsns = Some(lsn(first)?..lsn(last)? + 1).filter(|lsns| lsns.start < lsns.end)?;
            let (epoch, rest) = name.split_once('-').unwrap_or((name, "0-0"));
            let (time, size) = rest.split_once('-')?;
            let (epoch, time) = (Epoch(epoch.parse().ok()?), Time(time.parse().ok()?));
            ObjectKey::Segment(SegmentKey { lsns, epoch, time, records_size: size.parse().ok()? })
        }
        ("tail", name) => {
            let (epoch, nonce) = name.split_once('-')?;
            ObjectKey::Tail(Epoch(epoch.parse().ok()?), nonce.parse().ok()?)
        }
        ("slot", name) => {
            let (epoch, slot) = name.split_once('/')?;
            ObjectKey::Slot(Epoch(epoch.parse().ok()?), slot.parse().ok()?)
        }
        ("blob", name) => {
            let (revision, id) = name.split_once('-')?;
            ObjectKey::Blob(revision.parse().ok()?, id.parse().ok()?)
        }
        ("app", _) => ObjectKey::Attachment,
        _ => return None,
    };
    Some((id.parse().ok()?, object))
}
