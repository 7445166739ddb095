//! The one task of a client that renews its leases. Its traffic does not depend on how many logs they cover.

use std::collections::BTreeMap;
use std::time::Duration;

use super::poster::Poster;
use super::runs_out_at;
use crate::format::record::Stamp;
use crate::rules::Rule;
use crate::runtime::{Context, Lease, Reply, Task};
use crate::wire::{Body, Renewal, Renewed};
use crate::{Instant, NodeId};

/// However long the lease, its holder hears of a takeover within this time.
const RENEWAL_INTERVAL_MAX: Duration = Duration::from_secs(1);

fn renewal_interval(length: Duration) -> Duration {
    (length / 4).min(RENEWAL_INTERVAL_MAX)
}

#[derive(Debug, Default)]
pub(crate) struct Keeper {
    posters: BTreeMap<Duration, Poster>,
}

impl Task for Keeper {
    fn step(&mut self, cx: &mut Context<'_>) {
        let reply = cx.take_reply(Stamp::default()).filter(|reply| reply.is_genuine);
        let mut leases = std::mem::take(&mut cx.leases.by_length);
        leases.retain(|&length, lease| {
            match &reply {
                Some(Reply { node, body: Body::Renewed(renewed), .. }) if renewed.lease == lease.id => {
                    hear(cx, lease, length, *node, renewed);
                }
                Some(Reply { node, body: Body::Load(_), .. }) => {
                    lease.witnesses.entry(*node).and_modify(|witness| {
                        witness.unanswered_since = None;
                        witness.ask_at = cx.now;
                    });
                }
                _ => {}
            }
            renew(cx, lease, length);
            let is_posted = self.posters.entry(length).or_default().poll(cx, lease, length);
            is_posted || !lease.is_unused()
        });
        self.posters.retain(|length, _| leases.contains_key(length));
        cx.leases.by_length = leases;
    }
}

fn hear(cx: &mut Context<'_>, lease: &mut Lease, length: Duration, node: NodeId, renewed: &Renewed<'_>) {
    // The epochs that have ended are noted first, so that this grant does not count for them.
    renewed.ended().for_each(|stamp| lease.end(stamp, cx.woken));
    let sent_at = Instant(renewed.sent_at);
    let Some(witness) = lease.witnesses.get_mut(&node).filter(|it| (it.answered_at..=cx.now).contains(&sent_at)) else {
        return;
    };
    witness.answered_at = sent_at;
    witness.unanswered_since = None;
    let mut has_news = witness.incarnation != renewed.incarnation;
    if has_news {
        witness.incarnation = renewed.incarnation;
        witness.granted_at = None;
        witness.seen = 0;
    }
    witness.seen = witness.seen.max(renewed.seen);
    witness.ask_at = if renewed.has_more { cx.now } else { sent_at + renewal_interval(length) };
    if (renewed.incarnation.is_some() || !Rule::GrantNeedsBond.holds()) && !renewed.has_more {
        witness.granted_at = Some(if Rule::LeaseCountsFromSend.holds() { sent_at } else { cx.now });
        has_news |= std::mem::take(&mut witness.is_lapsed);
    }
    if has_news {
        cx.woken.extend(lease.tasks());
    }
}

fn renew(cx: &mut Context<'_>, lease: &mut Lease, length: Duration) {
    let mut has_news = false;
    for witness in lease.witnesses.values_mut() {
        if witness.granted_at.is_none_or(|at| cx.sleep_until(runs_out_at(at, length)).is_ready()) {
            has_news |= !std::mem::replace(&mut witness.is_lapsed, true);
        }
        if cx.sleep_until(witness.ask_at).is_pending() {
            continue;
        }
        // A client that is heard but hears nothing can commit nothing, so it must not seem alive to a standby.
        let is_deaf = cx.now.since(*witness.unanswered_since.get_or_insert(cx.now)) > length / 2;
        let renewal =
            Renewal { lease: lease.id, incarnation: witness.incarnation, seen: witness.seen, sent_at: cx.now.0 };
        cx.send(&witness.member, Stamp::default(), if is_deaf { Body::Ping } else { Body::Renew(renewal) });
        witness.ask_at = cx.now + renewal_interval(length) / 4;
        cx.wake_at(witness.ask_at);
    }
    if has_news {
        cx.woken.extend(lease.tasks());
    }
}
