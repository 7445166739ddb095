//! The settings that make PostgreSQL recover from the log.
//!
//! They are in a file of their own, which the server removes when recovery ends. So no later backup has them.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::Write as _;
use std::os::unix::fs::OpenOptionsExt;

use super::Restore;
use super::plan::Stop;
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

fn recovery_settings(restore: &Restore, log: &str, timeline: u32, stop: Stop, bounds: Bounds) -> String {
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
    ];
    cleared.chain(settings).fold(String::new(), |mut text, (name, value)| {
        _ = writeln!(text, "{name} = {}", quoted(value));
        text
    })
}

pub fn write(
    restore: &Restore,
    log: &str,
    timeline: u32,
    stop: Stop,
    bounds: Bounds,
    observe: Observer<'_>,
) -> Result<()> {
    let append = |name: &str, text: &str| {
        let path = restore.directory.join(name);
        let file = File::options().create(true).append(true).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all(text.as_bytes())).map_err(Error::file("write", &path))
    };
    append(FILE, &recovery_settings(restore, log, timeline, stop, bounds))?;
    append("recovery.signal", "")?;
    _ = fs::remove_file(restore.directory.join("standby.signal"));
    // A copy has no bridge to wait for, and must not write to the primary's archive.
    let own = if restore.is_copy { "synchronous_standby_names = ''\narchive_mode = 'off'\n" } else { "" };
    // The server reads this file last.
    append("postgresql.auto.conf", &format!("\n{own}include_if_exists '{FILE}'\n"))?;
    if !restore.directory.join("postgresql.conf").exists() {
        let problem = "the server kept its configuration outside its data directory, so the backup lacks it";
        observe(Event::Warning(format!("{problem}: supply postgresql.conf and pg_hba.conf")));
    }
    Ok(())
}
