//! `store bench`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use btrlog::ErrorKind;
use btrlog_bench::figure;
use btrlog_bench::store::{Observer, Phase, RUNS_MAX, Row, Run, StoreBench, check_label, runs_svg};
use btrlog_cost::Usage;
use serde_json::{Value, json};

use super::tables;
use crate::failure::{Failure, Result, failed};
use crate::options::{Global, Pricing};
use crate::output::{self, counted};
use crate::{signals, units};

#[derive(Debug, clap::Args)]
pub struct Bench {
    /// Which to run: write, read, cas, chain, bucket, open, follow, or one row such as chain-64 [default: all]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    phases: Vec<String>,
    /// How long each phase runs before it is measured
    #[arg(long, value_name = "DURATION", default_value = "2s", allow_hyphen_values = true)]
    #[arg(value_parser = units::parse_duration)]
    warm_up: Duration,
    /// How long each phase is measured
    #[arg(long, default_value = "10s", allow_hyphen_values = true, value_parser = units::parse_positive_duration)]
    duration: Duration,
    /// The records a second in the open loops
    #[arg(long, value_name = "R", default_value = "100", allow_hyphen_values = true, value_parser = units::parse_rate)]
    rate: f64,
    /// A phase's load ends early after this many PUTs, or as many GETs
    #[arg(long, value_name = "N", default_value_t = 100_000, allow_negative_numbers = true)]
    max_requests: u64,
    /// A phase's load ends early after this many bytes
    #[arg(long, value_name = "SIZE", default_value = "1GiB", allow_hyphen_values = true)]
    #[arg(value_parser = units::parse_size::<u64>)]
    max_bytes: u64,
    #[command(flatten)]
    pricing: Pricing,
    /// Print the most that it would send, and what that costs, and stop
    #[arg(long, conflicts_with_all = ["save", "plot"])]
    dry_run: bool,
    /// The run's name in tables and plots [default: the store's URL]
    #[arg(long, value_name = "TEXT")]
    label: Option<String>,
    /// Write the results as JSON, for --compare
    #[arg(long, value_name = "FILE.json")]
    save: Option<PathBuf>,
    /// Draw the results
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Run nothing, and show these saved runs side by side
    #[arg(long, value_name = "FILE.json", num_args = 1..=RUNS_MAX, action = clap::ArgAction::Set)]
    #[arg(conflicts_with_all = ["phases", "warm_up", "duration", "rate", "max_requests", "max_bytes"])]
    #[arg(conflicts_with_all = ["provider", "prices", "dry_run", "label", "save"])]
    compare: Vec<PathBuf>,
}

impl Bench {
    pub fn run(self, global: &Global) -> Result<()> {
        // This must fail now, and not only after a run that has cost minutes and money.
        self.save.iter().chain(&self.plot).try_for_each(|path| check_writable(path))?;
        if self.compare.is_empty() {
            return self.measure(global);
        }
        let runs = self.compare.iter().map(|path| Run::load(path)).collect::<Result<Vec<_>, _>>()?;
        match global.json {
            true => runs.iter().try_for_each(|run| output::line(json!(run)))?,
            false => tables::compare(&runs)?,
        }
        self.plot(&runs)
    }

