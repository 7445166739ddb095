//! `kv`: the key-value engine. Each command opens the database, does its work and closes it.

mod bounds;
mod changes;
mod copy;
mod entries;
mod import;
mod open;
mod role;
mod scan;
mod tables;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use btrlog::{ErrorKind, Lsn};
use btrlog_kv::{Db, VALUE_SIZE_MAX};
use serde_json::json;

use self::entries::{base64, check_key, quoted};
use self::open::{Database, Purpose};
use crate::failure::{Failure, Result};
use crate::options::Global;
use crate::units::show_size;
use crate::{output, signals};

#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Kv {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    database: Database,
    /// For put, get, delete, delete-range, scan, import and changes: a named table [default: the unnamed one]
    #[arg(long, global = true, value_name = "NAME", value_parser = tables::parse_name)]
    table: Option<String>,
}

const AFTER_HELP: &str = "\
Examples:
  btrlog kv --db data put apples 7                    # commits to a file in data/
  btrlog kv --db first --log shop put apples 7        # commits to the log shop
  btrlog kv --db second --log shop restore            # takes over with an empty disk
  btrlog kv --db third --log shop --standby import    # waits until the primary is gone
  btrlog kv --db old --log shop copy --at 10m         # the data as it was ten minutes ago";

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Set a key's value
    Put {
        #[command(flatten)]
        key: Key,
        /// Up to 64 MiB
        #[arg(allow_hyphen_values = true, required_unless_present = "file")]
        value: Option<OsString>,
        /// Take the value from this file, or from stdin if it is `-`
        #[arg(long, conflicts_with = "value")]
        file: Option<PathBuf>,
    },
    /// Print a key's value, or exit 3
    Get {
        #[command(flatten)]
        key: Key,
        /// Print no newline after it
        #[arg(long)]
        raw: bool,
    },
    /// Remove a key, if it is there
    Delete(Key),
    /// Remove the keys in a range
    DeleteRange(tables::DeleteRange),
    /// Print entries in key order
    Scan(scan::Scan),
    /// Put the entries on stdin
    Import(import::Import),
    /// Print the names of the tables that have a key
    Tables,
    /// Remove all the keys of a named table, or exit 3
    DropTable {
        /// The table's name
        #[arg(value_name = "NAME", value_parser = tables::parse_name)]
        dropped: String,
    },
    /// Verify every checksum and the tree's structure, or exit 8
    Check,
    /// Give unused space back to the file system
    Shrink,
    /// Change the database to the layout of --layout, which is packed by default
    Convert,
    /// Upload the data to the log's store, and trim the log behind it
    Snapshot,
    /// Build the database in an empty directory from its log, and fence the old primary
    Restore,
    /// Keep DIR up to date as a replica, until it is stopped
    Follow,
    /// Build a separate database in an empty DIR from the log, as it is or was, and fence nobody
    Copy(copy::Copy),
    /// Copy DIR, which another process may be writing to, into a separate database
    Backup {
        /// An empty directory
        target: PathBuf,
    },
    /// Print the log's commits
    Changes(changes::Changes),
    /// Show how far back the log can be copied
    Info,
}

#[derive(Debug, clap::Args)]
#[command(disable_help_flag = true)]
struct Key {
    /// Up to 1,024 bytes. Put `--` before a key or value that looks like one of the options
    // The id `key` is taken by the global option.
    #[arg(value_name = "KEY", allow_hyphen_values = true)]
    bytes: OsString,
    /// Print help
    // It has no `-h`, which as a value would exit 0 and store nothing.
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,
}

impl Key {
    fn checked(self) -> Result<Vec<u8>> {
        let key = self.bytes.into_vec();
        check_key(&key).map_err(|problem| invalid(format!("the command {problem}")))?;
        Ok(key)
    }
}

impl Command {
    fn takes_table(&self) -> bool {
        use Command::*;
        matches!(self, Put { .. } | Get { .. } | Delete(_) | DeleteRange(_) | Scan(_) | Import(_) | Changes(_))
    }
}

