//! On what terms a writer asks for its log.

use std::time::Duration;

use crate::Epoch;
use crate::format::lease::Holder;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    /// Opening fails if the log has an owner.
    Free,
    /// Any owner is fenced.
    Now,
    /// It waits until the log has no owner, or one whose lease has run out.
    Vacant,
}

#[derive(Clone, Debug)]
pub struct Claim {
    pub when: When,
    /// Opening fails if the log has seen a higher term.
    pub term: u64,
    /// Opening fails unless this is the log's last epoch.
    pub epoch: Option<Epoch>,
    pub holder: Option<Holder>,
}

impl Claim {
    pub fn new(when: When) -> Claim {
        Claim { when, term: 0, epoch: None, holder: None }
    }

    pub(super) fn lease(&self) -> Option<Duration> {
        self.holder.as_ref().and_then(Holder::lease)
    }
}
