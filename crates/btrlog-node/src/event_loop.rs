//! One of a node's threads: events in; datagrams, disk writes, mail and store requests out.

use std::sync::Arc;
use std::time::Duration;

use btrlog_io::{Driver, Event, Socket};
use btrlog_proto::Instant;
use btrlog_proto::node::{Outboxes, Worker};
use tracing::warn;

use crate::mail::{Delivery, Mailbox};
use crate::meter::Meter;
use crate::store_thread::StoreSender;
use crate::{Control, ErrorKind, Result, failed};

/// A journal that cannot be settled by then is left as a crash would leave it.
const STOP_PATIENCE: Duration = Duration::from_secs(5);
/// More deliveries wait for the next turn, so that they do not keep the thread from its socket and its disk.
const DELIVERIES_MAX: usize = 1024;

pub(crate) struct EventLoop {
    pub index: usize,
    pub worker: Worker,
    pub driver: Box<dyn Driver>,
    /// Where the worker's region starts on the disk.
    pub region_offset: u64,
    pub well_known: Arc<Socket>,
    pub mailbox: Mailbox,
    pub store_sender: StoreSender,
    pub control: Control,
    /// All of a node's threads share it, because times travel with a log.
    pub origin: std::time::Instant,
    /// How long to go on polling after an event.
    pub spin: Duration,
    pub meter: Meter,
}

impl EventLoop {
    fn now(&self) -> Instant {
        Instant(0) + self.origin.elapsed()
    }

    pub fn run(mut self) -> Result<()> {
        self.worker.handle_policy(self.now(), self.control.0.policy_handle.policy());
        let mut outboxes = Outboxes::default();
        let mut stop_at = Instant::NEVER;
        let mut spin_until = Instant(0);
        let mut spun = Duration::ZERO;
        loop {
            let now = self.now();
            let is_stopping = self.control.is_stopping();
            let delivered = self.take_deliveries(now, is_stopping, spun);
            if self.worker.poll_timeout() <= now {
                self.worker.handle_busy_time(btrlog_io::thread_time().saturating_sub(spun));
                self.worker.handle_timeout(now);
            }
            self.transmit(now, &mut outboxes);
            self.post();
            if is_stopping {
                stop_at = stop_at.min(now + STOP_PATIENCE);
                if self.worker.poll_stop() {
                    return Ok(());
                } else if now >= stop_at {
                    warn!(node_id = %self.worker.id(), thread = self.index, "stopping before the journal has settled");
                    return Ok(());
                }
            }
            let write = self.driver.write_buffer().and_then(|buffer| self.worker.poll_write(now, buffer));
            if let Some(write) = write {
                self.meter.begin_write(write.size);
                self.driver.start_write(self.region_offset + write.offset, write.size);
            }

            let is_spinning = now < spin_until;
            let deadline = self.worker.poll_timeout().min(stop_at);
            let deadline = if is_spinning || delivered == DELIVERIES_MAX { now } else { deadline };
            match self.wait(deadline, is_stopping)? {
                Some(woken_at) if !self.spin.is_zero() => spin_until = woken_at + self.spin,
                None if is_spinning && delivered == 0 && write.is_none() => spun += self.now().since(now),
                _ => {}
            }
        }
    }

    fn take_deliveries(&mut self, now: Instant, is_stopping: bool, spun: Duration) -> usize {
        let deliveries = std::iter::from_fn(|| self.mailbox.take()).take(DELIVERIES_MAX);
        let handle = |delivery| match delivery {
            Delivery::Store(ticket, outcome) => self.worker.handle_store(now, ticket, outcome),
            // A log that is lost in the mail is still in the region that it left.
            Delivery::Mail(_) if is_stopping => {}
            Delivery::Mail(mail) => self.worker.handle_mail(now, mail),
            Delivery::Policy => self.worker.handle_policy(now, self.control.0.policy_handle.policy()),
            Delivery::Question(reply) => {
                let busy_time = btrlog_io::thread_time().saturating_sub(spun);
                let _ = reply.send(self.meter.report(self.worker.stats(now), busy_time));
            }
        };
        deliveries.map(handle).count()
    }

    fn transmit(&mut self, now: Instant, outboxes: &mut Outboxes) {
        while let Some(address) = self.worker.client().poll_path() {
            self.worker.client().handle_path(address, btrlog_io::path_datagram_max(address));
        }
        self.worker.poll_transmit(now, outboxes);
        let Outboxes { own, well_known } = outboxes;
        if !own.is_empty() {
            self.driver.send(own.bytes(), own.datagrams());
            own.clear();
        }
        if !well_known.is_empty() {
            self.well_known.send(well_known.bytes(), well_known.datagrams());
            well_known.clear();
        }
    }

    fn post(&mut self) {
        let (workers, mut unwoken) = (&self.control.0.workers, None);
        while let Some((index, mail)) = self.worker.poll_mail() {
            workers[index].post(Delivery::Mail(mail));
            if let Some(previous) = unwoken.replace(index).filter(|&previous| previous != index) {
                workers[previous].waker.wake();
            }
        }
        unwoken.into_iter().for_each(|index| workers[index].waker.wake());
        while let Some((ticket, request)) = self.worker.poll_store() {
            let _ = self.store_sender.send((self.index, ticket, request));
        }
        if self.worker.poll_refresh() {
            self.control.0.policy_handle.refresh();
        }
        if self.worker.wants_count_raised() {
            self.control.0.policy_handle.ask_to_raise_count();
        }
        while let Some(alarm) = self.worker.poll_alarm() {
            warn!(node_id = %self.worker.id(), log = alarm.log.as_str(), "{}", alarm.message);
        }
    }

    /// Returns when the first event came, if any did.
    fn wait(&mut self, deadline: Instant, is_stopping: bool) -> Result<Option<Instant>> {
        let timeout = (deadline != Instant::NEVER).then(|| deadline.since(self.now()));
        let mut woken_at = None;
        let mut written = Ok(());
        let waited = self.driver.wait(timeout, &mut |event| {
            let now = *woken_at.get_or_insert_with(|| Instant(0) + self.origin.elapsed());
            match event {
                Event::Datagram { from, bytes } if !is_stopping => self.worker.handle_datagram(now, from, bytes),
                Event::Datagram { .. } => {}
                Event::Written(Ok(())) => {
                    self.meter.end_write();
                    self.worker.handle_written(now)
                }
                Event::Written(failure) => written = failure,
            }
        });
        waited.map_err(failed("the node's socket failed"))?;
        written.map(|()| woken_at).map_err(|error| {
            ErrorKind::Other.because(format!(
                "a write to the journal failed, so the node has stopped without acknowledging it: {error}; check or replace the disk"
            ))
        })
    }
}
