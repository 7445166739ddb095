//! The settings of a log, as flags.

use std::time::Duration;

use btrlog::{Compression, LogOptions, Mode};
use clap::Args;

use crate::units::{self, Bound};

/// What `create` and `set` take.
#[derive(Debug, Default, PartialEq, Args)]
pub struct Settings {
    #[command(flatten)]
    pub durability: Durability,
    /// What to do without a quorum: go on in mode `bucket`, or `none` [default: none]
    #[arg(long, value_name = "MODE", value_parser = parse_fallback)]
    fallback: Option<Fallback>,
    /// How many bytes of records go into one object in the store, before compression [default: 16MiB]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, value_parser = units::parse_size::<u64>)]
    segment_size: Option<u64>,
    /// How new segments are stored: zstd or none [default: zstd]
    #[arg(long, value_name = "CODEC", value_parser = parse_compression)]
    compression: Option<Compression>,
    /// Trim segments whose records are all older than this, such as 7d, or `none` [default: none]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    #[arg(value_parser = |text: &str| units::parse_bound(text, units::parse_age))]
    retain_age: Option<Bound<Duration>>,
    /// Trim the oldest segments while the others take this much in the store, or `none` [default: none]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    #[arg(value_parser = |text: &str| units::parse_bound(text, parse_retained_size))]
    retain_size: Option<Bound<u64>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Fallback(Option<Mode>);

impl Settings {
    pub fn log_options(&self) -> LogOptions {
        let options =
            self.fallback.map(|it| it.0).into_iter().fold(self.durability.log_options(), LogOptions::fallback);
        let options = self.compression.into_iter().fold(options, LogOptions::compression);
        let options = self.retain_age.map(|it| it.0).into_iter().fold(options, LogOptions::retain_age);
        let options = self.retain_size.map(|it| it.0).into_iter().fold(options, LogOptions::retain_size);
        self.segment_size.into_iter().fold(options, LogOptions::segment_size)
    }
}

/// Whoever writes `100` hardly means bytes, and would lose nearly all records.
fn parse_retained_size(text: &str) -> Result<u64, String> {
    match text.trim().parse::<u64>() {
        Ok(count @ 1..1024) => Err(format!("it needs a unit, as in {count}MiB or {count}GiB")),
        _ => units::parse_size(text),
    }
}

fn parse_compression(text: &str) -> Result<Compression, &'static str> {
    let codecs = [Compression::Zstd, Compression::None];
    codecs.into_iter().find(|codec| text.eq_ignore_ascii_case(&codec.to_string())).ok_or("choose zstd or none")
}

fn parse_fallback(text: &str) -> Result<Fallback, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "bucket" => Ok(Fallback(Some(Mode::Bucket))),
        "none" => Ok(Fallback(None)),
        _ => Err("choose bucket or none"),
    }
}

/// What `create` and the benchmarks share.
#[derive(Debug, Default, PartialEq, Args)]
pub struct Durability {
    /// How records become durable: quorum, bucket or chain [default: quorum if the store has a node, else bucket]
    #[arg(long, value_parser = parse_mode)]
    pub mode: Option<Mode>,
    /// How many nodes get each record [default: 3]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub replicas: Option<usize>,
    /// How many of them must have synced it [default: a majority]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    write_quorum: Option<usize>,
    /// In mode bucket, how many commits may be on their way at once [default: 4]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    puts_in_flight: Option<usize>,
    /// In mode bucket, the most commits in a second [default: 200]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    puts_per_second: Option<u32>,
}

impl Durability {
    pub fn log_options(&self) -> LogOptions {
        let options = self.mode.into_iter().fold(LogOptions::default(), LogOptions::mode);
        let options = self.replicas.into_iter().fold(options, LogOptions::replicas);
        let options = self.write_quorum.into_iter().fold(options, LogOptions::write_quorum);
        let options = self.puts_in_flight.into_iter().fold(options, LogOptions::puts_in_flight);
        self.puts_per_second.into_iter().fold(options, LogOptions::puts_per_second)
    }
}

fn parse_mode(text: &str) -> Result<Mode, &'static str> {
    let modes = [Mode::Quorum, Mode::Bucket, Mode::Chain];
    modes.into_iter().find(|mode| text.eq_ignore_ascii_case(&mode.to_string())).ok_or("choose quorum, bucket or chain")
}
