//! Logs that are open and do nothing, so that their cost to the nodes can be observed.

use std::time::{Duration, Instant};

use btrlog::{Mode, WriterOptions};

use crate::append::check_duration;
use crate::scratch::{Scratch, WIDTH, check_log_count};
use crate::{Payload, Result, Setup, check_stop, parallel};

const PAYLOAD: Payload = Payload::Random(128);
/// How soon it notices that it is to stop.
const SLEEP_MAX: Duration = Duration::from_millis(200);

#[derive(Clone, Debug)]
pub struct IdleWorkload {
    pub logs: usize,
    pub duration: Duration,
    /// That of each writer.
    pub lease: Option<Duration>,
}

#[derive(Debug)]
pub struct IdleReport {
    pub mode: Mode,
    /// The time to create and open all logs, and commit a record to each.
    pub opening: Duration,
    /// The time to close, read and delete them.
    pub removal: Duration,
    pub acked: u64,
    pub verified: u64,
    /// How many writers had their lease at the end, if they asked for one.
    pub leases_held: Option<usize>,
}

impl IdleWorkload {
    /// Calls `on_start` once every log has committed its record.
    pub fn run(&self, setup: &Setup, on_start: impl FnOnce()) -> Result<IdleReport> {
        check_log_count(self.logs)?;
        check_duration(self.duration)?;
        let client = setup.connect()?;
        let start = Instant::now();
        let options = WriterOptions::default().lease(self.lease);
        let mut leases_held = None;
        let (opened_at, mode, (acked, verified)) = Scratch::with_logs(setup, &client, self.logs, false, |scratch| {
            scratch.writers = parallel::map(self.logs, WIDTH, |index| {
                check_stop(&setup.stop)?;
                Ok(scratch.logs[index].open_with(&options)?)
            })?;
            for (log, writer) in scratch.logs.iter().zip(&scratch.writers) {
                writer.append(PAYLOAD.for_log(log.name()).get(1))?;
            }
            scratch.writers.iter().try_for_each(|writer| writer.sync(1))?;
            let opened_at = Instant::now();
            on_start();
            while let Some(left) = self.duration.checked_sub(opened_at.elapsed()) {
                check_stop(&setup.stop)?;
                std::thread::sleep(left.min(SLEEP_MAX));
            }
            leases_held = self.lease.map(|_| scratch.writers.iter().filter(|writer| writer.has_lease()).count());
            Ok((opened_at, scratch.mode()?, scratch.close_and_verify(PAYLOAD, &setup.stop)?))
        })?;
        Ok(IdleReport {
            mode,
            opening: opened_at - start,
            removal: (opened_at + self.duration).elapsed(),
            acked,
            verified,
            leases_held,
        })
    }
}
