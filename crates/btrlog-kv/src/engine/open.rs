//! Creating, recovering and restoring. They differ only in what there is to replay.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Checkpointer, Engine};
use crate::codec::{crc32, random};
use crate::disk::{Disk, names};
use crate::error::Health;
use crate::redo::{LocalLog, Position, Queue, RedoLog, Replay};
use crate::remote::{self, Remote};
use crate::storage::{Named, Redo, Storage, Superblock};
use crate::tree::Tree;
use crate::{Error, ErrorKind, Options, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Open,
    Restore,
    TakeOver,
}

/// The first may grow the file by more than it needs, which the second gives back.
const FRUGAL_ATTEMPTS: usize = 2;

impl Engine {
    pub fn start(disk: Arc<dyn Disk>, options: &Options, start: Start) -> Result<Engine> {
        let attempt = |is_frugal| Engine::recover(disk.clone(), options, start, is_frugal);
        let mut started = attempt(false);
        // The room that commits had set aside may have gone to other pages in a power cut.
        for _ in 0..FRUGAL_ATTEMPTS {
            if started.as_ref().is_err_and(|error| error.kind() == ErrorKind::DiskFull) && has_checkpoint(&*disk) {
                started = attempt(true);
            }
        }
        started
    }

    fn recover(disk: Arc<dyn Disk>, options: &Options, start: Start, is_frugal: bool) -> Result<Engine> {
        let (file, pages) = (Named::open(&*disk, names::SUPER)?, Named::open(&*disk, names::PAGES)?);
        let found = Superblock::read(&file)?;
        let last_copy = found.as_ref().map_or(1, |(copy, _)| *copy);
        let superblock = choose(found.map(|(_, found)| found), pages.size()? > 0, options, start)?;
        let redo = options.log.is_none().then(|| Named::open(&*disk, names::REDO)).transpose()?;
        let storage = Storage::new(disk.clone(), pages, &superblock)?;
        disk.sync().map_err(|error| Error::io("sync the database's directory", error))?;
        // Both copies, even if they look alike: after a failed sync, one may be readable and yet not on the disk.
        superblock.write(&file, last_copy)?;

        let health = Arc::new(Health::default());
        let remote = options.log.clone().map(|log| Remote::new(log, superblock.id));
        let claim = remote.as_ref().map(|remote| remote.claim(&superblock, start)).transpose()?;
        let tree = Tree::open(storage, &superblock, options, health.clone())?;
        if is_frugal { tree.give_all_back() } else { tree.find_holes(options.release) }?;
        let checkpointed = Position { lsn: superblock.lsn, bytes: superblock.log_bytes };
        let apply = |ops: crate::redo::Ops<'_>| tree.replay(ops);
        let mut replay = Replay::new(checkpointed, &apply);
        let log: Box<dyn RedoLog> = match (redo, remote.as_ref().zip(claim)) {
            (Some(redo), _) => {
                let log = LocalLog::open(redo, &superblock, health.clone())?;
                log.recover(&mut replay)?;
                Box::new(log)
            }
            (None, Some((remote, claim))) => Box::new(remote.recover(claim, &mut replay)?),
            (None, None) => unreachable!("the log is local or remote"),
        };
        if is_frugal {
            tree.find_holes(options.release)?;
        }
        let engine = Engine {
            options: options.clone(),
            queue: Queue::new(log, replay.position, health.clone()),
            remote,
            checkpointer: Mutex::new(Checkpointer::new(file, superblock, &tree, replay.position != checkpointed)),
            tree,
            health,
            gate: Default::default(),
            turn: Mutex::new(()),
            applied: 0.into(),
            commits: 0.into(),
            checkpointed_bytes: checkpointed.bytes.into(),
            checkpoint_phase: 0.into(),
            checkpoint_thread: Default::default(),
            uploading: Mutex::new(()),
            is_stopping: false.into(),
        };
        engine.checkpoint()?;
        Ok(engine)
    }
}

fn has_checkpoint(disk: &dyn Disk) -> bool {
    let found = Named::open(disk, names::SUPER).and_then(|file| Superblock::read(&file));
    matches!(found, Ok(Some((_, superblock))) if superblock.epoch > 0)
}

/// Fails as opening with a new log of this name would.
pub fn check_new(disk: &dyn Disk, name: &str) -> Result<()> {
    let has_pages = Named::open(disk, names::PAGES)?.size()? > 0;
    match Superblock::read(&Named::open(disk, names::SUPER)?)? {
        Some((_, found)) if found.epoch > 0 || has_pages => Err(mismatch(&found.redo, Some(name))),
        _ => Ok(()),
    }
}

/// The superblock to start from, if the directory and the options go together.
fn choose(found: Option<Superblock>, has_pages: bool, options: &Options, start: Start) -> Result<Superblock> {
    let (segment_size, is_packed) = (options.tuning.redo_segment_size, options.tuning.packed_redo);
    let redo =
        options.log.as_ref().map_or(Ok(Redo::Local { segment_size, is_packed, file_size: 0 }), remote::describe)?;
    match found {
        // The superblock is written before the first page, so this is no unfinished creation.
        None if has_pages => Err(Error::damaged(format!("neither copy in the file {} is valid", names::SUPER))),
        Some(found) if found.epoch > 0 && start == Start::Restore => {
            Err(ErrorKind::InUse.because("the directory already holds a database: restore into an empty one"))
        }
        Some(found) if found.epoch > 0 || has_pages => {
            check_redo(&found.redo, &redo)?;
            match options.page_size {
                Some(size) if size != found.page_size => Err(ErrorKind::Invalid.because(format!(
                    "the database has pages of {} bytes, not {size}: leave the page size out",
                    found.page_size
                ))),
                _ => Ok(found),
            }
        }
        // An attempt that got no further may still have claimed a log under its id.
        _ => Ok(Superblock {
            id: found.map_or_else(random, |found| Ok(found.id))?,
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

fn check_redo(stored: &Redo, given: &Redo) -> Result<()> {
    match (stored, given) {
        (Redo::Local { .. }, Redo::Local { .. }) => Ok(()),
        (Redo::Remote { id, .. }, Redo::Remote { id: other, .. }) if id == other => Ok(()),
        (_, Redo::Local { .. }) => Err(mismatch(stored, None)),
        (_, Redo::Remote { name, .. }) => Err(mismatch(stored, Some(name))),
    }
}

/// `given` is the name of a log that is not the database's.
fn mismatch(stored: &Redo, given: Option<&str>) -> Error {
    let problem = match stored {
        Redo::Local { .. } => "has a local redo log: open it without naming a log".into(),
        Redo::Remote { name, .. } if given == Some(name) => {
            format!("belongs to a log named {name:?} that was deleted or is in another store: check the store")
        }
        Redo::Remote { name, .. } => format!("commits to log {name:?}: open it with that log"),
    };
    ErrorKind::Invalid.because(format!("the database {problem}"))
}
