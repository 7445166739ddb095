//! `sqlite`: restoring a SQLite database from its log.

use std::path::PathBuf;
use std::time::SystemTime;

use btrlog::{ErrorKind, Lsn};
use btrlog_sqlite::internal::{self, Point, Restored, SnapshotInfo};
use clap::{Args, Subcommand};
use serde_json::json;

use crate::failure::{Failure, Result};
use crate::options::Global;
use crate::units::{show_age, show_size};
use crate::{output, times};

#[derive(Debug, Subcommand)]
pub enum Sqlite {
    /// Make a database's file from its log, and fence the old primary
    Restore(Restore),
    /// Show where the primary is, and how far back a restore can go
    Info {
        /// The log's name
        name: String,
    },
}

#[derive(Debug, Args)]
pub struct Restore {
    /// The log's name
    name: String,
    /// The new file, which must be missing or empty
    #[arg(long, value_name = "FILE")]
    db: PathBuf,
    /// Make a separate database, and fence nothing: the primary and its log go on
    #[arg(long)]
    copy: bool,
    /// With --copy, include the commits up to this time, such as 2026-03-01T14:30:00Z, or this age, such as 10m
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, value_parser = times::parse)]
    at: Option<SystemTime>,
    /// With --copy, include the commits up to this one, as PRAGMA btrlog_position gives it
    #[arg(long, value_name = "POSITION", conflicts_with = "at", allow_negative_numbers = true)]
    position: Option<Lsn>,
}

impl Sqlite {
    pub fn run(self, global: &Global) -> Result<()> {
        match self {
            Sqlite::Restore(restore) => restore.run(global),
            Sqlite::Info { name } => info(global, &name),
        }
    }
}

impl Restore {
    fn run(self, global: &Global) -> Result<()> {
        let point = self.position.map(Point::Position).or(self.at.map(Point::Time));
        if point.is_some() && !self.copy {
            let problem = "a log cannot go back: add --copy, and to go on from that file, open it with a new log";
            return Err(Failure::new(ErrorKind::Invalid, problem));
        }
        let log = global.log(&self.name)?;
        let (Restored { position, size }, outcome) = match self.copy {
            true => (internal::copy(&log, &self.db, point.unwrap_or(Point::Latest))?, "a separate database"),
            false => (internal::restore(&log, &self.db)?, "now the primary: open it with vfs=btrlog"),
        };
        let (name, path) = (&self.name, self.db.display());
        let text =
            format!("restored {name} at position {position}, {}, into {path}, which is {outcome}", show_size(size));
        global.report(json!({ "name": name, "position": position, "bytes": size }), text)
    }
}

fn info(global: &Global, name: &str) -> Result<()> {
    let log = global.log(name)?;
    let (past, last_lsn) = (internal::past(&log)?, log.info()?.committed_lsn);
    if global.json {
        let describe =
            |it: &SnapshotInfo| json!({ "position": it.position, "time": times::show(it.time), "bytes": it.size });
        return output::line(json!({
            "name": name, "primary": past.primary, "last_lsn": last_lsn, "retain_ms": past.retain.as_millis() as u64,
            "snapshots": past.snapshots.iter().map(describe).collect::<Vec<_>>(),
        }));
    }
    let oldest = &past.snapshots[0];
    let mut rows = vec![
        ["primary".into(), output::printable(&past.primary)],
        ["retain".into(), show_age(past.retain)],
        ["restorable".into(), format!("from {}, positions {}..{last_lsn}", times::show(oldest.time), oldest.position)],
    ];
    let describe =
        |it: &SnapshotInfo| format!("{} at position {}, {}", times::show(it.time), it.position, show_size(it.size));
    rows.extend(past.snapshots.iter().map(|snapshot| ["snapshot".into(), describe(snapshot)]));
    output::table(&rows)
}
