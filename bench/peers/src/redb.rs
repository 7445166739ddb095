//! redb, with its defaults but for the cache. It reads through the kernel's cache, and has one writer at a time.

use std::path::Path;

use btrlog_bench::Result;
use btrlog_bench::kv::{Engine, Key};
use redb::{Database, Durability, ReadOnlyTable, ReadableDatabase, ReadableTable, Table, TableDefinition};

use crate::{Peer, failed};

/// A key of fixed width is redb's best case.
const TABLE: TableDefinition<&Key, &[u8]> = TableDefinition::new("records");

pub struct Redb(Database);

impl Redb {
    pub fn open(directory: &Path, cache_size: usize) -> Result<Redb> {
        Database::builder().set_cache_size(cache_size).create(directory.join("redb")).map(Redb).map_err(failed("redb"))
    }

    fn view<T>(&self, read: impl FnOnce(ReadOnlyTable<&Key, &[u8]>) -> redb::Result<T>) -> Result<T> {
        let transact = || Ok::<_, redb::Error>(read(self.0.begin_read()?.open_table(TABLE)?)?);
        transact().map_err(failed("redb"))
    }

    fn commit(&self, durability: Durability, write: impl FnOnce(Table<&Key, &[u8]>) -> redb::Result) -> Result<()> {
        let transact = || {
            let mut transaction = self.0.begin_write()?;
            transaction.set_durability(durability)?;
            write(transaction.open_table(TABLE)?)?;
            Ok::<_, redb::Error>(transaction.commit()?)
        };
        transact().map_err(failed("redb"))
    }
}

impl Engine for Redb {
    fn load(&self, batch: &[(Key, Vec<u8>)]) -> Result<()> {
        self.commit(Durability::None, |mut table| {
            batch.iter().try_for_each(|(key, value)| table.insert(key, &value[..]).map(drop))
        })
    }

    fn read<T>(&self, key: &Key, inspect: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        self.view(|table| Ok(table.get(key)?.map(|value| inspect(value.value()))))
    }

    fn scan(&self, from: &Key, limit: usize, mut visit: impl FnMut(&[u8], &[u8])) -> Result<()> {
        self.view(|table| {
            let mut entries = table.range::<&Key>(from..)?.take(limit);
            entries.try_for_each(|entry| entry.map(|(key, value)| visit(key.value(), value.value())))
        })
    }

    fn put(&self, key: &Key, value: &[u8]) -> Result<()> {
        self.commit(Durability::Immediate, |mut table| table.insert(key, value).map(drop))
    }

    fn modify(&self, key: &Key, change: impl FnOnce(&mut [u8])) -> Result<bool> {
        let modify = |mut table: Table<&Key, &[u8]>| {
            let mut value = table.get(key)?.map(|value| value.value().to_vec()).unwrap_or_default();
            change(&mut value);
            table.insert(key, &value[..]).map(drop)
        };
        self.commit(Durability::Immediate, modify).map(|()| true)
    }
}

impl Peer for Redb {
    fn settle(&self) -> Result<()> {
        // The second frees the pages that the first has made unreachable.
        (0..2).try_for_each(|_| self.commit(Durability::Immediate, |_| Ok(())))
    }

    fn describe(&self) -> String {
        "redb 4.1".into()
    }
}
