//! The document that names a log's server, its timelines and its backups.

use std::ops::Range;

use btrlog::{Document, Lsn, Nonce};
use serde::{Deserialize, Serialize};

use super::Folder;
use crate::history::History;
use crate::{Position, Time};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Catalog {
    pub(crate) revision: u64,
    pub system: System,
    /// The `synchronous_standby_names` of a restored server: the last bridge's name. Version 1 may have others too.
    pub(crate) standby_names: String,
    /// The last bridge's slot, if that is not named after it.
    pub(crate) slot: Option<String>,
    /// In the order of their ids, which is that of their records in the log. Never empty.
    pub timelines: Vec<Timeline>,
    /// In the order of `Backup::order`.
    pub backups: Vec<Backup>,
    /// Backups of format 1 that start earlier are being deleted.
    pub(crate) kept_from: Option<(u32, Position)>,
    /// The last restore or promotion, until its server has been streamed.
    pub reservation: Option<Reservation>,
    /// The backups and restores that are running.
    #[serde(default)]
    pub pins: Vec<Pin>,
    /// No new backup relies on a pack with a lower serial, since one of those was found damaged.
    #[serde(default)]
    pub(crate) trusted_from: u64,
}

/// What `initdb` has fixed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct System {
    /// The system identifier, in decimal as the server gives it.
    pub id: String,
    pub major_version: u32,
    pub segment_size: u64,
    pub page_size: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timeline {
    pub id: u32,
    pub(crate) history: History,
    /// The log has its WAL from here. That is its fork, but for the first timeline the start of a segment.
    pub start: Position,
    /// Set when the next timeline is added.
    pub end: Option<Position>,
    /// The record with `start` is this one or a later one.
    pub(crate) first_lsn: Lsn,
    /// When a bridge first streamed it. Its server has opened before that.
    pub started_at: Time,
    /// When the restore that began it fenced its predecessor.
    pub(crate) fenced_at: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backup {
    pub id: Nonce,
    /// The timeline of its end. A standby's backup may start on an ancestor.
    pub timeline: u32,
    /// It is consistent once the WAL from `start` to `end` has been replayed.
    pub start: Position,
    pub end: Position,
    pub finished_at: Time,
    /// The size of its files before compression.
    pub size: u64,
    pub(crate) tars: Vec<Tar>,
    /// `None` in format 1, which has the tar files themselves.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) content: Option<Content>,
}

/// Where a backup's lists are, and how it came about.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Content {
    pub folder: Folder,
    /// Each of its chunks is in its own folder, or is one of this backup's.
    pub base: Option<Nonce>,
    /// The serial of the full backup that its bases go back to, or its own.
    pub(crate) origin: u64,
    pub file_parts: u32,
    pub need_parts: u32,
    pub uploaded: u64,
    pub is_from_standby: bool,
}

/// What a prune must leave to a backup or a restore that is running.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pin {
    pub id: Nonce,
    pub expires_at: Time,
    /// The backup that is being restored, or the base of the one that is being taken.
    pub backup: Option<Nonce>,
    pub(crate) upload: Option<Upload>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Upload {
    pub folder: Folder,
    /// The backup's first timeline and its start, once the server has said them.
    pub start: Option<(u32, Position)>,
}

/// The files of the data directory, or of a tablespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tar {
    /// The tablespace's OID and its path on the old server. `None` stands for the data directory.
    pub tablespace: Option<(u32, String)>,
    /// It is 0 except in format 1.
    pub objects: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reservation {
    pub id: Nonce,
    /// The timeline that the new server will start.
    pub timeline: u32,
    /// A promotion has none.
    pub backup: Option<Nonce>,
    /// Known once the old primary is fenced. Only a server that forks just there may leave WAL behind.
    pub branch: Option<Branch>,
}

/// Where a restored server leaves the log's WAL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Branch {
    pub parent: u32,
    pub fork: Position,
    pub fenced_at: Time,
}

impl System {
    pub fn is_supported(&self) -> bool {
        let is_size = |size: u64, least, most| size.is_power_of_two() && (least..=most).contains(&size);
        is_size(self.segment_size, 1 << 20, 1 << 30) && is_size(self.page_size, 1 << 10, 1 << 16)
    }
}

impl Document for Catalog {
    const KIND: &'static str = "pg-catalog";
    const VERSION: u8 = 2;

    fn is_consistent(&self) -> bool {
        let follows = |one: &Timeline, next: &Timeline| {
            one.id < next.id && one.first_lsn <= next.first_lsn && one.end.is_some_and(|end| one.start <= end)
        };
        let is_sound = |it: &Backup| it.start < it.end && it.tars.iter().all(|tar| tar.objects < 1 << 32);
        self.revision < 1 << 62
            && self.system.is_supported()
            && self.timelines.last().is_some_and(|last| last.end.is_none() && last.first_lsn < 1 << 62)
            && self.timelines.is_sorted_by(follows)
            && self.timelines.iter().all(|it| it.history.fits(it.id) && it.first_lsn > 0)
            && self.backups.is_sorted_by_key(Backup::order)
            && self.backups.iter().all(is_sound)
    }

    fn revise(&mut self) {
        self.revision += 1;
    }
}

impl Pin {
    pub fn is_of_backup(&self) -> bool {
        self.upload.is_some()
    }
}

