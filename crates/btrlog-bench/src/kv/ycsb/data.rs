//! Records that can be checked on their own, in a few instructions.
//!
//! A key is a record's index and then 32 bits that are zero, or else the number of an insert, so that inserts fall
//! all over the tree. A value starts with a tag that follows from its key, and then a counter.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use fastrand::Rng;

use crate::kv::engine::load;
use crate::kv::records::randomize;
use crate::kv::{Engine, Key, Records, wrong_data};
use crate::{Result, check_stop};

const ENTRIES_FOR_EACH_SCAN: usize = 10_000;

/// What one engine holds.
#[derive(Debug)]
pub struct Data {
    pub(super) records: Records,
    inserts: AtomicU32,
}

pub(super) fn key(index: u64) -> u64 {
    index << 32
}

fn tag(key: u64) -> [u8; 4] {
    ((key ^ key >> 32) as u32).wrapping_add(1).wrapping_mul(0x9e37_79b1).to_le_bytes()
}

/// Fills a blank value.
pub(super) fn fill(key: u64, value: &mut [u8], random: &mut Rng) -> Key {
    randomize(value, random);
    value[..4].copy_from_slice(&tag(key));
    key.to_be_bytes()
}

fn counter(value: &[u8]) -> u32 {
    u32::from_le_bytes([value[4], value[5], value[6], value[7]])
}

/// Gives a sound value new contents, and adds one to its counter.
pub(super) fn advance(key: u64, value: &mut [u8], random: &mut Rng) {
    let next = counter(value).wrapping_add(1);
    fill(key, value, random);
    value[4..8].copy_from_slice(&next.to_le_bytes());
}

impl Data {
    /// Fills an empty engine, in a random order.
    pub fn load(engine: &impl Engine, records: Records, stop: &AtomicBool) -> Result<Data> {
        let mut random = Rng::with_seed(1);
        load(engine, records, stop, |index, value| fill(key(index), value, &mut random))?;
        Ok(Data { records, inserts: AtomicU32::new(0) })
    }

    /// Gives each loaded record a new value, in a random order.
    pub fn overwrite(&self, engine: &impl Engine, stop: &AtomicBool) -> Result<()> {
        let mut random = Rng::with_seed(2);
        load(engine, self.records, stop, |index, value| fill(key(index), value, &mut random))
    }

    /// Reads every record, which also fills the cache. Returns their number.
    pub fn verify(&self, engine: &impl Engine, stop: &AtomicBool) -> Result<u64> {
        self.tally(engine, stop).map(|(count, _)| count)
    }

    /// The number of records, and the wrapping sum of their counters.
    pub(super) fn tally(&self, engine: &impl Engine, stop: &AtomicBool) -> Result<(u64, u32)> {
        let (mut from, mut count, mut sum) = (0, 0, 0u32);
        loop {
            check_stop(stop)?;
            let add = |value: &[u8]| sum = sum.wrapping_add(counter(value));
            let (seen, next) = self.scan(engine, from, ENTRIES_FOR_EACH_SCAN, add)?;
            from = next;
            count += seen as u64;
            if seen < ENTRIES_FOR_EACH_SCAN {
                break;
            }
        }
        let expected = self.records.count + u64::from(self.inserts.load(Ordering::Relaxed));
        match count == expected {
            true => Ok((count, sum)),
            false => Err(wrong_data(format_args!("it has {count} records, not {expected}"))),
        }
    }

    /// An unused key just after this one.
    pub(super) fn new_key(&self, after: u64) -> u64 {
        after | u64::from(self.inserts.fetch_add(1, Ordering::Relaxed).wrapping_add(1))
    }

    #[inline]
    pub(super) fn is_sound(&self, key: u64, value: &[u8]) -> bool {
        value.len() + size_of::<Key>() == self.records.size && value[..4] == tag(key)
    }

    /// Checks that keys rise, and that no loaded record is skipped. Returns the number seen, and where to go on.
    #[inline]
    pub(super) fn scan(
        &self,
        engine: &impl Engine,
        from: u64,
        limit: usize,
        mut visit: impl FnMut(&[u8]),
    ) -> Result<(usize, u64)> {
        let (mut next, mut seen, mut is_sound) = (from, 0, true);
        let next_loaded = |next: u64| next.next_multiple_of(key(1));
        engine.scan(&from.to_be_bytes(), limit, |key, value| match key.try_into().map(u64::from_be_bytes) {
            Ok(key) if (next..=next_loaded(next)).contains(&key) && self.is_sound(key, value) => {
                next = key + 1;
                seen += 1;
                visit(value);
            }
            _ => is_sound = false,
        })?;
        match is_sound && (seen == limit || next_loaded(next) == key(self.records.count)) {
            true => Ok((seen, next)),
            false => Err(wrong_data(format_args!("a scan from key {from:#x} went wrong at {next:#x}"))),
        }
    }
}
