//! Encoded records in memory, with holes allowed: a node's tail, a writer's tail, a recovered tail.

mod pool;

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
pub use pool::{Draft, Pool};

use crate::format::content::Content;
use crate::format::record::{self, Marks, Record, Run, Stamp};
use crate::{Lsn, RangeSet};

/// Small enough to copy without a stall.
const CHUNK_SIZE: usize = 64 << 10;
/// A larger record gets a chunk of its own.
const SHARING_SIZE_MAX: usize = CHUNK_SIZE / 8;

/// Consecutive records, back to back.
#[derive(Clone, Debug)]
struct Chunk {
    first: Lsn,
    bytes: Vec<u8>,
    /// The offset just past each record.
    ends: Vec<u32>,
    /// If not, it lies within one batch, and a search for the end of a large batch passes over it.
    may_end_batch: bool,
}

impl Chunk {
    fn end(&self) -> Lsn {
        self.first + self.ends.len() as u64
    }

    fn index(&self, lsn: Lsn) -> usize {
        (lsn.0 - self.first.0) as usize
    }

    fn offset(&self, lsn: Lsn) -> usize {
        self.index(lsn).checked_sub(1).map_or(0, |previous| self.ends[previous] as usize)
    }

    fn marks(&self, lsn: Lsn) -> Marks {
        Record::parse(&self.bytes[self.offset(lsn)..]).expect("a chunk has whole records").marks()
    }
}

/// Lends a chunk to an upload or to the journal, which then needs no copy.
#[derive(Debug)]
pub struct Loan(Arc<Chunk>);

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        &self.0.bytes
    }
}

/// Clones share their records, so a clone is a cheap snapshot.
#[derive(Clone, Debug, Default)]
pub struct RecordBuffer {
    chunks: VecDeque<Arc<Chunk>>,
    held: RangeSet<Lsn>,
    segment_ends: BTreeSet<Lsn>,
    size: usize,
}

impl RecordBuffer {
    /// The encoded size of all records.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The size of the records from `first` on.
    pub fn size_from(&self, first: Lsn) -> usize {
        let earlier = self.chunks.iter().take_while(|chunk| chunk.first < first);
        self.size - earlier.map(|chunk| chunk.offset(first.min(chunk.end()))).sum::<usize>()
    }

    pub fn held(&self) -> &RangeSet<Lsn> {
        &self.held
    }

    pub fn first(&self) -> Option<Lsn> {
        self.held.ranges().first().map(|held| held.start)
    }

    pub fn last(&self) -> Option<Lsn> {
        self.held.ranges().last().map(|held| held.end - 1)
    }

    /// The first record at or after `from` that is known to end a segment.
    pub fn segment_end(&self, from: Lsn) -> Option<Lsn> {
        self.segment_ends.range(from..).next().copied()
    }

    /// The last record above `after`, and up to `last`, that is held and ends a batch. If there is none, it is `after`.
    pub fn last_batch_end(&self, after: Lsn, last: Lsn) -> Lsn {
        let chunks = self.chunks.range(..self.count_through(last)).rev().take_while(|chunk| chunk.end() > after + 1);
        let last_in = |chunk: &Arc<Chunk>| {
            let lsns = chunk.first.max(after + 1).0..chunk.end().min(last + 1).0;
            lsns.rev().map(Lsn).find(|&lsn| !chunk.marks(lsn).has_next)
        };
        chunks.filter(|chunk| chunk.may_end_batch).find_map(last_in).unwrap_or(after)
    }

    /// The first record of `lsns` that begins a batch, or else their end. They must all be held.
    pub fn first_batch_start(&self, lsns: Range<Lsn>) -> Lsn {
        let begins = |&lsn: &Lsn| self.record(lsn).is_some_and(|record| !record.marks().has_previous);
        (lsns.start.0..lsns.end.0).map(Lsn).find(begins).unwrap_or(lsns.end)
    }

    /// What is held of `lsns`, without the batches that have a hole. `lsns` must cut no batch.
    pub fn whole_batches(&self, lsns: Range<Lsn>) -> impl Iterator<Item = Range<Lsn>> {
        let Range { start, end } = lsns;
        self.held.from(start).iter().take_while(move |held| held.start < end).map(move |held| {
            let first = if held.start <= start { start } else { self.first_batch_start(held.start..held.end.min(end)) };
            first..if held.end >= end { end } else { self.last_batch_end(first - 1, held.end - 1) + 1 }
        })
    }

