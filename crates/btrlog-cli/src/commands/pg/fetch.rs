//! `pg fetch-wal`, whose exit codes are PostgreSQL's: any from 1 to 125 means "the WAL ends here".

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use btrlog_pg::{Ahead, Bounds, Position};
use clap::Args;

use crate::failure::{Failure, Result};
use crate::options::Global;
use crate::units;

const ABSENT: u8 = 1;
const FAILURE_BASE: u8 = 200;
/// It is set for the process that fetches ahead, which has the arguments of the call that started it.
const WORKER_VARIABLE: &str = "BTRLOG_FETCH_WORKER";

#[derive(Debug, Args)]
#[command(after_help = "Exit codes: 0 written, 1 the file does not exist, else 200 plus the usual code. \
                        In a standby's directory, every failure is 1.")]
pub struct FetchWal {
    /// The log's name
    name: String,
    /// The file's name, %f
    file: String,
    /// Where to write it, %p
    path: PathBuf,
    /// Set by `pg restore`: the WAL ends exactly here
    #[arg(long, value_name = "WAL_LSN")]
    until: Option<Position>,
    /// Set by `pg restore`: the timeline that it has reserved
    #[arg(long, value_name = "N")]
    new_timeline: Option<u32>,
    /// Set by `pg restore`: the changes to the WAL that move tablespaces
    #[arg(long, value_name = "FILE")]
    patches: Option<PathBuf>,
    /// With --until, fetch this much of the WAL that follows in the background, beside PATH. 0 turns that off
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = units::parse_size::<u64>)]
    ahead: u64,
}

/// Whether a command line that does not parse may have been meant as this command.
pub fn is_fetch(words: &[OsString]) -> bool {
    words.iter().any(|word| word == "fetch-wal")
}

/// Makes PostgreSQL stop, rather than open.
pub fn fatal(failure: Failure) -> Failure {
    Failure { code: FAILURE_BASE + failure.code, ..failure }
}

impl FetchWal {
    pub fn run(self, global: &Global) -> Result<()> {
        if std::env::var_os(WORKER_VARIABLE).is_some() {
            self.work(global);
            return Ok(());
        }
        // Rust's own code for a panic is 101.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report(panic);
            std::process::exit(i32::from(FAILURE_BASE) + 1);
        }));
        // A standby never takes a missing file for the end, and asks again. It must not stop at an outage of the store.
        let is_for_standby = self.until.is_none() && Path::new("standby.signal").exists();
        let exit = |failure| if is_for_standby { Failure { code: ABSENT, ..failure } } else { fatal(failure) };
        match self.fetch(global, is_for_standby).map_err(exit)? {
            true => Ok(()),
            false => Err(Failure { code: ABSENT, message: String::new() }),
        }
    }

    fn bounds(&self, is_for_standby: bool) -> Bounds<'_> {
        Bounds { until: self.until, new_timeline: self.new_timeline, patches: self.patches.as_deref(), is_for_standby }
    }

    fn fetch(&self, global: &Global, is_for_standby: bool) -> Result<bool> {
        let bounds = self.bounds(is_for_standby);
        let from_store =
            || Ok(btrlog_pg::fetch_wal(&super::archive(global, &self.name)?, &self.file, &self.path, bounds)?);
        let Some(until) = self.until.filter(|_| self.ahead > 0 && !is_for_standby) else { return from_store() };
        let ahead = Ahead::new(&self.file, &self.path);
        if ahead.take(global.timeout) {
            return Ok(true);
        }
        let is_found = from_store().inspect_err(|_| ahead.clear())?;
        // Without a worker, recovery is only slower.
        if is_found && let Ok(program) = std::env::current_exe() {
            let mut worker = Command::new(program);
            worker.args(std::env::args_os().skip(1)).env(WORKER_VARIABLE, "1");
            _ = ahead.restart(until, worker);
        }
        Ok(is_found)
    }

    /// It never fails: the next call meets the same fault and reports it. And a server that is a container's first
    /// process inherits this one, and would take any other exit for a crash.
    fn work(&self, global: &Global) {
        std::panic::set_hook(Box::new(|_| std::process::exit(0)));
        if let Ok(archive) = super::archive(global, &self.name) {
            _ = btrlog_pg::fetch_ahead(&archive, &self.file, self.bounds(false), self.ahead);
        }
    }
}
