//! Which backup a restore starts from, and which timeline it follows.

use btrlog::ErrorKind;

use super::Restore;
use crate::archive::{Archive, Backup, Catalog, Meaning, Timeline, Walker};
use crate::{Error, Position, Result, Time};

/// A timeline's first records are small, and one of them says when it began.
const OPENING_SIZE: u64 = 4096;
const SECOND_MICROS: i64 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    End,
    /// With the transactions that committed up to then.
    Time(Time),
    /// With the WAL records that start before it.
    Position(Position),
}

#[derive(Debug)]
pub struct Plan {
    pub backup: Backup,
    pub timeline: Timeline,
}

impl Plan {
    pub fn choose(archive: &Archive, catalog: &Catalog, restore: &Restore) -> Result<Plan> {
        let now = Time::now();
        if let Target::Time(time) = restore.target
            && time > now
        {
            let advice = "check its date and offset, or leave it out to restore all";
            return Err(Error::invalid(format!("the target {time} lies in the future, since it is {now}: {advice}")));
        }
        let missing = |problem: String| archive.refuse(ErrorKind::NotFound, format!("{problem}: see `btrlog pg info`"));
        let timeline = match (restore.timeline, restore.target) {
            (Some(id), _) => catalog.timeline(id).ok_or_else(|| missing(format!("it has no timeline {id}")))?,
            // The server's state at that time, even if a later restore has gone back beyond it.
            (None, Target::Time(time)) => in_use_at(archive, catalog, time)?,
            (None, _) => catalog.current(),
        };
        let wanted = restore.backup.as_ref();
        let is_wanted = |backup: &&Backup| wanted.is_none_or(|id| id.eq_ignore_ascii_case(&backup.id.to_string()));
        let is_before_target = |backup: &Backup| match restore.target {
            Target::End => true,
            Target::Time(time) => backup.finished_at <= time,
            Target::Position(position) => backup.end <= position,
        };
        let candidates = catalog.backups.iter().filter(is_wanted);
        match candidates.clone().rfind(|backup| catalog.leads_to(backup, timeline) && is_before_target(backup)) {
            Some(backup) => Ok(Plan { backup: backup.clone(), timeline: timeline.clone() }),
            None => Err(missing(match (candidates.count(), wanted) {
                (0, None) => "it has no base backup, which `btrlog pg backup` takes".into(),
                (0, Some(id)) => format!("it has no backup {id:?}"),
                (_, None) => format!("no backup of timeline {} ends before the target", timeline.id),
                (_, Some(id)) => format!("backup {id} does not end before the target on timeline {}", timeline.id),
            })),
        }
    }
}

fn in_use_at<'a>(archive: &Archive, catalog: &'a Catalog, time: Time) -> Result<&'a Timeline> {
    for timeline in catalog.timelines[1..].iter().rev() {
        if opened_at(archive, catalog, timeline)? <= time {
            return Ok(timeline);
        }
    }
    Ok(&catalog.timelines[0])
}

/// When its server began to take commits, by that server's clock. Its bridge may have come much later.
fn opened_at(archive: &Archive, catalog: &Catalog, timeline: &Timeline) -> Result<Time> {
    let end = archive.end_of(timeline)?.position.min(timeline.start + OPENING_SIZE);
    let mut walker = Walker::new(&catalog.system, timeline.start);
    let mut first = None;
    walker.feed(&archive.read_all(catalog, timeline, timeline.start..end)?, |_, meaning| {
        if let Meaning::Opening(time) | Meaning::Transaction(time) = meaning {
            first.get_or_insert(time);
        }
    })?;
    // A checkpoint has only the second, within which the old primary may still have been running.
    let refine =
        |time: Time| timeline.fenced_at.filter(|at| (0..SECOND_MICROS).contains(&(at.0 - time.0))).unwrap_or(time);
    Ok(first.map_or(timeline.started_at, refine))
}
