//! `bench scan`.

use btrlog_bench::{ColdCosts, Fetched, ScanWorkload, bars_svg};
use serde_json::json;

use super::{Common, Content, SegmentSize, milliseconds};
use crate::failure::Result;
use crate::options::Global;
use crate::output::{self, counted};
use crate::units;

const MIB: f64 = (1 << 20) as f64;

#[derive(Debug, clap::Args)]
pub struct Scan {
    /// The size of the log, before compression
    #[arg(long, value_name = "SIZE", default_value = "256MiB", allow_hyphen_values = true)]
    #[arg(value_parser = units::parse_size::<u64>)]
    total: u64,
    #[command(flatten)]
    content: Content,
    #[command(flatten)]
    segment: SegmentSize,
    /// The numbers of parallel downloads to try; the fastest is the baseline
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "4,16", allow_negative_numbers = true)]
    parallel: Vec<usize>,
    #[command(flatten)]
    common: Common,
}

impl Scan {
    pub fn run(self, global: &Global) -> Result<()> {
        let payload = self.content.payload()?;
        let workload = ScanWorkload { total_size: self.total, payload, widths: self.parallel };
        let report = workload.run(&self.content.apply(self.segment.apply(self.common.setup(global)?)))?;
        let ColdCosts { segment_size, read, seek } = report.cold;
        let records = report.scan_records_per_s();
        let scan = report.scan_bytes_per_s();
        let get = report.get_bytes_per_s();
        let size = units::show_size(report.scan_size);
        let objects = counted(report.objects as u64, "object");
        let title = format!("{size} of {} in {objects}, in mode {}", self.content.title(), report.mode);
        if global.json {
            output::line(json!({
                "mode": report.mode.to_string(), "size": payload.size(), "verified": report.verified, "objects": report.objects,
                "scan_bytes": report.scan_size, "scan_ms": milliseconds(report.scan_time), "scan_bytes_per_s": scan.round(),
                "get_bytes": report.get_size, "get_ms": milliseconds(report.get_time), "get_bytes_per_s": get.round(),
                "get_parallel": report.get_width, "scan_records_per_s": records.round(),
                "payload": payload.to_string(), "compression": report.compression.to_string(), "zstd_bytes": report.zstd_size,
                "read_segment_bytes": segment_size, "read_bytes": read.size, "read_requests": read.requests,
                "seek_bytes": seek.size, "seek_requests": seek.requests,
            }))?;
        } else {
            let stored = report.get_size as f64;
            let ratio = report.scan_size as f64 / stored;
            let mut kept = format!("{}, a compression ratio of {ratio:.2}", units::show_size(report.get_size));
            if let Some(size) = report.zstd_size {
                kept += &format!("; {:.2} times what zstd -3 makes of the text", stored / size as f64);
            }
            let cost = |it: Fetched| format!("{} in {}", units::show_size(it.size), counted(it.requests, "request"));
            output::table(&[
                ["log".into(), format!("{title}, {} records verified", report.verified)],
                ["in the store".into(), kept],
                [
                    "scan".into(),
                    format!("{records:.0} records/s, {:.0} MiB/s, {:.2} times the plain GETs", scan / MIB, scan / get),
                ],
                ["plain GETs".into(), format!("{:.0} MiB/s, {} at a time", get / MIB, report.get_width)],
                [
                    "one cold record".into(),
                    format!("{}, from a segment of {}", cost(read), units::show_size(segment_size)),
                ],
                ["one cold seek".into(), cost(seek)],
            ])?;
        }
        self.common.plot(|| bars_svg(&title, "MiB/s", &[("Cold scan", scan / MIB), ("Plain GETs", get / MIB)]))
    }
}
