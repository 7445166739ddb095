//! The closed and the open loop, on one thread.

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use btrlog::{ErrorKind, Mode};

use super::meter::Meter;
use super::outstanding::Outstanding;
use super::{AppendWorkload, Measurement};
use crate::arrivals::Arrivals;
use crate::scratch::Scratch;
use crate::{Error, Result, Setup, check_stop};

pub(super) const WARM_UP: Duration = Duration::from_millis(200);
/// How soon an open loop notices that it is to stop.
const WAIT_MAX: Duration = Duration::from_millis(50);
/// A store answers in no particular order, so the log that has waited longest need not be the next to commit.
const STORE_WAIT_MAX: Duration = Duration::from_millis(1);
/// A generator that has fallen behind still looks for commits after this many arrivals.
const ARRIVALS_MAX: usize = 16_384;

struct Load<'a> {
    setup: &'a Setup,
    outstanding: Outstanding<'a>,
    meter: Meter,
    in_flight: usize,
    /// A closed loop has none.
    arrivals: Option<Arrivals>,
    is_unordered: bool,
}

pub(super) fn measure(
    workload: &AppendWorkload,
    setup: &Setup,
    scratch: &Scratch,
    mode: Mode,
    on_start: impl FnOnce(),
) -> Result<Measurement> {
    if workload.rate.is_some() {
        // By default the kernel may add 50 µs to each sleep, which would count as latency.
        rustix::thread::set_current_timer_slack(Some(NonZeroU64::MIN))
            .map_err(|error| Error::other(format!("the timer slack cannot be lowered: {error}")))?;
    }
    let outstanding = Outstanding::new(scratch, workload.payload, mode);
    let meter = Meter::new(Instant::now(), None);
    let arrivals = workload.rate.map(|rate| Arrivals::new(workload.seed, rate, workload.logs, Instant::now()));
    let is_unordered = mode != Mode::Quorum && workload.logs > 1;
    let mut load = Load { setup, outstanding, meter, in_flight: workload.in_flight(), arrivals, is_unordered };

    load.run_until(Instant::now() + WARM_UP)?;
    on_start();
    let start = Instant::now();
    load.meter.restart(start, workload.interval);
    load.run_until(start + workload.duration)?;
    load.meter.stop(Instant::now());
    while load.outstanding.oldest().is_some() {
        load.await_commit()?;
    }
    Ok(load.meter.finish())
}

impl Load<'_> {
    fn run_until(&mut self, end: Instant) -> Result<()> {
        while let Some(now) = Some(Instant::now()).filter(|now| *now < end) {
            check_stop(&self.setup.stop)?;
            let Some(arrivals) = &mut self.arrivals else {
                self.outstanding.refill(self.in_flight)?;
                self.await_commit()?;
                continue;
            };
            for (due_at, log) in std::iter::from_fn(|| arrivals.take_due(now)).take(ARRIVALS_MAX) {
                let is_admitted = self.outstanding.try_append(log, self.in_flight, || due_at)?;
                self.meter.arrival(is_admitted.then(|| now - due_at));
                self.outstanding.send_now(log)?;
            }
            let deadline = arrivals.next_at().min(end).min(now + WAIT_MAX);
            self.await_commit_until(deadline)?;
        }
        Ok(())
    }

    fn await_commit(&mut self) -> Result<()> {
        if self.is_unordered {
            return self.await_commit_until(Instant::now() + STORE_WAIT_MAX);
        }
        if let Some((writer, lsn, _)) = self.outstanding.oldest() {
            writer.sync(lsn)?;
        }
        self.outstanding.collect(&mut self.meter);
        Ok(())
    }

    fn await_commit_until(&mut self, deadline: Instant) -> Result<()> {
        let now = Instant::now();
        let Some((writer, lsn, waiting_since)) = self.outstanding.oldest() else {
            std::thread::sleep(deadline - now);
            return Ok(());
        };
        let timeout = self.setup.timeout;
        let deadline = if self.is_unordered { deadline.min(now + STORE_WAIT_MAX) } else { deadline };
        if !writer.sync_timeout(lsn, deadline - now)? && now - waiting_since > timeout {
            let message = format!("a log committed nothing for {timeout:?}: check the store, and see `btrlog status`");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        self.outstanding.collect(&mut self.meter);
        Ok(())
    }
}
