//! The node's side of the writer: open, append, commit.

use std::collections::VecDeque;

use super::Replicas;
use crate::format::name::LogName;
use crate::format::quota::Limit;
use crate::format::record::Run;
use crate::node::Alarm;
use crate::node::replica::{Novelty, Replica};
use crate::node::replies::Caller;
use crate::node::storage::Stored;
use crate::node::tenants::WAIT_MIN;
use crate::rules::Rule;
use crate::wire::{Assignment, Body, Fetch, Refusal, Renewal};
use crate::{Instant, Lsn, Nonce};

/// An `Open`, or with a fetch a `Probe`, for an epoch that the node has not joined.
#[derive(Debug)]
pub(in crate::node) struct JoinRequest {
    pub caller: Caller,
    pub name: LogName,
    pub probe: Option<Fetch>,
}

/// Handling a frame and its acknowledgement takes about as long as this many bytes.
const FRAME_WORK: u64 = 512;

impl Replicas {
    /// Handles an `Open`, or with a fetch a `Probe`. Returns the request if it must wait for a look at the manifest.
    pub fn handle_assignment(
        &mut self,
        now: Instant,
        caller: &Caller,
        assignment: &Assignment,
        probe: Option<Fetch>,
    ) -> Option<JoinRequest> {
        if self.storage.logs.get(&caller.stamp.log).is_some_and(|stored| stored.replica.epoch() >= caller.stamp.epoch) {
            self.handle_joined(now, caller, probe);
        } else if !Rule::JoinNeedsOwnStore.holds() {
            self.join(now, caller, assignment.clone(), probe);
        } else if self.policy.may_vote() && self.admit_assignment(caller, assignment, probe.is_some()) {
            return Some(JoinRequest { caller: caller.clone(), name: assignment.name.clone(), probe });
        }
        None
    }

    /// The node has the caller's epoch, or a later one. That never undoes a seal.
    pub fn handle_joined(&mut self, now: Instant, caller: &Caller, probe: Option<Fetch>) {
        match probe {
            Some(fetch) => self.handle_probe(now, caller, fetch),
            None => self.handle_commit(now, caller, Lsn(0)),
        }
    }

    /// Whether the epoch names this node, and there is room for it.
    fn admit_assignment(&mut self, caller: &Caller, assignment: &Assignment, is_to_seal: bool) -> bool {
        if !assignment.open.members.iter().any(|member| member.id == self.id) {
            self.counters.junk_datagrams += 1;
            return false;
        }
        let share = self.policy.tenants.share(&assignment.name);
        let known = self.storage.logs.get(&caller.stamp.log);
        let tenant = share.as_ref().map(|share| &*share.tenant);
        let admitted = self.admit_epoch(known, tenant, assignment.open.first, is_to_seal);
        admitted.map_err(|refusal| self.refuse(caller, refusal)).is_ok()
    }

    /// Starts an epoch that the store shows open, and answers the request for it.
    pub fn join(&mut self, now: Instant, caller: &Caller, assignment: Assignment, probe: Option<Fetch>) {
        if !self.admit_assignment(caller, &assignment, probe.is_some()) {
            return;
        }
        let log = caller.stamp.log;
        let share = self.policy.tenants.share(&assignment.name);
        share.iter().for_each(|share| share.tenant.spend(now, 1, 0));
        assert_eq!(assignment.open.epoch, caller.stamp.epoch, "a node joins only the epoch that it was asked to");
        let mut replica = Replica::new(log, assignment, self.id);
        self.close(now, log, None, false);
        self.peers.add(&replica.state);
        let stored = self.storage.logs.entry(log).or_insert_with(|| Stored::new(replica.clone(), VecDeque::new(), 0));
        stored.share = share;
        if !Rule::OneEpochAtATime.holds() {
            replica.records = stored.replica.records.clone();
            replica.records.evict_through(replica.state.floor);
        }
        self.storage.space.replace(stored, replica);
        self.schedule.adopt(now, log, false);
        self.tell_watchers(log);
        self.handle_joined(now, caller, probe);
    }

    fn refuse(&mut self, caller: &Caller, refusal: Refusal) {
        self.counters.busy_replies += u64::from(matches!(refusal, Refusal::Busy(_)));
        self.replies.owe_refusal(caller, refusal);
    }

    /// Takes the writer's watermark, and returns the log's index in storage. If it may not append, tells it so.
    fn hear_writer(&mut self, now: Instant, caller: &Caller, commit: Lsn) -> Option<usize> {
        let found = self.storage.logs.get_full_mut(&caller.stamp.log);
        let found = found.filter(|(.., stored)| stored.replica.state.member == self.id).ok_or(Refusal::Unknown);
        let standing = found.and_then(|it| it.2.replica.check_writable(caller.stamp.epoch, caller.nonce).map(|()| it));
        let (index, _, stored) = standing.map_err(|refusal| self.replies.send(caller, Body::Refused(refusal))).ok()?;
        let has_risen = stored.replica.raise_commit(commit);
        stored.is_unsaved |= has_risen;
        self.schedule.hear_writer(now, caller, stored, &self.storage.space);
        if has_risen {
            self.tell_watchers(caller.stamp.log);
        }
        Some(index)
    }

    pub fn handle_commit(&mut self, now: Instant, caller: &Caller, commit: Lsn) {
        if self.hear_writer(now, caller, commit).is_some() {
            self.replies.owe_ack(caller);
        }
    }

    /// `fresh` is a random number.
    pub fn handle_bind(&mut self, now: Instant, caller: &Caller, lease: Nonce, fresh: Nonce) {
        if self.hear_writer(now, caller, Lsn(0)).is_some()
            && let Some(agenda) = self.schedule.agendas.get_mut(&caller.stamp.log)
        {
            let incarnation = agenda.bond.bind(&self.policy.leases, lease, caller.stamp, fresh);
            self.replies.send(caller, Body::Bound(incarnation));
        }
    }

