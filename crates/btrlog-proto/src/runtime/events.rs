//! What goes on in the background that no call reports, and that an operator should hear of.

use std::collections::VecDeque;

use crate::format::manifest::Member;
use crate::format::name::LogName;
use crate::{Epoch, Error};

/// The oldest gives way, for a driver that does not take them.
const EVENTS_MAX: usize = 64;

#[derive(Clone, Debug)]
pub enum Event {
    /// No record is in danger, but the store keeps objects that it need not.
    HousekeepingFailed { log: LogName, error: Error },
    /// A standby has failed to become the writer, and goes on waiting.
    TakeoverFailed { log: LogName, error: Error },
    /// A writer has lost its quorum, and goes on in mode `bucket`.
    FellBack { log: LogName, epoch: Epoch },
    /// A writer goes on with other nodes than in its last epoch. With none, its mode has been set to `bucket`.
    MembersChanged { log: LogName, epoch: Epoch, members: Vec<Member> },
}

#[derive(Debug, Default)]
pub(crate) struct Events(VecDeque<Event>);

impl Events {
    pub fn push(&mut self, event: Event) {
        if self.0.len() >= EVENTS_MAX {
            self.0.pop_front();
        }
        self.0.push_back(event);
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Event> {
        self.0.pop_front()
    }
}
