//! How often a log commits in the store. A slow PUT holds up the later ones, so this has no closed form, and is
//! simulated with a fixed seed.

use std::collections::VecDeque;

use btrlog_proto::Rng;

use crate::StorePrices;

/// This many simulated commits are enough for an error of about 0.2%.
const COMMITS: u32 = 50_000;
/// The 99th percentile of the standard normal distribution.
const Z_99: f64 = 2.326;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Pipeline {
    /// Records a second, as a Poisson process.
    pub rate: f64,
    pub in_flight: usize,
    pub commits_per_s_max: f64,
    /// How many PUTs a commit makes, one after another.
    pub round_trips: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Pace {
    pub commits_per_s: f64,
    /// The mean time from the arrival of a batch's first record to its commit.
    pub delay_s: f64,
}

impl Pipeline {
    /// A commit takes all records that are waiting. The store's latencies are log-normal.
    pub fn pace(&self, store: &StorePrices) -> Pace {
        let mut rng = Rng::from_seed(1);
        let median_s = store.put_p50_ms.0 / 1000.0;
        let sigma = (store.put_p99_ms.0 / store.put_p50_ms.0).ln() / Z_99;
        // Counted from the start of the latest commit, so that long idle times cost no precision.
        let mut ends = VecDeque::from(vec![0.0f64; self.in_flight]);
        let (mut waited, mut delayed) = (0.0, 0.0);
        for _ in 0..COMMITS {
            let arrival = -rng.fraction().ln() / self.rate;
            let previous_end = ends[self.in_flight - 1];
            let start = arrival.max(ends.pop_front().unwrap_or_default()).max(1.0 / self.commits_per_s_max);
            let latency: f64 = (0..self.round_trips).map(|_| median_s * (sigma * rng.normal()).exp()).sum();
            let end = latency.max(previous_end - start);
            ends.iter_mut().for_each(|end| *end -= start);
            ends.push_back(end);
            waited += start - arrival;
            delayed += start - arrival + end;
        }
        let commits = f64::from(COMMITS);
        Pace { commits_per_s: 1.0 / (1.0 / self.rate + waited / commits), delay_s: delayed / commits }
    }
}
