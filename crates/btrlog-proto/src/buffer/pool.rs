//! Memory for records, used again after they are archived. In the steady state an append allocates nothing, and
//! touches no fresh page.

use std::sync::Arc;

use super::Chunk;

/// Room for the segment that was evicted last, and for one that came late.
const SIZE_MAX: usize = 40 << 20;
const CAPACITY_MIN: usize = 64;
/// What a chunk costs beyond its buffers.
const CHUNK_CHARGE: usize = 128;

#[derive(Debug, Default)]
pub struct Pool {
    /// The free chunks of each class. Nobody else refers to these.
    free: Vec<Vec<Arc<Chunk>>>,
    size: usize,
    is_in_use: bool,
}

/// A chunk that is being filled with one record, in any order.
#[derive(Debug)]
pub struct Draft(pub(super) Arc<Chunk>);

impl Draft {
    pub fn bytes(&self) -> &[u8] {
        &self.0.bytes
    }

    /// Any gap before `offset` becomes zeros.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        let all = &mut Arc::get_mut(&mut self.0).expect("a draft is not shared").bytes;
        if offset > all.len() {
            all.resize(offset, 0);
        }
        let (inside, beyond) = bytes.split_at(bytes.len().min(all.len() - offset));
        all[offset..offset + inside.len()].copy_from_slice(inside);
        all.extend_from_slice(beyond);
    }
}

/// The class that holds `size` bytes, and its capacity. There are four for each doubling.
fn class_of(size: usize) -> (usize, usize) {
    let last = size.max(CAPACITY_MIN) - 1;
    let shift = last.ilog2() as usize - 2;
    (4 * shift + (last >> shift), ((last >> shift) + 1) << shift)
}

fn charge(chunk: &Chunk) -> usize {
    chunk.bytes.capacity() + 4 * chunk.ends.capacity() + CHUNK_CHARGE
}

impl Pool {
    /// An empty chunk with room for at least `size` bytes.
    pub(super) fn take(&mut self, size: usize) -> Arc<Chunk> {
        let (class, capacity) = class_of(size);
        self.is_in_use = true;
        if let Some(chunk) = self.free.get_mut(class).and_then(Vec::pop) {
            self.size -= charge(&chunk);
            return chunk;
        }
        // Records have changed in size, and what is here may never be wanted again.
        if self.size > SIZE_MAX / 2
            && let Some(chunk) = self.free.iter_mut().rev().find_map(Vec::pop)
        {
            self.size -= charge(&chunk);
        }
        Arc::new(Chunk {
            first: Default::default(),
            bytes: Vec::with_capacity(capacity),
            ends: Vec::new(),
            may_end_batch: false,
        })
    }

    /// Keeps the chunk if there is room, and if no upload is still reading it.
    pub(super) fn put(&mut self, mut chunk: Arc<Chunk>) {
        let (class, capacity) = class_of(chunk.bytes.capacity());
        let size = self.size + charge(&chunk);
        if let Some(own) = Arc::get_mut(&mut chunk).filter(|it| it.bytes.capacity() == capacity && size <= SIZE_MAX) {
            own.bytes.clear();
            own.ends.clear();
            self.free.resize_with(self.free.len().max(class + 1), Vec::new);
            self.free[class].push(chunk);
            self.size = size;
        }
    }

    pub fn draft(&mut self, size: usize) -> Draft {
        Draft(self.take(size))
    }

    pub fn discard(&mut self, draft: Draft) {
        self.put(draft.0);
    }

    pub fn is_empty(&self) -> bool {
        self.size == 0
    }

    /// Gives the memory back if nothing has been taken since the last call.
    pub fn release_if_idle(&mut self) {
        if !std::mem::take(&mut self.is_in_use) {
            *self = Pool::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_wastes_at_most_a_fifth() {
        for size in (CAPACITY_MIN..70_000).chain([8 << 20, (8 << 20) + 8]) {
            let (class, capacity) = class_of(size);
            assert!(size <= capacity && capacity <= size + size / 4, "{size}");
            assert_eq!((class_of(capacity), class_of(capacity + 1).0), ((class, capacity), class + 1), "{size}");
        }
    }

    #[test]
    fn a_draft_takes_pieces_in_any_order() {
        let mut draft = Pool::default().draft(6);
        [(2, "cd"), (3, "def"), (0, "ab")].iter().for_each(|(offset, text)| draft.write(*offset, text.as_bytes()));
        assert_eq!(draft.bytes(), b"abcdef");
    }

    #[test]
    fn it_is_bounded_and_keeps_nothing_shared() {
        let mut pool = Pool::default();
        let lent = pool.take(100);
        pool.put(lent.clone());
        assert!(pool.is_empty());
        let chunks: Vec<_> = (0..100).map(|_| pool.take(1 << 20)).collect();
        chunks.into_iter().for_each(|chunk| pool.put(chunk));
        assert!((SIZE_MAX / 2..=SIZE_MAX).contains(&pool.size));
        (0..2).for_each(|_| pool.release_if_idle());
        assert!(pool.is_empty());
    }
}
