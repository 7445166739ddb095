//! The B⁻-tree paper's records: a key of 8 bytes, and a value that is half random and half zero.

use fastrand::Rng;

use crate::{Result, require};

/// A number, big-endian.
pub type Key = [u8; 8];

const COUNT_MAX: u64 = 1_000_000_000;
const SIZE_MIN: usize = 16;
const SIZE_MAX: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Records {
    pub(super) count: u64,
    /// The size of a record with its key.
    pub(super) size: usize,
}

impl Records {
    pub fn new(count: u64, size: usize) -> Result<Records> {
        require((SIZE_MIN..=SIZE_MAX).contains(&size), "--record-size must be from 16 bytes to 1 MiB")?;
        require((1..=COUNT_MAX).contains(&count), format!("--records must be from 1 to {COUNT_MAX}"))?;
        Ok(Records { count, size })
    }

    pub fn bytes(&self) -> u64 {
        self.count * self.size as u64
    }

    pub(super) fn blank_value(&self) -> Vec<u8> {
        vec![0; self.size - size_of::<Key>()]
    }

    /// Each index once, in a random order that takes no memory.
    pub(super) fn shuffled(&self) -> impl Iterator<Item = u64> + use<> {
        let count = self.count;
        let bits = count.next_power_of_two().trailing_zeros().max(1);
        let mask = (1 << bits) - 1;
        // Each step maps the numbers of this many bits onto themselves, one to one.
        let permute = move |index: u64| {
            (1..=4).fold(index, |x, round| {
                let x = x.wrapping_add(mix(round)).wrapping_mul(mix(!round) | 1) & mask;
                x ^ (x >> bits.div_ceil(2))
            })
        };
        (0..=mask).map(permute).filter(move |&index| index < count)
    }
}

/// Fills the first half of a blank value.
pub(super) fn randomize(value: &mut [u8], random: &mut Rng) {
    let half = value.len() / 2;
    random.fill(&mut value[..half]);
}

/// The finalizer of SplitMix64.
pub(super) fn mix(x: u64) -> u64 {
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_of_loading_is_a_permutation_without_a_trend() {
        for count in [1, 2, 3, 1024, 5000] {
            let mut order: Vec<u64> = Records::new(count, 16).unwrap().shuffled().collect();
            // In a random order, a third of the triples rise or fall throughout. With a fixed stride, it is not so.
            let monotonic = order.windows(3).filter(|three| (three[0] < three[1]) == (three[1] < three[2])).count();
            assert!(count < 1000 || (0.29..0.38).contains(&(monotonic as f64 / count as f64)), "{monotonic}");
            order.sort_unstable();
            assert!(order.into_iter().eq(0..count));
        }
    }
}
