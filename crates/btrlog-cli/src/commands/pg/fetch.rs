//! `pg fetch-wal`, whose exit codes are PostgreSQL's: any from 1 to 125 means "the WAL ends here".

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use btrlog_pg::{Bounds, Position};
use clap::Args;

use crate::failure::{Failure, Result};
use crate::options::Global;

const ABSENT: u8 = 1;
const FAILURE_BASE: u8 = 200;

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

    fn fetch(&self, global: &Global, is_for_standby: bool) -> Result<bool> {
        let patches = self.patches.as_deref();
        let bounds = Bounds { until: self.until, new_timeline: self.new_timeline, patches, is_for_standby };
        Ok(btrlog_pg::fetch_wal(&super::archive(global, &self.name)?, &self.file, &self.path, bounds)?)
    }
}
