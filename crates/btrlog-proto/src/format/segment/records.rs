//! Making an object of records.

use std::ops::{Range, RangeInclusive};

use bytes::Bytes;

use super::batch::Section;
use super::columns::Compressor;
use super::header::{self, Block};
use crate::format::keys::SegmentKey;
use crate::format::record;
use crate::format::settings::{Compression, LogSettings};
use crate::{Epoch, LogId, Lsn, Time};

/// One cold record costs the download of a block, and a larger block compresses hardly any better.
const BLOCK_SIZES: RangeInclusive<u64> = 1 << 10..=256 << 10;

/// How records are laid out in an object. It changes no record, so two that upload one range may differ in it.
#[derive(Clone, Copy, Debug)]
pub struct Packing {
    pub compression: Compression,
    /// A block has no more records than fit this, unless it has only one.
    pub block_size: usize,
}

impl Packing {
    /// One block, as it is. That takes no work, and gives the same bytes every time.
    pub const PLAIN: Packing = Packing { compression: Compression::None, block_size: usize::MAX };

    pub fn of(settings: &LogSettings) -> Packing {
        let block_size = (settings.segment_size / 4).clamp(*BLOCK_SIZES.start(), *BLOCK_SIZES.end());
        Packing { compression: settings.compression, block_size: block_size as usize }
    }
}

impl Default for Packing {
    fn default() -> Packing {
        Packing::of(&LogSettings::DEFAULT)
    }
}

/// What an object is to hold: consecutive records of one log.
#[derive(Clone, Debug)]
pub struct Records {
    pub log: LogId,
    pub first: Lsn,
    pub sections: Vec<Section>,
}

/// The records of one block.
#[derive(Default)]
struct Cut {
    parts: Vec<Bytes>,
    count: u64,
    size: usize,
}

fn last_time<'a>(mut parts: impl DoubleEndedIterator<Item = &'a Bytes>) -> Time {
    parts.next_back().and_then(|part| record::records(part).last()).map_or(Time::NONE, |last| last.content().time)
}

impl Records {
    fn parts(&self) -> impl DoubleEndedIterator<Item = &Bytes> {
        self.sections.iter().flat_map(|section| &section.parts)
    }

    fn count(&self) -> u64 {
        self.sections.iter().map(|section| section.count).sum()
    }

    pub fn lsns(&self) -> Range<Lsn> {
        self.first..self.first + self.count()
    }

    pub fn size(&self) -> usize {
        self.parts().map(Bytes::len).sum()
    }

    /// The most that an object with them takes, however it is packed.
    pub fn object_size_max(&self) -> u64 {
        // Any two blocks in a row have more than the smallest block size.
        let blocks = 1 + 2 * self.size() / *BLOCK_SIZES.start() as usize;
        (header::size_max(self.sections.len(), blocks) + self.size()) as u64
    }

    /// That of the last record.
    pub fn time(&self) -> Time {
        last_time(self.parts())
    }

    /// Their key as a segment. `epoch` is that of the last record, or a chain's.
    pub fn key(&self, epoch: Epoch) -> SegmentKey {
        let time = self.time();
        let records_size = if time == Time::NONE { 0 } else { self.size() as u64 };
        SegmentKey { lsns: self.lsns(), epoch, time, records_size }
    }

    /// Adds the next records.
    pub fn push(&mut self, section: Section) {
        match self.sections.last_mut().filter(|last| last.epoch == section.epoch) {
            Some(last) => {
                last.count += section.count;
                last.parts.extend(section.parts);
            }
            None => self.sections.push(section),
        }
    }

    /// A record's checksum covers its log, its epoch and its LSN, so equal bytes are equal records.
    pub fn is_same(&self, other: &Records) -> bool {
        self.parts().flat_map(|it| record::records(it)).eq(other.parts().flat_map(|it| record::records(it)))
    }

    fn cut(&self, block_size: usize) -> Vec<Cut> {
        if self.size() <= block_size {
            return vec![Cut { parts: self.parts().cloned().collect(), count: self.count(), size: self.size() }];
        }
        let (mut cuts, mut cut) = (Vec::new(), Cut::default());
        for part in self.parts() {
            let (mut rest, mut taken) = (part.clone(), 0);
            for size in record::records(part).map(|record| record.encoded().len()) {
                if cut.size > 0 && cut.size + size > block_size {
                    cut.parts.extend((taken > 0).then(|| rest.split_to(std::mem::take(&mut taken))));
                    cuts.push(std::mem::take(&mut cut));
                }
                taken += size;
                cut.size += size;
                cut.count += 1;
            }
            cut.parts.push(rest);
        }
        cuts.push(cut);
        cuts
    }

    /// The object. A block that is not compressed lends the memory that holds its records.
    pub fn encode(&self, packing: Packing) -> Vec<Bytes> {
        // Only the key of records with a time states their size, by which merges bound their memory.
        let compresses = packing.compression == Compression::Zstd && self.time() != Time::NONE;
        let mut compressor = compresses.then(Compressor::new).flatten();
        let (mut body, mut blocks, mut next) = (vec![Bytes::new()], Vec::new(), self.first);
        for Cut { parts, count, size } in self.cut(packing.block_size) {
            let records = parts.iter().flat_map(|part| record::records(part));
            let compressed = compressor.as_mut().and_then(|it| it.compress(records, count as usize, size));
            blocks.push(Block {
                lsns: next..next + count,
                bytes: 0..compressed.as_ref().map_or(size, Vec::len) as u64,
                records_size: size as u64,
                checksum: compressed.as_deref().map_or(0, crc_fast::crc32_iscsi),
                time: last_time(parts.iter()),
            });
            next = next + count;
            body.extend(compressed.map_or(parts, |compressed| vec![compressed.into()]));
        }
        let sections: Vec<_> = self.sections.iter().map(|section| (section.epoch, section.count)).collect();
        body[0] = header::encode(self.log, self.first, &sections, &blocks);
        body
    }
}
