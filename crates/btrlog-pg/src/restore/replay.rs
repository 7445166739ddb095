//! Going through the WAL as recovery will, to check it, and to learn where to stop and which tablespaces it makes.

use std::ops::Range;

use btrlog::ErrorKind;

use super::plan::{Plan, Target};
use crate::archive::{Archive, Catalog, Meaning, NewTablespace, Walker};
use crate::{Position, Result};
use std::collections::BTreeMap;

/// This bounds the memory for the tablespaces that have been created since the backup.
const TABLESPACES_MAX: usize = 100_000;

pub struct Replay<'a> {
    archive: &'a Archive,
    plan: &'a Plan,
    walker: Walker,
    progress: Progress,
}

struct Progress {
    target: Target,
    backup: Range<Position>,
    /// The last record that the server is to have.
    last: Option<Range<Position>>,
    has_passed_target: bool,
    tablespaces: Vec<(Position, NewTablespace)>,
    /// Where the WAL drops each tablespace, by OID.
    drops: BTreeMap<u32, Position>,
}

/// Recovery always has a target: without one, PostgreSQL takes any WAL that it cannot read as the end, and opens.
#[derive(Debug)]
pub struct Stop {
    pub last: Range<Position>,
    /// Whether that is the timeline's last whole record.
    pub is_end: bool,
    /// The timeline that `last` belongs to, which may be an ancestor of the plan's.
    pub timeline: u32,
    /// The tablespaces that the replay creates, each with the position of its record.
    pub tablespaces: Vec<(Position, NewTablespace)>,
    /// Where it drops each, by OID.
    pub drops: BTreeMap<u32, Position>,
}

impl Progress {
    fn take(&mut self, record: Range<Position>, meaning: Meaning) {
        let is_wanted = match (self.target, &meaning) {
            _ if self.has_passed_target => return,
            (Target::End, _) => true,
            (Target::Position(position), _) => record.start < position,
            (Target::Time(target), Meaning::Transaction(time)) => *time <= target,
            // What follows the last commit has no time, and may be the work of a later DROP DATABASE.
            (Target::Time(_), _) => record.start < self.backup.end,
        };
        self.has_passed_target =
            !is_wanted && matches!((self.target, &meaning), (Target::Position(_), _) | (_, Meaning::Transaction(_)));
        match meaning {
            _ if record.start < self.backup.start => {}
            Meaning::Tablespace(tablespace) => self.tablespaces.push((record.start, tablespace)),
            Meaning::DroppedTablespace(oid) => _ = self.drops.insert(oid, record.start),
            _ => {}
        }
        if is_wanted {
            self.last = Some(record);
        }
    }
}

impl<'a> Replay<'a> {
    pub fn new(archive: &'a Archive, catalog: &Catalog, plan: &'a Plan, target: Target) -> Replay<'a> {
        let backup = plan.backup.start..plan.backup.end;
        let walker = Walker::new(&catalog.system, backup.start.floor(catalog.system.segment_size));
        let progress = Progress {
            target,
            backup,
            last: None,
            has_passed_target: false,
            tablespaces: Default::default(),
            drops: BTreeMap::new(),
        };
        Replay { archive, plan, walker, progress }
    }

    /// Goes on to the target, or over all that was acknowledged before this call.
    pub fn advance(&mut self, catalog: &Catalog) -> Result<Stop> {
        let timeline = &self.plan.timeline;
        // A target in what the store has needs no node.
        let known = self.archive.end_of(timeline)?;
        self.walk(catalog, known.position)?;
        if !known.is_certain && !self.progress.has_passed_target {
            self.walk(catalog, self.archive.settled_end_of(timeline)?)?;
        }
        self.stop()
    }

    fn walk(&mut self, catalog: &Catalog, end: Position) -> Result<()> {
        let Replay { archive, plan, walker, progress } = self;
        if progress.has_passed_target || end <= walker.position() {
            return Ok(());
        }
        archive.read_while(catalog, &plan.timeline, walker.position()..end, |bytes| {
            let fed = walker.feed(bytes, |record, meaning| progress.take(record, meaning));
            if progress.tablespaces.len() > TABLESPACES_MAX {
                let problem = format!("it makes over {TABLESPACES_MAX} tablespaces: restore from a later backup");
                return Err(archive.refuse(ErrorKind::Invalid, problem));
            }
            if progress.has_passed_target { Ok(false) } else { fed.map(|()| true) }
        })
    }

    fn stop(&self) -> Result<Stop> {
        let (Progress { target, has_passed_target, .. }, Plan { backup, timeline }) = (&self.progress, self.plan);
        let Some(last) = self.progress.last.clone().filter(|last| last.end >= backup.end) else {
            let (kind, problem) = match has_passed_target {
                true => (ErrorKind::NotFound, "by the server's clock, the target lies before the end of"),
                false => (ErrorKind::Corrupt, "it ends before the end of"),
            };
            let problem = format!("{problem} backup {}: choose an earlier one with --backup", backup.id);
            return Err(self.archive.refuse(kind, problem));
        };
        if !has_passed_target && matches!(target, Target::Position(position) if *position > last.end) {
            let problem = format!("timeline {} ends at {}, before the target: check it", timeline.id, last.end);
            return Err(self.archive.refuse(ErrorKind::NotFound, problem));
        }
        let lineage = timeline.history.lineage(timeline.id);
        Ok(Stop {
            is_end: !has_passed_target && self.walker.last() == Some(&last),
            timeline: lineage
                .iter()
                .find(|span| span.range.contains(&last.start))
                .expect("spans leave no gap")
                .timeline,
            tablespaces: self.progress.tablespaces.iter().filter(|it| it.0 < last.end).cloned().collect(),
            drops: self.progress.drops.clone(),
            last,
        })
    }
}
