//! What users choose for a log.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::manifest::is_default;

use crate::limits::{PUTS_IN_FLIGHT_MAX, PUTS_PER_SECOND_MAX, REPLICAS_MAX, SEGMENT_SIZES, SHARDS_MAX};
use crate::{ErrorKind, Result, Time};

/// How a log's records become durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Quorum,
    Bucket,
    Chain,
}

/// How segments are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Compression {
    None,
    #[default]
    Zstd,
}

/// A segment is trimmed once either limit says so.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Retention {
    /// In seconds.
    pub age: Option<u64>,
    /// The newest segments of this many bytes stay.
    pub size: Option<u64>,
}

impl Retention {
    pub const ALL: Retention = Retention { age: None, size: None };

    pub fn keeps_all(self) -> bool {
        self == Retention::ALL
    }

    pub fn age(self) -> Option<Duration> {
        self.age.map(Duration::from_secs)
    }

    /// A record without a time may be of any age. One that its writer has dated back is only as old as its place in the store.
    pub fn is_too_old(self, time: Time, written_at: Time, now: Time) -> bool {
        time != Time::NONE && self.age().is_some_and(|age| now.since(time.max(written_at)) > age)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LogSettings {
    pub mode: Mode,
    /// Without a quorum, an epoch is opened in mode `bucket`.
    pub falls_back: bool,
    pub replicas: usize,
    pub write_quorum: usize,
    pub segment_size: u64,
    pub puts_in_flight: usize,
    pub puts_per_second: u32,
    /// With more than one, the log has no records of its own.
    pub shards: usize,
    #[serde(default, skip_serializing_if = "is_default")]
    pub compression: Compression,
    #[serde(default, skip_serializing_if = "is_default")]
    pub retention: Retention,
}

impl LogSettings {
    pub const DEFAULT: LogSettings = LogSettings {
        mode: Mode::Quorum,
        falls_back: false,
        replicas: 3,
        write_quorum: 2,
        segment_size: 16 << 20,
        puts_in_flight: 4,
        puts_per_second: 200,
        shards: 1,
        compression: Compression::Zstd,
        retention: Retention::ALL,
    };

    pub fn check(&self) -> Result<()> {
        let LogSettings { replicas, write_quorum, segment_size, puts_in_flight, puts_per_second, shards, .. } = *self;
        let problem = if !(1..=REPLICAS_MAX).contains(&replicas) {
            format!("{replicas} replicas are not possible: choose 1 to {REPLICAS_MAX}")
        } else if !(1..=replicas).contains(&write_quorum) {
            format!("a write quorum of {write_quorum} is not possible with {replicas} replicas: choose 1 to {replicas}")
        } else if !SEGMENT_SIZES.contains(&segment_size) {
            let least = SEGMENT_SIZES.start() >> 10;
            let most = SEGMENT_SIZES.end() >> 20;
            format!("a segment size of {segment_size} bytes is not possible: choose {least} KiB to {most} MiB")
        } else if !(1..=PUTS_IN_FLIGHT_MAX).contains(&puts_in_flight) {
            format!("{puts_in_flight} PUTs in flight are not possible: choose 1 to {PUTS_IN_FLIGHT_MAX}")
        } else if !(1..=PUTS_PER_SECOND_MAX).contains(&puts_per_second) {
            format!("a cap of {puts_per_second} PUTs a second is not possible: choose 1 to {PUTS_PER_SECOND_MAX}")
        } else if !(1..=SHARDS_MAX).contains(&shards) {
            format!("{shards} shards are not possible: choose 1 to {SHARDS_MAX}")
        } else if self.retention.age == Some(0) {
            "a retention of less than a second is not possible: choose 1s or more, or none to keep all".into()
        } else if self.retention.size == Some(0) {
            "a retention of 0 bytes would trim every record: choose more, or none to keep all".into()
        } else if self.mode == Mode::Chain && self.falls_back {
            "mode chain uses no nodes, so it has nothing to fall back from: leave the fallback out".into()
        } else {
            return Ok(());
        };
        Err(ErrorKind::Invalid.because(problem))
    }

    /// How many nodes must be registered for the log to be written.
    pub fn nodes_needed(&self) -> usize {
        if self.mode == Mode::Quorum && !self.falls_back { self.write_quorum } else { 0 }
    }
}

impl Default for LogSettings {
    fn default() -> Self {
        LogSettings::DEFAULT
    }
}

/// The settings that a user has named.
#[derive(Clone, Copy, Debug, Default)]
pub struct Choices {
    pub mode: Option<Mode>,
    pub falls_back: Option<bool>,
    pub replicas: Option<usize>,
    pub write_quorum: Option<usize>,
    pub segment_size: Option<u64>,
    pub puts_in_flight: Option<usize>,
    pub puts_per_second: Option<u32>,
    pub shards: Option<usize>,
    pub compression: Option<Compression>,
    pub retain_age: Option<Option<u64>>,
    pub retain_size: Option<Option<u64>>,
}

impl Choices {
    pub fn over(&self, base: LogSettings) -> LogSettings {
        let majority = self.replicas.map(|replicas| replicas / 2 + 1);
        LogSettings {
            mode: self.mode.unwrap_or(base.mode),
            falls_back: self.falls_back.unwrap_or(base.falls_back),
            replicas: self.replicas.unwrap_or(base.replicas),
            write_quorum: self.write_quorum.or(majority).unwrap_or(base.write_quorum),
            segment_size: self.segment_size.unwrap_or(base.segment_size),
            puts_in_flight: self.puts_in_flight.unwrap_or(base.puts_in_flight),
            puts_per_second: self.puts_per_second.unwrap_or(base.puts_per_second),
            shards: self.shards.unwrap_or(base.shards),
            compression: self.compression.unwrap_or(base.compression),
            retention: Retention {
                age: self.retain_age.unwrap_or(base.retention.age),
                size: self.retain_size.unwrap_or(base.retention.size),
            },
        }
    }
}
