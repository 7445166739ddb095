//! `append`. One thread reads stdin and appends, and the main one waits for commits, so that acknowledgements,
//! failures and signals need not wait for more input.

mod chain;
mod claim;
mod input;

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};

use btrlog::blocking::{Client, Log, Writer};
use btrlog::internal::{LogExt, WriterExt};
use btrlog::{ErrorKind, Lsn};
use claim::Claim;
use input::Input;
use serde_json::json;

use crate::failure::{Failure, Result};
use crate::formats::Format;
use crate::input_progress::InputProgress;
use crate::options::{Global, Target, Zone};
use crate::{output, signals};

#[derive(Debug, clap::Args)]
pub struct Append {
    #[command(flatten)]
    target: Target,
    /// How stdin is split into records
    #[arg(long, value_enum, default_value_t = Format::Lines, ignore_case = true)]
    format: Format,
    /// Append all of stdin as one batch, so that all of it is in the log or none is. A producer that fails looks
    /// like the end of stdin
    #[arg(long)]
    atomic: bool,
    /// Print each LSN once it is committed, and nothing else
    #[arg(long)]
    acks: bool,
    #[command(flatten)]
    claim: Claim,
    /// Exit 4 unless the first record would get this LSN
    #[arg(long, value_name = "LSN", allow_negative_numbers = true)]
    expect_lsn: Option<Lsn>,
    #[command(flatten)]
    zone: Zone,
}

enum Event {
    Appended,
    /// No more is to be appended.
    End(Result<()>),
}

/// How the other threads reach the main one.
#[derive(Clone)]
struct Notifier {
    events: SyncSender<Event>,
    input: Arc<InputProgress>,
}

impl Notifier {
    /// If the channel is full, the main thread is going to look anyway.
    fn appended(&self) {
        let _ = self.events.try_send(Event::Appended);
    }

    fn end(&self, outcome: Result<()>) {
        self.input.stop();
        let _ = self.events.send(Event::End(outcome));
    }
}

/// Stdin, which reports the records so far before each read, since that may block.
struct Stdin<'a>(&'a Notifier);

impl Read for Stdin<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.appended();
        io::stdin().read(buffer)
    }
}

impl Append {
    pub fn run(self, global: &Global) -> Result<()> {
        let log = self.target.one(&Client::connect_with(&global.store, self.zone.apply(global.client_options()))?)?;
        self.claim.check(&log, self.atomic)?;
        let mut input = Input::new(&log, self.format);
        if self.atomic {
            // Bad input then costs no writer its log, and a slow producer keeps none waiting.
            input.read_whole()?;
        }
        self.check_before_opening(&log)?;
        if log.is_chain() {
            return self.run_on_chain(global, &log, input);
        }
        let (events, inbox) = mpsc::sync_channel(1);
        let notifier = Notifier { events, input: Arc::new(InputProgress::new()?) };
        let for_signal = notifier.clone();
        signals::on_stop(move || for_signal.end(Ok(())))?;

        let writer = Arc::new(self.claim.become_writer(&log)?);
        let first = writer.next_lsn();
        if let Some(expected) = self.expect_lsn.filter(|expected| *expected != first) {
            return worst(Err(self.unexpected(expected, first)), writer.close().map_err(Failure::from));
        }
        let for_input = notifier.clone();
        let own_writer = writer.clone();
        std::thread::spawn(move || for_input.end(feed(&own_writer, input, &for_input)));
        if self.claim.has_lease() {
            let (for_loss, watched) = (notifier.clone(), writer.clone());
            std::thread::spawn(move || for_loss.end(Err(watched.lost().into())));
        }
        if self.acks {
            let for_output = notifier.clone();
            output::when_closed(move || for_output.end(Ok(())));
        }

        let mut acks = Acks { writer: &writer, last: first - 1, is_printing: self.acks };
        let streamed = acks.follow(&inbox);
        notifier.input.stop();
        let outcome = worst(streamed, close(&writer));
        let outcome = if writer.next_lsn() > first { outcome.map_err(Failure::after_commits) } else { outcome };
        // A close or a fence may settle records whose commit had not been seen.
        let printed = acks.catch_up();
        let count = acks.last + 1 - first;
        let printed = printed.and_then(|_| self.summarise(global, &log, first..acks.last + 1, count));
        outcome.and(printed).and_then(|()| notifier.input.conclude(count))
    }

