//! Moving logs from one thread, the donor, to another.
//!
//! 1. The recipient sets room aside, and invites the donor.
//! 2. The donor mails the logs, and from then on passes their requests along. It stops reclaiming its region.
//! 3. The recipient journals each log's records, then its state, and serves it at once. Like all its answers, those
//!    about these logs wait for the sync.
//! 4. After the sync it tells the donor, which may reclaim again.
//!
//! After a crash, a log belongs to the region whose state for it counts most moves. Either region then holds all that
//! was acknowledged.

use super::{Message, Siblings};
use crate::node::Replica;
use crate::node::agenda::Agenda;
use crate::node::reassembly::Partials;
use crate::node::replicas::{Replicas, Watcher};
use crate::node::storage::Stored;
use crate::{Instant, LogId, Lsn};

#[derive(Clone, Copy, Debug)]
pub(in crate::node) enum Resource {
    Work,
    Room,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::node) struct MoveRequest {
    pub resource: Resource,
    /// How much of the donor's load should move, in thousandths.
    pub share: u64,
}

#[derive(Debug)]
pub(in crate::node) struct Invitation {
    recipient: usize,
    request: MoveRequest,
    size_max: u64,
    states_size_max: u64,
}

/// A log between two threads.
#[derive(Debug)]
pub(in crate::node) struct MovingLog {
    replica: Replica,
    tidy_from: Lsn,
    partials: Partials,
    /// `None` if its epoch is closed.
    agenda: Option<Agenda>,
    watchers: Vec<Watcher>,
}

impl Siblings {
    pub fn invite(&mut self, replicas: &mut Replicas, donor: usize, request: MoveRequest) {
        if self.adoption.is_none()
            && let Some((size_max, states_size_max)) = replicas.storage.space.room_for_move()
        {
            replicas.storage.space.set_promised(size_max);
            let invitation = Invitation { recipient: self.thread_place.index, request, size_max, states_size_max };
            self.post(donor, Message::Invitation(invitation));
        }
    }

    fn can_leave(replicas: &Replicas, stored: &Stored) -> bool {
        let state = &stored.replica.state;
        // Until then, the region that it came from may hold the only durable copy.
        replicas.storage.space.is_durable(stored.state_mark)
            // A sealed epoch is about to close, and its probes wait here.
            && (state.closed || (!state.sealed && state.member == replicas.id))
            && state.moves < u32::MAX
    }

    /// The heaviest logs that bring the two threads closer together. One log that is the whole load stays.
    fn choose(replicas: &Replicas, invitation: &Invitation, is_held: impl Fn(LogId) -> bool) -> Vec<LogId> {
        let Invitation { request, mut size_max, mut states_size_max, .. } = *invitation;
        let weight = |stored: &Stored| match request.resource {
            Resource::Work => stored.work,
            Resource::Room => stored.size(),
        };
        let mut logs: Vec<_> = match request.resource {
            Resource::Work => replicas.active.iter().filter_map(|log| replicas.storage.logs.get(log)).collect(),
            Resource::Room => replicas.storage.logs.values().collect(),
        };
        let mut wanted = logs.iter().map(|stored| weight(stored)).sum::<u64>() * request.share / 1000;
        logs.sort_by_key(|stored| std::cmp::Reverse(weight(stored)));
        logs.retain(|stored| {
            let state_size = stored.replica.state.entry_size() as u64;
            let fits = stored.size() <= size_max && state_size <= states_size_max;
            let goes = fits
                && 2 * weight(stored) < 3 * wanted
                && Siblings::can_leave(replicas, stored)
                && !is_held(stored.replica.state.log);
            if goes {
                wanted = wanted.saturating_sub(weight(stored));
                size_max -= stored.size();
                states_size_max -= state_size;
            }
            goes
        });
        logs.iter().map(|stored| stored.replica.state.log).collect()
    }

    /// `is_held` names the logs that other work keeps on this thread.
    pub fn hand_over(
        &mut self,
        replicas: &mut Replicas,
        now: Instant,
        invitation: Invitation,
        is_held: impl Fn(&Replicas, LogId) -> bool,
    ) {
        let logs = if replicas.storage.space.is_frozen {
            Vec::new()
        } else {
            Siblings::choose(replicas, &invitation, |log| is_held(replicas, log))
        };
        for log in std::mem::take(&mut replicas.active) {
            replicas.storage.logs.entry(log).and_modify(|stored| stored.work = 0);
        }
        if !logs.is_empty() {
            // What is owed about them can only be said while they are here.
            replicas.replies.compose(&replicas.storage);
            replicas.storage.space.is_frozen = true;
            self.note_activity(now);
        }
        let moving_logs =
            logs.into_iter().filter_map(|log| self.take_out(replicas, log, invitation.recipient)).collect();
        self.post(invitation.recipient, Message::Handover(self.thread_place.index, moving_logs));
    }

    fn take_out(&mut self, replicas: &mut Replicas, log: LogId, recipient: usize) -> Option<MovingLog> {
        let stored = replicas.storage.logs.swap_remove(&log)?;
        replicas.storage.space.discharge(&stored);
        self.moved.insert(log, recipient);
        let Stored { mut replica, tidy_from, .. } = stored;
        if !replica.state.closed {
            replicas.peers.remove(&replica.state);
        }
        replica.state.moves += 1;
        let agenda = replicas.schedule.take_agenda(log);
        let watchers = replicas.waiting.take_watchers(log);
        let partials = replicas.reassembly.split_off(replica.state.stamp());
        Some(MovingLog { replica, tidy_from, partials, agenda, watchers })
    }

    pub fn adopt(&mut self, replicas: &mut Replicas, now: Instant, donor: usize, moving_logs: Vec<MovingLog>) {
        replicas.storage.space.set_promised(0);
        if moving_logs.is_empty() {
            return;
        }
        replicas.counters.log_moves += moving_logs.len() as u64;
        for MovingLog { replica, tidy_from, partials, agenda, watchers } in moving_logs {
            let log = replica.state.log;
            if let Some(agenda) = agenda {
                replicas.peers.add(&replica.state);
                replicas.schedule.put_agenda(now, log, agenda);
            }
            watchers.into_iter().for_each(|watcher| replicas.waiting.watch(watcher));
            let share = replicas.policy.tenants.share(&replica.state.assignment.name);
            let mut stored = replicas.storage.space.adopt(replica, share);
            stored.tidy_from = tidy_from;
            replicas.reassembly.merge(partials);
            self.moved.swap_remove(&log);
            assert!(replicas.storage.logs.insert(log, stored).is_none(), "a log is on one thread at a time");
        }
        self.adoption = Some((donor, replicas.storage.space.mark()));
        self.note_activity(now);
    }

    pub fn confirm_adoption(&mut self, replicas: &mut Replicas) {
        if let Some((donor, _)) = self.adoption.take_if(|(_, mark)| replicas.storage.space.is_durable(*mark)) {
            self.post(donor, Message::Adopted);
        }
    }
}
