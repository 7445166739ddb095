//! Random choices in the shapes that the simulator needs.

use std::ops::RangeInclusive;
use std::time::Duration;

use btrlog_proto::Rng;

pub(crate) trait Dice {
    fn chance(&mut self, percent: u64) -> bool;
    fn within(&mut self, range: RangeInclusive<u64>) -> u64;
    fn index(&mut self, count: usize) -> usize;
    fn pick<T: Copy>(&mut self, options: &[T]) -> T;
    /// Mostly near `usual`, and now and then thirty times as long.
    fn delay(&mut self, usual: Duration) -> Duration;
}

impl Dice for Rng {
    fn chance(&mut self, percent: u64) -> bool {
        percent > 0 && self.below(100) < percent
    }

    fn within(&mut self, range: RangeInclusive<u64>) -> u64 {
        range.start() + self.below(range.end() - range.start() + 1)
    }

    fn index(&mut self, count: usize) -> usize {
        self.below(count as u64) as usize
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.index(options.len())]
    }

    fn delay(&mut self, usual: Duration) -> Duration {
        let spread = if self.chance(2) { usual * 30 } else { usual };
        usual / 2 + self.duration_below(spread)
    }
}
