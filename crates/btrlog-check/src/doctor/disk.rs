//! The disk that a journal would lie on.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use btrlog_io::{AlignedBuffer, BLOCK_SIZE, Disk, FileSystem};
use btrlog_proto::limits::JOURNAL_SIZES;

use super::{Diagnosis, Grade, Report, micros, percentile, show_time};

const WRITES_MAX: usize = 256;
const DURATION_MAX: Duration = Duration::from_secs(1);
/// No device takes a synced write, with the system call, in less.
const PLAUSIBLE_MIN: Duration = Duration::from_micros(8);
/// Several times what an SSD or a cloud's block storage takes.
const SLOW_MEDIAN: Duration = Duration::from_millis(5);
/// A writer sends everything again after this long without a commit.
const SLOW_TAIL: Duration = Duration::from_millis(100);
const USE_LOCAL_DISK: &str = "put --dir, or the node's --journal, on a local SSD with ext4 or XFS";

pub(super) fn examine(directory: Option<&Path>, report: Report<'_>) {
    let Some(wanted) = directory else {
        return report(Diagnosis::skipped("disk-sync", "no --dir was given", "add --dir with a node's directory"));
    };
    let wanted = std::path::absolute(wanted).unwrap_or_else(|_| wanted.into());
    // A node would create the rest, on the same disk.
    let directory = wanted.ancestors().find(|it| it.exists()).unwrap_or(&wanted);
    let place = match directory == wanted {
        true => directory.display().to_string(),
        false => format!("{} (where {} would be created)", directory.display(), wanted.display()),
    };
    let measured = open_scratch(directory).and_then(|disk| Ok((FileSystem::of(&disk)?, time_writes(&disk)?, disk)));
    match measured {
        Ok((system, times, disk)) => {
            report(judge_file_system(&place, &system, disk.is_direct(), wanted.join("journal").exists()));
            report(judge_times(&times, is_memory(&system)));
        }
        Err(error) => {
            let fix = match error.kind() {
                io::ErrorKind::PermissionDenied => "run this as the node's user, or give that user the directory",
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "free some space",
                io::ErrorKind::ReadOnlyFilesystem => "mount it for writing",
                _ => "give --dir a directory on a working disk",
            };
            report(Diagnosis::failure("disk-sync", format!("{place} takes no synced writes: {error}"), fix));
        }
    }
}

/// The file loses its name at once, so that not even a kill leaves it behind.
fn open_scratch(directory: &Path) -> io::Result<Disk> {
    let nonce = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
    let path = directory.join(format!(".btrlog-doctor-{nonce:016x}"));
    let disk = Disk::open(&path);
    let removal = fs::remove_file(&path);
    disk.and_then(|disk| removal.map(|()| disk))
}

/// Writes as a journal does: one block after the other, over blocks that have been written before. The result is
/// sorted.
fn time_writes(disk: &Disk) -> io::Result<Vec<Duration>> {
    disk.prewrite(0..(WRITES_MAX * BLOCK_SIZE) as u64)?;
    let mut block = AlignedBuffer::zeroed(BLOCK_SIZE);
    let mut times = Vec::new();
    let began = Instant::now();
    while times.len() < WRITES_MAX && (times.is_empty() || began.elapsed() < DURATION_MAX) {
        block.fill(times.len() as u8 | 1);
        let start = Instant::now();
        disk.write((times.len() * BLOCK_SIZE) as u64, &block)?;
        times.push(start.elapsed());
    }
    times.sort_unstable();
    Ok(times)
}

fn is_memory(system: &FileSystem) -> bool {
    matches!(system.kind.as_deref(), Some("tmpfs" | "ramfs" | "devtmpfs" | "rootfs"))
}

