//! `kv changes`.

use std::ffi::OsString;
use std::fmt::Write;

use btrlog::Lsn;
use btrlog_kv::{Change, Commit, ErrorKind};
use serde_json::{Value, json};

use super::entries::{base64, quoted};
use super::open::{Database, with_flags};
use crate::failure::Result;
use crate::options::Global;
use crate::{output, times};

#[derive(Debug, clap::Args)]
pub struct Changes {
    /// Only the keys that start with this
    #[arg(long, allow_hyphen_values = true)]
    prefix: Option<OsString>,
    /// Start after this position, which is 0 for the first commit [default: the oldest that the log has]
    #[arg(long, value_name = "POSITION", allow_negative_numbers = true)]
    after: Option<Lsn>,
    /// Wait for more
    #[arg(long, short)]
    follow: bool,
}

impl Changes {
    pub fn run(self, global: &Global, database: &Database, table: Option<&str>) -> Result<()> {
        let log = database.log_alone(global, "changes")?;
        let prefix = self.prefix.unwrap_or_default().into_encoded_bytes();
        let after = self.after.map_or_else(|| log.info().map(|info| info.first_lsn - 1), Ok)?;
        let open = if self.follow { btrlog_kv::Changes::follow } else { btrlog_kv::Changes::scan };
        let feed = open(&log, prefix, after).map_err(with_flags)?;
        for commit in if table.is_some() { feed.only_table(table)? } else { feed } {
            let text = match commit {
                Err(error) if self.follow && error.kind() == ErrorKind::Unavailable => {
                    output::warn(error);
                    continue;
                }
                commit => show(&commit.map_err(with_flags)?, global.json),
            };
            if !output::write(text.as_bytes())? {
                break;
            }
        }
        Ok(())
    }
}

/// As JSON it is one line, so that a reader that is cut short has whole commits.
fn show(commit: &Commit, as_json: bool) -> String {
    let (position, time) = (commit.position(), commit.time().map(times::show));
    if as_json {
        let changes: Vec<_> = commit.changes().map(to_json).collect();
        return format!("{}\n", json!({ "position": position, "time": time, "changes": changes }));
    }
    let time = time.as_deref().unwrap_or("-");
    commit.changes().fold(String::new(), |mut text, change| {
        let deed = match change {
            Change::Put { key, value, .. } => format!("put {} {}", quoted(key), quoted(value)),
            Change::Delete { key, .. } => format!("delete {}", quoted(key)),
            Change::DeleteRange { start, end, .. } => {
                format!("delete-range {} {}", quoted(start), end.map_or("-".into(), quoted))
            }
        };
        let table = change.table().map(|name| format!(" in {name:?}")).unwrap_or_default();
        let _ = writeln!(text, "{position} {time} {deed}{table}");
        text
    })
}

/// A range has no `key`, so that nobody takes it for the delete of one.
fn to_json(change: Change<'_>) -> Value {
    let mut json = match change {
        Change::Put { key, value, .. } => json!({ "key": base64(key), "value": base64(value) }),
        Change::Delete { key, .. } => json!({ "key": base64(key), "value": null }),
        Change::DeleteRange { start, end, .. } => json!({ "start": base64(start), "end": end.map(base64) }),
    };
    if let Some(name) = change.table() {
        json["table"] = name.into();
    }
    json
}
