//! `read`.

use std::ops::Bound;
use std::time::Duration;
use std::{io, process, thread};

use btrlog::blocking::{Client, Scan};
use btrlog::{ErrorKind, Lsn};

use crate::failure::{Failure, Result};
use crate::formats::{Encoder, Format};
use crate::options::{Global, Target};
use crate::{output, signals, stop_signal, units};

const OUTPUT_BUFFER_SIZE: usize = 64 << 10;
/// How long an interrupted follower may take to finish the write that it is in.
const WRITE_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Debug, clap::Args)]
pub struct Read {
    #[command(flatten)]
    target: Target,
    /// The first record to print [default: the first that has not been trimmed]
    #[arg(long, value_name = "LSN", allow_negative_numbers = true)]
    from: Option<Lsn>,
    /// The last record to print
    #[arg(long, value_name = "LSN", allow_negative_numbers = true)]
    to: Option<Lsn>,
    /// Start this many records before the end
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    last: Option<u64>,
    /// Wait for new records
    #[arg(long, short)]
    follow: bool,
    /// Be content with the records that can be had now, such as those in the store while the nodes are down
    #[arg(long, conflicts_with = "follow")]
    partial: bool,
    /// On a log without nodes, the longest that an idle follower waits before it asks the store again
    #[arg(long, value_name = "DURATION", default_value = "200ms", allow_hyphen_values = true)]
    #[arg(value_parser = units::parse_positive_duration)]
    poll_interval: Duration,
    /// How records are printed [default: lines, or jsonl with --json]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<Format>,
}

impl Read {
    pub fn run(self, global: &Global) -> Result<()> {
        let format = Format::for_output(self.format, global.json)?;
        if let Some((from, to)) = self.from.zip(self.to).filter(|(from, to)| from > to) {
            return Err(Failure::new(ErrorKind::Invalid, format!("--from {from} is after --to {to}: swap them")));
        }
        if self.follow {
            let has_end = self.to.is_some();
            signals::on_stop(move || exit_between_writes(has_end))?;
            output::when_closed(|| process::exit(0));
        }
        let log = self
            .target
            .one(&Client::connect_with(&global.store, global.client_options().poll_interval(self.poll_interval))?)?;
        let mut from = self.from.map(|from| from.max(1));
        let mut to = self.to.unwrap_or(Lsn::MAX);
        let mut is_complete = true;
        if let Some(count) = self.last {
            let info = log.info()?;
            let mut end = to.min(info.committed_lsn);
            if !(info.complete || self.partial || end == to) {
                // Later records may have been acknowledged, which only a scan finds out.
                end = log.scan(end + 1..=to).try_fold(end, |_, record| record.map(|record| record.lsn()))?;
            }
            from = Some((end + 1).saturating_sub(count).max(from.unwrap_or(info.first_lsn)));
            if !self.follow {
                // Records that commit meanwhile would make it more than were asked for.
                is_complete = info.complete || end == to || !self.partial;
                to = end;
            }
        }
        let range = (from.map_or(Bound::Unbounded, Bound::Included), Bound::Included(to));
        let mut scan = match (self.follow, self.partial) {
            (true, _) => log.follow(range),
            (_, true) => log.scan_partial(range),
            _ => log.scan(range),
        };
        if print(&mut scan, format, log.name())? && !(is_complete && scan.is_complete()) {
            output::warn(format!(
                "log {:?}: the end may be incomplete, because its writer has not closed and the nodes cannot confirm \
                 more; if the writer is gone, settle the end with `btrlog fence`",
                log.name()
            ));
        }
        Ok(())
    }
}

/// Returns false if stdout was closed before the end.
fn print(scan: &mut Scan, format: Format, name: &str) -> Result<bool> {
    let mut buffer = Vec::new();
    let mut encoder = Encoder::new(format);
    while let Some(record) = scan.next() {
        let encoded = record.map_err(Failure::from).and_then(|record| {
            encoder.encode(record.lsn(), record.data(), &mut buffer).map_err(|failure| failure.about_log(name))
        });
        encoded.inspect_err(|_| _ = output::write_unguarded(&buffer))?;
        if buffer.len() >= OUTPUT_BUFFER_SIZE || !scan.is_ready() {
            if !output::write_unguarded(&buffer)? {
                return Ok(false);
            }
            buffer.clear();
        }
    }
    output::write_unguarded(&buffer)
}

/// Each write holds whole records, so this cuts none short unless stdout is stuck. A signal is the proper end only of
/// a follower that has no other.
fn exit_between_writes(has_end: bool) {
    let end_by_signal = || stop_signal::received().map(signals::end_by);
    thread::spawn(move || {
        thread::sleep(WRITE_TIMEOUT);
        end_by_signal()
    });
    let _stdout = io::stdout().lock();
    if has_end {
        end_by_signal();
    }
    process::exit(0)
}
