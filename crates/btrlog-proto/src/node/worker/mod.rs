//! One thread's state machine. It owns the parts of a node, and passes each input to the part that it concerns.

mod requests;

use std::sync::Arc;
use std::time::Duration;

use super::archiver::Archiver;
use super::fair_share::FairShare;
use super::forgetting::Forgetting;
use super::gate::Gate;
use super::replicas::Replicas;
use super::siblings::{Message, Siblings};
use super::storage::Storage;
use super::{Alarm, Mail, Outboxes, Policy, Replay, Replica, Settings, Stats, ThreadPlace};
use crate::client::Client;
use crate::journal::{Journal, Write};
use crate::runtime::Ticket;
use crate::store::{Outcome, Request};
use crate::wire::{Body, Datagram, NodeLoad};
use crate::{Instant, NodeId, Rng};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// The writer names the port, and each new one costs a key exchange.
const COLD_RELAYS_MAX: usize = 64;
const POOL_IDLE_MAX: Duration = Duration::from_secs(5);

/// After each round of `handle_*` calls, the driver:
/// 1. calls [`handle_timeout`](Self::handle_timeout) if [`poll_timeout`](Self::poll_timeout) has passed;
/// 2. sends what [`poll_transmit`](Self::poll_transmit) gives;
/// 3. starts each [`poll_store`](Self::poll_store) request, and delivers each [`poll_mail`](Self::poll_mail);
/// 4. starts the [`poll_write`](Self::poll_write), if there is one;
/// 5. sees to [`poll_refresh`](Self::poll_refresh) and [`wants_count_raised`](Self::wants_count_raised).
///
/// If a write fails, the driver drops the node: what the disk holds is unknown, and a retry would prove nothing.
#[derive(Debug)]
pub struct Worker {
    pub(super) gate: Gate,
    replicas: Replicas,
    archiver: Archiver,
    siblings: Siblings,
    forgetting: Forgetting,
    /// Relays that have had to wait for a handshake, since the last heartbeat.
    cold_relays: FairShare,
    /// The datagram that is being handled, decrypted.
    plain: Vec<u8>,
    wants_refresh: bool,
    heartbeat_at: Instant,
    pool_check_at: Instant,
}

impl Worker {
    /// Without a journal the node is memory-only.
    pub fn new(
        now: Instant,
        id: NodeId,
        settings: Settings,
        thread_place: ThreadPlace,
        mut replay: Replay,
        journal: Option<Journal>,
        rng: Rng,
    ) -> Worker {
        Worker {
            gate: Gate::default(),
            siblings: Siblings::new(
                now,
                thread_place,
                std::mem::take(&mut replay.elsewhere),
                settings.balance_interval,
            ),
            replicas: Replicas::new(now, id, settings, thread_place.port, replay.finish(journal)),
            archiver: Archiver::new(rng),
            forgetting: Forgetting::default(),
            cold_relays: FairShare::new(COLD_RELAYS_MAX),
            plain: Vec::new(),
            wants_refresh: false,
            heartbeat_at: now,
            pool_check_at: now,
        }
    }

    pub fn id(&self) -> NodeId {
        self.replicas.id
    }

    /// The embedded client, which has questions about paths for the driver.
    pub fn client(&mut self) -> &mut Client {
        &mut self.archiver.client
    }

    pub fn replicas(&self) -> impl Iterator<Item = &Replica> {
        self.replicas.storage.logs.values().map(|stored| &stored.replica)
    }

    /// The whole node's on the first worker, as of the others' last reports.
    pub fn load(&self) -> NodeLoad {
        self.siblings
            .other_loads()
            .fold(self.replicas.load(self.replicas.now, self.siblings.thread_place.count), NodeLoad::plus)
    }

    /// All the time that this thread has spent working, for the next [`handle_timeout`](Self::handle_timeout).
    pub fn handle_busy_time(&mut self, total: Duration) {
        self.siblings.load_meter.busy_time = total;
    }

    /// Mail for another of the node's workers. Only [`Mail::droppable_size`] says what may be lost on the way.
    pub fn poll_mail(&mut self) -> Option<(usize, Mail)> {
        self.siblings.confirm_adoption(&mut self.replicas);
        if self.forgetting.is_busy() {
            self.forgetting.advance(&mut self.replicas, &self.archiver, &mut self.siblings);
        }
        self.siblings.outgoing.pop_front()
    }

