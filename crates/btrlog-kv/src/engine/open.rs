//! Creating, recovering, restoring, copying and reading. They differ only in what there is to replay.

use std::ops::Bound;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Checkpointer, Engine, Replica};
use crate::codec::random;
use crate::disk::{Disk, NamedFile, names};
use crate::error::Health;
use crate::redo::{LocalLayout, LocalLog, NoLog, Ops, Position, Queue, RedoLog, Replay};
use crate::remote::{self, Candidate, Claimant, Home, RemoteLog, Source};
use crate::start::Start;
use crate::storage::{Index, Redo, Storage, Superblock, Victims};
use crate::tree::Tree;
use crate::{Error, ErrorKind, Options, Result};

/// Puts the data into a copy, and moves to its position.
pub type Fill<'a> = &'a dyn Fn(&mut Replay<'_>) -> Result<()>;

/// Where the commits after the checkpoint are.
enum Commits {
    Local(NamedFile, LocalLayout),
    Primary(Claimant),
    Replica(Source, Claimant),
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
        match start {
            _ if start.is_read_only() => Ok(Commits::Reader(source, candidate)),
            Start::Replica => Ok(Commits::Replica(source.clone(), Claimant::admit(source, candidate, options)?)),
            _ => Claimant::admit(source, candidate, options).map(Commits::Primary),
        }
    }
}

/// How often recovery is tried again on a full disk. The first attempt may grow the file by more than it needs, which
/// the second gives back.
const FULL_DISK_ATTEMPTS: usize = 2;

