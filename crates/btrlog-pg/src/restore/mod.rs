//! Rebuilding a server's directory from the store and the log.

mod directory;
mod plan;
mod settings;
mod unpack;

use std::path::PathBuf;

use btrlog::ErrorKind;
use directory::Directories;
pub use plan::Target;
use plan::{Course, Stop};

use crate::archive::{Archive, Backup, Catalog, Reservation};
use crate::backup::nonce;
use crate::{Bounds, Error, Event, Observer, Position, Result};

#[derive(Debug)]
pub struct Restore {
    pub directory: PathBuf,
    pub target: Target,
    pub timeline: Option<u32>,
    pub backup: Option<String>,
    /// Where each tablespace was, and where it goes.
    pub tablespaces: Vec<(String, PathBuf)>,
    /// Leaves the log and its primary alone.
    pub is_copy: bool,
    /// The words that run `btrlog pg fetch-wal` on this store, from any directory.
    pub fetch_command: Vec<String>,
}

#[derive(Debug)]
pub struct Restored {
    pub backup: Backup,
    /// The one that recovery follows.
    pub timeline: u32,
    /// Recovery reads no further.
    pub until: Position,
    /// Whether it replays all that the timeline has.
    pub reaches_end: bool,
    /// `None` for a copy.
    pub new_timeline: Option<u32>,
}

impl Restore {
    pub fn run(&self, archive: &Archive, observe: Observer<'_>) -> Result<Restored> {
        // Whatever can be refused is refused before the primary is fenced.
        let catalog = archive.catalog()?;
        let course = Course::choose(archive, &catalog, self, None)?;
        let directories = Directories::prepare(self, &course.backup)?;
        archive.check_presence(&course.backup)?;
        settings::check(self, archive.log.name())?;
        if self.is_copy {
            return self.fill(archive, &catalog, course, directories, None, observe);
        }
        if self.target != Target::End {
            // An end that is uncertain is settled by the fence.
            course.stop(archive, &catalog, self.target).err().filter(|it| !it.is_transient()).map_or(Ok(()), Err)?;
        }
        let (catalog, new_timeline) = self.fence(archive, &catalog, &course.backup)?;
        Course::choose(archive, &catalog, self, Some(course.backup.id))
            .and_then(|course| self.fill(archive, &catalog, course, directories, Some(new_timeline), observe))
            .map_err(|error| Error::new(error.kind, format!("{error}. The old primary is fenced, so restore again")))
    }

    fn fill(
        &self,
        archive: &Archive,
        catalog: &Catalog,
        course: Course,
        mut directories: Directories,
        new_timeline: Option<u32>,
        observe: Observer<'_>,
    ) -> Result<Restored> {
        if !archive.log.info()?.forced_ends.is_empty() {
            observe(Event::Warning("the log was once closed by force, which may have lost commits".into()));
        }
        let (stop, until) = course.stop(archive, catalog, self.target)?;
        let control_file = unpack::unpack(archive, &course.backup, &directories, observe)?;
        let bounds = Bounds { until: Some(until), new_timeline };
        let recovery = settings::recovery(self, archive.log.name(), course.timeline.id, stop, bounds);
        settings::write(directories.data(), &recovery, &settings::lasting(self, archive, catalog), observe)?;
        directories.finish(&control_file, observe)?;
        let reaches_end = matches!(stop, Stop::After(_));
        Ok(Restored { backup: course.backup, timeline: course.timeline.id, until, reaches_end, new_timeline })
    }

    /// Reserves a timeline for the new server, and makes that the log's term. No bridge of an older server can then
    /// commit or come back. Returns the catalog as it is after that.
    fn fence(&self, archive: &Archive, before: &Catalog, backup: &Backup) -> Result<(Catalog, u32)> {
        let (id, term) = (nonce()?, archive.log.info()?.term);
        let own = |catalog: &Catalog| catalog.reservation.as_ref().filter(|it| it.id == id).map(|it| it.timeline);
        let reserved = archive.update(|catalog| {
            if own(catalog).is_none() {
                let course = Course::choose(archive, catalog, self, Some(backup.id))?;
                let rewinds = self.target != Target::End || course.timeline.id != catalog.current().id;
                let last = catalog.reservation.as_ref().map_or(catalog.current().id, |it| it.timeline);
                let timeline = u32::try_from(term.max(last.into()).saturating_add(1))
                    .map_err(|_| archive.refuse(ErrorKind::Conflict, "its term is no timeline: restore with --copy"))?;
                catalog.reservation = Some(Reservation { id, timeline, backup: backup.id, rewinds });
            }
            Ok(())
        })?;
        let replaced =
            || archive.refuse(ErrorKind::Fenced, "another restore or server has just taken it: use that one");
        let taken = archive.log.take_over_in_term(own(&reserved).ok_or_else(replaced)?.into());
        // Or the old primary's bridge would be refused, with no server to replace it. Should the takeover have landed
        // after all, the term refuses it.
        let withdraw = |catalog: &mut Catalog| {
            if own(catalog).is_some() {
                catalog.reservation = before.reservation.clone().filter(|it| it.timeline > catalog.current().id);
            }
            Ok(())
        };
        taken.inspect_err(|_| _ = archive.update(withdraw))?.close()?;
        let catalog = archive.catalog()?;
        own(&catalog).map(|timeline| (catalog, timeline)).ok_or_else(replaced)
    }
}
