//! The log node. Each of its threads drives a [`Worker`]: one socket's and one journal region's worth of logs.
//!
//! An append goes from [`Worker::handle_datagram`] through `gate` and `append` into `storage`, leaves as a disk write from
//! [`Worker::poll_write`], and after [`Worker::handle_written`] its acknowledgement comes out of `replies`. Everything
//! that touches the store runs as tasks of an embedded [`Client`], which the `archivist` starts. Workers
//! share nothing: `crew` passes requests and whole logs between them by [`Mail`].

mod admission;
mod append;
mod archivist;
mod capacity;
mod crew;
mod fair_share;
mod forgetting;
mod gate;
mod identity;
mod lookups;
mod peers;
mod placement;
mod policy;
mod reassembly;
mod reclaim;
mod replay;
mod replica;
mod replies;
mod requests;
mod serve;
mod stats;
mod storage;
mod tenants;

use std::sync::Arc;
use std::time::Duration;

pub use capacity::Capacity;
pub use crew::{Mail, Seat};
use fair_share::FairShare;
pub use identity::{Identity, JournalInfo, Resize};
pub use placement::place;
pub use policy::Policy;
pub use replay::{Kept, Replay};
pub use replica::{Novelty, Replica};
pub use replies::Outboxes;
use replies::Replies;
pub use stats::{Counters, Stats};
pub use tenants::{TenantStats, Tenants};

use crate::client::{self, Client, Ticket};
use crate::format::name::LogName;
use crate::journal::{Journal, Write};
use crate::secure::Listener;
use crate::store::{Outcome, Request};
use crate::wire::{Body, NodeLoad};
use crate::{Instant, NodeId, Rng};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// The writer names the port, and each new one costs a key exchange.
const COLD_RELAYS_MAX: usize = 64;
const POOL_IDLE_MAX: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Settings {
    /// A record is archived by this age even if its segment is not full. Long, because each flush is a paid request.
    pub flush_age: Duration,
    /// The same while the epoch can afford no further failure.
    pub degraded_flush_age: Duration,
    /// How long each member leaves a job to the one ranked before it.
    pub stagger: Duration,
    /// How long an epoch may look abandoned before a member closes it.
    pub janitor_patience: Duration,
    /// Housekeeping follows a close by this much, so that many closes share one pass.
    pub tidy_delay: Duration,
    /// With more than this waiting for a thread's disk, heavy writers are refused. Clients' windows shrink long before.
    pub backlog_size_max: usize,
    /// How often the load of a node's threads is compared.
    pub balance_interval: Duration,
    /// For tests: logs move between threads all the time, whatever the load.
    pub is_restless: bool,
    /// For tests: closed logs are forgotten at once, however little room they take.
    pub is_forgetful: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            flush_age: Duration::from_secs(600),
            degraded_flush_age: Duration::from_secs(1),
            stagger: Duration::from_secs(3),
            janitor_patience: Duration::from_secs(10),
            tidy_delay: Duration::from_secs(5),
            // One writer's window and its largest record.
            backlog_size_max: 12 << 20,
            balance_interval: Duration::from_millis(100),
            is_restless: false,
            is_forgetful: false,
        }
    }
}

/// Something that an operator should hear of.
#[derive(Clone, Debug)]
pub struct Alarm {
    pub log: LogName,
    pub message: String,
}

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
    id: NodeId,
    settings: Settings,
    now: Instant,
    policy: Arc<Policy>,
    wants_refresh: bool,
    listener: Listener,
    /// Relays that have had to wait for a handshake, since the last heartbeat.
    cold_relays: FairShare,
    /// The datagram that is being handled, decrypted.
    plain: Vec<u8>,
    storage: storage::Storage,
    reassembly: reassembly::Reassembly,
    replies: Replies,
    waiting: serve::Waiting,
    peers: peers::Peers,
    archivist: archivist::Archivist,
    lookups: lookups::Lookups,
    forgetting: forgetting::Forgetting,
    crew: crew::Crew,
    client: Client,
    heartbeat_at: Instant,
    pool_check_at: Instant,
    counters: Counters,
}

impl Worker {
    /// Without a journal the node is memory-only.
    pub fn new(
        now: Instant,
        id: NodeId,
        settings: Settings,
        seat: Seat,
        mut replay: Replay,
        journal: Option<Journal>,
        rng: Rng,
    ) -> Worker {
        let crew = crew::Crew::new(now, seat, std::mem::take(&mut replay.elsewhere), settings.balance_interval);
        let storage = replay.finish(journal);
        let (mut peers, mut archivist) = (peers::Peers::new(id), archivist::Archivist::new());
        for (&log, stored) in storage.logs.iter().filter(|(_, stored)| !stored.replica.state.closed) {
            peers.add(&stored.replica.state);
            archivist.adopt(now, log, true);
        }
        Worker {
            id,
            settings,
            now,
            policy: Arc::default(),
            wants_refresh: false,
            listener: Listener::default(),
            cold_relays: FairShare::new(COLD_RELAYS_MAX),
            plain: Vec::new(),
            reassembly: reassembly::Reassembly::new(8 * storage.space.capacity.record_size as usize),
            storage,
            replies: Replies::new(id, seat.port),
            waiting: serve::Waiting::default(),
            peers,
            archivist,
            lookups: lookups::Lookups::new(),
            forgetting: forgetting::Forgetting::default(),
            crew,
            client: Client::new(client::Settings::default(), rng),
            heartbeat_at: now,
            pool_check_at: now,
            counters: Counters::default(),
        }
    }

