//! The difference between two images.

use std::ops::ControlFlow;

use super::{BLOCK, Block, Image, State, checksum_of, read_within};
use crate::error::Result;

pub struct Change<'a, B, A, T> {
    pub before: &'a B,
    pub from: State,
    pub after: &'a A,
    pub size: u64,
    /// The blocks that were written, in order.
    pub touched: T,
    /// From this offset on, a block may differ without having been written.
    pub cut: u64,
}

impl<B: Image, A: Image, T: Iterator<Item = u64> + Clone> Change<'_, B, A, T> {
    /// Hands `take` the offset of each block that differs, and its two contents. Returns the state after the change,
    /// unless `take` breaks off.
    pub fn visit(&self, mut take: impl FnMut(u64, &Block, &Block) -> Result<ControlFlow<()>>) -> Result<Option<State>> {
        let (tail, end) = (self.cut.min(self.from.size).min(self.size), self.from.size.max(self.size));
        let tail = if tail == end { end.div_ceil(BLOCK) } else { tail / BLOCK };
        let blocks = self.touched.clone().take_while(|index| *index < tail).chain(tail..end.div_ceil(BLOCK));
        let (mut old, mut new, mut checksum): (Block, Block, _) = ([0; _], [0; _], self.from.checksum);
        for offset in blocks.map(|index| index * BLOCK) {
            read_within(self.before, self.from.size, offset, &mut old)?;
            read_within(self.after, self.size, offset, &mut new)?;
            if old != new {
                checksum = checksum.wrapping_sub(checksum_of(offset, &old)).wrapping_add(checksum_of(offset, &new));
                if take(offset, &old, &new)?.is_break() {
                    return Ok(None);
                }
            }
        }
        Ok(Some(State { size: self.size, checksum }))
    }

    pub fn outcome(&self) -> Result<State> {
        Ok(self.visit(|_, _, _| Ok(ControlFlow::Continue(())))?.expect("nothing breaks off"))
    }

    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.size == self.from.size && self.visit(|_, _, _| Ok(ControlFlow::Break(())))?.is_some())
    }
}
