//! A seeded generator of our own, so that a seed means the same run after any dependency upgrade.

use std::f64::consts::TAU;
use std::time::Duration;

/// The xoshiro256** algorithm. Good for unique ids when seeded by the operating system; not for secrets.
#[derive(Clone, Debug)]
pub struct Rng([u64; 4]);

impl Rng {
    /// `entropy` must be random throughout.
    pub fn from_entropy(entropy: [u8; 32]) -> Rng {
        let (words, _) = entropy.as_chunks::<8>();
        Rng(std::array::from_fn(|index| u64::from_le_bytes(words[index])))
    }

    /// Spreads a small seed over the state with the SplitMix64 function.
    pub fn from_seed(mut seed: u64) -> Rng {
        Rng(std::array::from_fn(|_| {
            seed = seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
            let mixed = (seed ^ (seed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            mixed ^ (mixed >> 31)
        }))
    }

    pub fn word(&mut self) -> u64 {
        let [a, b, c, d] = self.0;
        self.0 = [a ^ d ^ b, b ^ c ^ a, c ^ a ^ (b << 17), (d ^ b).rotate_left(45)];
        b.wrapping_mul(5).rotate_left(7).wrapping_mul(9)
    }

    /// Zero if `bound` is zero.
    pub fn below(&mut self, bound: u64) -> u64 {
        ((u128::from(self.word()) * u128::from(bound)) >> 64) as u64
    }

    /// Draws a number of at most 1, and above zero so that its logarithm is finite.
    pub fn fraction(&mut self) -> f64 {
        ((self.word() >> 11) + 1) as f64 / (1u64 << 53) as f64
    }

    /// Draws from the standard normal distribution, by the Box-Muller transform.
    pub fn normal(&mut self) -> f64 {
        (-2.0 * self.fraction().ln()).sqrt() * (TAU * self.fraction()).cos()
    }

    pub fn duration_below(&mut self, bound: Duration) -> Duration {
        Duration::from_nanos(self.below(u64::try_from(bound.as_nanos()).unwrap_or(u64::MAX)))
    }
}
