//! What a client knows of its leases. One task renews them all, and each writer works out its own share from this.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::format::keys::LogRef;
use crate::format::lease::Place;
use crate::format::manifest::Member;
use crate::format::name::LogName;
use crate::format::record::Stamp;
use crate::{Epoch, Error, Instant, LogId, NodeId, Nonce, Rng, TaskId};

/// While a member grants nothing, an idle writer is stepped this often, so that it looks for another.
pub(crate) const SEARCH_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(crate) struct Leases {
    /// The task that renews them, once there has been one.
    pub keeper: Option<TaskId>,
    /// Writers that ask for the same length share a lease.
    pub by_length: BTreeMap<Duration, Lease>,
    /// An idle writer whose member is down looks for another no sooner than this. Most would find the same.
    next_search_at: Instant,
    /// One has just found some, so until then they all may look.
    free_search_until: Instant,
}

#[derive(Debug)]
pub(crate) struct Lease {
    /// What the nodes know it by.
    pub id: Nonce,
    pub witnesses: BTreeMap<NodeId, Witness>,
    pub posting: Posting,
    users: BTreeMap<(LogId, TaskId), User>,
}

/// A node that is a member for some writer of the lease.
#[derive(Debug)]
pub(crate) struct Witness {
    pub member: Member,
    /// Names the node's memory of the lease. A grant counts only for the epochs that were bound to that very one.
    pub incarnation: Option<Nonce>,
    /// How many of that memory's ended epochs have been noted.
    pub seen: u64,
    /// When the last renewal that it granted was sent.
    pub granted_at: Option<Instant>,
    /// When the last renewal that it answered was sent.
    pub answered_at: Instant,
    pub unanswered_since: Option<Instant>,
    pub ask_at: Instant,
    /// Its writers have been told that its grant has run out.
    pub is_lapsed: bool,
    user_count: usize,
}

/// The lease's document in the store.
#[derive(Debug, Default)]
pub(crate) struct Posting {
    /// The log of the last writer that has asked for it.
    pub home: Option<LogName>,
    /// Where it is, and when the last renewal that landed was sent.
    pub granted: Option<(Place, Instant)>,
    /// Why the last renewal has failed.
    pub setback: Option<Error>,
    pub is_releasing: bool,
    pub user_count: usize,
}

#[derive(Debug, Default)]
struct User {
    members: Vec<NodeId>,
    uses_store: bool,
    /// The lease no longer covers this epoch of the log, nor earlier ones.
    ended: Epoch,
}

impl Leases {
    pub fn take_search_turn(&mut self, now: Instant) -> bool {
        let is_free = now >= self.next_search_at;
        if is_free {
            self.next_search_at = now + SEARCH_INTERVAL;
        }
        is_free || now < self.free_search_until
    }

    pub fn note_search_success(&mut self, now: Instant) {
        self.free_search_until = now + 2 * SEARCH_INTERVAL;
    }

    pub fn join(&mut self, length: Duration, log: LogId, task: TaskId, rng: &mut Rng) {
        let lease = self.by_length.entry(length).or_insert_with(|| Lease {
            id: Nonce(rng.word()),
            witnesses: BTreeMap::new(),
            posting: Posting::default(),
            users: BTreeMap::new(),
        });
        lease.users.entry((log, task)).or_default();
    }

    pub fn leave(&mut self, length: Duration, log: LogId, task: TaskId) {
        if let Some(lease) = self.by_length.get_mut(&length) {
            lease.use_nodes(log, task, &[]);
            lease.leave_store(log, task);
            lease.users.remove(&(log, task));
        }
    }
}

impl Lease {
    pub fn tasks(&self) -> impl Iterator<Item = TaskId> {
        self.users.keys().map(|&(_, task)| task)
    }

    pub fn is_unused(&self) -> bool {
        self.users.is_empty()
    }

    /// Has the lease renewed at `members`, in place of this writer's last ones.
    pub fn use_nodes(&mut self, log: LogId, task: TaskId, members: &[Member]) {
        let Some(user) = self.users.get_mut(&(log, task)) else { return };
        for member in members {
            self.witnesses.entry(member.id).or_insert_with(|| Witness::new(member.clone())).user_count += 1;
        }
        for node in std::mem::replace(&mut user.members, members.iter().map(|member| member.id).collect()) {
            self.witnesses.entry(node).and_modify(|witness| witness.user_count -= 1);
        }
        self.witnesses.retain(|_, witness| witness.user_count > 0);
    }

    /// Has the lease renewed in the store. Returns whether this writer had not asked for that yet.
    pub fn use_store(&mut self, log: &LogRef, task: TaskId) -> bool {
        let user = self.users.get_mut(&(log.id, task));
        let is_new = user.is_some_and(|user| !std::mem::replace(&mut user.uses_store, true));
        if is_new {
            self.posting.user_count += 1;
            self.posting.home = Some(log.name.clone());
        }
        is_new
    }

    pub fn leave_store(&mut self, log: LogId, task: TaskId) {
        let has_used = self.users.get_mut(&(log, task)).is_some_and(|user| std::mem::take(&mut user.uses_store));
        self.posting.user_count -= usize::from(has_used);
    }

    /// Somebody is closing this epoch. Adds the writers that must hear of it to `woken`.
    pub fn end(&mut self, Stamp { log, epoch }: Stamp, woken: &mut Vec<TaskId>) {
        for (&(_, task), user) in self.users.range_mut((log, TaskId(0))..=(log, TaskId(u32::MAX))) {
            user.ended = user.ended.max(epoch);
            woken.push(task);
        }
    }

    pub fn covers(&self, stamp: Stamp, task: TaskId) -> bool {
        self.users.get(&(stamp.log, task)).is_some_and(|user| user.ended < stamp.epoch)
    }
}

impl Witness {
    fn new(member: Member) -> Witness {
        Witness {
            member,
            incarnation: None,
            seen: 0,
            granted_at: None,
            answered_at: Instant(0),
            unanswered_since: None,
            ask_at: Instant(0),
            is_lapsed: true,
            user_count: 0,
        }
    }
}
