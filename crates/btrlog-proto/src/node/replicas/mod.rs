//! The logs on one thread, and the answers to their writers and readers. Nothing here touches the store or another thread.

mod admission;
mod append;
mod serve;

use std::sync::Arc;

pub(super) use append::JoinRequest;
use serve::Waiting;
pub(super) use serve::Watcher;

use super::agenda::{self, Agenda};
use super::fair_share::FairShare;
use super::peers::Peers;
use super::reassembly::Reassembly;
use super::replies::{Caller, Replies};
use super::schedule::Schedule;
use super::storage::Storage;
use super::{Counters, Policy, Settings};
use crate::format::record::Stamp;
use crate::journal::Journal;
use crate::rules::Rule;
use crate::wire::{NodeLoad, Renewal};
use crate::{Instant, LogId, Lsn, NodeId};

const RENEWALS_MAX: usize = 1 << 12;

#[derive(Debug)]
pub(super) struct Replicas {
    pub id: NodeId,
    pub settings: Settings,
    pub now: Instant,
    pub policy: Arc<Policy>,
    pub storage: Storage,
    pub reassembly: Reassembly,
    pub replies: Replies,
    pub waiting: Waiting,
    /// Those of the datagrams that have come since the last transmission.
    renewals: Vec<(Caller, Renewal)>,
    renewal_places: FairShare,
    pub peers: Peers,
    pub schedule: Schedule,
    /// The logs whose `work` is not 0.
    pub active: Vec<LogId>,
    pub counters: Counters,
}

impl Replicas {
    /// `storage` has what the journal held.
    pub fn new(now: Instant, id: NodeId, settings: Settings, port: u16, storage: Storage) -> Replicas {
        let mut peers = Peers::new(id);
        let mut schedule = Schedule::default();
        for (&log, stored) in storage.logs.iter().filter(|(_, stored)| !stored.replica.state.closed) {
            peers.add(&stored.replica.state);
            schedule.adopt(now, log, true);
        }
        Replicas {
            id,
            settings,
            now,
            policy: Arc::default(),
            reassembly: Reassembly::new(8 * storage.space.capacity.record_size as usize),
            storage,
            replies: Replies::new(id, port),
            waiting: Waiting::default(),
            renewals: Vec::new(),
            renewal_places: FairShare::new(RENEWALS_MAX),
            peers,
            schedule,
            active: Vec::new(),
            counters: Counters::default(),
        }
    }

    /// Charges each log to its tenant anew, if the tenants have changed.
    pub fn set_policy(&mut self, policy: Arc<Policy>) {
        if !policy.tenants.is_same(&self.policy.tenants) {
            for stored in self.storage.logs.values_mut() {
                stored.share = policy.tenants.share(&stored.replica.state.assignment.name);
                self.storage.space.recharge(stored);
            }
        }
        self.policy = policy;
    }

    pub fn load(&self, now: Instant, threads: usize) -> NodeLoad {
        let space = &self.storage.space;
        NodeLoad {
            journal_size: space.journal.as_ref().map_or(0, |_| space.capacity.size),
            journal_used: space.journal.as_ref().map_or(0, Journal::used),
            unarchived_size: space.live_size - space.state_size,
            open_logs: self.peers.open_logs(),
            write_quorum_max: self.peers.write_quorum_max(),
            junk_datagrams: self.counters.junk_datagrams,
            busy_replies: self.counters.busy_replies,
            throttled_log: self.schedule.throttled_log(now),
            refuses_logs: !space.has_room_for_log(false),
            threads: threads as u64,
            log_moves: self.counters.log_moves,
            revision: self.policy.registry.revision,
            mark: self.policy.registry.mark,
            forgettings: self.policy.forgettings,
        }
    }

    /// The agenda of `stamp`, unless the log has moved on.
    pub fn agenda(&mut self, stamp: Stamp) -> Option<&mut Agenda> {
        self.storage.logs.get(&stamp.log).filter(|stored| stored.replica.check(stamp.epoch).is_ok())?;
        self.schedule.agendas.get_mut(&stamp.log)
    }

    /// This node's own store has every record up to `floor`.
    pub fn raise_floor(&mut self, now: Instant, stamp: Stamp, floor: Lsn) {
        let Some(stored) = self.storage.logs.get_mut(&stamp.log).filter(|it| it.replica.check(stamp.epoch).is_ok())
        else {
            return;
        };
        let Some(agenda) = self.schedule.agendas.get_mut(&stamp.log) else { return };
        if !stored.replica.raise_floor(&mut self.storage.space.pool, floor) {
            return;
        }
        self.storage.space.unpin(stored);
        agenda.note_archived();
        agenda.flushing_since.take_if(|_| !agenda.is_flushing);
        agenda.must_look = false;
        agenda.flush_not_before = now;
        // The writer can let go of its copy, and need not upload it when it closes.
        if let Some(writer) = agenda.writer.as_ref().filter(|_| !stored.replica.state.sealed) {
            self.replies.owe_ack(writer);
        }
        self.schedule.review_at(stamp.log, now);
        self.tell_watchers(stamp.log);
    }

    /// This node's own store has closed the epoch that it holds of `log`, if it holds one.
    pub fn close(&mut self, now: Instant, log: LogId, end: Option<Lsn>, found_out_alone: bool) {
        let (Some(stored), Some(_)) = (self.storage.logs.get_mut(&log), self.schedule.take_agenda(log)) else {
            return;
        };
        if found_out_alone || agenda::rank(&stored.replica, &self.peers) == 0 {
            self.schedule.tidy_later(now + self.settings.tidy_delay, log);
        }
        self.peers.remove(&stored.replica.state);
        let kept = (!Rule::OneEpochAtATime.holds()).then(|| stored.replica.records.clone());
        stored.replica.close(end);
        kept.into_iter().for_each(|records| stored.replica.records = records);
        self.storage.space.unpin(stored);
        if self.storage.space.has_room_for_state() {
            self.storage.space.save_state(stored);
        }
        self.tell_watchers(log);
    }
}
