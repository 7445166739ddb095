//! Fetching WAL while the server replays what it has.
//!
//! A call that had to fetch its own segment starts a worker, which reads on and leaves the next segments in a
//! directory. That is only a cache: a call that does not find its segment there asks the store, and it alone decides on
//! the exit code. Recovery ends by asking for a history, so a restore that has been replaced still never opens.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use super::{Bounds, load_patches};
use crate::archive::{Archive, Segments};
use crate::position::WalFile;
use crate::{Position, Result};

/// In `pg_wal`, so that a segment is handed over by a rename and no backup has it.
pub const DIRECTORY: &str = "btrlog.ahead";
/// The worker's standard input is the directory, locked. So it never writes to one that has replaced its own.
const OWN_DIRECTORY: &str = "/proc/self/fd/0";
/// A worker takes the server for stopped if that takes no segment for this long.
const IDLE_MAX: Duration = Duration::from_secs(60);
const POLL_PERIOD: Duration = Duration::from_millis(2);
const IDLE_POLL_PERIOD: Duration = Duration::from_millis(20);

/// Its presence says that the worker will write this segment next.
fn draft(directory: &Path, name: &str) -> PathBuf {
    directory.join(format!("{name}.part"))
}

/// The segments that have been fetched ahead for one `restore_command`.
#[derive(Debug)]
pub struct Ahead<'a> {
    directory: PathBuf,
    name: &'a str,
    path: &'a Path,
}

impl<'a> Ahead<'a> {
    /// For a call that is to write the file `name` to `path`.
    pub fn new(name: &'a str, path: &'a Path) -> Ahead<'a> {
        Ahead { directory: path.with_file_name(DIRECTORY), name, path }
    }

    /// Moves the segment to its path if it is there, or if a worker brings it within `patience`.
    pub fn take(&self, patience: Duration) -> bool {
        if self.name.len() != 24 || !self.name.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return false;
        }
        let began = Instant::now();
        loop {
            // Asked first, since the draft becomes the segment.
            let is_coming = draft(&self.directory, self.name).exists() && self.has_worker();
            if fs::rename(self.directory.join(self.name), self.path).is_ok() {
                // It is empty only after the last segment.
                _ = fs::remove_dir(&self.directory);
                return true;
            }
            if !is_coming || began.elapsed() > patience {
                return false;
            }
            std::thread::sleep(POLL_PERIOD);
        }
    }

    fn has_worker(&self) -> bool {
        File::open(&self.directory).is_ok_and(|it| matches!(it.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// This ends a worker too, at its next step.
    pub fn clear(&self) {
        // A worker may add one more file meanwhile.
        _ = fs::remove_dir_all(&self.directory).or_else(|_| fs::remove_dir_all(&self.directory));
    }

    /// Once the file has been fetched, starts `worker`, which must call `fetch_ahead` with the same name.
    pub fn restart(&self, until: Position, mut worker: Command) -> io::Result<()> {
        let size = self.path.metadata()?.len();
        let Some(WalFile::Segment { timeline, start }) = WalFile::parse(self.name, size) else { return Ok(()) };
        self.clear();
        if start + size >= until {
            return Ok(());
        }
        fs::create_dir(&self.directory)?;
        let handle = File::open(&self.directory)?;
        handle.lock()?;
        File::create(draft(&self.directory, &WalFile::Segment { timeline, start: start + size }.name(size)))?;
        // It stays in the process group, which the server signals when it stops.
        worker.stdin(handle).stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(drop)
    }
}

/// Fetches the segments after `name`, and keeps at most `size_max` bytes of them waiting, or else one.
pub fn fetch_ahead(archive: &Archive, name: &str, bounds: Bounds<'_>, size_max: u64) -> Result<()> {
    let catalog = super::unfenced_catalog(archive, bounds)?;
    let (size, directory) = (catalog.system.segment_size, Path::new(OWN_DIRECTORY));
    let Some(WalFile::Segment { timeline: id, start }) = WalFile::parse(name, size) else { return Ok(()) };
    let Some((timeline, until)) = catalog.timeline(id).zip(bounds.until) else { return Ok(()) };
    let range = start + size..timeline.end.map_or(until, |end| end.min(until));
    let name = |start| WalFile::Segment { timeline: id, start }.name(size);
    let waiting = RefCell::new(VecDeque::new());
    let create = |start| {
        await_room(&mut waiting.borrow_mut(), (size_max / size).max(1) as usize)?;
        File::options().write(true).open(draft(directory, &name(start)))
    };
    let finish = |start, file: &File| {
        // Or a power cut could leave a segment that lacks its bytes.
        file.sync_data()?;
        if start + size < range.end {
            File::create(draft(directory, &name(start + size)))?;
        }
        let path = directory.join(name(start));
        fs::rename(draft(directory, &name(start)), &path).map(|()| waiting.borrow_mut().push_back(path))
    };
    let patches = load_patches(bounds)?;
    let segments = Segments { catalog: &catalog, timeline, range: range.clone(), patches: &patches };
    let written = segments.write(archive, directory, create, finish);
    // The server may need the room on a disk that is full. It then fetches each segment itself.
    written.inspect_err(|_| {
        fs::read_dir(directory).into_iter().flatten().flatten().for_each(|it| _ = fs::remove_file(it.path()))
    })
}

fn await_room(waiting: &mut VecDeque<PathBuf>, count_max: usize) -> io::Result<()> {
    let began = Instant::now();
    loop {
        while waiting.front().is_some_and(|path| !path.exists()) {
            waiting.pop_front();
        }
        if waiting.len() < count_max {
            return Ok(());
        }
        if began.elapsed() > IDLE_MAX {
            return Err(io::ErrorKind::TimedOut.into());
        }
        std::thread::sleep(IDLE_POLL_PERIOD);
    }
}
