//! The directories that a restore fills. They are emptied again unless it finishes.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use btrlog::ErrorKind;
use btrlog_io::in_parallel_up_to;

use super::replay::Stop;
use super::{Restore, backup_manifest};
use crate::archive::{Backup, NewTablespace, Patches, Tar};
use crate::{Error, Event, Observer, Result};

/// PostgreSQL does not start without it, so it is written last.
pub const CONTROL_FILE: &str = "global/pg_control";

/// In the data directory of a copy.
const TABLESPACES_OF_COPY: &str = "tablespaces";
/// So many threads sync so many files each, since a file system serves syncs that come together at once.
const SYNC_THREADS: usize = 16;
const SYNC_BATCH_SIZE: usize = 32;

#[derive(Debug)]
struct Directory {
    path: PathBuf,
    existed: bool,
    /// Holds a lock against another restore.
    _handle: File,
}

#[derive(Debug)]
pub struct Directories {
    /// The data directory, and then the tablespaces.
    all: Vec<Directory>,
    /// By where tablespaces were, the OID of the last that has been given that place.
    holders: BTreeMap<PathBuf, u32>,
    /// Each tablespace's index in `all`.
    by_oid: BTreeMap<u32, usize>,
    is_finished: bool,
}

pub fn create_file(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

pub fn create_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

impl Directory {
    fn prepare(path: &Path, advice: &str) -> Result<Directory> {
        let failed =
            |error| Error::new(ErrorKind::Other, format!("cannot restore into {}: {error}: {advice}", path.display()));
        let existed = path.try_exists().map_err(failed)?;
        // Unlike the directory itself, its parents must stay open to the server's user.
        path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| create_directory(path)).map_err(failed)?;
        let (path, handle) = (path.canonicalize().map_err(failed)?, File::open(path).map_err(failed)?);
        if matches!(handle.try_lock(), Err(fs::TryLockError::WouldBlock))
            || fs::read_dir(&path).map_err(failed)?.next().is_some()
        {
            return Err(Error::new(
                ErrorKind::Conflict,
                format!("{} is in use or not empty: {advice}", path.display()),
            ));
        }
        fs::set_permissions(&path, Permissions::from_mode(0o700)).map_err(failed)?;
        Ok(Directory { path, existed, _handle: handle })
    }

    fn clear(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.path)? {
            let path = entry?.path();
            fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path))?;
        }
        if self.existed { Ok(()) } else { fs::remove_dir(&self.path) }
    }
}

impl Directories {
    pub fn prepare(data: &Path) -> Result<Directories> {
        let all = vec![Directory::prepare(data, "give an empty or a new directory")?];
        Ok(Directories { all, holders: BTreeMap::new(), by_oid: BTreeMap::new(), is_finished: false })
    }

    /// Prepares the backup's tablespaces and those that the replay makes, unless it has done so before.
    pub fn add_tablespaces(&mut self, restore: &Restore, backup: &Backup, stop: &Stop) -> Result<()> {
        let saved = backup.tars.iter().filter_map(|tar| tar.tablespace.as_ref());
        let saved = saved.map(|(oid, origin)| (*oid, Path::new(origin), backup.start));
        let tablespaces = saved.chain(stop.tablespaces.iter().map(|(made_at, it)| (it.oid, &*it.path, *made_at)));
        let origins = || tablespaces.clone().map(|(_, origin, _)| origin);
        if let Some((old, _)) =
            restore.tablespaces.iter().find(|it| !origins().any(|origin| origin == Path::new(&it.0)))
        {
            let known: Vec<_> = origins().collect();
            return Err(Error::invalid(format!("the server had no tablespace at {old:?}: it had {known:?}")));
        }
        for (oid, origin, made_at) in tablespaces {
            if self.by_oid.contains_key(&oid) {
                continue;
            }
            let index = match self.holders.get(origin).map(|holder| (self.by_oid[holder], stop.drops.get(holder))) {
                Some((index, Some(dropped_at))) if *dropped_at < made_at => index,
                // An earlier restore has moved that one away, and this one was made in its place.
                Some((index, _)) => {
                    self.add(Directory::prepare(&self.all[index].path.join(oid.to_string()), "remove it")?)
                }
                None => self.add(self.prepare_tablespace(restore, oid, origin)?),
            };
            self.holders.insert(origin.into(), oid);
            self.by_oid.insert(oid, index);
        }
        Ok(())
    }

    fn add(&mut self, directory: Directory) -> usize {
        self.all.push(directory);
        self.all.len() - 1
    }

    fn prepare_tablespace(&self, restore: &Restore, oid: u32, origin: &Path) -> Result<Directory> {
        let advice = format!("move the tablespace with --tablespace {}=DIR", origin.display());
        let path = match restore.tablespaces.iter().find(|it| Path::new(&it.0) == origin) {
            Some((_, new)) => new,
            // Even an empty directory may be production's.
            None if restore.is_copy => &self.data().join(format!("{TABLESPACES_OF_COPY}/{oid}")),
            None if origin.is_absolute() => origin,
            None => return Err(Error::invalid(format!("{} is no absolute path: {advice}", origin.display()))),
        };
        Directory::prepare(path, &advice)
    }

