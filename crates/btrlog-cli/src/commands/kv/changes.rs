//! `kv changes`.

use std::ffi::OsString;
use std::fmt::Write;

use btrlog::Lsn;
use btrlog_kv::{Commit, ErrorKind};
use serde_json::json;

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
    pub fn run(self, global: &Global, database: &Database) -> Result<()> {
        let log = database.log_alone(global, "changes")?;
        let prefix = self.prefix.unwrap_or_default().into_encoded_bytes();
        let after = self.after.map_or_else(|| log.info().map(|info| info.first_lsn - 1), Ok)?;
        let open = if self.follow { btrlog_kv::Changes::follow } else { btrlog_kv::Changes::scan };
        for commit in open(&log, prefix, after).map_err(with_flags)? {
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
        let change = |(key, value): (_, Option<_>)| json!({ "key": base64(key), "value": value.map(base64) });
        let changes: Vec<_> = commit.changes().map(change).collect();
        return format!("{}\n", json!({ "position": position, "time": time, "changes": changes }));
    }
    let time = time.as_deref().unwrap_or("-");
    commit.changes().fold(String::new(), |mut text, (key, value)| {
        let _ = match value {
            Some(value) => writeln!(text, "{position} {time} put {} {}", quoted(key), quoted(value)),
            None => writeln!(text, "{position} {time} delete {}", quoted(key)),
        };
        text
    })
}
