//! From the tar files of a backup of format 1 to files.

use std::io::{self, BufWriter, Cursor, Read, Write};
use std::path::{Component, Path, PathBuf};
use std::sync::mpsc::{self, Receiver};

use btrlog::ErrorKind;

use super::directory::{CONTROL_FILE, Directories, create_directory, create_file};
use crate::archive::{Archive, Backup};
use crate::{Error, Event, Observer, Result};

const CONTROL_FILE_SIZE_MAX: u64 = 1 << 20;

/// The pieces that another thread downloads.
struct Pieces {
    queue: Receiver<Vec<u8>>,
    current: Cursor<Vec<u8>>,
}

impl Read for Pieces {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.position() == self.current.get_ref().len() as u64 {
            let Ok(next) = self.queue.recv() else { return Ok(0) };
            self.current = Cursor::new(next);
        }
        self.current.read(buffer)
    }
}

/// Refuses a name that leads out of its directory.
pub fn relative(name: &Path) -> Result<PathBuf> {
    let name: PathBuf = name.components().filter(|it| *it != Component::CurDir).collect();
    match name.components().all(|part| matches!(part, Component::Normal(_))) {
        true => Ok(name),
        false => Err(malformed(format_args!("it has a file named {name:?}"))),
    }
}

pub fn malformed(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Corrupt, format!("the backup is malformed ({why}): choose another with --backup"))
}

/// Writes all but the control file, and returns that.
pub fn untar(archive: &Archive, backup: &Backup, directories: &Directories, observe: Observer<'_>) -> Result<Vec<u8>> {
    let (mut control_file, mut copied) = (None, 0);
    for (tar, content) in backup.tars.iter().enumerate() {
        let (sender, queue) = mpsc::sync_channel(1);
        let copied = &mut copied;
        let take = move |piece: Vec<u8>| {
            *copied += piece.len() as u64;
            observe(Event::Copied(*copied));
            sender.send(piece).map_err(|_| Error::new(ErrorKind::Other, ""))
        };
        let found = std::thread::scope(|scope| {
            let download = scope.spawn(move || archive.download(backup, tar, take));
            let extracted = extract(Pieces { queue, current: Cursor::default() }, directories.of(content));
            match download.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
                // Without a message, it has failed only because the extraction did.
                Err(error) if !error.message.is_empty() => Err(error),
                _ => extracted,
            }
        })?;
        control_file = control_file.or(found);
    }
    control_file.ok_or_else(|| malformed("it has no control file"))
}

/// It makes no link, so no name can lead out of `root`. The tablespaces' links are made afterwards.
fn extract(mut pieces: impl Read, root: &Path) -> Result<Option<Vec<u8>>> {
    let mut control_file = None;
    for entry in tar::Archive::new(&mut pieces).entries().map_err(malformed)? {
        let mut entry = entry.map_err(malformed)?;
        let name = relative(&entry.path().map_err(malformed)?)?;
        let path = root.join(&name);
        let kind = entry.header().entry_type();
        if kind.is_dir() {
            create_directory(&path).map_err(Error::file("create", &path))?;
        } else if name == Path::new(CONTROL_FILE) {
            entry.take(CONTROL_FILE_SIZE_MAX).read_to_end(control_file.insert(Vec::new())).map_err(malformed)?;
        } else if kind.is_file() {
            let mut file = BufWriter::with_capacity(1 << 20, create_file(&path).map_err(Error::file("create", &path))?);
            let size = io::copy(&mut entry, &mut file).and_then(|size| file.flush().map(|()| size));
            if size.map_err(Error::file("write", &path))? != entry.size() {
                return Err(malformed(format_args!("{name:?} is cut short")));
            }
        }
    }
    io::copy(&mut pieces, &mut io::sink()).map_err(malformed)?;
    Ok(control_file)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(name: &str, kind: tar::EntryType, content: &[u8]) -> Vec<u8> {
        let mut header = tar::Header::new_ustar();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name("..").unwrap();
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_cksum();
        [header.as_bytes(), content, &vec![0; content.len().wrapping_neg() % 512]].concat()
    }

    #[test]
    fn nothing_is_written_outside_the_directory_or_cut_short() {
        let outer = tempfile::tempdir().unwrap();
        let root = outer.path().join("root");
        create_directory(&root).unwrap();
        let file = |name: &str| entry(name, tar::EntryType::Regular, b"data");
        let through_link = [entry("link", tar::EntryType::Symlink, b""), file("link/out")].concat();
        let absolute = file(outer.path().join("out").to_str().unwrap());
        for bytes in [file("../out"), absolute, through_link, file("short")[..514].to_vec()] {
            assert!(extract(&bytes[..], &root).is_err());
            assert!(!outer.path().join("out").exists());
        }
        assert_eq!(extract(&[file("./a"), file(CONTROL_FILE)].concat()[..], &root).unwrap().unwrap(), b"data");
        assert_eq!(std::fs::read(root.join("a")).unwrap(), b"data");
    }
}
