//! Writing a new journal, and taking back one that could not be finished.

use std::path::PathBuf;
use std::{fs, io};

use btrlog_io::{AlignedBuffer, Disk};
use btrlog_proto::journal::{self, Geometry, HEAD_SIZE};
use btrlog_proto::limits::JOURNAL_SIZES;
use btrlog_proto::node::{Identity, JournalInfo};
use btrlog_proto::{Nonce, Rng};

use super::{file_size, free_space};
use crate::directory::Directory;
use crate::{Config, ErrorKind, Result, failed};

/// Claims the disk in the identity file first, so that a crash halfway leaves it recognisably ours.
pub(super) fn format(
    directory: &Directory,
    disk: &Disk,
    config: &Config,
    path: Option<String>,
    identity: &mut Identity,
    rng: &mut Rng,
) -> Result<JournalInfo> {
    let mut size = config.journal_size();
    if disk.is_device() {
        let available = disk.size().map_err(failed("its journal has no size"))?;
        size = config.journal_size.unwrap_or(size.min(available));
        if size > available || !JOURNAL_SIZES.contains(&size) {
            let message = format!(
                "the journal's device has only {available} bytes; give a larger one, or a smaller --journal-size"
            );
            return Err(ErrorKind::Invalid.because(message));
        }
    }
    if identity.journal.is_some() {
        // An earlier attempt was cut short, and may have filled the disk.
        disk.truncate(0).map_err(failed("its journal cannot be emptied"))?;
    }
    let nonce = identity.journal.as_ref().map_or_else(|| Nonce(rng.word()), |info| info.nonce);
    let info = JournalInfo {
        path,
        is_formatted: false,
        ..JournalInfo::formatted(nonce, size, config.thread_count(size, None)?)
    };
    let unwritable = |error: io::Error| {
        ErrorKind::Other.because(format!(
            "a journal of {size} bytes cannot be written: {error}; free some space, or lower --journal-size"
        ))
    };
    check_room(disk, size).map_err(unwritable)?;
    if identity.store_id.is_some() {
        // It has served before, from memory or from a journal that is gone.
        identity.renew(rng);
    }
    identity.journal = Some(info.clone());
    directory.write_identity(identity)?;
    directory.reserve_room();
    let mut head = AlignedBuffer::zeroed(HEAD_SIZE);
    let write_head = |(offset, geometry): (u64, Geometry)| {
        journal::format(geometry.nonce, &mut head);
        disk.write(offset, &head)
    };
    let prewritten = disk.prewrite(0..file_size(size));
    prewritten.and_then(|()| info.regions().try_for_each(write_head)).map_err(unwritable)?;
    Ok(JournalInfo { is_formatted: true, ..info })
}

/// Finding out by filling the disk would fail the writes of whatever else uses it.
fn check_room(disk: &Disk, size: u64) -> io::Result<()> {
    let Some(free) = free_space(disk)?.filter(|_| !disk.is_device()) else { return Ok(()) };
    let room = free.saturating_add(disk.size()?);
    if room >= size {
        return Ok(());
    }
    Err(io::Error::other(format!("the disk has only {room} free")))
}

/// Cleans up after a failed [`format()`]. `own_file` is the journal, unless the operator made it. What fails here is
/// left to the next attempt.
pub(super) fn undo(directory: &Directory, disk: &Disk, own_file: Option<&PathBuf>, identity: &Identity) {
    // A device keeps what was written to it, so the identity has to keep its claim.
    if disk.is_device() || identity.journal.is_some() && disk.truncate(0).is_err() {
        return;
    }
    // A missing file would be taken for an unmounted disk by a node that has had a journal there.
    if identity.store_id.is_none() {
        own_file.into_iter().for_each(|path| _ = fs::remove_file(path));
        directory.clear();
    }
}
