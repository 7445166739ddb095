//! Where a journal's regions lie, when there is no identity file to say so.
//!
//! The file's size is not enough: a device is larger than its journal, and a copy may be cut short.

use btrlog_io::FILLER;
use btrlog_proto::journal::{BLOCK_SIZE, Geometry, HEAD_SIZE, Label};
use btrlog_proto::limits::{JOURNAL_SIZES, THREADS_MAX};
use btrlog_proto::{Nonce, Result};

use super::source::{START_SIZE, Source};

const BLOCK: u64 = BLOCK_SIZE as u64;
/// A journal is written in full at formatting, so on a device this much of anything else lies beyond its end.
const FOREIGN_SIZE_MAX: u64 = 256 << 20;
/// Recovery walks a whole ring, so a small file must not claim to be what is left of a huge one.
const MISSING_SIZE_MAX: u64 = 1 << 30;
/// The scratch block may take one block from a region of the smallest size.
const REGION_SIZE_MIN: u64 = *JOURNAL_SIZES.start() - BLOCK;

/// What the blocks up to the second region's witnesses show.
#[derive(Default)]
struct Survey {
    /// The offset behind the last block that is the journal's or unwritten.
    extent: u64,
    /// The size of a region, judging by the place of a later region's witness.
    region_size: Option<u64>,
    regions_seen: u64,
    /// The first ring has at least this many blocks,
    blocks_min: u64,
    /// and their number divides this, which is 0 until the ring has wrapped.
    laps: u64,
    durable: u64,
}

/// The size of each region, and their number. `nonce` is the first region's.
pub(super) fn discover(source: &Source, nonce: Nonce) -> Result<(u64, usize)> {
    let survey = survey(source, nonce)?;
    let Some(size) = survey.region_size else {
        return Ok((region_size_from_ring(source, &survey), survey.regions_seen.max(1) as usize));
    };
    let (mut count, mut blocks) = (survey.regions_seen, vec![0; START_SIZE]);
    for index in (count..THREADS_MAX as u64).take_while(|index| index * size < source.size) {
        source.read_blocks(index * size, &mut blocks)?;
        if btrlog_proto::journal::owner(&blocks) == Some(Nonce(nonce.0.wrapping_add(index))) {
            count = index + 1;
        }
    }
    Ok((size, count as usize))
}

fn survey(source: &Source, nonce: Nonce) -> Result<Survey> {
    let mut survey = Survey::default();
    let mut blocks = vec![0; START_SIZE];
    let end = (source.size - source.size % BLOCK).min(*JOURNAL_SIZES.end());
    for start in (0..end).step_by(START_SIZE) {
        if start > survey.extent + FOREIGN_SIZE_MAX && source.is_device {
            break;
        }
        source.read_blocks(start, &mut blocks)?;
        for (offset, block) in (start..end).step_by(BLOCK_SIZE).zip(blocks.chunks_exact(BLOCK_SIZE)) {
            let label = Label::read(block).map(|label| (label.nonce.0.wrapping_sub(nonce.0), label));
            let Some((region, label)) = label.filter(|(region, _)| *region < THREADS_MAX as u64) else {
                if block == [FILLER; BLOCK_SIZE] {
                    survey.extent = offset + BLOCK;
                }
                continue;
            };
            survey.extent = offset + BLOCK;
            survey.regions_seen = survey.regions_seen.max(region + 1);
            if region == 0 {
                survey.add(offset, label);
            } else if label.is_witness {
                let size = offset.saturating_sub(label.sequence % 2 * BLOCK) / region;
                if size >= REGION_SIZE_MIN && size.is_multiple_of(BLOCK) {
                    return Ok(Survey { region_size: Some(size), ..survey });
                }
            }
        }
    }
    Ok(survey)
}

impl Survey {
    fn add(&mut self, offset: u64, label: Label) {
        self.durable = self.durable.max(label.durable);
        if let Some(index) = offset.checked_sub(HEAD_SIZE as u64).map(|it| it / BLOCK).filter(|_| !label.is_witness) {
            self.blocks_min = index + 1;
            self.laps = greatest_common_divisor(self.laps, label.sequence.saturating_sub(index));
        }
    }
}

/// Works out the size of a region for a journal that has only one, or whose later witnesses are all lost.
fn region_size_from_ring(source: &Source, survey: &Survey) -> u64 {
    let blocks_in = |size: u64, count: u64| {
        let size = size.clamp(JOURNAL_SIZES.start() * count, *JOURNAL_SIZES.end());
        Geometry::region(Nonce(0), size, count as usize, 0).1.blocks
    };
    let least = blocks_in(0, 1).max(survey.blocks_min);
    let most = blocks_in(source.size.saturating_add(MISSING_SIZE_MAX), 1);
    let by_size = blocks_in(if source.is_device { survey.extent } else { source.size }, survey.regions_seen.max(1));
    let blocks = match survey.laps {
        0 => by_size.max(least).max(survey.durable.min(most)),
        laps if by_size >= least && laps.is_multiple_of(by_size) => by_size,
        laps => (least..=most.min(laps)).find(|&blocks| laps.is_multiple_of(blocks)).unwrap_or(by_size),
    };
    HEAD_SIZE as u64 + blocks * BLOCK
}

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
