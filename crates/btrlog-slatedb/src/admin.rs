//! Cloning and deleting a database's WAL.

use std::sync::Arc;

use async_trait::async_trait;
use slatedb::object_store::path::Path;
use slatedb::wal::{WalAdmin, WalGc, WalIterator};
use slatedb::{RowEntry, VersionedManifest};

use crate::collector::Collector;
use crate::error::{of_log, unavailable};
use crate::reader::{Batches, Logged};
use crate::{Result, Wal, hold, record};

#[async_trait]
impl WalAdmin for Wal {
    fn garbage_collector(&self, path: &Path) -> Arc<dyn WalGc> {
        Arc::new(Collector(self.at(path)))
    }

    async fn delete_wal(&self, path: &Path, dry_run: bool) -> Result<Vec<String>> {
        let wal = self.at(path);
        let mut paths: Vec<_> = wal.folder().await?.0.keys().map(|&id| wal.file_path(id)).collect();
        paths.extend(wal.binding().await?.map(|_| wal.binding_path()));
        let mut deleted: Vec<_> = paths.iter().map(Path::to_string).collect();
        let binding = wal.last_binding.lock().unwrap().clone();
        if let Some(binding) = binding
            && let Some(log) = wal.find_log(&binding).await?
        {
            deleted.push(format!("log {}", log.name()));
            if !dry_run {
                log.delete().await.map_err(of_log)?;
            }
        }
        for path in paths.iter().filter(|_| !dry_run) {
            wal.remove(path).await?;
        }
        Ok(deleted)
    }

    async fn is_empty(&self, path: &Path, replay_after: u64, last_seen: u64) -> Result<bool> {
        let mut batches = self.at(path).batches(replay_after + 1, Some(last_seen + 1)).await?;
        Ok(rows_after(&mut batches, 0).await?.is_none())
    }

    /// The clone gets a log of its own, unless there is nothing to copy. A second attempt goes on where the first ended.
    async fn clone_wal(&self, from: &Path, manifest: VersionedManifest, to: &Path) -> Result<(u64, u64)> {
        let first = manifest.replay_after_wal_id() + 1;
        let until = manifest.next_wal_sst_id();
        let mut source = self.at(from).batches(first, Some(until)).await?;
        let mut next = rows_after(&mut source, manifest.last_l0_seq()).await?;
        if next.is_none() {
            return Ok((0, 0));
        }

        let clone = self.at(to);
        let binding = match clone.binding().await? {
            Some(binding) => binding,
            None => clone.bind(&clone.unused_log().await?, 0).await?,
        };
        let log = clone.bound_log(&binding).await?;
        // In term 0, a late attempt cannot evict the clone's first writer.
        let writer = log.take_over().await.map_err(of_log)?;
        hold::place(&log).await?;
        if binding.base != 0 || !clone.guard(&clone.folder().await?, 0).await.map_err(unavailable)? {
            return Err(clone.refuse("another database's WAL is in the way; clone to an empty path"));
        }
        let mut copied = Logged::new(&clone, binding.clone(), log, 1, Some(writer.next_lsn()));
        while let Some(batch) = copied.next().await? {
            next = rows_after(&mut source, last_seq(&batch.rows)).await?;
        }
        while let Some(rows) = next {
            for record in record::encode(binding.tag, &rows) {
                writer.append(&record).await.map_err(of_log)?;
            }
            next = rows_after(&mut source, last_seq(&rows)).await?;
        }
        writer.close().await.map_err(of_log)?;
        Ok((0, writer.committed_lsn()))
    }
}

pub(crate) fn last_seq(rows: &[RowEntry]) -> u64 {
    rows.iter().map(|row| row.seq).max().unwrap_or(0)
}

/// The next batch that has a row beyond `seq`.
async fn rows_after(batches: &mut Batches, seq: u64) -> Result<Option<Vec<RowEntry>>> {
    while let Some(batch) = batches.next().await? {
        if last_seq(&batch.rows) > seq {
            return Ok(Some(batch.rows));
        }
    }
    Ok(None)
}
