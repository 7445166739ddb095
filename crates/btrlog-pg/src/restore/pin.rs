//! Keeping a prune from the backup that is being restored, and from its WAL.

use std::time::Duration;

use btrlog::ErrorKind;

use crate::archive::{Archive, Backup, Lease};
use crate::{Error, Event, Observer, Result};

/// The server of a copy may only read the store, so nobody renews or removes the pin while that recovers.
const RECOVERY_TIME: Duration = Duration::from_secs(24 * 3600);

fn warn(error: Error, observe: Observer<'_>) {
    observe(Event::Warning(format!(
        "a prune meanwhile may make this restore fail, since it cannot pin its backup: {error}"
    )));
}

/// `None` if the store takes no change, which a copy has no other need of.
pub fn pin(archive: &Archive, backup: &Backup, observe: Observer<'_>) -> Result<Option<Lease>> {
    let pinned = archive.pin(|catalog, _| match catalog.backups.contains(backup) {
        true => Ok((Some(backup.id), None)),
        false => {
            Err(archive.refuse(ErrorKind::Trimmed, format!("backup {} has just been pruned: restore again", backup.id)))
        }
    });
    match pinned {
        Ok((lease, _)) => Ok(Some(lease)),
        Err(error) if error.kind == ErrorKind::Trimmed => Err(error),
        Err(error) => {
            warn(error, observe);
            Ok(None)
        }
    }
}

pub fn leave_for_recovery(lease: Option<Lease>, observe: Observer<'_>) {
    if let Some(Err(error)) = lease.map(|lease| lease.leave_for(RECOVERY_TIME)) {
        warn(error, observe);
    }
}
