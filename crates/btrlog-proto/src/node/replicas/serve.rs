//! The node's side of readers and recovery: read, watch, probe.

use std::collections::{BTreeMap, VecDeque};

use super::Replicas;
use crate::journal::Mark;
use crate::net::Packer;
use crate::node::fair_share::FairShare;
use crate::node::replica::Replica;
use crate::node::replies::Caller;
use crate::node::storage::Stored;
use crate::quorum::{ASK_LONGEST, BURST_MAX};
use crate::rules::Rule;
use crate::wire::{Body, Fetch, Frame, Held, Holdings, Refusal, Watch};
use crate::{Instant, LogId, Lsn, Map, NodeId, Nonce};

/// Beyond these, a watcher is left to ask again, and a probe is dropped.
const WATCHERS_MAX: usize = 1 << 16;
const WATCHERS_PER_LOG_MAX: usize = 1 << 10;
const PROBES_MAX: usize = 1 << 14;

#[derive(Debug)]
pub(in crate::node) struct Watcher {
    caller: Caller,
    from: Lsn,
    /// The log's name, if the epoch had not reached this node when the watch began. Its arrival is then news.
    awaits: Option<Box<str>>,
    expires_at: Instant,
}

/// Requests that are answered later.
#[derive(Debug)]
pub(in crate::node) struct Waiting {
    watchers: BTreeMap<LogId, Vec<Watcher>>,
    places: FairShare,
    /// Each waits for its seal to be durable.
    probes: VecDeque<(Mark, Caller, Fetch)>,
}

impl Default for Waiting {
    fn default() -> Waiting {
        Waiting { watchers: BTreeMap::new(), places: FairShare::new(WATCHERS_MAX), probes: VecDeque::new() }
    }
}

impl Waiting {
    pub fn has_watchers(&self) -> bool {
        self.places.total() > 0
    }

    pub fn expire(&mut self, now: Instant) {
        self.watchers.retain(|_, watchers| {
            let expired = watchers.extract_if(.., |watcher| watcher.expires_at <= now);
            expired.for_each(|watcher| self.places.give_back(watcher.caller.route.key(), 1));
            !watchers.is_empty()
        });
    }

    pub fn take_watchers(&mut self, log: LogId) -> Vec<Watcher> {
        let watchers = self.watchers.remove(&log).unwrap_or_default();
        watchers.iter().for_each(|watcher| self.places.give_back(watcher.caller.route.key(), 1));
        watchers
    }

    pub fn watch(&mut self, watcher: Watcher) {
        let sender = watcher.caller.route.key();
        if !self.places.has_room(sender, 1) {
            return;
        }
        let watchers = self.watchers.entry(watcher.caller.stamp.log).or_default();
        let key = |it: &Watcher| (it.caller.route.address, it.caller.task, it.caller.route.key());
        match watchers.iter().position(|other| key(other) == key(&watcher)) {
            Some(index) => watchers[index] = watcher,
            None if watchers.len() < WATCHERS_PER_LOG_MAX => {
                watchers.push(watcher);
                self.places.take(sender, 1);
            }
            None => {}
        }
    }
}

/// Sends the bytes that `fetch` asks for, as far as they are held without a hole, and then the summary. Returns
/// how many they were.
fn answer(mut packer: Packer<'_>, caller: &Caller, replica: &Replica, fetch: Fetch, holdings: Holdings) -> usize {
    let &Caller { task, stamp, .. } = caller;
    let size_max = (fetch.size_max as usize).min(BURST_MAX);
    let serial = fetch.serial;
    let (mut next, mut skipped, mut sent) = (fetch.from, fetch.offset as usize, 0);
    while sent < size_max
        && let Some(run) = replica.records.run(next..fetch.through + 1, skipped + size_max - sent)
        && let Some(rest) = run.bytes.get(skipped..)
    {
        let mut rest = &rest[..rest.len().min(size_max - sent)];
        while !rest.is_empty() {
            if packer.room() <= Body::DATA_SIZE {
                packer.finish_full();
            }
            let (bytes, later) = rest.split_at(rest.len().min(packer.room() - Body::DATA_SIZE));
            packer.push(&Frame { task, stamp, body: Body::Data { serial, offset: sent as u32, bytes } });
            rest = later;
            sent += bytes.len();
        }
        next = run.end();
        skipped = 0;
    }

    packer.push(&Frame { task, stamp, body: Body::Summary { serial, sent: sent as u32, holdings } });
    sent
}

