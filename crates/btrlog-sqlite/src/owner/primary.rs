//! The log's writer, which appends for all of a machine's connections.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use btrlog::blocking::Writer;
use btrlog::{ErrorKind, Lsn};

use super::socket::{Answer, Request};
use super::upkeep::Upkeep;
use crate::error::{Error, Result};
use crate::history::Catalog;
use crate::local::now;
use crate::site::{Site, lock};

/// A writer that gives the log back when it is dropped, so that nobody has to wait out its lease.
#[derive(Debug)]
pub struct Claim(pub Writer);

impl Claim {
    /// Waits out a writer that has died, but never evicts one that lives.
    pub fn take(site: &Site, goes_on: impl Fn() -> bool) -> Result<Claim> {
        let (log, options, began) = (&site.history.log, site.settings.writer_options(), Instant::now());
        match log.open_with(&options) {
            Err(error) if error.kind() == ErrorKind::Conflict => {}
            opened => return Ok(Claim(opened?)),
        }
        let holder = log.info()?.holder;
        let patience = holder.as_ref().and_then(|it| it.lease).unwrap_or_default() * 2 + Duration::from_secs(2);
        log.stand_by_while(&options, || began.elapsed() < patience && goes_on())?.map(Claim).ok_or_else(|| {
            let name = holder.map_or("another writer".into(), |holder| format!("{:?}", holder.name));
            let problem = format!("{name} has it, or its nodes are down: stop that one, or see `btrlog status`");
            site.history.refuse(ErrorKind::Conflict, problem)
        })
    }

    /// For a file that has been the primary. It fails if another has become that since.
    pub fn resume(site: &Site, goes_on: impl Fn() -> bool) -> Result<(Claim, Catalog)> {
        let own = |catalog: Catalog| match catalog.primary.id == site.home.id {
            true => Ok(catalog),
            false => Err(site.history.not_primary(&catalog)),
        };
        let claim = Claim::take(site, goes_on).or_else(|error| own(site.history.catalog()?).and(Err(error)))?;
        let catalog = site.history.claim_catalog(&claim.0)?.ok_or_else(|| site.history.no_database())?;
        Ok((claim, own(catalog)?))
    }

    pub fn last_lsn(&self) -> Lsn {
        self.0.next_lsn() - 1
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // Every commit is durable already. After a failure, the next writer merely has to take over.
        let _ = self.0.close();
    }
}

#[derive(Debug)]
pub struct Primary {
    pub site: Arc<Site>,
    claim: Claim,
    /// With this, a record of an attempt that has been given up cannot follow a `Settle`.
    appending: Mutex<()>,
    is_closing: AtomicBool,
    pub upkeep: Mutex<Upkeep>,
}

impl Primary {
    pub fn new(site: Arc<Site>, claim: Claim, catalog: Catalog) -> Result<Primary> {
        // The last writer may have lost a commit's first records.
        site.shared.next_attempt();
        let upkeep = Mutex::new(Upkeep::new(&site, catalog)?);
        let primary = Primary { site, claim, appending: Mutex::new(()), is_closing: false.into(), upkeep };
        primary.share_lease();
        Ok(primary)
    }

    pub fn writer(&self) -> &Writer {
        &self.claim.0
    }

    /// Lets every process read without asking, for as long as the lease is known to hold.
    pub fn share_lease(&self) {
        let (start, left) = (now(), self.writer().lease_left());
        self.site.shared.lease_end.fetch_max(start + left.as_nanos() as u64, SeqCst);
        if let Some(error) = self.writer().lost_timeout(Duration::ZERO) {
            self.depose(error.into());
        }
    }

    pub fn begin_closing(&self) {
        self.is_closing.store(true, SeqCst);
    }

    pub fn check_open(&self) -> Result<()> {
        match self.is_closing.load(SeqCst) {
            true => Err(Error::new(ErrorKind::Unavailable, "the process that has the log is closing it: try again")),
            false => self.site.check_running(),
        }
    }

    pub fn handle(&self, request: Request<'_>) -> Answer {
        if self.is_closing.load(SeqCst) {
            return Ok(None);
        }
        let answer = match request {
            Request::Append { attempt, record, is_last } => self.append(attempt, record, is_last),
            Request::Settle => self.settle().map(Some),
            Request::Confirm => {
                self.writer().confirm().map(|()| self.share_lease()).map(|()| Some(0)).map_err(Error::from)
            }
            Request::Snapshot => lock(&self.upkeep).snapshot_now(self).map(Some),
        };
        answer.map_err(|error| self.note(error))
    }

    /// Stops the database if `error` says that another has the log.
    pub fn note(&self, error: Error) -> Error {
        if error.kind == ErrorKind::Fenced && !self.site.shared.is_stopped.is_set() {
            self.depose(error)
        } else {
            error
        }
    }

    /// The client's own advice for a fenced writer is not for SQLite's users.
    fn depose(&self, error: Error) -> Error {
        let fenced = || self.site.history.refuse(error.kind, "a standby, a restore or `btrlog fence` has taken it");
        self.site.deposed(if error.kind == ErrorKind::Fenced { fenced() } else { error.clone() })
    }

    fn append(&self, attempt: u64, record: &[u8], is_last: bool) -> Answer {
        let appending = lock(&self.appending);
        if attempt != self.site.shared.attempt.load(SeqCst) {
            return Ok(None);
        }
        let lsn = self.writer().append(record)?;
        drop(appending);
        if is_last {
            self.writer().sync(lsn)?;
        }
        Ok(Some(lsn))
    }

    pub fn settle(&self) -> Result<Lsn> {
        let last = (lock(&self.appending), self.claim.last_lsn()).1;
        if last > self.writer().committed_lsn() {
            self.writer().sync(last)?;
        }
        Ok(last)
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        // A close hands the log over at once, with no wait for the lease.
        self.site.shared.lease_end.store(0, SeqCst);
    }
}
