//! Writing to stdout and stderr, either of which may have been closed, or have a reader that has stalled.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::FileType;

use crate::failure::{Result, failed};
use crate::output_queue::{Chunk, OutputQueue};

/// How long an exit waits for messages to be read.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

static STDOUT: OnceLock<Arc<OutputQueue>> = OnceLock::new();
static STDERR: OnceLock<Arc<OutputQueue>> = OnceLock::new();
static IS_SERVICE: AtomicBool = AtomicBool::new(false);

/// A command that catches signals must call this, since they then no longer end a write that is stuck. From now on,
/// messages never wait for their reader, and results wait only until a signal.
pub fn guard() {
    let has_reader = |stream: &dyn AsFd| {
        rustix::fs::fstat(stream).is_ok_and(|it| FileType::from_raw_mode(it.st_mode) != FileType::RegularFile)
    };
    if has_reader(&io::stdout()) {
        STDOUT.get_or_init(|| OutputQueue::start(io::stdout(), |_| String::new()));
    }
    if has_reader(&io::stderr()) {
        guard_stderr(|count| format!("warning: stderr did not take {}\n", counted(count, "line")));
    }
}

/// `notice` words a count of dropped lines.
pub fn guard_stderr(notice: impl Fn(u64) -> String + Send + 'static) -> Arc<OutputQueue> {
    STDERR.get_or_init(|| OutputQueue::start(io::stderr(), notice)).clone()
}

/// Guards a command that others depend on. Its stdout has only messages, so that never waits for a reader either.
pub fn guard_service() {
    IS_SERVICE.store(true, Relaxed);
    guard();
}

/// Gives the readers a moment to take what is queued, which an exit would lose.
pub fn flush() {
    let deadline = Instant::now() + EXIT_TIMEOUT;
    [&STDERR, &STDOUT].into_iter().filter_map(OnceLock::get).for_each(|queue| queue.flush(deadline));
}

/// Writes and flushes. Returns false if nobody reads stdout any more.
pub fn write(bytes: &[u8]) -> Result<bool> {
    is_read(match STDOUT.get() {
        None => write_through(bytes),
        Some(queue) if IS_SERVICE.load(Relaxed) => queue.send_message(bytes.into()),
        Some(queue) => queue.send_result(Chunk::Bytes(bytes.into())).and_then(|()| queue.wait_until_written()),
    })
}

/// Like [`write()`], for a command that prints much and ends itself at a signal. It holds the lock on stdout meanwhile.
pub fn write_unguarded(bytes: &[u8]) -> Result<bool> {
    is_read(write_through(bytes))
}

/// Prints a line for each number, which may still be on its way until [`settle`]. Returns as [`write()`] does.
pub fn acknowledge(numbers: Range<u64>) -> Result<bool> {
    is_read(match STDOUT.get() {
        None => Chunk::Numbers(numbers).write_with(write_through),
        Some(queue) => queue.send_result(Chunk::Numbers(numbers)),
    })
}

/// Waits for the reader of acknowledgements.
pub fn settle() -> Result<()> {
    is_read(STDOUT.get().map_or(Ok(()), |queue| queue.wait_until_written())).map(drop)
}

fn write_through(bytes: &[u8]) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes).and_then(|()| stdout.flush())
}

fn is_read(written: io::Result<()>) -> Result<bool> {
    match written {
        Ok(()) => Ok(true),
        Err(error) if matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) => Ok(false),
        Err(error) => Err(failed("stdout cannot be written")(error)),
    }
}

fn write_stderr(text: String) {
    let _ = match STDERR.get() {
        None => io::stderr().write_all(text.as_bytes()),
        Some(queue) => queue.send_message(text.into()),
    };
}

/// A closed stdout is no failure here, so that it cannot hide the command's own outcome.
pub fn line(text: impl Display) -> Result<()> {
    write(format!("{text}\n").as_bytes()).map(drop)
}

/// Writes one line on stderr.
pub fn note(text: impl AsRef<str>) {
    write_stderr(printable(&without_secrets(text.as_ref())) + "\n");
}

/// A message may repeat a misplaced argument, such as a part of a connection string, or a URL whose query holds a
/// signature.
pub fn without_secrets(text: &str) -> String {
    let without_password = |word: &str| {
        let login = word.split_once("://").and_then(|(scheme, rest)| Some((scheme, rest.rsplit_once('@')?)));
        match (word.split_once("password="), login) {
            (Some((before, _)), _) => format!("{before}password=…"),
            (_, Some((scheme, (login, rest)))) if scheme.contains("postgres") && login.contains(':') => {
                format!("{scheme}://…@{rest}")
            }
            _ => word.into(),
        }
    };
    // This comes second, since a password may have a `?` in it.
    let without_query = |word: String| match word.split_once('?') {
        Some((url, _)) if url.contains("://") => format!("{url}?…"),
        _ => word,
    };
    text.split(' ').map(without_password).map(without_query).collect::<Vec<_>>().join(" ")
}

pub fn warn(text: impl Display) {
    note(format!("warning: {text}"));
}

/// Spells out control characters, so that a name or a path cannot steer the terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character.is_control() {
            true => shown.extend(character.escape_default()),
            false => shown.push(character),
        }
    }
    shown
}

/// Calls `action` on another thread once stdout's reader has gone, even if nothing is being written.
pub fn when_closed(action: impl FnOnce() + Send + 'static) {
    std::thread::spawn(move || {
        let stdout = io::stdout();
        // Errors and hang-ups are reported without being asked for.
        let mut watched = [PollFd::new(&stdout, PollFlags::empty())];
        if rustix::io::retry_on_intr(|| poll(&mut watched, None)).is_ok()
            && watched[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
        {
            action();
        }
    });
}

/// Aligns the cells in columns.
pub fn table<const N: usize>(rows: &[[String; N]]) -> Result<()> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    rows.iter().try_for_each(|row| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        line(printable(cells.trim_end()))
    })
}

/// Puts the noun in the plural where it must be: `1 node`, `2 nodes`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A table whose first and last columns are text, and whose others are aligned to the right.
pub fn figures(rows: &[Vec<String>]) -> Result<()> {
    let width = |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|it| it.chars().count()).max();
    rows.iter().try_for_each(|row| {
        let cell = |(column, cell): (usize, &String)| match width(column).unwrap_or(0) {
            width if column == 0 || column == row.len() - 1 => format!("{cell:width$}  "),
            width => format!("{cell:>width$}  "),
        };
        line(printable(row.iter().enumerate().map(cell).collect::<String>().trim_end()))
    })
}

/// Replaces the line of progress, on a terminal only. An empty text removes it.
pub fn progress(text: &str) {
    if io::stderr().is_terminal() {
        write_stderr(format!("\r\x1b[K{}", printable(text)));
    }
}

#[test]
fn no_signature_or_password_is_shown() {
    for (text, shown) in [
        ("at s3://postgres-wal/a?sig=hunter2 it", "at s3://postgres-wal/a?… it"),
        ("postgresql://me:hun?ter2@db", "postgresql://…@db"),
        ("postgresql://db?password=hunter2", "postgresql://db?…"),
        ("host=db password=hunter2 why?", "host=db password=… why?"),
    ] {
        assert_eq!(without_secrets(text), shown);
    }
}
