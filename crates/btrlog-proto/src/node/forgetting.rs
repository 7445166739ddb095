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

use super::Worker;
use super::storage::Stored;
use crate::archive::{Closed, FindSettled};
use crate::client::{Handle, Operation, TaskId};
use crate::format::keys::LogRef;
use crate::journal::Mark;
use crate::rules::Rule;
use crate::{Epoch, Instant, LogId};

/// Bounds the pause of a round, and what it adds to each region.
const LOGS_MAX: usize = 1 << 14;
/// How long a log that the store cannot answer for is left alone.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Debug)]
enum Step {
    /// Until the count has reached this. A rise that was under way may have begun before the logs were closed, so it
    /// takes two.
    Count(u64),
    Look(Handle<Operation<FindSettled>>),
    /// Until this many other threads have erased them.
    Erase(usize),
}

#[derive(Debug, Default)]
pub(super) struct Forgetting {
    /// With the epoch in which each was chosen. They stay on this thread until the round is over.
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
}

impl Worker {
    /// Whether the driver should raise the node's count of forgettings: in the registry, then on the disk, and then in
    /// the policy.
    pub fn wants_count_raised(&self) -> bool {
        matches!(self.forgetting.step, Some(Step::Count(count)) if self.policy.forgettings < count)
    }

    pub(super) fn should_forget(&self) -> bool {
        let space = &self.storage.space;
        space.closed_size > if self.settings.is_forgetful { 0 } else { space.capacity.states_max() / 8 }
    }

    fn can_forget(&self, stored: &Stored) -> bool {
        let state = &stored.replica.state;
        state.closed
            && self.storage.space.is_durable(stored.state_mark)
            && !self.archivist.is_working_on(state.log)
            && !self.lookups.has(state.log)
    }

    pub(super) fn review_forgetting(&mut self, now: Instant) {
        match self.forgetting.step {
            None if self.should_forget() => self.choose_logs(now),
            Some(Step::Count(count)) if self.policy.forgettings >= count => {
                let states =
                    self.forgetting.logs.keys().filter_map(|log| Some(&self.storage.logs.get(log)?.replica.state));
                let closed = states.map(|state| {
                    let (log, open) =
                        (LogRef { name: state.assignment.name.clone(), id: state.log }, &state.assignment.open);
                    Closed { log, epoch: open.epoch, nonce: open.nonce, commit: state.commit }
                });
                self.forgetting.step = Some(Step::Look(self.client.run(now, FindSettled::new(closed.collect()))));
            }
            _ => {}
        }
    }

    fn choose_logs(&mut self, now: Instant) {
        if now >= self.forgetting.retry_at {
            self.forgetting.passed_over.clear();
            self.forgetting.retry_at = now + RETRY_INTERVAL;
        }
        let states = self.storage.logs.values().filter(|it| self.can_forget(it)).map(|it| it.replica.state.stamp());
        let states = states.filter(|stamp| !self.forgetting.passed_over.contains(&stamp.log));
        let logs: BTreeMap<_, _> = states.take(LOGS_MAX).map(|stamp| (stamp.log, stamp.epoch)).collect();
        self.forgetting.step = (!logs.is_empty()).then_some(Step::Count(self.policy.forgettings + 2));
        self.forgetting.logs = logs;
    }

    /// Returns whether `task` was this round's look at the manifests.
    pub(super) fn finish_forgetting_look(&mut self, task: TaskId) -> bool {
        let Some(Step::Look(handle)) = &self.forgetting.step else { return false };
        let Some(settled) = self.client.result(handle).filter(|_| handle.id() == task) else { return false };
        self.client.remove(task);
        let (settled, mut chosen) = (settled.unwrap_or_default(), std::mem::take(&mut self.forgetting.logs));
        self.forgetting.logs = settled.iter().filter_map(|log| chosen.remove_entry(log)).collect();
        self.forgetting.passed_over.extend(chosen.into_keys());
        self.forgetting.step = (!settled.is_empty()).then(|| Step::Erase(self.crew.ask_for_erasure(&settled)));
        true
    }

    pub(super) fn advance_forgetting(&mut self) {
        while let Some((owner, logs, mark)) = self.forgetting.erasures.front_mut() {
            if mark.is_none() && (!Rule::ForgettingErasesCopies.holds() || self.storage.space.erase(logs)) {
                *mark = Some(self.storage.space.mark());
            }
            if !mark.is_some_and(|mark| self.storage.space.is_durable(mark)) {
                break;
            }
            self.crew.confirm_erasure(*owner);
            self.forgetting.erasures.pop_front();
        }

        if matches!(self.forgetting.step, Some(Step::Erase(0))) {
            self.forget();
        }
    }

    fn forget(&mut self) {
        let is_unchanged = |&(log, epoch): &(&LogId, &Epoch)| {
            self.storage.logs.get(log).is_some_and(|stored| stored.replica.epoch() == *epoch && self.can_forget(stored))
        };
        let logs: Vec<_> = self.forgetting.logs.iter().filter(is_unchanged).map(|(&log, _)| log).collect();
        if !self.storage.space.erase(&logs) {
            return;
        }
        for stored in logs.iter().filter_map(|log| self.storage.logs.swap_remove(log)) {
            self.storage.space.discharge(&stored);
            self.counters.forgotten_logs += 1;
        }
        self.crew.announce_forgotten(logs);
        self.forgetting.logs.clear();
        self.forgetting.step = None;
    }
}