    fn measure(&self, global: &Global) -> Result<()> {
        self.label.as_deref().map_or(Ok(()), check_label)?;
        let label = self.label.clone().unwrap_or_else(|| label_of(&global.store));
        let bench = StoreBench {
            store: global.store.clone(),
            phases: Phase::choose(&self.phases)?,
            warm_up: self.warm_up,
            duration: self.duration,
            rate: self.rate,
            requests_max: self.max_requests,
            size_max: self.max_bytes,
            timeout: global.timeout,
            stop: signals::stop_flag()?,
        };
        let prices = self.pricing.load()?;
        let provider = &self.pricing.provider;
        let store_prices = prices.store(provider)?;
        let bill = |usage: Usage| Bill { usage, dollars: usage.cost(&prices, store_prices) };
        let bound = bill(bench.bound()?);
        let phases = counted(bench.phases.len() as u64, "phase");
        let plan = format!(
            "{phases} of {:?} after a warm-up of {:?}. At most {}, by the prices of {provider} on {}.",
            self.duration,
            self.warm_up,
            bound.to_text(),
            prices.date()
        );
        if self.dry_run {
            return global.report(json!({"bound": bound.to_json()}), plan);
        }
        output::note(plan);

        let outcome = bench.run(&Printer { first: (!global.json).then(|| bench.phases[0].name) });
        output::progress("");
        let (phases, sent) = outcome.map(|(phases, sent)| (phases, bill(sent)))?;
        let warm_up_s = self.warm_up.as_secs_f64();
        let duration_s = self.duration.as_secs_f64();
        let run = Run { label, warm_up_s, duration_s, rate: self.rate, phases };
        let mut json = json!(run);
        json["bound"] = bound.to_json();
        json["sent"] = sent.to_json();
        if global.json {
            output::line(&json)?;
        } else {
            tables::conclude(&run)?;
            output::line(format!("It took {}.", sent.to_text()))?;
        }
        self.save.iter().try_for_each(|path| write(path, format!("{json}\n")))?;
        self.plot(std::slice::from_ref(&run))?;
        let Some(row) = run.phases.iter().find(|row| row.orphans > 0) else { return Ok(()) };
        let name = &row.name;
        let orphans = counted(row.orphans, "orphan");
        let message = format!("phase {name} left {orphans}; try the store with `btrlog store check`");
        Err(Failure::new(ErrorKind::Other, message))
    }

    fn plot(&self, runs: &[Run]) -> Result<()> {
        self.plot.iter().try_for_each(|path| write(path, runs_svg(runs)?))
    }
}

/// The end of a long URL says the most.
fn label_of(store: &str) -> String {
    let characters: Vec<char> = store.escape_debug().collect();
    characters[characters.len().saturating_sub(80)..].iter().collect()
}

fn check_writable(path: &Path) -> Result<()> {
    let checked = match path.exists() {
        true => std::fs::File::options().append(true).open(path).map(drop),
        false => std::fs::File::create_new(path).and_then(|_| std::fs::remove_file(path)),
    };
    let message = |error| format!("{} cannot be written: {error}; give another path", path.display());
    checked.map_err(|error| Failure::new(ErrorKind::Invalid, message(error)))
}

fn write(path: &Path, text: String) -> Result<()> {
    std::fs::write(path, text).map_err(failed(format!("{} cannot be written", path.display())))
}

struct Bill {
    usage: Usage,
    dollars: f64,
}

impl Bill {
    fn to_text(&self) -> String {
        let Usage { puts, gets, bytes_put, bytes_got } = self.usage;
        let up = units::show_size(bytes_put as u64);
        let down = units::show_size(bytes_got as u64);
        format!("{puts:.0} PUTs and LISTs, {gets:.0} GETs, {up} up and {down} down: ${}", figure(self.dollars))
    }

    fn to_json(&self) -> Value {
        let Usage { puts, gets, bytes_put, bytes_got } = self.usage;
        json!({
            "puts": puts as u64, "gets": gets as u64, "bytes_up": bytes_put as u64, "bytes_down": bytes_got as u64,
            "dollars": (self.dollars * 1e6).round() / 1e6,
        })
    }
}

/// Prints each row as it comes, so that a failure does not take the earlier ones with it.
struct Printer {
    /// The name of the first row, if there is to be a table.
    first: Option<&'static str>,
}

impl Observer for Printer {
    fn progress(&self, text: &str) {
        output::progress(text);
    }

    fn measured(&self, row: &Row) {
        output::progress("");
        // A stdout that cannot be written fails the lines that follow the table too.
        _ = self.first.map(|first| tables::row(row, row.name == first));
    }
}
