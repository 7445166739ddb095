//! Taking the log from the old primary, and keeping it for the one that is restored or promoted.

use btrlog::{ErrorKind, Nonce};

use crate::archive::{Archive, Backup, Branch, Catalog, Reservation};
use crate::{Error, Result};

fn replaced(archive: &Archive) -> Error {
    archive.refuse(ErrorKind::Fenced, "another restore, promotion or server has just taken it: use that one")
}

/// Reserves a timeline for the new server, and makes that the log's term. No bridge of an older server can then
/// commit or come back. `planned` is the catalog that the caller has gone by, and the timeline lies `above` that one.
/// A call with the `id` of one that was cut short completes that.
pub fn fence(
    archive: &Archive,
    planned: &Catalog,
    id: Nonce,
    backup: Option<&Backup>,
    above: u32,
) -> Result<Reservation> {
    let term = archive.log.info()?.term;
    let mut before = None;
    let own = |catalog: &Catalog| catalog.reservation.clone().filter(|it| it.id == id);
    let reserved = archive.update(|catalog| {
        if own(catalog).is_some() {
            return Ok(());
        }
        let reserved = |catalog: &Catalog| catalog.reservation.as_ref().map(|it| it.timeline);
        if catalog.current().id != planned.current().id || reserved(catalog) > reserved(planned) {
            return Err(replaced(archive));
        }
        if let Some(backup) = backup.filter(|backup| !catalog.backups.contains(backup)) {
            let problem = format!("backup {} has just been pruned, and nothing was fenced: restore again", backup.id);
            return Err(archive.refuse(ErrorKind::Trimmed, problem));
        }
        let last = catalog.reservation.as_ref().map_or(catalog.current().id, |it| it.timeline).max(above);
        let timeline = u32::try_from(term.max(last.into()).saturating_add(1))
            .map_err(|_| archive.refuse(ErrorKind::Conflict, "its term is no timeline: restore with --copy"))?;
        before =
            catalog.reservation.replace(Reservation { id, timeline, backup: backup.map(|it| it.id), branch: None });
        Ok(())
    })?;
    let reservation = own(&reserved).ok_or_else(|| replaced(archive))?;
    // A failed takeover withdraws the reservation, or the old primary's bridge would be refused with no server to
    // replace it. Should the takeover have landed after all, the term refuses that bridge.
    let withdraw = |catalog: &mut Catalog| {
        if own(catalog).is_some() {
            catalog.reservation = before.clone().filter(|it| it.timeline > catalog.current().id);
        }
        Ok(())
    };
    let taken = archive.log.take_over_in_term(reservation.timeline.into());
    taken.inspect_err(|_| _ = archive.update(withdraw))?.close()?;
    Ok(reservation)
}

/// Returns the catalog as it is after that.
pub fn record_branch(archive: &Archive, reservation: &Reservation, branch: Branch) -> Result<Catalog> {
    archive.update(|catalog| {
        let own = catalog.reservation.as_mut().filter(|it| it.id == reservation.id);
        own.ok_or_else(|| replaced(archive))?.branch = Some(branch);
        Ok(())
    })
}
