//! Appending records. They gather in memory, and go to the file as **extents** of whole blocks. No block is written twice.

use std::ops::Range;
use std::sync::Arc;

use super::record::Draft;
use super::segments::{SegmentId, Segments};
use super::table::Place;
use crate::codec::BLOCK;
use crate::storage::superblock::STREAMS;

/// A stream is written once it has gathered this much.
const EXTENT_SIZE: usize = 64 << 10;

/// Records that die at about the same age share segments, which then empty by themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Bases,
    LongDeltas,
    ShortDeltas,
    Values,
    /// What has outlived its first segment.
    Survivors,
    Table,
}

impl Stream {
    fn patience(self) -> u8 {
        match self {
            Stream::ShortDeltas => 3,
            Stream::LongDeltas => 2,
            _ => 0,
        }
    }
}

/// The segment that a stream is filling.
#[derive(Debug)]
struct Head {
    segment: SegmentId,
    /// The part that has not gone into an extent. It starts with `gathered`.
    rest: Range<u64>,
    gathered: Vec<u8>,
    /// The rest may have no space on the disk.
    is_dormant: bool,
}

impl Head {
    fn left(&self) -> u64 {
        if self.is_dormant { 0 } else { self.rest.end - self.rest.start - self.gathered.len() as u64 }
    }
}

#[derive(Debug)]
pub struct Extent {
    pub offset: u64,
    memory: Vec<u8>,
    /// Direct I/O needs an aligned address.
    start: usize,
}

impl Extent {
    fn new(offset: u64, bytes: &[u8]) -> Extent {
        let mut memory = Vec::<u8>::with_capacity(BLOCK + bytes.len());
        let start = memory.as_ptr().addr().wrapping_neg() % BLOCK;
        memory.resize(start, 0);
        memory.extend_from_slice(bytes);
        Extent { offset, memory, start }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.memory[self.start..]
    }
}

/// Bytes that the file does not have yet, and their offset.
pub type Patch = (u64, Vec<u8>);

#[derive(Debug, Default)]
pub struct Streams {
    heads: [Option<Head>; STREAMS],
    /// The extents whose writes have not ended. Whoever causes one writes it before it goes on, so there are few.
    pub unwritten: Vec<Arc<Extent>>,
    /// Those of them that no thread has taken yet.
    pub waiting: Vec<Arc<Extent>>,
    salt: u32,
}

impl Streams {
    pub fn resume(offsets: [u64; STREAMS], salt: u32, segments: &mut Segments) -> Streams {
        let heads = offsets.map(|offset| {
            let is_within = offset.is_multiple_of(BLOCK as u64) && !offset.is_multiple_of(segments.size);
            (is_within && segments.resume(offset)).then(|| Head {
                segment: segments.at(offset),
                rest: offset..offset.next_multiple_of(segments.size),
                gathered: Vec::new(),
                is_dormant: true,
            })
        });
        Streams { heads, salt, ..Streams::default() }
    }

    /// Returns `None` if the stream needs room first. With `may_mix`, any other stream's will do.
    pub fn append(&mut self, stream: Stream, draft: &Draft, may_mix: bool, segments: &mut Segments) -> Option<Place> {
        let fits = |head: &Option<Head>| head.as_ref().is_some_and(|head| head.left() >= draft.size() as u64);
        let mut index = stream as usize;
        if !fits(&self.heads[index]) {
            let is_dormant = self.heads[index].as_ref().is_some_and(|head| head.is_dormant);
            match (!is_dormant).then(|| segments.open(stream.patience())).flatten() {
                Some(segment) => {
                    self.close(index, segments);
                    let rest = segments.range(segment..segment + 1);
                    self.heads[index] = Some(Head { segment, rest, gathered: Vec::new(), is_dormant: false });
                }
                None => index = self.heads.iter().position(fits).filter(|_| may_mix)?,
            }
        }
        let head = self.heads[index].as_mut().expect("it fits");
        let place = Place::new(head.rest.start + head.gathered.len() as u64, draft.size());
        // Doubling would take twice the memory that an extent needs.
        if head.gathered.len() + draft.size() > EXTENT_SIZE / 2 {
            head.gathered.reserve_exact((EXTENT_SIZE + BLOCK).saturating_sub(head.gathered.len()).max(draft.size()));
        }
        draft.append_to(&mut head.gathered, self.salt, place.offset());
        segments.add(place);
        if head.gathered.len() >= EXTENT_SIZE {
            self.cut(index, segments);
        }
        Some(place)
    }

