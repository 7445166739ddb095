//! What a workload needs from a key-value engine, and how btrlog-kv gives it.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use btrlog_kv::internal::{Disk, OptionsExt};
use btrlog_kv::{Db, Durability, ErrorKind, Options};

use crate::kv::buffered::Buffered;
use crate::kv::{Key, Records};
use crate::{Result, check_stop};

const LOAD_CACHE_SIZE_MAX: u64 = 2 << 30;
const LOAD_BATCH_SIZE: usize = 256 << 10;

/// Each call is a transaction of its own.
pub trait Engine: Sync {
    /// Inserts records before the measurement. They need not be durable.
    fn load(&self, batch: &[(Key, Vec<u8>)]) -> Result<()>;

    /// What `inspect` makes of the value, if there is one.
    fn read<T>(&self, key: &Key, inspect: impl FnOnce(&[u8]) -> T) -> Result<Option<T>>;

    /// Visits keys and values in order.
    fn scan(&self, from: &Key, limit: usize, visit: impl FnMut(&[u8], &[u8])) -> Result<()>;

    /// Sets a value, which is durable when the call returns.
    fn put(&self, key: &Key, value: &[u8]) -> Result<()>;

    /// Reads a value, which is empty if it is missing, and durably replaces it. After a conflict it returns false,
    /// having changed nothing.
    fn modify(&self, key: &Key, change: impl FnOnce(&mut [u8])) -> Result<bool>;

    /// Rises as each checkpoint or round of cleaning begins and ends, so it is odd during one.
    fn checkpoint_phase(&self) -> u64 {
        0
    }
}

impl Engine for Db {
    fn load(&self, batch: &[(Key, Vec<u8>)]) -> Result<()> {
        Ok(self.transact(|txn| batch.iter().try_for_each(|(key, value)| txn.put(key, value)))?)
    }

    fn read<T>(&self, key: &Key, inspect: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        Ok(self.get(key)?.map(|value| inspect(&value)))
    }

    fn scan(&self, from: &Key, limit: usize, mut visit: impl FnMut(&[u8], &[u8])) -> Result<()> {
        for entry in self.range(from..).take(limit) {
            let entry = entry?;
            visit(entry.key(), entry.value());
        }
        Ok(())
    }

    fn put(&self, key: &Key, value: &[u8]) -> Result<()> {
        Ok(Db::put(self, key, value)?)
    }

    fn modify(&self, key: &Key, change: impl FnOnce(&mut [u8])) -> Result<bool> {
        let attempt = || {
            let mut txn = self.begin_write()?;
            let mut value = txn.get(key)?.unwrap_or_default();
            change(&mut value);
            txn.put(key, value)?;
            txn.commit()
        };
        match attempt() {
            Err(error) if error.kind() == ErrorKind::Conflict => Ok(false),
            outcome => Ok(outcome.map(|()| true)?),
        }
    }

    fn checkpoint_phase(&self) -> u64 {
        btrlog_kv::internal::checkpoint_phase(self)
    }
}

/// Inserts the records in a random order. `record` fills a blank value for an index, and returns its key.
pub(super) fn load(
    engine: &impl Engine,
    records: Records,
    stop: &AtomicBool,
    mut record: impl FnMut(u64, &mut [u8]) -> Key,
) -> Result<()> {
    // An engine may sort a batch, so a batch is too small a part of the whole for that to shape the tree.
    let length = (LOAD_BATCH_SIZE / records.size).min(records.count as usize / 100).max(1);
    let mut batch = vec![(Key::default(), records.blank_value()); length];
    let mut order = records.shuffled();
    loop {
        check_stop(stop)?;
        let slots = batch.iter_mut().zip(&mut order);
        match slots.fold(0, |filled, ((key, value), index)| {
            *key = record(index, value);
            filled + 1
        }) {
            0 => return Ok(()),
            filled => engine.load(&batch[..filled])?,
        }
    }
}

/// Creates a database in an existing `directory`, has `fill` load it, and opens it anew with `options`.
pub fn load_db<T>(
    options: &Options,
    directory: &Path,
    records: Records,
    fill: impl FnOnce(&Db) -> Result<T>,
) -> Result<(Db, T)> {
    // Settings that loading replaces are refused now, and not after it.
    with_db(options, Buffered::disk(directory), directory, |_| Ok(()))?;
    let filled = with_db(&for_loading(options, records), Buffered::disk(directory), directory, fill)?;
    Buffered::flush(directory)?;
    Ok((options.open(directory)?, filled))
}

/// Has `work` change a database with its own cache, but without direct I/O and syncs, and opens it anew.
pub fn age_db(db: Db, options: &Options, directory: &Path, work: impl FnOnce(&Db) -> Result<()>) -> Result<Db> {
    db.close()?;
    with_db(options, Buffered::disk(directory), directory, work)?;
    Buffered::flush(directory)?;
    Ok(options.open(directory)?)
}

/// The options for a quick load: a large cache, and no wait for the log.
pub(super) fn for_loading(options: &Options, records: Records) -> Options {
    let cache_size = (records.bytes() * 8).clamp(1 << 20, LOAD_CACHE_SIZE_MAX) as usize;
    options.clone().cache_size(cache_size).durability(Durability::Interval(Duration::from_secs(1)))
}

pub(super) fn with_db<T>(
    options: &Options,
    disk: Arc<dyn Disk>,
    directory: &Path,
    work: impl FnOnce(&Db) -> Result<T>,
) -> Result<T> {
    let db = options.clone().disk(disk).open(directory)?;
    let output = work(&db)?;
    db.close()?;
    Ok(output)
}
