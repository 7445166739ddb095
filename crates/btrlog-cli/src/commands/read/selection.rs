//! Which records `read` prints.

use std::ops::Bound;
use std::time::SystemTime;

use btrlog::blocking::{Log, Scan};
use btrlog::{ErrorKind, Lsn, Record};

use crate::failure::{Failure, Result};
use crate::{output, times};

#[derive(Debug, clap::Args)]
pub struct Selection {
    /// The first record to print [default: the first that has not been trimmed]
    #[arg(long, value_name = "LSN", allow_negative_numbers = true)]
    from: Option<Lsn>,
    /// The last record to print
    #[arg(long, value_name = "LSN", allow_negative_numbers = true)]
    to: Option<Lsn>,
    /// Only records of this time or later: 2026-03-01T14:30:00Z, "2026-03-01 16:30+02:00", or an age such as 10m
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, value_parser = times::parse)]
    since: Option<SystemTime>,
    /// Only records before this time
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, value_parser = times::parse)]
    until: Option<SystemTime>,
    /// Start this many records before the end
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    last: Option<u64>,
    /// Wait for new records
    #[arg(long, short)]
    pub follow: bool,
    /// Be content with the records that can be had now, such as those in the store while the nodes are down
    #[arg(long, conflicts_with = "follow")]
    partial: bool,
}

impl Selection {
    pub fn check(&self) -> Result<()> {
        let problem = if let Some((from, to)) = self.from.zip(self.to).filter(|(from, to)| from > to) {
            format!("--from {from} is after --to {to}: swap them")
        } else if let Some((since, until)) = self.since.zip(self.until).filter(|(since, until)| since > until) {
            format!("--since {} is after --until {}: swap them", times::show(since), times::show(until))
        } else {
            return Ok(());
        };
        Err(Failure::new(ErrorKind::Invalid, problem))
    }

    /// Whether it ends without a signal.
    pub fn has_end(&self) -> bool {
        !self.follow || self.to.is_some() || self.until.is_some()
    }

    /// A scan has such records if they have committed since it was planned.
    #[inline]
    pub fn is_too_early(&self, record: &Record) -> bool {
        self.since.is_some() && record.time() < self.since
    }

    #[inline]
    pub fn is_too_late(&self, record: &Record) -> bool {
        self.until.is_some() && record.time() >= self.until
    }

    /// `saved` takes the place of `--from`. Also returns false if the scan is known to stop short of the log's end.
    pub fn scan(&self, log: &Log, saved: Option<Lsn>) -> Result<(Scan, bool)> {
        let mut from = saved.or(self.from).map(|from| from.max(1));
        let mut to = self.to.unwrap_or(Lsn::MAX);
        if self.since.or(self.until).is_some() {
            warn_of_untimed(log, from)?;
        }
        if let Some(since) = self.since {
            from = from.max(Some(self.seek(log, since)?));
        }
        // A follower or a partial scan may yet meet records that the search has not seen.
        let is_end_known = !self.follow && !self.partial;
        let until = self.until.filter(|_| is_end_known || self.last.is_some());
        let too_late = until.map_or(Ok(Lsn::MAX), |until| self.seek(log, until))?;
        let mut is_complete = true;
        if let Some(count) = self.last {
            let (info, end_max) = (log.info()?, to.min(too_late - 1));
            let mut end = end_max.min(info.committed_lsn);
            if !(info.complete || self.partial || end == end_max) {
                // Later records may have been acknowledged, which only a scan finds out.
                end = log.scan(end + 1..=end_max).try_fold(end, |_, record| record.map(|record| record.lsn()))?;
            }
            from = Some((end + 1).saturating_sub(count).max(from.unwrap_or(info.first_lsn)));
            if !self.follow {
                // Records that commit meanwhile would make it more than were asked for.
                is_complete = info.complete || end == to || too_late <= info.committed_lsn || !self.partial;
                to = end;
            }
        } else if until.is_some() {
            to = to.min(too_late - 1);
        }
        let range = (from.map_or(Bound::Unbounded, Bound::Included), Bound::Included(to));
        let scan = match (self.follow, self.partial) {
            (true, _) => log.follow(range),
            (_, true) => log.scan_partial(range),
            _ => log.scan(range),
        };
        Ok((scan, is_complete))
    }

    /// The library's search needs the nodes for a time beyond the archive, and `--partial` must do without them.
    fn seek(&self, log: &Log, time: SystemTime) -> Result<Lsn> {
        if !self.partial {
            return Ok(log.seek(time)?);
        }
        let info = log.info()?;
        let archived = info.archived_lsn;
        if info.complete || archived >= info.first_lsn && log.read(archived)?.time() >= Some(time) {
            return Ok(log.seek(time)?);
        }
        let mut next = info.first_lsn.max(archived + 1);
        for record in log.scan_partial(next..) {
            if record?.time() >= Some(time) {
                break;
            }
            next += 1;
        }
        Ok(next)
    }
}

/// Records without a time come before all others, so the first one tells.
fn warn_of_untimed(log: &Log, from: Option<Lsn>) -> Result<()> {
    let first = log.info()?.first_lsn.max(from.unwrap_or(0));
    // A record that cannot be read must not fail a command that may not need it.
    if log.scan_partial(first..=first).next().is_some_and(|record| record.is_ok_and(|it| it.time().is_none())) {
        output::warn(format!(
            "log {:?}: its oldest records are from before btrlog kept times, and count as earlier than any time; choose \
             among them with --from and --to",
            log.name()
        ));
    }
    Ok(())
}