    /// Makes an extent of the whole blocks that have gathered.
    fn cut(&mut self, index: usize, segments: &mut Segments) {
        let Some(head) = self.heads[index].as_mut().filter(|head| head.gathered.len() >= BLOCK) else { return };
        let size = head.gathered.len() / BLOCK * BLOCK;
        let extent = Arc::new(Extent::new(head.rest.start, &head.gathered[..size]));
        head.gathered.drain(..size);
        head.rest.start += size as u64;
        // A late write must not land in a segment that has been used again.
        segments.hold(head.segment);
        self.waiting.push(extent.clone());
        self.unwritten.push(extent);
    }

    /// Returns the size of the padding.
    fn flush(&mut self, index: usize, segments: &mut Segments) -> u64 {
        let Some(head) = &mut self.heads[index] else { return 0 };
        let size = head.gathered.len();
        head.gathered.resize(size.next_multiple_of(BLOCK), 0);
        self.cut(index, segments);
        (size.next_multiple_of(BLOCK) - size) as u64
    }

    fn close(&mut self, index: usize, segments: &mut Segments) {
        self.flush(index, segments);
        if let Some(head) = self.heads[index].take() {
            segments.let_go(head.segment);
        }
    }

    /// Closes the segments that `is_unwanted` picks, so that they can be cleaned.
    pub fn abandon(&mut self, segments: &mut Segments, is_unwanted: impl Fn(bool, SegmentId) -> bool) {
        for index in 0..STREAMS {
            let is_bases = index == Stream::Bases as usize;
            if let Some(head) = self.heads[index].as_ref().filter(|head| is_unwanted(is_bases, head.segment)) {
                segments.waste(head.segment, head.rest.end - head.rest.start - head.gathered.len() as u64);
                self.close(index, segments);
            }
        }
    }

    /// Puts everything into extents, and returns where each stream goes on.
    pub fn flush_all(&mut self, segments: &mut Segments) -> [u64; STREAMS] {
        std::array::from_fn(|index| {
            let padding = self.flush(index, segments);
            let Some(head) = &self.heads[index] else { return 0 };
            segments.waste(head.segment, padding);
            if head.rest.is_empty() { 0 } else { head.rest.start }
        })
    }

    pub fn note_written(&mut self, extent: &Arc<Extent>, segments: &mut Segments) {
        self.unwritten.retain(|other| !Arc::ptr_eq(other, extent));
        segments.let_go(segments.at(extent.offset));
    }

    /// What the streams can take for certain, in records of up to `size_max` bytes.
    pub fn room(&self, size_max: u64) -> u64 {
        self.heads.iter().flatten().map(|head| head.left().saturating_sub(size_max)).sum()
    }

    /// The rest of some segment that has to get its space before it is filled.
    pub fn dormant(&self) -> Option<Range<u64>> {
        self.heads.iter().flatten().find(|head| head.is_dormant).map(|head| head.rest.clone())
    }

    pub fn wake(&mut self, segment: SegmentId) {
        self.heads.iter_mut().flatten().filter(|head| head.segment == segment).for_each(|head| head.is_dormant = false);
    }

    /// Stops filling a segment for now, and returns where it ends so far.
    pub fn put_to_sleep(&mut self, segment: SegmentId) -> Option<u64> {
        let head = self.heads.iter_mut().flatten().find(|head| head.segment == segment);
        let head = head.filter(|head| head.gathered.is_empty() && !head.rest.is_empty())?;
        head.is_dormant = true;
        Some(head.rest.start)
    }

    /// Copies the parts of `range` that are only in memory.
    pub fn patches(&self, range: Range<u64>) -> impl Iterator<Item = Patch> {
        let gathered = self.heads.iter().flatten().map(|head| (head.rest.start, &head.gathered[..]));
        let unwritten = self.unwritten.iter().map(|extent| (extent.offset, extent.bytes()));
        gathered.chain(unwritten).filter_map(move |(offset, bytes)| {
            let (start, end) = (range.start.max(offset), range.end.min(offset + bytes.len() as u64));
            (start < end).then(|| (start, bytes[(start - offset) as usize..(end - offset) as usize].to_vec()))
        })
    }
}
