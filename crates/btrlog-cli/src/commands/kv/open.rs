//! Finding, opening and closing the database and its log.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use btrlog::blocking::Log;
use btrlog::{ErrorKind, Lsn};
use btrlog_kv::internal::OptionsExt;
use btrlog_kv::{Db, Layout, Options, Point};
use serde_json::Value;

use super::invalid;
use super::role::{Role, handing_over_at_signal};
use crate::commands::create::Create;
use crate::engine_options::EngineOptions;
use crate::failure::{Failure, Result, failed};
use crate::options::Global;
use crate::{logging, output, signals, stop_signal};

#[derive(Debug, clap::Args)]
pub struct Database {
    /// The database's directory, which the first put or import creates [required, but for changes and info]
    // Clap cannot require an option that may also follow the subcommand.
    #[arg(long, global = true, value_name = "DIR")]
    db: Option<PathBuf>,
    /// The log that it commits to, which the first put or import creates [default: a file in DIR]
    #[arg(long, global = true, value_name = "NAME")]
    log: Option<String>,
    /// For get, scan, tables and check: leave the log out, and read the older data of DIR's last checkpoint
    #[arg(long, global = true)]
    without_log: bool,
    #[command(flatten)]
    role: Role,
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
    Follow,
    Copy(Point),
    BackUp,
}

/// The library's errors name its calls, and these do the same here.
const COUNTERPARTS: [(&str, &str); 5] = [
    ("`Options::convert`", "`kv convert`"),
    ("`Options::take_over`", "--take-over"),
    ("`Options::open_without_log`", "--without-log in place of --log"),
    ("`Options::open_replica`", "--replica or --standby"),
    ("`Options::retain`", "--retain"),
];

pub fn with_flags(failure: impl Into<Failure>) -> Failure {
    let failure = failure.into();
    let message = COUNTERPARTS.iter().fold(failure.message, |message, (call, flag)| message.replace(call, flag));
    Failure { message, ..failure }
}

impl Database {
    pub fn directory(&self) -> Result<&Path> {
        self.db.as_deref().ok_or_else(|| invalid("name the database's directory with --db DIR"))
    }

    pub fn name(&self) -> Result<String> {
        Ok(self.directory()?.display().to_string())
    }

    /// The log's name, for something that needs one.
    pub fn log_for(&self, what: &str) -> Result<&str> {
        self.log.as_deref().ok_or_else(|| invalid(format!("{what} is for a database with a log: add --log NAME")))
    }

    /// For a command that reads only the log, and so has no use for the directory.
    pub fn log_alone(&self, global: &Global, command: &str) -> Result<Log> {
        let name = self.log_for(command)?;
        self.refuse_flags(command)?;
        if btrlog_store::is_missing_directory(&global.store) {
            return Err(missing_log(name, "no database"));
        }
        global.log(name)
    }

    fn refuse_flags(&self, command: &str) -> Result<()> {
        let flag = self.role.any_flag().or(self.without_log.then_some("--without-log"));
        flag.map_or(Ok(()), |flag| Err(invalid(format!("{command} has no use for {flag}: drop it"))))
    }

    /// Adds a commit's position to its report, if there is a log whose replicas could wait for it.
    pub fn with_position(&self, mut report: Value, position: Lsn) -> Value {
        if self.log.is_some() {
            report["position"] = position.into();
        }
        report
    }

    pub fn syncs_each_commit(&self) -> bool {
        self.engine.sync_interval.is_none()
    }

    /// Changes DIR to the layout of --layout, and returns that. It has no need of the log.
    pub fn convert(&self) -> Result<Layout> {
        self.refuse_flags("convert")?;
        let layout = self.engine.layout.map(Layout::from).unwrap_or_default();
        let options = self.engine.apply(Options::default().layout(layout))?;
        options.convert(self.directory()?, layout).map_err(|error| self.about(error.into()))?;
        Ok(layout)
    }

    pub fn size_on_disk(&self) -> Result<u64> {
        let size = |entry: std::io::Result<fs::DirEntry>| Ok(entry?.metadata()?.blocks() * 512);
        let sum = fs::read_dir(self.directory()?).and_then(|entries| entries.map(size).sum());
        sum.map_err(failed("the database's directory cannot be listed"))
    }

