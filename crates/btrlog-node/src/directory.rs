//! A node's directory: its lock, its identity file, and its copy of the registry.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use btrlog_proto::format::document::Document;
use btrlog_proto::format::registry::Registry;
use btrlog_proto::node::Identity;

use crate::{ErrorKind, Result, await_release, failed};

const IDENTITY: &str = "identity";
const IDENTITY_DRAFT: &str = "identity.new";
const JOURNAL: &str = "journal";
const POLICY: &str = "policy";

#[derive(Debug)]
pub(crate) struct Directory {
    path: PathBuf,
    /// Holds the lock.
    handle: File,
}

impl Directory {
    /// Creates the directory if need be. `journal` may lie in it.
    pub fn lock(path: &Path, journal: Option<&Path>) -> Result<Directory> {
        let unusable = |error| ErrorKind::Invalid.because(format!("it cannot be used: {error}; give another --dir"));
        let path = std::path::absolute(path).map_err(unusable)?;
        create_durably(&path).map_err(unusable)?;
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
            [IDENTITY_DRAFT, JOURNAL, POLICY, "lost+found"].iter().any(|ours| name == ours)
                || journal.and_then(Path::file_name) == Some(name)
        };
        match names.iter().find(|name| !is_expected(name)).filter(|_| !names.iter().any(|name| name == IDENTITY)) {
            Some(name) => {
                Err(ErrorKind::Conflict.because(format!("it is not a node's, and holds {name:?}; give an empty --dir")))
            }
            None => Ok(Directory { path, handle }),
        }
    }

    pub fn default_journal(&self) -> PathBuf {
        self.path.join(JOURNAL)
    }

    pub fn read_identity(&self) -> Result<Option<Identity>> {
        self.read(IDENTITY)
    }

    pub fn write_identity(&self, identity: &Identity) -> Result<()> {
        self.write(IDENTITY, identity)
    }

    /// The registry, as far as it says whom to serve and who the peers are.
    pub fn read_policy(&self) -> Result<Registry> {
        Ok(self.read(POLICY)?.unwrap_or_default())
    }

    pub fn write_policy(&self, registry: &Registry) -> Result<()> {
        let policy = Registry { revision: 0, ..registry.clone() };
        if self.read_policy().as_ref() == Ok(&policy) { Ok(()) } else { self.write(POLICY, &policy) }
    }

    fn read<D: Document>(&self, name: &str) -> Result<Option<D>> {
        match fs::read(self.path.join(name)) {
            Ok(bytes) => D::decode(&format!("its {name} file"), &bytes).map(Some),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(failed(format!("its {name} file cannot be read"))(error)),
        }
    }

    /// Atomic, and durable on return.
    fn write(&self, name: &str, document: &impl Document) -> Result<()> {
        let draft_path = self.path.join(name).with_extension("new");
        let write = || {
            let mut draft = File::create(&draft_path)?;
            draft.write_all(&document.encode())?;
            draft.sync_all()?;
            fs::rename(&draft_path, self.path.join(name))?;
            self.handle.sync_all()
        };
        write().map_err(failed(format!("its {name} file cannot be written")))
    }
}

/// A directory that a power cut could take back would take the journal with it.
fn create_durably(path: &Path) -> io::Result<()> {
    let Some(parent) = path.parent().filter(|_| !path.exists()) else { return Ok(()) };
    create_durably(parent)?;
    fs::create_dir_all(path)?;
    File::open(parent)?.sync_all()
}
