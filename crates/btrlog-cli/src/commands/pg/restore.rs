//! `pg restore`.

use std::io;
use std::path::{self, PathBuf};

use btrlog::ErrorKind;
use btrlog_pg::{Position, Restored, Target, Time};
use clap::Args;
use serde_json::json;

use super::send;
use crate::failure::{Failure, Result, failed};
use crate::options::Global;
use crate::{output, signals};

#[derive(Debug, Args)]
pub struct Restore {
    /// The log's name
    name: String,
    /// The new data directory, which must be empty or missing
    #[arg(long, value_name = "DIR")]
    pgdata: PathBuf,
    /// Keep only what committed up to this time, such as "2026-03-01 14:30:00+01"
    #[arg(long, value_name = "TIME", conflicts_with = "target_lsn")]
    target_time: Option<Time>,
    /// Keep only the WAL before this PostgreSQL LSN, such as 0/1A2B3C8
    #[arg(long, value_name = "WAL_LSN")]
    target_lsn: Option<Position>,
    /// The timeline to follow [default: the newest, or the one in use at --target-time]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    timeline: Option<u32>,
    /// The backup to start from [default: the newest before the target]
    #[arg(long, value_name = "ID")]
    backup: Option<String>,
    /// Put the tablespace that was in OLD into NEW [default: OLD, or with --copy, inside --pgdata]
    #[arg(long, value_name = "OLD=NEW", value_parser = parse_move)]
    tablespace: Vec<(String, PathBuf)>,
    /// Make a separate server, and fence nothing: the primary and its log go on
    #[arg(long)]
    copy: bool,
    /// Fence the old primary even if it is alive and its bridge streams, which stops its commits
    #[arg(long, conflicts_with = "copy")]
    take_over: bool,
    /// Make a hot standby that `btrlog pg send` feeds, and fence nothing
    #[arg(long, conflicts_with_all = ["copy", "take_over", "target_time", "target_lsn", "timeline"])]
    standby: bool,
    /// Where the standby finds `btrlog pg send` [default: 127.0.0.1:5445]
    #[arg(long, value_name = "HOST:PORT", requires = "standby", value_parser = send::parse_address)]
    sender: Option<(String, u16)>,
    /// The sender's --password-file, if it has one
    #[arg(long, value_name = "FILE", requires = "standby")]
    password_file: Option<PathBuf>,
}

fn parse_move(text: &str) -> Result<(String, PathBuf), &'static str> {
    let paths = text.split_once('=').filter(|(old, new)| !old.is_empty() && !new.is_empty());
    paths.map(|(old, new)| (old.into(), new.into())).ok_or("give two directories, like /mnt/old=/mnt/new")
}

/// The server runs it in its data directory, perhaps with no `PATH`.
fn fetch_command(global: &Global) -> Result<Vec<String>> {
    let text = |path: io::Result<PathBuf>| {
        path.map_err(failed("a path cannot be resolved"))?.into_os_string().into_string().map_err(|path| {
            Failure::new(ErrorKind::Invalid, format!("{path:?} cannot go into a setting: use a path in UTF-8"))
        })
    };
    let store = if global.store.contains("://") { global.store.clone() } else { text(path::absolute(&global.store))? };
    let mut words = vec![text(std::env::current_exe())?, "pg".into(), "fetch-wal".into(), format!("--store={store}")];
    if let Some(key) = global.key.as_ref().filter(|key| !key.is_empty()) {
        words.push(format!("--key={}", text(path::absolute(key))?));
    }
    words.push(format!("--timeout={}ms", global.timeout.as_millis().max(1)));
    Ok(words)
}

impl Restore {
    pub fn run(self, global: &Global) -> Result<()> {
        signals::survive_file_size_limit()?;
        let archive = super::archive(global, &self.name)?;
        let plan = || {
            let (host, port) =
                self.sender.clone().unwrap_or_else(|| (send::ADDRESS.ip().to_string(), send::ADDRESS.port()));
            send::new_standby(&host, port, &send::password(&archive, self.password_file.as_deref())?)
        };
        let standby = self.standby.then(plan).transpose()?;
        let restore = btrlog_pg::Restore {
            directory: self.pgdata,
            target: self.target_time.map(Target::Time).or(self.target_lsn.map(Target::Position)).unwrap_or(Target::End),
            timeline: self.timeline,
            backup: self.backup,
            tablespaces: self.tablespace,
            is_copy: self.copy,
            standby,
            takes_over: self.take_over,
            fetch_command: fetch_command(global)?,
        };
        let restored = restore.run(&archive, &|event| super::observe(global, event));
        output::progress("");
        let Restored { backup, timeline, until, reaches_end, new_timeline } = restored?;
        let json = json!({
            "backup": backup.id,
            "timeline": timeline,
            "wal_end": until,
            "reaches_end": reaches_end,
            "new_timeline": new_timeline,
            "standby": restore.standby.as_ref().map(|standby| &standby.name),
        });
        let goal = match reaches_end {
            _ if self.standby => format!("{until}, and follow the log from there"),
            true => format!("its end, {until}"),
            false => "the target".into(),
        };
        let next = match new_timeline {
            Some(_) => "The old primary is fenced. Start PostgreSQL, and `btrlog pg stream` with it",
            None if self.standby => "Start `btrlog pg send`, and PostgreSQL",
            None => "Start PostgreSQL there, with no `btrlog pg stream` to this log",
        };
        let id = backup.id;
        let directory = restore.directory.display();
        global.report(
            json,
            format_args!("restored backup {id} to {directory}; it will replay timeline {timeline} to {goal}. {next}"),
        )
    }
}
