//! `pg`: PostgreSQL on a log.

mod check;
mod fetch;
mod info;
mod monitor;
mod promote;
mod restore;
mod send;
mod stream;

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use btrlog::ErrorKind;
use btrlog_pg::{Archive, Event, Pruned, Source};
use clap::{Args, Subcommand};
pub use fetch::{fatal, is_fetch};
use serde_json::json;

use crate::failure::Result;
use crate::options::Global;
use crate::output::{self, counted};
use crate::units;

/// How long `backup` waits for a `stream` that was started just before to create the log.
const CREATION_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Subcommand)]
pub enum Pg {
    /// Be a server's synchronous standby, and keep its WAL in a log
    Stream(stream::Stream),
    /// Feed standbys from the log, by streaming replication
    Send(send::Send),
    /// Fence the primary, and promote a standby once it has every commit
    Promote(promote::Promote),
    /// Check that commits wait for the log, and that a restore would work
    Check(check::Check),
    /// Put a base backup in the store
    Backup(Backup),
    /// Rebuild the server in an empty directory and fence the old primary, or make a standby or a copy
    Restore(restore::Restore),
    /// Write one WAL file, as PostgreSQL's restore_command
    FetchWal(fetch::FetchWal),
    /// Drop old backups, and the WAL that only they need
    Prune(Prune),
    /// Show a log's timelines, backups and standbys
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
        Event::Sending { standby, timeline, position } => {
            let json = json!({"event": "sending", "standby": standby, "timeline": timeline, "position": position});
            _ = global.report(json, format_args!("sending timeline {timeline} from {position} to {standby:?}"));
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
            Pg::Send(send) => send.run(global),
            Pg::Promote(promote) => promote.run(global),
            Pg::Check(check) => check.run(global),
            Pg::Backup(backup) => backup.run(global),
            Pg::Restore(restore) => restore.run(global),
            Pg::FetchWal(fetch) => fetch.run(global),
            Pg::Prune(Prune { name, keep }) => prune(global, &archive(global, &name)?, keep),
            Pg::Info { name } => info::run(global, &name),
        }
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
