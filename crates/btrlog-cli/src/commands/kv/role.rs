//! The flags that say whether a directory is its log's primary or a replica, and what each then has to do.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use btrlog::{ErrorKind, Lsn};
use btrlog_kv::{Db, Options};

use super::invalid;
use crate::failure::{Failure, Result};
use crate::{output, signals, stop_signal, units};

const HEADING: &str = "Replication options";
const POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Debug, clap::Args)]
pub struct Role {
    /// Make DIR the log's primary: fence the current one, and catch up from the log
    #[arg(long, global = true, help_heading = HEADING)]
    pub take_over: bool,
    /// Before writing, follow the log as a replica until it has no live primary, and then be that
    #[arg(long, global = true, help_heading = HEADING)]
    pub standby: bool,
    /// For get, scan, tables and check: bring DIR up to date as a replica first. It may be empty
    #[arg(long, global = true, help_heading = HEADING)]
    pub replica: bool,
    /// With --replica: wait, within --timeout, for this position, which `put --json` prints
    #[arg(long, global = true, help_heading = HEADING, value_name = "POSITION", allow_negative_numbers = true)]
    wait_for: Option<Lsn>,
    /// How long this primary may be silent before a standby takes over, from 100ms to 1h [default: 3s]
    #[arg(long, global = true, help_heading = HEADING, value_name = "DURATION", allow_hyphen_values = true)]
    #[arg(value_parser = units::parse_positive_duration)]
    lease: Option<Duration>,
    /// The name that `btrlog info` shows for this primary [default: HOST:PID]
    #[arg(long = "name", global = true, help_heading = HEADING, value_name = "HOLDER")]
    holder: Option<String>,
    /// The address that `btrlog info` shows for this primary
    #[arg(long, global = true, help_heading = HEADING)]
    address: Option<String>,
    /// From now on, keep what `copy` and `changes` need to go back this far, such as 7d; or `none`
    #[arg(long, global = true, help_heading = HEADING, value_name = "AGE", allow_hyphen_values = true)]
    #[arg(value_parser = |text: &str| units::parse_bound(text, units::parse_age))]
    retain: Option<units::Bound<Duration>>,
}

impl Role {
    /// The flags that were given, of those that only a primary uses.
    fn primary_flags(&self) -> impl Iterator<Item = &'static str> {
        let flags = [
            (self.take_over, "--take-over"),
            (self.standby, "--standby"),
            (self.lease.is_some(), "--lease"),
            (self.holder.is_some(), "--name"),
            (self.address.is_some(), "--address"),
            (self.retain.is_some(), "--retain"),
        ];
        flags.into_iter().filter_map(|(is_given, flag)| is_given.then_some(flag))
    }

    /// Any flag that was given. All are for a database with a log.
    pub fn any_flag(&self) -> Option<&'static str> {
        self.primary_flags()
            .chain(self.replica.then_some("--replica"))
            .chain(self.wait_for.map(|_| "--wait-for"))
            .next()
    }

    /// Refuses flags that would do nothing. `reads` is for get, scan, tables and check.
    pub fn check(&self, reads: bool) -> Result<()> {
        let ways = [(self.take_over, "--take-over"), (self.standby, "--standby"), (self.replica, "--replica")];
        if let [(_, one), (_, other), ..] = ways.iter().filter(|(is_given, _)| *is_given).collect::<Vec<_>>()[..] {
            return Err(invalid(format!("{one} and {other} exclude each other: drop one")));
        }
        match self.primary_flags().next() {
            _ if self.replica && !reads => Err(invalid("--replica is only for get, scan, tables and check: drop it")),
            _ if self.wait_for.is_some() && !self.replica => Err(invalid("--wait-for is for a replica: add --replica")),
            Some(flag) if reads && !self.take_over => {
                Err(invalid(format!("{flag} is for a primary, and this command only reads: drop it")))
            }
            _ => Ok(()),
        }
    }

    pub fn apply(&self, options: Options) -> Options {
        let options = self.lease.into_iter().fold(options, Options::lease);
        let options = self.holder.iter().fold(options, Options::name);
        let options = self.address.iter().fold(options, Options::address);
        self.retain.map(|age| age.0.unwrap_or_default()).into_iter().fold(options, Options::retain)
    }

    /// Waits for what the flags ask of a replica that has just been opened.
    pub fn prepare(&self, db: Db, log: &str, timeout: Duration) -> Result<Db> {
        if let Some(position) = self.wait_for
            && !db.wait_for(position, timeout)?
        {
            let message = format!(
                "the replica is at position {}, and has not reached {position} in time: check that, or raise --timeout",
                db.position()?
            );
            return Err(Failure::new(ErrorKind::Unavailable, message));
        }
        if self.standby {
            signals::on_stop(|| {})?;
            output::note(format!("standing by for {log}, at position {}", db.position()?));
            db.stand_by_while(|| stop_signal::received().is_none())?;
            if let Some(signal) = stop_signal::received() {
                db.close()?;
                signals::end_by(signal);
            }
            output::note(format!("took over {log}, at position {}", db.position()?));
        }
        Ok(db)
    }
}

/// Runs a primary's work. A signal ends the process as always, but first hands the log over, so that no standby has to
/// wait for the lease to run out.
pub fn handing_over_at_signal<T>(db: &Db, work: impl FnOnce() -> T) -> Result<T> {
    signals::on_stop(|| {})?;
    let (is_working, ended) = mpsc::channel::<()>();
    Ok(thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                if let Some(signal) = stop_signal::received() {
                    let _ = btrlog_kv::internal::hand_over(db);
                    signals::end_by(signal);
                }
            }
        });
        let _is_working = is_working;
        work()
    }))
}

/// `kv follow`, which a signal ends properly.
pub fn follow(db: &Db) -> Result<()> {
    while stop_signal::received().is_none() {
        if let Some(error) = db.lost_timeout(5 * POLL_INTERVAL) {
            return Err(error.into());
        }
    }
    Ok(())
}
