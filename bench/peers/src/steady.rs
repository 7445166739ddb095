//! The steady state of uniform overwrites, in a directory that is kept.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use btrlog_bench::Result;
use btrlog_bench::kv::write_amp::{Model, WriteAmp};
use btrlog_bench::kv::{Footprint, KernelCount, Records};
use btrlog_kv::Options;
use btrlog_kv::internal::Tuning;
use clap::ValueEnum;
use serde_json::{Value, json};

use crate::rocksdb::{RocksDb, Shape};
use crate::{Peer, failed, print};

const RECORD_SIZE: usize = 128;
const PAGE_SIZE: usize = 8192;
/// RocksDB's background work may fall behind by this many writes. With a sync for each, it would keep up as well.
const WRITES_AHEAD_MAX: u64 = 256;

#[derive(Debug, clap::Args)]
pub struct Steady {
    /// btrlog-kv skips direct I/O and syncs here, as with `bench write-amp --buffered`
    #[arg(long, value_enum)]
    engine: Name,
    /// How many records of 128 bytes
    #[arg(long, default_value = "819200")]
    records: u64,
    /// The engine's memory
    #[arg(long, default_value = "1024", value_parser = clap::value_parser!(u32).range(192..=1 << 20))]
    memory_kib: u32,
    /// More options for RocksDB, as `name=value;name=value`
    #[arg(long, default_value = "")]
    rocksdb_options: String,
    /// The database's directory, which must not exist yet
    #[arg(long)]
    dir: PathBuf,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Name {
    Btrlog,
    Rocksdb,
}

impl Steady {
    pub fn run(&self, stop: &AtomicBool) -> Result<()> {
        let (records, memory) = (Records::new(self.records, RECORD_SIZE)?, (self.memory_kib as usize) << 10);
        std::fs::create_dir(&self.dir).map_err(failed("--dir"))?;
        print(&match self.engine {
            Name::Btrlog => self.btrlog(records, memory, stop)?,
            Name::Rocksdb => self.rocksdb(records, memory, stop)?,
        })
    }

    fn btrlog(&self, records: Records, memory: usize, stop: &AtomicBool) -> Result<Value> {
        let tuning = Tuning { cache_pages: Some(memory / PAGE_SIZE), ..Tuning::default() };
        let options = Options::default();
        let workload =
            WriteAmp { records, writes: None, threads: 1, options, tuning, is_sparse: false, is_buffered: true };
        Ok(json!(workload.run(&self.dir, stop, |step| eprintln!("{step}"))?))
    }

    /// Without a log, all that the process writes is RocksDB's data. The warm-up and each half overwrite as many records
    /// as there are, which takes compactions through the last level several times.
    fn rocksdb(&self, records: Records, memory: usize, stop: &AtomicBool) -> Result<Value> {
        let (db, model) =
            (RocksDb::open(&self.dir, memory, Shape::Overwritten, &self.rocksdb_options)?, Model::new(records, stop));
        let puts = AtomicU64::new(0);
        let round = |seed| {
            model.overwrite(self.records, 1, seed, |key, value| {
                if puts.fetch_add(1, Ordering::Relaxed).is_multiple_of(WRITES_AHEAD_MAX) {
                    db.await_background_work()?;
                }
                db.put_unsynced(key, value)
            })?;
            db.settle()
        };
        model.load(&db)?;
        round(0)?;
        let half = |seed| Ok::<_, btrlog_bench::Error>(KernelCount::of(|| round(seed))?.1);
        let is_log = |name: &str| name == "LOG" || name.ends_with(".log");
        let (halves, peak) = Footprint::peak(&self.dir, is_log, || Ok([half(1)?, half(2)?]))?;
        let against_data = |bytes: u64| bytes as f64 / records.bytes() as f64;
        Ok(json!({
            "logical_wa": against_data(halves[0].passed + halves[1].passed) / 2.0,
            "kernel_wa": against_data(halves[0].stored + halves[1].stored) / 2.0,
            "halves": halves.map(|half| json!({"logical_wa": against_data(half.passed)})),
            "peak_space_amp": against_data(peak.allocated),
            "verified": model.verify(&db)?,
            "state": db.describe(),
        }))
    }
}
