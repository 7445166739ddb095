//! Finding, opening and closing the database and its log.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use btrlog::ErrorKind;
use btrlog::blocking::Log;
use btrlog_kv::internal::OptionsExt;
use btrlog_kv::{Db, Options};

use super::invalid;
use crate::commands::create::Create;
use crate::engine_options::EngineOptions;
use crate::failure::{Failure, Result, failed};
use crate::options::Global;
use crate::output;

#[derive(Debug, clap::Args)]
pub struct Database {
    /// The database's directory, which the first put or import creates [required]
    // Clap cannot require an option that may also follow the subcommand.
    #[arg(long, global = true, value_name = "DIR")]
    db: Option<PathBuf>,
    /// The log that it commits to, which the first put or import creates [default: a file in DIR]
    #[arg(long, global = true, value_name = "NAME")]
    log: Option<String>,
    /// Make DIR the log's primary: fence the current one, and catch up from the log
    #[arg(long, global = true)]
    take_over: bool,
    /// For get, scan and check: leave the log out, and read the older data of DIR's last checkpoint
    #[arg(long, global = true)]
    without_log: bool,
    #[command(flatten)]
    engine: EngineOptions,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Changes nothing and fences nobody, unless it is told to take over.
    Read,
    /// Needs a database that exists.
    Change,
    Put,
    /// May run for long, and so takes snapshots by itself.
    Import,
    Restore,
}

/// The library's errors name its calls, and these do the same here.
const COUNTERPARTS: [(&str, &str); 2] =
    [("`Options::take_over`", "--take-over"), ("`Options::open_without_log`", "--without-log in place of --log")];

impl Database {
    fn directory(&self) -> Result<&Path> {
        self.db.as_deref().ok_or_else(|| invalid("name the database's directory with --db DIR"))
    }

    pub fn name(&self) -> Result<String> {
        Ok(self.directory()?.display().to_string())
    }

    /// The log's name, for something that needs one.
    pub fn log_for(&self, what: &str) -> Result<&str> {
        self.log.as_deref().ok_or_else(|| invalid(format!("{what} is for a database with a log: add --log NAME")))
    }

    pub fn syncs_each_commit(&self) -> bool {
        self.engine.sync_interval.is_none()
    }

    pub fn size_on_disk(&self) -> Result<u64> {
        let size = |entry: std::io::Result<fs::DirEntry>| Ok(entry?.metadata()?.blocks() * 512);
        let sum = fs::read_dir(self.directory()?).and_then(|entries| entries.map(size).sum());
        sum.map_err(failed("the database's directory cannot be listed"))
    }

    pub fn about(&self, mut failure: Failure) -> Failure {
        failure.message =
            COUNTERPARTS.iter().fold(failure.message, |message, (call, flag)| message.replace(call, flag));
        let subject = format!("{:?}", self.db.as_deref().unwrap_or(Path::new("")));
        if failure.message.starts_with(&subject) { failure } else { failure.about(subject) }
    }

    pub fn with<T>(&self, global: &Global, purpose: Purpose, work: impl FnOnce(&Db) -> Result<T>) -> Result<T> {
        let db = self.open(global, purpose)?;
        self.outcome(work(&db), db.close())
    }

    /// Picks the outcome of some work and the close after it. Being fenced matters most.
    pub fn outcome<T>(&self, worked: Result<T>, closed: btrlog_kv::Result<()>) -> Result<T> {
        let failure = match (worked, closed.map_err(Failure::from)) {
            (Ok(output), Ok(())) => return Ok(output),
            (Ok(_), Err(closing)) => closing.about("cannot close"),
            (Err(earlier), Err(closing)) if closing.is(ErrorKind::Fenced) && !earlier.is(ErrorKind::Fenced) => {
                output::note(format!("error: {}", earlier.message));
                closing
            }
            (Err(earlier), _) => earlier,
        };
        Err(self.about(failure))
    }

    pub fn open(&self, global: &Global, purpose: Purpose) -> Result<Db> {
        let directory = self.directory()?;
        let mut options = self.engine.apply(Options::default().auto_snapshot(purpose == Purpose::Import))?;
        if self.take_over {
            self.log_for("--take-over")?;
        }
        if self.without_log && purpose != Purpose::Read {
            return Err(invalid("--without-log is only for get, scan and check: drop it"));
        }
        if self.without_log && self.log.is_some() {
            return Err(invalid("--without-log leaves the log out: drop it or --log"));
        }
        if let Some(name) = &self.log {
            let log = self.find_log(global, name, &options, purpose)?;
            options = options.log(log);
        }
        let opened = match purpose {
            Purpose::Restore => options.restore(directory),
            _ if self.take_over => options.take_over(directory),
            Purpose::Read if self.without_log => options.open_without_log(directory),
            Purpose::Read => options.open_read_only(directory),
            Purpose::Change => options.open_existing(directory),
            Purpose::Put | Purpose::Import => options.open(directory),
        };
        opened.map_err(|error| self.about(error.into()))
    }

    /// Creates it only for a new database, so that a mistake leaves no log behind.
    fn find_log(&self, global: &Global, name: &str, options: &Options, purpose: Purpose) -> Result<Log> {
        let may_create = matches!(purpose, Purpose::Put | Purpose::Import) && !self.take_over;
        // Connecting would create a store that is a directory.
        if !may_create && btrlog_store::is_missing_directory(&global.store) {
            return Err(self.explain_missing_log(name, options, purpose));
        }
        let client = global.connect()?;
        match client.log(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            found => return Ok(found?),
        }
        if !may_create {
            return Err(self.explain_missing_log(name, options, purpose));
        }
        options.check_new(self.directory()?, name).map_err(|error| self.about(error.into()))?;
        match Create::with_defaults(name).create(global, &client) {
            Ok((_, text)) => output::note(text),
            Err(failure) if failure.is(ErrorKind::Conflict) => {}
            Err(failure) => return Err(failure),
        }
        Ok(client.log(name)?)
    }

    fn explain_missing_log(&self, name: &str, options: &Options, purpose: Purpose) -> Failure {
        if let Some(directory) = self.db.as_deref().filter(|_| purpose != Purpose::Restore)
            && let Err(error) = options.check_empty(directory, name)
        {
            return self.about(error.into());
        }
        // A failover to the wrong store must not start serving an empty database.
        let lack = if purpose == Purpose::Restore || self.take_over { "nothing to take over" } else { "no database" };
        let message = format!("not found in this store, so there is {lack}: check --store and `btrlog list`");
        Failure::new(ErrorKind::NotFound, message).about_log(name)
    }
}