    /// One that finds no place is left to be sent again.
    pub fn queue_renewal(&mut self, caller: &Caller, renewal: Renewal) {
        if self.renewal_places.has_room(caller.route.key(), 1) {
            self.renewal_places.take(caller.route.key(), 1);
            self.renewals.push((caller.clone(), renewal));
        }
    }

    /// Renewals wait until here, because the time of a datagram may be from before it arrived, and would then shorten
    /// the lease in a rival's eyes.
    pub fn answer_renewals(&mut self, now: Instant) {
        let mut ended = Vec::new();
        for (caller, renewal) in self.renewals.drain(..) {
            self.renewal_places.give_back(caller.route.key(), 1);
            self.replies.send(&caller, Body::Renewed(self.policy.leases.renew(now, renewal, &mut ended)));
        }
    }

    pub fn handle_append(&mut self, now: Instant, caller: &Caller, commit: Lsn, first: Lsn, records: &[u8]) {
        if let Some(index) = self.hear_writer(now, caller, commit)
            && let Some(run) = self.admit(caller, index, first, records, true)
        {
            self.storage.space.append(&mut self.storage.logs[index], run);
        }
    }

    pub fn handle_fragment(
        &mut self,
        now: Instant,
        caller: &Caller,
        commit: Lsn,
        lsn: Lsn,
        (size, offset): (u32, u32),
        bytes: &[u8],
    ) {
        let stamp = caller.stamp;
        let Some(index) = self.hear_writer(now, caller, commit) else { return };
        if !self.reassembly.has(stamp, lsn) {
            if self.storage.logs[index].replica.has(lsn) {
                return self.replies.owe_ack(caller);
            }
            if let Err(refusal) = self.begin_record(now, caller, index, lsn, size) {
                return self.refuse(caller, refusal);
            }
        }
        let Some(draft) = self.reassembly.add(now, stamp, lsn, offset, bytes) else { return };
        let admitted = self.admit(caller, index, lsn, draft.bytes(), false);
        let (space, stored) = (&mut self.storage.space, &mut self.storage.logs[index]);
        match admitted {
            Some(run) if run.lsns() == (lsn..lsn + 1) && run.bytes.len() == draft.bytes().len() => {
                space.append_draft(stored, lsn, draft)
            }
            Some(run) => space.append(stored, run),
            None => space.pool.discard(draft),
        }
    }

    /// A record in fragments is paced, and paid for, at the first of them.
    fn begin_record(
        &mut self,
        now: Instant,
        caller: &Caller,
        index: usize,
        lsn: Lsn,
        size: u32,
    ) -> Result<(), Refusal> {
        self.admit_size(index, lsn..lsn + 1, size as usize)?;
        let stored = &self.storage.logs[index];
        self.admit_pace(stored, lsn..lsn + 1)?;
        if !self.reassembly.begin(now, &mut self.storage.space.pool, caller, lsn, size) {
            return Err(Refusal::Busy(lsn));
        }
        stored.tenant().inspect(|tenant| tenant.spend(now, 1, size.into()));
        Ok(())
    }

    /// Answers the writer. Returns the records that are new, which the caller must then append.
    fn admit<'a>(
        &mut self,
        caller: &Caller,
        index: usize,
        first: Lsn,
        records: &'a [u8],
        is_paced: bool,
    ) -> Option<Run<'a>> {
        let stored = &mut self.storage.logs[index];
        if stored.work == 0 {
            self.active.push(caller.stamp.log);
        }
        stored.work += FRAME_WORK + records.len() as u64;
        let Some(run) = Run::verify(caller.stamp, first, records) else {
            self.counters.junk_datagrams += 1;
            return None;
        };
        let admitted = match stored.replica.novelty(run) {
            Novelty::Duplicate => None,
            Novelty::New(run) => {
                self.admit_new(caller, index, run, is_paced).map_err(|it| self.refuse(caller, it)).ok()
            }
            Novelty::Contradiction(lsn) => {
                // Sealing is always safe, and stops this writer without stopping the node's other logs.
                self.storage.space.seal(stored);
                let message = format!("a writer sent two different records as LSN {lsn}; the epoch has been sealed");
                self.schedule.alarm(Alarm { log: stored.replica.state.assignment.name.clone(), message });
                self.replies.send(caller, Body::Refused(Refusal::Sealed));
                return None;
            }
        };
        self.replies.owe_ack(caller);
        admitted
    }

    /// Admits as many of the records as there is room for.
    #[inline]
    fn admit_new<'a>(
        &mut self,
        caller: &Caller,
        index: usize,
        all: Run<'a>,
        is_paced: bool,
    ) -> Result<Run<'a>, Refusal> {
        let run = all.take(if is_paced { self.admit_pace(&self.storage.logs[index], all.lsns())? } else { all.count });
        self.admit_size(index, run.lsns(), run.bytes.len())?;
        self.counters.appended_records += run.count;
        self.counters.appended_size += run.bytes.len() as u64;
        if let Some(tenant) = self.storage.logs[index].tenant() {
            // Fragments have paid for their bytes and for one record, which is all that a correct writer puts in them.
            tenant.spend(self.now, run.count - u64::from(!is_paced), if is_paced { run.bytes.len() as u64 } else { 0 });
            if run.count < all.count {
                self.replies.owe_refusal(caller, tenant.refuse(Limit::Rate, run.end(), WAIT_MIN));
            }
        }
        Ok(run)
    }
}
