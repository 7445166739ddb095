//! When tasks want to be stepped. A heap, because a tree would allocate as timers come and go.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::{Instant, TaskId};

/// An entry stays when its task sets another time or ends, so the owner checks each one that it takes.
#[derive(Debug, Default)]
pub(crate) struct Timers(BinaryHeap<Reverse<(Instant, TaskId)>>);

impl Timers {
    pub fn first(&self) -> Option<(Instant, TaskId)> {
        self.0.peek().map(|first| first.0)
    }

    pub fn pop(&mut self) {
        self.0.pop();
    }

    pub fn push(&mut self, at: Instant, task: TaskId) {
        self.0.push(Reverse((at, task)));
    }

    /// Drops the entries that no longer count: all if they are most, and otherwise those at the front.
    pub fn prune(&mut self, task_count: usize, counts: impl Fn(Instant, TaskId) -> bool) {
        if self.0.len() > 4 * task_count + 16 {
            self.0.retain(|&Reverse((at, task))| counts(at, task));
        }
        while self.first().is_some_and(|(at, task)| !counts(at, task)) {
            self.pop();
        }
    }
}
