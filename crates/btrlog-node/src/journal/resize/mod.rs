//! Giving a journal another size or another number of regions, in place.
//!
//! What the journal holds waits in a *copy* in the node's directory meanwhile. That takes only as much room as the
//! unarchived records, and serves a device as well as a file.
//!
//! | Step                                           | After a crash in it, the next start     |
//! |------------------------------------------------|-----------------------------------------|
//! | 1. Write the copy, and read it back            | Has the old journal, and drops the copy |
//! | 2. Extend the journal's file, if it is to grow | The same                                |
//! | 3. Note the resize in the identity             | Does as for step 2 or step 4            |
//! | 4. Write the new journal, and read it back     | Reads the copy, and goes on from step 2 |
//! | 5. Put the new journal in the identity         | Does as for step 4 or step 6            |
//! | 6. Remove the copy                             | Has the new journal, and drops the copy |

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use btrlog_io::{AlignedBuffer, Disk};
use btrlog_proto::journal::{self, BLOCK_SIZE, Geometry, HEAD_SIZE, LogState, WRITE_SIZE_MAX};
use btrlog_proto::limits::JOURNAL_SIZES;
use btrlog_proto::node::{Identity, JournalInfo, Kept, Resize, place};
use btrlog_proto::{LogId, Lsn, Nonce, RangeSet, Rng};
use rustix::process::{Signal, getpid, kill_process};
use tracing::info;

use super::read::recover;
use super::{Opened, Region, capacity, file_size, free_space, open_disk};
use crate::directory::Directory;
use crate::{Config, Error, ErrorKind, Result, failed};

const BLOCK: u64 = BLOCK_SIZE as u64;

/// A resize that nothing is known to stand against.
pub(crate) struct Plan {
    /// The journal as it is to be.
    target: JournalInfo,
    /// It describes the copy too.
    resize: Resize,
    /// An earlier start has written the copy, and may have overwritten the journal.
    is_resumed: bool,
    regions: BTreeMap<LogId, usize>,
    /// The furthest of any region. Peers remember positions, and would take a lower one for a disk that has gone back.
    position: u64,
    crash: Crash,
}

/// For tests: how many more writes the process lives to see.
struct Crash(Option<u32>);

impl Crash {
    fn count_write(&mut self) {
        self.0 = self.0.map(|left| left.saturating_sub(1));
        if self.0 == Some(0) {
            kill_process(getpid(), Signal::KILL).expect("a process may kill itself");
        }
    }
}

/// Everything about the logs but the bytes of their records, which have checksums of their own.
type Outline = BTreeMap<LogId, (LogState, RangeSet<Lsn>)>;

fn logs(regions: &[Region]) -> Vec<Kept<'_>> {
    regions.iter().flat_map(|region| region.replay.kept()).collect()
}

fn outline(regions: &[Region]) -> Outline {
    logs(regions).into_iter().map(|log| (log.state.log, (log.state, log.held))).collect()
}

/// `None` if the journal stays as it is. Nothing is written, so a refusal changes nothing.
pub(crate) fn plan(
    directory: &Directory,
    config: &Config,
    identity: &Identity,
    opened: &Opened,
    rng: &mut Rng,
) -> Result<Option<Plan>> {
    let (Some(info), Some(disk)) = (&identity.journal, &opened.disk) else { return Ok(None) };
    let (last_size, last_count) = info.resize.map_or((info.size, info.trusted_from.len()), |it| (it.size, it.threads));
    let size = config.journal_size.unwrap_or(last_size);
    let count = config.thread_count(size, Some(last_count))?;
    if info.resize.is_none() && (file_size(size), count) == (file_size(last_size), last_count) {
        return Ok(None);
    }

    let logs = logs(&opened.regions);
    let entries_size = logs.iter().map(Kept::entries_size).sum();
    let place_in = |size: u64| place(&logs, capacity(size / count as u64), count);
    let Some(regions) = place_in(size) else {
        let mut larger = (1..).map(|doublings| size << doublings).take_while(|size| JOURNAL_SIZES.contains(size));
        let enough = larger.find(|&size| place_in(size).is_some());
        return Err(no_fit(info, entries_size, (size, count), enough));
    };
    // A new nonce, so that neither journal can pass for the other, as after a restore of only one of the two files.
    let (nonce, copy_size) = info.resize.map_or_else(
        || (Nonce(rng.word()), journal::region_size_for(entries_size) + BLOCK),
        |it| (it.nonce, it.copy_size),
    );
    let plan = Plan {
        target: JournalInfo { nonce, size, trusted_from: vec![0; count], resize: None, ..info.clone() },
        resize: Resize { nonce, size, threads: count, copy_size },
        is_resumed: info.resize.is_some(),
        regions,
        position: opened.positions().into_iter().max().unwrap_or(0),
        crash: Crash(config.crash_in_resize),
    };
    plan.check_room(directory, disk, info).map(|()| Some(plan))
}