fn judge_file_system(place: &str, system: &FileSystem, is_direct: bool, has_journal: bool) -> Diagnosis {
    let kind = system.kind.as_deref().unwrap_or("an unknown file system");
    let skips_flushes =
        |option: &&String| ["nobarrier", "barrier=0", "volatile", "fsync=volatile"].contains(&&***option);
    let flaw = if is_memory(system) {
        Some((", which is memory: a sync means nothing, and a reboot loses the journal".into(), USE_LOCAL_DISK))
    } else if let Some(option) = system.options.iter().find(skips_flushes) {
        Some((format!(", mounted with {option}: a sync may not survive a power cut"), "mount it without that option"))
    } else if kind == "overlay" {
        Some((", which goes when its container does".into(), "mount a volume there"))
    } else if ["nfs", "cifs", "smb", "9p", "fuse", "ceph", "virtiofs"].iter().any(|remote| kind.starts_with(remote)) {
        Some((", where another system decides what a sync means".into(), USE_LOCAL_DISK))
    } else if !has_journal && system.available < *JOURNAL_SIZES.start() {
        Some((format!(", with {} bytes free: too few for any journal", system.available), "free some space"))
    } else if !is_direct {
        Some((", without direct I/O: writes are durable, but slower".into(), USE_LOCAL_DISK))
    } else {
        None
    };
    let diagnosis = match flaw {
        Some((flaw, fix)) => Diagnosis::warning("file-system", format!("{place} is on {kind}{flaw}"), fix),
        None => Diagnosis::ok("file-system", format!("{place} is on {kind}, with direct I/O")),
    };
    diagnosis.with("available_bytes", system.available)
}

fn judge_times(times: &[Duration], is_memory: bool) -> Diagnosis {
    let median = percentile(times, 50);
    let tail = percentile(times, 99);
    let detail =
        format!("p50 {}, p99 {} over {} synced writes of 4 KiB", show_time(median), show_time(tail), times.len());
    let warn = |flaw, fix| Diagnosis::ok("disk-sync", format!("{detail}: {flaw}")).graded(Grade::Warning, fix);
    let diagnosis = if is_memory {
        warn("they reach no disk", USE_LOCAL_DISK)
    } else if median < PLAUSIBLE_MIN {
        warn("too fast for a real sync", "use a disk that honours flushes; in a virtual machine, check its cache mode")
    } else if median > SLOW_MEDIAN {
        warn("every commit waits this long", USE_LOCAL_DISK)
    } else if tail > SLOW_TAIL {
        warn("some commits will stall", "give the journal a disk that nothing else writes to")
    } else {
        Diagnosis::ok("disk-sync", &detail)
    };
    diagnosis.with("p50_us", micros(median)).with("p99_us", micros(tail)).with("writes", times.len() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn syncs_may_be_too_fast_too_slow_or_uneven() {
        for (usual, worst, flaw) in
            [(2, 900, "too fast"), (9000, 9000, "every commit"), (90, 200_000, "stall"), (90, 900, "")]
        {
            let times: Vec<_> = [usual; 98].into_iter().chain([worst; 2]).map(Duration::from_micros).collect();
            let found = judge_times(&times, false);
            assert!(found.detail.contains(flaw) && (found.grade == Grade::Ok) == flaw.is_empty(), "{found:?}");
            assert_eq!(found.figures[..2], [("p50_us", usual), ("p99_us", worst)]);
        }
    }

    #[test]
    fn file_systems_that_do_not_keep_a_sync_are_named() {
        for (kind, option, available, flaw) in [
            ("xfs", "rw", u64::MAX, ""),
            ("tmpfs", "rw", u64::MAX, "a sync means nothing"),
            ("ext4", "nobarrier", u64::MAX, "mounted with nobarrier"),
            ("overlay", "rw", u64::MAX, "container"),
            ("nfs4", "rw", u64::MAX, "another system"),
            ("ext4", "rw", 5, "5 bytes free"),
        ] {
            let system = FileSystem { kind: Some(kind.into()), options: vec![option.into()], available };
            let found = judge_file_system("/wal", &system, true, false);
            assert!(found.detail.contains(flaw) && (found.grade == Grade::Ok) == flaw.is_empty(), "{found:?}");
        }
    }
}