    pub fn handle_store(&mut self, now: Instant, ticket: Ticket, outcome: Outcome) {
        self.siblings.note_activity(now);
        self.archiver.client.handle_store(now, ticket, outcome);
        self.collect_jobs(now);
    }

    /// The write from [`poll_write`](Self::poll_write) has been synced.
    pub fn handle_written(&mut self, now: Instant) {
        self.siblings.note_activity(now);
        self.replicas.storage.space.journal.as_mut().expect("only a journal writes").handle_written(now);
    }

    pub fn handle_mail(&mut self, now: Instant, Mail(message): Mail) {
        self.replicas.now = now;
        match message {
            Message::Requests { route, header, frames, hops } => {
                self.siblings.note_activity(now);
                let is_sound = self.handle_requests(now, route, Datagram::from_parts(header, &frames), hops);
                self.replicas.counters.junk_datagrams += u64::from(!is_sound);
            }
            Message::Report(index, report) => self.siblings.hear_report(now, index, report),
            Message::Relieve(donor, wish) => self.siblings.invite(&mut self.replicas, donor, wish),
            Message::Invitation(invitation) => {
                let is_held =
                    |replicas: &Replicas, log| self.archiver.is_working_on(replicas, log) || self.forgetting.has(log);
                self.siblings.hand_over(&mut self.replicas, now, invitation, is_held);
            }
            Message::Handover(donor, moving_logs) => self.siblings.adopt(&mut self.replicas, now, donor, moving_logs),
            Message::Adopted => self.replicas.storage.space.is_frozen = false,
            Message::Erase(owner, logs) => {
                self.siblings.reroute(&logs, owner);
                self.forgetting.add_erasure(owner, logs);
            }
            Message::Erased => self.forgetting.handle_erased(),
            Message::Forgotten(logs) => self.siblings.hear_forgotten(&logs),
        }
    }

    /// A node with a secret must get its first policy before its first datagram.
    pub fn handle_policy(&mut self, now: Instant, policy: Arc<Policy>) {
        self.replicas.now = now;
        self.siblings.note_activity(now);
        self.gate.listener.retain(|session| policy.admits(session));
        if let Some(secrets) = &policy.secrets {
            self.archiver.client.set_keys(secrets.keyring());
            self.archiver.client.contacts().is_guarded = true;
        }
        if policy.registry.nodes != self.replicas.policy.registry.nodes {
            self.archiver.client.contacts().follow(now, &policy.registry);
            self.replicas.peers.keep_positions_of(&policy.registry);
        }
        self.replicas.set_policy(policy);
    }

    /// Whether an operator has said that the registry has changed. The driver then reads it.
    pub fn poll_refresh(&mut self) -> bool {
        std::mem::take(&mut self.wants_refresh)
    }

    /// Whether the driver should raise the node's count of forgettings: in the registry, then on the disk, and then in
    /// the policy.
    pub fn wants_count_raised(&self) -> bool {
        self.forgetting.wants_count_raised(&self.replicas)
    }

    /// Acts on the client's tasks that have ended.
    fn collect_jobs(&mut self, now: Instant) {
        while let Some(task) = self.archiver.client.poll_news() {
            if !self.forgetting.finish_look(&mut self.archiver, &mut self.siblings, task) {
                self.archiver.finish_job(&mut self.replicas, now, task);
            }
        }
        self.archiver.start_queued(&mut self.replicas, now);
    }

    fn needs_heartbeat(&self) -> bool {
        self.replicas.peers.open_logs() > 0
            || self.replicas.waiting.has_watchers()
            || Forgetting::is_due(&self.replicas)
            || self.forgetting.is_busy()
            || !self.replicas.reassembly.is_empty()
            || !self.replicas.storage.space.pool.is_empty()
    }