    /// Whether it goes elsewhere than its record says.
    pub fn has_moved(&self, tablespace: &NewTablespace) -> bool {
        tablespace.path.canonicalize().ok().as_ref() != Some(&self.all[self.by_oid[&tablespace.oid]].path)
    }

    /// They keep the server out of the old places of the tablespaces that the replay makes.
    pub fn patches(&self, stop: &Stop) -> Patches {
        let moved = stop.tablespaces.iter().map(|it| &it.1).filter(|it| self.has_moved(it));
        Patches { bytes: moved.flat_map(|it| it.patches.bytes.clone()).collect() }
    }

    pub fn data(&self) -> &Path {
        &self.all[0].path
    }

    pub fn of(&self, tar: &Tar) -> &Path {
        &self.all[tar.tablespace.as_ref().map_or(0, |(oid, _)| self.by_oid[oid])].path
    }

    /// So that a disk which is full or failing says so before anything is fenced.
    pub fn sync(&self) -> Result<()> {
        self.all.iter().try_for_each(|directory| settle(&directory.path, None))
    }

    /// Links the tablespaces, syncs every file, and then lets the server start.
    pub fn finish(&mut self, control_file: &[u8], observe: Observer<'_>) -> Result<()> {
        let within_data = |index: usize| self.all[index].path.strip_prefix(self.data()).ok()?.to_str();
        let inner: Vec<_> = self.by_oid.iter().filter_map(|(oid, index)| Some((*oid, within_data(*index)?))).collect();
        backup_manifest::amend(self.data(), &inner)?;
        for (oid, index) in &self.by_oid {
            let link = self.data().join(format!("pg_tblspc/{oid}"));
            symlink(&self.all[*index].path, &link).map_err(Error::file("create", &link))?;
        }
        let owner = self.owner().map_err(Error::file("examine", self.data()))?;
        if owner.is_some_and(|(user, _)| user == 0) {
            let path = self.data().display();
            observe(Event::Warning(format!("PostgreSQL does not run as root: run `chown -R postgres:` on {path}")));
        }
        for Directory { path, .. } in &self.all {
            settle(path, owner)?;
            path.parent().into_iter().try_for_each(sync)?;
        }
        let path = self.data().join(CONTROL_FILE);
        create_file(&path).and_then(|mut file| file.write_all(control_file)).map_err(Error::file("write", &path))?;
        settle(&self.data().join("global"), owner)?;
        self.is_finished = true;
        Ok(())
    }

    /// Root restores for whoever owned the data directory, or else its parent.
    fn owner(&self) -> io::Result<Option<(u32, u32)>> {
        let Directory { path, existed, .. } = &self.all[0];
        let model = path.parent().filter(|_| !existed).unwrap_or(path).metadata()?;
        Ok(rustix::process::geteuid().is_root().then(|| (model.uid(), model.gid())))
    }
}

fn sync(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).map_err(Error::file("sync", path))
}

/// Each file, link and directory of a tree, with whether it is a link.
fn walk(root: &Path) -> impl Iterator<Item = io::Result<(PathBuf, bool)>> {
    let (mut first, mut open) = (Some(root.to_owned()), Vec::<fs::ReadDir>::new());
    let mut step = move || {
        let path = loop {
            let Some(listing) = open.last_mut() else { break first.take() };
            match listing.next() {
                Some(entry) => break Some(entry?.path()),
                None => _ = open.pop(),
            }
        };
        let Some(path) = path else { return Ok(None) };
        let kind = path.symlink_metadata()?.file_type();
        open.extend(kind.is_dir().then(|| fs::read_dir(&path)).transpose()?);
        Ok(Some((path, kind.is_symlink())))
    };
    std::iter::from_fn(move || step().transpose())
}

/// Hands over and syncs a tree.
fn settle(root: &Path, owner: Option<(u32, u32)>) -> Result<()> {
    let mut paths = walk(root);
    let batches = std::iter::from_fn(|| {
        let batch = paths.by_ref().take(SYNC_BATCH_SIZE).collect::<io::Result<Vec<_>>>();
        Some(batch.map_err(Error::file("finish", root))).filter(|it| !it.as_ref().is_ok_and(Vec::is_empty))
    });
    let settle_all = |batch: Vec<(PathBuf, bool)>| {
        for (path, _) in &batch {
            let handed = owner.map_or(Ok(()), |(user, group)| lchown(path, Some(user), Some(group)));
            handed.map_err(Error::file("finish", path))?;
        }
        batch.iter().filter(|(_, is_link)| !is_link).try_for_each(|(path, _)| sync(path))
    };
    in_parallel_up_to(SYNC_THREADS, batches, settle_all, Ok, Error::no_thread)
}

impl Drop for Directories {
    fn drop(&mut self) {
        self.all.iter().rev().filter(|_| !self.is_finished).for_each(|directory| _ = directory.clear());
    }
}
