//! `kv scan`.

use std::ffi::OsString;
use std::ops::Bound;

use btrlog_kv::{Entry, KeyRange};

use super::entries::{Format, fits_a_line, quoted};
use super::invalid;
use super::open::{Database, Purpose};
use crate::failure::Result;
use crate::options::Global;
use crate::output::{self, counted};

const OUTPUT_BUFFER_SIZE: usize = 64 << 10;

#[derive(Debug, clap::Args)]
pub struct Scan {
    /// Only the keys that start with this
    #[arg(long, allow_hyphen_values = true)]
    prefix: Option<OsString>,
    /// The lowest key to print
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    from: Option<OsString>,
    /// The highest key to print
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    to: Option<OsString>,
    /// Start at the highest key
    #[arg(long)]
    reverse: bool,
    /// Stop after this many entries
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    limit: Option<usize>,
    /// How entries are printed [default: lines, or jsonl with --json]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<Format>,
}

impl Scan {
    pub fn run(self, global: &Global, database: &Database) -> Result<()> {
        let format = match (self.format, global.json) {
            (Some(Format::Lines), true) => return Err(invalid("--json means --format jsonl: drop --json or --format")),
            (_, true) => Format::Jsonl,
            (chosen, false) => chosen.unwrap_or(Format::Lines),
        };
        let bounds = self.bounds()?;
        let limit = self.limit.unwrap_or(usize::MAX);
        database.with(global, Purpose::Read, |db| match self.reverse {
            true => print(db.range(bounds).rev().take(limit), format),
            false => print(db.range(bounds).take(limit), format),
        })
    }

    fn bounds(&self) -> Result<impl KeyRange> {
        let bytes = |text: &Option<OsString>| text.as_ref().map(|text| text.as_encoded_bytes().to_vec());
        let prefix = bytes(&self.prefix);
        let from = bytes(&self.from);
        let to = bytes(&self.to);
        if let Some((from, to)) = from.as_ref().zip(to.as_ref()).filter(|(from, to)| from > to) {
            let from = quoted(from);
            let to = quoted(to);
            return Err(invalid(format!("--from {from} is after --to {to}: swap them, even with --reverse")));
        }
        let past_prefix = prefix.clone().and_then(|mut prefix| {
            prefix.truncate(prefix.iter().rposition(|byte| *byte < u8::MAX)? + 1);
            *prefix.last_mut()? += 1;
            Some(prefix)
        });
        let past_to = to.map(|to| [&to[..], &[0]].concat());
        let end = past_prefix.into_iter().chain(past_to).min();
        Ok((Bound::Included(prefix.max(from).unwrap_or_default()), end.map_or(Bound::Unbounded, Bound::Excluded)))
    }
}

/// Leaves out what `import` would not read back, and then fails.
fn print(entries: impl Iterator<Item = btrlog_kv::Result<Entry>>, format: Format) -> Result<()> {
    let mut buffer = Vec::new();
    let mut left_out = 0;
    let mut first_left_out = None;
    for entry in entries {
        let entry = entry.inspect_err(|_| _ = output::write(&buffer))?;
        if format == Format::Lines && !fits_a_line(entry.key(), entry.value()) {
            left_out += 1;
            first_left_out.get_or_insert_with(|| quoted(entry.key()));
            continue;
        }
        format.encode(entry.key(), entry.value(), &mut buffer);
        if buffer.len() >= OUTPUT_BUFFER_SIZE {
            if !output::write(&buffer)? {
                return Ok(());
            }
            buffer.clear();
        }
    }
    match (output::write(&buffer)?, first_left_out) {
        (true, Some(key)) => Err(invalid(format!(
            "left out {}, starting with {key}, since a key<TAB>value line cannot carry it exactly: use --format jsonl",
            counted(left_out, "key")
        ))),
        _ => Ok(()),
    }
}
