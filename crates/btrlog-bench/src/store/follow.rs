//! How long after its acknowledgement a record reaches a follower that has a client of its own.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver};
use std::time::Instant;

use btrlog::blocking::Log;
use btrlog::{Lsn, Mode, Record};

use super::context::PhaseContext;
use super::logs::{NAME, RECORD_SIZE, with_writer};
use super::window::Window;
use super::{Row, open_loop};
use crate::{Error, Payloads, Result, check_stop};

/// Records a second.
const RATE: f64 = 10.0;
const DELIVERIES_MAX: usize = 4096;

type Delivery = (btrlog::Result<Record>, Instant);

/// Pairs acknowledgements with deliveries.
struct Lags<'a> {
    context: &'a PhaseContext<'a>,
    window: &'a Window<'a>,
    deliveries: Receiver<Delivery>,
    payloads: Payloads,
    delivered: Lsn,
    /// When each record after `delivered` was acknowledged. None is older than the timeout.
    ack_times: VecDeque<Instant>,
}

pub(super) fn run(context: &PhaseContext<'_>, mode: Mode) -> Result<Row> {
    with_writer(context, mode, |writer| {
        let last = Arc::new(AtomicU64::new(Lsn::MAX));
        let deliveries = start_follower(context.connect()?.log(NAME)?, last.clone())?;
        let window = Window::start(context);
        let payloads = Payloads::new(NAME, RECORD_SIZE);
        let mut lags =
            Lags { context, window: &window, deliveries, payloads, delivered: 0, ack_times: VecDeque::new() };
        open_loop::drive(context, &window, writer, RATE, |_, acked_at| {
            window.count(1);
            lags.handle_ack(acked_at, false)
        })?;
        // One more record tells the follower that it is done.
        last.store(writer.next_lsn(), SeqCst);
        writer.sync(writer.append(lags.payloads.get(writer.next_lsn()))?)?;
        lags.handle_ack(Instant::now(), true)?;
        Ok(window.row())
    })
}

/// A follower cannot be interrupted. After a failure, its thread ends when the clean-up has removed the log.
fn start_follower(log: Log, last: Arc<AtomicU64>) -> Result<Receiver<Delivery>> {
    let (sender, deliveries) = mpsc::sync_channel(DELIVERIES_MAX);
    let follow = move || {
        for record in log.follow(..) {
            let is_last = !record.as_ref().is_ok_and(|record| record.lsn() < last.load(SeqCst));
            if sender.send((record, Instant::now())).is_err() || is_last {
                return;
            }
        }
    };
    std::thread::Builder::new().spawn(follow).map_err(|error| Error::other(format!("no thread: {error}")))?;
    Ok(deliveries)
}

impl Lags<'_> {
    /// Notes an acknowledgement. After the last one, it waits until the follower has every record.
    fn handle_ack(&mut self, acked_at: Instant, is_last: bool) -> Result<()> {
        self.ack_times.push_back(acked_at);
        let timeout = self.context.bench.timeout;
        while let Some(&acked_at) = self.ack_times.front() {
            check_stop(&self.context.bench.stop)?;
            let lsn = self.delivered + 1;
            let Ok((record, delivered_at)) = self.deliveries.try_recv() else {
                if acked_at.elapsed() > timeout {
                    return Err(self.context.failed(format!("the follower did not get record {lsn} in {timeout:?}")));
                }
                if !is_last {
                    break;
                }
                std::thread::sleep(std::time::Duration::from_millis(5));
                continue;
            };
            let record = record?;
            if record.lsn() != lsn || record.data() != self.payloads.get(lsn) {
                return Err(self
                    .context
                    .failed(format!("the follower's record {lsn} is not the one that was appended")));
            }
            // A follower may hear of a commit before the writer does, which is a lag of zero.
            self.window.time(delivered_at.saturating_duration_since(acked_at));
            self.delivered = lsn;
            self.ack_times.pop_front();
        }
        Ok(())
    }
}
