//! One database on this machine, as one process sees it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use btrlog::ErrorKind;
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_OMIT, utimensat};

use crate::error::{Error, Result, code};
use crate::history::{History, Home, Position};
use crate::image::Header;
use crate::image::wal::Frames;
use crate::local::fork::NoFork;
use crate::local::{self, Anchor, LockFile, PROBLEM, STANDBYS, Shared, Sidecar};
use crate::report::report;
use crate::settings::Settings;
use crate::sqlite::{File, Lock};

/// How long new readers are kept out at first, and at most, while those that have begun finish.
const HOLD_MIN: Duration = Duration::from_millis(20);
const HOLD_MAX: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Site {
    pub settings: Settings,
    pub sidecar: Sidecar,
    pub home: Home,
    pub shared: Shared,
    pub history: History,
    frames: Mutex<(u64, Frames)>,
    anchoring: Mutex<()>,
    /// The lock on `STANDBYS`, once a connection has asked for that role.
    standing: Mutex<Option<LockFile>>,
}

/// No panic leaves what these guard in a harmful state. Other kinds of mutex would not survive a fork.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The thread takes none of the application's signals.
pub fn spawn<T: Send + 'static>(name: &str, work: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>> {
    btrlog_io::without_signals(|| Builder::new().name(format!("btrlog-{name}")).spawn(work)).map_err(Error::no_thread)
}

/// Sleeps for longer each time, since most waits are for another process's few writes.
#[derive(Debug)]
pub struct Pause {
    pub began: Instant,
}

impl Pause {
    pub fn new() -> Pause {
        Pause { began: Instant::now() }
    }

    pub fn sleep(&self) {
        std::thread::sleep((self.began.elapsed() / 4).clamp(Duration::from_micros(20), Duration::from_millis(5)));
    }
}

/// SQLite's exclusive lock on a file.
pub struct Exclusive<'a> {
    pub file: &'a File,
    _no_fork: NoFork,
}

impl<'a> Exclusive<'a> {
    /// Waits for readers until `goes_on` is false. Now and then it lets new ones in, since a thread that has a
    /// transaction open may need a second one to finish it.
    pub fn take(file: &'a File, goes_on: impl Fn() -> bool) -> Result<Exclusive<'a>> {
        let mut hold = HOLD_MIN;
        loop {
            let (pause, lock) = (Pause::new(), Exclusive { file, _no_fork: NoFork::begin() });
            let is_first = file.try_lock(Lock::Shared)? && file.try_lock(Lock::Reserved)?;
            while is_first && pause.began.elapsed() < hold {
                if file.try_lock(Lock::Exclusive)? {
                    return Ok(lock);
                }
                pause.sleep();
            }
            drop(lock);
            if !goes_on() {
                let problem = "it must be brought up to date, and another connection keeps it locked: close that one";
                return Err(Error::local(code::BUSY, problem));
            }
            std::thread::sleep(if is_first { HOLD_MIN } else { Duration::from_millis(1) });
            hold = if is_first { HOLD_MAX.min(hold * 2) } else { hold };
        }
    }
}

impl Drop for Exclusive<'_> {
    fn drop(&mut self) {
        let _ = self.file.unlock(Lock::None);
    }
}

impl Site {
    pub fn new(settings: Settings, sidecar: Sidecar, history: History) -> Result<Site> {
        let (home, shared) = (sidecar.home()?, sidecar.map_shared()?);
        let (frames, anchoring, standing) = Default::default();
        Ok(Site { settings, sidecar, home, shared, history, frames, anchoring, standing })
    }

