//! The phases that append to logs, and the check that ends each of them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, PoisonError};

use btrlog::blocking::{Log, Writer};
use btrlog::internal::{ClientExt, LogExt, WriterExt};
use btrlog::{LogOptions, Mode};
use btrlog_proto::archive::Tidy;
use btrlog_proto::limits::PUTS_PER_SECOND_MAX;

use super::site::Site;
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
pub(super) fn chain(site: &Site<'_>, shards: usize) -> Result<Row> {
    let whole = site.connect()?.create(NAME, LogOptions::default().mode(Mode::Chain).shards(shards))?;
    let found: Vec<OnceLock<Log>> = (0..shards).map(|_| OnceLock::new()).collect();
    parallel::for_each(shards, shards, |index| Ok(whole.shard(index).map(|log| _ = found[index].set(log))?))?;
    let logs: Vec<Log> = found.into_iter().filter_map(OnceLock::into_inner).collect();
    let lanes: Vec<_> = logs.iter().map(|log| Mutex::new((Payloads::new(log.name(), RECORD_SIZE), 0))).collect();
    let lane = |index: usize| lanes[index].lock().unwrap_or_else(PoisonError::into_inner);

    let window = Window::start(site);
    let outcome = window.repeat(shards, |index| {
        let (payloads, acked) = &mut *lane(index);
        let record = [payloads.get(*acked + 1)];
        let (lsns, latency) = timed(|| logs[index].append(&record))?;
        *acked += 1;
        if lsns.start == *acked {
            Ok(latency)
        } else {
            Err(site.failed(format!("record {acked} got LSN {}", lsns.start)))
        }
    });
    // Even after a failure, or a write might land behind the clean-up.
    logs.iter().for_each(Log::finish_housekeeping);
    outcome?;
    check(site, window.row(), &(0..shards).map(|index| lane(index).1).collect::<Vec<_>>())
}

/// Its operations are slots, however many records each holds.
pub(super) fn bucket(site: &Site<'_>) -> Result<Row> {
    with_writer(site, Mode::Bucket, |writer| {
        let (window, mut counted) = (Window::start(site), 0);
        open_loop::drive(site, &window, writer, SATURATING_RATE, |due_at, acked_at| {
            let commits = writer.commits();
            window.count(commits.saturating_sub(std::mem::replace(&mut counted, commits)));
            window.time(acked_at - due_at);
            Ok(())
        })?;
        Ok(window.row())
    })
}

/// In either mode, a commit takes all the records that are waiting.
pub(super) fn open(site: &Site<'_>, mode: Mode) -> Result<Row> {
    with_writer(site, mode, |writer| {
        let window = Window::start(site);
        open_loop::drive(site, &window, writer, site.bench.rate, |due_at, acked_at| {
            window.count(1);
            window.time(acked_at - due_at);
            Ok(())
        })?;
        Ok(window.row())
    })
}

/// Gives `load` the writer of a new log, and checks the log afterwards.
pub(super) fn with_writer(site: &Site<'_>, mode: Mode, load: impl FnOnce(&Writer) -> Result<Row>) -> Result<Row> {
    let options = LogOptions::default().mode(mode).puts_in_flight(PUTS_IN_FLIGHT).puts_per_second(PUTS_PER_SECOND_MAX);
    let writer = site.connect()?.create(NAME, options)?.open()?;
    let outcome = load(&writer);
    // Even after a failure, or a write might land behind the clean-up.
    let closed = writer.close();
    let row = outcome?;
    closed?;
    check(site, row, &[writer.committed_lsn()])
}

/// With a new client: collects each shard's garbage, counts what is left over, and compares every record.
fn check(site: &Site<'_>, row: Row, acked: &[u64]) -> Result<Row> {
    site.progress("verifying");
    let client = site.connect()?;
    let (whole, verified, orphans) = (client.log(NAME)?, AtomicU64::new(0), AtomicU64::new(0));
    parallel::for_each(acked.len(), CHECKS_AT_ONCE, |index| {
        let log = whole.shard(index)?;
        client.run(Tidy::new(log.to_ref().name))?;
        orphans.fetch_add(orphans::count(site, &client, &log)?, Relaxed);
        let count = Payloads::new(log.name(), RECORD_SIZE).verify(&log, acked[index], &site.bench.stop)?;
        verified.fetch_add(count, Relaxed);
        Ok(())
    })?;
    Ok(Row { acked: acked.iter().sum(), verified: verified.into_inner(), orphans: orphans.into_inner(), ..row })
}