    /// Encodes a record that is not held yet.
    pub fn push(&mut self, pool: &mut Pool, stamp: Stamp, lsn: Lsn, content: Content<'_>, marks: Marks) {
        let size = content.encoded_size();
        let chunk = self.chunk_with_room(pool, lsn, size);
        record::encode(stamp, lsn, content, marks, &mut chunk.bytes);
        chunk.ends.push(chunk.bytes.len() as u32);
        chunk.may_end_batch |= !marks.has_next;
        self.note(lsn..lsn + 1, size, marks.ends_segment);
    }

    /// Copies in the records of `run` that are not held yet.
    pub fn insert(&mut self, pool: &mut Pool, mut run: Run<'_>) {
        loop {
            run = run.skip_to(self.held.first_missing(run.first));
            let Some((first, record)) = run.records().next() else { return };
            let held_next = self.held.from(first).first().map_or(Lsn::MAX, |held| held.start);
            let chunk = self.chunk_with_room(pool, first, record.encoded().len());
            let start = chunk.bytes.len();
            let mut end = chunk.bytes.len();
            let mut count = 0;
            let mut ends_segment = false;
            for (lsn, record) in run.records() {
                if lsn == held_next || ends_segment || end + record.encoded().len() > chunk.bytes.capacity() {
                    break;
                }
                end += record.encoded().len();
                count += 1;
                ends_segment = record.marks().ends_segment;
                chunk.may_end_batch |= !record.marks().has_next;
                chunk.ends.push(end as u32);
            }
            let (bytes, rest) = run.bytes.split_at(end - start);
            chunk.bytes.extend_from_slice(bytes);
            self.note(first..first + count, bytes.len(), ends_segment);
            run = Run { first: first + count, count: run.count - count, bytes: rest };
        }
    }

    /// Takes a whole record that is not held yet. A large one is not copied, and is lent back.
    pub fn insert_draft(&mut self, pool: &mut Pool, lsn: Lsn, draft: Draft) -> Option<Loan> {
        let size = draft.bytes().len();
        if size <= SHARING_SIZE_MAX {
            self.insert(pool, Run { first: lsn, count: 1, bytes: draft.bytes() });
            pool.discard(draft);
            return None;
        }
        let marks = Record::parse(draft.bytes()).map(Record::marks).unwrap_or_default();
        self.note(lsn..lsn + 1, size, marks.ends_segment);
        let index = self.count_before(lsn);
        let chunk = self.place(index, lsn, draft.0);
        chunk.ends.push(size as u32);
        chunk.may_end_batch = !marks.has_next;
        Some(Loan(self.chunks[index].clone()))
    }

    fn count_before(&self, lsn: Lsn) -> usize {
        match self.chunks.back() {
            Some(last) if last.first > lsn => self.chunks.partition_point(|chunk| chunk.first < lsn),
            _ => self.chunks.len(),
        }
    }

    /// A chunk that ends at `lsn` and takes `size` more bytes without growing.
    fn chunk_with_room(&mut self, pool: &mut Pool, lsn: Lsn, size: usize) -> &mut Chunk {
        let index = self.count_before(lsn);
        let previous = index.checked_sub(1).map(|index| &self.chunks[index]).filter(|chunk| chunk.end() == lsn);
        // A segment gets chunks of its own, so that archiving it frees them whole.
        let is_usable = |chunk: &Arc<Chunk>| {
            chunk.bytes.len() + size <= chunk.bytes.capacity()
                && Arc::strong_count(chunk) == 1
                && self.segment_ends.last() != Some(&(lsn - 1))
        };
        if previous.is_some_and(is_usable) {
            return Arc::make_mut(&mut self.chunks[index - 1]);
        }
        // Chunks grow with the log, because most logs are quiet.
        let grown = previous.filter(|_| size <= SHARING_SIZE_MAX).map_or(0, |chunk| 4 * chunk.bytes.len());
        self.place(index, lsn, pool.take(grown.min(CHUNK_SIZE).max(size)))
    }

    fn place(&mut self, index: usize, first: Lsn, chunk: Arc<Chunk>) -> &mut Chunk {
        self.chunks.insert(index, chunk);
        let chunk = Arc::make_mut(&mut self.chunks[index]);
        chunk.first = first;
        chunk.may_end_batch = false;
        chunk
    }

