//! The phases that append to logs, and the check that ends each of them.

use std::sync::{Mutex, PoisonError};

use btrlog::blocking::{Log, Writer};
use btrlog::internal::{ClientExt, LogExt, WriterExt};
use btrlog::{LogOptions, Mode};
use btrlog_proto::limits::PUTS_PER_SECOND_MAX;
use btrlog_proto::tidy::Tidy;

use super::context::PhaseContext;
use super::window::{Window, timed};
use super::{Row, open_loop, orphans};
use crate::{Payloads, Result, parallel};

pub(super) const RECORD_SIZE: usize = 128;
pub(super) const PUTS_IN_FLIGHT: usize = 16;
/// Records a second. Enough for a record to be waiting whenever a PUT ends, down to a round trip of about 5 ms.
pub(super) const SATURATING_RATE: f64 = 5000.0;
pub(super) const NAME: &str = "log";
const CHECKS_AT_ONCE: usize = 32;

/// One caller for each shard appends a record and waits for it, so each record is a commit.
pub(super) fn chain(context: &PhaseContext<'_>, shards: usize) -> Result<Row> {
    let whole = context.connect()?.create(NAME, LogOptions::default().mode(Mode::Chain).shards(shards))?;
    let logs: Vec<Log> = parallel::map(shards, shards, |index| Ok(whole.shard(index)?))?;
    let workers: Vec<_> = logs.iter().map(|log| Mutex::new((Payloads::new(log.name(), RECORD_SIZE), 0))).collect();
    let worker = |index: usize| workers[index].lock().unwrap_or_else(PoisonError::into_inner);

    let window = Window::start(context);
    let outcome = window.repeat(shards, |index| {
        let (payloads, acked) = &mut *worker(index);
        let record = [payloads.get(*acked + 1)];
        let (lsns, latency) = timed(|| logs[index].append(&record))?;
        *acked += 1;
        if lsns.start == *acked {
            Ok(latency)
        } else {
            Err(context.failed(format!("record {acked} got LSN {}", lsns.start)))
        }
    });
    // This happens even after a failure, or a write might land behind the clean-up.
    logs.iter().for_each(Log::finish_housekeeping);
    outcome?;
    check(context, window.row(), &(0..shards).map(|index| worker(index).1).collect::<Vec<_>>())
}

/// Its operations are slots, however many records each holds.
pub(super) fn bucket(context: &PhaseContext<'_>) -> Result<Row> {
    with_writer(context, Mode::Bucket, |writer| {
        let window = Window::start(context);
        let mut counted = 0;
        open_loop::drive(context, &window, writer, SATURATING_RATE, |due_at, acked_at| {
            let commits = writer.commits();
            window.count(commits.saturating_sub(std::mem::replace(&mut counted, commits)));
            window.time(acked_at - due_at);
            Ok(())
        })?;
        Ok(window.row())
    })
}

/// In either mode, a commit takes all the records that are waiting.
pub(super) fn open(context: &PhaseContext<'_>, mode: Mode) -> Result<Row> {
    with_writer(context, mode, |writer| {
        let window = Window::start(context);
        open_loop::drive(context, &window, writer, context.bench.rate, |due_at, acked_at| {
            window.count(1);
            window.time(acked_at - due_at);
            Ok(())
        })?;
        Ok(window.row())
    })
}

/// Gives `load` the writer of a new log, and checks the log afterwards.
pub(super) fn with_writer(
    context: &PhaseContext<'_>,
    mode: Mode,
    load: impl FnOnce(&Writer) -> Result<Row>,
) -> Result<Row> {
    let options = LogOptions::default().mode(mode).puts_in_flight(PUTS_IN_FLIGHT).puts_per_second(PUTS_PER_SECOND_MAX);
    let writer = context.connect()?.create(NAME, options)?.open()?;
    let outcome = load(&writer);
    // This happens even after a failure, or a write might land behind the clean-up.
    let closed = writer.close();
    let row = outcome?;
    closed?;
    check(context, row, &[writer.committed_lsn()])
}

/// With a new client, it collects each shard's garbage, counts what is left over, and compares every record.
fn check(context: &PhaseContext<'_>, row: Row, acked: &[u64]) -> Result<Row> {
    context.progress("verifying");
    let client = context.connect()?;
    let whole = client.log(NAME)?;
    let (orphans, verified): (Vec<u64>, Vec<u64>) = parallel::map(acked.len(), CHECKS_AT_ONCE, |index| {
        let log = whole.shard(index)?;
        client.run(Tidy::new(log.to_ref().name))?;
        let orphans = orphans::count(context, &client, &log)?;
        Ok((orphans, Payloads::new(log.name(), RECORD_SIZE).verify(&log, acked[index], &context.bench.stop)?))
    })?;
    Ok(Row { acked: acked.iter().sum(), verified: verified.iter().sum(), orphans: orphans.iter().sum(), ..row })
}