impl Engine {
    /// For a reader, `disk` must keep its changes to itself.
    pub fn start(
        disk: Arc<dyn Disk>,
        path: &Path,
        options: &Options,
        start: Start,
        fill: Option<Fill<'_>>,
    ) -> Result<Engine> {
        let attempt = |is_short_of_room| Engine::recover(disk.clone(), path, options, start, fill, is_short_of_room);
        let mut started = attempt(false);
        // The room that commits had set aside may have gone to other pages in a power cut.
        for _ in 0..FULL_DISK_ATTEMPTS {
            let has_checkpoint = || matches!(last_checkpoint(&*disk), Ok(Some((_, 1..))));
            if started.as_ref().is_err_and(|error| error.kind() == ErrorKind::DiskFull) && has_checkpoint() {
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
        fill: Option<Fill<'_>>,
        is_short_of_room: bool,
    ) -> Result<Engine> {
        let file = NamedFile::open(&*disk, names::SUPER)?;

        let found = Superblock::read(&file)?;
        let last_copy = found.as_ref().map_or(1, |(copy, _)| *copy);
        let mut superblock = choose(found.map(|(_, found)| found), Storage::has_pages(&*disk)?, options, start)?;
        let commits = Commits::find(&*disk, path, &superblock, options, start)?;
        if let Commits::Primary(claimant) | Commits::Replica(_, claimant) = &commits {
            superblock.openings = claimant.openings();
        }
        superblock.is_copying = start == Start::Copy;
        let has_lost_snapshot = matches!(&commits, Commits::Primary(claimant) if claimant.has_lost_snapshot());
        let health = Arc::new(Health::default());
        let storage = Storage::open(disk.clone(), &superblock, options, health.clone())?;
        disk.sync().map_err(|error| Error::io("sync the database's directory", error))?;
        // Both copies are written, even if they look alike: after a failed sync, one may be readable and yet not on the
        // disk.
        superblock.write(&file, last_copy)?;

        storage.remove_other_layout()?;

        let tree = Tree::open(storage, disk.clone(), &superblock, options, health.clone(), is_short_of_room)?;
        let checkpointed = superblock.position();
        let apply = |ops: Ops<'_>| {
            while tree.storage.packed().map_or(Ok(false), |it| it.clean(Victims::Fresh { is_short_of_room }))? {}
            tree.replay(ops)
        };
        let mut replay = Replay::new(checkpointed, &apply);
        let (mut remote, mut replica) = (None::<Arc<RemoteLog>>, None);
        let log: Arc<dyn RedoLog> = match commits {
            Commits::Local(redo, layout) => {
                let log = LocalLog::open(redo, layout, superblock.id, health.clone())?;
                log.recover(&mut replay)?;
                if let Some(fill) = fill {
                    fill(&mut replay)?;
                    replay.move_to(Position { lsn: replay.position().lsn, ..Position::default() });
                }
                Arc::new(log)
            }
            Commits::Primary(claimant) => {
                let log = remote.insert(Arc::default());
                log.lead(claimant.recover(&mut replay)?);
                log.clone()
            }
            Commits::Replica(source, claimant) => {
                replica = Some(Replica::new(source, claimant));
                remote.insert(Arc::default()).clone()
            }
            Commits::Reader(source, reader) => {
                source.catch_up(&reader, &mut replay)?;
                Arc::new(NoLog)
            }
            Commits::LeftOut => Arc::new(NoLog),
        };
        let (end, is_cut_short) = (replay.position(), replay.position() != replay.assembler.whole);
        if is_short_of_room {
            tree.find_holes()?;
        }
        let engine = Engine {
            options: options.clone(),
            disk,
            queue: Queue::new(log, end, health.clone()),
            remote,
            is_replica: replica.is_some().into(),
            replica,
            is_reloading: false.into(),
            is_read_only: start.is_read_only(),
            checkpointer: Mutex::new(Checkpointer::new(file, superblock, &tree, end != checkpointed)),
            tree,
            health,
            priority: Default::default(),
            collecting: Mutex::new(()),
            commit_lock: Mutex::new(()),
            applied: 0.into(),
            commits: 0.into(),
            snapshots_loaded: 0.into(),
            checkpointed_bytes: checkpointed.bytes.into(),
            checkpoints: 0.into(),
            phase: Default::default(),
            cleaning_thread: Default::default(),
            checkpoint_thread: Default::default(),
            wants_checkpoint: false.into(),
            uploading: Mutex::new(()),
            is_stopping: false.into(),
        };
        if let Some(replica) = &engine.replica {
            engine.catch_up(&replica.source, Bound::Unbounded)?;
        }
        if !engine.is_read_only {
            engine.mark_start(is_cut_short)?;
            engine.end_recovery()?;
        }
        if has_lost_snapshot {
            engine.replace_lost_snapshot()?;
        }
        Ok(engine)
    }

    /// A new primary writes a record of its own if the log's last has no session, by which a checkpoint is known, or
    /// belongs to a group that was cut short, and so is at a position that no replica reaches.
    pub(super) fn mark_start(&self, is_cut_short: bool) -> Result<()> {
        let end = self.queue.close_open_group();
        if self.primary().is_some() && (end.lsn > 0 && end.session == 0 || is_cut_short) { self.sync() } else { Ok(()) }
    }
}

/// The directory's id, and the epoch of its last checkpoint.
pub fn last_checkpoint(disk: &dyn Disk) -> Result<Option<(u64, u64)>> {
    Ok(Superblock::read(&NamedFile::open(disk, names::SUPER)?)?.map(|(_, found)| (found.id, found.epoch)))
}

/// Fails as opening with a new log of this name would.
pub fn check_new(disk: &dyn Disk, name: &str) -> Result<()> {
    let has_pages = Storage::has_pages(disk)?;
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
    let page_size = options.page_size.unwrap_or(8192);
    match found {
        // The superblock is written before the first page, so this is no unfinished creation.
        None if has_pages => Err(Superblock::unreadable()),
        Some(found) if found.epoch > 0 && start == Start::Restore => {
            Err(ErrorKind::InUse.because("the directory already holds a database: restore into an empty one"))
        }
        Some(found) if found.epoch > 0 && start == Start::Copy => {
            Err(ErrorKind::InUse.because("the directory already holds a database: choose an empty one"))
        }
        Some(found) if found.is_copying && start != Start::Copy => Err(ErrorKind::InUse
            .because("a copy or a backup into this directory has not finished: run it again, or empty the directory")),
        Some(found) if found.epoch > 0 || has_pages => {
            if start != Start::ReadWithoutLog {
                check_redo(&found.redo, &redo)?;
            }
            if found.epoch == 0 && !start.may_create() {
                return Err(unfinished(&found.redo));
            }
            if let Some(layout) = options.layout.filter(|&layout| layout != found.index.layout()) {
                return Err(ErrorKind::Invalid.because(format!(
                    "the database is {}, not {layout}: leave the layout out, or change it with `Options::convert`",
                    found.index.layout()
                )));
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
            page_size,
            page_count: 0,
            index: Index::empty(options.new_layout(), page_size, options),
            redo,
            roots: Default::default(),
            is_copying: false,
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
