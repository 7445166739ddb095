//! Which backup a restore starts from, which timeline it follows, and where it stops.

use btrlog::ErrorKind;
use btrlog_proto::Nonce;

use super::Restore;
use crate::archive::{Archive, Backup, Catalog, Findings, Timeline};
use crate::{Position, Result, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    End,
    /// With the transactions that committed up to then.
    Time(Time),
    /// With the WAL records that start before it.
    Position(Position),
}

/// Recovery always has a target: without one, PostgreSQL takes any WAL that it cannot read as the end, and opens.
#[derive(Clone, Copy, Debug)]
pub enum Stop {
    /// The record that starts here, which is the last.
    After(Position),
    Before(Position),
    Time(Time),
}

#[derive(Debug)]
pub struct Course {
    pub backup: Backup,
    pub timeline: Timeline,
}

impl Course {
    /// `chosen` is the backup of an earlier call.
    pub fn choose(archive: &Archive, catalog: &Catalog, restore: &Restore, chosen: Option<Nonce>) -> Result<Course> {
        let missing = |problem: String| archive.refuse(ErrorKind::NotFound, format!("{problem}: see `btrlog pg info`"));
        let timeline = match (restore.timeline, restore.target) {
            (Some(id), _) => catalog.timeline(id).ok_or_else(|| missing(format!("it has no timeline {id}")))?,
            // The server's state at that time, even if a later restore has gone back beyond it.
            (None, Target::Time(time)) => {
                catalog.timelines.iter().rfind(|it| it.started_at <= time).unwrap_or(&catalog.timelines[0])
            }
            (None, _) => catalog.current(),
        };
        let wanted = chosen.map(|id| id.to_string()).or_else(|| restore.backup.clone());
        let is_wanted =
            |backup: &&Backup| wanted.as_ref().is_none_or(|id| id.eq_ignore_ascii_case(&backup.id.to_string()));
        let is_before_target = |backup: &Backup| match restore.target {
            Target::End => true,
            Target::Time(time) => backup.finished_at <= time,
            Target::Position(position) => backup.end <= position,
        };
        let candidates = catalog.backups.iter().filter(is_wanted);
        match candidates.clone().rfind(|backup| catalog.leads_to(backup, timeline) && is_before_target(backup)) {
            Some(backup) => Ok(Course { backup: backup.clone(), timeline: timeline.clone() }),
            None => Err(missing(match (candidates.count(), wanted) {
                (0, None) => "it has no base backup, which `btrlog pg backup` takes".into(),
                (0, Some(id)) => format!("it has no backup {id:?}"),
                (_, None) => format!("no backup of timeline {} ends before the target", timeline.id),
                (_, Some(id)) => format!("backup {id} does not end before the target on timeline {}", timeline.id),
            })),
        }
    }

    /// Also returns the end of the timeline's last whole record.
    pub fn stop(&self, archive: &Archive, catalog: &Catalog, target: Target) -> Result<(Stop, Position)> {
        let (timeline, backup) = (&self.timeline, &self.backup);
        let end = archive.settled_end_of(timeline)?;
        let wal = backup.start..end.position;
        let is_timed = matches!(target, Target::Time(_));
        let enough = |found: &Findings| found.last.is_some() && (found.latest.is_some() || !is_timed);
        let Findings { last, latest } = archive.examine(catalog, timeline, wal, enough)?;
        let last = last.filter(|last| last.end >= backup.end);
        match (target, last) {
            (Target::Position(position), Some(last)) if position <= last.start => {
                Ok((Stop::Before(position), last.end))
            }
            // PostgreSQL stops at the first commit after the time, and fails if there is none.
            (Target::Time(time), Some(last)) if latest > Some(time) => Ok((Stop::Time(time), last.end)),
            _ if !end.is_certain => {
                let problem = "its last commits cannot be read now: run `btrlog status`, and try again";
                Err(archive.refuse(ErrorKind::Unavailable, problem))
            }
            (_, None) => {
                let problem = format!("it ends before backup {} does: choose an earlier one with --backup", backup.id);
                Err(archive.refuse(ErrorKind::Corrupt, problem))
            }
            (Target::Position(position), Some(last)) if position > last.end => {
                let problem = format!("timeline {} ends at {}, before the target: check it", timeline.id, last.end);
                Err(archive.refuse(ErrorKind::NotFound, problem))
            }
            (_, Some(last)) => Ok((Stop::After(last.start), last.end)),
        }
    }
}
