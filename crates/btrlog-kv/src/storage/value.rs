//! Values that are too large for a leaf. They never change.

use std::ops::Range;

use super::space::Run;
use crate::codec::{BLOCK, crc32, u32_at};
use crate::{Error, Result, VALUE_SIZE_MAX};

/// The reference that a leaf holds in place of a large value.
#[derive(Debug)]
pub struct LargeValue {
    pub size: usize,
    checksum: u32,
    pub runs: Vec<Run>,
}

impl LargeValue {
    /// A value has at most this many runs, so that the reference fits a leaf beside the longest key.
    pub const RUNS_MAX: u32 = 32;

    pub fn new(value: &[u8]) -> LargeValue {
        LargeValue { size: value.len(), checksum: crc32(value), runs: Vec::new() }
    }

    pub fn encode(&self) -> Vec<u8> {
        let runs = self.runs.iter().flat_map(|run| [run.start, run.count]);
        [self.size as u32, self.checksum].into_iter().chain(runs).flat_map(u32::to_le_bytes).collect()
    }

    pub fn decode(bytes: &[u8]) -> Result<LargeValue> {
        let run = |pair: &[u8]| Run { start: u32_at(pair, 0), count: u32_at(pair, 4) };
        let pages_max = VALUE_SIZE_MAX.div_ceil(stride(8192)) as u64;
        let is_sound = bytes.len() >= 16
            && bytes.len().is_multiple_of(8)
            && u32_at(bytes, 0) as usize <= VALUE_SIZE_MAX
            && bytes[8..].chunks(8).map(|pair| u64::from(run(pair).count)).sum::<u64>() <= pages_max
            && bytes[8..].chunks(8).map(run).all(|run| run.count > 0 && run.start.checked_add(run.count).is_some());
        if !is_sound {
            return Err(Error::damaged("a leaf's reference to a large value is malformed"));
        }
        let runs = bytes[8..].chunks(8).map(run).collect();
        Ok(LargeValue { size: u32_at(bytes, 0) as usize, checksum: u32_at(bytes, 4), runs })
    }

    /// Each run, and the bytes of the value that it holds.
    pub fn parts(&self, stride: usize) -> impl Iterator<Item = (Run, Range<usize>)> {
        self.runs.iter().scan(0, move |start, &run| {
            let end = self.size.min(*start + run.count as usize * stride);
            Some((run, std::mem::replace(start, end)..end))
        })
    }

    /// Appends the value to `output`, and verifies it. `read_run` appends so many bytes of one run.
    pub(super) fn read(
        &self,
        stride: usize,
        output: &mut Vec<u8>,
        mut read_run: impl FnMut(Run, usize, &mut Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let start = output.len();
        output.reserve_exact(self.size);
        self.parts(stride).try_for_each(|(run, part)| read_run(run, part.len(), output))?;
        if output.len() != start + self.size || crc32(&output[start..]) != self.checksum {
            return Err(Error::damaged(format!("the value at page {} has a wrong checksum", self.runs[0].start)));
        }
        Ok(())
    }
}

/// What a page takes in the sparse layout. In both layouts, that much of a large value has one page number.
pub fn stride(page_size: usize) -> usize {
    2 * (page_size + BLOCK)
}
