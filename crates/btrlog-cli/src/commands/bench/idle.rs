//! `bench idle`.

use std::time::Duration;

use btrlog_bench::{IdleWorkload, bars_svg};
use serde_json::json;

use super::{Common, announce, checked_row, milliseconds};
use crate::failure::Result;
use crate::options::Global;
use crate::output::{self, counted};
use crate::units;

#[derive(Debug, clap::Args)]
pub struct Idle {
    /// How many logs to hold open, with one record each
    #[arg(long, value_name = "N", default_value_t = 1000, allow_negative_numbers = true)]
    logs: usize,
    /// How long to hold them
    #[arg(long, default_value = "10s", allow_hyphen_values = true, value_parser = units::parse_positive_duration)]
    duration: Duration,
    /// Give each writer a lease of this length [default: none]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, value_parser = units::parse_positive_duration)]
    lease: Option<Duration>,
    #[command(flatten)]
    common: Common,
}

impl Idle {
    pub fn run(self, global: &Global) -> Result<()> {
        let workload = IdleWorkload { logs: self.logs, duration: self.duration, lease: self.lease };
        let report = workload.run(&self.common.setup(global)?, || announce(self.duration))?;
        let opening = milliseconds(report.opening);
        let removal = milliseconds(report.removal);
        let title = format!("{} in mode {}", counted(self.logs as u64, "log"), report.mode);
        if global.json {
            output::line(json!({
                "mode": report.mode.to_string(), "logs": self.logs, "open_ms": opening, "remove_ms": removal,
                "acked": report.acked, "verified": report.verified, "leases_held": report.leases_held,
            }))?;
        } else {
            let mut rows = vec![
                ["opening".into(), format!("{opening:.0} ms to create, open and write {title}")],
                ["removal".into(), format!("{removal:.0} ms to close, read and delete them")],
                checked_row(report.acked, report.verified),
            ];
            rows.extend(report.leases_held.map(|held| ["leases".into(), format!("{held} held at the end")]));
            output::table(&rows)?;
        }
        let bars = [("Create, open and write", opening), ("Close, read and delete", removal)];
        self.common.plot(|| bars_svg(&title, "Milliseconds", &bars))
    }
}
