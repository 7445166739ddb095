//! `bench takeover`.

use std::path::PathBuf;

use btrlog_bench::{TakeoverWorkload, bars_svg};
use serde_json::json;

use super::{Common, RecordSize, SegmentSize, checked_row, milliseconds};
use crate::failure::Result;
use crate::options::Global;
use crate::{output, units};

#[derive(Debug, clap::Args)]
pub struct Takeover {
    /// Where to write the file for comparison, best on the store's disk
    #[arg(long, default_value = ".")]
    dir: PathBuf,
    #[command(flatten)]
    record: RecordSize,
    #[command(flatten)]
    segment: SegmentSize,
    #[command(flatten)]
    common: Common,
}

impl Takeover {
    pub fn run(self, global: &Global) -> Result<()> {
        let (segment_size, record_size) = (self.segment.segment_size, self.record.size);
        let workload = TakeoverWorkload { segment_size, record_size, directory: self.dir };
        let report = workload.run(&self.segment.apply(self.common.setup(global)?))?;
        let takeover = milliseconds(report.takeover_time);
        let file = milliseconds(report.file_time);
        let tail = units::show_size(report.tail_size);
        let mode = report.mode;
        let title = format!("a tail of {tail} in {record_size}-byte records, in mode {mode}");
        if global.json {
            output::line(json!({
                "mode": mode.to_string(),
                "size": record_size, "tail_bytes": report.tail_size, "takeover_ms": takeover, "file_ms": file,
                "acked": report.acked, "verified": report.verified,
            }))?;
        } else {
            output::table(&[
                ["takeover".into(), format!("{takeover:.1} ms, with {title}")],
                ["one file".into(), format!("{file:.1} ms to write and sync as many bytes")],
                checked_row(report.acked, report.verified),
            ])?;
        }
        let bars = [("Takeover", takeover), ("One synced file", file)];
        self.common.plot(|| bars_svg(&format!("With {title}"), "Milliseconds", &bars))
    }
}