impl Replicas {
    /// The replica that `node` holds of the caller's epoch.
    fn replica<'a>(logs: &'a Map<LogId, Stored>, node: NodeId, caller: &Caller) -> Result<&'a Replica, Refusal> {
        let replica = logs.get(&caller.stamp.log).map(|stored| &stored.replica).ok_or(Refusal::Unknown)?;
        replica.check_caller(caller.stamp.epoch, caller.nonce)?;
        if replica.state.member == node { Ok(replica) } else { Err(Refusal::Unknown) }
    }

    /// `node` may be an identity that this node has given up. What it saved from then is served, but is never final.
    pub fn serve(&mut self, node: NodeId, caller: &Caller, fetch: Fetch, is_final: bool) {
        match Replicas::replica(&self.storage.logs, node, caller) {
            Ok(_) if fetch.size_max > 0 && !self.replies.bulk.has_room(caller.route.key(), BURST_MAX) => {}
            Ok(replica) => {
                let is_sure = self.policy.may_vote();
                let agenda = self.schedule.agendas.get(&caller.stamp.log);
                let silence = agenda.map(|agenda| agenda.bond.silence(self.now, is_final)).unwrap_or_default();
                let holdings = Holdings { is_sure, silence, ..replica.holdings(fetch.from, is_final && is_sure) };
                let size = answer(self.replies.pack(&caller.route, node), caller, replica, fetch, holdings);
                self.replies.bulk.take(caller.route.key(), size);
            }
            Err(Refusal::Foreign) if node == self.id && caller.nonce == Nonce::UNKNOWN => self.handle_inquiry(caller),
            Err(Refusal::Unknown) if node == self.id => self.deny_knowledge(caller),
            Err(refusal) if node == self.id => self.replies.send(caller, Body::Refused(refusal)),
            Err(_) => {}
        }
    }

    /// Says that it has never had the caller's epoch, if it can be sure of that.
    fn deny_knowledge(&mut self, caller: &Caller) {
        let may_have_forgotten = !self.storage.logs.contains_key(&caller.stamp.log);
        if may_have_forgotten && self.policy.registry.is_behind(self.id, self.policy.forgettings) {
            self.replies.send(caller, Body::Refused(Refusal::Foreign));
        } else if self.policy.may_vote() {
            self.replies.send(caller, Body::Refused(Refusal::Unknown));
        }
    }

    pub fn handle_inquiry(&mut self, caller: &Caller) {
        match self.storage.logs.get(&caller.stamp.log).map(|stored| (&stored.replica.state, stored.replica.last())) {
            Some((state, last)) => {
                let held = Held { assignment: state.assignment.clone(), commit: state.commit, last };
                self.replies.send(caller, Body::Held(held));
            }
            None => self.deny_knowledge(caller),
        }
    }

    pub fn handle_read(&mut self, now: Instant, caller: &Caller, name: &str, fetch: Fetch, watch: Watch) {
        self.serve(self.id, caller, fetch, false);
        let replica = Replicas::replica(&self.storage.logs, self.id, caller);
        let awaits_epoch = replica.as_ref().is_err_and(|&refusal| refusal == Refusal::Unknown);
        if watch != Watch::No && (awaits_epoch || replica.is_ok_and(|replica| replica.state.commit < fetch.from)) {
            if watch == Watch::Urgent && !awaits_epoch {
                self.schedule.hear_scan(now, caller.stamp.log);
            }
            let expires_at = now + 4 * ASK_LONGEST;
            self.waiting.watch(Watcher {
                caller: caller.clone(),
                from: fetch.from,
                awaits: awaits_epoch.then(|| name.into()),
                expires_at,
            });
        }
    }

    /// Pushes a summary, once, to each watcher for whom there is news.
    pub fn tell_watchers(&mut self, log: LogId) {
        let Some(watchers) = self.waiting.watchers.get_mut(&log) else { return };
        let has_news = |watcher: &mut Watcher| match Replicas::replica(&self.storage.logs, self.id, &watcher.caller) {
            Ok(replica) => watcher.awaits.is_some() || replica.state.commit >= watcher.from,
            Err(refusal) => refusal != Refusal::Unknown,
        };
        for Watcher { caller, from, awaits, .. } in watchers.extract_if(.., has_news).collect::<Vec<_>>() {
            self.waiting.places.give_back(caller.route.key(), 1);
            if awaits.is_some_and(|name| *name != *self.storage.logs[&log].name()) {
                continue;
            }
            self.serve(self.id, &caller, Fetch { serial: 0, from, offset: 0, through: Lsn(0), size_max: 0 }, false);
        }
    }

    /// The probe is the seal: it stops appends at once, and is answered only when no restart can undo that.
    pub fn handle_probe(&mut self, now: Instant, caller: &Caller, fetch: Fetch) {
        if let Err(refusal) = Replicas::replica(&self.storage.logs, self.id, caller) {
            return self.replies.send(caller, Body::Refused(refusal));
        }
        let Some(stored) = self.storage.logs.get_mut(&caller.stamp.log) else { return };
        if !stored.replica.state.sealed && Rule::ProbeSeals.holds() {
            if !self.storage.space.has_room_for_seal() {
                return;
            }
            self.storage.space.seal(stored);
            self.counters.seals += 1;
        }
        self.schedule.hear_probe(now, caller.stamp.log);
        if self.waiting.probes.len() < PROBES_MAX {
            self.waiting.probes.push_back((stored.state_mark, caller.clone(), fetch));
        }
    }

    pub fn answer_probes(&mut self) {
        while let Some(&(mark, ..)) = self.waiting.probes.front()
            && (self.storage.space.is_durable(mark) || !Rule::ProbeAfterSync.holds())
            && let Some((_, caller, fetch)) = self.waiting.probes.pop_front()
        {
            if !self.replies.is_full() {
                self.serve(self.id, &caller, fetch, true);
            }
        }
    }
}
