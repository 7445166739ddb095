//! Rebuilding a server's directory from the store and the log.

mod backup_manifest;
mod backup_wal;
mod config;
mod directory;
mod inherited;
mod pin;
mod plan;

mod replay;
mod settings;
pub(crate) mod unpack;
mod untar;

use std::path::{Path, PathBuf};

use directory::Directories;
use plan::Plan;
pub use plan::Target;

use replay::{Replay, Stop};

use crate::archive::{Archive, Backup, Branch, Catalog, Reservation, STANDBY_EXPIRY};

use crate::primary_check::{NoPrimary, PrimaryCheck};
use crate::{Bounds, Error, Event, Observer, Position, Result, Route, Time, fence};
use btrlog::{ErrorKind, Nonce};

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
    /// Leaves them alone too, and makes a server that follows the log.
    pub standby: Option<Route>,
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
    /// The timeline that is reserved for the restored server. A copy or a standby gets none.
    pub new_timeline: Option<u32>,
}

impl Restore {
    /// The old primary is fenced last, when all else has been read, checked and written.
    pub fn run(&self, archive: &Archive, observe: Observer<'_>) -> Result<Restored> {
        let outcome = self.restore(archive, observe);
        outcome.inspect_err(|_| self.standby.iter().for_each(|standby| _ = archive.forget_standby(&standby.name)))
    }

    fn fences(&self) -> bool {
        !self.is_copy && self.standby.is_none()
    }

    /// The second call finds out if a prune has come between the plan and the first.
    fn keep_wal(&self, archive: &Archive, backup: &Backup) -> Result<()> {
        let keep = |it: &Route| archive.keep_for_standby(&it.name, backup.timeline, backup.start, STANDBY_EXPIRY);
        self.standby.iter().try_for_each(keep)
    }

    fn restore(&self, archive: &Archive, observe: Observer<'_>) -> Result<Restored> {
        let catalog = archive.catalog()?;
        let plan = Plan::choose(archive, &catalog, self)?;
        settings::check(self, archive.log.name())?;
        let mut directories = Directories::prepare(&self.directory)?;
        let lease = pin::pin(archive, &plan.backup, observe)?;
        archive.check_presence(&plan.backup)?;
        self.keep_wal(archive, &plan.backup)?;
        let check = (self.fences() && !self.takes_over).then(|| PrimaryCheck::begin(archive)).transpose()?;
        let mut replay = Replay::new(archive, &catalog, &plan, self.target);
        let stop = replay.advance(&catalog)?;
        directories.add_tablespaces(self, &plan.backup, &stop)?;
        let no_primary = check.map(PrimaryCheck::conclude).transpose()?;
        self.warn(archive, &catalog, observe)?;
        let control_file = unpack::unpack(archive, &plan.backup, &directories, observe)?;
        if plan.backup.content.is_some() {
            backup_wal::write(archive, &catalog, &plan.backup, &directories.patches(&stop), directories.data())?;
        }
        if plan.backup.is_from_standby() {
            inherited::clear_standby_settings(directories.data())?;
        }
        let mut work = Work { restore: self, archive, plan: &plan, directories, control_file, observe };
        if !self.fences() {
            self.keep_wal(archive, &plan.backup)?;
            let restored = work.finish(&catalog, stop, None)?;
            pin::leave_for_recovery(lease.filter(|_| self.is_copy), observe);
            return Ok(restored);
        }

        work.directories.sync()?;
        no_primary.map(NoPrimary::confirm).transpose()?;
        let reservation = fence::fence(archive, &catalog, Nonce::random()?, Some(&plan.backup), 0)?;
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
            let problem = format!("the server was replaced at {fenced_at}, and no bridge has streamed the new one");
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
        let patches = self.directories.patches(&stop);
        let patches = Some(&patches).filter(|it| !it.bytes.is_empty());
        let until = stop.last.end;
        let path = patches.map(|_| Path::new(settings::PATCHES_FILE));
        let bounds = Bounds { until: Some(until), new_timeline, patches: path, is_for_standby: false };
        let (directory, lasting) = (self.directories.data(), settings::lasting(restore, archive, catalog));
        match &restore.standby {
            // It gets the WAL as it is, so each tablespace goes where its record says.
            Some(_) if patches.is_some() => {
                let advice = "take a new backup, and restore from that";
                return Err(Error::invalid(format!(
                    "a standby cannot move a tablespace that is newer than its backup: {advice}"
                )));
            }
            Some(standby) => settings::write_standby(directory, standby, &lasting)?,
            None => {
                let recovery = settings::recovery(restore, archive.log.name(), stop.timeline, stop.last.start, bounds);
                settings::write(directory, &recovery, &lasting, patches)?;
            }
        }
        settings::mend_paths(directory, observe)?;
        self.directories.finish(&self.control_file, observe)?;
        Ok(Restored { backup: backup.clone(), timeline: timeline.id, until, reaches_end: stop.is_end, new_timeline })
    }
}
