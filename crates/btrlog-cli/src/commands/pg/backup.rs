//! `pg backup` and `pg prune`.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use btrlog::ErrorKind;
use btrlog_pg::{Archive, BackupOptions, Pruned, Retention, Source};
use clap::{Args, ValueEnum};
use serde_json::json;

use super::{archive, info, observe};
use crate::failure::Result;
use crate::options::Global;
use crate::output::{self, counted};
use crate::units;

/// How long `backup` waits for a `stream` that was started just before to create the log.
const CREATION_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Args)]
pub struct Backup {
    /// The log's name
    name: String,
    /// The primary or a standby, as "host=db user=btrlog" or postgresql://btrlog@db. PGHOST and the like fill in the rest
    #[arg(long, value_name = "CONNINFO")]
    source: String,
    /// How the server makes the checkpoint that a backup begins with: as fast as it can, or spread over minutes to spare its disks
    #[arg(long, value_name = "PACE", value_enum, default_value = "fast")]
    checkpoint: Checkpoint,
    /// Let the server read at most this much a second, such as 50MiB [default: no limit]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, value_parser = parse_rate)]
    max_rate: Option<u32>,
    /// Upload everything, and rely on nothing that earlier backups have stored
    #[arg(long)]
    full: bool,
    /// Afterwards, prune down to this many backups [default: keep all]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = parse_keep)]
    keep: Option<NonZeroUsize>,
    /// Afterwards, prune all but what a restore to any time since that long ago needs, such as 14d
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, value_parser = parse_keep_for)]
    keep_for: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Checkpoint {
    Spread,
    Fast,
}

#[derive(Debug, Args)]
#[command(group = clap::ArgGroup::new("retention").required(true).multiple(true))]
pub struct Prune {
    /// The log's name
    name: String,
    /// How many of the newest backups stay
    #[arg(long, value_name = "N", group = "retention", allow_negative_numbers = true, value_parser = parse_keep)]
    keep: Option<NonZeroUsize>,
    /// Keep what a restore to any time since that long ago needs, such as 14d. With --keep, what either keeps stays
    #[arg(long, value_name = "DURATION", group = "retention", allow_hyphen_values = true, value_parser = parse_keep_for)]
    keep_for: Option<Duration>,
    /// Do not spare what running backups and copies use, so that they may fail
    #[arg(long)]
    force: bool,
}

fn parse_keep(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse().map_err(|_| "keep 1 or more backups, or give a time to --keep-for")
}

/// Whoever writes 3m here may well mean months, and would lose all backups but one.
fn parse_keep_for(text: &str) -> Result<Duration, String> {
    match text.split(|it: char| !it.is_alphabetic()).any(|unit| unit == "m") {
        true => Err("m may mean minutes or months: write min or months".into()),
        false => units::parse_age(text),
    }
}

/// Returns KiB a second, within the server's limits.
fn parse_rate(text: &str) -> Result<u32, String> {
    let size = text.trim().trim_end_matches("/s");
    // `pg_basebackup` takes a bare number as KiB, and btrlog's other options as bytes.
    if size.parse::<f64>().is_ok() {
        return Err("it needs a unit, as in 512KiB or 50MiB".into());
    }
    let rate = u32::try_from(units::parse_size::<u64>(size)? >> 10).ok().filter(|rate| (32..=1 << 20).contains(rate));
    rate.ok_or("PostgreSQL takes 32KiB to 1GiB a second".into())
}

impl Backup {
    pub fn run(self, global: &Global) -> Result<()> {
        let source = Source::parse_with_standbys(&self.source)?;
        let began = Instant::now();
        let archive = loop {
            match archive(global, &self.name) {
                Err(failure) if failure.is(ErrorKind::NotFound) && began.elapsed() < CREATION_TIMEOUT => {
                    std::thread::sleep(Duration::from_millis(50));
                }
                found => break found?,
            }
        };
        let is_checkpoint_fast = self.checkpoint == Checkpoint::Fast;
        if !is_checkpoint_fast {
            output::progress("waiting for a spread checkpoint");
        }
        let options =
            BackupOptions { is_full: self.full, is_checkpoint_fast, rate_max: self.max_rate, timeout: global.timeout };
        let backup = btrlog_pg::back_up(&archive, &source, options, &|event| observe(global, event));
        output::progress("");
        let backup = backup?;
        let (id, timeline, end) = (backup.id, backup.timeline, backup.end);
        let [size, uploaded] = [backup.size, backup.uploaded().unwrap_or_default()].map(units::show_size);
        let text = format!("backup {id}: {size}, timeline {timeline}, up to {end}; uploaded {uploaded}");
        global.report(info::of_backup(&backup), text)?;
        if self.keep.is_none() && self.keep_for.is_none() {
            return Ok(());
        }
        prune(global, &archive, Retention { count: self.keep, age: self.keep_for, drops_pins: false })
    }
}

impl Prune {
    pub fn run(self, global: &Global) -> Result<()> {
        let retention = Retention { count: self.keep, age: self.keep_for, drops_pins: self.force };
        prune(global, &archive(global, &self.name)?, retention)
    }
}

fn prune(global: &Global, archive: &Archive, retention: Retention) -> Result<()> {
    let pruned = btrlog_pg::prune(archive, retention, &|event| observe(global, event))?;
    let Pruned { removed, kept, pinned, first_lsn } = pruned;
    let why = if pinned > 0 { format!(", {pinned} of them only for a running backup or restore") } else { "".into() };
    let removed_text = counted(removed as u64, "backup");
    let text = format!("removed {removed_text} and kept {kept}{why}; the log starts at LSN {first_lsn}");
    global.report(json!({"removed": removed, "kept": kept, "pinned": pinned, "first_lsn": first_lsn}), text)
}
