//! `pg`: PostgreSQL on a log.

mod backup;
mod check;
mod fetch;
mod info;
mod monitor;
mod promote;
mod restore;
mod send;
mod stream;

use btrlog_pg::{Archive, Event};
use clap::{Args, Subcommand};
pub use fetch::{fatal, is_fetch};
use serde_json::json;

use crate::failure::Result;
use crate::options::Global;
use crate::{output, units};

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
    Backup(backup::Backup),
    /// Rebuild the server in an empty directory and fence the old primary, or make a standby or a copy
    Restore(restore::Restore),
    /// Write one WAL file, as PostgreSQL's restore_command
    FetchWal(fetch::FetchWal),
    /// Drop old backups, and the WAL that only they need
    Prune(backup::Prune),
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
            Pg::Prune(prune) => prune.run(global),
            Pg::Info { name } => info::run(global, &name),
        }
    }
}
