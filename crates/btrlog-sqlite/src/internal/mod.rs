//! For btrlog's own command and tests. Not part of the stable API.

mod restore;

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use btrlog::blocking::Log;
use btrlog::{ErrorKind, Lsn};
use btrlog_io::in_parallel;
pub use restore::{Point, Restored, copy, restore};

pub use crate::error::{Error, Result};
use crate::history::{Catalog, History, Snapshot};

#[derive(Clone, Debug)]
pub struct SnapshotInfo {
    pub position: Lsn,
    pub time: SystemTime,
    pub size: u64,
}

/// What a log's store keeps of its database.
#[derive(Clone, Debug)]
pub struct Past {
    /// The machine and the path of its file.
    pub primary: String,
    pub retain: Duration,
    /// Oldest first. Any point from the first on can be restored.
    pub snapshots: Vec<SnapshotInfo>,
}

pub fn past(log: &Log) -> Result<Past> {
    let catalog = History::of(log.clone())?.catalog()?;
    let info =
        |it: &Snapshot| SnapshotInfo { position: it.position.lsn, time: it.time(), size: it.position.state.size };
    Ok(Past {
        retain: catalog.retain(),
        snapshots: catalog.snapshots.iter().map(info).collect(),
        primary: catalog.primary.place,
    })
}

#[derive(Clone, Debug, Default)]
pub struct Verified {
    pub snapshots: u64,
    pub objects: u64,
    pub problems: Vec<String>,
}

/// Reads each snapshot, and checks that each commit follows from the last. `None` for any other kind of log.
pub fn verify(log: &Log) -> Result<Option<Verified>> {
    let (Ok(history), mut verified) = (History::of(log.clone()), Verified::default()) else { return Ok(None) };
    let mut note = |outcome: Result<()>, snapshot: Option<&Snapshot>| match outcome {
        // What has expired meanwhile is not missed.
        Err(_) if snapshot.is_some_and(|it| history.catalog().is_ok_and(|now| !now.snapshots.contains(it))) => Ok(()),
        Err(error) if matches!(error.kind, ErrorKind::Corrupt | ErrorKind::Trimmed | ErrorKind::NotFound) => {
            verified.problems.push(error.message);
            Ok(())
        }
        outcome => outcome,
    };
    let catalog = match history.find_catalog() {
        Ok(Some(catalog)) => catalog,
        Ok(None) if !log.info()?.holds.contains_key(crate::history::NAME) || log.info()?.committed_lsn == 0 => {
            return Ok(None);
        }
        Ok(None) => return note(Err(history.lost_catalog()), None).map(|()| Some(verified)),
        Err(error) => return note(Err(error), None).map(|()| Some(verified)),
    };
    let mut read = BTreeSet::new();
    for snapshot in &catalog.snapshots {
        let parts = history.parts(snapshot).or_else(|error| note(Err(error), Some(snapshot)).map(|()| Vec::new()))?;
        let unread = parts.iter().enumerate().filter(|(index, part)| read.insert(part.name(*index))).map(Ok);
        let download = |(index, part)| Ok(history.download(index, part).map(drop));
        in_parallel(unread, download, |outcome| note(outcome, Some(snapshot)), Error::no_thread)?;
    }
    note(check_commits(&history, &catalog), catalog.snapshots.first())?;
    let snapshots = catalog.snapshots.len() as u64;
    Ok(Some(Verified { snapshots, objects: snapshots + read.len() as u64, ..verified }))
}

fn check_commits(history: &History, catalog: &Catalog) -> Result<()> {
    let mut snapshots = catalog.snapshots[1..].iter().map(|snapshot| snapshot.position).peekable();
    let mut commits = history.commits(catalog.snapshots[0].position, None, &std::env::temp_dir());
    while let Some(commit) = commits.next_within(Duration::MAX)? {
        snapshots.next_if(|it| (it.lsn, it.state) == (commit.position.lsn, commit.position.state));
    }
    snapshots.next().map_or(Ok(()), |position| {
        let problem =
            format!("it lacks the commit at {}, of which it has a snapshot: run `btrlog repair`", position.lsn);
        Err(history.refuse(ErrorKind::Corrupt, problem))
    })
}
