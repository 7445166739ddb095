//! The bytes of one simulated file: what reads see, what a power cut keeps, and the changes in between.

use std::mem;
use std::sync::{Arc, LazyLock};

use crate::dice::Dice;
use crate::tally::Tally;

pub const BLOCK: usize = 4096;
pub const SECTOR: usize = 512;
const SECTORS: usize = BLOCK / SECTOR;

static ZEROS: [u8; BLOCK] = [0; BLOCK];
static FILLED: [u8; BLOCK] = [btrlog_io::FILLER; BLOCK];
static GARBAGE: LazyLock<Vec<u8>> = LazyLock::new(|| Dice::new(0).bytes(BLOCK));

/// Shared, so that copying a whole disk is cheap.
#[derive(Clone, Debug)]
enum Block {
    /// Never written. It takes no space.
    Gap,
    /// It takes no space, and holds garbage.
    Trimmed,
    Common(&'static [u8]),
    Data(Arc<[u8]>),
}

impl Block {
    fn of(bytes: &[u8]) -> Block {
        [&ZEROS, &FILLED]
            .into_iter()
            .find(|common| bytes == *common)
            .map_or_else(|| Block::Data(bytes.into()), |common| Block::Common(common))
    }

    fn bytes(&self) -> &[u8] {
        match self {
            Block::Gap => &ZEROS,
            Block::Common(bytes) => bytes,
            Block::Trimmed => &GARBAGE,
            Block::Data(bytes) => bytes,
        }
    }

    fn takes_space(&self) -> bool {
        matches!(self, Block::Common(_) | Block::Data(_))
    }
}

#[derive(Clone, Debug, Default)]
struct Image {
    blocks: Vec<Block>,
    /// A tear can leave it within a block.
    size: usize,
}

impl Image {
    /// `sectors` has a bit for each sector of the block that arrives.
    fn put(&mut self, index: usize, block: &Block, sectors: u8) {
        if sectors == 0 {
            return;
        }
        self.blocks.resize(self.blocks.len().max(index + 1), Block::Gap);
        self.size = self.size.max(index * BLOCK + (sectors.ilog2() as usize + 1) * SECTOR);
        self.blocks[index] = if sectors == u8::MAX {
            block.clone()
        } else {
            let source = |sector: usize| if sectors >> sector & 1 == 1 { block } else { &self.blocks[index] };
            let parts: [_; SECTORS] =
                std::array::from_fn(|sector| &source(sector).bytes()[sector * SECTOR..][..SECTOR]);
            Block::of(&parts.concat())
        };
    }

    fn apply(&mut self, change: &Change, mut sectors: impl FnMut(usize) -> u8) {
        if let Some(size) = change.size {
            self.blocks.resize(size / BLOCK, Block::Gap);
            self.size = size;
        }
        for (index, block) in change.blocks.iter().enumerate() {
            self.put(change.first + index, block, sectors(index));
        }
    }
}

#[derive(Clone, Debug, Default)]
struct Change {
    size: Option<usize>,
    first: usize,
    blocks: Vec<Block>,
}

#[derive(Clone, Debug, Default)]
pub struct SimFile {
    visible: Image,
    durable: Image,
    unsynced: Vec<Change>,
}

impl SimFile {
    pub fn size(&self) -> usize {
        self.visible.size
    }

    /// In bytes.
    pub fn space(&self) -> usize {
        self.visible.blocks.iter().filter(|block| block.takes_space()).count() * BLOCK
    }

    /// How much of a write fits, if it may take `room` more bytes.
    pub fn fitting(&self, offset: usize, length: usize, room: usize) -> usize {
        let is_new = |at: &usize| !self.visible.blocks.get((offset + at) / BLOCK).is_some_and(Block::takes_space);
        (0..length).step_by(BLOCK).filter(is_new).nth(room / BLOCK).unwrap_or(length)
    }

    /// Most of a file is zeros or filler, and headers are at the start of a block.
    pub fn telling_offset(&self, dice: &mut Dice) -> Option<usize> {
        let blocks = &self.visible.blocks[..self.size() / BLOCK];
        let used: Vec<_> = (0..blocks.len()).filter(|&index| matches!(blocks[index], Block::Data(_))).collect();
        if used.is_empty() || dice.percent(15) {
            return (self.size() > 0).then(|| dice.below(self.size()));
        }
        let bound = dice.pick(&[24, 64, SECTOR, BLOCK, BLOCK]);
        Some(dice.pick(&used) * BLOCK + dice.below(bound))
    }

