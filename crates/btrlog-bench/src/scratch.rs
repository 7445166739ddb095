//! Logs that exist only for one run.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;

use btrlog::blocking::{Client, Log, Writer};
use btrlog::internal::ClientExt;
use btrlog::{Lsn, Mode};

use crate::digest::Digest;
use crate::{Error, Payload, Result, Setup, check_stop, parallel, require};

const LOGS_MAX: usize = 100_000;
/// This many logs are created or deleted at once, which keeps the store busy.
pub(crate) const WIDTH: usize = 32;
/// Fewer are verified at once, because each scan reads far ahead.
const SCAN_WIDTH: usize = 8;

pub(crate) fn check_log_count(logs: usize) -> Result<()> {
    require((1..=LOGS_MAX).contains(&logs), format!("--logs must be from 1 to {LOGS_MAX}"))
}

/// Gives `work` a new log without a writer, and deletes it however it ends.
pub fn with_log<T>(setup: &Setup, work: impl FnOnce(&Log) -> Result<T>) -> Result<T> {
    Scratch::with(setup, &setup.connect()?, 1, |scratch| {
        scratch.close()?;
        scratch.writers.clear();
        work(&scratch.logs[0])
    })
}

#[derive(Debug)]
pub(crate) struct Scratch {
    pub logs: Vec<Log>,
    /// The writer of each log, until they are closed.
    pub writers: Vec<Writer>,
}

impl Scratch {
    /// Gives `work` this many new, open logs, and deletes them however it ends.
    pub fn with<T>(
        setup: &Setup,
        client: &Client,
        count: usize,
        work: impl FnOnce(&mut Scratch) -> Result<T>,
    ) -> Result<T> {
        Scratch::with_logs(setup, client, count, true, work)
    }

    pub fn with_logs<T>(
        setup: &Setup,
        client: &Client,
        count: usize,
        opens: bool,
        work: impl FnOnce(&mut Scratch) -> Result<T>,
    ) -> Result<T> {
        let id = getrandom::u64().map_err(|error| Error::other(format!("no randomness: {error}")))?;
        let prefix = format!("{}bench-{id:016x}-", client.prefix());
        // Results would be lost after a failure, and every log that was created has to be deleted.
        let slots: Vec<(OnceLock<Log>, OnceLock<Writer>)> = (0..count).map(|_| Default::default()).collect();
        let opened = parallel::for_each(count, WIDTH, |index| {
            check_stop(&setup.stop)?;
            let log = client.create(&format!("{prefix}{index}"), setup.log_options.clone())?;
            let log = slots[index].0.get_or_init(|| log);
            if opens {
                _ = slots[index].1.set(log.open()?);
            }
            Ok(())
        });
        let mut scratch = Scratch { logs: Vec::new(), writers: Vec::new() };
        for (log, writer) in slots {
            scratch.logs.extend(log.into_inner());
            scratch.writers.extend(writer.into_inner());
        }
        let outcome = opened.and_then(|()| work(&mut scratch));
        let Err(error) = scratch.remove() else { return outcome };
        let first = outcome.err().unwrap_or(error);
        Err(Error::new(
            first.kind,
            format!("{first}; logs named {prefix}* are left, so remove them with `btrlog delete`"),
        ))
    }

    /// Unless the options name it, the store's nodes decide.
    pub fn mode(&self) -> Result<Mode> {
        Ok(self.logs[0].info()?.mode)
    }

    /// Closes the logs and compares every record. Returns how many were acknowledged, and how many were read.
    pub fn close_and_verify(&mut self, payload: Payload, stop: &AtomicBool) -> Result<(u64, u64)> {
        self.close()?;
        // Without its writer, the client knows nothing about a log but what the store says.
        let acked: Vec<Lsn> = self.writers.drain(..).map(|writer| writer.committed_lsn()).collect();
        let verify = |index: usize, log: &Log| payload.for_log(log.name()).verify(log, acked[index], stop);
        Ok((acked.iter().sum(), self.verify(verify)?))
    }

    /// Like [`Scratch::close_and_verify`], for records that only their digests describe.
    pub fn close_and_compare(&mut self, digests: &[Digest], stop: &AtomicBool) -> Result<(u64, u64)> {
        self.close()?;
        self.writers.clear();
        Ok((digests.iter().map(|it| it.count).sum(), self.verify(|index, log| digests[index].verify(log, stop))?))
    }

    fn verify(&self, count: impl Fn(usize, &Log) -> Result<u64> + Sync) -> Result<u64> {
        let counts: Vec<u64> = parallel::map(self.logs.len(), SCAN_WIDTH, |index| count(index, &self.logs[index]))?;
        Ok(counts.iter().sum())
    }

    /// Appends this many records to the first log, and waits for their commit.
    pub fn fill(&self, records: u64, payload: Payload, stop: &AtomicBool) -> Result<()> {
        let mut payloads = payload.for_log(self.logs[0].name());
        for lsn in 1..=records {
            check_stop(stop)?;
            self.writers[0].append(payloads.get(lsn))?;
        }
        Ok(self.writers[0].sync(records)?)
    }

    fn close(&self) -> Result<()> {
        parallel::for_each(self.writers.len(), WIDTH, |index| Ok(self.writers[index].close()?))
    }

    fn remove(&self) -> Result<()> {
        // A writer can close without a quorum, which deleting an open log cannot. If it fails, the deletion says why.
        parallel::for_each(self.writers.len(), WIDTH, |index| {
            _ = self.writers[index].close();
            Ok(())
        })?;
        parallel::for_each(self.logs.len(), WIDTH, |index| Ok(self.logs[index].delete()?))
    }
}
