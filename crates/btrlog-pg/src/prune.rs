//! Retention: dropping old backups, and the WAL that only they need.

use std::num::NonZeroUsize;
use std::time::Duration;

use btrlog::{ErrorKind, Lsn};

use crate::archive::{Archive, Backup, Catalog, Timeline};
use crate::{Observer, Result, Time};

/// What either rule keeps stays, and so do all newer backups.
#[derive(Clone, Copy, Debug, Default)]
pub struct Retention {
    /// This many of the newest backups that lead to the current timeline. The default is one.
    pub count: Option<NonZeroUsize>,
    /// What a restore to any time since that long ago needs.
    pub age: Option<Duration>,
    /// Takes no heed of backups and restores that are running, which then fail.
    pub drops_pins: bool,
}

#[derive(Debug)]
pub struct Pruned {
    pub removed: usize,
    pub kept: usize,
    /// How many of those stay only for a backup or a restore that is running.
    pub pinned: usize,
    pub first_lsn: Lsn,
}

/// The catalog forgets first, so that it never names what is gone. Running it again finishes an interrupted run.
pub fn prune(archive: &Archive, retention: Retention, observe: Observer<'_>) -> Result<Pruned> {
    let (before, now, mut pinned) = (archive.catalog()?.backups, Time::now(), 0);
    let catalog = archive.update(|catalog| forget(archive, catalog, retention, now).map(|count| pinned = count))?;
    let removed = before.iter().filter(|backup| !catalog.backups.contains(backup)).count();
    let first_lsn = archive.clean(&catalog)?;
    archive.sweep_chunks(&catalog, observe)?;
    Ok(Pruned { removed, kept: catalog.backups.len(), pinned, first_lsn })
}

/// The index of the oldest backup that `retention` keeps. `None` if no backup leads to the current timeline.
fn oldest_wanted(catalog: &Catalog, retention: Retention, now: Time) -> Option<usize> {
    let leading_to = |timeline: &Timeline| -> Vec<(usize, &Backup)> {
        catalog.backups.iter().enumerate().filter(|(_, backup)| catalog.leads_to(backup, timeline)).collect()
    };
    let count = retention.count.map_or(1, NonZeroUsize::get);
    let by_count = leading_to(catalog.current()).iter().rev().take(count).next_back()?.0;
    let Some(since) = retention.age.map(|age| now - age) else { return Some(by_count) };
    // A restore to a time follows the timeline that was in use then, which a later restore may have left behind.
    let replaced = catalog.timelines.windows(2).filter(|pair| pair[1].started_at > since).map(|pair| &pair[0]);
    let by_age = replaced.chain([catalog.current()]).filter_map(|timeline| {
        let backups = leading_to(timeline);
        // A backup whose clock was wrong must neither take those before it along, nor keep them for ever.
        let dated = backups.iter().filter(|(_, backup)| backup.finished_at <= now);
        dated.take_while(|(_, backup)| backup.finished_at <= since).last().or(backups.first()).map(|it| it.0)
    });
    by_age.chain([by_count]).min()
}

/// Returns how many backups stay only because they are in use.
pub(crate) fn forget(archive: &Archive, catalog: &mut Catalog, retention: Retention, now: Time) -> Result<usize> {
    catalog.pins.retain(|pin| pin.expires_at > now && !retention.drops_pins);
    let Some(wanted) = oldest_wanted(catalog, retention, now) else { return Ok(0) };
    let is_in_use = |backup: &Backup| {
        catalog.reservation.as_ref().is_some_and(|it| it.backup == Some(backup.id))
            || catalog.pins.iter().any(|pin| pin.backup == Some(backup.id))
    };
    let oldest = catalog.backups[..wanted].iter().position(is_in_use).unwrap_or(wanted);
    catalog.backups.drain(..oldest);
    catalog.kept_from = catalog.kept_from.max(Some(catalog.backups[0].order()));
    forget_wal(archive, catalog).map(|()| wanted - oldest)
}

fn forget_wal(archive: &Archive, catalog: &mut Catalog) -> Result<()> {
    let Some(kept) = catalog.backups.iter().map(|backup| catalog.first_needed(backup.order())).min().flatten() else {
        return Err(archive.refuse(ErrorKind::Corrupt, "it lacks the WAL of one of its backups: nothing was removed"));
    };
    // A backup that does not know its start yet keeps all.
    let running = catalog.pins.iter().filter_map(|pin| pin.upload).map(|it| catalog.first_needed(it.start?));
    let Some(needed) = running.fold(Some(kept), Ord::min) else { return Ok(()) };
    let standbys = archive.standbys(catalog)?.into_iter().map(|standby| (standby.timeline, standby.position));
    let (id, start) = standbys.fold(needed, Ord::min);
    catalog.timelines.retain(|timeline| timeline.id >= id);
    let oldest = &mut catalog.timelines[0];
    oldest.first_lsn = archive.locate(oldest, start)?;
    oldest.start = start;
    Ok(())
}

#[cfg(test)]
mod tests {
    use btrlog::Document;

    use super::*;

    /// Backup 0 finished at 3 and leads to timeline 3. Timeline 5 replaced that at 5, and has backup 1 from 7.
    #[test]
    fn an_age_keeps_the_backup_of_each_timeline_that_was_in_use() {
        let mut catalog = Catalog::decode("catalog", include_bytes!("archive/catalog.golden")).unwrap();
        let oldest = |catalog: &Catalog, since: u64| {
            let retention = Retention { age: Some(Duration::from_micros(10 - since)), ..Default::default() };
            oldest_wanted(catalog, retention, Time(1_798_500_000_000_010)).unwrap()
        };
        assert_eq!([0, 4, 5, 9].map(|since| oldest(&catalog, since)), [0, 0, 1, 1]);
        // Now it leads to timeline 5 too, and a restore to any time before 7 needs it.
        catalog.backups[0].end = crate::Position(0x100300);
        assert_eq!([5, 6, 7, 9].map(|since| oldest(&catalog, since)), [0, 0, 1, 1]);
        catalog.backups.push(Backup { finished_at: Time(1), ..catalog.backups[1].clone() });
        assert_eq!([5, 9].map(|since| oldest(&catalog, since)), [0, 2], "the last has a slow clock");
        catalog.backups[0].finished_at = Time(1_899_000_000_000_000);
        assert_eq!(oldest(&catalog, 9), 2, "the first has a fast clock");
    }
}
