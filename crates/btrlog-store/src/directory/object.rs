//! Objects: files that are created once.

use std::io::{self, ErrorKind};
use std::ops::Range;

use bytes::Bytes;
use rustix::io::Errno;

use super::folder::{Folder, Kind};
use super::{Directory, present, split};
use crate::Response;

impl Directory {
    pub(super) fn get(&self, key: &str, range: Range<u64>, size_max: u64) -> io::Result<Response> {
        let (path, name) = split(key);
        let Some(folder) = self.find(path)? else { return Ok(Response::Missing) };
        let Some(body) = folder.read(name, range, size_max, &self.downloads)? else {
            return Ok(Response::Missing);
        };
        folder.sync()?;
        Ok(Response::Object(body))
    }

    pub(super) fn create(&self, key: &str, body: &[Bytes]) -> io::Result<Response> {
        let (path, name) = split(key);
        // Spares the write when several nodes archive the same segment, and gives an answer on a full disk.
        if let Some(folder) = self.find(path)?
            && let Some(exists) = present(confirm(&folder, name))?
        {
            return Ok(exists);
        }
        let draft = self.scratch.draft(&self.open_root()?)?;
        draft.folder.write(&draft.name, body)?;
        self.publish(path, |folder| match draft.folder.link(&draft.name, folder, name) {
            Ok(()) => folder.sync().map(|()| Response::Created),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => confirm(folder, name),
            Err(error) => Err(error),
        })
    }

    pub(super) fn delete(&self, key: &str) -> io::Result<Response> {
        let (path, name) = split(key);
        if let Some(folder) = self.find(path)? {
            if let Some(Kind::File { .. }) = folder.kind(name)? {
                present(folder.remove(name))?;
            }
            folder.sync()?;
            self.remove_empty_folders(path);
        }
        Ok(Response::Deleted)
    }
}

fn confirm(folder: &Folder, name: &str) -> io::Result<Response> {
    match folder.kind(name)? {
        Some(Kind::File { .. }) => folder.sync().map(|()| Response::Exists),
        Some(Kind::Folder) => Err(Errno::ISDIR.into()),
        Some(Kind::Other) => Err(io::Error::other("something other than a file has that name")),
        None => Err(ErrorKind::NotFound.into()),
    }
}
