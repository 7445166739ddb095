//! Saying why nothing commits.

use super::{Feed, Replication};
use crate::audit::outdated;
use crate::epoch::Tail;
use crate::format::quota::Limit;
use crate::net::{REJECTION_PATIENCE, denied};
use crate::runtime::Context;
use crate::{Error, ErrorKind};

impl Replication {
    /// Whether so many members are of this kind that the others make no quorum.
    fn are_too_many(&self, is_one: impl Fn(&Feed) -> bool) -> bool {
        self.feeds.iter().filter(|feed| is_one(feed)).count() >= self.assignment.open.read_quorum()
    }

    /// A refusal that only somebody's action will end.
    pub fn obstacle(&self, cx: &Context<'_>) -> Option<Error> {
        let rejection = |feed: &Feed| cx.contacts.rejection(cx.now, feed.member.id, REJECTION_PATIENCE);
        let limit = |feed: &Feed| feed.throttle.limit(cx.now).filter(|limit| limit.is_on_logs());
        if self.are_too_many(|feed| feed.throttle.is_denied) {
            Some(denied())
        } else if self.are_too_many(|feed| feed.is_foreign) {
            Some(outdated(
                "its nodes do not find this epoch in their store, so they serve another store, or this one has gone back",
            ))
        } else if self.are_too_many(|feed| limit(feed).is_some()) {
            self.feeds.iter().find_map(limit).map(Limit::error)
        } else {
            self.feeds.iter().find_map(rejection).filter(|_| self.are_too_many(|feed| rejection(feed).is_some()))
        }
    }

    /// Why the oldest uncommitted batch, or the epoch itself, has no quorum.
    pub fn explain(&self, cx: &Context<'_>, tail: &Tail) -> Error {
        let lacks_batch = |feed: &Feed| {
            tail.last_batch_end(tail.commit, feed.acked.first_missing(tail.commit + 1) - 1) == tail.commit
        };
        let missing =
            self.feeds.iter().filter(|feed| if tail.has_pending() { lacks_batch(feed) } else { !feed.is_open });
        if let Some(limit) = missing.clone().find_map(|feed| feed.throttle.limit(cx.now)) {
            return limit.error();
        }
        let state = |feed: &Feed| match feed.busy_backoff.tries() > 0 && !cx.contacts.is_down(cx.now, feed.member.id) {
            true => format!("{} is full (is the store down?)", cx.contacts.address(&feed.member)),
            false if feed.is_foreign => format!("{} serves another store", cx.contacts.address(&feed.member)),
            false if !feed.is_open && !cx.contacts.is_down(cx.now, feed.member.id) => {
                format!("{} has not joined the epoch (does it reach the store?)", cx.contacts.address(&feed.member))
            }
            false => cx.contacts.describe_silence(cx.now, &feed.member),
        };
        let states = missing.map(state).collect::<Vec<_>>().join(" and ");
        let quorum = self.assignment.open.write_quorum;
        let count = self.feeds.len();
        ErrorKind::Unavailable
            .because(format!("a quorum is {quorum} of {count} nodes, but {states}; see `btrlog status`"))
    }
}
