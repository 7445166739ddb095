//! Writes that are kept apart from the image that they are for, until it is known that they count.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use foldhash::HashMap;

use super::{BLOCK, BLOCK_SIZE, Block, Change, Image, State, Target, pieces, read_within};
use crate::error::{Error, Result};

/// Further blocks go to a temporary file.
const IN_MEMORY_MAX: usize = if cfg!(test) { 4 } else { 2048 };

pub struct Overlay<B> {
    pub base: B,
    size: u64,
    /// The least size that it has had. No byte of the base from here on shows.
    cut: u64,
    /// A bit for each block that was written, in words of 64.
    touched: BTreeMap<u64, u64>,
    in_memory: HashMap<u64, Box<Block>>,
    /// The other blocks, each at its own offset.
    spilled: Option<File>,
    directory: PathBuf,
}

impl<B: Image> Overlay<B> {
    pub fn new(base: B, size: u64, directory: &Path) -> Overlay<B> {
        let (touched, in_memory) = Default::default();
        Overlay { base, size, cut: size, touched, in_memory, spilled: None, directory: directory.into() }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn is_full(&self) -> bool {
        self.in_memory.len() >= IN_MEMORY_MAX
    }

    fn touched(&self) -> impl Iterator<Item = u64> + Clone {
        let bits = |word: u64| std::iter::successors(Some(word), |word| Some(word & word.wrapping_sub(1)));
        self.touched.iter().flat_map(move |(at, word)| {
            bits(*word).take_while(|word| *word != 0).map(move |word| at * 64 + u64::from(word.trailing_zeros()))
        })
    }

    fn is_touched(&self, index: u64) -> bool {
        self.touched.get(&(index / 64)).is_some_and(|word| word >> (index % 64) & 1 == 1)
    }

    /// From the base, which is in the state `from`, to the first `size` bytes of this.
    pub fn change(&self, from: State, size: u64) -> Change<'_, B, Self, impl Iterator<Item = u64> + Clone> {
        Change { before: &self.base, from, after: self, size, touched: self.touched(), cut: self.cut }
    }

    /// Makes `target` the same as this. It must be the base, and have `target_size` bytes.
    ///
    /// At any moment, each of its bytes is either as it was or as it will be. So it is never cut short on the way.
    pub fn flush(&self, target: &mut impl Target, mut target_size: u64) -> Result<()> {
        let end = self.size.min(target_size);
        let hidden = (self.cut / BLOCK..end.div_ceil(BLOCK)).filter(|index| self.cut < end && !self.is_touched(*index));
        let mut block: Block = [0; _];
        for offset in self.touched().chain(hidden).map(|index| index * BLOCK) {
            let bytes = &mut block[..(self.size - offset).min(BLOCK) as usize];
            self.read(offset, bytes)?;
            target.write(offset, bytes)?;
            target_size = target_size.max(offset + bytes.len() as u64);
        }
        if target_size == self.size { Ok(()) } else { target.resize(self.size) }
    }

    fn put(&mut self, index: u64, block: &Block) -> Result<()> {
        if self.is_full() || self.is_touched(index) {
            let spilled = match &mut self.spilled {
                Some(file) => file,
                none => {
                    let file = tempfile::tempfile_in(&self.directory);
                    none.insert(file.map_err(Error::file("make a temporary file in", &self.directory))?)
                }
            };
            spilled.write(index * BLOCK, block)?;
        } else {
            self.in_memory.insert(index, Box::new(*block));
        }
        *self.touched.entry(index / 64).or_default() |= 1 << (index % 64);
        Ok(())
    }
}

impl<B: Image> Image for Overlay<B> {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        for (index, within, range) in pieces(BLOCK, offset, buffer.len()) {
            let (at, piece) = (offset + range.start as u64, &mut buffer[range]);
            match (self.in_memory.get(&index), &self.spilled) {
                (Some(block), _) => piece.copy_from_slice(&block[within..][..piece.len()]),
                (None, Some(file)) if self.is_touched(index) => file.read(at, piece)?,
                _ => read_within(&self.base, self.cut, at, piece)?,
            }
        }
        Ok(())
    }
}

impl<B: Image> Target for Overlay<B> {
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        for (index, within, range) in pieces(BLOCK, offset, bytes.len()) {
            let (piece, end) = (&bytes[range.clone()], offset + range.end as u64);
            if let Some(block) = self.in_memory.get_mut(&index) {
                block[within..][..piece.len()].copy_from_slice(piece);
            } else {
                let mut block: Block = [0; _];
                if piece.len() < BLOCK_SIZE {
                    self.read(index * BLOCK, &mut block)?;
                }
                block[within..][..piece.len()].copy_from_slice(piece);
                self.put(index, &block)?;
            }
            self.size = self.size.max(end);
        }
        Ok(())
    }

    fn resize(&mut self, size: u64) -> Result<()> {
        if size < self.size {
            let count = size.div_ceil(BLOCK);
            if self.is_touched(size / BLOCK) {
                self.write(size, &[0; BLOCK_SIZE][..(count * BLOCK - size) as usize])?;
            }
            self.in_memory.retain(|index, _| *index < count);
            self.touched.split_off(&(count / 64 + 1));
            self.touched.entry(count / 64).and_modify(|word| *word &= (1 << (count % 64)) - 1);
            self.cut = self.cut.min(size);
        }
        self.size = size;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use btrlog_proto::Rng;

    use super::*;

    #[test]
    fn it_reads_flushes_and_sums_as_the_file_would() {
        for seed in 0..40 {
            println!("seed {seed}");
            let mut rng = Rng::from_seed(seed);
            let base: Vec<u8> = (0..rng.below(40_000)).map(|_| rng.word() as u8).collect();
            let (mut model, size) = (base.clone(), base.len() as u64);
            let mut overlay = Overlay::new(base.clone(), size, &std::env::temp_dir());
            for _ in 0..rng.below(30) {
                let (offset, bytes) = (rng.below(60_000), vec![rng.word() as u8; 1 + rng.below(9000) as usize]);
                let shrinks = rng.below(5) == 0;
                for target in [&mut model as &mut dyn Target, &mut overlay] {
                    if shrinks { target.resize(offset) } else { target.write(offset, &bytes) }.unwrap();
                }
            }
            let (mut read, mut flushed) = (vec![1; model.len() + 10], base.clone());
            overlay.read(0, &mut read).unwrap();
            overlay.flush(&mut flushed, size).unwrap();
            assert!(read == [&model[..], &[0; 10]].concat() && flushed == model);
            let change = overlay.change(State::of(&base, size).unwrap(), overlay.size());
            assert_eq!(change.outcome().unwrap(), State::of(&model, model.len() as u64).unwrap());
        }
    }
}
