//! A snapshot of a database that is in use, taken without any of SQLite's locks.
//!
//! The file only ever holds bytes of logged states. So a copy of it is a mixture of the states from the last one that it
//! held whole, and replaying the log from there makes it exact. The checksum then shows whether the file was sound.

use std::fs::File;
use std::path::Path;

use btrlog::Lsn;

use super::parts::{PART_SIZE, Part, read_part};
use super::{History, Position, Snapshot};
use crate::error::{Error, Result, code};
use crate::image::{Image, Target, checksum_of};

/// A draft leaves this much of the disk to the database.
const FREE_BYTES_MIN: u64 = 64 << 20;

struct Draft<'a> {
    history: &'a History,
    /// The parts that the store has. The others are in the file.
    stored: Vec<Option<Part>>,
    file: File,
}

impl Draft<'_> {
    fn keep(&mut self, index: usize, bytes: &[u8]) -> Result<()> {
        let disk = rustix::fs::fstatvfs(&self.file).map_err(|error| Error::io("examine the disk", error.into()))?;
        if disk.f_bavail.saturating_mul(disk.f_frsize) < FREE_BYTES_MIN {
            let problem = "the disk has no room for a snapshot's draft, which may be as large as the database";
            return Err(Error::local(code::FULL, format!("{problem}: make room, or the log will grow")));
        }
        self.file.write(index as u64 * PART_SIZE, bytes)
    }

    fn make_local(&mut self, index: usize) -> Result<()> {
        match self.stored.get_mut(index).and_then(Option::take) {
            Some(part) => self.keep(index, &self.history.download(index, &part)?),
            None => Ok(()),
        }
    }
}

impl Target for Draft<'_> {
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        for index in offset / PART_SIZE..(offset + bytes.len() as u64).div_ceil(PART_SIZE) {
            self.make_local(index as usize)?;
        }
        self.file.write(offset, bytes)
    }

    fn resize(&mut self, size: u64) -> Result<()> {
        self.stored.truncate(size.div_ceil(PART_SIZE) as usize);
        self.make_local((size / PART_SIZE) as usize)?;
        self.file.resize(size)
    }
}

impl History {
    /// `file` held all of `settled` before this call. `end` gives the log's end. An error of `check` breaks off.
    /// Returns `None` if the file has bytes that the log does not explain.
    pub fn take_snapshot(
        &self,
        previous: &Snapshot,
        (file, settled): (&impl Image, Position),
        directory: &Path,
        end: impl FnOnce() -> Result<Lsn>,
        check: impl Fn() -> Result<()>,
    ) -> Result<Option<Snapshot>> {
        let temporary = tempfile::tempfile_in(directory).map_err(Error::file("make a temporary file in", directory))?;
        let mut draft = Draft { history: self, stored: self.reusable_parts(previous)?, file: temporary };
        draft.stored.resize(settled.state.size.div_ceil(PART_SIZE) as usize, None);
        for index in 0..draft.stored.len() {
            check()?;
            let bytes = read_part(file, settled.state.size, index)?;
            let checksum = checksum_of(index as u64 * PART_SIZE, &bytes);
            if draft.stored[index].is_none_or(|part| part.checksum.0 != checksum) {
                draft.stored[index] = None;
                draft.keep(index, &bytes)?;
            }
        }
        let position = self.commits(settled, Some(end()?), directory).apply_all(&mut draft, |_| check())?;
        self.upload(&draft.file, position, &draft.stored, check)
    }
}