    /// Until its disk has been checked, its position must not replace what the peers remember.
    fn heartbeat(&self) -> Body<'static> {
        let journal = self.replicas.storage.space.journal.as_ref().filter(|_| self.replicas.policy.is_checked);
        let region = self.siblings.thread_place.index as u16;
        journal.map_or(Body::Ping, |journal| Body::Beat {
            from: self.replicas.id,
            region,
            position: journal.position(),
        })
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.replicas.now = now;
        if now >= self.heartbeat_at {
            self.heartbeat_at = now + HEARTBEAT_INTERVAL;
            self.cold_relays.clear();
            self.replicas.waiting.expire(now);
            self.replicas.reassembly.expire(now);
            if now >= self.pool_check_at {
                self.pool_check_at = now + POOL_IDLE_MAX;
                self.replicas.storage.space.pool.release_if_idle();
            }
            let is_pressed = self.replicas.storage.space.is_pressed() || self.replicas.policy.tenants.is_any_pressed();
            self.forgetting.review(&self.replicas, &mut self.archiver, now);
            if self.replicas.peers.beat(now, self.heartbeat(), self.archiver.client.contacts()) || is_pressed {
                self.replicas.schedule.review_all(now);
            }
        }
        self.gate.listener.handle_timeout(now);
        self.archiver.client.handle_timeout(now);
        self.archiver.run_reviews(&mut self.replicas, now);
        self.collect_jobs(now);
        self.siblings.report_when_due(&mut self.replicas, now, self.archiver.client.rng());
    }

    pub fn poll_timeout(&self) -> Instant {
        let heartbeat_at = if self.needs_heartbeat() { self.heartbeat_at } else { Instant::NEVER };
        let journal_at = self.replicas.storage.space.journal.as_ref().map_or(Instant::NEVER, Journal::poll_timeout);
        heartbeat_at
            .min(journal_at)
            .min(self.gate.listener.poll_timeout())
            .min(self.siblings.load_meter.report_at)
            .min(self.replicas.schedule.poll_timeout())
            .min(self.archiver.client.poll_timeout())
    }

    /// `now` must have been read after the last datagram was received.
    pub fn poll_transmit(&mut self, now: Instant, outboxes: &mut Outboxes) {
        self.replicas.answer_renewals(now);
        self.replicas.answer_probes();
        self.replicas.replies.transmit(&self.replicas.storage, outboxes);
        self.archiver.client.poll_transmit(now, &mut outboxes.own);
    }

    pub fn poll_store(&mut self) -> Option<(Ticket, Request)> {
        self.archiver.client.poll_store()
    }

    /// Fills `buffer`, which holds whole blocks, with the next write.
    pub fn poll_write(&mut self, now: Instant, buffer: &mut [u8]) -> Option<Write> {
        self.replicas.storage.reclaim(self.siblings.thread_place.count > 1);
        let write = self.replicas.storage.space.journal.as_mut()?.poll_write(now, buffer)?;
        self.replicas.replies.compose(&self.replicas.storage);
        Some(write)
    }

    pub fn poll_alarm(&mut self) -> Option<Alarm> {
        self.replicas.schedule.poll_alarm()
    }

    /// Prepares a clean stop. Returns true once the journal is settled; until then, keep writing, and pass no more
    /// datagrams.
    pub fn poll_stop(&mut self) -> bool {
        let Storage { logs, space } = &mut self.replicas.storage;
        for stored in logs.values_mut().filter(|stored| stored.is_unsaved) {
            if space.has_room_for_state() {
                space.save_state(stored);
            }
        }
        space.journal.as_mut().is_none_or(|journal| {
            journal.hurry();
            journal.is_settled()
        })
    }

    /// Takes time in proportion to the open logs.
    pub fn stats(&self, now: Instant) -> Stats {
        let (space, logs) = (&self.replicas.storage.space, &self.replicas.storage.logs);
        let is_degraded =
            |log: &_| logs.get(log).is_some_and(|stored| self.replicas.peers.is_degraded(&stored.replica.state));
        Stats {
            counters: self.replicas.counters,
            load: self.replicas.load(now, self.siblings.thread_place.count),
            unarchived_size_max: space.capacity.live_size_max(),
            unarchived_age: self.replicas.schedule.oldest_at().map_or(Duration::ZERO, |at| now.since(at)),
            known_logs: logs.len() as u64,
            known_logs_fill: space.state_size as f64 / space.capacity.states_max() as f64,
            peers: self.replicas.peers.states().collect(),
            degraded_logs: self.replicas.schedule.open_logs().filter(is_degraded).count() as u64,
            sessions: self.gate.listener.session_count() as u64,
            handshakes: self.gate.listener.handshakes,
        }
    }
}
