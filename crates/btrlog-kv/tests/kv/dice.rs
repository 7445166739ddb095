//! Seeded choices, and the seeds themselves.

use std::ops::Range;
use std::thread;

use btrlog_proto::Rng;

const VARIABLE: &str = "BTRLOG_KV_SEEDS";

#[derive(Clone, Debug)]
pub struct Dice(Rng);

impl Dice {
    pub fn new(seed: u64) -> Dice {
        Dice(Rng::from_seed(seed))
    }

    pub fn split(&mut self) -> Dice {
        Dice::new(self.0.word())
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.0.below(bound as u64) as usize
    }

    pub fn within(&mut self, range: Range<usize>) -> usize {
        range.start + self.below(range.len())
    }

    /// Below `bound`, with each order of magnitude about as likely as any other.
    pub fn skewed(&mut self, bound: usize) -> usize {
        let bound = bound >> self.below(bound.max(2).ilog2() as usize);
        self.below(bound)
    }

    pub fn percent(&mut self, chance: usize) -> bool {
        self.below(100) < chance
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).for_each(|index| items.swap(index, self.below(index + 1)));
    }

    pub fn bytes(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length.next_multiple_of(8)];
        bytes.as_chunks_mut().0.iter_mut().for_each(|word| *word = self.0.word().to_le_bytes());
        bytes.truncate(length);
        bytes
    }
}

/// Runs `test` with the seeds below `count`, or those in `BTRLOG_KV_SEEDS`: one (`4711`) or many (`0..5000`).
/// Returns whether all the usual ones were among them, and so whether the rare cases must have been reached.
pub fn for_seeds(count: u64, mut test: impl FnMut(Dice)) -> bool {
    struct Running(u64);
    impl Drop for Running {
        fn drop(&mut self) {
            if thread::panicking() {
                println!("repeat this with {VARIABLE}={}", self.0);
            }
        }
    }
    let number = |text: &str| text.parse::<u64>().unwrap_or_else(|_| panic!("{VARIABLE} must be like 7 or 0..100"));
    let seeds = std::env::var(VARIABLE).map_or(0..count, |text| match text.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(&text)..number(&text) + 1,
    });
    assert!(!seeds.is_empty(), "{VARIABLE} holds no seed");
    println!("{VARIABLE}={seeds:?}");
    for seed in seeds.clone() {
        let _running = Running(seed);
        test(Dice::new(seed));
    }
    let is_whole = seeds.start == 0 && seeds.end >= count;
    if !is_whole {
        println!("the seeds 0..{count} have not all run, so nothing checks that the rare cases were reached");
    }
    is_whole
}