    pub fn about(&self, failure: Failure) -> Failure {
        let failure = with_flags(failure);
        let subject = format!("{:?}", self.db.as_deref().unwrap_or(Path::new("")));
        if failure.message.starts_with(&subject) { failure } else { failure.about(subject) }
    }

    pub fn with<T>(&self, global: &Global, purpose: Purpose, work: impl FnOnce(&Db) -> Result<T>) -> Result<T> {
        let db = self.open(global, purpose)?;
        if self.log.is_none() || matches!(purpose, Purpose::Copy(_)) || !db.is_primary() {
            return self.outcome(work(&db), db.close());
        }
        let outcome = self.outcome(handing_over_at_signal(&db, || work(&db))?, db.close());
        stop_signal::received().map_or(outcome, |signal| signals::end_by(signal))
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

    /// Checks the flags, and finds the log.
    pub fn options(&self, global: &Global, purpose: Purpose) -> Result<Options> {
        self.directory()?;
        let options = self.engine.apply(Options::default().auto_snapshot(purpose == Purpose::Import))?;
        let options = self.role.apply(options);
        match purpose {
            Purpose::Follow => self.refuse_flags("follow")?,
            Purpose::Copy(_) => self.refuse_flags("copy")?,
            Purpose::BackUp => self.refuse_flags("backup")?,
            Purpose::Restore if self.role.standby => return Err(invalid("restore fences at once: drop --standby")),
            _ => self.role.check(purpose == Purpose::Read)?,
        }
        if let Some(flag) = self.role.any_flag() {
            self.log_for(flag)?;
        }
        if self.without_log && purpose != Purpose::Read {
            return Err(invalid("--without-log is only for get, scan, tables and check: drop it"));
        }
        if self.without_log && self.log.is_some() {
            return Err(invalid("--without-log leaves the log out: drop it or --log"));
        }
        let log = self.log.as_ref().map(|name| self.find_log(global, name, &options, purpose)).transpose()?;
        Ok(log.into_iter().fold(options, Options::log))
    }

    pub fn open(&self, global: &Global, purpose: Purpose) -> Result<Db> {
        let (options, directory) = (self.options(global, purpose)?, self.directory()?);
        let open_replica = || {
            // A replica outlasts most trouble, and only says that it is falling behind.
            logging::start(logging::Format::Text, logging::Level::Warn);
            options.open_replica(directory)
        };
        let opened = match purpose {
            Purpose::Restore => options.restore(directory),
            Purpose::Copy(point) => options.restore_copy(directory, point),
            Purpose::Follow => open_replica(),
            _ if self.role.standby || self.role.replica => open_replica(),
            _ if self.role.take_over => options.take_over(directory),
            Purpose::Read if self.without_log => options.open_without_log(directory),
            Purpose::Read | Purpose::BackUp => options.open_read_only(directory),
            Purpose::Change => options.open_existing(directory),
            Purpose::Put | Purpose::Import => options.open(directory),
        };
        let log = self.log.as_deref().unwrap_or_default();
        let prepared = opened.map_err(Failure::from).and_then(|db| self.role.prepare(db, log, global.timeout));
        prepared.map_err(|failure| self.about(failure))
    }

    /// Creates it only for a new database, so that a mistake leaves no log behind.
    fn find_log(&self, global: &Global, name: &str, options: &Options, purpose: Purpose) -> Result<Log> {
        let may_create =
            matches!(purpose, Purpose::Put | Purpose::Import) && !self.role.take_over && !self.role.standby;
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
        if let Some(directory) = self.db.as_deref().filter(|_| !matches!(purpose, Purpose::Restore | Purpose::Copy(_)))
            && let Err(error) = options.check_empty(directory, name)
        {
            return self.about(error.into());
        }
        // A failover to the wrong store must not start serving an empty database.
        if self.role.standby {
            let mut failure = missing_log(name, "nothing to stand by for");
            failure.message += ", or for a new database, run `btrlog create` first";
            return failure;
        }
        let is_takeover = purpose == Purpose::Restore || self.role.take_over;
        missing_log(name, if is_takeover { "nothing to take over" } else { "no database" })
    }
}

fn missing_log(name: &str, lack: &str) -> Failure {
    let message = format!("not found in this store, so there is {lack}: check --store and `btrlog list`");
    Failure::new(ErrorKind::NotFound, message).about_log(name)
}