    pub fn read(&self, offset: usize, buffer: &mut [u8]) {
        for (part, block) in buffer.chunks_mut(BLOCK).zip(&self.visible.blocks[offset / BLOCK..]) {
            part.copy_from_slice(&block.bytes()[..part.len()]);
        }
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.change(Change { size: None, first: offset / BLOCK, blocks: bytes.chunks(BLOCK).map(Block::of).collect() });
    }

    pub fn trim(&mut self, offset: usize, length: usize) {
        let count = length.min(self.size().saturating_sub(offset)) / BLOCK;
        self.change(Change { size: None, first: offset / BLOCK, blocks: vec![Block::Trimmed; count] });
    }

    pub fn set_size(&mut self, size: usize) {
        self.change(Change { size: Some(size), ..Change::default() });
    }

    /// Gives the holes in a range their space. Each is a change of its own, which a crash may drop.
    pub fn allocate(&mut self, offset: usize, length: usize) {
        for index in offset / BLOCK..((offset + length) / BLOCK).min(self.visible.blocks.len()) {
            let block = &self.visible.blocks[index];
            if !block.takes_space() {
                self.change(Change { size: None, first: index, blocks: vec![Block::of(block.bytes())] });
            }
        }
    }

    pub fn next_hole(&self, offset: usize) -> usize {
        let blocks = self.visible.blocks.iter().skip(offset / BLOCK);
        offset + blocks.take_while(|block| block.takes_space()).count() * BLOCK
    }

    fn change(&mut self, change: Change) {
        self.visible.apply(&change, |_| u8::MAX);
        self.unsynced.push(change);
    }

    pub fn sync(&mut self) {
        self.unsynced.drain(..).for_each(|change| self.durable.apply(&change, |_| u8::MAX));
    }

    /// Settles each unsynced change as kept, dropped or torn, in any order. Reads still see them all.
    pub fn scatter(&mut self, dice: &mut Dice, tally: &mut Tally) {
        let mut changes = mem::take(&mut self.unsynced);
        if changes.len() > 1 && dice.percent(50) {
            dice.shuffle(&mut changes);
            tally.note("reorderings", true);
        }
        // The extremes matter: a protocol that lacks a barrier fails when one file keeps all and another nothing.
        let (dropped, torn) = dice.pick(&[(0, 0), (100, 0), (50, 0), (10, 10), (30, 50), (0, 100)]);
        for change in changes.iter().filter(|change| change.size.is_some() || !change.blocks.is_empty()) {
            if dice.percent(dropped) {
                let what = match change.blocks.first() {
                    None => "dropped sizes",
                    Some(Block::Trimmed) => "dropped trims",
                    Some(_) => "dropped writes",
                };
                tally.note(what, true);
            } else if change.size.is_none() && dice.percent(torn) {
                tally.note("torn writes", true);
                let (style, cut) = (dice.below(5), dice.below(change.blocks.len() * SECTORS));
                let before_cut = |index: usize| ((1u16 << cut.saturating_sub(index * SECTORS).min(SECTORS)) - 1) as u8;
                self.durable.apply(change, |index| match style {
                    0 => before_cut(index),
                    1 => !before_cut(index),
                    2 => !(u8::from(index == cut / SECTORS) << (cut % SECTORS)),
                    3 => dice.pick(&[0, u8::MAX]),
                    _ => dice.below(256) as u8,
                });
            } else {
                self.durable.apply(change, |_| u8::MAX);
            }
        }
        tally.note("lost growths", self.durable.size < self.visible.size);
        // A file's size can also arrive ahead of its data.
        if self.durable.size < self.visible.size && dice.percent(30) {
            self.durable.blocks.resize(self.visible.blocks.len(), Block::Gap);
            self.durable.size = self.visible.size;
        }
    }

    /// Reads see only what is durable.
    pub fn drop_cache(&mut self) {
        self.visible = self.durable.clone();
    }

    /// Changes what is stored behind the database's back.
    pub fn flip(&mut self, offset: usize, bit: usize) {
        for image in [&mut self.visible, &mut self.durable] {
            let Some(block) = image.blocks.get_mut(offset / BLOCK) else { continue };
            let mut bytes = block.bytes().to_vec();
            bytes[offset % BLOCK] ^= 1 << bit;
            *block = Block::of(&bytes);
        }
    }
}
