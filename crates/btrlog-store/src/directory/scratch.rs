//! The `.tmp` folder, where things are assembled before they get their name.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::folder::Folder;
use crate::nonce;

const FOLDER: &str = ".tmp";
/// Safety does not depend on this: an owner that was only asleep fails to publish, and its caller tries again.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);
const SWEEP_INTERVAL: Duration = Duration::from_secs(600);

pub(super) struct Scratch {
    path: PathBuf,
    swept: Mutex<Option<Instant>>,
}

/// A fresh name in the scratch folder. Whatever has that name is removed on drop.
pub(super) struct Draft {
    pub folder: Folder,
    pub name: String,
    path: PathBuf,
}

impl Scratch {
    pub fn new(root: &Path) -> Self {
        Self { path: root.join(FOLDER), swept: Mutex::new(None) }
    }

    pub fn draft(&self, root: &Folder) -> io::Result<Draft> {
        let folder = root.make_child(FOLDER)?;
        if self.sweep_is_due() {
            // Housekeeping must not fail a write.
            let _ = self.sweep();
        }
        let name = nonce()?;
        Ok(Draft { folder, path: self.path.join(&name), name })
    }

    fn sweep_is_due(&self) -> bool {
        let mut swept = self.swept.lock().unwrap_or_else(PoisonError::into_inner);
        let due = swept.is_none_or(|at| at.elapsed() >= SWEEP_INTERVAL);
        if due {
            *swept = Some(Instant::now());
        }
        due
    }

    fn sweep(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.path)?.flatten() {
            // The root may be a directory that others use, and may have had a `.tmp` before.
            let ours = entry.file_name().to_str().is_some_and(is_nonce);
            let age = entry.metadata().and_then(|metadata| metadata.modified()).ok().and_then(|at| at.elapsed().ok());
            if ours && age.is_some_and(|age| age >= ABANDONED_AFTER) {
                // It is renamed first, or an owner that wakes now could publish a half-removed document.
                let claimed = self.path.join(nonce()?);
                if fs::rename(entry.path(), &claimed).is_ok() {
                    remove(&claimed);
                }
            }
        }
        Ok(())
    }
}

impl Draft {
    pub fn make_folder(&self) -> io::Result<Folder> {
        self.folder.make_child(&self.name)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        remove(&self.path);
    }
}

pub(super) fn is_nonce(text: &str) -> bool {
    text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// What this fails to remove is left to a later sweep.
fn remove(path: &Path) {
    if fs::remove_file(path).is_err_and(|error| error.kind() != ErrorKind::NotFound) {
        let _ = fs::remove_dir_all(path);
    }
}