    /// An expectation that is known to be wrong must not cost the current writer its log.
    fn check_before_opening(&self, log: &Log) -> Result<()> {
        let Some(expected) = self.expect_lsn else { return Ok(()) };
        let info = log.info()?;
        let next = info.committed_lsn + 1;
        // The writer that it is going to wait for may still get there.
        let may_grow = !info.complete || (info.open && self.claim.waits());
        if next > expected || (!may_grow && next < expected) { Err(self.unexpected(expected, next)) } else { Ok(()) }
    }

    fn unexpected(&self, expected: Lsn, next: Lsn) -> Failure {
        let message = format!(
            "its next LSN is {next}, not {expected}, so nothing was appended; read its end, and correct --expect-lsn"
        );
        Failure::new(ErrorKind::Conflict, message).about_log(&self.target.name)
    }

    /// `span` has more than `count` records if other appenders' lie among them.
    fn summarise(&self, global: &Global, log: &Log, span: Range<Lsn>, count: u64) -> Result<()> {
        if self.acks {
            return output::settle();
        }
        let (first, last) = (span.start, span.end - 1);
        let text = match count {
            0 => "committed nothing".into(),
            _ if count == span.end - first => format!("committed {first}..{last}"),
            _ => format!("committed {count} records among {first}..{last}"),
        };
        global.report(json!({ "name": log.name(), "first_lsn": first, "last_lsn": last, "count": count }), text)
    }
}

/// A writer that has given records up for want of a quorum is finished, but the command can be tried again.
fn close(writer: &Writer) -> Result<()> {
    writer.close().map_err(Failure::from).map_err(|failure| {
        match failure.is(ErrorKind::Fenced) && writer.has_released() {
            true => Failure::new(ErrorKind::Unavailable, failure.message),
            false => failure,
        }
    })
}

fn feed(writer: &Writer, input: Input, notifier: &Notifier) -> Result<()> {
    input.feed(Stdin(notifier), &notifier.input, |batch| {
        batch.with_records(|records| {
            if writer.try_append_batch(records)?.is_none() {
                notifier.appended();
                writer.append_batch(records)?;
            }
            Ok(())
        })
    })
}

/// Follows the commit point.
struct Acks<'a> {
    writer: &'a Writer,
    last: Lsn,
    is_printing: bool,
}

impl Acks<'_> {
    /// Returns at the end of the input, at a failure, or when the acknowledgements have lost their reader.
    fn follow(&mut self, inbox: &Receiver<Event>) -> Result<()> {
        loop {
            let ending = match inbox.recv() {
                Ok(Event::Appended) => None,
                // The writer has been waited for once already.
                Ok(Event::End(Err(failure))) if failure.is(ErrorKind::Unavailable) => return Err(failure),
                Ok(Event::End(outcome)) => Some(outcome),
                Err(_) => Some(Ok(())),
            };
            match (self.await_appended(), ending) {
                (Ok(true), None) => {}
                (synced, ending) => return worst(ending.unwrap_or(Ok(())), synced.map(drop)),
            }
        }
    }

    /// Returns false if stdout has been closed.
    fn await_appended(&mut self) -> Result<bool> {
        let appended = self.writer.next_lsn() - 1;
        while self.last < appended {
            let synced = self.writer.sync(if self.is_printing { self.last + 1 } else { appended });
            let is_open = self.catch_up();
            synced?;
            if !is_open? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns false if stdout has been closed.
    fn catch_up(&mut self) -> Result<bool> {
        let committed = self.writer.committed_lsn();
        let from = std::mem::replace(&mut self.last, committed) + 1;
        // After a failed write, later acknowledgements would leave a gap.
        if std::mem::take(&mut self.is_printing) {
            self.is_printing = output::acknowledge(from..committed + 1)?;
            return Ok(self.is_printing);
        }
        Ok(true)
    }
}

/// Being fenced matters most, and then the later failure, which knows more about the fate of the records.
fn worst(earlier: Result<()>, later: Result<()>) -> Result<()> {
    match (earlier, later) {
        (Err(earlier), Err(later)) => {
            // A close that fails after a refusal says less about what to do.
            let is_refusal = earlier.is(ErrorKind::Unauthorized) || earlier.is(ErrorKind::OverLimit);
            let (worse, other) = if earlier.is(ErrorKind::Fenced)
                || (is_refusal && (later.is(ErrorKind::Unavailable) || later.is(ErrorKind::Other)))
            {
                (earlier, later)
            } else {
                (later, earlier)
            };
            if other.message != worse.message {
                output::note(format!("error: {}", other.message));
            }
            Err(worse)
        }
        (earlier, later) => earlier.and(later),
    }
}
