//! A bounded number of background operations of one kind, and a fair queue for the rest.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::client::Client;
use crate::format::name::Prefix;
use crate::format::record::Stamp;
use crate::node::storage::Stored;
use crate::runtime::{Handle, Machine, Operation};
use crate::{Instant, LogId, Result, TaskId};

/// A tenant with a quota gets at most one slot in this many.
const TENANT_SHARE: usize = 4;

/// `None` for the logs that have no tenant.
type Group = Option<Prefix>;

#[derive(Debug)]
pub(super) struct Jobs<M: Machine> {
    running: BTreeMap<TaskId, (Stamp, Group, Handle<Operation<M>>)>,
    running_max: usize,
    /// They hold each log once, so they are no longer than the node has logs.
    queues: BTreeMap<Group, VecDeque<(Instant, LogId)>>,
    queued: BTreeSet<LogId>,
}

impl<M: Machine> Jobs<M> {
    pub fn new(running_max: usize) -> Self {
        Jobs { running: BTreeMap::new(), running_max, queues: BTreeMap::new(), queued: BTreeSet::new() }
    }

    /// How many the group has running, if it may start another.
    fn standing(&self, group: &Group) -> Option<usize> {
        let count = self.running.values().filter(|(_, other, _)| other == group).count();
        let has_room = group.is_none() || count < self.running_max.div_ceil(TENANT_SHARE);
        (has_room && self.running.len() < self.running_max).then_some(count)
    }

    /// Starts a job, or queues its log for [`next_queued`](Self::next_queued). Returns whether it started.
    pub fn start(&mut self, now: Instant, client: &mut Client, stored: &Stored, machine: impl FnOnce() -> M) -> bool {
        let stamp = stored.replica.state.stamp();
        let group = stored.tenant().map(|tenant| tenant.prefix.clone());
        let has_room = self.standing(&group).is_some();
        if has_room {
            let handle = client.run(now, machine());
            self.running.insert(handle.id(), (stamp, group, handle));
        } else if self.queued.insert(stamp.log) {
            self.queues.entry(group).or_default().push_back((now, stamp.log));
        }
        has_room
    }

    pub fn take_result(&mut self, client: &mut Client, task: TaskId) -> Option<(Stamp, Result<M::Output>)> {
        let result = client.result(&self.running.get(&task)?.2)?;
        client.remove(task);
        self.running.remove(&task).map(|(stamp, ..)| (stamp, result))
    }

    pub fn is_running(&self, log: LogId) -> bool {
        self.running.values().any(|(stamp, ..)| stamp.log == log)
    }

    pub fn is_queued(&self, log: LogId) -> bool {
        self.queued.contains(&log)
    }

    pub fn cancel(&mut self, client: &mut Client, stamp: Stamp) {
        self.running.retain(|&task, (running, ..)| {
            if *running == stamp {
                client.remove(task);
            }
            *running != stamp
        });
    }

    /// A log whose job can start now, if it is still wanted. The group with the fewest running goes first, and
    /// then the one that has waited longest.
    pub fn next_queued(&mut self) -> Option<LogId> {
        if self.running.len() >= self.running_max {
            return None;
        }
        let waiting =
            self.queues.iter().filter_map(|(group, queue)| Some((self.standing(group)?, queue.front()?, group)));
        let group = waiting.min()?.2.clone();
        let queue = self.queues.get_mut(&group)?;
        let (_, log) = queue.pop_front()?;
        if queue.is_empty() {
            self.queues.remove(&group);
        }
        self.queued.remove(&log);
        Some(log)
    }
}
