//! `bench plot`, with which `bench/run` draws its figures. It is hidden, and no part of the stable interface.

use std::path::PathBuf;

use btrlog::ErrorKind;
use btrlog_bench::LineChart;

use crate::failure::{Failure, Result};
use crate::output;

/// Print a line chart as SVG
#[derive(Debug, clap::Args)]
pub struct PlotChart {
    /// The chart's title, axes and series, as JSON
    #[arg(value_name = "FILE")]
    chart: PathBuf,
}

impl PlotChart {
    pub fn run(self) -> Result<()> {
        let chart = btrlog_io::read_text(&self.chart).and_then(|json| Ok(serde_json::from_str::<LineChart>(&json)?));
        let invalid =
            |error| Failure::new(ErrorKind::Invalid, format!("{} is no chart: {error}", self.chart.display()));
        output::write(chart.map_err(invalid)?.svg()?.as_bytes()).map(drop)
    }
}
