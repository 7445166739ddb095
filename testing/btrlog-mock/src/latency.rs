//! Simulated request times: log-normal, fitted to a median and a 99th percentile.

use std::str::FromStr;
use std::time::Duration;

use btrlog_proto::Rng;

/// The 99th percentile of the standard normal distribution.
const Z_99: f64 = 2.326_348;

/// The time of a whole request, whatever its kind and size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Latency {
    None,
    /// 55 ms at the median, 127 ms at the 99th percentile.
    S3,
    /// 10 ms and 12 ms.
    Express,
    Fixed(Duration),
}

impl Latency {
    pub(crate) fn draw(self, rng: &mut Rng) -> Duration {
        let (p50_ms, p99_ms): (f64, f64) = match self {
            Latency::None => return Duration::ZERO,
            Latency::Fixed(time) => return time,
            Latency::S3 => (55.0, 127.0),
            Latency::Express => (10.0, 12.0),
        };
        Duration::from_secs_f64(p50_ms * (p99_ms / p50_ms).powf(rng.normal() / Z_99) / 1000.0)
    }
}

impl FromStr for Latency {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Latency, Self::Err> {
        match name.to_ascii_lowercase().as_str() {
            "none" => Ok(Latency::None),
            "s3" => Ok(Latency::S3),
            "express" => Ok(Latency::Express),
            _ => Err("use s3, express or none"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_have_the_stated_percentiles() {
        const SEED: u64 = 1;
        for (latency, expected_ms) in [(Latency::S3, [55.0, 127.0]), (Latency::Express, [10.0, 12.0])] {
            let mut rng = Rng::from_seed(SEED);
            let mut draws: Vec<_> = (0..100_000).map(|_| latency.draw(&mut rng)).collect();
            draws.sort_unstable();
            for (draw, expected_ms) in [draws[50_000], draws[99_000]].into_iter().zip(expected_ms) {
                let ratio = draw.as_secs_f64() * 1000.0 / expected_ms;
                assert!((0.98..1.02).contains(&ratio), "seed {SEED}: {latency:?} gave {draw:?}, not {expected_ms} ms");
            }
        }
    }
}
