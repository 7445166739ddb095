//! An open directory. Unlike a path, it cannot come to mean another directory of the same name.

use std::fs::{File, Metadata};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use btrlog_proto::Time;
use bytes::Bytes;
use rustix::fs::{AtFlags, CWD, Dir, FallocateFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::{direct, present};
use crate::downloads::Downloads;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;

/// Larger files bypass the page cache.
const DIRECT_SIZE_MIN: usize = 1 << 20;

const PRIVATE: u32 = 0o700;
/// Allocating in steps keeps what there is room for.
const ALLOCATION_STEP: u64 = 4096;

const FOLDER: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

pub(super) struct Folder {
    file: File,
    /// The most that new files and folders below it allow. The umask applies too.
    access: u32,
}

pub(super) enum Kind {
    File { size: u64, written_at: Time },
    Folder,
    Other,
}

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { file: rustix::fs::openat(CWD, path, FOLDER, Mode::empty())?.into(), access: PRIVATE })
    }

    /// Takes the access from the root's mode, which says whom the store is for. `mkdir`'s default shares nothing.
    pub fn setting_access(self) -> io::Result<Self> {
        let mode = self.metadata()?.mode();
        let (group, others) = (mode >> 3 & 0o7, mode & 0o7);
        let access = match group & !others != 0 || Mode::from_raw_mode(mode).contains(Mode::SGID) {
            // The root keeps others out, and the files' own group may not be the root's.
            true if others == 0 => 0o777,
            true => 0o770,
            false => PRIVATE,
        };
        Ok(Self { access, ..self })
    }

    pub fn metadata(&self) -> io::Result<Metadata> {
        self.file.metadata()
    }

    pub fn is_same_as(&self, other: &Self) -> io::Result<bool> {
        let own = self.metadata()?;
        let other = other.metadata()?;
        Ok((own.dev(), own.ino()) == (other.dev(), other.ino()))
    }

    pub fn child(&self, path: &str) -> io::Result<Self> {
        Ok(Self { file: rustix::fs::openat(&self.file, path, FOLDER, Mode::empty())?.into(), access: self.access })
    }

    /// Opens it if it exists. Its name is not synced.
    pub fn make_child(&self, name: &str) -> io::Result<Self> {
        match rustix::fs::mkdirat(&self.file, name, Mode::from_raw_mode(self.access)) {
            Ok(()) | Err(Errno::EXIST) => self.child(name),
            Err(error) => Err(error.into()),
        }
    }

    /// Opens or makes a child, and sees to it that its name is durable.
    pub fn durable_child(&self, name: &str) -> io::Result<Self> {
        let child = present(self.child(name))?.map_or_else(|| self.make_child(name), Ok)?;
        // If it holds anything, whoever put that there has done this.
        if child.names()?.next().transpose()?.is_none() {
            self.sync()?;
        }
        Ok(child)
    }

    /// The names come in no order. Those that are not UTF-8 are not ours, and are left out.
    pub fn names(&self) -> io::Result<impl Iterator<Item = io::Result<String>> + use<>> {
        Ok(self.entries()?.map(|entry| entry.map(|(name, _)| name)))
    }

    /// The names with their types, as far as the file system tells them without a `stat`.
    pub fn entries(&self) -> io::Result<impl Iterator<Item = io::Result<(String, FileType)>> + use<>> {
        Ok(Dir::read_from(&self.file)?.filter_map(|entry| match entry {
            Ok(entry) => {
                let name = entry.file_name().to_str().ok().filter(|name| !matches!(*name, "." | ".."))?;
                Some(Ok((name.to_owned(), entry.file_type())))
            }
            Err(error) => Some(Err(error.into())),
        }))
    }

    pub fn kind(&self, name: &str) -> io::Result<Option<Kind>> {
        let stat = present(rustix::fs::statat(&self.file, name, AtFlags::empty()).map_err(Into::into))?;
        Ok(stat.map(|stat| match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => {
                let since_1970 = Duration::new(stat.st_mtime.try_into().unwrap_or(0), stat.st_mtime_nsec as u32);
                Kind::File { size: stat.st_size as u64, written_at: Time::after(since_1970) }
            }
            FileType::Directory => Kind::Folder,
            _ => Kind::Other,
        }))
    }

    /// `None` if there is no regular file of that name.
    pub fn read(
        &self,
        name: &str,
        range: Range<u64>,
        size_max: u64,
        downloads: &Downloads,
    ) -> io::Result<Option<Bytes>> {
        // Without NONBLOCK, a stray named pipe would hang the open.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let opened = rustix::fs::openat(&self.file, name, flags, Mode::empty());
        let Some(mut file) = present(opened.map(File::from).map_err(Into::into))? else { return Ok(None) };
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Ok(None);
        }
        let size = metadata.len().min(range.end).saturating_sub(range.start);
        let mut download =
            downloads.begin(size, size_max).map_err(|it| io::Error::new(io::ErrorKind::InvalidData, it))?;
        if range.start > 0 {
            file.seek(SeekFrom::Start(range.start))?;
        }
        download.read_to_end(file.take(range.end - range.start))?;
        Ok(Some(download.finish()))
    }

    /// Writes a new file and syncs it, but not its name.
    pub fn write(&self, name: &str, body: &[Bytes]) -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::openat(&self.file, name, flags, self.file_mode())?);
        let size: usize = body.iter().map(Bytes::len).sum();
        if size >= DIRECT_SIZE_MIN && direct::enable(&file) {
            direct::write(&file, body, size)?;
        } else {
            let mut buffered = BufWriter::with_capacity(size.min(DIRECT_SIZE_MIN), &file);
            body.iter().try_for_each(|part| buffered.write_all(part))?;
            buffered.flush()?;
        }
        sync(&file)
    }

    /// Sets `size` bytes aside in a file that stays empty, so that no backup carries them.
    pub fn allocate(&self, name: &str, size: u64) -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::openat(&self.file, name, flags, self.file_mode())?);
        let allocate = |offset, length| rustix::fs::fallocate(&file, FallocateFlags::KEEP_SIZE, offset, length);
        if file.metadata()?.blocks() * 512 < size && allocate(0, size).is_err() {
            (0..size).step_by(ALLOCATION_STEP as usize).try_for_each(|offset| allocate(offset, ALLOCATION_STEP))?;
        }
        Ok(())
    }

    fn file_mode(&self) -> Mode {
        Mode::from_raw_mode(self.access & 0o666)
    }

    pub fn link(&self, name: &str, target: &Folder, new_name: &str) -> io::Result<()> {
        Ok(rustix::fs::linkat(&self.file, name, &target.file, new_name, AtFlags::empty())?)
    }

    pub fn rename(&self, name: &str, target: &Folder, new_name: &str) -> io::Result<()> {
        Ok(rustix::fs::renameat(&self.file, name, &target.file, new_name)?)
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(&self.file, name, AtFlags::empty())?)
    }

    pub fn sync(&self) -> io::Result<()> {
        sync(&self.file)
    }
}

fn sync(file: &File) -> io::Result<()> {
    #[cfg(test)]
    super::tests::step(file, false)?;
    file.sync_all()?;
    #[cfg(test)]
    super::tests::step(file, true)?;
    Ok(())
}
