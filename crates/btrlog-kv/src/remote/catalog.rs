//! The document that names a log's primary and its snapshots.

use std::time::{Duration, SystemTime};

use btrlog::{Document, Lsn, Nonce};
use serde::{Deserialize, Serialize};

use super::Home;
use crate::redo::Position;

pub const CATALOG: &str = "catalog";
/// This keeps the catalog within the 8 MiB that a store reads of a document.
pub const OBJECTS_MAX: usize = 300_000;
/// Only the oldest is needed, with the log after it. The others make a copy quicker.
const OLDER_MAX: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Catalog {
    /// This rises with each write, so that no two versions have the same bytes.
    pub revision: u64,
    #[serde(flatten)]
    pub owner: Owner,
    /// The newest.
    pub snapshot: Option<Snapshot>,
    /// For how long the database's past can be restored.
    #[serde(default)]
    pub retain_ms: u64,
    /// The snapshots that are kept for that, oldest first. One without objects at LSN 0 stands for the log's start.
    #[serde(default)]
    pub older: Vec<Snapshot>,
}

/// The primary.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    /// The id of the primary's directory, which every copy of that directory shares.
    #[serde(rename = "owner")]
    pub id: Nonce,
    /// The primary's latest opening. A catalog of version 1 has none.
    #[serde(default)]
    pub opening: Option<Opening>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Opening {
    /// The directory counts along, so a copy from before this opening counts less.
    pub count: u64,
    pub session: Nonce,
    pub home: Home,
}

/// Each key as it was at some point from `lsn` to `until`. Replaying the records after `lsn` makes that exact.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub lsn: Lsn,
    /// The session that wrote the record at `lsn`.
    #[serde(default)]
    pub session: Nonce,
    pub until: Lsn,
    #[serde(default)]
    pub until_session: Nonce,
    /// A time at which `until` was durable, in microseconds since 1970.
    #[serde(default)]
    pub time_us: u64,
    /// The size of the log up to `lsn`.
    pub log_bytes: u64,
    pub id: Nonce,
    pub entries: u64,
    /// Each object's size and checksum.
    pub objects: Vec<(u64, u32)>,
}

impl Snapshot {
    /// Where replay begins.
    pub fn start(&self) -> Position {
        Position { lsn: self.lsn, bytes: self.log_bytes, session: self.session.0 }
    }

    pub fn time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_micros(self.time_us)
    }
}

impl Catalog {
    pub fn is_of(&self, opening: &Opening) -> bool {
        self.owner.opening.as_ref() == Some(opening)
    }

    /// Oldest first.
    pub fn snapshots(&self) -> impl DoubleEndedIterator<Item = &Snapshot> {
        self.older.iter().chain(&self.snapshot)
    }

    /// The log may be trimmed up to this record.
    pub fn needs_records_after(&self) -> Lsn {
        self.snapshots().next().map_or(0, |oldest| oldest.lsn)
    }

    pub fn covered_bytes(&self) -> u64 {
        self.snapshot.as_ref().map_or(0, |newest| newest.log_bytes)
    }

    pub fn object_count(&self) -> usize {
        self.snapshots().map(|snapshot| snapshot.objects.len()).sum()
    }

    /// Does nothing if the newest snapshot reaches as far.
    pub fn add(&mut self, snapshot: &Snapshot) {
        if self.snapshot.as_ref().is_none_or(|newest| newest.lsn < snapshot.lsn) {
            self.older.push(self.snapshot.replace(snapshot.clone()).unwrap_or_default());
        }
    }

    /// Keeps the last snapshot from before the retained time, and an even spread of those after it.
    pub fn expire(&mut self, now: SystemTime) {
        let retain = Duration::from_millis(self.retain_ms);
        let is_old = |it: &&Snapshot| retain.is_zero() || now.duration_since(it.time()).is_ok_and(|age| age >= retain);
        let expired = self.snapshots().skip(1).take_while(is_old).count();
        self.older.drain(..expired);
        while self.older.len() > OLDER_MAX || self.object_count() > OBJECTS_MAX {
            let times: Vec<_> = self.snapshots().map(|snapshot| snapshot.time_us).collect();
            let gap_without = |&index: &usize| times[index + 1].saturating_sub(times[index - 1]);
            let Some(index) = (1..self.older.len()).min_by_key(gap_without) else { return };
            self.older.remove(index);
        }
    }
}

impl Document for Catalog {
    const KIND: &'static str = "kv-catalog";
    const VERSION: u8 = 2;

    fn is_consistent(&self) -> bool {
        let is_sound = |it: &Snapshot| it.lsn <= it.until && it.until.max(it.log_bytes).max(it.time_us) < 1 << 62;
        let openings = self.owner.opening.as_ref().map_or(0, |opening| opening.count);
        let is_in_order =
            self.snapshots().is_sorted_by_key(|it| it.lsn) && (self.older.is_empty() || self.snapshot.is_some());
        self.revision.max(openings) < 1 << 62 && is_in_order && self.snapshots().all(is_sound)
    }

    fn revise(&mut self) {
        self.revision += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A snapshot at each of these seconds, whose LSN is that second too. Returns the LSNs of those that are left.
    fn kept(retain_seconds: u64, seconds: impl IntoIterator<Item = u64>) -> Vec<Lsn> {
        let mut catalog = Catalog { retain_ms: retain_seconds * 1000, ..Catalog::default() };
        for lsn in seconds {
            let snapshot = Snapshot { lsn, until: lsn, time_us: lsn * 1_000_000, ..Snapshot::default() };
            catalog.add(&snapshot);
            catalog.expire(snapshot.time());
            assert!(catalog.is_consistent());
            assert!(catalog.needs_records_after() <= lsn.saturating_sub(retain_seconds), "{catalog:?}");
        }
        catalog.snapshots().map(|snapshot| snapshot.lsn).collect()
    }

    #[test]
    fn the_last_snapshot_from_before_the_retained_time_stays() {
        assert_eq!(kept(0, [10, 20, 30]), [30]);
        assert_eq!(kept(25, [10, 20, 30]), [0, 10, 20, 30]);
        assert_eq!(kept(15, [10, 20, 30]), [10, 20, 30]);
        assert_eq!(kept(10, [10, 20, 30]), [20, 30]);
    }

    #[test]
    fn many_snapshots_are_thinned_out_evenly() {
        let kept = kept(1000, 1..=5000);
        assert_eq!(kept.len(), OLDER_MAX + 1);
        assert!(kept.windows(2).all(|pair| pair[1] - pair[0] <= 200), "{kept:?}");
    }
}
