//! Virtual time: the events that pass between processes, and the driver's work after each.

use std::net::SocketAddr;
use std::time::Duration;

use btrlog_proto::Instant;
use btrlog_proto::client::Client;
use btrlog_proto::runtime::Ticket;
use btrlog_proto::store::{self, Request};
use btrlog_proto::wire::{Direction, Envelope};

use super::{Event, Input, Machine, Recipient, Role, World, address, process_at};
use crate::checker::ensure;
use crate::dice::Dice;
use crate::host::{THREAD_PORT_FIRST, Thread};
use crate::trace::describe;
use crate::{Failure, FailureKind, Process};

/// What a paused process's socket holds.
const INBOX_MAX: usize = 200;
/// So many events at one instant mean that something spins.
const SPIN_MAX: u32 = 100_000;
const MAIL_LATENCY: Duration = Duration::from_micros(30);
const JOB_TIME: Duration = Duration::from_micros(200);

/// As by firewalls that let in requests to well-known ports, and their answers.
fn is_blocked(from_port: u16, to_port: u16, bytes: &[u8]) -> bool {
    let is_request = match Envelope::parse(bytes) {
        Some(Envelope::Clear(datagram)) => datagram.header.direction == Direction::Request,
        other => matches!(other, Some(Envelope::Hello(_) | Envelope::EncryptedRequest(_))),
    };
    THREAD_PORT_FIRST <= if is_request { to_port } else { from_port }
}

impl Machine {
    fn timer(&mut self, thread: usize) -> &mut Instant {
        if let Role::Host(host) = &mut self.role { &mut host.threads[thread].timer_at } else { &mut self.timer_at }
    }

    /// `None` if the input is for a port or a thread that is gone, or for a timer that has moved.
    fn thread_for(&mut self, now: Instant, input: &Input) -> Option<usize> {
        match (input, &self.role) {
            (Input::Datagram { port, .. }, Role::Host(host)) => {
                let port = if *port == self.port { 0 } else { *port };
                host.threads.iter().position(|thread| thread.thread_place.port == port)
            }
            (Input::Datagram { port, .. }, Role::Client(_)) => (*port == self.port).then_some(0),
            (Input::Timer(to), _) => (to.life == self.life && *self.timer(to.thread) <= now).then_some(to.thread),
            (Input::Store(to, ..) | Input::Written(to) | Input::Mail(to, _), _) => {
                (to.life == self.life).then_some(to.thread)
            }
        }
    }
}

impl World {
    pub(super) fn schedule(&mut self, delay: Duration, event: Event) {
        self.scheduled += 1;
        self.events.insert((self.now + delay, self.scheduled), event);
    }

    pub fn run_for(&mut self, duration: Duration) {
        self.run_until(duration, |_| false);
    }

