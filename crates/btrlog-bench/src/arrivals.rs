//! When records arrive in an open loop, and for which log.

use std::time::{Duration, Instant};

use btrlog_proto::Rng;

/// A Poisson process. Its arrivals go to logs at random, which makes each log's a Poisson process too.
#[derive(Debug)]
pub(crate) struct Arrivals {
    rng: Rng,
    gap_mean_ns: f64,
    logs: u64,
    next_at: Instant,
}

impl Arrivals {
    pub fn new(seed: u64, rate: f64, logs: usize, start: Instant) -> Arrivals {
        Arrivals { rng: Rng::from_seed(seed), gap_mean_ns: 1e9 / rate, logs: logs as u64, next_at: start }
    }

    pub fn next_at(&self) -> Instant {
        self.next_at
    }

    /// The time and the log of the next arrival, if that is due.
    pub fn take_due(&mut self, now: Instant) -> Option<(Instant, usize)> {
        let at = Some(self.next_at).filter(|at| *at <= now)?;
        self.next_at += Duration::from_nanos((-self.rng.fraction().ln() * self.gap_mean_ns).round() as u64);
        Some((at, self.rng.below(self.logs) as usize))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_are_exponential_and_follow_the_seed() {
        let start = Instant::now();
        let second = |seed| {
            let mut arrivals = Arrivals::new(seed, 100_000.0, 4, start);
            std::iter::from_fn(|| arrivals.take_due(start + Duration::from_secs(1))).collect::<Vec<_>>()
        };
        // Each tolerance is at least six standard deviations, so that any seed passes.
        for seed in 0..4 {
            println!("seed {seed}");
            let all = second(seed);
            assert!(all == second(seed) && all != second(seed + 1));
            let share = |count: usize| count as f64 / 100_000.0;
            let long = all.windows(2).filter(|pair| pair[1].0 - pair[0].0 > Duration::from_micros(10)).count();
            assert!((share(all.len()) - 1.0).abs() < 0.02);
            assert!((share(long) - (-1f64).exp()).abs() < 0.02);
            assert!((share(all.iter().filter(|(_, log)| *log == 3).count()) - 0.25).abs() < 0.02);
        }
    }
}
