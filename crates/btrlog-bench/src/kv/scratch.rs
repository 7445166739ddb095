//! A directory that exists only for one run.

use std::io;
use std::path::Path;

use tempfile::TempDir;

use crate::kv::Records;
use crate::{Error, Result, require};

/// A page takes three times its size in the file, and is about two thirds full.
const SPACE_FOR_EACH_BYTE: u64 = 7;
/// The magic numbers of tmpfs and ramfs.
const IN_MEMORY: [u32; 2] = [0x0102_1994, 0x8584_58f6];

/// Dropping it removes it.
#[derive(Debug)]
pub struct ScratchDirectory(TempDir);

impl ScratchDirectory {
    /// Creates `parent` if it is missing, and refuses records that will not fit there.
    pub fn new(parent: &Path, records: Records) -> Result<ScratchDirectory> {
        let create = || -> io::Result<_> {
            std::fs::create_dir_all(parent)?;
            let directory = tempfile::Builder::new().prefix("btrlog-bench-").tempdir_in(parent)?;
            Ok((rustix::fs::statvfs(directory.path())?, directory))
        };
        let (space, directory) = create()
            .map_err(|error| Error::other(format!("{parent:?} cannot be used: {error}; give another --dir")))?;
        let needed = (records.bytes() * SPACE_FOR_EACH_BYTE) >> 20;
        let free = space.f_bavail.saturating_mul(space.f_frsize) >> 20;
        let problem = format!("this takes about {needed} MiB, and {parent:?} has {free} MiB free: lower --records");
        require(needed <= free, problem)?;
        Ok(ScratchDirectory(directory))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Whether it lies in memory, where a sync costs nothing.
    pub fn is_in_memory(&self) -> bool {
        rustix::fs::statfs(self.path()).is_ok_and(|system| IN_MEMORY.contains(&(system.f_type as u32)))
    }
}
