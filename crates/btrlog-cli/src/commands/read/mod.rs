//! `read`.

mod bookmark;
mod selection;

use std::sync::{Arc, OnceLock, mpsc};
use std::task::Poll;
use std::time::Duration;
use std::{io, process, thread};

use bookmark::Bookmark;
use btrlog::blocking::{Client, Scan};
use btrlog::{ErrorKind, Lsn};
use selection::Selection;

use crate::failure::{Failure, Result};
use crate::formats::{Encoder, Format};
use crate::options::{Global, Target};
use crate::{logging, output, signals, stop_signal, units};

const OUTPUT_BUFFER_SIZE: usize = 64 << 10;
/// How long an interrupted command may take to finish the write that it is in.
const WRITE_TIMEOUT: Duration = Duration::from_millis(500);
/// How often an idle consumer looks whether a save is due.
const IDLE_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, clap::Args)]
pub struct Read {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    selection: Selection,
    /// Start at this consumer's saved position, if it has one, and save how far the output has come
    #[arg(long, value_name = "NAME", conflicts_with_all = ["from", "since", "last"])]
    consumer: Option<String>,
    /// On a log without nodes, the longest that an idle follower waits before it asks the store again
    #[arg(long, value_name = "DURATION", default_value = "200ms", allow_hyphen_values = true)]
    #[arg(value_parser = units::parse_positive_duration)]
    poll_interval: Duration,
    /// How records are printed [default: lines, or jsonl with --json]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<Format>,
}

/// Why the printing has ended.
#[derive(PartialEq)]
enum Ending {
    EndOfScan,
    Until,
    StdoutClosed,
}

impl Read {
    pub fn run(self, global: &Global) -> Result<()> {
        let format = Format::for_output(self.format, global.json)?;
        self.selection.check()?;
        let bookmark = Arc::new(OnceLock::new());
        if self.selection.follow || self.consumer.is_some() {
            let (has_end, bookmark) = (self.selection.has_end(), bookmark.clone());
            signals::on_stop(move || exit_between_writes(has_end, &bookmark))?;
        }
        if self.selection.follow {
            output::when_closed(|| process::exit(0));
        }
        let log = self
            .target
            .one(&Client::connect_with(&global.store, global.client_options().poll_interval(self.poll_interval))?)?;
        let loaded = self.consumer.as_ref().map(|name| Bookmark::load(&log, name)).transpose()?;
        let bookmark = loaded.map(|loaded| bookmark.get_or_init(|| loaded));
        let (mut scan, is_complete) = self.selection.scan(&log, bookmark.and_then(|it| it.start))?;

        let mut out = Output { buffer: Vec::new(), next: 0, bookmark };
        let ending = match self.print(&mut scan, format, log.name(), &mut out) {
            // What is in the pipe may never have been read, so it does not move a consumer.
            Ok(Ending::StdoutClosed) => return Ok(()),
            Ok(ending) => ending,
            Err(failure) => return Err(out.give_up(failure)),
        };
        if out.finish()? && !(is_complete && (ending == Ending::Until || scan.is_complete())) {
            output::warn(format!(
                "log {:?}: the end may be incomplete, because its writer has not closed and the nodes cannot confirm \
                 more; if the writer is gone, settle the end with `btrlog fence`",
                log.name()
            ));
        }
        Ok(())
    }

    fn print(&self, scan: &mut Scan, format: Format, name: &str, out: &mut Output<'_>) -> Result<Ending> {
        let mut encoder = Encoder::new(format);
        loop {
            let is_consumer = out.bookmark.is_some();
            match if is_consumer { scan.next_timeout(IDLE_INTERVAL) } else { Poll::Ready(scan.next()) } {
                Poll::Ready(Some(record)) => {
                    let record = record?;
                    if self.selection.is_too_late(&record) {
                        return Ok(Ending::Until);
                    }
                    if !self.selection.is_too_early(&record) {
                        encoder.encode(&record, &mut out.buffer).map_err(|failure| failure.about_log(name))?;
                    }
                    if is_consumer && record.ends_batch() {
                        out.next = record.lsn() + 1;
                    }
                }
                Poll::Ready(None) => return Ok(Ending::EndOfScan),
                Poll::Pending => {}
            }
            if out.buffer.len() >= OUTPUT_BUFFER_SIZE || !scan.is_ready() {
                if !out.flush()? {
                    return Ok(Ending::StdoutClosed);
                }
                out.bookmark.map_or(Ok(()), Bookmark::save_in_turn)?;
            }
        }
    }
}

/// Stdout, with the consumer that it moves.
struct Output<'a> {
    buffer: Vec<u8>,
    /// Where the consumer is once the buffer has been written.
    next: Lsn,
    bookmark: Option<&'a Bookmark>,
}

impl Output<'_> {
    /// Returns false if stdout has been closed.
    fn flush(&mut self) -> Result<bool> {
        // With this, a signal finds the consumer exactly where the output is.
        let _stdout = io::stdout().lock();
        let (written, next) = (output::write_unguarded(&self.buffer), std::mem::take(&mut self.next));
        self.buffer.clear();
        if let (Ok(true), Some(bookmark)) = (&written, self.bookmark) {
            bookmark.advance(next);
        }
        written
    }

    /// Returns false if stdout has been closed.
    fn finish(&mut self) -> Result<bool> {
        let is_open = self.flush()?;
        self.bookmark.filter(|_| is_open).map_or(Ok(()), Bookmark::save)?;
        Ok(is_open)
    }

    /// The records before a failure are printed, and count.
    fn give_up(&mut self, failure: Failure) -> Failure {
        let is_open = matches!(self.flush(), Ok(true));
        let Some(bookmark) = self.bookmark else { return failure };
        // A store that has just failed would only be waited for again.
        if is_open && !failure.is(ErrorKind::Unavailable) && !failure.is(ErrorKind::Unauthorized) {
            bookmark.save().unwrap_or_else(|later| output::note(format!("error: {}", later.message)));
        }
        match failure.is(ErrorKind::Trimmed) {
            true => {
                let message =
                    format!("{}; move consumer {:?} with `btrlog consumer save`", failure.message, bookmark.name);
                Failure { message, ..failure }
            }
            false => failure,
        }
    }
}

/// Each write holds whole records, so this cuts none short unless stdout is stuck. A signal is the proper end only of
/// a follower that has no other.
fn exit_between_writes(has_end: bool, bookmark: &OnceLock<Bookmark>) {
    let (report, locked) = mpsc::channel();
    thread::spawn(move || {
        std::mem::forget(io::stdout().lock());
        report.send(())
    });
    let is_stuck = locked.recv_timeout(WRITE_TIMEOUT).is_err();
    if let Some(Err(failure)) = bookmark.get().map(Bookmark::save) {
        logging::fatal(&failure.message, failure.code);
        output::flush();
        process::exit(failure.code.into());
    }
    if let Some(signal) = stop_signal::received().filter(|_| has_end || is_stuck) {
        signals::end_by(signal);
    }
    process::exit(0)
}
