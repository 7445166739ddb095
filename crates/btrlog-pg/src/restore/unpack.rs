//! From a backup's chunks to files.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use btrlog_io::in_parallel_up_to;

use super::directory::{CONTROL_FILE, Directories, create_directory, create_file};
use super::untar::{malformed, relative, untar};
use crate::archive::{Archive, Backup, Chunk, Content, Entry, READS_MAX, Run, runs};
use crate::{Error, Event, Observer, Result};

/// A thread syncs what it has written of a file from this size on, so that the disk works while others decompress.
const SYNC_SIZE_MIN: u64 = 1 << 20;

#[derive(Clone)]
enum Place {
    File(Arc<Path>, u64),
    ControlFile,
}

/// Goes through the list of files in order, and makes each directory and each file, empty.
struct Layout<'a> {
    roots: &'a [&'a Path],
    root: Option<&'a Path>,
    /// Where the next chunk goes.
    next: Option<Place>,
}

impl Layout<'_> {
    /// It makes no link, so no name can lead out of the roots. The tablespaces' links are made afterwards.
    fn make(&mut self, entries: Vec<Entry>) -> Result<Vec<(Chunk, Place)>> {
        let mut chunks = Vec::new();
        for entry in entries {
            let locate = |name: &[u8]| {
                let name = relative(Path::new(OsStr::from_bytes(name)))?;
                self.root.map(|root| (root.join(&name), name)).ok_or_else(|| malformed("a file has no directory"))
            };
            match entry {
                Entry::Root(index) => self.root = self.roots.get(index as usize).copied(),
                Entry::Directory(name) => {
                    let (path, _) = locate(&name)?;
                    create_directory(&path).map_err(Error::file("create", &path))?;
                }
                Entry::File(name) => {
                    self.next = Some(match locate(&name)? {
                        (_, name) if name == Path::new(CONTROL_FILE) => Place::ControlFile,
                        (path, _) => {
                            create_file(&path).map_err(Error::file("create", &path))?;
                            Place::File(path.into(), 0)
                        }
                    });
                }
                Entry::Chunk(chunk) => {
                    let place = self.next.take().ok_or_else(|| malformed("a chunk has no file"))?;
                    // The control file is a single chunk.
                    if let Place::File(path, offset) = &place {
                        self.next = Some(Place::File(path.clone(), offset + u64::from(chunk.size)));
                    }
                    chunks.push((chunk, place));
                }
            }
        }
        Ok(chunks)
    }
}

struct OpenFile {
    path: Arc<Path>,
    file: File,
    written: u64,
}

impl OpenFile {
    fn close(self) -> Result<()> {
        if self.written < SYNC_SIZE_MIN {
            Ok(())
        } else {
            self.file.sync_data().map_err(Error::file("sync", &self.path))
        }
    }
}

/// Returns the number of bytes, and the control file if the run has it.
fn write(archive: &Archive, run: Run<Place>) -> Result<(u64, Option<Vec<u8>>)> {
    let (mut size, mut control_file, mut open) = (0, None, None::<OpenFile>);
    archive.read_run(run, |place, bytes| {
        size += bytes.len() as u64;
        let Place::File(path, offset) = place else {
            control_file = Some(bytes.to_vec());
            return Ok(());
        };
        let failed = Error::file("write", &path);
        open.take_if(|it| !Arc::ptr_eq(&it.path, &path)).map(OpenFile::close).transpose()?;
        let target = match &mut open {
            Some(target) => target,
            None => {
                let file = File::options().write(true).open(&path).map_err(&failed)?;
                open.insert(OpenFile { path: path.clone(), file, written: 0 })
            }
        };
        target.written += bytes.len() as u64;
        target.file.write_all_at(bytes, offset).map_err(&failed)
    })?;
    open.map(OpenFile::close).transpose().map(|_| (size, control_file))
}

/// Writes all but the control file, and returns that.
pub fn unpack(archive: &Archive, backup: &Backup, directories: &Directories, observe: Observer<'_>) -> Result<Vec<u8>> {
    let Some(content) = &backup.content else { return untar(archive, backup, directories, observe) };
    let roots: Vec<_> = backup.tars.iter().map(|tar| directories.of(tar)).collect();
    unpack_into(archive, content, &roots, observe)
}

/// `roots` has a directory for each of the backup's tars.
pub fn unpack_into(archive: &Archive, content: &Content, roots: &[&Path], observe: Observer<'_>) -> Result<Vec<u8>> {
    let mut layout = Layout { roots, root: None, next: None };
    let all_runs = (0..content.file_parts).flat_map(|index| {
        match archive.list_part(content.folder, index).and_then(|entries| layout.make(entries)) {
            Ok(chunks) => runs(chunks).into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        }
    });
    let (mut copied, mut control_file) = (0, None);
    let count = |(size, found): (u64, Option<Vec<u8>>)| {
        copied += size;
        observe(Event::Copied(copied));
        control_file = control_file.take().or(found);
        Ok(())
    };
    in_parallel_up_to(READS_MAX, all_runs, |run| write(archive, run), count, Error::no_thread)?;
    control_file.ok_or_else(|| malformed("it has no control file"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_made_outside_the_directory() {
        let outer = tempfile::tempdir().unwrap();
        let root = outer.path().join("root");
        create_directory(&root).unwrap();
        let make = |entries: &[Entry]| Layout { roots: &[&root], root: None, next: None }.make(entries.into()).is_ok();
        for name in [b"../out", outer.path().join("out").as_os_str().as_bytes()] {
            assert!(!make(&[Entry::Root(0), Entry::File(name.into())]));
            assert!(!make(&[Entry::Root(0), Entry::Directory(name.into())]));
        }
        assert!(!make(&[Entry::Root(1), Entry::File(b"a".into())]) && !outer.path().join("out").exists());
        assert!(make(&[Entry::Root(0), Entry::File(b"./a".into())]) && root.join("a").exists());
    }
}
