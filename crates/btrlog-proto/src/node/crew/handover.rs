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

use super::Letter;
use crate::node::archivist::Agenda;
use crate::node::reassembly::Partials;
use crate::node::serve::Watcher;
use crate::node::storage::Stored;
use crate::node::{Replica, Worker};
use crate::{Instant, LogId, Lsn};

#[derive(Clone, Copy, Debug)]
pub(super) enum Burden {
    Work,
    Room,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Wish {
    pub burden: Burden,
    /// How much of the donor's burden should move, in thousandths.
    pub share: u64,
}

#[derive(Debug)]
pub(super) struct Invitation {
    recipient: usize,
    wish: Wish,
    size_max: u64,
    states_size_max: u64,
}

/// A log between two threads.
#[derive(Debug)]
pub(super) struct Traveller {
    replica: Replica,
    tidy_from: Lsn,
    partials: Partials,
    /// `None` if its epoch is closed.
    agenda: Option<Agenda>,
    watchers: Vec<Watcher>,
}

impl Worker {
    pub(super) fn invite(&mut self, donor: usize, wish: Wish) {
        if self.crew.adoption.is_none()
            && let Some((size_max, states_size_max)) = self.storage.space.room_for_move()
        {
            self.storage.space.set_promised(size_max);
            let invitation = Invitation { recipient: self.crew.seat.index, wish, size_max, states_size_max };
            self.crew.post(donor, Letter::Invitation(invitation));
        }
    }

    fn can_leave(&self, stored: &Stored) -> bool {
        let state = &stored.replica.state;
        // Until then, the region that it came from may hold the only durable copy.
        self.storage.space.is_durable(stored.state_mark)
            // A sealed epoch is about to close, and its probes wait here.
            && (state.closed || (!state.sealed && state.member == self.id))
            && state.moves < u32::MAX
            && !self.archivist.is_working_on(state.log) && !self.lookups.has(state.log) && !self.forgetting.has(state.log)
    }

    /// The heaviest logs that bring the two threads closer together. One log that is the whole burden stays.
    fn choose(&self, invitation: &Invitation) -> Vec<LogId> {
        let Invitation { wish, mut size_max, mut states_size_max, .. } = *invitation;
        let weight = |stored: &Stored| match wish.burden {
            Burden::Work => stored.work,
            Burden::Room => stored.size(),
        };
        let mut logs: Vec<_> = match wish.burden {
            Burden::Work => self.crew.active.iter().filter_map(|log| self.storage.logs.get(log)).collect(),
            Burden::Room => self.storage.logs.values().collect(),
        };
        let mut wanted = logs.iter().map(|stored| weight(stored)).sum::<u64>() * wish.share / 1000;
        logs.sort_by_key(|stored| std::cmp::Reverse(weight(stored)));
        logs.retain(|stored| {
            let state_size = stored.replica.state.entry_size() as u64;
            let fits = stored.size() <= size_max && state_size <= states_size_max;
            let goes = fits && 2 * weight(stored) < 3 * wanted && self.can_leave(stored);
            if goes {
                wanted = wanted.saturating_sub(weight(stored));
                (size_max, states_size_max) = (size_max - stored.size(), states_size_max - state_size);
            }
            goes
        });
        logs.iter().map(|stored| stored.replica.state.log).collect()
    }

    pub(super) fn hand_over(&mut self, now: Instant, invitation: Invitation) {
        let logs = if self.storage.space.is_frozen { Vec::new() } else { self.choose(&invitation) };
        for log in std::mem::take(&mut self.crew.active) {
            self.storage.logs.entry(log).and_modify(|stored| stored.work = 0);
        }
        if !logs.is_empty() {
            // What is owed about them can only be said while they are here.
            self.replies.compose(&self.storage);
            self.storage.space.is_frozen = true;
            self.crew.stir(now);
        }
        let travellers = logs.into_iter().filter_map(|log| self.see_off(log, invitation.recipient)).collect();
        self.crew.post(invitation.recipient, Letter::Handover(self.crew.seat.index, travellers));
    }

    fn see_off(&mut self, log: LogId, recipient: usize) -> Option<Traveller> {
        let stored = self.storage.logs.swap_remove(&log)?;
        self.storage.space.discharge(&stored);
        self.crew.moved.insert(log, recipient);
        let Stored { mut replica, tidy_from, .. } = stored;
        if !replica.state.closed {
            self.peers.remove(&replica.state);
        }
        replica.state.moves += 1;
        let (agenda, watchers) = (self.archivist.take_agenda(log), self.waiting.take_watchers(log));
        let partials = self.reassembly.split_off(replica.state.stamp());
        Some(Traveller { replica, tidy_from, partials, agenda, watchers })
    }

    pub(super) fn adopt(&mut self, now: Instant, donor: usize, travellers: Vec<Traveller>) {
        self.storage.space.set_promised(0);
        if travellers.is_empty() {
            return;
        }
        self.counters.log_moves += travellers.len() as u64;
        for Traveller { replica, tidy_from, partials, agenda, watchers } in travellers {
            let log = replica.state.log;
            if let Some(agenda) = agenda {
                self.peers.add(&replica.state);
                self.archivist.put_agenda(now, log, agenda);
            }
            watchers.into_iter().for_each(|watcher| self.waiting.watch(watcher));
            let share = self.policy.tenants.share(&replica.state.assignment.name);
            let mut stored = self.storage.space.adopt(replica, share);
            stored.tidy_from = tidy_from;
            self.reassembly.merge(partials);
            self.crew.moved.swap_remove(&log);
            assert!(self.storage.logs.insert(log, stored).is_none(), "a log is on one thread at a time");
        }
        self.crew.adoption = Some((donor, self.storage.space.mark()));
        self.crew.stir(now);
    }

    pub(in crate::node) fn confirm_adoption(&mut self) {
        if let Some((donor, _)) = self.crew.adoption.take_if(|(_, mark)| self.storage.space.is_durable(*mark)) {
            self.crew.post(donor, Letter::Adopted);
        }
    }
}
