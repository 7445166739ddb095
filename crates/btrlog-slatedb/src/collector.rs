//! Trimming the log, and removing old guards and files.

use std::time::Duration;

use async_trait::async_trait;
use slatedb::wal::{WalFileRange, WalGc};

use crate::folder::Kind;
use crate::reader::bounds;
use crate::{Result, Wal, hold};

pub(crate) struct Collector(pub(crate) Wal);

#[async_trait]
impl WalGc for Collector {
    async fn collect(&self, referenced: Vec<WalFileRange>, min_age: Duration, dry_run: bool) -> Result<()> {
        let wal = &self.0;
        // A log is trimmed from its start only, so the lowest reference keeps all that follows.
        let ranges = referenced.iter().map(bounds).filter(|&(from, until)| until.is_none_or(|until| from < until));
        let Some(mut keep_from) = ranges.map(|(from, _)| from).min() else { return Ok(()) };
        let folder = wal.folder().await?;
        let binding = wal.checked_binding(&folder).await?;
        if !min_age.is_zero() {
            // The records before a file are older than it, and each flush leaves a guard.
            let old = folder.0.iter().rev().find(|(_, file)| file.age() > min_age);
            keep_from = keep_from.min(old.map_or(0, |(&id, _)| id));
        }
        if dry_run {
            tracing::info!("dry run: the WAL of {} would be trimmed before ID {keep_from}", wal.path);
            return Ok(());
        }
        if let Some(binding) = binding.filter(|it| it.lsn(keep_from) > 1) {
            hold::trim(&wal.bound_log(&binding).await?, binding.lsn(keep_from)).await?;
        }
        // Fences are left to SlateDB, which has a setting of its own for them.
        for (&id, _) in folder.0.range(..keep_from).filter(|(_, file)| file.kind != Kind::Fence) {
            wal.remove(&wal.file_path(id)).await?;
        }
        Ok(())
    }
}
