//! An import into a new database, timed from its creation to its close. Each batch is one durable transaction.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use btrlog_bench::kv::{Footprint, KernelCount, Records, ScratchDirectory, Table};
use btrlog_bench::{Error, Payload, Result};
use btrlog_kv::Options;
use clap::ValueEnum;
use rusqlite::Connection;
use serde_json::json;

use crate::{failed, print};

/// btrlog-kv's default.
const CACHE_SIZE: usize = 256 << 20;
/// About what `btrlog kv import` commits at once.
const BATCH_SIZE: u64 = 3 << 20;

type Row = (Vec<u8>, Vec<u8>);

#[derive(Debug, clap::Args)]
pub struct Import {
    #[arg(long, value_enum, value_delimiter = ',', default_value = "btrlog,sqlite")]
    engines: Vec<Name>,
    /// The size of all keys and values. With 0, the database stays empty
    #[arg(long, default_value = "126976", value_parser = clap::value_parser!(u64).range(..=16 << 20))]
    kib: u64,
    /// Values of this many random bytes, and not JSON rows of about 128
    #[arg(long, value_name = "BYTES", value_parser = clap::value_parser!(u32).range(..=1 << 20))]
    random: Option<u32>,
    /// The keys come in a random order, and not rising
    #[arg(long)]
    shuffled: bool,
    #[arg(long, default_value = "1", value_parser = clap::value_parser!(u64).range(1..=1000))]
    runs: u64,
    /// Where to make scratch directories
    #[arg(long, default_value = ".")]
    dir: PathBuf,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Name {
    Btrlog,
    Sqlite,
}

trait Target: Sized {
    fn open(directory: &Path) -> Result<Self>;
    fn commit(&mut self, batch: &[Row]) -> Result<()>;
    /// Visits all rows in order.
    fn scan(&self, visit: impl FnMut(&[u8], &[u8])) -> Result<()>;
    fn close(self) -> Result<()>;
}

impl Target for btrlog_kv::Db {
    fn open(directory: &Path) -> Result<Self> {
        Ok(Options::default().cache_size(CACHE_SIZE).open(directory)?)
    }

    fn commit(&mut self, batch: &[Row]) -> Result<()> {
        Ok(self.transact(|txn| batch.iter().try_for_each(|(key, value)| txn.put(key, value)))?)
    }

    fn scan(&self, mut visit: impl FnMut(&[u8], &[u8])) -> Result<()> {
        Ok(self.range(..).try_for_each(|entry| entry.map(|entry| visit(entry.key(), entry.value())))?)
    }

    fn close(self) -> Result<()> {
        Ok(btrlog_kv::Db::close(self)?)
    }
}

impl Target for Connection {
    fn open(directory: &Path) -> Result<Self> {
        let db = Connection::open(directory.join("sqlite")).map_err(failed("SQLite"))?;
        let setup = format!(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = -{};
             CREATE TABLE IF NOT EXISTS rows (key BLOB PRIMARY KEY, value BLOB) WITHOUT ROWID",
            CACHE_SIZE >> 10
        );
        db.execute_batch(&setup).map(|()| db).map_err(failed("SQLite"))
    }

    fn commit(&mut self, batch: &[Row]) -> Result<()> {
        let transact = |db: &mut Connection| {
            let transaction = db.transaction()?;
            let mut insert = transaction.prepare("INSERT OR REPLACE INTO rows VALUES (?, ?)")?;
            batch.iter().try_for_each(|(key, value)| insert.execute((key, value)).map(drop))?;
            drop(insert);
            transaction.commit()
        };
        transact(self).map_err(failed("SQLite"))
    }

    fn scan(&self, mut visit: impl FnMut(&[u8], &[u8])) -> Result<()> {
        let mut select = self.prepare("SELECT key, value FROM rows ORDER BY key").map_err(failed("SQLite"))?;
        let rows = select.query_map((), |row| {
            visit(row.get_ref(0)?.as_blob()?, row.get_ref(1)?.as_blob()?);
            Ok(())
        });
        rows.and_then(Iterator::collect).map_err(failed("SQLite"))
    }

    fn close(self) -> Result<()> {
        Connection::close(self).map_err(|(_, error)| failed("SQLite")(error))
    }
}

impl Import {
    pub fn run(&self, stop: &AtomicBool) -> Result<()> {
        let values = self.random.map_or(Payload::Json, |size| Payload::Random(size as usize));
        let table = Table::new(values, self.kib << 10, self.shuffled);
        for name in (0..self.runs).flat_map(|_| &self.engines) {
            let directory = ScratchDirectory::new(&self.dir, Records::new(self.kib.max(1), 1024)?)?;
            let mut line = match name {
                Name::Btrlog => measure::<btrlog_kv::Db>(directory.path(), &table, stop)?,
                Name::Sqlite => measure::<Connection>(directory.path(), &table, stop)?,
            };
            line["engine"] = format!("{name:?}").to_lowercase().into();
            line["sqlite"] = rusqlite::version().into();
            print(&line)?;
        }
        Ok(())
    }
}

fn measure<T: Target>(directory: &Path, table: &Table, stop: &AtomicBool) -> Result<serde_json::Value> {
    let batch_rows = (BATCH_SIZE * table.rows.len() as u64 / table.bytes.max(1)).max(1);
    let space = || Footprint::of(directory, |_| false).map(|all| all.allocated);
    let began = Instant::now();
    let (open_bytes, written) = KernelCount::of(|| {
        let mut db = T::open(directory)?;
        for batch in table.rows.chunks(batch_rows as usize) {
            if stop.load(Ordering::Relaxed) {
                return Err(Error::other("interrupted before the import had finished"));
            }
            db.commit(batch)?;
        }
        let open_bytes = space()?;
        db.close().map(|()| open_bytes)
    })?;
    let (seconds, closed_bytes) = (began.elapsed().as_secs_f64(), space()?);
    verify(&T::open(directory)?, table)?;
    Ok(json!({
        "rows": table.rows.len(), "batch_rows": batch_rows, "data_bytes": table.bytes, "seconds": seconds,
        "open_bytes": open_bytes, "closed_bytes": closed_bytes, "written_bytes": written.passed,
    }))
}

fn verify(db: &impl Target, table: &Table) -> Result<()> {
    let mut sorted: Vec<_> = table.rows.iter().collect();
    sorted.sort_unstable();
    let (mut expected, mut is_sound) = (sorted.into_iter(), true);
    db.scan(|key, value| is_sound &= expected.next().is_some_and(|row| row.0 == key && row.1 == value))?;
    match is_sound && expected.next().is_none() {
        true => Ok(()),
        false => Err(Error::other("the database does not hold what was imported")),
    }
}
