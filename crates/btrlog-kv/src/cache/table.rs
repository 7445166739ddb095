//! Finds the frame of a page, in memory that does not grow with the database.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use crate::page::PageId;

const NONE: u32 = u32::MAX;

#[derive(Debug)]
struct Head {
    first: AtomicU32,
    /// Where the bytes of the page that came last are, so that they can be fetched together with its frame.
    address: AtomicUsize,
}

#[derive(Debug)]
struct Link {
    id: AtomicU32,
    next: AtomicU32,
}

/// A chained hash table that changes only under the pool's mutex. Without that mutex a search may miss a page, or
/// find a frame that no longer has it.
#[derive(Debug)]
pub struct Table {
    heads: Box<[Head]>,
    /// Each frame has the link with its own index.
    links: Box<[Link]>,
}

impl Table {
    pub const FRAME_FOOTPRINT: usize = size_of::<Link>() + 2 * size_of::<Head>();

    pub fn new(frames: usize) -> Table {
        Table {
            heads: (0..frames.next_power_of_two()).map(|_| Head { first: NONE.into(), address: 0.into() }).collect(),
            links: (0..frames).map(|_| Link { id: NONE.into(), next: NONE.into() }).collect(),
        }
    }

    /// Ids are dense, so their low bits spread them well.
    #[inline]
    fn head(&self, id: PageId) -> &Head {
        &self.heads[id as usize & (self.heads.len() - 1)]
    }

    /// A page's frame and the address of its bytes. Both are often right, and only good for prefetching.
    #[inline]
    pub fn guess(&self, id: PageId) -> (usize, usize) {
        let head = self.head(id);
        (head.first.load(Relaxed) as usize, head.address.load(Relaxed))
    }

    pub fn note_address(&self, id: PageId, bytes: &[u8]) {
        self.head(id).address.store(bytes.as_ptr().addr(), Relaxed);
    }

    #[inline]
    pub fn find(&self, id: PageId) -> Option<usize> {
        let mut index = self.head(id).first.load(Acquire) as usize;
        loop {
            let link = self.links.get(index)?;
            if link.id.load(Acquire) == id {
                return Some(index);
            }
            index = link.next.load(Acquire) as usize;
        }
    }

    /// Returns the page in a frame, or `NONE` if the frame is empty.
    pub fn id_in(&self, index: usize) -> PageId {
        self.links[index].id.load(Acquire)
    }

    pub fn insert(&self, id: PageId, index: usize) {
        assert_eq!(self.id_in(index), NONE, "a frame holds one page");
        // The link is complete before the head points to it, since readers follow it without a lock.
        self.links[index].id.store(id, Release);
        self.links[index].next.store(self.head(id).first.load(Acquire), Release);
        self.head(id).first.store(index as u32, Release);
    }

    pub fn remove(&self, index: usize) {
        let id = self.links[index].id.swap(NONE, Release);
        if id != NONE {
            let mut pointer = &self.head(id).first;
            while pointer.load(Acquire) as usize != index {
                pointer = &self.links[pointer.load(Acquire) as usize].next;
            }
            pointer.store(self.links[index].next.load(Acquire), Release);
        }
    }
}
