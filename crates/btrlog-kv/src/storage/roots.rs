//! Where a checkpoint's trees begin, but for the unnamed table's.

use crate::codec::{put_at, u16_at, u32_at};
use crate::page::PageId;

/// No tree has more levels, since a root splits only once it has several children.
pub const LEVELS_MAX: usize = 32;
const AT: usize = 2048;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Roots {
    /// The root of the named tables, or 0 if none has ever had a key.
    pub named: PageId,
    /// The root of the last subtree that a range delete has cut off, and how many such are still to be freed.
    pub last_cut: PageId,
    pub cut_count: u32,
    /// For each level of the oldest of them, how many children of its first remaining node have been freed.
    pub freed: [u16; LEVELS_MAX],
}

impl Roots {
    pub(super) fn encode(&self, superblock: &mut [u8]) {
        put_at(superblock, AT, [self.named, self.last_cut, self.cut_count].map(u32::to_le_bytes).as_flattened());
        put_at(superblock, AT + 12, self.freed.map(u16::to_le_bytes).as_flattened());
    }

    pub(super) fn decode(superblock: &[u8]) -> Roots {
        let [named, last_cut, cut_count] = [0, 4, 8].map(|at| u32_at(superblock, AT + at));
        let freed = std::array::from_fn(|level| u16_at(superblock, AT + 12 + 2 * level) as u16);
        Roots { named, last_cut, cut_count, freed }
    }
}
