//! One connection's view of a logged database: when it may read, and where its commits reach the log.

mod pragma;
mod rollback;
mod wal;

use std::path::Path;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use btrlog::ErrorKind;
use rollback::Rollback;
use wal::Wal;

use crate::database::Database;
use crate::error::{Error, Result, code};
use crate::image::State;
use crate::local::now;
use crate::recovery::{self, Heading};
use crate::settings::Settings;
use crate::site::{Exclusive, Pause};
use crate::sqlite::{File, Lock};

/// For how long a reader waits while a replica's file is being changed. Applications expect no lock from that.
const REPLICA_PATIENCE: Duration = Duration::from_secs(5);

/// The files go before the database, whose last connection may start its closing.
pub struct Connection {
    rollback: Rollback,
    wal: Wal,
    file: Rc<File>,
    database: Database,
    allows_stale_reads: bool,
    /// With `synchronous=EXTRA`, the file is synced as if there were no log.
    keeps_syncs: bool,
}

impl Connection {
    pub fn new(database: Database, file: Rc<File>, settings: &Settings) -> Connection {
        let (rollback, wal) = Default::default();
        Connection {
            rollback,
            wal,
            file,
            database,
            allows_stale_reads: settings.allows_stale_reads,
            keeps_syncs: false,
        }
    }

    pub fn path(&self) -> &Path {
        self.database.site.path()
    }

    /// Called once a transaction has its snapshot. If the file is the primary now, that snapshot is not stale.
    #[inline]
    fn check_read(&self, now: u64) -> Result<()> {
        let site = &self.database.site;
        if self.allows_stale_reads {
            return Ok(());
        }
        site.check_running()?;
        if now < site.shared.lease_end.load(SeqCst) || site.shared.is_replica.is_set() {
            Ok(())
        } else {
            self.database.confirm()
        }
    }

    /// Fails while an earlier commit's outcome is not in the file.
    fn check_settled(&self) -> Result<()> {
        let site = &self.database.site;
        site.check_running()?;
        if site.shared.is_rewriting.is_set() || site.shared.committing_since.load(SeqCst) != 0 {
            let problem = "an earlier commit has failed, and may yet be in the log: try again, in a new connection if \
                           this one has locking_mode=EXCLUSIVE";
            return Err(Error::new(ErrorKind::Unavailable, problem));
        }
        Ok(())
    }

    /// False if another connection is in the way.
    pub fn lock_to_read(&mut self) -> Result<bool> {
        self.database.check_not_inherited()?;
        let (site, mut pause) = (&self.database.site, None);
        loop {
            // A standby that becomes the primary has the exclusive lock until just before it has a lease.
            let is_patient = site.shared.is_replica.is_set() || site.shared.lease_end.load(SeqCst) == 0;
            let is_locked = self.file.try_lock(Lock::Shared)?;
            // Whoever sets the flag has the exclusive lock, so that one has died or failed.
            if is_locked && !site.shared.is_rewriting.is_set() {
                return self.check_read(now()).map(|()| true).inspect_err(|_| _ = self.file.unlock(Lock::None));
            }
            self.file.unlock(Lock::None)?;
            site.check_running()?;
            let pause = pause.get_or_insert_with(Pause::new);
            match site.shared.is_replica.is_set() {
                false if is_locked => self.repair_file()?,
                _ if is_patient && pause.began.elapsed() < REPLICA_PATIENCE => pause.sleep(),
                _ => return Ok(false),
            }
        }
    }

    pub fn check_may_write(&self) -> Result<()> {
        self.database.check_not_inherited()?;
        if self.database.site.shared.is_replica.is_set() {
            return Err(Error::local(code::READONLY, "it is a replica: write to the primary"));
        }
        Ok(())
    }

    /// Finishes a commit in a rollback mode that has reached the log, and undoes one that has not.
    fn repair_file(&self) -> Result<()> {
        let (site, pause) = (&self.database.site, Pause::new());
        let (file, is_needed) = (site.open_file()?, || site.shared.is_rewriting.is_set());
        let lock = Exclusive::take(&file, || is_needed() && pause.began.elapsed() < site.settings.access.timeout);
        if !is_needed() {
            return Ok(());
        }
        let lock = lock?;
        let replayed = recovery::replay(site, &file, State::default(), Some(self.database.settle()?), true);
        replayed.map_err(|error| self.stop_unless_passing(error))?.install(site, &lock, Heading::Logged).map(drop)
    }

    /// Each further try would read the whole file, to no end.
    fn stop_unless_passing(&self, error: Error) -> Error {
        if error.may_pass() { error } else { self.database.site.stop(error) }
    }

    /// SQLite has finished a commit, in any mode.
    pub fn finish_commit(&mut self) -> Result<()> {
        self.finish_wal_commit()?;
        self.finish_rollback_commit()
    }
}
