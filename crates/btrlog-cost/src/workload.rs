//! What is to be priced.

use std::time::Duration;

use btrlog_proto::format::record::OVERHEAD;
use btrlog_proto::limits::{PUTS_IN_FLIGHT_MAX, PUTS_PER_SECOND_MAX, RECORD_SIZE_MAX, REPLICAS_MAX, SEGMENT_SIZES};

use crate::{MONTH_S, Result, require};

const RATE_MAX: f64 = 1e10;
const COMPRESSION_RATIO_MAX: f64 = 1000.0;
const COUNT_MAX: u32 = 100_000_000;

/// A steady load, spread evenly over the logs, whose records arrive at random.
#[derive(Clone, Debug)]
pub struct Workload {
    /// Appends a second, for all logs together.
    pub rate: f64,
    pub record_size: usize,
    pub logs: u32,
    pub retention: Duration,
    /// How many followers each log has.
    pub followers: u32,
    pub poll_interval: Duration,
    pub replicas: u32,
    pub segment_size: u64,
    /// How many times smaller the records are in a segment, with their headers. Nothing else is compressed.
    pub compression_ratio: f64,
    pub puts_in_flight: u32,
    pub puts_per_second: u32,
    /// How many records the database gathers into one write to a volume.
    pub volume_batch: u32,
}

impl Workload {
    pub(crate) fn check(&self) -> Result<()> {
        let within = |option: &str, value: u32, least: u32, most: u32| {
            require((least..=most).contains(&value), format!("{option} must be from {least} to {most}"))
        };
        require((1.0 / MONTH_S..=RATE_MAX).contains(&self.rate), "--rate must be from 1/month to 10 billion a second")?;
        require(self.record_size <= RECORD_SIZE_MAX, "a record has at most 8 MiB: lower --size")?;
        require(SEGMENT_SIZES.contains(&self.segment_size), "--segment-size must be from 1 KiB to 256 MiB")?;
        require(self.poll_interval >= Duration::from_millis(1), "--poll-interval must be at least 1ms")?;
        require(
            (1.0..=COMPRESSION_RATIO_MAX).contains(&self.compression_ratio),
            "--compression-ratio must be from 1 to 1000: give 4 if segments take a quarter of their records' size",
        )?;
        within("--logs", self.logs, 1, COUNT_MAX)?;
        within("--followers", self.followers, 0, COUNT_MAX)?;
        within("--replicas", self.replicas, 1, REPLICAS_MAX as u32)?;
        within("--puts-in-flight", self.puts_in_flight, 1, PUTS_IN_FLIGHT_MAX as u32)?;
        within("--puts-per-second", self.puts_per_second, 1, PUTS_PER_SECOND_MAX)?;
        within("--volume-batch", self.volume_batch, 1, COUNT_MAX)
    }

    pub(crate) fn log_rate(&self) -> f64 {
        self.rate / f64::from(self.logs)
    }

    pub(crate) fn stored_record_size(&self) -> f64 {
        (self.record_size + OVERHEAD) as f64
    }

    /// The bytes a second that one log takes, with the records' headers.
    pub(crate) fn log_bytes_per_s(&self) -> f64 {
        self.log_rate() * self.stored_record_size()
    }

    /// The same once they are in segments.
    pub(crate) fn segment_bytes_per_s(&self) -> f64 {
        self.log_bytes_per_s() / self.compression_ratio
    }

    /// What one copy of all records weighs, without headers.
    pub(crate) fn payload_bytes_per_month(&self) -> f64 {
        self.rate * self.record_size as f64 * MONTH_S
    }
}
