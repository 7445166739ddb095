//! What keeps the log, and the time to recover or restore, bounded.

use std::time::{Duration, Instant, SystemTime};

use btrlog::{ErrorKind, Lsn};

use super::primary::Primary;
use crate::error::Result;
use crate::history::{Catalog, NAME};
use crate::site::Site;

const SYNC_INTERVAL: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// From this urgency on, closing waits for a snapshot. Otherwise short-lived processes would never finish one.
const OVERDUE: f64 = 3.0;

/// Syncs the file now and then, in place of every commit.
#[derive(Debug)]
pub struct Syncer {
    pub synced: Lsn,
    synced_at: Instant,
}

impl Syncer {
    pub fn new(site: &Site) -> Result<Syncer> {
        Ok(Syncer { synced: site.sidecar.existing_anchor()?.synced.lsn, synced_at: Instant::now() })
    }

    pub fn is_due(&self, site: &Site) -> bool {
        self.synced_at.elapsed() >= SYNC_INTERVAL && site.shared.progress().settled.lsn > self.synced
    }

    pub fn sync(&mut self, site: &Site) -> Result<()> {
        let settled = site.shared.progress().settled;
        self.synced_at = Instant::now();
        if settled.lsn > self.synced {
            // After a failed sync the kernel may have dropped the pages, so a later one would prove nothing.
            let file = site.open_file()?;
            file.sync().map_err(|error| site.stop(error))?;
            site.anchor_at(&file, settled, site.shared.is_replica.is_set())?;
            self.synced = settled.lsn;
        }
        Ok(())
    }
}

#[derive(Debug)]
pub struct Upkeep {
    /// The store's may be newer, after a failure.
    catalog: Catalog,
    pub syncer: Syncer,
    /// Where the hold has been put.
    held: Option<Lsn>,
    /// After a failure, nothing is tried before this.
    retry_at: Instant,
    /// Snapshots that are due by age alone take at most a tenth of the time.
    rested_at: Instant,
}

impl Upkeep {
    pub fn new(site: &Site, catalog: Catalog) -> Result<Upkeep> {
        let now = Instant::now();
        Ok(Upkeep { catalog, syncer: Syncer::new(site)?, held: None, retry_at: now, rested_at: now })
    }

    fn urgency(&self, site: &Site) -> f64 {
        let now = if Instant::now() < self.rested_at { self.catalog.newest().time() } else { SystemTime::now() };
        self.catalog.urgency(site.shared.progress().position, now)
    }

    fn expired(&self, site: &Site, mut catalog: Catalog) -> Catalog {
        catalog.retain_ms = site.settings.retain.map_or(catalog.retain_ms, |it| it.as_millis() as u64);
        catalog.primary = site.home.clone();
        catalog.expire(SystemTime::now());
        catalog
    }

    /// The first record that a restore, or this file's recovery, needs.
    fn needed(&self) -> Lsn {
        self.catalog.snapshots[0].position.lsn.min(self.syncer.synced) + 1
    }

    pub fn is_due(&self, site: &Site) -> bool {
        Instant::now() >= self.retry_at
            && (self.syncer.is_due(site)
                || self.urgency(site) >= 1.0
                || self.held != Some(self.needed())
                || self.expired(site, self.catalog.clone()) != self.catalog)
    }

    pub fn is_overdue(&self, site: &Site) -> bool {
        self.urgency(site) >= OVERDUE && Instant::now() >= self.retry_at
    }

    pub fn run(&mut self, primary: &Primary) -> Result<()> {
        let is_snapshot_due = self.urgency(&primary.site) >= 1.0;
        // Retention and syncs must go on while snapshots fail.
        let taken = if is_snapshot_due { self.take_snapshot(primary) } else { Ok(()) };
        taken.and(self.tidy(primary)).inspect_err(|_| self.retry_at = Instant::now() + RETRY_INTERVAL)
    }

    pub fn snapshot_now(&mut self, primary: &Primary) -> Result<Lsn> {
        self.take_snapshot(primary)?;
        self.tidy(primary).map(|()| self.catalog.newest().position.lsn)
    }

    fn take_snapshot(&mut self, primary: &Primary) -> Result<()> {
        let (site, began) = (&*primary.site, Instant::now());
        let (file, settled) = (site.open_file()?, site.shared.progress().settled);
        let (end, check) = (|| primary.settle(), || primary.check_open());
        let taken = site.history.take_snapshot(self.catalog.newest(), (&file, settled), site.directory(), end, check);
        let mut catalog = self.catalog.clone();
        catalog.add(taken?.ok_or_else(|| site.stop(site.diverged()))?);
        self.rested_at = Instant::now() + began.elapsed() * 9;
        self.publish(primary, catalog)
    }

    /// The catalog forgets first, so that it never names what is gone.
    fn publish(&mut self, primary: &Primary, catalog: Catalog) -> Result<()> {
        let (history, catalog) = (&primary.site.history, self.expired(&primary.site, catalog));
        if catalog != self.catalog {
            history.publish(primary.writer(), &catalog)?;
            self.catalog = catalog;
            history.sweep(&self.catalog)?;
        }
        Ok(())
    }

    fn tidy(&mut self, primary: &Primary) -> Result<()> {
        let (site, log) = (&*primary.site, &primary.site.history.log);
        primary.check_open()?;
        self.syncer.sync(site)?;
        self.publish(primary, self.catalog.clone())?;
        if self.held == Some(self.needed()) {
            return Ok(());
        }
        match log.hold(NAME, self.needed()) {
            // Somebody has released the hold and trimmed the log, so the snapshots from before that lead nowhere.
            Err(error) if error.kind() == ErrorKind::Trimmed => {
                self.take_snapshot(primary)?;
                let (first_lsn, mut catalog) = (log.info()?.first_lsn, self.catalog.clone());
                let useless = catalog.snapshots.iter().take_while(|it| it.position.lsn + 1 < first_lsn).count();
                catalog.snapshots.drain(..useless.min(catalog.snapshots.len() - 1));
                self.publish(primary, catalog)?;
                log.hold(NAME, self.needed())?;
            }
            outcome => outcome?,
        }
        primary.writer().trim(self.needed())?;
        self.held = Some(self.needed());
        Ok(())
    }
}
