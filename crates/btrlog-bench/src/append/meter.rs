//! Turns commits and arrivals into the figures of a run. It reads no clock but the wall's.

use std::time::{Duration, Instant, SystemTime};

use crate::Latencies;

/// The commits of one slice of the measured time. Without any, the latencies are zero.
#[derive(Clone, Debug)]
pub struct Interval {
    pub started_at: SystemTime,
    pub commits: u64,
    pub p50_us: f64,
    pub p99_us: f64,
    pub max_us: f64,
}

#[derive(Debug, Default)]
pub struct Measurement {
    /// The records that committed within `elapsed`.
    pub commits: u64,
    pub elapsed: Duration,
    /// The latencies of those commits, and of the records that were outstanding at the end, lest a last stall go
    /// unseen.
    pub latencies: Latencies,
    /// The longest time for which a log had a record outstanding and no commit.
    pub stall_max: Duration,
    /// Arrivals of an open loop, shed ones included.
    pub offered: u64,
    pub shed: u64,
    /// How late the open loop came to its arrivals. It is part of `latencies`.
    pub lags: Latencies,
    pub intervals: Vec<Interval>,
}

impl Measurement {
    pub fn ops_per_s(&self) -> f64 {
        self.commits as f64 / self.elapsed.as_secs_f64()
    }

    pub fn offered_per_s(&self) -> f64 {
        self.offered as f64 / self.elapsed.as_secs_f64()
    }
}

#[derive(Debug)]
pub(super) struct Meter {
    total: Measurement,
    start: Instant,
    wall_start: SystemTime,
    interval: Option<Duration>,
    /// The latencies of the interval that is running.
    recent: Latencies,
    is_stopped: bool,
}

impl Meter {
    pub fn new(start: Instant, interval: Option<Duration>) -> Meter {
        Meter {
            total: Measurement::default(),
            start,
            wall_start: SystemTime::now(),
            interval,
            recent: Latencies::default(),
            is_stopped: false,
        }
    }

    /// Forgets the warm-up. The histograms are kept, so that their pages need not be touched for the first time.
    pub fn restart(&mut self, start: Instant, interval: Option<Duration>) {
        let total = &mut self.total;
        [&mut total.latencies, &mut total.lags, &mut self.recent].into_iter().for_each(Latencies::clear);
        total.commits = 0;
        total.offered = 0;
        total.shed = 0;
        total.stall_max = Duration::ZERO;
        self.start = start;
        self.wall_start = SystemTime::now();
        self.interval = interval;
    }

    /// `lag` is `None` for an arrival that was shed.
    pub fn arrival(&mut self, lag: Option<Duration>) {
        self.total.offered += 1;
        match lag {
            Some(lag) => self.total.lags.record(lag),
            None => self.total.shed += 1,
        }
    }

    /// Records of one log have committed, which had waited for a commit since `waiting_since`.
    pub fn commit(&mut self, now: Instant, waiting_since: Instant, due_times: impl Iterator<Item = Instant>) {
        self.end_intervals(now);
        self.total.stall_max = self.total.stall_max.max(now - waiting_since);
        for due_at in due_times {
            self.total.latencies.record(now - due_at);
            self.total.commits += u64::from(!self.is_stopped);
            if self.interval.is_some() {
                self.recent.record(now - due_at);
            }
        }
    }

    /// Later commits count for latency, but not for throughput. A last, partial interval is dropped.
    pub fn stop(&mut self, now: Instant) {
        self.end_intervals(now);
        self.total.elapsed = now - self.start;
        self.interval = None;
        self.is_stopped = true;
    }

    pub fn finish(self) -> Measurement {
        self.total
    }

    fn end_intervals(&mut self, now: Instant) {
        let Some(length) = self.interval else { return };
        let mut offset = length * self.total.intervals.len() as u32;
        while self.start + offset + length <= now {
            let [p50_us, p99_us, max_us] = [0.5, 0.99, 1.0].map(|quantile| self.recent.quantile_us(quantile));
            let started_at = self.wall_start + offset;
            let commits = self.recent.count();
            self.total.intervals.push(Interval { started_at, commits, p50_us, p99_us, max_us });
            self.recent.clear();
            offset += length;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_leaves_empty_intervals_and_counts_even_at_the_end() {
        let origin = Instant::now();
        let at = |ms| origin + Duration::from_millis(ms);
        let mut meter = Meter::new(origin, None);
        meter.commit(at(900), at(0), [at(0)].into_iter());
        meter.arrival(None);
        meter.restart(at(1000), Some(Duration::from_millis(100)));
        meter.arrival(None);
        meter.arrival(Some(Duration::ZERO));
        meter.commit(at(1002), at(1000), [at(1000), at(1001)].into_iter());
        meter.commit(at(1250), at(1050), [at(1050)].into_iter());
        meter.stop(at(1300));
        meter.commit(at(1700), at(1290), [at(1290)].into_iter());

        let total = meter.finish();
        assert_eq!(total.intervals.iter().map(|it| it.commits).collect::<Vec<_>>(), [2, 0, 1]);
        assert_eq!(
            total.intervals.iter().map(|it| (it.max_us / 1000.0).round()).collect::<Vec<_>>(),
            [2.0, 0.0, 200.0]
        );
        assert_eq!((total.commits, total.latencies.count(), total.offered, total.shed), (3, 4, 2, 1));
        assert_eq!((total.stall_max, total.ops_per_s().round()), (Duration::from_millis(410), 10.0));
    }
}
