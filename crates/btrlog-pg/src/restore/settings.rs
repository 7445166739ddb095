//! The settings that make PostgreSQL recover from the log.
//!
//! Most are in a file of their own, which the server removes when recovery ends. So no later backup has them.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::Write as _;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use btrlog::Document;

use super::{Restore, config};
use crate::archive::{Archive, Catalog, Patches};
use crate::fetch::AHEAD_DIRECTORY;
use crate::stream::LOG_SETTING;
use crate::{Bounds, Error, Event, Observer, Position, Result, Route};

const FILE: &str = "btrlog.recovery.conf";
/// The server logs `primary_conninfo` whenever that changes, so a standby's password is in a file.
const PASSWORD_FILE: &str = "btrlog.pgpass";
pub const PATCHES_FILE: &str = "btrlog.patches";
/// PostgreSQL 15 cuts a longer command short without a word. This leaves room for the bounds and the files.
const COMMAND_SIZE_MAX: usize = 880;

/// The backup may set these. A target must be cleared before another is set.
const CLEARED: [(&str, &str); 6] = [
    ("recovery_target", ""),
    ("recovery_target_name", ""),
    ("recovery_target_xid", ""),
    ("recovery_target_time", ""),
    ("archive_cleanup_command", ""),
    ("recovery_min_apply_delay", "0"),
];

/// For the shell, within a setting in which `%` has a meaning.
fn word(text: &str) -> String {
    match !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./=:".contains(&byte)) {
        true => text.into(),
        false => format!("'{}'", text.replace('\'', r"'\''").replace('%', "%%")),
    }
}

fn quoted(value: &str) -> String {
    format!("'{}'", value.replace('\\', r"\\").replace('\'', "''").replace('\n', r"\n").replace('\r', r"\r"))
}

fn fetch_command(restore: &Restore) -> String {
    restore.fetch_command.iter().map(|it| word(it)).collect::<Vec<_>>().join(" ")
}

pub fn check(restore: &Restore, log: &str) -> Result<()> {
    match fetch_command(restore).len() + word(log).len() {
        ..=COMMAND_SIZE_MAX => Ok(()),
        _ => Err(Error::invalid(format!(
            "the log's name and the paths of btrlog, the store and the key exceed the {COMMAND_SIZE_MAX} bytes \
             that fit in restore_command: use shorter ones"
        ))),
    }
}

/// `last` is the start of the last record to replay.
pub fn recovery(restore: &Restore, log: &str, timeline: u32, last: Position, bounds: Bounds<'_>) -> String {
    let mut command = fetch_command(restore);
    command.extend(bounds.until.map(|until| format!(" --until {until}")));
    command.extend(bounds.new_timeline.map(|timeline| format!(" --new-timeline {timeline}")));
    command.extend(bounds.patches.map(|path| format!(" --patches {}", path.display())));
    let (last, timeline) = (last.to_string(), timeline.to_string());
    let settings = [
        ("recovery_target_lsn", &*last),
        ("recovery_target_inclusive", "on"),
        ("recovery_target_timeline", &timeline),
        ("recovery_target_action", "promote"),
        ("restore_command", &format!("{command} -- {} %f %p", word(log))),
        ("recovery_end_command", &format!("rm -rf {FILE} {PATCHES_FILE} pg_wal/{AHEAD_DIRECTORY}")),
        // A hot standby would let clients read while commits are still missing.
        ("hot_standby", "off"),
        // The server has no slot until its bridge connects. This holds until its next reload.
        ("wal_keep_size", "1GB"),
    ];
    // A recovery that is started again may replay a patched record after the tablespace's link has been dropped.
    lines(CLEARED.into_iter().chain(settings).chain(bounds.patches.map(|_| ("allow_in_place_tablespaces", "on"))))
}

/// The settings that stay after recovery.
pub fn lasting(restore: &Restore, archive: &Archive, catalog: &Catalog) -> String {
    match restore.is_copy {
        true => lines([
            ("synchronous_standby_names", ""),
            // A bridge knows a copy by this name, and refuses to stream it into the original's log.
            ("cluster_name", &archive.name_of_copies()),
            (LOG_SETTING, ""),
            // The rest is all that a server does outside its own directory without being asked.
            ("archive_mode", "off"),
            ("primary_conninfo", ""),
            ("max_logical_replication_workers", "0"),
            // The workers of extensions would run jobs and replicate, as if the copy were the original.
            ("max_worker_processes", "0"),
            ("log_directory", "log"),
            ("external_pid_file", "external.pid"),
        ]),
        false => lines([
            ("synchronous_standby_names", &*catalog.standby_names),
            ("synchronous_commit", "on"),
            (LOG_SETTING, archive.log.name()),
        ]),
    }
}

fn lines<'a>(settings: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    settings.into_iter().fold(String::new(), |mut text, (name, value)| {
        _ = writeln!(text, "{name} = {}", quoted(value));
        text
    })
}

fn append(directory: &Path, name: &str, text: impl AsRef<[u8]>) -> Result<()> {
    let path = directory.join(name);
    let file = File::options().create(true).append(true).mode(0o600).open(&path);
    file.and_then(|mut file| file.write_all(text.as_ref())).map_err(Error::file("write", &path))
}

pub fn write(directory: &Path, recovery: &str, lasting: &str, patches: Option<&Patches>) -> Result<()> {
    patches.into_iter().try_for_each(|patches| append(directory, PATCHES_FILE, patches.encode()))?;
    append(directory, FILE, recovery)?;
    append(directory, "recovery.signal", "")?;
    _ = fs::remove_file(directory.join("standby.signal"));
    // The server reads this file last.
    append(directory, "postgresql.auto.conf", format!("\n{lasting}include_if_exists '{FILE}'\n"))
}

/// A standby's settings last, and are where `ALTER SYSTEM` can change them.
pub fn write_standby(directory: &Path, route: &Route, lasting: &str) -> Result<()> {
    // The backup may be a standby's.
    _ = fs::remove_file(directory.join(PASSWORD_FILE));
    append(directory, PASSWORD_FILE, format!("*:*:*:*:{}\n", route.password.replace('\\', r"\\").replace(':', r"\:")))?;
    let conninfo = &*route.conninfo_with("passfile", PASSWORD_FILE);
    let settings = [
        ("recovery_target_lsn", ""),
        ("recovery_target_timeline", "latest"),
        // With any other source of WAL, it could get ahead of the log.
        ("restore_command", ""),
        ("primary_conninfo", conninfo),
        ("primary_slot_name", ""),
        ("hot_standby", "on"),
    ];
    append(directory, "standby.signal", "")?;
    append(directory, "postgresql.auto.conf", format!("\n{lasting}{}", lines(CLEARED.into_iter().chain(settings))))
}

/// Sees to it that starting this directory does not start the old one.
pub fn mend_paths(directory: &Path, observe: Observer<'_>) -> Result<()> {
    if !directory.join("postgresql.conf").exists() {
        let problem = "the server kept its configuration outside its data directory, so the backup lacks it";
        let advice = "supply pg_hba.conf and postgresql.conf, in which data_directory must not be the old server's";
        observe(Event::Warning(format!("{problem}: {advice}")));
    } else if config::may_name_data_directory(directory) {
        // The setting counts only in this file.
        let path =
            directory.to_str().ok_or_else(|| Error::invalid("the directory's path is not UTF-8: use another"))?;
        append(directory, "postgresql.conf", format!("\n{}", lines([("data_directory", path)])))?;
    }
    Ok(())
}
