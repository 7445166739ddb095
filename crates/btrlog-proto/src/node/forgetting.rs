//! Forgetting closed and deleted logs, once they take too much room.
//!
//! The fence of a forgotten log is the manifest, which a node reads before it joins an epoch. Two things could undo that:
//!
//! - A store that is put back shows the epoch open again, and the node would vote that its records never existed. So
//!   the node first raises a count, in the registry and on its disk, and joins nothing by a store that counts less.
//!   Then it reads the manifest again, since the store may have gone back before that.
//! - A log that has changed threads leaves an old state in the region that it came from, which a restart would take for
//!   its latest. So every other thread erases the log first.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use super::archiver::Archiver;
use super::replicas::Replicas;
use super::siblings::Siblings;
use super::storage::Stored;
use crate::format::keys::LogRef;
use crate::journal::Mark;
use crate::rules::Rule;
use crate::runtime::{Handle, Operation};
use crate::tidy::{Closed, FindSettled};
use crate::{Epoch, Instant, LogId, TaskId};

/// Bounds the pause of a round, and what it adds to each region.
const LOGS_MAX: usize = 1 << 14;
/// How long a log that the store cannot answer for is left alone.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Debug)]
enum Step {
    /// Waits until the count has reached this. A rise that was under way may have begun before the logs were closed, so
    /// it takes two.
    Count(u64),
    Look(Handle<Operation<FindSettled>>),
    /// Waits until this many other threads have erased the logs.
    Erase(usize),
}

#[derive(Debug, Default)]
pub(super) struct Forgetting {
    /// The logs of this round, with the epoch in which each was chosen. They stay on this thread until the round is
    /// over.
    logs: BTreeMap<LogId, Epoch>,
    step: Option<Step>,
    passed_over: BTreeSet<LogId>,
    retry_at: Instant,
    /// What other threads have asked this one to erase, one batch each, with the mark at which that is durable.
    erasures: VecDeque<(usize, Vec<LogId>, Option<Mark>)>,
}

impl Forgetting {
    pub fn has(&self, log: LogId) -> bool {
        self.logs.contains_key(&log)
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.step.is_some() || !self.erasures.is_empty()
    }

    pub fn add_erasure(&mut self, owner: usize, logs: Vec<LogId>) {
        self.erasures.push_back((owner, logs, None));
    }

    pub fn handle_erased(&mut self) {
        if let Some(Step::Erase(awaited)) = &mut self.step {
            *awaited -= 1;
        }
    }

    pub fn wants_count_raised(&self, replicas: &Replicas) -> bool {
        matches!(self.step, Some(Step::Count(count)) if replicas.policy.forgettings < count)
    }

    pub fn is_due(replicas: &Replicas) -> bool {
        let space = &replicas.storage.space;
        space.closed_size > if replicas.settings.is_forgetful { 0 } else { space.capacity.states_max() / 8 }
    }

    fn can_forget(replicas: &Replicas, archiver: &Archiver, stored: &Stored) -> bool {
        let state = &stored.replica.state;
        state.closed
            && replicas.storage.space.is_durable(stored.state_mark)
            && !archiver.is_working_on(replicas, state.log)
    }

    pub fn review(&mut self, replicas: &Replicas, archiver: &mut Archiver, now: Instant) {
        match self.step {
            None if Forgetting::is_due(replicas) => self.choose_logs(replicas, archiver, now),
            Some(Step::Count(count)) if replicas.policy.forgettings >= count => {
                let states = self.logs.keys().filter_map(|log| Some(&replicas.storage.logs.get(log)?.replica.state));
                let closed = states.map(|state| {
                    let log = LogRef { name: state.assignment.name.clone(), id: state.log };
                    let open = &state.assignment.open;
                    Closed { log, epoch: open.epoch, nonce: open.nonce, commit: state.commit }
                });
                self.step = Some(Step::Look(archiver.client.run(now, FindSettled::new(closed.collect()))));
            }
            _ => {}
        }
    }

    fn choose_logs(&mut self, replicas: &Replicas, archiver: &Archiver, now: Instant) {
        if now >= self.retry_at {
            self.passed_over.clear();
            self.retry_at = now + RETRY_INTERVAL;
        }
        let states = replicas
            .storage
            .logs
            .values()
            .filter(|it| Forgetting::can_forget(replicas, archiver, it))
            .map(|it| it.replica.state.stamp());
        let states = states.filter(|stamp| !self.passed_over.contains(&stamp.log));
        let logs: BTreeMap<_, _> = states.take(LOGS_MAX).map(|stamp| (stamp.log, stamp.epoch)).collect();
        self.step = (!logs.is_empty()).then_some(Step::Count(replicas.policy.forgettings + 2));
        self.logs = logs;
    }

    /// Returns whether `task` was this round's look at the manifests.
    pub fn finish_look(&mut self, archiver: &mut Archiver, siblings: &mut Siblings, task: TaskId) -> bool {
        let Some(Step::Look(handle)) = &self.step else { return false };
        let Some(settled) = archiver.client.result(handle).filter(|_| handle.id() == task) else { return false };
        archiver.client.remove(task);
        let settled = settled.unwrap_or_default();
        let mut chosen = std::mem::take(&mut self.logs);
        self.logs = settled.iter().filter_map(|log| chosen.remove_entry(log)).collect();
        self.passed_over.extend(chosen.into_keys());
        self.step = (!settled.is_empty()).then(|| Step::Erase(siblings.ask_for_erasure(&settled)));
        true
    }

    pub fn advance(&mut self, replicas: &mut Replicas, archiver: &Archiver, siblings: &mut Siblings) {
        while let Some((owner, logs, mark)) = self.erasures.front_mut() {
            if mark.is_none() && (!Rule::ForgettingErasesCopies.holds() || replicas.storage.space.erase(logs)) {
                *mark = Some(replicas.storage.space.mark());
            }
            if !mark.is_some_and(|mark| replicas.storage.space.is_durable(mark)) {
                break;
            }
            siblings.confirm_erasure(*owner);
            self.erasures.pop_front();
        }

        if matches!(self.step, Some(Step::Erase(0))) {
            self.forget(replicas, archiver, siblings);
        }
    }

    fn forget(&mut self, replicas: &mut Replicas, archiver: &Archiver, siblings: &mut Siblings) {
        let is_unchanged = |&(log, epoch): &(&LogId, &Epoch)| {
            replicas.storage.logs.get(log).is_some_and(|stored| {
                stored.replica.epoch() == *epoch && Forgetting::can_forget(replicas, archiver, stored)
            })
        };
        let logs: Vec<_> = self.logs.iter().filter(is_unchanged).map(|(&log, _)| log).collect();
        if !replicas.storage.space.erase(&logs) {
            return;
        }
        for stored in logs.iter().filter_map(|log| replicas.storage.logs.swap_remove(log)) {
            replicas.storage.space.discharge(&stored);
            replicas.counters.forgotten_logs += 1;
        }
        siblings.announce_forgotten(logs);
        self.logs.clear();
        self.step = None;
    }
}
