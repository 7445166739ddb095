//! `bench lag`.

use std::io;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use btrlog_bench::kv::{LagReport, LagWorkload};
use btrlog_bench::{bars_svg, figure};
use serde_json::json;

use super::{Common, announce};
use crate::failure::{Result, failed};
use crate::options::Global;
use crate::output::{self, counted};
use crate::units;

#[derive(Debug, clap::Args)]
pub struct Lag {
    /// How many threads of the primary, each with one commit at a time
    #[arg(long, value_name = "N", default_value = "8", allow_negative_numbers = true)]
    threads: usize,
    /// How long to look for the peak, and then to measure at half of it
    #[arg(long, default_value = "5s", allow_hyphen_values = true, value_parser = units::parse_positive_duration)]
    duration: Duration,
    /// Where to make the scratch directories
    #[arg(long, default_value = ".")]
    dir: PathBuf,
    /// The replica's process is this same command, with the name of the log
    #[arg(long, hide = true)]
    replica_of: Option<String>,
    #[command(flatten)]
    common: Common,
}

impl Lag {
    pub fn run(self, global: &Global) -> Result<()> {
        let workload = LagWorkload { threads: self.threads, duration: self.duration, directory: self.dir };
        let setup = self.common.setup(global)?;
        if let Some(name) = &self.replica_of {
            return Ok(workload.follow(&setup, name, io::stdin().lock(), io::stdout())?);
        }
        let program = std::env::current_exe().map_err(failed("this program's own file cannot be found"))?;
        let replica = |name: &str| {
            let mut command = Command::new(program);
            command.args(std::env::args_os().skip(1).filter(|word| word != "--")).arg(format!("--replica-of={name}"));
            command
        };
        let LagReport { mode, peak_per_s, ops_per_s, lags } =
            workload.run(&setup, replica, || announce(self.duration))?;
        let [p50, p99, max] = [0.5, 0.99, 1.0].map(|quantile| lags.quantile_us(quantile));
        let title = format!("{} in mode {mode}", counted(self.threads as u64, "thread"));
        if global.json {
            output::line(json!({
                "mode": mode.to_string(), "threads": self.threads, "peak_per_s": peak_per_s, "ops_per_s": ops_per_s,
                "measured": lags.count(), "p50_us": p50, "p99_us": p99, "max_us": max,
            }))?;
        } else {
            let (count, [p50, p99, max]) = (counted(lags.count(), "commit"), [p50, p99, max].map(figure));
            output::table(&[
                ["peak".into(), format!("{} commits/s, from {title}", figure(peak_per_s))],
                ["load".into(), format!("{} commits/s", figure(ops_per_s))],
                ["lag".into(), format!("p50 {p50} µs, p99 {p99} µs, at most {max} µs, of {count}")],
            ])?;
        }
        let bars = [("p50", p50), ("p99", p99)];
        self.common.plot(|| bars_svg(&format!("A replica's lag at half the peak, {title}"), "Microseconds", &bars))
    }
}
