//! The folder of SlateDB's own WAL, and the guards that we put in it.
//!
//! A database that is opened without its log looks here for the file after its manifest's replay point. If there were
//! none, it would open and lack the log's writes. So before the log gets a write that follows a replay point, a *guard*
//! takes the first free ID after that point. SlateDB cannot parse it, and fails. Files are only ever created, so a guard
//! also fences a writer of SlateDB's own WAL, and that writer's fence stops ours.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use futures_util::TryStreamExt;
use slatedb::object_store::path::Path;
use slatedb::object_store::{self, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};

use crate::error::unavailable;
use crate::{Result, Wal};

/// Shorter than any file with rows, so a listing tells them apart.
const GUARD: &[u8] = b"btrlog-slatedb guard 1\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Guard,
    /// The empty file with which SlateDB fences its own WAL.
    Fence,
    Rows,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct File {
    pub(crate) kind: Kind,
    written_at: SystemTime,
}

impl File {
    fn of(object: &ObjectMeta) -> File {
        let kind = match object.size {
            0 => Kind::Fence,
            size if size == GUARD.len() as u64 => Kind::Guard,
            _ => Kind::Rows,
        };
        File { kind, written_at: object.last_modified.into() }
    }

    pub(crate) fn age(&self) -> Duration {
        self.written_at.elapsed().unwrap_or_default()
    }
}

/// The files by WAL ID, as they were when listed.
#[derive(Debug)]
pub(crate) struct Folder(pub(crate) BTreeMap<u64, File>);

impl Folder {
    pub(crate) fn has(&self, kind: Kind, from: u64) -> bool {
        self.0.range(from..).any(|(_, file)| file.kind == kind)
    }

    /// The first ID after `id` that is not a file of SlateDB's.
    pub(crate) fn free_after(&self, mut id: u64) -> u64 {
        id += 1;
        while self.0.get(&id).is_some_and(|file| file.kind != Kind::Guard) {
            id += 1;
        }
        id
    }
}

impl Wal {
    pub(crate) fn file_path(&self, id: u64) -> Path {
        self.path.clone().join("wal").join(format!("{id:020}.sst"))
    }

    pub(crate) async fn folder(&self) -> Result<Folder> {
        let file = |object: ObjectMeta| async move {
            let id = object.location.filename().and_then(|name| name.strip_suffix(".sst")?.parse().ok());
            Ok(id.map(|id| (id, File::of(&object))))
        };
        let files = self.objects.list(Some(&self.path.clone().join("wal"))).try_filter_map(file);
        files.try_collect().await.map(Folder).map_err(unavailable)
    }

    /// Sees to it that a guard follows the replay point. False if a file of SlateDB's that `folder` lacks is in the way.
    pub(crate) async fn guard(&self, folder: &Folder, replay_after: u64) -> object_store::Result<bool> {
        let path = self.file_path(folder.free_after(replay_after));
        Ok(self.create(&path, GUARD).await? || File::of(&self.objects.head(&path).await?).kind == Kind::Guard)
    }

    /// False if the ID is taken.
    pub(crate) async fn fence(&self, id: u64) -> Result<bool> {
        self.create(&self.file_path(id), &[]).await.map_err(unavailable)
    }

    async fn create(&self, path: &Path, bytes: &'static [u8]) -> object_store::Result<bool> {
        match self.objects.put_opts(path, bytes.into(), PutMode::Create.into()).await {
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            created => created.map(|_| true),
        }
    }

    pub(crate) async fn remove(&self, path: &Path) -> Result<()> {
        match self.objects.delete(path).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            removed => removed.map_err(unavailable),
        }
    }
}
