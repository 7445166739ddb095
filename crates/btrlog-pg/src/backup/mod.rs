//! Taking a base backup.

mod attempt;
mod base;
mod files;
#[cfg(test)]
mod tests;
mod upload;

use std::ops::Range;
use std::time::{Duration, Instant};

use attempt::{Attempt, Stored};
use btrlog::ErrorKind;

use crate::archive::{Archive, Backup, Catalog};
use crate::server::{Identity, Server};
use crate::stream::check_system;
use crate::{Observer, Position, Result, Source};

/// This differs from the bridge's name, which would make the connection count as the synchronous standby.
const APPLICATION: &str = "btrlog backup";
/// How long a backup waits for the server to appear in the catalog, in case its bridge was started just before.
const BRIDGE_PATIENCE: Duration = Duration::from_secs(5);
/// This much of the end of a backup's WAL is compared with the log's. It holds the backup's checkpoint or, on a busy
/// server, commits, and either tells a server from its copy.
const SAMPLE_SIZE: u64 = 1 << 20;
const POLL_PERIOD: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub struct BackupOptions {
    /// Relies on no earlier backup's chunks.
    pub is_full: bool,
    pub is_checkpoint_fast: bool,
    /// How many KiB a second the server may read.
    pub rate_max: Option<u32>,
    /// How long the WAL that the backup needs may stall on its way to the log.
    pub timeout: Duration,
}

/// The backup enters the catalog once the log has all the WAL that it needs.
pub fn back_up(archive: &Archive, source: &Source, options: BackupOptions, observe: Observer<'_>) -> Result<Backup> {
    let (mut server, ()) = Server::connect(source, APPLICATION, "", observe, |server| {
        await_timeline(archive, &server.identify()?, server.is_standby, options.timeout.min(BRIDGE_PATIENCE))
    })?;
    let attempt = Attempt::begin(archive, options.is_full, server.is_standby)?;
    let stored = copy(archive, &attempt, &mut server, options, observe);
    server.relay_warnings(observe);
    match stored {
        Ok(stored) => attempt.publish(stored),
        Err(error) => {
            attempt.discard();
            Err(error)
        }
    }
}

fn await_timeline(archive: &Archive, identity: &Identity, is_standby: bool, patience: Duration) -> Result<()> {
    let began = Instant::now();
    loop {
        if let Some(catalog) = archive.load()? {
            check_server(archive, &catalog, identity, is_standby)?;
            if catalog.current().id == identity.timeline {
                return Ok(());
            }
        }
        if began.elapsed() > patience {
            return Err(
                archive.refuse(ErrorKind::NotFound, "it lacks this server's WAL: start `btrlog pg stream` first")
            );
        }
        std::thread::sleep(POLL_PERIOD);
    }
}

fn check_server(archive: &Archive, catalog: &Catalog, identity: &Identity, is_standby: bool) -> Result<()> {
    check_system(archive, catalog, identity).map_err(|error| match error.kind {
        ErrorKind::Fenced if is_standby => {
            let problem = format!("the standby is still on timeline {}, which has been replaced", identity.timeline);
            archive.refuse(ErrorKind::Fenced, format!("{problem}: let it follow the new primary, or back up that"))
        }
        _ => error,
    })
}

fn copy(
    archive: &Archive,
    attempt: &Attempt<'_>,
    server: &mut Server,
    options: BackupOptions,
    observe: Observer<'_>,
) -> Result<Stored> {
    let base = attempt.load_base(observe)?;
    let started = server.start_backup(options.is_checkpoint_fast, options.rate_max);
    let (timeline, start) = started.map_err(|error| error.about(&server.host))?;
    attempt.start_at(timeline, start)?;
    let next_part = || {
        let part = server.next_backup_part();
        server.relay_warnings(observe);
        part.map_err(|error| error.about(&server.host))
    };
    let stored = attempt.store(base, start, next_part, observe)?;
    await_wal(archive, server, &stored.backup, options.timeout)?;
    attempt.check_presence(&stored).map(|()| stored)
}

/// Also checks that the WAL is this server's, and not that of a copy which has gone its own way.
fn await_wal(archive: &Archive, server: &mut Server, backup: &Backup, timeout: Duration) -> Result<()> {
    // A standby may have followed a new timeline meanwhile, and then has no file of that from before the fork.
    let identity = server.identify()?;
    let lineage = identity.history.lineage(identity.timeline);
    let fork = lineage.iter().find(|span| span.timeline == backup.timeline).map_or(backup.start, |it| it.range.start);
    let start = Position(backup.end.0.saturating_sub(SAMPLE_SIZE)).max(backup.start).max(fork).min(backup.end);
    let sample = server.sample(backup.timeline, start..backup.end).map_err(|error| error.about(&server.host))?;
    let mut reached = Position(0);
    let mut moved_at = Instant::now();
    loop {
        let catalog = archive.catalog()?;
        check_server(archive, &catalog, &identity, server.is_standby)?;
        let end = archive.end_of(catalog.current())?.position;
        if end >= backup.end && catalog.current().id >= backup.timeline {
            let Some(sample) = sample.filter(|_| catalog.leads_to(backup, catalog.current())) else {
                return Err(archive.refuse(ErrorKind::Unavailable, "the server has already moved on: try again"));
            };
            return match has_wal(archive, &catalog, start..backup.end, sample)? {
                true => Ok(()),
                false => Err(archive.refuse(ErrorKind::Conflict, "its WAL is another server's: back up that one")),
            };
        }
        if end > reached {
            reached = end;
            moved_at = Instant::now();
        } else if moved_at.elapsed() > timeout {
            let needed = backup.end;
            let problem =
                format!("it ends at {end}, and the backup needs WAL up to {needed}: start `btrlog pg stream`");
            return Err(archive.refuse(ErrorKind::Unavailable, problem));
        }
        std::thread::sleep(POLL_PERIOD);
    }
}

fn has_wal(archive: &Archive, catalog: &Catalog, range: Range<Position>, mut theirs: Vec<u8>) -> Result<bool> {
    let mut ours = archive.read_all(catalog, catalog.current(), range.clone())?;
    if theirs != ours {
        // A standby whose tablespaces were moved has been given these.
        let patches = archive.examine(catalog, catalog.current(), range.clone(), |_| false)?.patches;
        [&mut theirs, &mut ours].into_iter().for_each(|wal| patches.apply(range.start, wal));
    }
    Ok(theirs == ours)
}
