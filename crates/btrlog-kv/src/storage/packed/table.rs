//! Where each page's records are. This is all the memory that grows with the database, so an entry is packed tightly.

use crate::codec::{put_at, u16_at};
use crate::page::PageId;
use crate::storage::space::Kind;

/// Records start at multiples of this.
pub const ALIGNMENT: usize = 4;
const SIZE_BITS: u32 = 14;
pub const PLACE_SIZE: usize = 7;
/// No record lies beyond this offset.
pub const FILE_SIZE_MAX: u64 = (ALIGNMENT as u64) << (8 * PLACE_SIZE as u32 - SIZE_BITS);
/// A place within the first 64 GiB needs only this many of its bytes.
const LOW_SIZE: usize = PLACE_SIZE - 1;
const ENTRY_SIZE: usize = 3 * LOW_SIZE + 2;
/// The table grows by this many entries, so that it never has to be copied.
const PART: usize = 512;

/// A record's offset and size. The default is no record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place(pub u64);

impl Place {
    pub fn new(offset: u64, size: usize) -> Place {
        Place((offset / ALIGNMENT as u64) << SIZE_BITS | (size / ALIGNMENT) as u64)
    }

    pub fn offset(self) -> u64 {
        (self.0 >> SIZE_BITS) * ALIGNMENT as u64
    }

    pub fn size(self) -> usize {
        (self.0 as usize & ((1 << SIZE_BITS) - 1)) * ALIGNMENT
    }

    pub fn end(self) -> u64 {
        self.offset() + self.size() as u64
    }

    pub fn exists(self) -> bool {
        self.size() > 0
    }

    pub fn encode(self) -> [u8; PLACE_SIZE] {
        *self.0.to_le_bytes().first_chunk().expect("eight bytes")
    }

    pub fn decode(bytes: &[u8]) -> Place {
        let mut word = [0; 8];
        word[..PLACE_SIZE].copy_from_slice(&bytes[..PLACE_SIZE]);
        Place(u64::from_le_bytes(word))
    }
}

/// What a record is to its page. A large value's piece counts as a base.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Base,
    /// All changes since the base.
    Long,
    /// All changes since the long delta.
    Short,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Free,
    Node,
    Value,
    /// A piece of a value that no later checkpoint has: it is not committed yet, or only old views read it.
    Private,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    /// Indexed by [`Slot`].
    pub places: [Place; 3],
    /// The role, and some bits of the checksum of what the records add up to. Those catch a write that the drive lost.
    pub mark: u16,
}

impl Entry {
    pub fn mark(role: Role, checksum: u32) -> u16 {
        (checksum as u16) << 2 | role as u16
    }

    pub fn role(self) -> Role {
        [Role::Free, Role::Node, Role::Value, Role::Private][usize::from(self.mark & 3)]
    }

    pub fn with_role(self, role: Role) -> Entry {
        Entry { mark: self.mark & !3 | role as u16, ..self }
    }

    pub fn kind(self) -> Kind {
        match self.role() {
            Role::Free | Role::Private => Kind::Free,
            Role::Node => Kind::Node,
            Role::Value => Kind::Value,
        }
    }

    /// The entry as a checkpoint has it.
    pub fn public(self) -> Entry {
        if self.kind() == Kind::Free { Entry::default() } else { self }
    }

    pub fn records(self) -> impl Iterator<Item = Place> {
        self.places.into_iter().filter(|place| place.exists())
    }
}

#[derive(Debug)]
struct Part {
    entries: [[u8; ENTRY_SIZE]; PART],
    /// The last byte of each place, once any is not zero.
    highs: Option<Box<[[u8; 3]; PART]>>,
    /// Four bits for each entry, of which three say which places have changed.
    changed: [u8; PART / 2],
    has_changes: bool,
}

#[derive(Debug, Default)]
pub struct Table {
    parts: Vec<Option<Box<Part>>>,
    changed_count: u64,
}

