//! What the kernel says that a workload has cost, whichever engine ran it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{fs, io, thread};

use crate::{Error, Result};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(10);

/// The bytes that this process has written, on all its threads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KernelCount {
    /// What it has passed to system calls.
    pub passed: u64,
    /// What that has sent towards a drive: direct writes, and pages of the kernel's cache that it has made dirty.
    pub stored: u64,
}

impl KernelCount {
    pub fn of<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, KernelCount)> {
        let read = || Ok::<_, Error>([own_figure("io", "wchar")?, own_figure("io", "write_bytes")?]);
        let (before, output, after) = (read()?, work()?, read()?);
        Ok((output, KernelCount { passed: after[0] - before[0], stored: after[1] - before[1] }))
    }
}

/// The most memory that this process has had, in bytes.
pub fn memory_peak() -> Result<u64> {
    Ok(own_figure("status", "VmHWM")? << 10)
}

fn own_figure(file: &str, name: &str) -> Result<u64> {
    let text = fs::read_to_string(format!("/proc/self/{file}")).unwrap_or_default();
    let figure = |line: &str| line.strip_prefix(name)?.strip_prefix(':')?.split_whitespace().next()?.parse().ok();
    let missing = || Error::other(format!("/proc/self/{file} does not give {name}: use a kernel that counts it"));
    text.lines().find_map(figure).ok_or_else(missing)
}

/// The bytes that the files of a directory take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// The sizes of all files but the log, and what is allocated to them.
    pub size: u64,
    pub allocated: u64,
    pub log_allocated: u64,
}

impl Footprint {
    pub fn of(directory: &Path, is_log: fn(&str) -> bool) -> Result<Footprint> {
        let add = |mut sum: Footprint, entry: io::Result<fs::DirEntry>| {
            let entry = entry?;
            match entry.metadata() {
                // An engine that is running has removed it.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
                Ok(file) if is_log(&entry.file_name().to_string_lossy()) => sum.log_allocated += file.blocks() * 512,
                Ok(file) => {
                    sum.size += file.len();
                    sum.allocated += file.blocks() * 512;
                }
            }
            Ok(sum)
        };
        fs::read_dir(directory)
            .and_then(|mut entries| entries.try_fold(Footprint::default(), add))
            .map_err(|error| Error::other(format!("the files in {directory:?} cannot be measured: {error}")))
    }

    /// Runs `work`, and gives the highest of each figure meanwhile.
    pub fn peak<T>(
        directory: &Path,
        is_log: fn(&str) -> bool,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Footprint)> {
        let (working, ended) = mpsc::channel::<()>();
        let watch = move || {
            let mut peak = Footprint::of(directory, is_log)?;
            loop {
                let has_ended = ended.recv_timeout(SAMPLE_INTERVAL) != Err(RecvTimeoutError::Timeout);
                let now = Footprint::of(directory, is_log)?;
                peak.size = peak.size.max(now.size);
                peak.allocated = peak.allocated.max(now.allocated);
                peak.log_allocated = peak.log_allocated.max(now.log_allocated);
                if has_ended {
                    return Ok::<_, Error>(peak);
                }
            }
        };
        thread::scope(|scope| {
            let watcher = scope.spawn(watch);
            let output = work();
            drop(working);
            Ok((output?, watcher.join().expect("it only reads a directory")?))
        })
    }
}
