//! Rebuilding a server's directory from the store and the log.

mod config;
mod directory;
mod fence;
mod plan;
mod primary_check;
mod replay;
mod settings;
mod unpack;

use std::path::{Path, PathBuf};

use directory::Directories;
use plan::Plan;
pub use plan::Target;
use primary_check::{NoPrimary, PrimaryCheck};
use replay::{Replay, Stop};

use crate::archive::{Archive, Backup, Branch, Catalog, Patches, Reservation};

use crate::{Bounds, Error, Event, Observer, Position, Result, Time};
use btrlog::ErrorKind;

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
    /// Fences a primary that is healthy too.
    pub takes_over: bool,
    /// The words that run `btrlog pg fetch-wal` on this store, from any directory.
    pub fetch_command: Vec<String>,
}

#[derive(Debug)]
pub struct Restored {
    pub backup: Backup,
    /// The timeline that recovery follows.
    pub timeline: u32,
    /// Recovery reads no further.
    pub until: Position,
    /// Whether it replays all that the timeline has.
    pub reaches_end: bool,
    /// The timeline that is reserved for the restored server. A copy gets none.
    pub new_timeline: Option<u32>,
}

impl Restore {
    /// The old primary is fenced last, when all else has been read, checked and written.
    pub fn run(&self, archive: &Archive, observe: Observer<'_>) -> Result<Restored> {
        let catalog = archive.catalog()?;
        let plan = Plan::choose(archive, &catalog, self)?;
        settings::check(self, archive.log.name())?;
        let mut directories = Directories::prepare(&self.directory)?;
        archive.check_presence(&plan.backup)?;
        let check = (!self.is_copy && !self.takes_over).then(|| PrimaryCheck::begin(archive)).transpose()?;
        let mut replay = Replay::new(archive, &catalog, &plan, self.target);
        let stop = replay.advance(&catalog)?;
        directories.add_tablespaces(self, &plan.backup, &stop)?;
        let no_primary = check.map(PrimaryCheck::conclude).transpose()?;
        self.warn(archive, &catalog, observe)?;
        let control_file = unpack::unpack(archive, &plan.backup, &directories, observe)?;
        let mut work = Work { restore: self, archive, plan: &plan, directories, control_file, observe };
        if self.is_copy {
            return work.finish(&catalog, stop, None);
        }

        work.directories.sync()?;
        no_primary.map(NoPrimary::confirm).transpose()?;
        let reservation = fence::fence(archive, &catalog, &plan.backup)?;
        let fenced_at = Time::now();
        let mut complete = || {
            let stop = replay.advance(&catalog)?;
            work.directories.add_tablespaces(self, &plan.backup, &stop)?;
            let branch = Branch { parent: stop.timeline, fork: stop.last.end, fenced_at };
            let catalog = fence::record_branch(archive, &reservation, branch)?;
            work.finish(&catalog, stop, Some(reservation.timeline))
        };
        complete().map_err(|error| match error.kind {
            // Another restore has won, and a further one would replace that.
            ErrorKind::Fenced => error,
            kind => Error::new(kind, format!("{error}. The old primary is fenced, so restore again")),
        })
    }

    fn warn(&self, archive: &Archive, catalog: &Catalog, observe: Observer<'_>) -> Result<()> {
        if !archive.log.info()?.forced_ends.is_empty() {
            observe(Event::Warning("the log was once closed by force, which may have lost commits".into()));
        }
        if let Some(Reservation { branch: Some(Branch { fenced_at, .. }), .. }) = catalog.reservation
            && matches!(self.target, Target::Time(time) if time > fenced_at)
        {
            let problem =
                format!("a restore replaced the server at {fenced_at}, and no bridge has streamed the new one");
            observe(Event::Warning(format!("{problem}, so this is the old one")));
        }
        Ok(())
    }
}

/// A backup that has been unpacked.
struct Work<'a> {
    restore: &'a Restore,
    archive: &'a Archive,
    plan: &'a Plan,
    directories: Directories,
    control_file: Vec<u8>,
    observe: Observer<'a>,
}

impl Work<'_> {
    fn finish(&mut self, catalog: &Catalog, stop: Stop, new_timeline: Option<u32>) -> Result<Restored> {
        let Work { restore, archive, plan: Plan { backup, timeline }, observe, .. } = *self;
        let moved = stop.tablespaces.iter().map(|it| &it.1).filter(|it| self.directories.has_moved(it));
        let patches = Patches { bytes: moved.flat_map(|it| it.patches.bytes.clone()).collect() };
        let patches = Some(&patches).filter(|it| !it.bytes.is_empty());
        let until = stop.last.end;
        let bounds =
            Bounds { until: Some(until), new_timeline, patches: patches.map(|_| Path::new(settings::PATCHES_FILE)) };
        let recovery = settings::recovery(restore, archive.log.name(), stop.timeline, stop.last.start, bounds);
        let lasting = settings::lasting(restore, archive, catalog);
        settings::write(self.directories.data(), &recovery, &lasting, patches, observe)?;
        self.directories.finish(&self.control_file, observe)?;
        Ok(Restored { backup: backup.clone(), timeline: timeline.id, until, reaches_end: stop.is_end, new_timeline })
    }
}
