//! The directories that a restore fills. They are emptied again unless it finishes.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use btrlog::ErrorKind;

use super::Restore;
use crate::archive::Backup;
use crate::{Error, Event, Observer, Result};

/// PostgreSQL does not start without it, so it is written last.
pub const CONTROL_FILE: &str = "global/pg_control";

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
    /// For each of the backup's tar files, its index in `all`.
    of_tars: Vec<usize>,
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
        let failed = Error::file("restore into", path);
        let existed = path.try_exists().map_err(&failed)?;
        // Unlike the directory itself, its parents must stay open to the server's user.
        path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| create_directory(path)).map_err(&failed)?;
        let (path, handle) = (path.canonicalize().map_err(&failed)?, File::open(path).map_err(&failed)?);
        if matches!(handle.try_lock(), Err(fs::TryLockError::WouldBlock))
            || fs::read_dir(&path).map_err(&failed)?.next().is_some()
        {
            return Err(Error::new(
                ErrorKind::Conflict,
                format!("{} is in use or not empty: {advice}", path.display()),
            ));
        }
        fs::set_permissions(&path, Permissions::from_mode(0o700)).map_err(&failed)?;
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
    pub fn prepare(restore: &Restore, backup: &Backup) -> Result<Directories> {
        let tablespaces = || backup.tars.iter().filter_map(|tar| tar.tablespace.as_ref());
        let is_same = |one: &str, other: &str| Path::new(one) == Path::new(other);
        if let Some((old, _)) =
            restore.tablespaces.iter().find(|it| !tablespaces().any(|known| is_same(&known.1, &it.0)))
        {
            let known: Vec<_> = tablespaces().map(|it| &it.1).collect();
            return Err(Error::invalid(format!("the backup has no tablespace at {old:?}: it has {known:?}")));
        }
        let data = Directory::prepare(&restore.directory, "give an empty or a new directory")?;
        let mut directories = Directories { all: vec![data], of_tars: Vec::new(), is_finished: false };
        for tar in &backup.tars {
            directories.of_tars.push(tar.tablespace.as_ref().map_or(0, |_| directories.all.len()));
            let Some((_, old)) = &tar.tablespace else { continue };
            let advice = format!("move the tablespace with --tablespace {old}=DIR");
            let path = match restore.tablespaces.iter().find(|it| is_same(&it.0, old)) {
                Some((_, new)) => new,
                None if old.starts_with('/') => Path::new(old),
                None => return Err(Error::invalid(format!("{old} is no absolute path: {advice}"))),
            };
            directories.all.push(Directory::prepare(path, &advice)?);
        }
        Ok(directories)
    }

    pub fn data(&self) -> &Path {
        &self.all[0].path
    }

    pub fn of_tar(&self, tar: usize) -> &Path {
        &self.all[self.of_tars[tar]].path
    }

    /// Syncs every file, and then lets the server start.
    pub fn finish(&mut self, control_file: &[u8], observe: Observer<'_>) -> Result<()> {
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

/// Hands over and syncs a tree, from its leaves up.
fn settle(path: &Path, owner: Option<(u32, u32)>) -> Result<()> {
    let failed = Error::file("finish", path);
    let kind = path.symlink_metadata().map_err(&failed)?.file_type();
    if kind.is_dir() {
        fs::read_dir(path).map_err(&failed)?.try_for_each(|entry| settle(&entry.map_err(&failed)?.path(), owner))?;
    }
    owner.map_or(Ok(()), |(user, group)| lchown(path, Some(user), Some(group))).map_err(&failed)?;
    if kind.is_symlink() { Ok(()) } else { sync(path) }
}

impl Drop for Directories {
    fn drop(&mut self) {
        self.all.iter().rev().filter(|_| !self.is_finished).for_each(|directory| _ = directory.clear());
    }
}
