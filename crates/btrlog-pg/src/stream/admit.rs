//! Whether a server continues the log, and from where.

use std::fmt::Display;

use btrlog::ErrorKind;

use super::compare::compare_wal;
use crate::archive::{Archive, Catalog, Timeline};
use crate::history::Span;
use crate::server::{Identity, Server};
use crate::{Error, Position, Result};

#[derive(Debug)]
pub struct Plan {
    pub catalog: Catalog,
    pub identity: Identity,
    /// The timeline to stream next, which may be an ancestor of the server's.
    pub span: Span,
    pub start: Position,
}

pub fn gap(archive: &Archive, position: Position) -> Error {
    let problem = format!(
        "it ends at {position}, and the server has removed the WAL that follows. Stream to a new log with --take-slot, \
         and take a new backup. This one has every commit that waited for it"
    );
    archive.refuse(ErrorKind::Corrupt, problem)
}

fn diverged(archive: &Archive, how: impl Display) -> Error {
    let advice = "check --source. If it is to go on as a server of its own, stream it to a new log with --take-slot";
    archive.refuse(ErrorKind::Conflict, format!("the server has diverged from it ({how}): {advice}"))
}

/// Refuses a server of another `initdb`, and a copy.
pub fn check_origin(archive: &Archive, catalog: &Catalog, identity: &Identity) -> Result<()> {
    if catalog.system != identity.system {
        let (own, other) = (&catalog.system.id, &identity.system.id);
        let problem = format!("it belongs to system {own}, and this server is system {other}: use another log");
        return Err(archive.refuse(ErrorKind::Conflict, problem));
    }
    if identity.cluster_name == archive.name_of_copies() {
        return Err(
            archive.refuse(ErrorKind::Conflict, "the server is a copy, from `restore --copy`: give it a new log")
        );
    }
    Ok(())
}

/// Also refuses a primary that a restore or a promotion has replaced.
pub fn check_system(archive: &Archive, catalog: &Catalog, identity: &Identity) -> Result<()> {
    check_origin(archive, catalog, identity)?;
    let newest = catalog.reservation.as_ref().map_or(catalog.current().id, |reservation| reservation.timeline);
    if identity.timeline < newest {
        let own = identity.timeline;
        let problem =
            format!("timeline {newest} has replaced this server, which is on timeline {own}: stop the server");
        return Err(archive.refuse(ErrorKind::Fenced, problem));
    }
    Ok(())
}

/// `None` if the log has had no server yet.
pub fn admit(archive: &Archive, server: &mut Server) -> Result<Option<Plan>> {
    // Read first, since a bridge stores the catalog before it appends.
    let info = archive.log.info()?;
    let Some(catalog) = archive.load()? else {
        return match info.committed_lsn > 0 || info.open && info.term == 0 {
            true => Err(archive.refuse(ErrorKind::Conflict, "it has other records or a writer: use a new log")),
            false => Ok(None),
        };
    };
    let current = catalog.current();
    let end = archive.end_of(current)?.position;
    // Asked after the log, so that the rightful server cannot seem to be behind.
    let identity = server.identify()?;
    check_system(archive, &catalog, &identity)?;

    let lineage = identity.history.lineage(identity.timeline);
    let shared = lineage.iter().rposition(|span| span.timeline <= current.id);
    let Some((index, parent)) = shared.and_then(|index| Some((index, catalog.timeline(lineage[index].timeline)?)))
    else {
        return Err(diverged(archive, "it descends from no timeline of the log"));
    };
    if parent.history.lineage(parent.id) != identity.history.of_ancestor(parent.id).lineage(parent.id) {
        return Err(diverged(archive, format_args!("its timeline {} is another one", parent.id)));
    }
    let fork = lineage[index].range.end;
    let parent_end = parent.end.unwrap_or(end);
    if parent.id == identity.timeline && identity.position < end {
        return Err(diverged(archive, format_args!("it ends at {}, and the log at {end}", identity.position)));
    }
    let common = parent.start..fork.min(parent_end);
    if common.end < common.start {
        return Err(diverged(archive, format_args!("it left timeline {} before the log begins", parent.id)));
    }
    let resumes = parent.id == current.id && end < fork;
    if !resumes {
        let child = lineage[index + 1].timeline;
        let reserved = catalog.reservation.as_ref().filter(|it| it.timeline == child).and_then(|it| it.branch);
        let is_restored = reserved.is_some_and(|branch| (branch.parent, branch.fork) == (parent.id, fork));
        if fork > parent_end || !is_restored && loses_records(archive, &catalog, parent, fork, end)? {
            let how = format!("it left timeline {} at {fork}, and so lacks WAL that the log has", parent.id);
            return Err(diverged(archive, how));
        }
    }
    if !compare_wal(archive, &catalog, server, parent, common.clone(), fork.min(identity.position))? {
        return Err(diverged(archive, format_args!("its WAL before {} is different", common.end)));
    }
    let span = lineage[if resumes { index } else { index + 1 }].clone();
    let start = if resumes { end } else { span.range.start };
    Ok(Some(Plan { catalog, identity, span, start }))
}

/// Whether leaving `parent` at `fork` drops a whole record. A part of one was never acknowledged.
fn loses_records(
    archive: &Archive,
    catalog: &Catalog,
    parent: &Timeline,
    fork: Position,
    end: Position,
) -> Result<bool> {
    let current = catalog.current();
    let lineage = current.history.lineage(current.id);
    let Some(shared) = lineage.iter().find(|span| span.timeline == parent.id) else { return Ok(true) };
    let parting = fork.min(shared.range.end);
    if parting >= end {
        return Ok(false);
    }
    let tail = archive.examine(catalog, current, parting..end, |tail| tail.walker.last().is_some())?;
    Ok(tail.walker.last().is_some_and(|last| last.end > parting))
}
