//! A store in a local directory, which any number of processes may share without a lock.
//!
//! ```text
//! a/b                                the object a/b: a plain file
//! a/.m.doc/head-<number>-<nonce>     the document a/m: an empty file, whose name is the current version
//! a/.m.doc/body-<number>-<nonce>     that version's content
//! .tmp/<nonce>                       an object or a document that is being created
//! .reserve/<number>                  an empty file that has space set aside
//! ```
//!
//! No part of a key starts with a dot, so keys and internal names never meet. We rely on the file system for atomic
//! `link` and `rename`, across a power cut too, and on nothing being durable before it is synced.
//!
//! # Objects
//!
//! An object is written and synced in `.tmp`, then linked to its key, which fails if the key is taken. So it is whole
//! whenever it is visible. Its folder is synced next: two syncs in all.
//!
//! # Documents
//!
//! A swap writes the new body, syncs it and its folder, **renames the head from the expected version to the new one**
//! and syncs the folder again. The rename is the compare-and-swap: it fails unless its source exists. There is exactly
//! one head, and a name that it has left never returns, so a swapper may sleep at any point, for any time. It holds up
//! nobody, and its rename fails if anyone got ahead.
//!
//! The winner then removes all other bodies whose number is not above its own. Each is either superseded, durably, or
//! needs a head that is gone. That includes what crashed swappers left.
//!
//! The first version is assembled in `.tmp` and its folder renamed into place. That fails if the target is a folder
//! with anything in it, and a document's folder always has its head. For the same reason a load says "missing" only if
//! there is no folder; if a swap hides the head or removes the body under it, it looks again.
//!
//! # What is shown is durable
//!
//! Another process may have linked or renamed and not yet synced, so whoever reports a name first syncs the folder
//! that holds it. The folders above need no sync, because **nothing is put into a folder until the folder's own name is
//! durable**: a writer that finds a folder empty syncs its parent first. Opening the store does this for the root.
//!
//! A delete removes the folders that it leaves empty. Writers work through open folders, not paths, so one that loses
//! its folder gets an error and starts over. It cannot land in a namesake that nobody has synced.

mod direct;
mod document;
mod folder;
mod listing;
mod object;
mod reserve;
mod scratch;
#[cfg(test)]
mod tests;

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use btrlog_proto::format::slot::SEAL_SIZE;
use rustix::io::Errno;

use crate::{Failure, FailureKind, Outcome, Request, Response, failure};
use folder::Folder;
use reserve::{Claim, Reserve};

/// How often a request starts over because another process changed something under it.
const RACES_MAX: usize = 100;

pub(crate) struct Directory {
    root: PathBuf,
    /// The root is held open, so that its inode number is not given to another directory.
    original: Folder,
    scratch: scratch::Scratch,
    reserve: Reserve,
    durable: document::DurableVersions,
    downloads: crate::downloads::Downloads,
}

impl Directory {
    /// Also returns the absolute path.
    pub fn open(path: &Path) -> Result<(Self, String), Failure> {
        let root = make_root(path).map_err(explain)?;
        let url = root.to_str().ok_or_else(|| failure(FailureKind::Invalid, "its absolute path is not UTF-8"))?.into();
        let original = Folder::open(&root).map_err(explain)?;
        Ok((
            Self {
                original,
                scratch: scratch::Scratch::new(&root),
                reserve: Reserve::default(),
                durable: Default::default(),
                downloads: Default::default(),
                root,
            },
            url,
        ))
    }

    pub fn perform(&self, request: Request) -> Outcome {
        let outcome = match request {
            Request::Create { .. } | Request::Delete { .. } | Request::Swap { .. } => self.change(request),
            _ => self.dispatch(request),
        };
        outcome.map_err(explain)
    }

    fn change(&self, request: Request) -> io::Result<Response> {
        let root = self.open_root()?;
        btrlog_io::as_owner_of(&root.metadata()?, || {
            self.reserve.refill(&root);
            let outcome = match request {
                // A log in mode `bucket` that its writer has left open cannot be deleted without a seal.
                Request::Create { .. } if request.upload_size() as u64 == SEAL_SIZE => {
                    self.reserve.draw(&root, Claim::All, || self.dispatch(request.clone()))
                }
                _ => self.dispatch(request),
            };
            self.reserve.refill(&root);
            outcome
        })
    }

