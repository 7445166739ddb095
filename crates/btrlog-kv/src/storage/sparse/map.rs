//! Which slots hold each page. The map is the authority: damage in a slot that it names is an error, and never a
//! reason to read the other one.

use crate::codec::BLOCK;
use crate::page::PageId;
use crate::storage::space::Kind;

/// One of the four parts of a page's stride. The number is its side, 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Base(u8),
    Delta(u8),
}

/// A set of slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slots(u8);

impl Slots {
    pub const ALL: Slots = Slots(0b1111);

    fn of(slot: Slot) -> Slots {
        match slot {
            Slot::Base(side) => Slots(1 << (3 * side)),
            Slot::Delta(side) => Slots(2 << side),
        }
    }

    /// Yields the slots in the order in which the file has them.
    pub fn iter(self) -> impl Iterator<Item = Slot> {
        let all = [Slot::Base(0), Slot::Delta(0), Slot::Delta(1), Slot::Base(1)];
        all.into_iter().filter(move |&slot| self.0 & Slots::of(slot).0 != 0)
    }
}

/// A page's byte in the map. The low three bits say what it is. The rest count its writes, as the slot written last
/// does too, which catches most writes that a drive has lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MapEntry(pub u8);

const FREE: u8 = 0;
const VALUE: u8 = 1;
/// A node's kind is this, plus 3 for base 1, plus 1 or 2 for delta 0 or 1.
const NODE: u8 = 2;

impl MapEntry {
    fn code(self) -> u8 {
        self.0 & 7
    }

    fn with_kind(self, kind: u8) -> MapEntry {
        MapEntry(self.0 & !7 | kind)
    }

    pub fn count(self) -> u8 {
        self.0 >> 3
    }

    pub fn kind(self) -> Kind {
        match self.code() {
            FREE => Kind::Free,
            VALUE => Kind::Value,
            _ => Kind::Node,
        }
    }

    pub fn base(self) -> Option<u8> {
        self.code().checked_sub(NODE).map(|kind| kind / 3)
    }

    pub fn delta(self) -> Option<u8> {
        (self.code().checked_sub(NODE)? % 3).checked_sub(1)
    }

    /// Returns the entry that the page has after a write to `slot`.
    pub fn after(self, slot: Slot) -> MapEntry {
        let kind = match slot {
            Slot::Base(side) => NODE + 3 * side,
            Slot::Delta(side) => NODE + 3 * self.base().expect("a delta has a base") + 1 + side,
        };
        MapEntry(self.0.wrapping_add(8)).with_kind(kind)
    }

    pub fn names(self, slot: Slot) -> bool {
        self.slots() & Slots::of(slot).0 != 0
    }

    fn slots(self) -> u8 {
        let named = self.base().map(Slot::Base).into_iter().chain(self.delta().map(Slot::Delta));
        named.fold(0, |slots, slot| slots | Slots::of(slot).0)
    }
}

#[derive(Debug, Default)]
pub struct Maps {
    /// The map of the last durable checkpoint.
    committed: Vec<u8>,
    /// Where pages are now. A node appears at its first write; large values and freed pages at the next checkpoint.
    working: Vec<u8>,
    /// The slots that have been written and not released.
    written: Vec<u8>,
    /// Each block of the map has a bit here for each of the two files that lacks it.
    stale: Vec<u8>,
}

impl Maps {
    pub fn new(map: Vec<u8>) -> Maps {
        let written = map.iter().map(|&entry| MapEntry(entry).slots()).collect();
        Maps { stale: vec![0b11; map.len() / BLOCK], working: map.clone(), committed: map, written }
    }

    pub fn grow(&mut self, page_count: u32) {
        let size = (page_count as usize).next_multiple_of(BLOCK).max(self.working.len());
        [&mut self.committed, &mut self.working, &mut self.written].into_iter().for_each(|map| map.resize(size, 0));
        self.stale.resize(size / BLOCK, 0b11);
    }

    pub fn committed(&self, id: PageId) -> MapEntry {
        MapEntry(self.committed[id as usize])
    }

    /// A page beyond the map counts as free, since a damaged node may point anywhere.
    pub fn working(&self, id: PageId) -> MapEntry {
        MapEntry(self.working.get(id as usize).copied().unwrap_or(FREE))
    }

    pub fn set(&mut self, id: PageId, entry: MapEntry) {
        self.working[id as usize] = entry.0;
        self.written[id as usize] |= entry.slots();
        self.stale[id as usize / BLOCK] = 0b11;
    }

    pub fn set_value(&mut self, id: PageId) {
        self.set(id, self.working(id).with_kind(VALUE));
    }

    pub fn set_free(&mut self, id: PageId) {
        self.set(id, self.working(id).with_kind(FREE));
        self.written[id as usize] = 0;
    }

    /// Appends a block of the working map to `output`, and returns whether the file of `epoch` needs it written.
    pub fn take_block(&mut self, block: usize, epoch: u64, output: &mut Vec<u8>) -> bool {
        output.extend_from_slice(&self.working[block * BLOCK..][..BLOCK]);
        let bit = 1 << (epoch % 2);
        let stale = self.stale[block];
        self.stale[block] &= !bit;
        stale & bit != 0
    }

    pub fn block_count(&self) -> usize {
        self.stale.len()
    }

    pub fn commit_block(&mut self, block: usize) {
        self.committed[block * BLOCK..][..BLOCK].copy_from_slice(&self.working[block * BLOCK..][..BLOCK]);
    }

    /// The slots of a node that neither map names: all of them, or only those that have been written.
    pub fn take_superseded(&mut self, id: PageId, all: bool) -> Option<Slots> {
        self.committed(id).base()?;
        let written = if all { Slots::ALL.0 } else { self.written[id as usize] };
        let superseded = written & !(self.committed(id).slots() | self.working(id).slots());
        self.written[id as usize] &= !superseded;
        (superseded != 0).then_some(Slots(superseded))
    }
}
