//! `bench ycsb`.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use btrlog::{ErrorKind, Mode};
use btrlog_bench::kv::ycsb::{Data, Distribution, Report, Run, Workload};
use btrlog_bench::kv::{Records, ScratchDirectory, load_db};
use btrlog_bench::{Setup, bars_svg, figure, with_log};
use btrlog_kv::Options;
use clap::ValueEnum;
use serde_json::json;

use super::{Common, with_fields};
use crate::engine_options::EngineOptions;
use crate::failure::{Failure, Result};
use crate::log_options::Durability;
use crate::options::Global;
use crate::output::{self, counted};
use crate::{signals, units};

#[derive(Debug, clap::Args)]
#[command(mut_arg("mode", |arg| arg.hide(true)))]
pub struct Ycsb {
    /// YCSB's a, b, c, e or f; or update, read or scan. They run in turn, on one load
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', default_value = "a")]
    workload: Vec<Workload>,
    /// How records are chosen: zipfian or uniform [default: zipfian for YCSB's workloads, else uniform]
    #[arg(long, value_name = "NAME")]
    distribution: Option<Distribution>,
    /// The redo log: a file, or a scratch log in the store
    #[arg(long, value_enum, ignore_case = true, default_value = "local")]
    redo: Redo,
    /// How many threads, each with one operation at a time
    #[arg(long, value_name = "N", default_value = "8", allow_negative_numbers = true)]
    threads: usize,
    /// How long to measure each workload
    #[arg(long, default_value = "5s", allow_hyphen_values = true, value_parser = units::parse_positive_duration)]
    duration: Duration,
    /// How long to run it before that [default: a fifth of the duration]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, value_parser = units::parse_duration)]
    warm_up: Option<Duration>,
    /// How many records to load
    #[arg(long, value_name = "N", default_value = "100000", allow_negative_numbers = true)]
    records: u64,
    /// The size of a record, with its key of 8 bytes
    #[arg(long, value_name = "SIZE", default_value = "128", allow_hyphen_values = true)]
    #[arg(value_parser = units::parse_size::<usize>)]
    record_size: usize,
    /// Where to make a scratch directory
    #[arg(long, default_value = ".")]
    dir: PathBuf,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    engine: EngineOptions,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Redo {
    Local,
    Quorum,
    Bucket,
}

impl Ycsb {
    pub fn run(self, global: &Global) -> Result<()> {
        let records = Records::new(self.records, self.record_size)?;
        self.runs().try_for_each(|run| run.validate())?;
        let options = self.engine.apply(Options::default())?;
        let setup = self.setup(global)?;
        let stop = setup.as_ref().map_or_else(signals::stop_flag, |setup| Ok(setup.stop.clone()))?;
        let directory = ScratchDirectory::new(&self.dir, records)?;
        if directory.is_in_memory() {
            output::warn(format!("{:?} is in memory, where a sync costs nothing: give a --dir on a disk", self.dir));
        }
        let measure = |options: &Options| self.measure(options, &directory, records, &stop);
        let (reports, verified) = match &setup {
            Some(setup) => with_log(setup, |log| measure(&options.clone().log(log.clone())))?,
            None => measure(&options)?,
        };

        let redo = format!("{:?}", self.redo).to_lowercase();
        let count = counted(self.records, "record");
        let threads = counted(self.threads as u64, "thread");
        let title = format!("{count} of {} bytes, {threads}, {redo} redo log", self.record_size);
        if global.json {
            let settings =
                json!({"redo": redo, "records": self.records, "record_size": self.record_size, "verified": verified});
            reports.iter().try_for_each(|report| output::line(with_fields(settings.clone(), report)))?;
        } else {
            output::line(format!("{title}; {verified} verified at the end"))?;
            reports.iter().try_for_each(print)?;
        }
        let bars: Vec<_> = reports.iter().map(|report| (report.workload, report.ops_per_s)).collect();
        self.common.plot(|| bars_svg(&title, "Operations/s", &bars))
    }

    fn runs(&self) -> impl Iterator<Item = Run> {
        self.workload.iter().zip(1..).map(|(&(mut workload), seed)| {
            workload.distribution = self.distribution.unwrap_or(workload.distribution);
            let duration = self.duration;
            let warm_up = self.warm_up.unwrap_or(self.duration / 5);
            Run { workload, threads: self.threads, warm_up, duration, seed }
        })
    }

    /// `None` for a local log.
    fn setup(&self, global: &Global) -> Result<Option<Setup>> {
        let refuse = |message| Err(Failure::new(ErrorKind::Invalid, message));
        let mode = match self.redo {
            _ if self.common.durability.mode.is_some() => return refuse("choose the log with --redo, not --mode"),
            Redo::Local if self.common.durability == Durability::default() => return Ok(None),
            Redo::Local => return refuse("a local log has no replicas or PUTs: add --redo quorum or --redo bucket"),
            Redo::Quorum => Mode::Quorum,
            Redo::Bucket => Mode::Bucket,
        };
        let setup = self.common.setup(global)?;
        Ok(Some(Setup { log_options: setup.log_options.mode(mode), ..setup }))
    }

    /// Also returns the number of records that were verified at the end.
    fn measure(
        &self,
        options: &Options,
        directory: &ScratchDirectory,
        records: Records,
        stop: &AtomicBool,
    ) -> btrlog_bench::Result<(Vec<Report>, u64)> {
        let (db, data) = load_db(options, directory.path(), records, |db| Data::load(db, records, stop))?;
        data.verify(&db, stop)?;
        let run = |run: Run| {
            output::note(format!("measuring {} for {:?}", run.workload.name, run.duration));
            run.on(&db, &data, stop)
        };
        let reports = self.runs().map(run).collect::<btrlog_bench::Result<_>>()?;
        let verified = data.verify(&db, stop)?;
        db.close()?;
        Ok((reports, verified))
    }
}

fn print(report: &Report) -> Result<()> {
    let us = |latency: Option<f64>| latency.map_or("unknown".into(), |latency| format!("{} µs", figure(latency)));
    let quantiles = |count, [p50, p99, p999]: [Option<f64>; 3]| {
        format!("{count}: p50 {}, p99 {}, p99.9 {}", us(p50), us(p99), us(p999))
    };
    let tail = |count, p999| format!("{}, p99.9 {}", counted(count, "commit"), us(p999));
    let rate = format!("{} operations/s, {}", figure(report.ops_per_s), report.distribution);
    let mut rows = vec![[format!("workload {}", report.workload), rate]];
    if report.reads > 0 {
        let latencies = [report.read_p50_us, report.read_p99_us, report.read_p999_us];
        rows.push(["reads".into(), quantiles(report.reads, latencies)]);
    }
    if report.commits > 0 {
        let latencies = [report.commit_p50_us, report.commit_p99_us, report.commit_p999_us];
        rows.push(["commits".into(), quantiles(report.commits, latencies)]);
        rows.push(["conflicts".into(), report.conflicts.to_string()]);
    }
    if report.commits_during > 0 {
        rows.push(["during cleaning and checkpoints".into(), tail(report.commits_during, report.during_p999_us)]);
        rows.push(["between them".into(), tail(report.commits_between, report.between_p999_us)]);
    }
    output::line("")?;
    output::table(&rows)
}