impl Kv {
    pub fn run(self, global: &Global) -> Result<()> {
        let (database, table) = (&self.database, self.table.as_deref());
        if table.is_some() && !self.command.takes_table() {
            return Err(invalid("this command has no use for --table: drop it"));
        }
        let name = if matches!(self.command, Command::Changes(_) | Command::Info) {
            String::new()
        } else {
            database.name()?
        };
        signals::survive_file_size_limit()?;
        match self.command {
            Command::Put { key, value, file } => {
                let key = key.checked()?;
                let value = file.map_or_else(|| Ok(value.unwrap_or_default().into_vec()), |path| read_value(&path))?;
                let position = database.with(global, Purpose::Put, |db| match table {
                    Some(name) => position_after(db, db.table(name)?.put(&key, &value)),
                    None => position_after(db, db.put(&key, &value)),
                })?;
                only_as_json(
                    global,
                    database.with_position(json!({ "key": base64(&key), "size": value.len() }), position),
                )
            }
            Command::Get { key, raw } => get(global, database, table, &key.checked()?, raw),
            Command::Delete(key) => {
                let key = key.checked()?;
                let position = database.with(global, Purpose::Change, |db| match table {
                    Some(name) => position_after(db, db.table(name)?.delete(&key)),
                    None => position_after(db, db.delete(&key)),
                })?;
                only_as_json(global, database.with_position(json!({ "key": base64(&key), "deleted": true }), position))
            }
            Command::DeleteRange(delete) => delete.run(global, database, table),
            Command::Scan(scan) => scan.run(global, database, table),
            Command::Import(import) => import.run(global, database, table),
            Command::Tables => tables::list(global, database),
            Command::DropTable { dropped } => tables::drop_table(global, database, &dropped),
            Command::Check => {
                let found = database.with(global, Purpose::Read, |db| Ok(db.check()?))?;
                let keys = output::counted(found.entries, "key");
                let pages = output::counted(found.pages, "page");
                let json = json!({
                    "ok": true, "entries": found.entries, "bytes": found.bytes, "pages": found.pages,
                    "depth": found.depth, "tables": found.tables,
                });
                global.report(json, format!("ok: {keys} and {} in {pages}", show_size(found.bytes)))
            }
            Command::Shrink => {
                database.with(global, Purpose::Change, |db| Ok(db.shrink()?))?;
                let size = database.size_on_disk()?;
                global.report(json!({ "disk_bytes": size }), format!("{name} now takes {} of disk", show_size(size)))
            }
            Command::Convert => {
                let layout = database.convert()?;
                let size = database.size_on_disk()?;
                let text = format!("{name} is {layout}, and takes {} of disk", show_size(size));
                global.report(json!({ "layout": layout.to_string(), "disk_bytes": size }), text)
            }
            Command::Snapshot => {
                let log = database.log_for("snapshot")?;
                // Without a new record, it would keep the last snapshot, even a damaged one.
                let made = database
                    .with(global, Purpose::Change, |db| Ok(db.sync().and_then(|()| db.upload_snapshot())?))?;
                let keys = output::counted(made.entries, "key");
                let size = show_size(made.bytes);
                let json = json!({
                    "name": log, "lsn": made.lsn, "entries": made.entries, "objects": made.objects, "bytes": made.bytes,
                });
                global.report(json, format!("the snapshot of {log} at LSN {} has {keys} in {size}", made.lsn))
            }
            Command::Restore => {
                let log = database.log_for("restore")?;
                database.with(global, Purpose::Restore, |_| Ok(()))?;
                let text = format!("restored {log} into {name}, which is now its primary");
                global.report(json!({ "name": log, "restored": true }), text)
            }
            Command::Follow => {
                let log = database.log_for("follow")?;
                database.with(global, Purpose::Follow, |db| {
                    signals::on_stop(|| {})?;
                    let position = db.position()?;
                    let text = format!("{name} has caught up with {log} at position {position}, and follows it");
                    global.report(json!({ "name": log, "position": position }), text)?;
                    role::follow(db)
                })
            }
            Command::Copy(copy) => copy.run(global, database),
            Command::Backup { target } => copy::back_up(global, database, &target),
            Command::Changes(changes) => changes.run(global, database, table),
            Command::Info => copy::info(global, database),
        }
    }
}

fn position_after(db: &Db, committed: btrlog_kv::Result<()>) -> Result<Lsn> {
    Ok(committed.and_then(|()| db.position())?)
}

fn get(global: &Global, database: &Database, table: Option<&str>, key: &[u8], is_raw: bool) -> Result<()> {
    if is_raw && global.json {
        return Err(invalid("--json prints the value in base64: drop --json or --raw"));
    }
    let read = |db: &Db| Ok(table.map_or_else(|| db.get(key), |name| db.table(name)?.get(key))?);
    let Some(value) = database.with(global, Purpose::Read, read)? else {
        let place = table.map(|name| format!(" in the table {name:?}")).unwrap_or_default();
        let message = format!("there is no key {}{place}", quoted(key));
        return Err(database.about(Failure::new(ErrorKind::NotFound, message)));
    };
    let mut out = Vec::new();
    match global.json {
        true => entries::Format::Jsonl.encode(None, key, Some(&value), &mut out),
        false => {
            out = value;
            out.extend((!is_raw).then_some(b'\n'));
        }
    }
    output::write(&out).map(drop)
}

fn read_value(path: &Path) -> Result<Vec<u8>> {
    let limit = VALUE_SIZE_MAX as u64 + 1;
    let mut value = Vec::new();
    let (name, read) = match path.as_os_str() == "-" {
        true => ("stdin".into(), io::stdin().take(limit).read_to_end(&mut value)),
        false => (format!("{path:?}"), File::open(path).and_then(|file| file.take(limit).read_to_end(&mut value))),
    };
    match read {
        Ok(..=VALUE_SIZE_MAX) => Ok(value),
        Ok(_) => Err(invalid(format!("{name} is over the limit of 64 MiB for a value: split it up"))),
        Err(error) => Err(invalid(format!("{name} cannot be read: {error}; correct --file"))),
    }
}

fn only_as_json(global: &Global, json: serde_json::Value) -> Result<()> {
    if global.json { output::line(json) } else { Ok(()) }
}

fn invalid(message: impl Into<String>) -> Failure {
    Failure::new(ErrorKind::Invalid, message)
}
