//! A node's directory: its lock, its identity file, and its copy of the registry.
//!
//! A node must restart on a full disk, so replacing a document takes no new space. Each has a spare file beside it, and
//! both have room set aside. The new version overwrites the spare, and the two then change names.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use btrlog_proto::format::document::Document;
use btrlog_proto::format::registry::Registry;
use btrlog_proto::node::{Identity, Resize};
use rustix::fs::{CWD, FallocateFlags, RenameFlags, fallocate, renameat_with};
use rustix::io::Errno;

use crate::{ErrorKind, Result, await_release, failed};

const IDENTITY: Pair = Pair { name: "identity", spare: "identity.new", room: 16 << 10 };
const POLICY: Pair = Pair { name: "policy", spare: "policy.new", room: 1 << 20 };
const JOURNAL: &str = "journal";

/// The two files of a document.
#[derive(Clone, Copy)]
struct Pair {
    name: &'static str,
    spare: &'static str,
    /// How large it can grow on a full disk.
    room: u64,
}

#[derive(Debug)]
pub(crate) struct Directory {
    path: PathBuf,
    /// Holds the lock.
    handle: File,
    writing: Mutex<()>,
}

impl Directory {
    /// Creates the directory if need be. `journal` may lie in it.
    pub fn lock(path: &Path, journal: Option<&Path>) -> Result<Directory> {
        let unusable = |error| ErrorKind::Invalid.because(format!("it cannot be used: {error}; give another --dir"));
        let path = std::path::absolute(path).map_err(unusable)?;
        btrlog_io::create_private_directory(&path).map_err(unusable)?;
        let handle = File::open(&path).map_err(unusable)?;
        await_release(|| handle.try_lock(), |error| matches!(error, TryLockError::WouldBlock)).map_err(|error| {
            match error {
                TryLockError::WouldBlock => {
                    ErrorKind::Conflict.because("it is in use by another node; stop that, or give another --dir")
                }
                TryLockError::Error(error) => unusable(error),
            }
        })?;
        let names = fs::read_dir(&path).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
        let names: Vec<_> = names.map_err(unusable)?;
        let is_expected = |name: &&std::ffi::OsString| {
            [IDENTITY.spare, JOURNAL, Resize::COPY_NAME, POLICY.name, POLICY.spare, "lost+found"]
                .iter()
                .any(|ours| name == ours)
                || journal.and_then(Path::file_name) == Some(name)
        };
        match names.iter().find(|name| !is_expected(name)).filter(|_| !names.iter().any(|name| name == IDENTITY.name)) {
            Some(name) => {
                Err(ErrorKind::Conflict.because(format!("it is not a node's, and holds {name:?}; give an empty --dir")))
            }
            None => Ok(Directory { path, handle, writing: Mutex::default() }),
        }
    }

    pub fn default_journal(&self) -> PathBuf {
        self.path.join(JOURNAL)
    }

    pub fn handle(&self) -> &File {
        &self.handle
    }

    /// Where the journal's contents wait while it is resized.
    pub fn resize_copy(&self) -> PathBuf {
        self.path.join(Resize::COPY_NAME)
    }

    /// Durable on return, since a copy that came back would be out of date.
    pub fn remove_resize_copy(&self) -> Result<()> {
        // If the last exchange was never synced, a power cut would bring back an identity that needs the copy.
        let removed = self.handle.sync_all().and_then(|()| fs::remove_file(self.resize_copy()));
        removed
            .and_then(|()| self.handle.sync_all())
            .map_err(failed(format!("its {} file cannot be removed", Resize::COPY_NAME)))
    }

    pub fn read_identity(&self) -> Result<Option<Identity>> {
        self.read(IDENTITY.name)
    }

    pub fn write_identity(&self, identity: &Identity) -> Result<()> {
        self.write(IDENTITY, identity)
    }

    /// The registry, as far as it says whom to serve and who the peers are.
    pub fn read_policy(&self) -> Result<Registry> {
        Ok(self.read(POLICY.name)?.unwrap_or_default())
    }

