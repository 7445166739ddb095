//! Loads the same records into each engine, and runs each workload on them in turn. Prints a JSON line for each run.

mod redb;
mod rocksdb;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use btrlog_bench::kv::ycsb::{Data, Report, Run, Workload};
use btrlog_bench::kv::{Engine, Records, ScratchDirectory, load_db};
use btrlog_bench::{Error, Result};
use btrlog_kv::{Db, Options};
use clap::{Parser, ValueEnum};
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};

/// Runs the workloads of `btrlog bench ycsb` on btrlog-kv and its peers, each with a sync per commit.
#[derive(Debug, Parser)]
struct Arguments {
    #[arg(long, value_enum, value_delimiter = ',', default_value = "btrlog,rocksdb,redb")]
    engines: Vec<Name>,
    /// a, b, c, e, f, update, read or scan
    #[arg(long, value_delimiter = ',', default_value = "read,scan,update")]
    workload: Vec<Workload>,
    /// Each workload runs with each of these
    #[arg(long, value_delimiter = ',', default_value = "8")]
    threads: Vec<usize>,
    #[arg(long, default_value = "1", value_parser = clap::value_parser!(u64).range(1..=1000))]
    runs: u64,
    /// The length of a run, after a warm-up of a fifth of that
    #[arg(long, default_value = "3")]
    seconds: f64,
    #[arg(long, default_value = "1000000")]
    records: u64,
    #[arg(long, default_value = "128")]
    record_size: usize,
    /// Each engine's cache. If the data is larger, RocksDB uses direct I/O, as btrlog-kv always does; redb cannot
    #[arg(long, default_value = "512", value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    cache_mib: u32,
    /// More options for RocksDB, as `name=value;name=value`
    #[arg(long, default_value = "")]
    rocksdb_options: String,
    /// Where to make scratch directories
    #[arg(long, default_value = ".")]
    dir: PathBuf,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Name {
    Btrlog,
    Rocksdb,
    Redb,
}

trait Peer: Engine {
    /// Finishes the work that writes have left behind, so that it falls into nobody's run.
    fn settle(&self) -> Result<()>;

    /// For the record.
    fn describe(&self) -> String;
}

impl Peer for Db {
    fn settle(&self) -> Result<()> {
        Ok(self.checkpoint()?)
    }

    fn describe(&self) -> String {
        format!("{} pages", self.stats().pages_used)
    }
}

/// Also gives the engine's description.
type Contender<'a> = Box<dyn Fn(&Run) -> Result<(Report, String)> + 'a>;

fn contender<'a>(peer: impl Peer + 'a, data: Data, stop: &'a AtomicBool) -> Result<Contender<'a>> {
    peer.settle()?;
    data.verify(&peer, stop)?;
    Ok(Box::new(move |run| {
        let report = run.on(&peer, &data, stop)?;
        if run.workload.writes() {
            peer.settle()?;
            // It also fills the cache again.
            data.verify(&peer, stop)?;
        }
        Ok((report, peer.describe()))
    }))
}

impl Arguments {
    fn load<'a>(&self, name: Name, path: &Path, records: Records, stop: &'a AtomicBool) -> Result<Contender<'a>> {
        eprintln!("loading {name:?}");
        let cache_size = (self.cache_mib as usize) << 20;
        match name {
            Name::Btrlog => {
                let options = Options::default().cache_size(cache_size);
                let (db, data) = load_db(&options, path, records, |db| Data::load(db, records, stop))?;
                contender(db, data, stop)
            }
            Name::Rocksdb => {
                let is_cached = records.bytes() <= cache_size as u64;
                let db = rocksdb::RocksDb::open(path, cache_size, is_cached, &self.rocksdb_options)?;
                let data = Data::load(&db, records, stop)?;
                contender(db, data, stop)
            }
            Name::Redb => {
                let db = redb::Redb::open(path, cache_size)?;
                let data = Data::load(&db, records, stop)?;
                contender(db, data, stop)
            }
        }
    }

    fn run(&self, stop: &AtomicBool) -> Result<()> {
        let records = Records::new(self.records, self.record_size)?;
        let duration = Duration::try_from_secs_f64(self.seconds).map_err(failed("--seconds"))?;
        let mut runs = Vec::new();
        for &workload in &self.workload {
            for &threads in &self.threads {
                for _ in 0..self.runs {
                    runs.push(Run { workload, threads, warm_up: duration / 5, duration, seed: runs.len() as u64 });
                }
            }
        }
        runs.iter().try_for_each(Run::validate)?;

        let directories = self.engines.iter().map(|_| ScratchDirectory::new(&self.dir, records));
        let directories = directories.collect::<Result<Vec<_>>>()?;
        if directories.iter().any(ScratchDirectory::is_in_memory) {
            eprintln!("warning: {:?} is in memory, where a sync costs nothing: give a --dir on a disk", self.dir);
        }
        let load = |(&name, directory): (_, &ScratchDirectory)| self.load(name, directory.path(), records, stop);
        let contenders = self.engines.iter().zip(&directories).map(load).collect::<Result<Vec<_>>>()?;
        for run in &runs {
            for (name, contender) in self.engines.iter().zip(&contenders) {
                let (report, state) = contender(run)?;
                let mut line = json!(report);
                line["engine"] = format!("{name:?}").to_lowercase().into();
                line["state"] = state.into();
                writeln!(std::io::stdout(), "{line}").map_err(failed("stdout"))?;
            }
        }
        Ok(())
    }
}

/// For `map_err`.
fn failed<E: std::fmt::Display>(subject: &str) -> impl Fn(E) -> Error {
    move |error| Error::other(format!("{subject}: {error}"))
}

fn main() -> ExitCode {
    let (arguments, stop) = (Arguments::parse(), Arc::new(AtomicBool::new(false)));
    let catch = |signal| signal_hook::flag::register(signal, stop.clone()).map(drop).map_err(failed("signals"));
    match [SIGINT, SIGTERM].into_iter().try_for_each(catch).and_then(|()| arguments.run(&stop)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
