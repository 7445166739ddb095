//! Lists objects and folders in the order that a bucket would.

use std::io;

use rustix::fs::FileType;

use super::folder::{Folder, Kind};
use super::{Directory, present, split};
use crate::{Entry, Response, key};

impl Directory {
    pub(super) fn list(&self, prefix: &str, after: &str, limit: usize) -> io::Result<Response> {
        let mut entries = Vec::new();
        if let Some(folder) = self.find(prefix)? {
            walk(&folder, prefix, after, limit, &mut entries)?;
        }
        Ok(Response::Listed(entries))
    }

    pub(super) fn folders(&self, prefix: &str) -> io::Result<Response> {
        let (path, start) = split(prefix);
        let Some(folder) = self.find(path)? else { return Ok(Response::Folders(Vec::new())) };
        let mut names: Vec<_> =
            children(&folder)?.iter().filter_map(|name| name.strip_suffix('/')).map(String::from).collect();
        names.retain(|name| name.starts_with(start));
        names.sort_unstable();
        if !names.is_empty() {
            folder.sync()?;
        }
        Ok(Response::Folders(names))
    }
}

fn walk(folder: &Folder, prefix: &str, after: &str, limit: usize, entries: &mut Vec<Entry>) -> io::Result<()> {
    let mut names = children(folder)?;
    // Sorting is most of the cost of a listing that starts near the end of a large folder.
    let passed = after.strip_prefix(prefix).unwrap_or_default();
    names.retain(|name| name.as_str() > passed || passed.starts_with(name));
    names.sort_unstable();
    // A name that is removed and created again during the listing may be read twice.
    names.dedup();
    let mut shown = false;
    for name in names {
        if entries.len() >= limit {
            break;
        }
        let key = format!("{prefix}{name}");
        if name.ends_with('/') {
            if (*key > *after || after.starts_with(&key))
                && let Some(child) = present(folder.child(&name))?
            {
                walk(&child, &key, after, limit, entries)?;
            }
        } else if *key > *after
            && let Some(Kind::File { size }) = folder.kind(&name)?
        {
            entries.push(Entry { key, size });
            shown = true;
        }
    }
    if shown { folder.sync() } else { Ok(()) }
}

/// The names that can be part of a key. A folder's gets a slash, so that it sorts as the keys inside it do.
fn children(folder: &Folder) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    // A folder that was removed after we opened it was empty.
    for entry in present(folder.entries())?.into_iter().flatten() {
        let (name, file_type) = entry?;
        if key::check(&name).is_ok() {
            let is_folder = match file_type {
                FileType::Unknown | FileType::Symlink => matches!(folder.kind(&name)?, Some(Kind::Folder)),
                known => known == FileType::Directory,
            };
            names.push(if is_folder { name + "/" } else { name });
        }
    }
    Ok(names)
}