    pub fn write_policy(&self, registry: &Registry) -> Result<()> {
        let policy = Registry { revision: 0, ..registry.clone() };
        if self.read_policy().as_ref() == Ok(&policy) { Ok(()) } else { self.write(POLICY, &policy) }
    }

    /// Sets room aside for later versions of both documents, if there is any.
    pub fn reserve_room(&self) {
        let _writing = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        [IDENTITY, POLICY].into_iter().for_each(|pair| self.reserve(pair));
    }

    /// Removes the files of a node that has never served. The identity goes last, since it marks the directory as a
    /// node's.
    pub fn clear(&self) {
        for name in [POLICY.spare, POLICY.name, IDENTITY.spare, IDENTITY.name] {
            let _ = fs::remove_file(self.path.join(name));
        }
    }

    fn read<D: Document>(&self, name: &str) -> Result<Option<D>> {
        match fs::read(self.path.join(name)) {
            Ok(bytes) => D::decode(&format!("its {name} file"), &bytes).map(Some),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(failed(format!("its {name} file cannot be read"))(error)),
        }
    }

    /// Atomic, and durable on return.
    fn write(&self, pair: Pair, document: &impl Document) -> Result<()> {
        let _writing = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        let spare_path = self.path.join(pair.spare);
        let path = self.path.join(pair.name);
        let write = || {
            // If the last exchange was never synced, a power cut would make the spare the document again.
            self.handle.sync_all()?;
            let mut spare = self.open(pair.spare, true)?;
            // Shortening the file would give its room away.
            let padding = (spare.metadata()?.len() as usize).saturating_sub(document.encode().len());
            spare.write_all(&document.encode_padded(padding))?;
            spare.sync_all()?;
            match renameat_with(CWD, &spare_path, CWD, &path, RenameFlags::EXCHANGE) {
                // It is the first version, or the file system cannot exchange names.
                Err(Errno::NOENT | Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP) => fs::rename(&spare_path, &path)?,
                exchanged => exchanged?,
            }
            self.handle.sync_all()
        };
        write().map_err(|error: io::Error| {
            let advice = if error.kind() == io::ErrorKind::StorageFull { "free some space" } else { "check the disk" };
            ErrorKind::Other.because(format!("its {} file cannot be written: {error}; {advice}", pair.name))
        })?;
        self.reserve(pair);
        Ok(())
    }

    /// A failure shows when a write needs the room.
    fn reserve(&self, pair: Pair) {
        for file in [self.open(pair.spare, true), self.open(pair.name, false)].into_iter().flatten() {
            let _ = fallocate(&file, FallocateFlags::KEEP_SIZE, 0, pair.room);
        }
    }

    fn open(&self, name: &str, creates: bool) -> io::Result<File> {
        let open = || File::options().write(true).create(creates).mode(0o600).open(self.path.join(name));
        btrlog_io::as_owner_of(&self.handle.metadata()?, open)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::os::unix::fs::MetadataExt;

    use btrlog_proto::Rng;

    use super::*;

    #[test]
    fn a_document_alternates_between_two_files_and_a_torn_spare_does_no_harm() {
        let root = tempfile::tempdir().unwrap();
        let directory = Directory::lock(root.path(), None).unwrap();
        let mut identity = Identity::new(&mut Rng::from_entropy([1; 32]));
        let files = || {
            let about = [IDENTITY.name, IDENTITY.spare].map(|name| fs::metadata(root.path().join(name)).unwrap());
            assert!(about.iter().all(|it| it.blocks() * 512 >= IDENTITY.room && it.mode() & 0o077 == 0));
            BTreeSet::from(about.map(|it| it.ino()))
        };
        directory.write_identity(&identity).unwrap();
        let first = files();
        for length in [9000, 1, 0, 5000, 2] {
            identity.store_url = Some("x".repeat(length));
            directory.write_identity(&identity).unwrap();
            directory.open(IDENTITY.spare, false).unwrap().write_all(b"torn").unwrap();
            assert_eq!(directory.read_identity().unwrap().as_ref(), Some(&identity));
            assert_eq!(files(), first);
        }
    }
}
