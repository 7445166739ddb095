//! Creating, recovering, restoring and reading. They differ only in what there is to replay.

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Checkpointer, Engine};
use crate::codec::{crc32, random};
use crate::disk::{Disk, NamedFile, names};
use crate::error::Health;
use crate::redo::{LocalLayout, LocalLog, NoLog, Ops, Queue, RedoLog, Replay};
use crate::remote::{self, Candidate, Home, Primary, Source};
use crate::start::Start;
use crate::storage::{Redo, Storage, Superblock};
use crate::tree::Tree;
use crate::{Error, ErrorKind, Options, Result};

/// Where the commits after the checkpoint are.
enum Commits {
    Local(NamedFile, LocalLayout),
    Primary(Primary),
    Reader(Source, Candidate),
    LeftOut,
}

impl Commits {
    /// Every refusal that the log can give in advance comes here, before the directory or the log has changed.
    fn find(disk: &dyn Disk, path: &Path, superblock: &Superblock, options: &Options, start: Start) -> Result<Commits> {
        let log = match (&superblock.redo, &options.log) {
            (Redo::Local(layout), _) => return Ok(Commits::Local(NamedFile::open(disk, names::REDO)?, *layout)),
            (_, Some(log)) if start != Start::ReadWithoutLog => log,
            _ => return Ok(Commits::LeftOut),
        };
        let home = Home::of(path).map_err(|error| Error::io("examine the database's directory", error))?;
        let source = Source::new(log.clone());
        let candidate = Candidate { superblock: superblock.clone(), home, start };
        match start.is_read_only() {
            true => Ok(Commits::Reader(source, candidate)),
            false => Primary::admit(source, candidate).map(Commits::Primary),
        }
    }
}

/// How often recovery is tried again on a full disk. The first attempt may grow the file by more than it needs, which
/// the second gives back.
const FULL_DISK_ATTEMPTS: usize = 2;

impl Engine {
    /// For a reader, `disk` must keep its changes to itself.
    pub fn start(disk: Arc<dyn Disk>, path: &Path, options: &Options, start: Start) -> Result<Engine> {
        let attempt = |is_short_of_room| Engine::recover(disk.clone(), path, options, start, is_short_of_room);
        let mut started = attempt(false);
        // The room that commits had set aside may have gone to other pages in a power cut.
        for _ in 0..FULL_DISK_ATTEMPTS {
            if started.as_ref().is_err_and(|error| error.kind() == ErrorKind::DiskFull) && has_checkpoint(&*disk) {
                started = attempt(true);
            }
        }
        started
    }

    fn recover(
        disk: Arc<dyn Disk>,
        path: &Path,
        options: &Options,
        start: Start,
        is_short_of_room: bool,
    ) -> Result<Engine> {
        let file = NamedFile::open(&*disk, names::SUPER)?;
        let pages = NamedFile::open(&*disk, names::PAGES)?;
        let found = Superblock::read(&file)?;
        let last_copy = found.as_ref().map_or(1, |(copy, _)| *copy);
        let mut superblock = choose(found.map(|(_, found)| found), pages.size()? > 0, options, start)?;
        let commits = Commits::find(&*disk, path, &superblock, options, start)?;
        if let Commits::Primary(primary) = &commits {
            superblock.openings = primary.openings();
        }
        let storage = Storage::new(disk.clone(), pages, &superblock)?;
        disk.sync().map_err(|error| Error::io("sync the database's directory", error))?;
        // Both copies are written, even if they look alike: after a failed sync, one may be readable and yet not on the
        // disk.
        superblock.write(&file, last_copy)?;

        let health = Arc::new(Health::default());
        let tree = Tree::open(storage, &superblock, options, health.clone(), is_short_of_room)?;
        let checkpointed = superblock.position();
        let apply = |ops: Ops<'_>| tree.replay(ops);
        let mut replay = Replay::new(checkpointed, &apply);
        let (log, primary): (Box<dyn RedoLog>, _) = match commits {
            Commits::Local(redo, layout) => {
                let log = LocalLog::open(redo, layout, superblock.id, health.clone())?;
                log.recover(&mut replay)?;
                (Box::new(log), None)
            }
            Commits::Primary(primary) => (Box::new(primary.recover(&mut replay)?), Some(primary)),
            Commits::Reader(source, reader) => {
                source.catch_up(&reader, &mut replay)?;
                (Box::new(NoLog), None)
            }
            Commits::LeftOut => (Box::new(NoLog), None),
        };
        if is_short_of_room {
            tree.find_holes(options.release)?;
        }
        let engine = Engine {
            options: options.clone(),
            queue: Queue::new(log, replay.position, health.clone()),
            primary,
            is_read_only: start.is_read_only(),
            checkpointer: Mutex::new(Checkpointer::new(file, superblock, &tree, replay.position != checkpointed)),
            tree,
            health,
            priority: Default::default(),
            commit_lock: Mutex::new(()),
            applied: 0.into(),
            commits: 0.into(),
            checkpointed_bytes: checkpointed.bytes.into(),
            checkpoint_phase: 0.into(),
            checkpoint_thread: Default::default(),
            uploading: Mutex::new(()),
            is_stopping: false.into(),
        };
        if !engine.is_read_only {
            engine.end_recovery()?;
        }
        Ok(engine)
    }

