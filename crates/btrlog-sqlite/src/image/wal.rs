//! SQLite's write-ahead log: a header, and frames of a header and a page each.

use std::ops::{Range, RangeInclusive};

use foldhash::HashMap;

use super::{BLOCK, Image, Target, pieces};
use crate::error::Result;

pub const HEADER_SIZE: usize = 32;
pub const FRAME_HEADER_SIZE: usize = 24;
/// Its last bit is set if the checksums read big-endian words.
const MAGIC: u32 = 0x377f_0682;
const VERSION: u32 = 3_007_000;
const PREFETCH_SIZE_MAX: u64 = 64 << 10;

type Checksum = [u32; 2];

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(*bytes[at..].first_chunk().expect("it lies within a header"))
}

/// The number of pages in the database, if this is the header of a commit's last frame.
pub fn commit_mark(frame_header: &[u8]) -> Option<u32> {
    Some(word(frame_header, 4)).filter(|pages| *pages != 0)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WalHeader {
    pub page_size: u32,
    /// It changes whenever the log starts again from its first frame.
    pub salt: u64,
    is_big_endian: bool,
    checksum: Checksum,
}

impl WalHeader {
    pub fn of(wal: &impl Image) -> Result<Option<WalHeader>> {
        let mut bytes = [0; HEADER_SIZE];
        wal.read(0, &mut bytes)?;
        let header = WalHeader {
            page_size: word(&bytes, 8),
            salt: u64::from(word(&bytes, 16)) << 32 | u64::from(word(&bytes, 20)),
            is_big_endian: word(&bytes, 0) & 1 == 1,
            checksum: [word(&bytes, 24), word(&bytes, 28)],
        };
        let has_pages = header.page_size.is_power_of_two() && (512..=65536).contains(&header.page_size);
        let is_whole = word(&bytes, 0) & !1 == MAGIC && header.sum([0; 2], &bytes[..24]) == header.checksum;
        Ok((has_pages && is_whole).then_some(header))
    }

    /// Starts a log that has no frames.
    pub fn write(wal: &mut impl Target, page_size: u32, salt: u64) -> Result<WalHeader> {
        let mut header = WalHeader { page_size, salt, ..WalHeader::default() };
        let fields = [MAGIC, VERSION, page_size, 0, (salt >> 32) as u32, salt as u32].map(u32::to_be_bytes);
        header.checksum = header.sum([0; 2], fields.as_flattened());
        wal.write(0, &[fields.as_flattened(), header.checksum.map(u32::to_be_bytes).as_flattened()].concat())?;
        Ok(header)
    }

    /// Frames count from 1.
    pub fn offset_of(&self, frame: u32) -> u64 {
        HEADER_SIZE as u64 + u64::from(frame - 1) * self.frame_size() as u64
    }

    pub fn frame_at(&self, offset: u64) -> u32 {
        (offset.saturating_sub(HEADER_SIZE as u64) / self.frame_size() as u64) as u32 + 1
    }

    fn frame_size(&self) -> usize {
        FRAME_HEADER_SIZE + self.page_size as usize
    }

    fn sum(&self, start: Checksum, bytes: &[u8]) -> Checksum {
        let read = if self.is_big_endian { u32::from_be_bytes } else { u32::from_le_bytes };
        bytes.as_chunks::<4>().0.as_chunks::<2>().0.iter().fold(start, |[low, high], [first, second]| {
            let low = low.wrapping_add(read(*first)).wrapping_add(high);
            [low, high.wrapping_add(read(*second)).wrapping_add(low)]
        })
    }

    /// Continues `checksum` over a frame, and returns what must follow the first 8 bytes of its header.
    fn seal(&self, checksum: &mut Checksum, frame: &[u8]) -> [u8; 16] {
        *checksum = self.sum(self.sum(*checksum, &frame[..8]), &frame[FRAME_HEADER_SIZE..]);
        (u128::from(self.salt) << 64 | u128::from(checksum[0]) << 32 | u128::from(checksum[1])).to_be_bytes()
    }

    /// How many frames SQLite's own recovery would keep.
    pub fn count_committed(&self, wal: &impl Image) -> Result<u32> {
        let (mut frame, mut checksum, mut committed) = (vec![0; self.frame_size()], self.checksum, 0);
        for number in 1.. {
            wal.read(self.offset_of(number), &mut frame)?;
            if word(&frame, 0) == 0 || self.seal(&mut checksum, &frame) != frame[8..FRAME_HEADER_SIZE] {
                break;
            }
            committed = commit_mark(&frame).map_or(committed, |_| number);
        }
        Ok(committed)
    }

    /// Adds one commit after `count` frames, which makes the database the first `size` bytes of `image`. It has
    /// `pages`, which count from 1. Returns the number of frames.
    ///
    /// SQLite's recovery must then keep them all. So it also mends the checksums of the earlier frames, which versions
    /// before 3.50.2 leave wrong after a `ROLLBACK TO`.
    pub fn append(
        &self,
        wal: &mut (impl Image + Target),
        mut count: u32,
        pages: &[u32],
        image: &impl Image,
        size: u64,
    ) -> Result<u32> {
        let (mut frame, mut checksum) = (vec![0; self.frame_size()], self.checksum);
        for number in 1..=count {
            wal.read(self.offset_of(number), &mut frame)?;
            let seal = self.seal(&mut checksum, &frame);
            if seal != frame[8..FRAME_HEADER_SIZE] {
                wal.write(self.offset_of(number) + 8, &seal)?;
            }
        }
        wal.resize(self.offset_of(count + 1))?;
        for page in pages {
            let mark = if Some(page) == pages.last() { (size / u64::from(self.page_size)) as u32 } else { 0 };
            frame[..8].copy_from_slice([*page, mark].map(u32::to_be_bytes).as_flattened());
            image.read(u64::from(page - 1) * u64::from(self.page_size), &mut frame[FRAME_HEADER_SIZE..])?;
            let seal = self.seal(&mut checksum, &frame);
            frame[8..FRAME_HEADER_SIZE].copy_from_slice(&seal);
            count += 1;
            wal.write(self.offset_of(count), &frame)?;
        }
        Ok(count)
    }
}

/// The last frame of each page, in a run of frames.
#[derive(Debug, Default)]
pub struct Frames {
    header: WalHeader,
    last: u32,
    by_page: HashMap<u32, u32>,
}

impl Frames {
    /// It goes by page numbers alone, since a frame's checksum may come later or never.
    pub fn read(wal: &impl Image, header: WalHeader, frames: RangeInclusive<u32>) -> Result<Frames> {
        let mut found = Frames { header, last: frames.start() - 1, by_page: HashMap::default() };
        found.extend_to(wal, header, *frames.end()).map(|()| found)
    }

    /// Reads on up to `last`, or from the first frame if the log has started again.
    pub fn extend_to(&mut self, wal: &impl Image, header: WalHeader, last: u32) -> Result<()> {
        if header != self.header || last < self.last {
            *self = Frames { header, ..Frames::default() };
        }
        while self.last < last {
            let mut page = [0; 4];
            wal.read(header.offset_of(self.last + 1), &mut page)?;
            self.push(&page);
        }
        Ok(())
    }

    pub fn push(&mut self, frame_header: &[u8]) {
        self.last += 1;
        self.by_page.insert(word(frame_header, 0), self.last);
    }

    /// `next` must begin where this ends.
    pub fn merge(&mut self, next: Frames) {
        self.last = next.last;
        self.by_page.extend(next.by_page);
    }

    /// The blocks that its pages lie in, in order.
    pub fn blocks(&self) -> Vec<u64> {
        let size = u64::from(self.header.page_size);
        let ends = self.by_page.keys().map(|page| u64::from(*page) * size);
        let mut blocks: Vec<_> = ends.flat_map(|end| end.saturating_sub(size) / BLOCK..end.div_ceil(BLOCK)).collect();
        blocks.sort_unstable();
        blocks.dedup();
        blocks
    }

    /// The offset after the highest page.
    pub fn reach(&self) -> u64 {
        self.by_page.keys().max().map_or(0, |page| u64::from(*page) * u64::from(self.header.page_size))
    }

    pub fn over<'a, B, W>(&'a self, below: &'a B, wal: &'a W) -> View<'a, B, W> {
        View { frames: self, below, wal }
    }
}

