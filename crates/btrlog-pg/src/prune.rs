//! Retention: dropping old backups, and the WAL that only they need.

use std::num::NonZeroUsize;

use btrlog::{ErrorKind, Lsn};

use crate::Result;
use crate::archive::{Archive, Backup, Catalog};

#[derive(Debug)]
pub struct Pruned {
    pub removed: usize,
    pub kept: usize,
    pub first_lsn: Lsn,
}

/// Keeps the newest `keep` backups that lead to the current timeline, and all that are newer than those.
///
/// The catalog forgets first, so that it never names what is gone. Running it again finishes an interrupted run.
pub fn prune(archive: &Archive, keep: NonZeroUsize) -> Result<Pruned> {
    let before = archive.catalog()?.backups;
    let catalog = archive.update(|catalog| forget(archive, catalog, keep.get()))?;
    let removed = before.iter().filter(|backup| !catalog.backups.contains(backup)).count();
    Ok(Pruned { removed, kept: catalog.backups.len(), first_lsn: archive.clean(&catalog)? })
}

fn forget(archive: &Archive, catalog: &mut Catalog, keep: usize) -> Result<()> {
    let usable = catalog.backups.iter().rev().filter(|backup| catalog.leads_to(backup, catalog.current()));
    let Some(oldest) = usable.take(keep).last() else { return Ok(()) };
    let is_restoring = |backup: &&Backup| catalog.reservation.as_ref().is_some_and(|it| it.backup == Some(backup.id));
    let kept_from = catalog.backups.iter().filter(is_restoring).map(Backup::order).fold(oldest.order(), Ord::min);
    catalog.backups.retain(|backup| backup.order() >= kept_from);
    catalog.kept_from = catalog.kept_from.max(Some(kept_from));

    // Recovery reads whole segments, and a backup's first one may begin on an ancestor.
    let first_needed = |backup: &Backup| {
        let wal = backup.start.floor(catalog.system.segment_size)..backup.end;
        let pieces = catalog.pieces(catalog.timeline(backup.timeline)?, wal)?;
        pieces.first().map(|(owner, range)| (owner.id, range.start))
    };
    let Some((id, start)) = catalog.backups.iter().map(first_needed).min().flatten() else {
        return Err(archive.refuse(ErrorKind::Corrupt, "it lacks the WAL of one of its backups: nothing was removed"));
    };
    let standbys = archive.standbys(catalog)?.into_iter().map(|standby| (standby.timeline, standby.position));
    let (id, start) = standbys.fold((id, start), Ord::min);
    catalog.timelines.retain(|timeline| timeline.id >= id);
    let oldest = &mut catalog.timelines[0];
    oldest.first_lsn = archive.locate(oldest, start)?;
    oldest.start = start;
    Ok(())
}
