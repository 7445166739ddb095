//! A backup's way into the catalog. From its first step to its last, a pin keeps all that it will need.

use btrlog::{ErrorKind, Nonce};

use super::base::Base;
use super::files::{Files, malformed};
use super::upload::upload;
use crate::archive::{Archive, Backup, Catalog, Content, Folder, Lease, Need, Upload};
use crate::server::BackupPart;
use crate::{Error, Observer, Position, Result, Time};

pub struct Attempt<'a> {
    archive: &'a Archive,
    pub lease: Lease,
    folder: Folder,
    base: Option<Backup>,
    /// As it was when the pin entered it.
    catalog: Catalog,
    is_from_standby: bool,
}

/// A backup that is all in the store.
pub struct Stored {
    pub backup: Backup,
    needs: Vec<Need>,
}

impl<'a> Attempt<'a> {
    /// Pins the last backup as the base, and all WAL until `start_at` says from where it is needed.
    pub fn begin(archive: &'a Archive, is_full: bool, is_from_standby: bool) -> Result<Attempt<'a>> {
        let (lease, mut catalog) = archive.pin(|catalog, id: Nonce| {
            // A backup that overlapped a full one may be the later, but has none of its packs.
            let bases = catalog.backups.iter().filter_map(|it| Some((it.content.as_ref()?, it.id)));
            let base = bases.max_by_key(|it| (it.0.origin, it.0.folder)).map(|it| it.1).filter(|_| !is_full);
            Ok((base, Some(Upload { folder: Folder { serial: catalog.revision, id: id.0 }, start: None })))
        })?;
        let pin = lease.pin_in(&mut catalog)?.clone();
        let folder = pin.upload.expect("it has just been set").folder;
        let base = catalog.backups.iter().find(|backup| Some(backup.id) == pin.backup).cloned();
        Ok(Attempt { archive, lease, folder, base, catalog, is_from_standby })
    }

    pub fn load_base(&self, observe: Observer<'_>) -> Result<Base> {
        self.base.as_ref().map_or(Ok(Base::none()), |base| Base::load(self.archive, &self.catalog, base, observe))
    }

    pub fn start_at(&self, timeline: u32, start: Position) -> Result<()> {
        let narrowed = self.archive.update(|catalog| {
            catalog.first_needed((timeline, start)).ok_or_else(|| self.lacks_wal())?;
            self.lease.pin_in(catalog)?.upload = Some(Upload { folder: self.folder, start: Some((timeline, start)) });
            Ok(())
        });
        narrowed.map(drop)
    }

    fn lacks_wal(&self) -> Error {
        // A standby's backup starts at the primary's last checkpoint that it has replayed.
        let advice = if self.is_from_standby { "run CHECKPOINT on the primary, and try again" } else { "try again" };
        self.archive.refuse(ErrorKind::Trimmed, format!("it does not keep the WAL from this backup's start: {advice}"))
    }

    pub fn store(
        &self,
        base: Base,
        start: Position,
        mut next_part: impl FnMut() -> Result<BackupPart>,
        observe: Observer<'_>,
    ) -> Result<Stored> {
        let mut files = Files::new(|| self.lease.check().and_then(|()| next_part()));
        let uploaded = upload(self.archive, self.folder, base, &mut files, observe)?;
        let (timeline, end) = files.end.filter(|(_, end)| *end > start).ok_or_else(malformed)?;
        let content = Some(Content {
            folder: self.folder,
            base: self.base.as_ref().map(|base| base.id),
            origin: self.base.as_ref().and_then(|it| it.content.as_ref()).map_or(self.folder.serial, |it| it.origin),
            file_parts: uploaded.file_parts,
            need_parts: uploaded.need_parts,
            uploaded: uploaded.bytes,
            is_from_standby: self.is_from_standby,
        });
        let (id, finished_at, size) = (self.lease.id, Time::now(), uploaded.size);
        let backup = Backup { id, timeline, start, end, finished_at, size, tars: files.tars, content };
        Ok(Stored { backup, needs: uploaded.needs })
    }

    /// A backup may take hours, in which a pack that it has taken over may have been lost.
    pub fn check_presence(&self, stored: &Stored) -> Result<()> {
        self.archive.check_packs(&stored.needs).map_err(|error| match error.kind {
            ErrorKind::Corrupt => self.lost_its_base(),
            _ => error,
        })
    }

    fn lost_its_base(&self) -> Error {
        let problem = "a pack that this backup relies on has been lost or found damaged meanwhile: try again";
        self.archive.refuse(ErrorKind::Unavailable, problem)
    }

    /// If this fails too, a prune deletes the objects.
    pub fn discard(self) {
        _ = self.archive.discard(self.folder);
    }

    /// A failure has an unknown outcome, so it leaves the objects to `prune`.
    pub fn publish(self, Stored { backup, needs }: Stored) -> Result<Backup> {
        self.archive.update(|catalog| {
            if catalog.backups.contains(&backup) {
                return Ok(());
            }
            self.lease.pin_in(catalog)?;
            if needs
                .iter()
                .any(|need| need.pack.folder.serial < catalog.trusted_from && need.pack.folder != self.folder)
            {
                return Err(self.lost_its_base());
            }
            let wal = backup.start.floor(catalog.system.segment_size)..backup.end;
            catalog.timeline(backup.timeline).and_then(|it| catalog.pieces(it, wal)).ok_or_else(|| self.lacks_wal())?;
            catalog.pins.retain(|pin| pin.id != self.lease.id);
            catalog.backups.push(backup.clone());
            catalog.backups.sort_by_key(Backup::order);
            Ok(())
        })?;
        Ok(backup)
    }
}