impl Table {
    /// A page beyond the table counts as free, since a damaged node may point anywhere.
    pub fn get(&self, id: PageId) -> Entry {
        let Some(Some(part)) = self.parts.get(id as usize / PART) else { return Entry::default() };
        let bytes = &part.entries[id as usize % PART];
        let highs = part.highs.as_ref().map_or([0; 3], |highs| highs[id as usize % PART]);
        let place = |slot: usize| {
            let mut encoded = [highs[slot]; PLACE_SIZE];
            put_at(&mut encoded, 0, &bytes[slot * LOW_SIZE..][..LOW_SIZE]);
            Place::decode(&encoded)
        };
        Entry { places: [place(0), place(1), place(2)], mark: u16_at(bytes, 3 * LOW_SIZE) as u16 }
    }

    pub fn put(&mut self, id: PageId, entry: Entry) {
        let (part, index) = (self.part(id), id as usize % PART);
        let mut highs = [0; 3];
        for (slot, place) in entry.places.into_iter().enumerate() {
            let [low @ .., high] = place.encode();
            put_at(&mut part.entries[index], slot * LOW_SIZE, &low);
            highs[slot] = high;
        }
        put_at(&mut part.entries[index], 3 * LOW_SIZE, &entry.mark.to_le_bytes());
        if highs != [0; 3] || part.highs.is_some() {
            part.highs.get_or_insert_with(|| Box::new([[0; _]; _]))[index] = highs;
        }
    }

    fn part(&mut self, id: PageId) -> &mut Part {
        let index = id as usize / PART;
        self.parts.resize_with(self.parts.len().max(index + 1), || None);
        let empty = || Box::new(Part { entries: [[0; _]; _], highs: None, changed: [0; _], has_changes: false });
        self.parts[index].get_or_insert_with(empty)
    }

    /// No entry is from here on.
    pub fn end(&self) -> u64 {
        (self.parts.len() * PART) as u64
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        (0..self.end()).map(|id| self.get(id as PageId)).filter(|entry| entry.role() != Role::Free)
    }

    pub fn changed_count(&self) -> u64 {
        self.changed_count
    }

    /// `slots` has a bit for each. It returns those that had been noted before.
    pub fn note_changed(&mut self, id: PageId, slots: u8) -> u8 {
        let (part, shift) = (self.part(id), id % 2 * 4);
        let byte = &mut part.changed[id as usize % PART / 2];
        let before = *byte >> shift & 7;
        *byte |= slots << shift;
        part.has_changes = true;
        self.changed_count += u64::from(before == 0 && slots != 0);
        before
    }

    /// The first page from `id` on that may have changes, if its part has any.
    pub fn skip_unchanged(&self, id: u64) -> u64 {
        let parts = self.parts.iter().skip(id as usize / PART);
        let unchanged = parts.take_while(|part| !part.as_ref().is_some_and(|part| part.has_changes)).count();
        id.max(((id as usize / PART + unchanged) * PART) as u64)
    }

    /// Returns the slots that have changed, and forgets them.
    pub fn take_changed(&mut self, id: PageId) -> u8 {
        let Some(Some(part)) = self.parts.get_mut(id as usize / PART) else { return 0 };
        let (byte, shift) = (&mut part.changed[id as usize % PART / 2], id % 2 * 4);
        let slots = *byte >> shift & 7;
        *byte &= !(7 << shift);
        if id as usize % PART == PART - 1 {
            part.has_changes = part.changed != [0; _];
        }
        self.changed_count -= u64::from(slots != 0);
        slots
    }

    pub fn forget_changes(&mut self) {
        self.parts.iter_mut().flatten().for_each(|part| (part.changed, part.has_changes) = ([0; _], false));
        self.changed_count = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn places_anywhere_in_the_largest_file_are_kept() {
        let entry = |offset| Entry { places: [Place::new(4, 12), Place::new(offset, 65_532), Place(0)], mark: 0xfffd };
        let offsets = [0, (64 << 30) - 4, 64 << 30, FILE_SIZE_MAX - 4, 8];
        let mut table = Table::default();
        for (id, offset) in (1..).zip(offsets) {
            table.put(0, entry(offset));
            table.put(id, entry(offset));
            assert_eq!(table.get(0), entry(offset));
        }
        assert!(table.entries().skip(1).eq(offsets.map(entry)));
    }
}
