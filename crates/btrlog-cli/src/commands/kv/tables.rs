//! `kv tables`, `kv drop-table` and `kv delete-range`.

use btrlog::{ErrorKind, Lsn};
use btrlog_kv::Db;
use btrlog_kv::internal::{check_table_name, free_deleted};
use serde_json::json;

use super::bounds::Bounds;
use super::open::{Database, Purpose};
use super::{invalid, only_as_json, position_after};
use crate::failure::{Failure, Result};
use crate::options::Global;
use crate::output;

pub fn parse_name(name: &str) -> Result<String, String> {
    check_table_name(name).map(|()| name.into()).map_err(|error| error.to_string())
}

pub fn list(global: &Global, database: &Database) -> Result<()> {
    let names = database.with(global, Purpose::Read, |db| Ok(db.tables()?))?;
    match global.json {
        true => output::line(json!({ "tables": names })),
        false => output::write(names.into_iter().map(|name| name + "\n").collect::<String>().as_bytes()).map(drop),
    }
}

pub fn drop_table(global: &Global, database: &Database, name: &str) -> Result<()> {
    let position = database.with(global, Purpose::Change, |db| {
        if db.table(name)?.range(..).keys().next().transpose()?.is_none() {
            return Err(no_table(name));
        }
        finish_delete(db, db.drop_table(name))
    })?;
    only_as_json(global, database.with_position(json!({ "table": name, "deleted": true }), position))
}

fn no_table(name: &str) -> Failure {
    Failure::new(ErrorKind::NotFound, format!("there is no table {name:?}: `kv tables` lists those that have a key"))
}

#[derive(Debug, clap::Args)]
pub struct DeleteRange {
    #[command(flatten)]
    bounds: Bounds,
    /// Every key of the table
    #[arg(long, conflicts_with_all = ["prefix", "from", "to"])]
    all: bool,
}

impl DeleteRange {
    pub fn run(self, global: &Global, database: &Database, table: Option<&str>) -> Result<()> {
        // An empty prefix is more often a variable that was not set.
        if self.bounds.is_all() && !self.all {
            return Err(invalid("this would delete every key of the table: give --prefix, --from or --to, or --all"));
        }
        let bounds = self.bounds.checked()?;
        let position = database.with(global, Purpose::Change, |db| match table {
            Some(name) => finish_delete(db, db.table(name)?.delete_range(bounds)),
            None => finish_delete(db, db.delete_range(bounds)),
        })?;
        only_as_json(global, database.with_position(json!({ "deleted": true }), position))
    }
}

/// The command does not live long enough to leave the freeing to the background.
fn finish_delete(db: &Db, committed: btrlog_kv::Result<()>) -> Result<Lsn> {
    let position = position_after(db, committed)?;
    free_deleted(db)
        .map_err(|error| Failure::from(error).about("the keys are deleted, but their space is not free"))?;
    Ok(position)
}