    /// Takes the checkpoint that ends recovery.
    fn end_recovery(&self) -> Result<()> {
        let Some(primary) = &self.primary else { return self.checkpoint().map(drop) };
        // A checkpoint is known by the session of its last record, and a new snapshot has to pass the old one.
        let end = self.queue.close_open_group();
        if end.lsn > 0 && end.session == 0 || primary.has_lost_snapshot {
            self.sync()?;
        }
        self.checkpoint()?;
        if primary.has_lost_snapshot
            && let Err(error) = self.upload_snapshot()
        {
            self.health.check()?;
            tracing::warn!(%error, "the log has lost commits of its snapshot, and no restore works until there is a new one");
        }
        Ok(())
    }
}

fn has_checkpoint(disk: &dyn Disk) -> bool {
    let found = NamedFile::open(disk, names::SUPER).and_then(|file| Superblock::read(&file));
    matches!(found, Ok(Some((_, superblock))) if superblock.epoch > 0)
}

/// Fails as opening with a new log of this name would.
pub fn check_new(disk: &dyn Disk, name: &str) -> Result<()> {
    let has_pages = NamedFile::open(disk, names::PAGES)?.size()? > 0;
    match Superblock::read(&NamedFile::open(disk, names::SUPER)?)? {
        Some((_, found)) if found.epoch > 0 || has_pages => Err(mismatch(&found.redo, Some(name))),
        _ => Ok(()),
    }
}

/// The superblock to start from, if the directory and the options go together.
fn choose(found: Option<Superblock>, has_pages: bool, options: &Options, start: Start) -> Result<Superblock> {
    let redo = match &options.log {
        Some(log) => remote::describe(log)?,
        None => Redo::Local(LocalLayout {
            segment_size: options.tuning.redo_segment_size,
            is_packed: options.tuning.packed_redo,
            file_size: 0,
        }),
    };
    match found {
        // The superblock is written before the first page, so this is no unfinished creation.
        None if has_pages => Err(Error::damaged(format!("neither copy in the file {} is valid", names::SUPER))),
        Some(found) if found.epoch > 0 && start == Start::Restore => {
            Err(ErrorKind::InUse.because("the directory already holds a database: restore into an empty one"))
        }
        Some(found) if found.epoch > 0 || has_pages => {
            if start != Start::ReadWithoutLog {
                check_redo(&found.redo, &redo)?;
            }
            if found.epoch == 0 && !start.may_create() {
                return Err(unfinished(&found.redo));
            }
            match options.page_size {
                Some(size) if size != found.page_size => Err(ErrorKind::Invalid.because(format!(
                    "the database has pages of {} bytes, not {size}: leave the page size out",
                    found.page_size
                ))),
                _ => Ok(found),
            }
        }
        _ if !start.may_create() => Err(Error::no_database()),
        // An attempt that got no further may still have claimed a log under its id.
        _ => Ok(Superblock {
            id: found.as_ref().map_or_else(random, |found| Ok(found.id))?,
            openings: found.filter(|_| options.log.is_some()).map_or(0, |found| found.openings),
            session: 0,
            epoch: 0,
            lsn: 0,
            log_bytes: 0,
            page_size: options.page_size.unwrap_or(8192),
            page_count: 0,
            map_crc: crc32(&[]),
            redo,
        }),
    }
}

fn unfinished(redo: &Redo) -> Error {
    match redo {
        Redo::Local(_) => Error::no_database(),
        Redo::Remote { .. } => {
            ErrorKind::InUse.because("the database's creation or restore has not finished: run it again")
        }
    }
}

fn check_redo(stored: &Redo, given: &Redo) -> Result<()> {
    match (stored, given) {
        (Redo::Local(_), Redo::Local(_)) => Ok(()),
        (Redo::Remote { id, .. }, Redo::Remote { id: other, .. }) if id == other => Ok(()),
        (_, Redo::Local(_)) => Err(mismatch(stored, None)),
        (_, Redo::Remote { name, .. }) => Err(mismatch(stored, Some(name))),
    }
}

/// `given` is the name of a log that is not the database's.
fn mismatch(stored: &Redo, given: Option<&str>) -> Error {
    let problem = match stored {
        Redo::Local(_) => "has a local redo log: open it without naming a log".into(),
        Redo::Remote { name, .. } if given == Some(name) => {
            format!(
                "belongs to a log named {name:?} that was deleted or is in another store: check the store, or read the \
                 directory's older data with `Options::open_without_log`"
            )
        }
        Redo::Remote { name, .. } => format!("commits to log {name:?}: open it with that log"),
    };
    ErrorKind::Invalid.because(format!("the database {problem}"))
}
