//! Lists objects and folders in the order that a bucket would.

use std::io;

use rustix::fs::FileType;

use super::folder::{Folder, Kind};
use super::{Directory, present, split};
use crate::{Entry, Response, key};

/// Each further look at a folder takes a removal within the microseconds of the last.
const LOOKS_MAX: usize = 64;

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
    // As in a bucket, a key that is created before an earlier one is removed shows if that one does not.
    let mut after = after.to_owned();
    for _ in 0..LOOKS_MAX {
        let Some(removed) = look(folder, prefix, &after, limit, entries)? else { break };
        after = removed;
    }
    Ok(())
}

/// Returns the folder's last key if that was removed meanwhile.
fn look(
    folder: &Folder,
    prefix: &str,
    after: &str,
    limit: usize,
    entries: &mut Vec<Entry>,
) -> io::Result<Option<String>> {
    let mut names = children(folder)?;
    // Sorting is most of the cost of a listing that starts near the end of a large folder.
    let passed = after.strip_prefix(prefix).unwrap_or_default();
    names.retain(|name| name.as_str() > passed || passed.starts_with(name));
    names.sort_unstable();
    // A name that is removed and created again during the listing may be read twice.
    names.dedup();
    let (mut shown, mut removed) = (false, None);
    for name in names {
        removed = None;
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
        } else if *key > *after {
            match folder.kind(&name)? {
                Some(Kind::File { size, written_at }) => {
                    entries.push(Entry { key, size, written_at });
                    shown = true;
                }
                Some(_) => {}
                None => removed = Some(key),
            }
        }
    }
    if shown {
        folder.sync()?;
    }
    Ok(removed)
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
