//! The results of a run, which can be saved and loaded again.

use std::path::Path;
use std::time::Duration;

use btrlog::ErrorKind;
use serde::{Deserialize, Serialize};

use super::Phase;
use crate::{Error, Latencies, Result, require};

/// The most runs that can be compared at once.
pub const RUNS_MAX: usize = 8;
const LABEL_LENGTH_MAX: usize = 100;
const FIGURE_MAX: f64 = 1e15;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    pub name: String,
    pub ops_per_s: f64,
    pub bytes_per_s: Option<f64>,
    pub p50_us: f64,
    pub p99_us: f64,
    /// The length of the measuring window.
    pub seconds: f64,
    /// The window ended at the limit on requests or bytes.
    pub cut_short: bool,
    /// The acknowledged writes, with those of the warm-up.
    pub acked: u64,
    pub verified: u64,
    pub orphans: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    pub label: String,
    pub warm_up_s: f64,
    pub duration_s: f64,
    pub rate: f64,
    pub phases: Vec<Row>,
}

/// One row's figure, divided by another's.
#[derive(Clone, Copy, Debug)]
pub struct Ratio {
    pub title: &'static str,
    rows: [&'static str; 2],
    figure: fn(&Row) -> f64,
}

impl Ratio {
    pub const ALL: [Ratio; 4] = [
        Ratio { title: "chain-1 / cas, ops/s", rows: ["chain-1", "cas"], figure: |row| row.ops_per_s },
        Ratio { title: "chain-64 / chain-1, ops/s", rows: ["chain-64", "chain-1"], figure: |row| row.ops_per_s },
        Ratio { title: "bucket-16 / chain-1, ops/s", rows: ["bucket-16", "chain-1"], figure: |row| row.ops_per_s },
        Ratio { title: "open-bucket / open-chain, p50", rows: ["open-bucket", "open-chain"], figure: |row| row.p50_us },
    ];

    /// `None` unless the run has both rows.
    pub fn of(&self, run: &Run) -> Option<f64> {
        let [above, below] = self.rows.map(|name| run.row(name).map(self.figure));
        Some(above? / below?).filter(|ratio| ratio.is_finite())
    }
}

impl Row {
    pub(super) fn new(name: &str, operations: u64, elapsed: Duration, latencies: &Latencies) -> Row {
        let round = |number: f64| (number * 1000.0).round() / 1000.0;
        Row {
            name: name.into(),
            ops_per_s: round(operations as f64 / elapsed.as_secs_f64()),
            bytes_per_s: None,
            p50_us: latencies.quantile_us(0.5),
            p99_us: latencies.quantile_us(0.99),
            seconds: round(elapsed.as_secs_f64()),
            cut_short: false,
            acked: 0,
            verified: 0,
            orphans: 0,
        }
    }
}

pub fn check_label(label: &str) -> Result<()> {
    // XML has no way to write the last two.
    let is_fit = !label.contains(|it: char| it.is_control() || it == '\u{fffe}' || it == '\u{ffff}');
    require(
        is_fit && (1..=LABEL_LENGTH_MAX).contains(&label.chars().count()),
        format!("a label must have 1 to {LABEL_LENGTH_MAX} characters, and no control character"),
    )
}

impl Run {
    pub fn row(&self, name: &str) -> Option<&Row> {
        self.phases.iter().find(|row| row.name == name)
    }

    /// The names of the rows that any of the runs has, in their usual order.
    pub fn row_names(runs: &[Run]) -> Vec<&'static str> {
        let all = Phase::choose(&[]).unwrap_or_default().into_iter().flat_map(|phase| phase.row_names());
        all.filter(|name| runs.iter().any(|run| run.row(name).is_some())).collect()
    }

    pub fn load(path: &Path) -> Result<Run> {
        Run::read(path).map_err(|cause| {
            let message = format!("{} is not a saved run: {cause}; make one with --save FILE", path.display());
            Error::new(ErrorKind::Invalid, message)
        })
    }

    fn read(path: &Path) -> Result<Run, Box<dyn std::error::Error>> {
        let run: Run = serde_json::from_str(&btrlog_io::read_text(path)?)?;
        check_label(&run.label)?;
        let known = Run::row_names(std::slice::from_ref(&run)).len();
        require(known > 0 && known == run.phases.len(), "it has no phases, one twice, or one that this btrlog lacks")?;
        let figures = run.phases.iter().flat_map(|row| [row.ops_per_s, row.p50_us, row.p99_us]);
        let mut figures = figures.chain([run.warm_up_s, run.duration_s, run.rate]);
        require(figures.all(|figure| (0.0..=FIGURE_MAX).contains(&figure)), "a figure is negative or too large")?;
        Ok(run)
    }
}
