//! What a member has said about this writer's key and its tenant's quota, and how far the writer may run ahead since.

use std::time::Duration;

use crate::format::quota::Limit;
use crate::{Error, ErrorKind, Instant, Lsn};

/// A member is asked again by then, in case the limit has been raised.
const WAIT_MAX: Duration = Duration::from_secs(1);
/// A writer that is still refused hears so again well within this time.
const MEMORY: Duration = Duration::from_secs(3);
/// Beyond this, the window is the only bound.
const STRIDE_MAX: u64 = 1 << 20;

#[derive(Debug, Default)]
pub(super) struct Throttle {
    pub is_denied: bool,
    limit: Option<(Limit, Instant)>,
    /// How many records may go at once, and the first that may not. A refused record has been sent for nothing, so
    /// the writer starts again with one and doubles that with each acknowledgement.
    pace: Option<(u64, Lsn)>,
}

impl Throttle {
    /// Returns how long to pause at least.
    pub fn hear_limit(&mut self, now: Instant, limit: Limit, cursor: Lsn, wait: Duration) -> Duration {
        self.limit = Some((limit, now));
        self.pace = Some((1, cursor + 1));
        wait.min(WAIT_MAX)
    }

    /// Returns whether more may be sent now.
    #[inline]
    pub fn hear_ack(&mut self, cursor: Lsn) -> bool {
        self.is_denied = false;
        self.limit.take_if(|(limit, _)| limit.is_on_logs());
        let Some((stride, _)) = self.pace else { return false };
        self.pace = (stride < STRIDE_MAX).then_some((2 * stride, cursor + 2 * stride));
        true
    }

    /// The log waits for `head`, so nothing may hold that back.
    pub fn release(&mut self, head: Lsn) {
        self.pace.iter_mut().for_each(|(_, end)| *end = (head + 1).max(*end));
    }

    pub fn end(&self) -> Lsn {
        self.pace.map_or(Lsn::MAX, |(_, end)| end)
    }

    pub fn limit(&self, now: Instant) -> Option<Limit> {
        self.limit.filter(|&(_, at)| now.since(at) < MEMORY).map(|(limit, _)| limit)
    }
}

impl Limit {
    pub(crate) fn error(self) -> Error {
        let problem = match self {
            Limit::History => {
                return ErrorKind::OverLimit.because(
                    "the nodes are short of room for logs, and its tenant has its share of that: close some logs, or add nodes",
                );
            }
            Limit::Logs => "has as many logs on the nodes as it may: close or delete one",
            Limit::Rate => "is over its limit on the rate of appends: write less",
            Limit::Unarchived => "has as many unarchived bytes as it may: check that the nodes reach the store",
        };
        ErrorKind::OverLimit.because(format!("its tenant {problem}, or raise the limit with `btrlog limit set`"))
    }
}
