//! Loads the same records into each engine, and runs each workload on them in turn.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use btrlog_bench::Result;
use btrlog_bench::kv::ycsb::{Data, Report, Run, Workload};
use btrlog_bench::kv::{Records, ScratchDirectory, age_db, load_db};
use btrlog_kv::{Db, Options};
use clap::ValueEnum;
use serde_json::json;

use crate::redb::Redb;
use crate::rocksdb::{RocksDb, Shape};
use crate::{Peer, failed, print};

#[derive(Debug, clap::Args)]
pub struct Speed {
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
    /// Overwrite each record once after the load, so that pages have deltas as they do in use
    #[arg(long)]
    aged: bool,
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

impl Speed {
    fn load<'a>(&self, name: Name, path: &Path, records: Records, stop: &'a AtomicBool) -> Result<Contender<'a>> {
        eprintln!("loading {name:?}");
        let cache_size = (self.cache_mib as usize) << 20;
        match name {
            Name::Btrlog => {
                let options = Options::default().cache_size(cache_size);
                let (mut db, data) = load_db(&options, path, records, |db| Data::load(db, records, stop))?;
                if self.aged {
                    db = age_db(db, &options, path, |db| data.overwrite(db, stop))?;
                }
                contender(db, data, stop)
            }
            Name::Rocksdb => {
                let shape = if records.bytes() <= cache_size as u64 { Shape::Cached } else { Shape::Uncached };
                let db = RocksDb::open(path, cache_size, shape, &self.rocksdb_options)?;
                self.load_peer(db, records, stop)
            }
            Name::Redb => {
                let db = Redb::open(path, cache_size)?;
                self.load_peer(db, records, stop)
            }
        }
    }

    fn load_peer<'a>(&self, peer: impl Peer + 'a, records: Records, stop: &'a AtomicBool) -> Result<Contender<'a>> {
        let data = Data::load(&peer, records, stop)?;
        if self.aged {
            data.overwrite(&peer, stop)?;
        }
        contender(peer, data, stop)
    }

    pub fn run(&self, stop: &AtomicBool) -> Result<()> {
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
                print(&line)?;
            }
        }
        Ok(())
    }
}