/// The options that start the node without a resize.
fn as_before(info: &JournalInfo) -> String {
    format!("--threads {} --journal-size {}", info.trusted_from.len(), show_size(info.size))
}

/// Writes a size exactly, as `--journal-size` takes it.
fn show_size(size: u64) -> String {
    if size.is_multiple_of(1 << 20) { format!("{}MiB", size >> 20) } else { size.to_string() }
}

fn no_fit(info: &JournalInfo, entries_size: u64, (size, count): (u64, usize), enough: Option<u64>) -> Error {
    let grow = enough.map_or("lower --threads".into(), |size| format!("raise --journal-size to {}", show_size(size)));
    let wait = match info.resize {
        None => format!(", or start it with {} until more is archived", as_before(info)),
        Some(_) => String::new(),
    };
    ErrorKind::Invalid.because(format!(
        "its {} MiB of unarchived records and states do not fit --threads {count} --journal-size {}, where a thread \
         holds {} MiB and a log has one thread; {grow}{wait}",
        entries_size.div_ceil(1 << 20),
        show_size(size),
        (size / count as u64 / 2) >> 20,
    ))
}

impl Plan {
    pub fn thread_count(&self) -> usize {
        self.resize.threads
    }

    /// Finding out by filling the disk would fail the writes of whatever else uses it.
    fn check_room(&self, directory: &Directory, disk: &Disk, info: &JournalInfo) -> Result<()> {
        let unknown = failed("the room for resizing its journal is unknown");
        let wanted = file_size(self.target.size);
        let present = disk.size().map_err(&unknown)?;
        if disk.is_device() && wanted > present {
            let message = format!("the journal's device has only {present} bytes; give a smaller --journal-size");
            return Err(ErrorKind::Invalid.because(message));
        }
        let growth = wanted.saturating_sub(present);
        let copy_size = if self.is_resumed { 0 } else { self.resize.copy_size };
        let home = directory.handle();
        let device = rustix::fs::fstat(disk).map_err(|error| unknown(error.into()))?.st_dev;
        let is_shared = home.metadata().map_err(&unknown)?.dev() == device;
        let needs = [
            ("its directory", copy_size + if is_shared { growth } else { 0 }, free_space(home)),
            ("the journal's disk", growth, free_space(disk)),
        ];
        for (place, needed, free) in needs {
            if let Some(free) = free.map_err(&unknown)?.filter(|&free| free < needed) {
                let needed = needed.div_ceil(1 << 20);
                let free = free >> 20;
                let cause = format!("that takes up to {needed} MiB more, and {place} has only {free} MiB free");
                return Err(self.refusal(info, io::Error::new(io::ErrorKind::StorageFull, cause)));
            }
        }
        Ok(())
    }