    /// The count of repairs, and the frames of SQLite's write-ahead log that this process has read since the last.
    pub fn frames(&self) -> MutexGuard<'_, (u64, Frames)> {
        let (mut frames, repairs) = (lock(&self.frames), self.shared.wal_repairs.load(SeqCst));
        if frames.0 != repairs {
            *frames = (repairs, Frames::default());
        }
        frames
    }

    /// It lasts until this process closes the database.
    pub fn stand_by(&self) -> Result<()> {
        let mut standing = lock(&self.standing);
        if standing.is_none() {
            standing.insert(self.sidecar.lock_file(STANDBYS)?).share()?;
        }
        Ok(())
    }

    /// Whether any process wants that.
    pub fn is_standing_by(&self) -> Result<bool> {
        Ok(self.is_in_place() && !self.sidecar.lock_file(STANDBYS)?.try_exclusive()?)
    }
    pub fn path(&self) -> &Path {
        &self.sidecar.database
    }

    /// For SQLite's `-wal`, `-shm` and `-journal`.
    pub fn beside(&self, suffix: &str) -> PathBuf {
        local::with_suffix(self.path(), suffix)
    }

    /// Temporary files go on the database's own disk.
    pub fn directory(&self) -> &Path {
        &self.sidecar.directory
    }

    pub fn open_file(&self) -> Result<File> {
        File::open(self.path(), false)
    }

    /// It changes with any commit in a rollback mode, any checkpoint, and any other program's write. It is never 0.
    pub fn stamp(&self, file: &File) -> Result<u64> {
        let found = fs::metadata(self.path()).map_err(Error::file("examine", self.path()))?;
        let counter = Header::of(file)?.counter().into();
        Ok(local::hash(&[found.ino(), found.len(), found.mtime() as u64, found.mtime_nsec() as u64, counter]) | 1)
    }

    /// A checkpoint leaves the counter alone, and the kernel's clock for files ticks slowly. So this gives the file a
    /// time that the next write will not repeat. If that is not allowed, it returns a stamp that never matches.
    pub fn fresh_stamp(&self, file: &File) -> Result<u64> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let times = Timestamps {
            last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
            last_modification: now.try_into().unwrap_or_default(),
        };
        utimensat(CWD, self.path(), &times, AtFlags::empty()).map_or(Ok(0), |()| self.stamp(file))
    }

    /// Makes `position` the point from which a recovery replays. The file must hold all of it.
    pub fn anchor_at(&self, file: &File, position: Position, is_replica: bool) -> Result<()> {
        let _alone = lock(&self.anchoring);
        file.sync()?;
        // A directory that has taken this one's place belongs to another file.
        if !self.is_in_place() {
            return Err(self.sidecar.is_gone());
        }
        let log = &self.history.log;
        let anchor = Anchor { log: log.name().into(), log_id: btrlog::Nonce(log.id()), synced: position, is_replica };
        self.sidecar.save_anchor(&anchor)
    }

    /// Whether the directory is still the one that was opened.
    pub fn is_in_place(&self) -> bool {
        self.sidecar.home().is_ok_and(|home| home.id == self.home.id)
    }

    /// Fails all later transactions of all processes with `error`, which it returns.
    pub fn stop(&self, error: Error) -> Error {
        if !self.shared.is_stopped.is_set() {
            let path = self.directory().join(PROBLEM);
            if self.is_in_place() {
                let _ = self.sidecar.make(&path, || fs::write(&path, &error.message));
            }
            self.shared.is_stopped.set(true);
            report(self.path(), &error);
        }
        self.shared.lease_end.store(0, SeqCst);
        error
    }

    #[inline]
    pub fn check_running(&self) -> Result<()> {
        if self.shared.is_stopped.is_set() { Err(self.problem()) } else { Ok(()) }
    }

    #[cold]
    fn problem(&self) -> Error {
        let problem = btrlog_io::read_small(&self.directory().join(PROBLEM), 1 << 16).unwrap_or_default();
        let fallback = "it has stopped: close all its connections, and open it again to learn why";
        Error::new(
            ErrorKind::Fenced,
            if problem.is_empty() { fallback.into() } else { String::from_utf8_lossy(&problem) },
        )
    }

    pub fn diverged(&self) -> Error {
        let problem = format!(
            "it has changes that its log lacks: a connection without vfs=btrlog has written to it, or it has been replaced \
             or damaged. To go on from the log, {}. To go on from the file, remove {} and name a new log",
            self.history.restore_advice(),
            self.directory().display()
        );
        Error::new(ErrorKind::Corrupt, problem)
    }

    pub fn deposed(&self, cause: impl std::fmt::Display) -> Error {
        let advice = "this file is no longer the primary: close all its connections, and open it again";
        self.stop(Error::new(ErrorKind::Fenced, format!("{cause}. So {advice}")))
    }
}
