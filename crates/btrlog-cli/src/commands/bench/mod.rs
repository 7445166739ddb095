//! `bench`.

mod append;
mod idle;
mod lag;
mod plot;
mod scan;
mod sweep;
mod takeover;
mod write_amp;
mod ycsb;

use std::path::PathBuf;
use std::time::Duration;

use btrlog::{ClientOptions, Compression, ErrorKind};
use btrlog_bench::{Payload, Setup};
use serde_json::{Value, json};

use crate::dev_directory::DevDirectory;
use crate::failure::{Failure, Result, failed};
use crate::log_options::Durability;
use crate::options::{Global, Zone};
use crate::{output, signals, units};

#[derive(Debug, clap::Subcommand)]
pub enum Bench {
    /// Measure commit latency and throughput, on logs that are checked and deleted afterwards
    Append(append::Append),
    /// Measure commit latency at a series of rates
    Sweep(sweep::Sweep),
    /// Measure a cold scan beside plain downloads of the same objects, their size, and what one record costs
    Scan(scan::Scan),
    /// Measure a takeover with a full tail, beside writing that tail to a file
    Takeover(takeover::Takeover),
    /// Hold logs open and idle, so that their cost to the nodes can be observed
    Idle(idle::Idle),
    /// Measure the key-value engine's write amplification and space, under uniform overwrites
    WriteAmp(write_amp::WriteAmp),
    /// Measure the key-value engine with YCSB's workloads, on each kind of redo log
    Ycsb(ycsb::Ycsb),
    /// Measure how soon a key-value replica in another process can read a commit, at half the primary's peak
    Lag(lag::Lag),
    #[command(hide = true)]
    Plot(plot::PlotChart),
}

impl Bench {
    pub fn run(self, global: &Global) -> Result<()> {
        match self {
            Bench::Append(append) => append.run(global),
            Bench::Sweep(sweep) => sweep.run(global),
            Bench::Scan(scan) => scan.run(global),
            Bench::Takeover(takeover) => takeover.run(global),
            Bench::Idle(idle) => idle.run(global),
            Bench::WriteAmp(write_amp) => write_amp.run(global),
            Bench::Ycsb(ycsb) => ycsb.run(global),
            Bench::Lag(lag) => lag.run(global),
            Bench::Plot(plot) => plot.run(),
        }
    }
}

/// The options of every benchmark that uses a log.
#[derive(Debug, clap::Args)]
struct Common {
    /// The largest UDP payload to send [default: 8952, or less to fit the path]
    #[arg(long, value_name = "BYTES", allow_hyphen_values = true, value_parser = units::parse_size::<usize>)]
    max_datagram: Option<usize>,
    #[command(flatten)]
    plot: Plot,
    #[command(flatten)]
    durability: Durability,
    #[command(flatten)]
    zone: Zone,
}

#[derive(Debug, clap::Args)]
struct Plot {
    /// Draw the result
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
}

#[derive(Debug, clap::Args)]
struct RecordSize {
    /// The size of a record
    #[arg(long, default_value = "128", allow_hyphen_values = true, value_parser = units::parse_size::<usize>)]
    size: usize,
}

/// What the records hold, and how they are stored.
#[derive(Debug, clap::Args)]
struct Content {
    #[command(flatten)]
    record: RecordSize,
    /// What the records hold
    #[arg(long, value_name = "KIND", value_enum, ignore_case = true, default_value_t = PayloadKind::Random)]
    payload: PayloadKind,
    /// How the log's segments are stored
    #[arg(long, value_name = "CODEC", value_enum, ignore_case = true, default_value_t = Codec::Zstd)]
    compression: Codec,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum PayloadKind {
    /// Bytes that do not compress
    Random,
    /// Rows of a ledger, of 128 bytes on average
    Json,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Codec {
    Zstd,
    None,
}

impl Content {
    fn payload(&self) -> Result<Payload> {
        match self.payload {
            PayloadKind::Random => Ok(Payload::Random(self.record.size)),
            PayloadKind::Json if self.record.size == Payload::Json.size() => Ok(Payload::Json),
            PayloadKind::Json => {
                Err(Failure::new(ErrorKind::Invalid, "JSON rows have 128 bytes on average: leave --size out"))
            }
        }
    }

    fn apply(&self, setup: Setup) -> Setup {
        let compression = match self.compression {
            Codec::Zstd => Compression::Zstd,
            Codec::None => Compression::None,
        };
        Setup { log_options: setup.log_options.compression(compression), ..setup }
    }

    fn title(&self) -> String {
        match self.payload {
            PayloadKind::Random => format!("{}-byte records", self.record.size),
            PayloadKind::Json => "JSON rows".into(),
        }
    }
}

#[derive(Debug, clap::Args)]
struct SegmentSize {
    /// The size of the log's segments
    #[arg(long, value_name = "SIZE", default_value = "16MiB", allow_hyphen_values = true)]
    #[arg(value_parser = units::parse_size::<u64>)]
    segment_size: u64,
}

impl SegmentSize {
    fn apply(&self, setup: Setup) -> Setup {
        Setup { log_options: setup.log_options.segment_size(self.segment_size), ..setup }
    }
}

impl Common {
    fn setup(&self, global: &Global) -> Result<Setup> {
        // Nodes that are about to register must not leave it to measure another mode.
        if self.durability.mode.is_none() {
            DevDirectory::of(&global.store)?.await_start();
        }
        let options = self.zone.apply(global.client_options());
        Ok(Setup {
            store: global.store.clone(),
            client_options: self.max_datagram.into_iter().fold(options, ClientOptions::datagram_size_max),
            log_options: self.durability.log_options(),
            timeout: global.timeout,
            stop: signals::stop_flag()?,
        })
    }

    fn plot(&self, draw: impl FnOnce() -> btrlog_bench::Result<String>) -> Result<()> {
        self.plot.save(draw)
    }
}

impl Plot {
    fn save(&self, draw: impl FnOnce() -> btrlog_bench::Result<String>) -> Result<()> {
        let Some(path) = &self.plot else { return Ok(()) };
        std::fs::write(path, draw()?).map_err(failed(format!("the plot cannot be written to {}", path.display())))
    }
}

/// Scripts wait for this line.
fn announce(duration: Duration) {
    output::note(format!("measuring for {duration:?}"));
}

/// Makes one object with the fields of both.
fn with_fields(mut object: Value, more: impl serde::Serialize) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, json!(more)) {
        fields.extend(more);
    }
    object
}

fn milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}

fn checked_row(acked: u64, verified: u64) -> [String; 2] {
    ["records".into(), format!("{acked} acknowledged, {verified} verified")]
}