/// A log of which some bytes have been read at once, to spare a call for each frame and page.
pub struct Prefetched<'a, W> {
    wal: &'a W,
    start: u64,
    bytes: Vec<u8>,
}

impl<'a, W: Image> Prefetched<'a, W> {
    pub fn new(wal: &'a W, range: Range<u64>) -> Result<Prefetched<'a, W>> {
        let mut bytes = vec![0; (range.end - range.start).min(PREFETCH_SIZE_MAX) as usize];
        wal.read(range.start, &mut bytes).map(|()| Prefetched { wal, start: range.start, bytes })
    }
}

impl<W: Image> Image for Prefetched<'_, W> {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        match offset.checked_sub(self.start).and_then(|at| self.bytes.get(at as usize..)?.get(..buffer.len())) {
            Some(bytes) => buffer.copy_from_slice(bytes),
            None => self.wal.read(offset, buffer)?,
        }
        Ok(())
    }
}

/// The pages that some frames have, and all others from below.
pub struct View<'a, B, W> {
    frames: &'a Frames,
    below: &'a B,
    wal: &'a W,
}

impl<B: Image, W: Image> Image for View<'_, B, W> {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let Frames { header, by_page, .. } = self.frames;
        if by_page.is_empty() {
            return self.below.read(offset, buffer);
        }
        for (index, within, range) in pieces(header.page_size.into(), offset, buffer.len()) {
            match u32::try_from(index + 1).ok().and_then(|page| by_page.get(&page)) {
                Some(frame) => {
                    let at = header.offset_of(*frame) + (FRAME_HEADER_SIZE + within) as u64;
                    self.wal.read(at, &mut buffer[range])?;
                }
                None => self.below.read(offset + range.start as u64, &mut buffer[range])?,
            }
        }
        Ok(())
    }
}
