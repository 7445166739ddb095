//! Latency statistics in constant memory.

use std::time::Duration;

use hdrhistogram::Histogram;

/// Longer latencies count as this one.
const NANOSECONDS_MAX: u64 = 3600 * 1_000_000_000;

/// A histogram that is accurate to three significant digits.
#[derive(Clone, Debug)]
pub struct Latencies(Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Latencies(Histogram::new_with_max(NANOSECONDS_MAX, 3).expect("the bounds are constants"))
    }
}

impl Latencies {
    pub fn record(&mut self, latency: Duration) {
        self.0.saturating_record(u64::try_from(latency.as_nanos()).unwrap_or(u64::MAX));
    }

    pub fn add(&mut self, other: &Latencies) {
        self.0.add(&other.0).expect("both have the same bounds");
    }

    pub fn clear(&mut self) {
        self.0.reset();
    }

    pub fn count(&self) -> u64 {
        self.0.len()
    }

    /// The latency that this share of the samples does not exceed, to a tenth of a microsecond.
    pub fn quantile_us(&self, quantile: f64) -> f64 {
        (self.0.value_at_quantile(quantile) as f64 / 100.0).round() / 10.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_in_microseconds() {
        let mut latencies = Latencies::default();
        (1..=1000).for_each(|us| latencies.record(Duration::from_micros(us)));
        for (quantile, us) in [(0.5, 500.0), (0.99, 990.0), (1.0, 1000.0)] {
            assert!((latencies.quantile_us(quantile) - us).abs() <= 1.0, "{quantile}");
        }
        latencies.record(Duration::MAX);
        assert_eq!(latencies.count(), 1001);
    }
}