    pub fn id(&self) -> NodeId {
        self.id
    }

    /// For the driver's questions about paths.
    pub fn client(&mut self) -> &mut Client {
        &mut self.client
    }

    pub fn replicas(&self) -> impl Iterator<Item = &Replica> {
        self.storage.logs.values().map(|stored| &stored.replica)
    }

    /// The whole node's on the first worker, as of the others' last reports.
    pub fn load(&self) -> NodeLoad {
        self.crew.other_loads().fold(self.own_load(self.now), NodeLoad::plus)
    }

    fn own_load(&self, now: Instant) -> NodeLoad {
        let space = &self.storage.space;
        NodeLoad {
            journal_size: space.journal.as_ref().map_or(0, |_| space.capacity.size),
            journal_used: space.journal.as_ref().map_or(0, Journal::used),
            unarchived_size: space.live_size - space.state_size,
            open_logs: self.peers.open_logs(),
            write_quorum_max: self.peers.write_quorum_max(),
            junk_datagrams: self.counters.junk_datagrams,
            busy_replies: self.counters.busy_replies,
            throttled_log: self.archivist.throttled_log(now),
            refuses_logs: !space.has_room_for_log(false),
            threads: self.crew.seat.count as u64,
            log_moves: self.counters.log_moves,
            revision: self.policy.registry.revision,
            mark: self.policy.registry.mark,
            forgettings: self.policy.forgettings,
        }
    }

    /// All the time that this thread has spent working, for the next [`handle_timeout`](Self::handle_timeout).
    pub fn handle_busy_time(&mut self, total: Duration) {
        self.crew.gauge.busy_time = total;
    }

    /// Mail for another of the node's workers. Only [`Mail::droppable_size`] says what may be lost on the way.
    pub fn poll_mail(&mut self) -> Option<(usize, Mail)> {
        self.confirm_adoption();
        if self.forgetting.is_busy() {
            self.advance_forgetting();
        }
        self.crew.outgoing.pop_front()
    }

    pub fn handle_store(&mut self, now: Instant, ticket: Ticket, outcome: Outcome) {
        self.crew.stir(now);
        self.client.handle_store(now, ticket, outcome);
        self.collect_jobs(now);
    }

    /// The write from [`poll_write`](Self::poll_write) has been synced.
    pub fn handle_written(&mut self, now: Instant) {
        self.crew.stir(now);
        self.storage.space.journal.as_mut().expect("only a journal writes").handle_written(now);
    }

    fn needs_heartbeat(&self) -> bool {
        self.peers.open_logs() > 0
            || self.waiting.has_watchers()
            || self.should_forget()
            || self.forgetting.is_busy()
            || !self.reassembly.is_empty()
            || !self.storage.space.pool.is_empty()
    }

    /// Until its disk has been checked, its position must not replace what the peers remember.
    fn heartbeat(&self) -> Body<'static> {
        let journal = self.storage.space.journal.as_ref().filter(|_| self.policy.is_checked);
        let region = self.crew.seat.index as u16;
        journal.map_or(Body::Ping, |journal| Body::Beat { from: self.id, region, position: journal.position() })
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.now = now;
        if now >= self.heartbeat_at {
            self.heartbeat_at = now + HEARTBEAT_INTERVAL;
            self.cold_relays.clear();
            self.waiting.expire(now);
            self.reassembly.expire(now);
            if now >= self.pool_check_at {
                self.pool_check_at = now + POOL_IDLE_MAX;
                self.storage.space.pool.release_if_idle();
            }
            let is_pressed = self.storage.space.is_pressed() || self.policy.tenants.is_any_pressed();
            self.review_forgetting(now);
            if self.peers.beat(now, self.heartbeat(), self.client.contacts()) || is_pressed {
                self.archivist.review_all(now);
            }
        }
        self.listener.handle_timeout(now);
        self.client.handle_timeout(now);
        self.run_reviews(now);
        self.collect_jobs(now);
        self.report_when_due(now);
    }

    pub fn poll_timeout(&self) -> Instant {
        let heartbeat_at = if self.needs_heartbeat() { self.heartbeat_at } else { Instant::NEVER };
        let journal_at = self.storage.space.journal.as_ref().map_or(Instant::NEVER, Journal::poll_timeout);
        heartbeat_at
            .min(journal_at)
            .min(self.listener.poll_timeout())
            .min(self.crew.gauge.report_at)
            .min(self.archivist.poll_timeout())
            .min(self.client.poll_timeout())
    }

    pub fn poll_transmit(&mut self, now: Instant, outboxes: &mut Outboxes) {
        self.answer_probes();
        self.replies.transmit(&self.storage, outboxes);
        self.client.poll_transmit(now, &mut outboxes.own);
    }

    pub fn poll_store(&mut self) -> Option<(Ticket, Request)> {
        self.client.poll_store()
    }

    /// Fills `buffer`, which holds whole blocks, with the next write.
    pub fn poll_write(&mut self, now: Instant, buffer: &mut [u8]) -> Option<Write> {
        self.storage.reclaim(self.crew.seat.count > 1);
        let write = self.storage.space.journal.as_mut()?.poll_write(now, buffer)?;
        self.replies.compose(&self.storage);
        Some(write)
    }

    pub fn poll_alarm(&mut self) -> Option<Alarm> {
        self.archivist.poll_alarm()
    }

    /// Prepares a clean stop. Returns true once the journal is settled; until then, keep writing, and pass no more
    /// datagrams.
    pub fn poll_stop(&mut self) -> bool {
        let storage::Storage { logs, space } = &mut self.storage;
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
}
