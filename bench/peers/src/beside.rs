//! How long a large commit holds a reader up.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use btrlog_bench::kv::{Records, ScratchDirectory};
use btrlog_bench::{Error, Result};
use btrlog_kv::Db;
use serde_json::json;

use crate::print;

const RECORD_SIZE: usize = 128;

#[derive(Debug, clap::Args)]
pub struct Beside {
    /// How many records of 128 bytes there are. Each commit overwrites them all
    #[arg(long, default_value = "500000")]
    records: u64,
    #[arg(long, default_value = "1", value_parser = clap::value_parser!(u8).range(1..=100))]
    runs: u8,
    /// Where to make a scratch directory
    #[arg(long, default_value = ".")]
    dir: PathBuf,
}

impl Beside {
    pub fn run(&self) -> Result<()> {
        let directory = ScratchDirectory::new(&self.dir, Records::new(self.records, RECORD_SIZE)?)?;
        let db = Db::open(directory.path())?;
        self.stage(&db, 0)?.commit()?;
        for round in 1..=self.runs {
            db.checkpoint()?;
            let transaction = self.stage(&db, round)?;
            let (took, slowest) = self.read_beside(&db, round, || Ok(transaction.commit()?))?;
            db.checkpoint()?;
            let (_, alone) = self.read_beside(&db, round, || {
                thread::sleep(took);
                Ok(())
            })?;
            let [took, slowest, alone] = [took, slowest, alone].map(|time| time.as_secs_f64() * 1000.0);
            print(&json!({"engine": "btrlog", "commit_ms": took, "slowest_ms": slowest, "alone_ms": alone}))?;
        }
        Ok(())
    }

    /// Each value starts with the round that wrote it.
    fn stage<'a>(&self, db: &'a Db, round: u8) -> Result<btrlog_kv::WriteTransaction<'a>> {
        let (mut transaction, mut random) = (db.begin_write()?, fastrand::Rng::with_seed(round.into()));
        let mut value = [0; RECORD_SIZE - 8];
        value[0] = round;
        for index in 0..self.records {
            random.fill(&mut value[1..RECORD_SIZE / 2 - 4]);
            transaction.put(index.to_be_bytes(), value)?;
        }
        Ok(transaction)
    }

    /// Returns the time of `work`, and of the slowest read meanwhile. No read may go back behind an earlier one.
    fn read_beside(&self, db: &Db, round: u8, work: impl FnOnce() -> Result<()>) -> Result<(Duration, Duration)> {
        let is_done = AtomicBool::new(false);
        let read = || {
            let (mut random, mut slowest, mut seen) = (fastrand::Rng::with_seed(1), Duration::ZERO, round - 1);
            while !is_done.load(Relaxed) {
                let (key, began) = (random.u64(..self.records).to_be_bytes(), Instant::now());
                let found = db.get(key)?.map(|value| value[0]).filter(|found| (seen..=round).contains(found));
                slowest = slowest.max(began.elapsed());
                seen = found.ok_or_else(|| Error::other("a read has seen part of a commit"))?;
            }
            Ok::<_, Error>(slowest)
        };
        thread::scope(|scope| {
            let (reader, began) = (scope.spawn(read), Instant::now());
            let took = work().map(|()| began.elapsed());
            is_done.store(true, Relaxed);
            Ok((took?, reader.join().expect("it only reads")?))
        })
    }
}
