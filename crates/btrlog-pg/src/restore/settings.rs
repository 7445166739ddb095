//! The settings that make PostgreSQL recover from the log.
//!
//! Most are in a file of their own, which the server removes when recovery ends. So no later backup has them.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::Write as _;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use super::Restore;
use super::plan::Stop;
use crate::archive::{Archive, Catalog};
use crate::{Bounds, Error, Event, Observer, Result};

const FILE: &str = "btrlog.recovery.conf";
/// PostgreSQL 15 cuts a longer command short without a word. This leaves room for the bounds and the files.
const COMMAND_SIZE_MAX: usize = 880;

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

pub fn recovery(restore: &Restore, log: &str, timeline: u32, stop: Stop, bounds: Bounds) -> String {
    let mut command = fetch_command(restore);
    command.extend(bounds.until.map(|until| format!(" --until {until}")));
    command.extend(bounds.new_timeline.map(|timeline| format!(" --new-timeline {timeline}")));
    let (kind, target, is_inclusive) = match stop {
        Stop::After(position) => ("recovery_target_lsn", position.to_string(), "on"),
        Stop::Before(position) => ("recovery_target_lsn", position.to_string(), "off"),
        Stop::Time(time) => ("recovery_target_time", time.as_setting(), "on"),
    };
    // The backup may set others, and they must be cleared before this one is set.
    let kinds = ["", "_name", "_xid", "_time", "_lsn"].map(|suffix| format!("recovery_target{suffix}"));
    let cleared = kinds.iter().filter(|other| *other != kind).map(|other| (&**other, ""));
    let settings = [
        (kind, &*target),
        ("recovery_target_inclusive", is_inclusive),
        ("recovery_target_timeline", &timeline.to_string()),
        ("recovery_target_action", "promote"),
        ("restore_command", &format!("{command} -- {} %f %p", word(log))),
        ("recovery_end_command", &format!("rm -f {FILE}")),
        ("archive_cleanup_command", ""),
        ("recovery_min_apply_delay", "0"),
        // Or clients could read while commits are still missing.
        ("hot_standby", "off"),
        // The server has no slot until its bridge connects. This holds until its next reload.
        ("wal_keep_size", "1GB"),
    ];
    lines(cleared.chain(settings))
}

/// Those that stay after recovery.
pub fn lasting(restore: &Restore, archive: &Archive, catalog: &Catalog) -> String {
    match restore.is_copy {
        // A copy has no bridge to wait for, and must write neither to the primary's log nor to its archive.
        true => lines([
            ("synchronous_standby_names", ""),
            ("archive_mode", "off"),
            ("cluster_name", &archive.name_of_copies()),
        ]),
        false => lines([("synchronous_standby_names", &*catalog.standby_names)]),
    }
}

fn lines<'a>(settings: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    settings.into_iter().fold(String::new(), |mut text, (name, value)| {
        _ = writeln!(text, "{name} = {}", quoted(value));
        text
    })
}

pub fn write(directory: &Path, recovery: &str, lasting: &str, observe: Observer<'_>) -> Result<()> {
    let append = |name: &str, text: &str| {
        let path = directory.join(name);
        let file = File::options().create(true).append(true).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all(text.as_bytes())).map_err(Error::file("write", &path))
    };
    append(FILE, recovery)?;
    append("recovery.signal", "")?;
    _ = fs::remove_file(directory.join("standby.signal"));
    // The server reads this file last.
    append("postgresql.auto.conf", &format!("\n{lasting}include_if_exists '{FILE}'\n"))?;
    if !directory.join("postgresql.conf").exists() {
        let problem = "the server kept its configuration outside its data directory, so the backup lacks it";
        observe(Event::Warning(format!("{problem}: supply postgresql.conf and pg_hba.conf")));
    }
    Ok(())
}