impl Backup {
    /// What it has added to the store. Format 1 does not say.
    pub fn uploaded(&self) -> Option<u64> {
        self.content.as_ref().map(|content| content.uploaded)
    }

    pub fn is_from_standby(&self) -> bool {
        self.content.as_ref().is_some_and(|content| content.is_from_standby)
    }

    /// Backups sort by the place of their WAL in the log.
    pub(crate) fn order(&self) -> (u32, Position) {
        (self.timeline, self.start)
    }
}

impl Catalog {
    /// The timeline that the log's last records belong to.
    pub fn current(&self) -> &Timeline {
        self.timelines.last().expect("a catalog has a timeline")
    }

    pub(crate) fn timeline(&self, id: u32) -> Option<&Timeline> {
        self.timelines.iter().find(|timeline| timeline.id == id)
    }

    /// The content of a timeline's history file. A server takes the first number that has none. So it gets a blank
    /// one for each up to `last` that it must skip.
    pub(crate) fn history_file(&self, id: u32, last: u32) -> Option<String> {
        let current = self.current();
        match self.timeline(id) {
            _ if id <= 1 => None,
            Some(known) => Some(known.history.clone().into()),
            None if current.history.lineage(current.id).iter().any(|span| span.timeline == id) => {
                Some(current.history.of_ancestor(id).into())
            }
            None => (id <= last.max(current.id)).then(|| "# Its WAL is not kept.\n".into()),
        }
    }

    /// Of those that lead to the log's end.
    pub(crate) fn newest_backup(&self) -> Option<&Backup> {
        self.backups.iter().rfind(|backup| self.leads_to(backup, self.current()))
    }

    /// The timelines whose records hold `range` as a server on `timeline` saw it. `None` if a part is not kept.
    pub(crate) fn pieces(
        &self,
        timeline: &Timeline,
        range: Range<Position>,
    ) -> Option<Vec<(&Timeline, Range<Position>)>> {
        let mut pieces = Vec::new();
        let mut end = range.end;
        for span in timeline.history.lineage(timeline.id).iter().rev() {
            if end <= range.start || end <= span.range.start {
                continue;
            }
            let owner = self.timeline(span.timeline)?;
            // The first timeline's first segment repeats its ancestors' bytes.
            let start = range.start.max(owner.start);
            if start > range.start.max(span.range.start) || owner.end.is_some_and(|own| own < end) {
                return None;
            }
            pieces.push((owner, start..end));
            end = start;
        }
        pieces.reverse();
        Some(pieces)
    }

    /// The first timeline and position that a recovery from `start` on that timeline reads. `None` if it is not kept.
    pub(crate) fn first_needed(&self, (timeline, start): (u32, Position)) -> Option<(u32, Position)> {
        // Recovery reads whole segments, and the first one may begin on an ancestor.
        let pieces = self.pieces(self.timeline(timeline)?, start.floor(self.system.segment_size)..start + 1)?;
        pieces.first().map(|(owner, range)| (owner.id, range.start))
    }

    /// Whether recovery can start from `backup` and follow `timeline`.
    pub fn leads_to(&self, backup: &Backup, timeline: &Timeline) -> bool {
        let lineage = timeline.history.lineage(timeline.id);
        lineage.iter().any(|span| span.timeline == backup.timeline && backup.end <= span.range.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOLDEN: &str = include_str!("catalog.golden");

    #[test]
    fn golden_bytes() {
        let catalog = Catalog::decode("catalog", GOLDEN.as_bytes()).unwrap();
        assert_eq!(catalog.encode(), GOLDEN.as_bytes());
        let old = Catalog::decode("catalog", include_bytes!("catalog-1.golden")).unwrap();
        assert_eq!((&old.backups[..], old.timelines.len()), (&catalog.backups[..1], 3));
        assert_eq!(old.reservation.map(|it| (it.timeline, it.branch)), Some((6, None)));
        assert_eq!((catalog.system.segment_size, catalog.current().id, catalog.backups[0].size), (1 << 20, 5, 99));
    }

    /// Timelines 3 and 5 both left 2, which is the first to be kept, in its first segment.
    #[test]
    fn a_range_is_pieced_together_along_the_lineage() {
        let catalog = Catalog::decode("catalog", GOLDEN.as_bytes()).unwrap();
        let pieces = |id, start, end| {
            let pieces = catalog.pieces(catalog.timeline(id).unwrap(), Position(start)..Position(end))?;
            Some(pieces.iter().map(|(owner, range)| (owner.id, range.start.0)).collect::<Vec<_>>())
        };
        assert_eq!(pieces(3, 0x100000, 0x100900), Some(vec![(2, 0x100000), (3, 0x100800)]));
        assert_eq!(pieces(5, 0x100000, 0x100900), Some(vec![(2, 0x100000), (5, 0x100400)]));
        assert_eq!(pieces(5, 0x100000, 0x100400), Some(vec![(2, 0x100000)]));
        assert_eq!(pieces(5, 0x100500, 0x100500), Some(vec![]));
        assert_eq!(pieces(5, 0xfffff, 0x100400), None);
        assert_eq!(pieces(2, 0x100000, 0x100801), None);

        let leads_to = |id| catalog.leads_to(&catalog.backups[0], catalog.timeline(id).unwrap());
        assert_eq!([2, 3, 5].map(leads_to), [true, true, false]);
    }
}