    /// Returns false if `is_done` did not come true within `limit`. It is asked after every event.
    pub fn run_until(&mut self, limit: Duration, mut is_done: impl FnMut(&mut World) -> bool) -> bool {
        let (deadline, mut spins) = (self.now + limit, 0);
        while !is_done(self) {
            let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= deadline) else {
                self.now = deadline;
                return false;
            };
            let ((at, _), event) = next.remove_entry();
            spins = if at == self.now { spins + 1 } else { 0 };
            if spins > SPIN_MAX {
                Failure::raise(FailureKind::Progress, format!("time stands still at {event:?}"));
            }
            self.now = at;
            self.stats.events += 1;
            match event {
                Event::Input(process, input) => self.deliver(process, input),
                Event::Request(process, sender, ticket, request) => self.serve(process, sender, ticket, request),
            }
        }
        true
    }

    fn serve(&mut self, process: Process, sender: Recipient, ticket: Option<Ticket>, request: Request) {
        let now = self.time();
        let store = if sender.uses_copy { &mut self.copy } else { &mut self.store };
        let mut response = store.apply(&request, now);
        self.note(|| match &request {
            Request::Create { key, .. } => format!("{process:?} creates {key}: {response:?}"),
            Request::Get { key, .. } | Request::Load { key } => format!("{process:?} reads {key}"),
            request => format!("{process:?} {request:?}: {response:?}"),
        });
        if !sender.uses_copy {
            self.checker.stored(&self.store, &request, &response);
        }
        self.stats.partial_reads += u64::from(matches!(request, Request::GetPart { .. }));
        if let (Request::Create { key, .. }, store::Response::Exists) = (&request, &response) {
            let size = self.store.objects.get(key).filter(|_| key.contains("/seg/")).map(|object| object.len());
            self.stats.repacked_uploads += u64::from(size.is_some_and(|size| size != request.upload_size()));
        }
        if let (Request::Create { key, .. }, store::Response::Created) = (&request, &response) {
            self.stats.slots += u64::from(key.contains("/slot/"));
            self.stats.blobs += u64::from(key.contains("/blob/"));
        }
        if matches!(response, store::Response::Created | store::Response::Swapped(_))
            && !sender.uses_copy
            && self.rng.chance(self.store.repeat_percent)
        {
            response = self.store.apply(&request, now);
            self.stats.repeated_writes += 1;
        }
        if let Some(ticket) = ticket {
            let delay = self.rng.delay(self.store.latency / 2);
            self.schedule(delay, Event::Input(process, Input::Store(sender, ticket, Ok(response))));
        }
    }

    fn deliver(&mut self, process: Process, input: Input) {
        if let Input::Datagram { from, bytes, .. } = &input {
            self.note(|| format!("{:?} > {process:?} {}", process_at(*from).unwrap_or(process), describe(bytes)));
        }
        let (now, machine) = (self.now, &mut self.machines[process.0]);
        let Some(thread) = machine.thread_for(now, &input) else { return };
        if let Some(inbox) = &mut machine.inbox {
            if inbox.len() < INBOX_MAX || !matches!(input, Input::Datagram { .. }) {
                inbox.push(input);
            }
            return;
        }
        if matches!(input, Input::Timer(_)) {
            *machine.timer(thread) = Instant::NEVER;
        }
        let now = machine.reading(now);

        match (&mut machine.role, input) {
            (Role::Client(Some(client)), Input::Datagram { bytes, .. }) => _ = client.handle_datagram(now, &bytes),
            (Role::Client(Some(client)), Input::Store(_, ticket, outcome)) => client.handle_store(now, ticket, outcome),
            (Role::Client(Some(client)), Input::Timer(_)) => client.handle_timeout(now),
            (Role::Client(_), _) => return,
            (Role::Host(host), input) => {
                let Thread { worker, busy_time, .. } = &mut host.threads[thread];
                match input {
                    Input::Datagram { from, bytes, .. } => {
                        *busy_time += self.config.datagram_cost;
                        worker.handle_datagram(now, from, &bytes);
                    }
                    Input::Store(_, ticket, outcome) => worker.handle_store(now, ticket, outcome),
                    Input::Mail(_, mail) => {
                        let count = worker.replicas().count();
                        let is_control = mail.droppable_size().is_none();
                        worker.handle_mail(now, mail);
                        self.stats.moves += u64::from(is_control && worker.replicas().count() > count);
                        self.stats.passed_on += u64::from(!is_control);
                    }
                    Input::Timer(_) => {
                        worker.handle_busy_time(*busy_time);
                        worker.handle_timeout(now);
                    }
                    Input::Written(_) if std::mem::take(&mut host.regions[thread].disk.fails_sync) => {
                        return self.restart_after_failed_sync(process, thread);
                    }
                    Input::Written(_) => {
                        host.regions[thread].disk.finish_write();
                        worker.handle_written(now);
                    }
                }
            }
        }
        self.pump_thread(process, thread);
        self.attend(process);
    }

    pub(crate) fn pump(&mut self, client: Process) {
        self.pump_thread(client, 0);
    }

    /// Does what a driver does after each event.
    pub(super) fn pump_thread(&mut self, process: Process, thread: usize) {
        self.observe(process);
        if self.checks_leases && matches!(self.machines[process.0].role, Role::Client(_)) {
            self.check_leases();
        }
        let (now, size) = (self.now, self.config.datagram_size);
        let machine = &mut self.machines[process.0];
        let mut outboxes = std::mem::take(&mut self.outboxes);
        let answer_paths = |client: &mut Client| {
            while let Some(address) = client.poll_path() {
                client.handle_path(address, Some(size));
            }
        };
        let mut write_at = None;
        let mut mail = Vec::new();
        let mut own_port = machine.port;
        let reading = machine.reading(now);
        let (requests, timer_at): (Vec<_>, _) = match &mut machine.role {
            Role::Client(Some(client)) => {
                answer_paths(client);
                while client.poll_transmit(reading, &mut outboxes.own) {}
                (std::iter::from_fn(|| client.poll_store()).collect(), client.poll_timeout())
            }
            Role::Host(host) => {
                let Thread { worker, thread_place, .. } = &mut host.threads[thread];
                own_port = if thread == 0 { own_port } else { thread_place.port };
                answer_paths(worker.client());
                worker.poll_transmit(now, &mut outboxes);
                mail.extend(std::iter::from_fn(|| worker.poll_mail()));
                if let Some(region) = host.regions.get_mut(thread).filter(|region| !region.disk.is_busy())
                    && let Some(write) = worker.poll_write(now, &mut host.buffer)
                {
                    region.disk.start_write(write.offset, &host.buffer[..write.size]);
                    write_at = Some(region.stalled_until);
                }
                host.alarms.extend(std::iter::from_fn(|| worker.poll_alarm()));
                (std::iter::from_fn(|| worker.poll_store()).collect(), worker.poll_timeout())
            }
            Role::Client(None) => return,
        };
        let (recipient, well_known) =
            (Recipient { life: machine.life, uses_copy: machine.uses_copy, thread }, machine.port);
        let timer_at = machine.moment(timer_at);
        if timer_at < *machine.timer(thread) {
            *machine.timer(thread) = timer_at.max(now);
            self.schedule(timer_at.since(now), Event::Input(process, Input::Timer(recipient)));
        }
        if let Some(at) = write_at {
            let delay = at.since(now) + self.rng.delay(self.config.disk_latency);
            self.schedule(delay, Event::Input(process, Input::Written(recipient)));
        }
        for (thread, mail) in mail {
            if mail.droppable_size().is_none() || !self.rng.chance(self.network.loss_percent / 4) {
                let input = Input::Mail(Recipient { thread, ..recipient }, mail);
                self.schedule(MAIL_LATENCY, Event::Input(process, input));
            }
        }
        requests.into_iter().for_each(|(ticket, request)| self.request(process, recipient, ticket, request));
        for (port, outbox) in [(own_port, &mut outboxes.own), (well_known, &mut outboxes.well_known)] {
            outbox.iter().for_each(|(to, bytes)| self.send(process, port, to, bytes));
            outbox.clear();
        }
        self.outboxes = outboxes;
    }

    fn send(&mut self, process: Process, from_port: u16, to: SocketAddr, bytes: &[u8]) {
        ensure!(bytes.len() <= self.config.datagram_size, "a datagram of {} bytes would be fragmented", bytes.len());
        self.promises.overhear(bytes);
        let Some(target) = process_at(to) else { return };
        if self.machines[process.0].zone != self.machines[target.0].zone {
            self.network.cross_zone_size += bytes.len() as u64;
        }
        let from = address(process, from_port);
        let port = to.port();
        if self.network.blocks_thread_ports && is_blocked(from_port, port, bytes) {
            return;
        }
        self.network.carry(&mut self.rng, process, target, bytes, |delay, bytes| {
            self.scheduled += 1;
            self.events.insert(
                (self.now + delay, self.scheduled),
                Event::Input(target, Input::Datagram { from, port, bytes }),
            );
        });
    }

    fn request(&mut self, process: Process, sender: Recipient, ticket: Ticket, request: Request) {
        if let Request::Compute(job) = request {
            let delay = self.rng.delay(JOB_TIME);
            return self.schedule(delay, Event::Input(process, Input::Store(sender, ticket, Ok(job.run()))));
        }
        let store = &self.store;
        let delay = self.rng.delay(self.store.latency / 2);
        let delay = if request.upload_size() > 0 { delay + store.upload_latency } else { delay };
        if store.hangs_for.contains(&process) {
            return;
        }
        if store.refuses_parts && matches!(request, Request::GetPart { .. }) {
            let failure = store::Failure { kind: store::FailureKind::Broken, message: "200 to a range".into() };
            return self.schedule(2 * delay, Event::Input(process, Input::Store(sender, ticket, Err(failure))));
        }
        let is_refused = store.is_down
            || store.unreachable_from.contains(&process)
            || (store.fails_swaps && matches!(request, Request::Swap { .. }))
            || self.rng.chance(store.error_percent);
        let is_ambiguous = !is_refused && self.rng.chance(store.ambiguous_percent);
        if !is_refused && !is_ambiguous {
            return self.schedule(delay, Event::Request(process, sender, Some(ticket), request));
        }
        self.store.refusals += u64::from(is_refused);
        if is_ambiguous {
            let lands_after = if self.rng.chance(50) { delay } else { Duration::from_millis(1 << self.rng.below(11)) };
            self.schedule(lands_after, Event::Request(process, sender, None, request));
            self.stats.ambiguous_requests += 1;
        }
        let failure = store::Failure { kind: store::FailureKind::Transient, message: "503 Slow Down".into() };
        self.schedule(2 * delay, Event::Input(process, Input::Store(sender, ticket, Err(failure))));
    }
}
