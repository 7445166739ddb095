//! `kv copy`, `kv backup`, and `kv info`, which says how far back a copy can go.

use std::path::Path;
use std::time::SystemTime;

use btrlog::Lsn;
use btrlog_kv::Point;
use serde_json::json;

use super::open::{Database, Purpose, with_flags};
use crate::failure::Result;
use crate::options::Global;
use crate::output::{self, counted};
use crate::times;
use crate::units::{show_age, show_size};

#[derive(Debug, clap::Args)]
pub struct Copy {
    /// The position of the last commit to include, as `changes` prints it [default: the latest]
    #[arg(long, value_name = "POSITION", allow_negative_numbers = true)]
    position: Option<Lsn>,
    /// Include the commits up to this time, such as 2026-03-01T14:30:00Z, or this age, such as 10m
    #[arg(long, value_name = "TIME", conflicts_with = "position", allow_hyphen_values = true, value_parser = times::parse)]
    at: Option<SystemTime>,
}

impl Copy {
    pub fn run(self, global: &Global, database: &Database) -> Result<()> {
        let (log, name) = (database.log_for("copy")?, database.name()?);
        let point = self.position.map(Point::Position).or(self.at.map(Point::Time)).unwrap_or(Point::Latest);
        let position = database.with(global, Purpose::Copy(point), |db| Ok(db.position()?))?;
        let text = format!("copied {log} at position {position} into {name}, a separate database that needs no --log");
        global.report(json!({ "name": log, "position": position }), text)
    }
}

pub fn back_up(global: &Global, database: &Database, target: &Path) -> Result<()> {
    let options = database.options(global, Purpose::BackUp)?;
    let position = options.back_up(database.directory()?, target).map_err(|error| database.about(error.into()))?;
    let text = format!("backed up {} at position {position} into {}", database.name()?, target.display());
    global.report(json!({ "position": position }), text)
}

pub fn info(global: &Global, database: &Database) -> Result<()> {
    let log = database.log_alone(global, "info")?;
    let past = btrlog_kv::internal::past(&log).map_err(with_flags)?;
    let position = log.info()?.committed_lsn;
    let earliest_time = past.earliest_time.map(times::show);
    let retain = Some(past.retain).filter(|retain| !retain.is_zero());
    if global.json {
        let snapshot =
            |it: &btrlog_kv::SnapshotInfo| json!({ "lsn": it.lsn, "entries": it.entries, "bytes": it.bytes });
        return output::line(json!({
            "name": log.name(), "position": position, "primary_directory": past.primary_path,
            "retain_seconds": retain.map(|it| it.as_secs_f64()), "earliest_position": past.earliest,
            "earliest_time": earliest_time, "snapshots": past.snapshots.iter().map(snapshot).collect::<Vec<_>>(),
        }));
    }
    let bytes = past.snapshots.iter().map(|snapshot| snapshot.bytes).sum();
    let since = earliest_time.map(|time| format!(", or {time}")).unwrap_or_default();
    let rows = [
        ("position", position.to_string()),
        ("last primary", past.primary_path.map_or("unknown".into(), |path| format!("{path:?}"))),
        ("retains", retain.map_or("only the newest snapshot".into(), show_age)),
        ("copies go back to", format!("position {}{since}", past.earliest)),
        ("in the store", format!("{}, {}", counted(past.snapshots.len() as u64, "snapshot"), show_size(bytes))),
    ];
    output::table(&rows.map(|(label, value)| [label.to_owned(), value]))
}