    fn dispatch(&self, request: Request) -> io::Result<Response> {
        match request {
            Request::Get { key, size_max } => self.get(&key, 0..u64::MAX, size_max),
            Request::GetPart { key, range } => self.get(&key, range, u64::MAX),
            Request::Compute(_) => unreachable!("the store runs a job itself"),
            Request::Create { key, body } => self.create(&key, &body),
            Request::Delete { key } => self.delete(&key),
            Request::Load { key } => self.load(&key),
            Request::Reload { key, known } => self.reload(&key, &known),
            Request::Swap { key, expected: None, body } => self.create_document(&key, body),
            Request::Swap { key, expected: Some(version), body } => self.swap(&key, &version, body),
            Request::List { prefix, after, limit } => self.list(&prefix, after.as_deref().unwrap_or(""), limit),
            Request::Folders { prefix } => self.folders(&prefix),
        }
    }

    pub fn purge(&self, prefix: &str) -> Result<(), Failure> {
        let path = prefix.trim_end_matches('/');
        let remove = || {
            self.open_root()?;
            // A write that was still under way may add a name behind the walk.
            for _ in 0..RACES_MAX {
                match present(fs::remove_dir_all(self.root.join(path))) {
                    Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {}
                    result => return result.map(drop),
                }
            }
            Err(io::Error::new(ErrorKind::Interrupted, "another process keeps writing to it"))
        };
        remove().map_err(explain)?;
        self.remove_empty_folders(split(path).0);
        Ok(())
    }

    /// An unmounted disk, or a new directory of the same name, must not pass for the store: a node would upload into
    /// it, and then drop the only other copies.
    fn open_root(&self) -> io::Result<Folder> {
        let root = Folder::open(&self.root)?.setting_access()?;
        match root.is_same_as(&self.original)? {
            true => Ok(root),
            false => {
                Err(io::Error::new(ErrorKind::NotFound, "another directory has taken its place since it was opened"))
            }
        }
    }

    /// Opens a folder if it exists.
    fn find(&self, path: &str) -> io::Result<Option<Folder>> {
        let root = self.open_root()?;
        if path.is_empty() { Ok(Some(root)) } else { present(root.child(path)) }
    }

    /// Makes the folder `path` and lets `put` add a name to it, starting over if a delete removes the folder.
    fn publish<T>(&self, path: &str, put: impl Fn(&Folder) -> io::Result<T>) -> io::Result<T> {
        for _ in 0..RACES_MAX {
            let root = self.open_root()?;
            let folder = path.split_terminator('/').try_fold(root, |parent, name| parent.durable_child(name));
            if let Some(result) = present(folder.and_then(|folder| put(&folder)))? {
                return Ok(result);
            }
        }
        Err(io::Error::new(ErrorKind::Interrupted, "another process removed its folder or its temporary file"))
    }

    fn remove_empty_folders(&self, mut path: &str) {
        while !path.is_empty() && fs::remove_dir(self.root.join(path)).is_ok() {
            path = split(path).0;
        }
    }
}

fn make_root(path: &Path) -> io::Result<PathBuf> {
    btrlog_io::create_private_directory(path).map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => Errno::NOTDIR.into(),
        _ => error,
    })?;
    let root = fs::canonicalize(path)?;
    // Every ancestor is synced, whoever made it, since that process may not have synced yet.
    for parent in root.ancestors().skip(1) {
        match Folder::open(parent).and_then(|folder| folder.sync()) {
            // One that we may not read, or on a file system that takes no writes, was not made for this store.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem | ErrorKind::InvalidInput
                ) => {}
            result => result?,
        }
    }
    Ok(root)
}

/// A key's folder, which is empty for the root, and its last part.
fn split(key: &str) -> (&str, &str) {
    key.rsplit_once('/').unwrap_or(("", key))
}

fn present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

fn explain(error: io::Error) -> Failure {
    use FailureKind::{Broken, Denied, Invalid, Transient};
    let out_of_files = matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE));
    let (kind, advice) = match error.kind() {
        _ if out_of_files => (Transient, "raise the limit on open files"),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => (Transient, "free some space, or trim or delete a log"),
        ErrorKind::Interrupted | ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::OutOfMemory => {
            (Transient, "try again")
        }
        ErrorKind::PermissionDenied => (Denied, "check the directory's owner and mode"),
        ErrorKind::ReadOnlyFilesystem => (Denied, "mount it for writing"),
        ErrorKind::InvalidInput | ErrorKind::InvalidFilename => (Invalid, "check the path and the request"),
        ErrorKind::NotADirectory | ErrorKind::IsADirectory => (Broken, "move what is in the way, or use another path"),
        ErrorKind::InvalidData => (Broken, "then restore it"),
        ErrorKind::NotFound => (Broken, "check that the store's directory is still there"),
        _ => (Broken, "check the disk and the store's files"),
    };
    failure(kind, format!("{error}; {advice}"))
}
