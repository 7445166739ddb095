//! The mixes of operations, and how they choose records.

use std::str::FromStr;

use fastrand::Rng;

use crate::kv::records::mix;

pub(super) const SCAN_LENGTH_MAX: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    Read,
    /// A scan of [`SCAN_LENGTH_MAX`] entries.
    Scan,
    /// A scan of a uniformly chosen length.
    ShortScan,
    Update,
    Insert,
    ReadModifyWrite,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workload {
    pub name: &'static str,
    /// How records are chosen, unless the user asks for another way.
    pub distribution: Distribution,
    pub(super) read: Operation,
    pub(super) write: Operation,
    pub(super) write_percent: u32,
}

const WORKLOADS: [Workload; 8] = {
    use Distribution::{Uniform, Zipfian};
    use Operation::{Insert, Read, ReadModifyWrite, Scan, ShortScan, Update};
    const fn of(name: &'static str, keys: Distribution, read: Operation, write: Operation, percent: u32) -> Workload {
        Workload { name, distribution: keys, read, write, write_percent: percent }
    }
    [
        of("a", Zipfian, Read, Update, 50),
        of("b", Zipfian, Read, Update, 5),
        of("c", Zipfian, Read, Update, 0),
        of("e", Zipfian, ShortScan, Insert, 5),
        of("f", Zipfian, Read, ReadModifyWrite, 50),
        of("update", Uniform, Read, Update, 100),
        of("read", Uniform, Read, Update, 0),
        of("scan", Uniform, Scan, Update, 0),
    ]
};

impl Workload {
    pub fn writes(&self) -> bool {
        self.write_percent > 0
    }
}

impl FromStr for Workload {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Workload, Self::Err> {
        let found = WORKLOADS.into_iter().find(|workload| workload.name.eq_ignore_ascii_case(name.trim()));
        found.ok_or("choose a, b, c, e, f, update, read or scan")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distribution {
    /// YCSB's scrambled one: a rank among ten billion, hashed onto the records.
    Zipfian,
    Uniform,
}

impl Distribution {
    pub fn name(self) -> &'static str {
        match self {
            Distribution::Zipfian => "zipfian",
            Distribution::Uniform => "uniform",
        }
    }
}

impl FromStr for Distribution {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Distribution, Self::Err> {
        let all = [Distribution::Zipfian, Distribution::Uniform];
        all.into_iter().find(|it| it.name().eq_ignore_ascii_case(name)).ok_or("choose zipfian or uniform")
    }
}

const RANKS: f64 = 1e10;
const THETA: f64 = 0.99;
/// The sum of `rank.powf(-THETA)` over all ranks.
const ZETA: f64 = 26.469_028_201_783_02;

/// Zipfian ranks come from the method of Gray and others, as in YCSB.
#[derive(Clone, Copy, Debug)]
pub(super) struct Chooser {
    distribution: Distribution,
    count: u64,
    zeta_of_two: f64,
    eta: f64,
}

impl Chooser {
    pub fn new(distribution: Distribution, count: u64) -> Chooser {
        let zeta_of_two = 1.0 + 0.5f64.powf(THETA);
        let eta = (1.0 - (2.0 / RANKS).powf(1.0 - THETA)) / (1.0 - zeta_of_two / ZETA);
        Chooser { distribution, count, zeta_of_two, eta }
    }

    #[inline]
    pub fn next(&self, random: &mut Rng) -> u64 {
        if self.distribution == Distribution::Uniform {
            return random.u64(..self.count);
        }
        let draw = random.f64();
        let rank = match draw * ZETA {
            mass if mass < 1.0 => 0,
            mass if mass < self.zeta_of_two => 1,
            // The power is 1 / (1 - THETA).
            _ => (RANKS * (self.eta * (draw - 1.0) + 1.0).powi(100)) as u64,
        };
        mix(rank + 1) % self.count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hottest_records_get_their_zipfian_shares() {
        let shares = |distribution, seed| {
            let (chooser, mut random) = (Chooser::new(distribution, 10_000), Rng::with_seed(seed));
            let mut hits = vec![0; 10_000];
            (0..400_000).for_each(|_| hits[chooser.next(&mut random) as usize] += 1);
            hits.sort_unstable_by(|a, b| b.cmp(a));
            [0, 1, 9].map(|rank| f64::from(hits[rank]) / 400_000.0)
        };
        // Each tolerance leaves five standard deviations or more, so that any seed passes.
        for seed in 0..3 {
            for (share, rank) in shares(Distribution::Zipfian, seed).into_iter().zip([1.0, 2.0, 10.0]) {
                assert!((share * ZETA * f64::powf(rank, THETA) - 1.0).abs() < 0.2, "seed {seed}, rank {rank}: {share}");
            }
            assert!(shares(Distribution::Uniform, seed)[0] < 0.0004, "seed {seed}");
        }
    }
}
