//! `pg`: PostgreSQL on a log.

mod fetch;
mod info;
mod restore;

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use btrlog::ErrorKind;
use btrlog::blocking::Client;
use btrlog_pg::{Archive, Bridge, Event, Pruned, Source};
use clap::{Args, Subcommand};
pub use fetch::{fatal, is_fetch};
use serde_json::json;

use super::create::Create;
use crate::failure::{Failure, Result};
use crate::options::{Global, STORE_DEFAULT, Zone};
use crate::output::{self, counted};
use crate::{signals, units};

/// How long `backup` waits for a `stream` that was started just before to create the log.
const CREATION_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Subcommand)]
pub enum Pg {
    /// Be a server's synchronous standby, and keep its WAL in a log
    Stream(Stream),
    /// Put a base backup in the store
    Backup(Backup),
    /// Rebuild the server in an empty directory, and fence the old primary
    Restore(restore::Restore),
    /// Write one WAL file, as PostgreSQL's restore_command
    FetchWal(fetch::FetchWal),
    /// Drop old backups, and the WAL that only they need
    Prune(Prune),
    /// Show a log's timelines and backups
    Info {
        /// The log's name
        name: String,
    },
}

#[derive(Debug, Args)]
struct Server {
    /// The log's name
    name: String,
    /// The primary, as "host=db user=btrlog" or postgresql://btrlog@db. PGHOST and the like fill in the rest
    #[arg(long, value_name = "CONNINFO")]
    source: String,
}

#[derive(Debug, Args)]
pub struct Stream {
    #[command(flatten)]
    server: Server,
    /// Its name in synchronous_standby_names
    #[arg(long, value_name = "NAME", default_value = "btrlog")]
    application_name: String,
    /// The replication slot, which it creates if need be [default: the application name]
    #[arg(long, value_name = "NAME")]
    slot: Option<String>,
    /// Go on even if the server has been committing to another log, which then gets no more
    #[arg(long)]
    take_slot: bool,
    /// Go on even if commits do not wait for the bridge, so that a restore may lack the last ones
    #[arg(long)]
    asynchronous: bool,
    #[command(flatten)]
    zone: Zone,
}

#[derive(Debug, Args)]
pub struct Backup {
    #[command(flatten)]
    server: Server,
    /// Afterwards, prune down to this many backups [default: keep all]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = parse_keep)]
    keep: Option<NonZeroUsize>,
}

#[derive(Debug, Args)]
pub struct Prune {
    /// The log's name
    name: String,
    /// How many of the newest backups stay
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = parse_keep)]
    keep: NonZeroUsize,
}

fn parse_keep(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse().map_err(|_| "keep 1 or more backups")
}

fn archive(global: &Global, name: &str) -> Result<Archive> {
    Ok(Archive::new(global.log(name)?)?)
}

fn observe(global: &Global, event: Event) {
    match event {
        Event::Streaming { timeline, position } => {
            let json = json!({"event": "streaming", "timeline": timeline, "position": position});
            _ = global.report(json, format_args!("streaming timeline {timeline} from {position}"));
        }
        Event::Copied(size) => output::progress(&format!("copied {}", units::show_size(size))),
        Event::Warning(text) => {
            output::progress("");
            output::warn(text);
        }
    }
}

impl Pg {
    pub fn run(self, global: &Global) -> Result<()> {
        match self {
            Pg::Stream(stream) => stream.run(global),
            Pg::Backup(backup) => backup.run(global),
            Pg::Restore(restore) => restore.run(global),
            Pg::FetchWal(fetch) => fetch.run(global),
            Pg::Prune(Prune { name, keep }) => prune(global, &archive(global, &name)?, keep),
            Pg::Info { name } => info::run(global, &name),
        }
    }
}

impl Stream {
    fn run(self, global: &Global) -> Result<()> {
        output::guard_service();
        let source = Source::parse(&self.server.source)?;
        let mut bridge = Bridge::new(source, &self.application_name, self.slot.as_deref(), global.timeout)?;
        bridge.takes_slot = self.take_slot;
        bridge.is_asynchronous = self.asynchronous;
        let client = Client::connect_with(&global.store, self.zone.apply(global.client_options()))?;
        let name = &self.server.name;
        let stop = signals::stop_flag()?;
        let observe = |event| observe(global, event);
        if client.log(name).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            let create = Create::with_defaults(name);
            if global.store == STORE_DEFAULT && create.await_nodes(global, &client)? == 0 {
                let message = format!(
                    "no store is named, and a new log in {STORE_DEFAULT} would be lost with this machine: give --store \
                     or BTRLOG_STORE. To use that directory, first run `btrlog create`"
                );
                return Err(Failure::new(ErrorKind::Invalid, message).about_log(name));
            }
            if !bridge.await_unclaimed(&stop, &observe)? {
                return Ok(());
            }
            match create.create(global, &client) {
                Ok((_, text)) => output::note(text),
                Err(failure) if failure.is(ErrorKind::Conflict) => {}
                Err(failure) => return Err(failure),
            }
        }
        Ok(bridge.run(&Archive::new(client.log(name)?)?, &stop, &observe)?)
    }
}

impl Backup {
    fn run(self, global: &Global) -> Result<()> {
        let source = Source::parse(&self.server.source)?;
        let began = Instant::now();
        let archive = loop {
            match archive(global, &self.server.name) {
                Err(failure) if failure.is(ErrorKind::NotFound) && began.elapsed() < CREATION_TIMEOUT => {
                    std::thread::sleep(Duration::from_millis(50));
                }
                found => break found?,
            }
        };
        let backup = btrlog_pg::back_up(&archive, &source, global.timeout, &|event| observe(global, event));
        output::progress("");
        let backup = backup?;
        let id = backup.id;
        let size = units::show_size(backup.size);
        let timeline = backup.timeline;
        let end = backup.end;
        global
            .report(info::of_backup(&backup), format_args!("backup {id}: {size}, timeline {timeline}, up to {end}"))?;
        self.keep.map_or(Ok(()), |keep| prune(global, &archive, keep))
    }
}

fn prune(global: &Global, archive: &Archive, keep: NonZeroUsize) -> Result<()> {
    let Pruned { removed, kept, first_lsn } = btrlog_pg::prune(archive, keep)?;
    let text =
        format!("removed {} and kept {kept}; the log starts at LSN {first_lsn}", counted(removed as u64, "backup"));
    global.report(json!({"removed": removed, "kept": kept, "first_lsn": first_lsn}), text)
}
