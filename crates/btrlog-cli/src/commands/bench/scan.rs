//! `bench scan`.

use btrlog_bench::{ScanWorkload, bars_svg};
use serde_json::json;

use super::{Common, RecordSize, SegmentSize, milliseconds};
use crate::failure::Result;
use crate::options::Global;
use crate::output::{self, counted};
use crate::units;

const MIB: f64 = (1 << 20) as f64;

#[derive(Debug, clap::Args)]
pub struct Scan {
    /// The size of the log
    #[arg(long, value_name = "SIZE", default_value = "256MiB", allow_hyphen_values = true)]
    #[arg(value_parser = units::parse_size::<u64>)]
    total: u64,
    #[command(flatten)]
    record: RecordSize,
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
        let workload = ScanWorkload { total_size: self.total, record_size: self.record.size, widths: self.parallel };
        let report = workload.run(&self.segment.apply(self.common.setup(global)?))?;
        let scan = report.scan_bytes_per_s();
        let get = report.get_bytes_per_s();
        let size = units::show_size(report.scan_size);
        let objects = counted(report.objects as u64, "object");
        let title = format!("{size} of {}-byte records in {objects}, in mode {}", self.record.size, report.mode);
        if global.json {
            output::line(json!({
                "mode": report.mode.to_string(), "size": self.record.size, "verified": report.verified, "objects": report.objects,
                "scan_bytes": report.scan_size, "scan_ms": milliseconds(report.scan_time), "scan_bytes_per_s": scan.round(),
                "get_bytes": report.get_size, "get_ms": milliseconds(report.get_time), "get_bytes_per_s": get.round(),
                "get_parallel": report.get_width,
            }))?;
        } else {
            output::table(&[
                ["log".into(), format!("{title}, {} records verified", report.verified)],
                ["scan".into(), format!("{:.0} MiB/s, {:.2} times the plain GETs", scan / MIB, scan / get)],
                ["plain GETs".into(), format!("{:.0} MiB/s, {} at a time", get / MIB, report.get_width)],
            ])?;
        }
        self.common.plot(|| bars_svg(&title, "MiB/s", &[("Cold scan", scan / MIB), ("Plain GETs", get / MIB)]))
    }
}
