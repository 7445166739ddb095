//! Writing a whole region at once, for a node that is not serving.

use super::{BLOCK_SIZE, Entry, Geometry, HEAD_SIZE, Journal, PAYLOAD_SIZE};
use crate::Instant;

/// The size of a region that takes this many bytes of entries, with a block to spare.
pub fn region_size_for(entries_size: u64) -> u64 {
    HEAD_SIZE as u64 + (entries_size.div_ceil(PAYLOAD_SIZE as u64) + 1) * BLOCK_SIZE as u64
}

/// Gives `write` each piece of a region that holds `entries`, with its offset. They must fit, and the region must have
/// no block of this nonce in its ring yet.
///
/// The region's position ends up beyond `position`. Its witnesses come last, one at a time, so either proves the rest.
pub fn fill<'a, E>(
    geometry: Geometry,
    position: u64,
    entries: impl Iterator<Item = Entry<'a>>,
    buffer: &mut [u8],
    mut write: impl FnMut(u64, &[u8]) -> Result<(), E>,
) -> Result<(), E> {
    // Time stands still, so no witness falls due by itself.
    let now = Instant(0);
    let mut journal = Journal::at(geometry, (position + 1).next_multiple_of(geometry.blocks));
    let batch_size = buffer.len();
    let mut write_next = |journal: &mut Journal| {
        let next = journal.poll_write(now, buffer).expect("the entries fit the ring");
        write(next.offset, &buffer[..next.size]).map(|()| journal.handle_written(now))
    };
    for entry in entries {
        journal.push(&entry);
        // Only full blocks, since padding would take room that nobody has counted.
        while journal.queued() >= batch_size {
            write_next(&mut journal)?;
        }
    }
    while journal.queued() > 0 {
        write_next(&mut journal)?;
    }
    (0..2).try_for_each(|_| {
        journal.need_witness(now);
        journal.hurry();
        write_next(&mut journal)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::journal::{Recovery, is_head};
    use crate::{LogId, Nonce};

    #[test]
    fn a_region_of_the_least_size_is_read_back_whole_and_has_no_witness_until_it_is() {
        for (count, position) in [(0, 0), (1, 0), (139, 3), (140, 1 << 40), (PAYLOAD_SIZE as u64, 29), (5000, 77)] {
            let geometry = Geometry::new(Nonce(7), region_size_for(count * Entry::ERASED_SIZE as u64));
            let mut disk = vec![0; geometry.size() as usize];
            let entries = (0..count).map(|log| Entry::Erased(LogId(log)));
            let write = |offset: u64, bytes: &[u8]| {
                assert!(offset < HEAD_SIZE as u64 || !is_head(geometry.nonce, &disk[..HEAD_SIZE]));
                disk[offset as usize..][..bytes.len()].copy_from_slice(bytes);
                Ok::<(), ()>(())
            };
            fill(geometry, position, entries, &mut [0; 3 * BLOCK_SIZE], write).unwrap();

            let (mut recovery, mut logs) = (Recovery::new(geometry, 0), Vec::new());
            while let Some((offset, size)) = recovery.poll_read(BLOCK_SIZE) {
                recovery.handle_read(&disk[offset as usize..][..size], |entry, _| logs.push(entry.stamp().log.0));
            }
            let recovered = recovery.finish();
            assert_eq!(logs, Vec::from_iter(0..count));
            assert!(!recovered.is_damaged && recovered.findings.witnesses == 2);
            assert!(recovered.journal.position() > position);
        }
    }
}
