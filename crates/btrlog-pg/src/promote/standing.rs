//! How a standby's WAL stands to the log's.

use std::fmt::Display;

use btrlog::ErrorKind;

use crate::archive::{Archive, Catalog};
use crate::server::{Identity, Server};
use crate::stream::{check_origin, compare_wal};
use crate::{Error, Position, Result};

/// A standby that has, or can get, every record of the log.
#[derive(Debug)]
pub struct Standing {
    pub catalog: Catalog,
    pub identity: Identity,
    /// How far the log reaches.
    pub end: Position,
    /// The end of the log's last whole record.
    pub goal: Position,
    /// The last timeline that both have, and where they part on it.
    shared: (u32, Position),
}

fn diverged(archive: &Archive, how: impl Display) -> Error {
    let advice = "promote another standby, or run `btrlog pg restore`";
    archive.refuse(ErrorKind::Conflict, format!("the standby has diverged from it ({how}): {advice}"))
}

impl Standing {
    /// Unless it `settles`, it makes do with the end that is known without waiting for the nodes.
    pub fn of(archive: &Archive, server: &mut Server, settles: bool) -> Result<Standing> {
        // Asked before the log, so that a standby which is only as far as that cannot seem to be ahead.
        let replayed: Position = server.value("pg_last_wal_replay_lsn()")?;
        let identity = server.identify()?;
        let catalog = archive.catalog()?;
        check_origin(archive, &catalog, &identity)?;
        let (current, oldest) = (catalog.current(), &catalog.timelines[0]);
        let end = if settles { archive.settled_end_of(current)? } else { archive.end_of(current)?.position };
        let goal = match identity.timeline == current.id && replayed == end {
            true => end,
            false => {
                let tail = archive.examine(&catalog, current, oldest.start..end, |it| it.walker.last().is_some())?;
                tail.walker.last().map_or(oldest.start, |record| record.end)
            }
        };

        let (ours, theirs) = (current.history.lineage(current.id), identity.history.lineage(identity.timeline));
        let pairs = ours.iter().zip(&theirs);
        let pairs = pairs.take_while(|(a, b)| (a.timeline, a.range.start) == (b.timeline, b.range.start));
        let Some((own, other)) = pairs.last() else { return Err(diverged(archive, "they share no timeline")) };
        let parting = own.range.end.min(other.range.end);
        // A timeline that the log has left behind takes no more WAL.
        if replayed > parting && (goal > parting || own.timeline != current.id) {
            let how = format!("they part at {parting} on timeline {}, so it lacks commits", own.timeline);
            return Err(diverged(archive, how));
        }
        let start = replayed.floor(catalog.system.segment_size);
        if replayed < goal && catalog.pieces(current, start..goal).is_none() {
            let problem = format!("the standby is at {replayed}, and the log keeps only the WAL from {}", oldest.start);
            return Err(archive.refuse(ErrorKind::Trimmed, format!("{problem}: run `btrlog pg restore`")));
        }
        Ok(Standing { shared: (own.timeline, parting), catalog, identity, end, goal })
    }

    /// Whether it has WAL that never reached the log.
    pub fn is_ahead(&self) -> bool {
        self.identity.timeline != self.shared.0 || self.identity.position > self.end
    }

    /// For one that is ahead, the timeline and position of the first WAL that its bridge will ask it for.
    pub fn sequel(&self) -> (u32, Position) {
        let start = self.shared.1.min(self.end);
        let mut lineage = self.identity.history.lineage(self.identity.timeline).into_iter();
        (lineage.find(|span| span.range.contains(&start)).expect("spans leave no gap").timeline, start)
    }

    /// Without that WAL, it could be promoted but never get a commit.
    pub fn check_sequel(&self, archive: &Archive, server: &mut Server) -> Result<()> {
        let (timeline, start) = self.sequel();
        if self.is_ahead() && start < self.identity.position && server.sample(timeline, start..start + 1)?.is_none() {
            return Err(diverged(archive, format_args!("it is ahead, and has removed the WAL that follows {start}")));
        }
        Ok(())
    }

    /// A standby of a copy of the server has the same id and timelines.
    pub fn compare(&self, archive: &Archive, server: &mut Server) -> Result<()> {
        let (id, parting) = self.shared;
        let Some(timeline) = self.catalog.timeline(id) else { return Ok(()) };
        let own_end = parting.min(self.identity.position);
        let common = timeline.start..own_end.min(timeline.end.unwrap_or(self.end)).max(timeline.start);
        match compare_wal(archive, &self.catalog, server, timeline, common.clone(), own_end)? {
            true => Ok(()),
            false => Err(diverged(archive, format_args!("its WAL before {} is different", common.end))),
        }
    }
}
