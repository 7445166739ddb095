//! What a worker's thread measures for itself, in plain fields that no other thread reads.

use std::time::{Duration, Instant};

use btrlog_proto::node::Stats;
use prometheus::core::Metric as _;
use prometheus::local::LocalHistogram;
use prometheus::{Histogram, HistogramOpts, proto};

const WRITE_SECONDS_BUCKETS: [f64; 16] =
    [0.000025, 0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0];

#[derive(Debug)]
pub(crate) struct Report {
    pub stats: Stats,
    pub busy_time: Duration,
    pub write_times: proto::Metric,
    pub written_size: u64,
    /// How long the write that is under way has taken so far.
    pub write_age: Duration,
}

pub(crate) struct Meter {
    /// Without metrics, the clock is not read.
    is_on: bool,
    write_times: Histogram,
    unreported_write_times: LocalHistogram,
    written_size: u64,
    write_began_at: Option<Instant>,
}

impl Meter {
    pub fn new(is_on: bool) -> Meter {
        // The exposition gives it its real name.
        let options = HistogramOpts::new("writes", "writes").buckets(WRITE_SECONDS_BUCKETS.into());
        let write_times = Histogram::with_opts(options).expect("the buckets rise");
        Meter { is_on, unreported_write_times: write_times.local(), write_times, written_size: 0, write_began_at: None }
    }

    pub fn begin_write(&mut self, size: usize) {
        self.written_size += size as u64;
        self.write_began_at = self.is_on.then(Instant::now);
    }

    pub fn end_write(&mut self) {
        if let Some(began_at) = self.write_began_at.take() {
            self.unreported_write_times.observe(began_at.elapsed().as_secs_f64());
        }
    }

    pub fn report(&self, stats: Stats, busy_time: Duration) -> Report {
        self.unreported_write_times.flush();
        let write_age = self.write_began_at.map_or(Duration::ZERO, |began_at| began_at.elapsed());
        Report { stats, busy_time, write_times: self.write_times.metric(), written_size: self.written_size, write_age }
    }
}
