//! `bench sweep`.

use std::time::Duration;

use btrlog_bench::{AppendWorkload, sweep_svg};

use super::Common;
use super::append::{Load, to_json};
use crate::failure::{Failure, Result};
use crate::options::Global;
use crate::units;

#[derive(Debug, clap::Args)]
pub struct Sweep {
    #[command(flatten)]
    load: Load,
    /// The appends a second to offer [default: --steps rates up to the peak, which is measured first]
    #[arg(long, value_name = "R,...", value_delimiter = ',', allow_negative_numbers = true)]
    rates: Vec<f64>,
    /// How many rates to choose
    #[arg(long, value_name = "N", default_value_t = 10, allow_negative_numbers = true, conflicts_with = "rates")]
    steps: usize,
    /// How long to measure at each rate
    #[arg(long, default_value = "1s", allow_hyphen_values = true, value_parser = units::parse_positive_duration)]
    duration: Duration,
    #[command(flatten)]
    common: Common,
}

impl Sweep {
    pub fn run(self, global: &Global) -> Result<()> {
        let workload = self.load.workload(self.duration)?;
        let sweep = btrlog_bench::Sweep { workload, rates: self.rates, steps: self.steps };
        let mut points = Vec::new();
        let mut title = String::new();
        sweep.run::<Failure>(&self.load.content.apply(self.common.setup(global)?), |rate, report| {
            let measured = &report.measurement;
            let [p50, p99] = [0.5, 0.99].map(|quantile| measured.latencies.quantile_us(quantile));
            let done = measured.ops_per_s();
            let shed = measured.shed;
            let mode = report.mode;
            title = self.load.title(mode);
            points.push([done, p50, p99]);
            global.report(
                to_json(&AppendWorkload { rate: Some(rate), ..sweep.workload.clone() }, &report),
                format_args!("{rate:>8} offered in mode {mode}: {done:>8.0} appends/s, p50 {p50:.0} µs, p99 {p99:.0} µs, {shed} shed"),
            )
        })?;
        self.common.plot(|| sweep_svg(&title, &points))
    }
}