    /// Explains a failure that came before the journal was overwritten.
    fn refusal(&self, info: &JournalInfo, error: io::Error) -> Error {
        use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
        let is_full = matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge);
        let mend = if is_full { "free some space" } else { "check the disk" };
        let avoid =
            if self.is_resumed { "lower --journal-size".into() } else { format!("start it with {}", as_before(info)) };
        ErrorKind::Other.because(format!("its journal cannot be resized: {error}; {mend}, or {avoid}"))
    }

    /// The disk must have been checked for a rollback, since this hides the positions that would show one.
    pub fn run(mut self, directory: &Directory, identity: &mut Identity, opened: Opened) -> Result<Opened> {
        let (Some(mut info), Some(disk)) = (identity.journal.clone(), opened.disk) else {
            unreachable!("only a journal is resized")
        };
        let (old, Resize { size, threads, copy_size, .. }) = (opened.regions, self.resize);
        let old_size = info.size;
        let old_threads = info.trusted_from.len();
        info!(node_id = %identity.node_id, threads, size, old_threads, old_size, copy_size, "resizing the journal");
        let expected = outline(&old);

        let length = disk.size().map_err(failed("its journal has no size"))?;
        let copied = if self.is_resumed { Ok(()) } else { self.write_copy(&directory.resize_copy(), &old, &expected) };
        if let Err(error) = copied.and_then(|()| self.extend(&disk, length)) {
            // What fails here is left to the next start.
            if disk.truncate(length).is_ok() && !self.is_resumed {
                let _ = directory.remove_resize_copy();
            }
            return Err(self.refusal(&info, error));
        }
        info.resize = Some(self.resize);
        identity.journal = Some(info);
        directory.write_identity(identity)?;
        self.crash.count_write();

        let regions = self.write_journal(&disk, old, &expected).map_err(|error| {
            ErrorKind::Other.because(format!(
                "its resized journal cannot be written: {error}; check the disk and start it again, and keep {}, which has its records",
                directory.resize_copy().display()
            ))
        })?;
        identity.journal = Some(self.target);
        directory.write_identity(identity)?;
        self.crash.count_write();
        directory.remove_resize_copy()?;
        self.crash.count_write();
        Ok(Opened { disk: Some(disk), scratch_offset: Geometry::scratch_offset(size), regions })
    }

    fn write_copy(&mut self, path: &Path, old: &[Region], expected: &Outline) -> io::Result<()> {
        let disk = Disk::open(path)?;
        let copy = self.resize.copy();
        // The ring's spare block and the scratch block, so that the file has its whole length.
        disk.prewrite(copy.size - 2 * BLOCK..copy.size)?;
        self.crash.count_write();
        self.fill(&disk, &copy, vec![logs(old)])?;
        // A start that resumes has only the copy's position to go by, and both must come to the same journal.
        let copied = read_back(&disk, copy, expected)?;
        self.position = copied.iter().flat_map(|region| &region.journal).map(|it| it.position()).fold(0, u64::max);
        Ok(())
    }

    /// The room is taken before the old journal is given up, so that a full disk still leaves that.
    fn extend(&mut self, disk: &Disk, length: u64) -> io::Result<()> {
        if length < file_size(self.target.size) {
            disk.prewrite(length - length % BLOCK..file_size(self.target.size))?;
            self.crash.count_write();
        }
        Ok(())
    }

    fn write_journal(&mut self, disk: &Disk, old: Vec<Region>, expected: &Outline) -> io::Result<Vec<Region>> {
        // One block at a time, so that an intact one always says whose disk this is.
        let mut head = AlignedBuffer::zeroed(HEAD_SIZE);
        journal::format(self.target.nonce, &mut head);
        for (offset, block) in [0, BLOCK].into_iter().zip(head.chunks_exact(BLOCK_SIZE)) {
            disk.write(offset, block)?;
            self.crash.count_write();
        }
        // This also wipes what an earlier attempt has written under the same nonce.
        disk.truncate(file_size(self.target.size))?;
        disk.prewrite(HEAD_SIZE as u64..file_size(self.target.size))?;
        self.crash.count_write();

        let mut shares = Vec::from_iter((0..self.thread_count()).map(|_| Vec::new()));
        logs(&old).into_iter().for_each(|log| shares[self.regions[&log.state.log]].push(log));
        self.fill(disk, &self.target.clone(), shares)?;
        drop(old);
        read_back(disk, self.target.clone(), expected)
    }

    /// `shares` has the logs for each region.
    fn fill(&mut self, disk: &Disk, info: &JournalInfo, shares: Vec<Vec<Kept<'_>>>) -> io::Result<()> {
        let mut buffer = AlignedBuffer::zeroed(WRITE_SIZE_MAX);
        info.regions().zip(shares).try_for_each(|((start, geometry), logs)| {
            let write = |offset, bytes: &[u8]| disk.write(start + offset, bytes).map(|()| self.crash.count_write());
            journal::fill(geometry, self.position, logs.iter().flat_map(Kept::entries), &mut buffer, write)
        })
    }
}

/// Nothing is given up until what replaces it has been read as a start would read it.
fn read_back(disk: &Disk, mut info: JournalInfo, expected: &Outline) -> io::Result<Vec<Region>> {
    let (regions, is_damaged) = recover(disk, &mut info).map_err(|error| io::Error::other(error.message))?;
    if is_damaged || outline(&regions) != *expected {
        return Err(io::Error::other("it does not read back as it was written"));
    }
    Ok(regions)
}

/// Finds the resize whose copy is complete, in a directory that has lost its identity.
pub(super) fn find_interrupted(directory: &Directory, size: u64, threads: usize) -> Result<Option<Resize>> {
    if !directory.resize_copy().exists() {
        return Ok(None);
    }
    let copy = open_disk(&directory.resize_copy())?;
    let mut head = AlignedBuffer::zeroed(HEAD_SIZE);
    let copy_size = copy.size().map_err(failed("the copy of its journal has no size"))?;
    if !Resize::COPY_SIZES.contains(&copy_size) {
        return Ok(None);
    }
    copy.read(0, &mut head).map_err(failed("the copy of its journal cannot be read"))?;
    Ok(journal::owner(&head).map(|nonce| Resize { nonce, size, threads, copy_size }))
}

/// Removes what a resize has left if it had not begun to overwrite the journal, or had all but finished.
pub(super) fn clear_remains(directory: &Directory, disk: &Disk, info: &JournalInfo) -> Result<()> {
    if !directory.resize_copy().exists() {
        return Ok(());
    }
    // First, since only the copy shows that the file may have been extended.
    disk.truncate(file_size(info.size)).map_err(failed("its journal cannot be cut back to its size"))?;
    directory.remove_resize_copy()
}
