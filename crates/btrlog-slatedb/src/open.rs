//! Becoming a database's writer.

use async_trait::async_trait;
use slatedb::VersionedManifest;
use slatedb::wal::{WalError, WalIterator, WalRows, WriterInit, WriterInitResult, WriterManifest};

use crate::binding::Binding;
use crate::error::{of_log, unavailable};
use crate::reader::Batches;
use crate::writer::Writer;
use crate::{Result, Wal, hold};

#[async_trait]
impl WriterInit for Wal {
    async fn fence_and_init(&self, manifest: &mut WriterManifest) -> Result<WriterInitResult> {
        let error = match self.open(manifest).await {
            Ok(opened) => return Ok(opened),
            Err(error) => error,
        };
        Err(match (error, manifest.refresh().await) {
            // Whatever looks wrong to a deposed opener may be its successor's work.
            (_, Err(WalError::Fenced)) => WalError::Fenced,
            (WalError::Fenced, Ok(())) => self.refuse(
                "the log has had a later writer than the manifest knows of, so this is an old copy of the database; \
                 use the current one, or part this one from the log with `Wal::abandon`",
            ),
            (error, _) => error,
        })
    }
}

impl Wal {
    async fn open(&self, held: &mut WriterManifest) -> Result<WriterInitResult> {
        let manifest = held.manifest();
        let replay_after = manifest.replay_after_wal_id();
        let ((), mut folder) = tokio::try_join!(self.check_database(&manifest), self.folder())?;
        let binding = match self.checked_binding(&folder).await? {
            Some(binding) => binding,
            None => self.adopt(held).await?,
        };
        let log = self.bound_log(&binding).await?;
        let writer = log.take_over_in_term(manifest.writer_epoch()).await.map_err(of_log)?;
        hold::place(&log).await?;

        let last_id = binding.id(writer.next_lsn() - 1);
        let last_seen = manifest.next_wal_sst_id() - 1;
        if last_id < last_seen.max(replay_after) {
            return Err(self.refuse(format!(
                "its manifest has seen WAL ID {last_seen}, but the log ends at {last_id}. If it has used SlateDB's own \
                 WAL since, call `Wal::detach`. If the log has lost records, `Wal::abandon` gives up the writes in it"
            )));
        }
        while !self.guard(&folder, replay_after).await.map_err(unavailable)? {
            held.refresh().await?;
            folder = self.folder().await?;
            self.checked_binding(&folder).await?;
        }

        let batches = Batches::new(self, Some((binding.clone(), log)), replay_after + 1, Some(last_id + 1)).await?;
        Ok(WriterInitResult {
            replay_iterator: Box::new(Replay { batches, replay_after }),
            wal_writer: Box::new(Writer::start(self.clone(), &binding, writer, folder, replay_after)),
        })
    }

    /// The binding and the guards are of use only beside the manifest that is being opened.
    async fn check_database(&self, manifest: &VersionedManifest) -> Result<()> {
        if manifest.wal_object_store_uri().is_some() {
            return Err(self.refuse("it has a separate store for its WAL, which cannot be combined with a log"));
        }
        let marks = |it: &VersionedManifest| (it.writer_epoch(), it.next_wal_sst_id(), it.last_l0_seq());
        if self.manifest(Some(manifest.id())).await?.as_ref().map(marks) != Some(marks(manifest)) {
            return Err(self.refuse("another database is being opened; give `Wal::new` the same path and store"));
        }
        Ok(())
    }

    /// Fences SlateDB's own WAL, and binds a log to go on from there.
    async fn adopt(&self, held: &mut WriterManifest) -> Result<Binding> {
        let manifest = held.manifest();
        let log = self.unused_log().await?;
        let mut id = self.folder().await?.free_after(manifest.replay_after_wal_id());
        if id < manifest.next_wal_sst_id() {
            return Err(self.refuse(format!(
                "its manifest needs {}, which is missing; restore that, or {} if it has used a log",
                self.file_path(id),
                self.binding_path()
            )));
        }
        loop {
            held.refresh().await?;
            if let Some(binding) = self.binding().await? {
                return Ok(binding);
            }
            if self.fence(id).await? {
                held.refresh().await?;
                return self.bind(&log, id).await;
            }
            id += 1;
        }
    }
}

/// Keeps the replay point where it is. A memtable that is flushed during the replay would move it to an ID with no guard.
struct Replay {
    batches: Batches,
    replay_after: u64,
}

#[async_trait]
impl WalIterator for Replay {
    async fn next(&mut self) -> Result<Option<WalRows>> {
        Ok(self.batches.next().await?.map(|it| WalRows { last_consumed_wal_file_id: self.replay_after, ..it }))
    }
}
