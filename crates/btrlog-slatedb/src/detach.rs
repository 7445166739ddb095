//! Handing a database back to SlateDB's own WAL.

use futures_util::{StreamExt, TryStreamExt, stream};
use slatedb::VersionedManifest;
use slatedb::object_store::{ObjectStoreExt, PutPayload};

use crate::admin::last_seq;
use crate::error::{of_log, unavailable};
use crate::folder::Kind;
use crate::reader::Logged;
use crate::{Result, Wal};

const PUTS_IN_FLIGHT: usize = 32;

impl Wal {
    /// Unties a closed database from its log, and deletes the log. It can then use SlateDB's own WAL, or a new log.
    ///
    /// It refuses while the log has a write that the database's tables lack, or those of a checkpoint. Nothing may open
    /// the database meanwhile.
    pub async fn detach(&self) -> Result<()> {
        let Some(binding) = self.binding().await? else { return Ok(()) };
        let log = self.bound_log(&binding).await?;
        let end = binding.id(log.fence().await.map_err(of_log)?) + 1;
        let latest = self.latest_manifest().await?;
        for (ids, flushed_seq) in self.replays(&latest).await? {
            let mut batches = Logged::new(self, binding.clone(), log.clone(), ids.start, Some(ids.end.min(end)));
            while let Some(batch) = batches.next().await? {
                if last_seq(&batch.rows) > flushed_seq {
                    return Err(self.refuse(match ids.end {
                        u64::MAX => "some of its writes are only in the log; open it with the log, and close it",
                        _ => "a checkpoint needs writes in the log; delete that checkpoint, or let it expire",
                    }));
                }
            }
        }
        self.unbind(&latest).await?;
        log.delete().await.map_err(of_log)
    }

    /// Unties a closed database from a log that is lost or damaged. **The writes that are only in the log are lost**,
    /// to the database and to its checkpoints. What is left of the log is not deleted.
    pub async fn abandon(&self) -> Result<()> {
        self.unbind(&self.latest_manifest().await?).await
    }

    async fn latest_manifest(&self) -> Result<VersionedManifest> {
        self.manifest(None).await?.ok_or_else(|| self.refuse("it has no manifest; check the path and the store"))
    }

    async fn unbind(&self, latest: &VersionedManifest) -> Result<()> {
        let folder = self.folder().await?;
        let replay_after = latest.replay_after_wal_id();
        for (&id, _) in folder.0.range(..=replay_after).filter(|(_, file)| file.kind == Kind::Guard) {
            self.remove(&self.file_path(id)).await?;
        }
        // SlateDB needs a file, if only an empty one, for each ID from the replay point to the last that it has seen.
        let last = folder.0.keys().copied().fold(latest.next_wal_sst_id() - 1, u64::max);
        let ids = (replay_after + 1..=last).filter(|id| folder.0.get(id).is_none_or(|file| file.kind == Kind::Guard));
        let put = |id| async move { self.objects.put(&self.file_path(id), PutPayload::new()).await.map(drop) };
        stream::iter(ids).map(put).buffer_unordered(PUTS_IN_FLIGHT).try_collect::<()>().await.map_err(unavailable)?;
        self.remove(&self.binding_path()).await
    }
}
