//! Documents: folders in which one rename is a compare-and-swap. The parent module says why that is correct.

use std::collections::HashMap;
use std::fmt;
use std::io::{self, ErrorKind};
use std::sync::{Mutex, PoisonError};

use bytes::Bytes;

use super::folder::{Folder, Kind};
use super::reserve::Claim;
use super::scratch::is_nonce;
use super::{Directory, RACES_MAX, present, split};
use crate::{Response, Version, nonce};

const HEAD: &str = "head-";
const BODY: &str = "body-";
const FIRST: u64 = 1;
/// A trim only lengthens a few numbers in a manifest. An append to a chain adds more.
const GROWTH_MAX: u64 = 32;
const REMEMBERED_MAX: usize = 1024;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Stamp {
    number: u64,
    nonce: String,
}

impl Stamp {
    fn parse(text: &str) -> Option<Self> {
        let (number, nonce) = text.split_once('-').filter(|(_, nonce)| is_nonce(nonce))?;
        Some(Self { number: number.parse().ok().filter(|number| *number < u64::MAX)?, nonce: nonce.into() })
    }

    fn head(&self) -> String {
        format!("{HEAD}{self}")
    }

    fn body(&self) -> String {
        format!("{BODY}{self}")
    }

    fn version(&self) -> Version {
        Version(self.to_string())
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.number, self.nonce)
    }
}

/// A version of each recent document that this process has synced, so that polling an unchanged one costs no sync.
#[derive(Default)]
pub(super) struct DurableVersions(Mutex<HashMap<String, Stamp>>);

impl DurableVersions {
    fn contains(&self, key: &str, stamp: &Stamp) -> bool {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(key) == Some(stamp)
    }

    fn insert(&self, key: &str, stamp: &Stamp) {
        let mut versions = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if versions.len() >= REMEMBERED_MAX {
            versions.clear();
        }
        versions.insert(key.into(), stamp.clone());
    }
}

impl Directory {
    pub(super) fn load(&self, key: &str) -> io::Result<Response> {
        let Some((parent, folder)) = self.find_document(key)? else { return Ok(Response::Missing) };
        let mut last_names = None;
        let mut changing = false;
        for _ in 0..RACES_MAX {
            let names = folder.names()?.collect::<io::Result<Vec<_>>>()?;
            // A listing that overlaps a rename may show both names, or neither.
            let head = names.iter().filter_map(|name| Stamp::parse(name.strip_prefix(HEAD)?)).max();
            if let Some(stamp) = head
                && let Some(body) =
                    folder.read(&stamp.body(), 0..u64::MAX, btrlog_proto::limits::DOCUMENT_SIZE_MAX, &self.downloads)?
            {
                if !self.durable.contains(key, &stamp) {
                    // The first version appears by a rename in the parent. Later ones need no sync there, because
                    // their swapper was shown the first.
                    if stamp.number == FIRST { &parent } else { &folder }.sync()?;
                    self.durable.insert(key, &stamp);
                }
                return Ok(Response::Document { body, version: stamp.version() });
            }
            changing |= last_names.is_some_and(|last| last != names);
            last_names = Some(names);
        }
        Err(match changing {
            true => io::Error::new(ErrorKind::Interrupted, "it is replaced faster than it can be read"),
            false => io::Error::new(ErrorKind::InvalidData, "its folder has lost the head or the body file"),
        })
    }

    /// Needs no sync: `known` was durable when it was shown.
    pub(super) fn reload(&self, key: &str, known: &Version) -> io::Result<Response> {
        if let Some(stamp) = Stamp::parse(&known.0)
            && let Some((_, folder)) = self.find_document(key)?
            && folder.kind(&stamp.head())?.is_some()
        {
            return Ok(Response::Unchanged);
        }
        self.load(key)
    }

    pub(super) fn create_document(&self, key: &str, body: Bytes) -> io::Result<Response> {
        if self.find_document(key)?.is_some() {
            return Ok(Response::Conflict);
        }
        let stamp = Stamp { number: FIRST, nonce: nonce()? };
        let draft = self.scratch.draft(&self.open_root()?)?;
        let assemble = || {
            let folder = draft.make_folder()?;
            folder.write(&stamp.body(), &[body])?;
            folder.write(&stamp.head(), &[])?;
            folder.sync()
        };
        present(assemble())?
            .ok_or_else(|| io::Error::new(ErrorKind::Interrupted, "another process removed its temporary folder"))?;
        let (path, name) = split(key);
        self.publish(path, |parent| match draft.folder.rename(&draft.name, parent, &folder_name(name)) {
            Ok(()) => {
                parent.sync()?;
                self.durable.insert(key, &stamp);
                Ok(Response::Swapped(stamp.version()))
            }
            Err(error) if matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists) => {
                Ok(Response::Conflict)
            }
            Err(error) => Err(error),
        })
    }

    pub(super) fn swap(&self, key: &str, expected: &Version, body: Bytes) -> io::Result<Response> {
        let old = Stamp::parse(&expected.0)
            .ok_or_else(|| io::Error::new(ErrorKind::InvalidInput, "the expected version is from another store"))?;
        let Some((_, folder)) = self.find_document(key)? else { return Ok(Response::Conflict) };
        // This check only spares a write that cannot win. It is the rename that decides.
        if folder.kind(&old.head())?.is_none() {
            return Ok(Response::Conflict);
        }
        let new = Stamp { number: old.number + 1, nonce: nonce()? };
        let claim = match folder.kind(&old.body())? {
            Some(Kind::File { size, .. }) if body.len() as u64 <= size + GROWTH_MAX => Claim::All,
            _ => Claim::Half,
        };
        self.reserve.draw(&self.original, claim, || {
            let written = folder.write(&new.body(), std::slice::from_ref(&body)).and_then(|()| folder.sync());
            written.inspect_err(|_| _ = folder.remove(&new.body()))
        })?;
        // After any other error the rename may have happened, so the body has to stay.
        if present(folder.rename(&old.head(), &folder, &new.head()))?.is_none() {
            let _ = folder.remove(&new.body());
            return Ok(Response::Conflict);
        }
        folder.sync()?;
        self.durable.insert(key, &new);
        prune(&folder, &new);
        Ok(Response::Swapped(new.version()))
    }

    /// The document's parent folder and its own.
    fn find_document(&self, key: &str) -> io::Result<Option<(Folder, Folder)>> {
        let (path, name) = split(key);
        let Some(parent) = self.find(path)? else { return Ok(None) };
        Ok(present(parent.child(&folder_name(name)))?.map(|folder| (parent, folder)))
    }
}

fn folder_name(name: &str) -> String {
    format!(".{name}.doc")
}

/// What this fails to remove is left to the next swap.
fn prune(folder: &Folder, durable: &Stamp) {
    for name in folder.names().into_iter().flatten().map_while(Result::ok) {
        let stamp = name.strip_prefix(BODY).and_then(Stamp::parse);
        if stamp.is_some_and(|stamp| stamp.number <= durable.number && stamp != *durable) {
            let _ = folder.remove(&name);
        }
    }
}
