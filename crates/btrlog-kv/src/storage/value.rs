//! Values that are too large for a leaf. They never change, so they need no second slot and fill whole strides.

use super::{Run, Storage};
use crate::codec::{crc32, u32_at};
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
        let is_sound = bytes.len() >= 16
            && bytes.len().is_multiple_of(8)
            && u32_at(bytes, 0) as usize <= VALUE_SIZE_MAX
            && bytes[8..].chunks(8).map(run).all(|run| run.count > 0 && run.start.checked_add(run.count).is_some());
        if !is_sound {
            return Err(Error::damaged("a leaf's reference to a large value is malformed"));
        }
        let runs = bytes[8..].chunks(8).map(run).collect();
        Ok(LargeValue { size: u32_at(bytes, 0) as usize, checksum: u32_at(bytes, 4), runs })
    }
}

impl Storage {
    pub fn write_value(&self, large: &LargeValue, mut value: &[u8]) -> Result<()> {
        large.runs.iter().try_for_each(|run| {
            let part;
            (part, value) = value.split_at(value.len().min(run.count as usize * self.stride()));
            self.pages.write_from(self.offset(run.start), part)
        })
    }

    /// Reads and verifies a value, and appends it to `output`.
    pub fn read_value(&self, large: &LargeValue, output: &mut Vec<u8>) -> Result<()> {
        let start = output.len();
        let end = output.len() + large.size;
        output.reserve_exact(large.size);
        for run in &large.runs {
            let size = (end - output.len()).min(run.count as usize * self.stride());
            self.pages.read_into(self.offset(run.start), size, output)?;
        }
        if output.len() != end || crc32(&output[start..]) != large.checksum {
            return Err(Error::damaged(format!("the value at page {} has a wrong checksum", large.runs[0].start)));
        }
        Ok(())
    }
}
