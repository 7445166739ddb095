//! A replica, and how it takes over from a primary that has gone.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use btrlog::ErrorKind;

use super::follower::{Follower, catch_up};
use super::primary::{Claim, Primary};
use super::upkeep::Syncer;
use crate::error::Result;
use crate::recovery::{self, Heading};
use crate::site::{Exclusive, Site};

#[derive(Debug)]
pub struct Replica {
    site: Arc<Site>,
    follower: Option<Follower>,
    syncer: Syncer,
    looked_at: Instant,
    vacant_since: Option<Instant>,
}

impl Replica {
    pub fn start(site: Arc<Site>) -> Result<Replica> {
        let (syncer, follower) = (Syncer::new(&site)?, Some(Follower::start(site.clone())?));
        Ok(Replica { site, follower, syncer, looked_at: Instant::now(), vacant_since: None })
    }

    /// Returns the primary that it has become.
    pub fn tick(&mut self, goes_on: impl Fn() -> bool) -> Result<Option<Primary>> {
        let site = self.site.clone();
        if self.follower.is_none() {
            self.follower = Some(Follower::start(site.clone())?);
        }
        if self.syncer.is_due(&site) {
            self.syncer.sync(&site)?;
        }
        if !goes_on() || !self.watch()? {
            return Ok(None);
        }
        self.vacant_since = None;
        match Claim::take(&site, &goes_on) {
            Err(error) if error.kind == ErrorKind::Conflict => Ok(None),
            claim => self.promote(claim?, goes_on).map(Some),
        }
    }

    /// Whether the log has been without a live writer for long enough. Another process beside the primary gets the
    /// first chance, and a restart gets the length of a lease.
    fn watch(&mut self) -> Result<bool> {
        let lease = self.site.settings.lease;
        if self.looked_at.elapsed() < lease / 6 {
            return Ok(false);
        }
        self.looked_at = Instant::now();
        if !self.site.is_standing_by()? {
            self.vacant_since = None;
            return Ok(false);
        }
        let info = self.site.history.log.info()?;
        let grace = match info.holder.filter(|_| info.open).map(|it| (it.lease, it.silence)) {
            None if !info.open => Some(lease),
            Some((Some(length), silence)) if silence.is_none_or(|it| it >= length) => Some(lease / 3),
            _ => None,
        };
        self.vacant_since = grace.map(|_| self.vacant_since.unwrap_or(self.looked_at));
        let grace = grace.map(|grace| grace.max(Duration::from_millis(300)));
        Ok(grace.zip(self.vacant_since).is_some_and(|(grace, since)| since.elapsed() >= grace))
    }

    fn promote(&mut self, claim: Claim, goes_on: impl Fn() -> bool) -> Result<Primary> {
        let site = &*self.site;
        self.follower = None;
        let mut catalog = site.history.claim_catalog(&claim.0)?.ok_or_else(|| site.history.no_database())?;
        // Another standby may be able to, if a reader here never finishes.
        let began = Instant::now();
        let goes_on = || goes_on() && began.elapsed() < site.settings.access.timeout;
        catch_up(site, Some(claim.last_lsn()), goes_on)?;
        let file = site.open_file()?;
        let lock = Exclusive::take(&file, goes_on)?;
        let progress = site.shared.progress();
        recovery::check_untouched(site, &file, &progress)?;
        catalog.primary = site.home.clone();
        site.history.publish(&claim.0, &catalog)?;
        // With the log's header it is no replica any more. Opening it again finishes what fails from here on.
        let finish = || {
            recovery::rewrite(site, &lock, Heading::Promoted, |_| Ok(progress.position))?;
            site.anchor_at(&file, progress.position, false)
        };
        site.shared.lease_end.store(0, SeqCst);
        site.shared.is_replica.set(false);
        finish().map_err(|error| site.stop(error))?;
        drop(lock);
        Primary::new(self.site.clone(), claim, catalog)
    }
}
