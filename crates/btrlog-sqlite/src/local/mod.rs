//! The directory beside a database, which ties it to its log and its processes to each other.

pub mod fork;
mod shared;

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use btrlog::{Document, ErrorKind, Nonce};
use fork::Unshared;
use serde::{Deserialize, Serialize};
pub use shared::{Mark, Progress, Shared, now};
use twox_hash::XxHash3_64;

use crate::error::{Error, Result};
use crate::history::{Home, Position, position};

/// Whoever opens or closes the database, or restores it, locks this meanwhile.
pub const GATE: &str = "gate";
/// Each process that has the database open holds a shared lock on this. It has the shared memory.
pub const USERS: &str = "users";
/// The one process that writes or follows the log locks this.
pub const OWNER: &str = "owner";
/// Each process that wants a replica to stand by holds a shared lock on this.
pub const STANDBYS: &str = "standbys";
pub const SOCKET: &str = "socket";
/// Why the database has stopped.
pub const PROBLEM: &str = "problem";
const ANCHOR: &str = "anchor";

/// What must be known of a database after a power loss.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Anchor {
    pub log: String,
    pub log_id: Nonce,
    /// The file has been synced while it held all of this.
    #[serde(with = "position")]
    pub synced: Position,
    /// The file may have a replica's header.
    pub is_replica: bool,
}

impl Document for Anchor {
    const KIND: &'static str = "sqlite-anchor";
    const VERSION: u8 = 2;
    const REMEDY: &'static str = "move the database away, and run `btrlog sqlite restore`";
}

/// One of the directory's files, which is there to be locked.
#[derive(Debug)]
pub struct LockFile(pub Unshared<File>);

impl LockFile {
    pub fn try_exclusive(&self) -> Result<bool> {
        match self.0.try_lock() {
            Ok(()) => Ok(true),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(no_lock(error)),
        }
    }

    pub fn share(&self) -> Result<()> {
        self.0.lock_shared().map_err(no_lock)
    }

    pub fn release(&self) {
        let _ = self.0.unlock();
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        // A child that has yet to call `exec`, would keep the lock after the close.
        self.release();
    }
}

fn no_lock(error: io::Error) -> Error {
    Error::io("lock a file beside the database", error)
}

pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// It is 0 for a file that does not exist.
pub fn size_of_file(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |it| it.len())
}

pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(Error::file("remove", path)(error)),
        _ => Ok(()),
    }
}

pub fn sync_directory(path: &Path) -> Result<()> {
    File::open(path).and_then(|directory| directory.sync_all()).map_err(Error::file("sync", path))
}

pub fn hash(words: &[u64]) -> u64 {
    XxHash3_64::oneshot(&words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>())
}

/// It differs after a reboot. If the kernel does not say, it differs each time.
pub fn boot() -> u64 {
    fs::read("/proc/sys/kernel/random/boot_id").map_or_else(|_| now(), |id| XxHash3_64::oneshot(&id))
}

#[derive(Clone, Debug)]
pub struct Sidecar {
    /// It is absolute.
    pub database: PathBuf,
    pub directory: PathBuf,
}

impl Sidecar {
    pub fn of(database: &Path) -> Sidecar {
        Sidecar { database: database.into(), directory: with_suffix(database, "-btrlog") }
    }

    pub fn parent(&self) -> &Path {
        self.database.parent().unwrap_or(Path::new("/"))
    }

    /// Runs `make`, and gives what that puts at `path` the owner and the permissions of the database, as SQLite does
    /// for its journal. So a visit by root locks nobody out.
    pub fn make<T>(&self, path: &Path, make: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let (model, existed) = (fs::metadata(&self.database), path.exists());
        let owner = model.as_ref().cloned().or_else(|_| fs::metadata(self.parent()))?;
        let made = btrlog_io::as_owner_of(&owner, make)?;
        if let Some(mode) = model.ok().filter(|_| !existed).map(|it| it.mode() & 0o666) {
            let entry = if path.is_dir() { 0o700 | (mode & 0o444) >> 2 } else { 0o600 };
            fs::set_permissions(path, Permissions::from_mode(mode | entry))?;
        }
        Ok(made)
    }

    /// Makes the directory if it is missing, and waits for whoever is opening or closing the database.
    pub fn enter(&self) -> Result<LockFile> {
        match self.make(&self.directory, || fs::create_dir(&self.directory)) {
            Ok(()) => sync_directory(self.parent())?,
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => return Err(Error::file("make the directory", &self.directory)(error)),
        }
        self.lock_gate()
    }

    pub fn lock_gate(&self) -> Result<LockFile> {
        let gate = self.lock_file(GATE)?;
        loop {
            match gate.0.lock() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                outcome => return outcome.map(|()| gate).map_err(no_lock),
            }
        }
    }

    pub fn lock_file(&self, name: &str) -> Result<LockFile> {
        let path = self.directory.join(name);
        let open = || File::options().read(true).write(true).create(true).truncate(false).open(&path);
        Ok(LockFile(Unshared::new(self.make(&path, open).map_err(Error::file("open", &path))?)))
    }

    pub fn map_shared(&self) -> Result<Shared> {
        Shared::map(&self.lock_file(USERS)?.0)
    }

    pub fn anchor(&self) -> Result<Option<Anchor>> {
        let path = self.directory.join(ANCHOR);
        match btrlog_io::read_small(&path, 1 << 16) {
            Ok(bytes) => Ok(Some(Anchor::decode(&path.display().to_string(), &bytes)?)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Error::file("read", &path)(error)),
        }
    }

    pub fn existing_anchor(&self) -> Result<Anchor> {
        self.anchor()?.ok_or_else(|| self.is_gone())
    }

    pub fn is_gone(&self) -> Error {
        let problem = format!("{} has been removed while in use", self.directory.display());
        Error::new(ErrorKind::Corrupt, format!("{problem}: {}", Anchor::REMEDY))
    }

    /// Only one process may be doing this: the owner, or else one that has the gate and no other user.
    pub fn save_anchor(&self, anchor: &Anchor) -> Result<()> {
        let (path, draft) = (self.directory.join(ANCHOR), self.directory.join("anchor.new"));
        let save = || {
            let mut file = self.make(&draft, || File::create(&draft))?;
            file.write_all(&anchor.encode())?;
            file.sync_all()?;
            fs::rename(&draft, &path)
        };
        save().map_err(Error::file("write", &path))?;
        sync_directory(&self.directory)
    }

    /// It goes by what no tool copies, and neither a rename nor a reboot changes.
    pub fn home(&self) -> Result<Home> {
        let directory = fs::metadata(&self.directory).map_err(Error::file("examine", &self.directory))?;
        let born = directory.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
        let machine = fs::read("/etc/machine-id").map_or(0, |id| XxHash3_64::oneshot(id.trim_ascii()));
        let id = Nonce(hash(&[machine, directory.ino(), born.as_nanos() as u64]));
        Ok(Home { id, place: format!("{}:{}", btrlog_io::host_name(), self.database.display()) })
    }
}
