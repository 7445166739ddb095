//! The extension's own pragmas, and those of SQLite that it has a say in.

use std::time::{Duration, Instant};

use btrlog::ErrorKind;

use super::Connection;
use crate::error::{Error, Result};
use crate::report::last_error;

/// A replica wakes those who wait. A primary's commits do not, and neither does a stop.
const LOOK_INTERVAL: Duration = Duration::from_millis(10);

impl Connection {
    /// The one value that it gives, or `None` if it is left to SQLite.
    pub fn pragma(&mut self, name: &str, value: Option<&str>) -> Result<Option<String>> {
        let (name, value) = (name.to_ascii_lowercase(), value.map(str::to_ascii_lowercase));
        let shared = &self.database.site.shared;
        if name.starts_with("btrlog") {
            self.database.check_not_inherited()?;
        }
        Ok(Some(match (name.as_str(), value.as_deref()) {
            ("btrlog_position", None) => shared.progress().position.lsn.to_string(),
            ("btrlog_wait", Some(position)) => self.wait_for(position)?.to_string(),
            ("btrlog_role", None) if shared.is_stopped.is_set() => "stopped".into(),
            ("btrlog_role", None) => if shared.is_replica.is_set() { "replica" } else { "primary" }.into(),
            ("btrlog_snapshot", None) => self.check_may_write().and_then(|()| self.database.snapshot())?.to_string(),
            ("btrlog_error", None) => last_error().unwrap_or_default(),
            (name, _) if name.starts_with("btrlog") => {
                let known = "btrlog_position, btrlog_wait = POSITION, btrlog_role, btrlog_snapshot or btrlog_error";
                return Err(Error::invalid(format!("the extension has no such pragma: use {known}")));
            }
            // An application sets its mode on every connection, whichever role that turns out to have.
            ("journal_mode", Some(_)) if shared.is_replica.is_set() => {
                if shared.progress().position.is_wal { "wal" } else { "delete" }.into()
            }
            // SQLite takes any beginning of a mode's name.
            ("journal_mode", Some("o" | "of" | "off")) => {
                return Err(Error::invalid(
                    "without a journal, a commit that the log refuses could not be undone: choose WAL",
                ));
            }
            ("locking_mode", Some("exclusive")) if shared.is_replica.is_set() => {
                return Err(Error::invalid(
                    "an exclusive lock would keep the replica from following its log: leave it out",
                ));
            }
            ("locking_mode", Some("exclusive")) if !self.allows_stale_reads => {
                let problem = "with an exclusive lock SQLite reads its cache unasked, even after another machine has \
                               taken over: leave it out, or add stale_reads=on to the URI";
                return Err(Error::invalid(problem));
            }
            ("synchronous", Some(level)) => {
                self.keeps_syncs = matches!(level, "3" | "extra");
                return Ok(None);
            }
            _ => return Ok(None),
        }))
    }

    fn wait_for(&self, position: &str) -> Result<u64> {
        let (site, began) = (&self.database.site, Instant::now());
        let wanted = position.parse().map_err(|_| Error::invalid("give it a number from PRAGMA btrlog_position"))?;
        while !site.shared.wait_for(wanted, LOOK_INTERVAL) {
            site.check_running()?;
            if began.elapsed() >= site.settings.access.timeout {
                let reached = site.shared.progress().position.lsn;
                let problem =
                    format!("it is at position {reached}, not {wanted}: end its open transactions, or wait again");
                return Err(Error::new(ErrorKind::Unavailable, problem));
            }
        }
        Ok(site.shared.progress().position.lsn)
    }
}
