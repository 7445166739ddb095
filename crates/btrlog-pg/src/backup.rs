//! Taking a base backup.

use std::time::{Duration, Instant};

use btrlog::{ErrorKind, Nonce};

use crate::archive::{Archive, Backup, Catalog, OBJECT_SIZE, Tar};
use crate::server::{BackupPart, Identity, Server};
use crate::stream::check_system;
use crate::{Error, Event, Observer, Position, Result, Source, Time};

/// This differs from the bridge's name, which would make the connection count as the synchronous standby.
const APPLICATION: &str = "btrlog backup";
/// How long a backup waits for the server to appear in the catalog, in case its bridge was started just before.
const BRIDGE_PATIENCE: Duration = Duration::from_secs(5);
/// This much of the end of a backup's WAL is compared with the log's. It holds the backup's checkpoint or, on a busy
/// server, commits, and either tells a server from its copy.
const SAMPLE_SIZE: u64 = 1 << 20;
const POLL_PERIOD: Duration = Duration::from_millis(50);

/// The backup enters the catalog once the log has all the WAL that it needs. That may stall for `timeout`.
pub fn back_up(archive: &Archive, source: &Source, timeout: Duration, observe: Observer<'_>) -> Result<Backup> {
    let (mut server, identity) = Server::connect(source, APPLICATION, "", observe, |server| {
        let identity = server.identify()?;
        await_timeline(archive, &identity, timeout.min(BRIDGE_PATIENCE)).map(|()| identity)
    })?;
    let host = server.host.clone();
    let (timeline, start) = server.start_backup().map_err(|error| error.about(&host))?;
    let id = Nonce::random()?;
    let finished_at = Time::now();
    let mut backup = Backup { id, timeline, start, end: start, finished_at, size: 0, tars: Vec::new() };
    let copied = copy(archive, &mut server, &mut backup, observe);
    let completed = copied.and_then(|()| await_wal(archive, &mut server, &identity, &backup, timeout));
    server.relay_warnings(observe);
    // The objects are discarded only up to here: a failure to publish has an unknown outcome, so `prune` handles those.
    completed.inspect_err(|_| _ = archive.discard(&backup))?;
    archive.update(|catalog| publish(archive, catalog, &backup))?;
    Ok(backup)
}

fn await_timeline(archive: &Archive, identity: &Identity, patience: Duration) -> Result<()> {
    let began = Instant::now();
    loop {
        if let Some(catalog) = archive.load()? {
            check_system(archive, &catalog, identity)?;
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

fn copy(archive: &Archive, server: &mut Server, backup: &mut Backup, observe: Observer<'_>) -> Result<()> {
    let name = backup.clone();
    let mut buffer = Vec::new();
    let mut part = None;
    let mut is_done = false;
    let mut next_piece = || {
        while !is_done {
            let next = part.take().map_or_else(|| server.next_backup_part(), Ok);
            server.relay_warnings(observe);
            let next = next.map_err(|error| error.about(&server.host))?;
            let fits = matches!(&next, BackupPart::Bytes(bytes) if buffer.len() + bytes.len() <= OBJECT_SIZE);
            let count = backup.tars.len();
            if let Some(tar) = backup.tars.last_mut().filter(|_| !fits && !buffer.is_empty()) {
                part = Some(next);
                tar.objects += 1;
                backup.size += buffer.len() as u64;
                observe(Event::Copied(backup.size));
                return Ok(Some((count - 1, tar.objects - 1, std::mem::take(&mut buffer))));
            }
            match next {
                BackupPart::Tar(tablespace) => backup.tars.push(Tar { tablespace, objects: 0 }),
                BackupPart::Bytes(bytes) if count > 0 => buffer.extend_from_slice(&bytes),
                BackupPart::End(end) if count > 0 && end > backup.start => {
                    backup.end = end;
                    backup.finished_at = Time::now();
                    is_done = true;
                }
                _ => return Err(Error::new(ErrorKind::Other, "its backup is malformed").about(&server.host)),
            }
        }
        Ok(None)
    };
    archive.upload(&name, std::iter::from_fn(|| next_piece().transpose()))
}

/// Also checks that the WAL is this server's, and not that of a copy which has gone its own way.
fn await_wal(
    archive: &Archive,
    server: &mut Server,
    identity: &Identity,
    backup: &Backup,
    timeout: Duration,
) -> Result<()> {
    let range = Position(backup.end.0.saturating_sub(SAMPLE_SIZE)).max(backup.start)..backup.end;
    let sample = server.sample(backup.timeline, range.clone()).map_err(|error| error.about(&server.host))?;
    let mut reached = Position(0);
    let mut moved_at = Instant::now();
    loop {
        let catalog = archive.catalog()?;
        check_system(archive, &catalog, identity)?;
        let end = archive.end_of(catalog.current())?.position;
        if end >= backup.end {
            return match sample.filter(|_| catalog.current().id == backup.timeline) {
                Some(sample) if sample == archive.read_all(&catalog, catalog.current(), range)? => Ok(()),
                Some(_) => Err(archive.refuse(ErrorKind::Conflict, "its WAL is another server's: back up that one")),
                None => Err(archive.refuse(ErrorKind::Unavailable, "the server has already moved on: try again")),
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

fn publish(archive: &Archive, catalog: &mut Catalog, backup: &Backup) -> Result<()> {
    if catalog.backups.contains(backup) {
        return Ok(());
    }
    let wal = backup.start.floor(catalog.system.segment_size)..backup.end;
    if catalog.kept_from.is_some_and(|kept_from| backup.order() < kept_from)
        || catalog.timeline(backup.timeline).and_then(|timeline| catalog.pieces(timeline, wal)).is_none()
    {
        return Err(archive.refuse(ErrorKind::Trimmed, "it does not keep the WAL from this backup's start: try again"));
    }
    catalog.backups.push(backup.clone());
    catalog.backups.sort_by_key(Backup::order);
    Ok(())
}
