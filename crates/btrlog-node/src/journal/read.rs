//! Reading a journal's disk: whose it is, and what it holds. Nothing here writes.

use std::io;

use btrlog_io::{AlignedBuffer, Disk};
use btrlog_proto::Nonce;
use btrlog_proto::format::newer;
use btrlog_proto::journal::{self, BLOCK_SIZE, Geometry, HEAD_SIZE, Recovered, Recovery};
use btrlog_proto::limits::{JOURNAL_SIZES, THREADS_MAX};
use btrlog_proto::node::{JournalInfo, Replay};

use super::{Region, capacity};
use crate::{Result, failed};

const READ_SIZE: usize = 4 << 20;
/// More in one read means that the disk is failing or detached, which is no reason to give up an identity.
const BAD_BLOCKS_MAX: usize = 32;
/// How much of a disk is looked at to see whose it is.
const SAMPLE_SIZE: u64 = 1 << 20;

/// What the start of a disk holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Content {
    Blank,
    Journal(Nonce),
    Unknown,
}

/// Finds where the second region starts.
pub(super) fn count_regions(disk: &Disk, nonce: Nonce, size: u64) -> usize {
    let mut head = AlignedBuffer::zeroed(HEAD_SIZE);
    let is_right = |count: &usize| {
        let (offset, geometry) = Geometry::region(nonce, size, *count, 1);
        disk.read(offset, &mut head).is_ok() && journal::is_head(geometry.nonce, &head)
    };
    (2..=THREADS_MAX.min((size / JOURNAL_SIZES.start()) as usize)).find(is_right).unwrap_or(1)
}

pub(super) fn sample(disk: &Disk) -> Result<Content> {
    let size = disk.size().map_err(failed("its journal has no size"))?;
    let mut start = AlignedBuffer::zeroed(SAMPLE_SIZE as usize);
    let start = &mut start[..(size - size % BLOCK_SIZE as u64).min(SAMPLE_SIZE) as usize];
    if !start.is_empty() {
        read_around_bad_blocks(disk, 0, start).map_err(failed("its journal cannot be read"))?;
    }
    refuse_newer(journal::newer_version(start))?;
    let is_blank = size == 0 || (!start.is_empty() && start.iter().all(|&byte| byte == 0));
    Ok(journal::owner(start).map_or(if is_blank { Content::Blank } else { Content::Unknown }, Content::Journal))
}

/// Taken for damage, a newer journal would be overwritten under a new identity.
fn refuse_newer(version: Option<u8>) -> Result<()> {
    version.map_or(Ok(()), |version| Err(newer::refusal("its journal", version)))
}

/// Checks every block's version, since a repair would overwrite a newer journal before recovery could refuse it.
pub(super) fn refuse_any_newer(disk: &Disk, size: u64) -> Result<()> {
    let mut buffer = AlignedBuffer::zeroed(READ_SIZE);
    let end = size - size % BLOCK_SIZE as u64;
    (0..end).step_by(READ_SIZE).try_for_each(|offset| {
        let blocks = &mut buffer[..(end - offset).min(READ_SIZE as u64) as usize];
        read_around_bad_blocks(disk, offset, blocks).map_err(failed("its journal cannot be read"))?;
        refuse_newer(journal::newer_version(blocks))
    })
}

/// An unreadable block becomes one that fails its checksum, for recovery to judge like any other damage.
fn read_around_bad_blocks(disk: &Disk, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
    let Err(error) = disk.read(offset, buffer) else { return Ok(()) };
    let mut bad_count = 0;
    for (offset, block) in (offset..).step_by(BLOCK_SIZE).zip(buffer.chunks_exact_mut(BLOCK_SIZE)) {
        if disk.read(offset, block).is_err() {
            block.fill(0xff);
            bad_count += 1;
            if bad_count > BAD_BLOCKS_MAX {
                return Err(error);
            }
        }
    }
    Ok(())
}

/// Replays the regions, and returns whether any is damaged, in which case `info` trusts it only from its end on.
pub(super) fn recover(disk: &Disk, info: &mut JournalInfo) -> Result<(Vec<Region>, bool)> {
    let mut buffer = AlignedBuffer::zeroed(READ_SIZE);
    let capacity = capacity(info.size / info.trusted_from.len() as u64);
    let mut journals = Vec::new();
    let mut replays = Vec::new();
    let mut is_any_damaged = false;
    for ((start, geometry), trusted_from) in info.regions().zip(&mut info.trusted_from) {
        let mut recovery = Recovery::new(geometry, *trusted_from);
        let mut replay = Replay::new(capacity);
        while let Some((offset, size)) = recovery.poll_read(READ_SIZE) {
            read_around_bad_blocks(disk, start + offset, &mut buffer[..size])
                .map_err(failed("its journal cannot be read"))?;
            recovery.handle_read(&buffer[..size], |entry, block| replay.add(entry, block));
        }
        let Recovered { journal, is_damaged, newer_version, .. } = recovery.finish();
        refuse_newer(newer_version)?;
        if is_damaged {
            *trusted_from = journal.head();
            is_any_damaged = true;
        }
        journals.push((start, journal));
        replays.push(replay);
    }
    Replay::reconcile(&mut replays);
    let region = |((offset, journal), replay)| Region { offset, journal: Some(journal), replay };
    Ok((journals.into_iter().zip(replays).map(region).collect(), is_any_damaged))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_unreadable_blocks_are_damage_and_many_are_an_error() {
        let directory = tempfile::tempdir().unwrap();
        let disk = Disk::open(&directory.path().join("journal")).unwrap();
        disk.write(0, &AlignedBuffer::zeroed(BLOCK_SIZE)).unwrap();
        // Blocks past the end of the file cannot be read either.
        let mut buffer = AlignedBuffer::zeroed((BAD_BLOCKS_MAX + 2) * BLOCK_SIZE);
        read_around_bad_blocks(&disk, 0, &mut buffer[..2 * BLOCK_SIZE]).unwrap();
        assert_eq!((buffer[BLOCK_SIZE - 1], buffer[BLOCK_SIZE]), (0, 0xff));
        assert!(read_around_bad_blocks(&disk, 0, &mut buffer).is_err());
    }
}