    fn note(&mut self, lsns: Range<Lsn>, size: usize, ends_segment: bool) {
        self.size += size;
        if ends_segment {
            self.segment_ends.insert(lsns.end - 1);
        }
        self.held.insert(lsns);
    }

    /// How many chunks start at or before `lsn`.
    fn count_through(&self, lsn: Lsn) -> usize {
        // What is being sent is near the end.
        let mut near = self.chunks.iter().rev().take(16);
        match near.position(|chunk| chunk.first <= lsn) {
            Some(later) => self.chunks.len() - later,
            None => self.chunks.partition_point(|chunk| chunk.first <= lsn),
        }
    }

    fn chunk(&self, lsn: Lsn) -> Option<&Arc<Chunk>> {
        let chunk = &self.chunks[self.count_through(lsn).checked_sub(1)?];
        (lsn < chunk.end()).then_some(chunk)
    }

    pub fn record(&self, lsn: Lsn) -> Option<Record<'_>> {
        self.run(lsn..lsn + 1, 0)?.records().next().map(|(_, record)| record)
    }

    /// The first record of `range`, and as many of the next as lie beside it in memory and fit `size_max` in all.
    pub fn run(&self, range: Range<Lsn>, size_max: usize) -> Option<Run<'_>> {
        let chunk = self.chunk(range.start).filter(|_| range.start < range.end)?;
        let start = chunk.offset(range.start);
        let ends = &chunk.ends[chunk.index(range.start)..chunk.index(range.end.min(chunk.end()))];
        let fits = |end: &u32| *end as usize - start <= size_max;
        let count = if ends.last().is_some_and(fits) { ends.len() } else { ends.partition_point(fits).max(1) };
        let bytes = &chunk.bytes[start..ends[count - 1] as usize];
        Some(Run { first: range.start, count: count as u64, bytes })
    }

    /// The records of `range` up to the first hole, without a copy.
    pub fn share(&self, range: Range<Lsn>) -> Vec<Bytes> {
        let mut parts = Vec::new();
        let mut next = range.start;
        while let Some(chunk) = self.chunk(next).filter(|_| next < range.end) {
            let end = range.end.min(chunk.end());
            parts.push(Bytes::from_owner(Loan(chunk.clone())).slice(chunk.offset(next)..chunk.offset(end)));
            next = end;
        }
        parts
    }

    /// Drops every record at or below `last`.
    pub fn evict_through(&mut self, last: Lsn) {
        self.evict(last, drop);
    }

    /// Like [`evict_through`](Self::evict_through), but keeps the memory for later records.
    pub fn recycle_through(&mut self, pool: &mut Pool, last: Lsn) {
        self.evict(last, |chunk| pool.put(chunk));
    }

    fn evict(&mut self, last: Lsn, mut dispose: impl FnMut(Arc<Chunk>)) {
        while let Some(chunk) = self.chunks.front_mut().filter(|chunk| chunk.first <= last) {
            if chunk.end() <= last + 1 {
                self.size -= chunk.bytes.len();
                self.chunks.pop_front().into_iter().for_each(&mut dispose);
            } else {
                let count = chunk.index(last + 1);
                let cut = chunk.offset(last + 1);
                let ends = chunk.ends[count..].iter().map(|end| end - cut as u32).collect();
                let bytes = chunk.bytes[cut..].to_vec();
                *chunk = Arc::new(Chunk { first: last + 1, bytes, ends, may_end_batch: chunk.may_end_batch });
                self.size -= cut;
            }
        }
        self.held.remove_below(last + 1);
        while self.segment_ends.first().is_some_and(|&end| end <= last) {
            self.segment_ends.pop_first();
        }
        // Small lists are kept, or a log that is archived as fast as it is written would allocate them each time.
        if self.chunks.is_empty() && self.chunks.capacity() > 16 {
            *self = RecordBuffer::default();
        }
    }

    /// Drops old records, none above `last`, until about `size_max` bytes are left.
    pub fn shrink(&mut self, pool: &mut Pool, size_max: usize, last: Lsn) {
        while let Some(chunk) = self.chunks.front().filter(|chunk| self.size > size_max && chunk.end() <= last + 1) {
            self.recycle_through(pool, chunk.end() - 1);
        }
    }

    /// Drops every record above `last`, and returns a buffer that holds only those.
    pub fn split_off(&mut self, last: Lsn) -> RecordBuffer {
        let mut rest = self.clone();
        rest.evict_through(last);
        self.chunks.retain(|chunk| chunk.first <= last);
        if let Some(chunk) = self.chunks.back_mut().filter(|chunk| chunk.end() > last + 1) {
            let count = chunk.index(last + 1);
            let cut = chunk.offset(last + 1);
            let chunk = Arc::make_mut(chunk);
            chunk.bytes.truncate(cut);
            chunk.ends.truncate(count);
        }
        self.held.clear();
        self.chunks.iter().for_each(|chunk| self.held.insert(chunk.first..chunk.end()));
        self.segment_ends.retain(|&end| end <= last);
        self.size -= rest.size;
        rest
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::{Epoch, LogId, Rng};

    fn any_payload(rng: &mut Rng) -> Vec<u8> {
        vec![rng.word() as u8; [0, 9, 9, 5_000, 70_000][rng.below(5) as usize]]
    }

    #[test]
    fn behaves_like_a_map_of_records() {
        let stamp = Stamp { log: LogId(1), epoch: Epoch(1) };
        let marks = |lsn: Lsn| Marks { ends_segment: lsn.0.is_multiple_of(7), ..Marks::default() };
        for seed in 0..50 {
            let mut rng = Rng::from_seed(seed);
            let (mut buffer, mut model, mut pool) = (RecordBuffer::default(), BTreeMap::new(), Pool::default());
            let mut snapshot = None;
            for _ in 0..300 {
                let lsn = Lsn(1 + rng.below(80));
                match rng.below(40) {
                    0 => {
                        buffer.recycle_through(&mut pool, lsn);
                        model.retain(|&held, _| held > lsn);
                    }
                    1 => {
                        let rest = buffer.split_off(lsn);
                        assert_eq!(rest.first(), model.split_off(&(lsn + 1)).into_keys().next(), "seed {seed}");
                    }
                    2 => snapshot = Some((buffer.clone(), model.clone())),
                    3..10 => {
                        let (count, mut bytes) = (1 + rng.below(6), Vec::new());
                        for lsn in (lsn.0..lsn.0 + count).map(Lsn) {
                            let payload = model.entry(lsn).or_insert_with(|| any_payload(&mut rng));
                            record::encode(stamp, lsn, Content::of(payload), marks(lsn), &mut bytes);
                        }
                        buffer.insert(&mut pool, Run { first: lsn, count, bytes: &bytes });
                    }
                    kind if !model.contains_key(&lsn) => {
                        let (payload, mut bytes) = (model.entry(lsn).or_insert(any_payload(&mut rng)), Vec::new());
                        if kind < 20 {
                            record::encode(stamp, lsn, Content::of(payload), marks(lsn), &mut bytes);
                            let mut draft = pool.draft(bytes.len());
                            draft.write(0, &bytes);
                            buffer.insert_draft(&mut pool, lsn, draft);
                        } else {
                            buffer.push(&mut pool, stamp, lsn, Content::of(payload), marks(lsn));
                        }
                    }
                    _ => {}
                }
                let size: usize = model.values().map(|payload| payload.len() + record::HEADER_SIZE).sum();
                assert_eq!(buffer.size(), size, "seed {seed}");
                let size: usize = model.range(lsn..).map(|(_, payload)| payload.len() + record::HEADER_SIZE).sum();
                assert_eq!(buffer.size_from(lsn), size, "seed {seed}");
            }
            for (buffer, model) in snapshot.into_iter().chain([(buffer.clone(), model)]) {
                for lsn in (0..90).map(Lsn) {
                    let expected = model.get(&lsn).map(Vec::as_slice);
                    assert_eq!(buffer.record(lsn).map(|record| record.content().data), expected, "seed {seed}");
                    assert_eq!(buffer.held().contains(lsn), expected.is_some(), "seed {seed}");
                    assert_eq!(
                        buffer.segment_end(lsn) == Some(lsn),
                        expected.is_some() && lsn.0.is_multiple_of(7),
                        "seed {seed}"
                    );
                }
            }
            for range in buffer.held().ranges() {
                let shared = buffer.share(range.clone()).concat();
                assert_eq!(Run::verify(stamp, range.start, &shared).map(|run| run.end()), Some(range.end));
            }
        }
    }
}
