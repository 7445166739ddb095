//! What grows with a database: the time to open it, and the memory of a process that has done nothing but use it.

use std::path::PathBuf;
use std::time::Instant;

use btrlog_bench::kv::memory_peak;
use btrlog_bench::{Error, Result};
use btrlog_kv::Options;
use serde_json::json;

use crate::print;

const CACHE_SIZE: usize = 1 << 20;

#[derive(Debug, clap::Args)]
pub struct Reopen {
    /// How many records to overwrite, each with a sync
    #[arg(long, default_value = "10000")]
    writes: u64,
    /// The database's directory
    #[arg(long)]
    dir: PathBuf,
}

impl Reopen {
    pub fn run(&self) -> Result<()> {
        // The program and its libraries are not the engine's.
        let (before, began) = (memory_peak()?, Instant::now());
        let db = Options::default().cache_size(CACHE_SIZE).open_existing(&self.dir)?;
        let value = db.get(0u64.to_be_bytes())?.ok_or_else(|| Error::other("--dir is not from `steady`"))?;
        let open_ms = began.elapsed().as_secs_f64() * 1000.0;

        // Memory that is taken only once a page is read or written has to count too.
        let records = db.range(..).try_fold(0, |count, entry| entry.map(|_| count + 1))?;
        let mut random = fastrand::Rng::with_seed(1);
        (0..self.writes).try_for_each(|_| db.put(random.u64(..records).to_be_bytes(), &value))?;
        let stats = db.stats();
        db.close()?;
        let outside = (memory_peak()? - before).saturating_sub(stats.cache_bytes as u64);
        print(&json!({"open_ms": open_ms, "records": records, "pages": stats.pages_used, "outside_bytes": outside}))
    }
}
