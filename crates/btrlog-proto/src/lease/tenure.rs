//! One writer's share of its client's lease.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::task::Poll;
use std::time::Duration;

use super::runs_out_at;
use crate::format::keys::LogRef;
use crate::format::lease::Place;
use crate::format::manifest::{EpochKind, Manifest, Member};
use crate::format::record::Stamp;
use crate::limits::REPLICAS_MAX;
use crate::rules::Rule;
use crate::runtime::{Context, Lease, SEARCH_INTERVAL, unanswered};
use crate::wire::Body;
use crate::{Backoff, ErrorKind, Instant, LogId, NodeId, Nonce, Result};

const BIND_FIRST: Duration = Duration::from_millis(10);
const BIND_LONGEST: Duration = Duration::from_millis(500);

/// Until when a writer's lease is known to hold, for threads that must not wait for the client's lock.
#[derive(Clone, Debug, Default)]
pub struct Validity(Arc<AtomicU64>);

impl Validity {
    /// False may also mean that nobody has looked since the last renewal.
    #[inline]
    pub fn includes(&self, now: Instant) -> bool {
        now.0 < self.0.load(SeqCst)
    }

    pub fn left(&self, now: Instant) -> Duration {
        Instant(self.0.load(SeqCst)).since(now)
    }
}

/// What ties an epoch to the lease on one member.
#[derive(Debug)]
struct Bond {
    member: Member,
    incarnation: Option<Nonce>,
    ask_at: Instant,
    backoff: Backoff,
}

#[derive(Debug)]
enum Basis {
    /// Between epochs. A rival would ask the next one's members, who know nothing of earlier grants.
    Nothing,
    Nodes {
        stamp: Stamp,
        nonce: Nonce,
        write_quorum: usize,
        bonds: Vec<Bond>,
    },
    Store(Stamp, Option<Place>),
}

#[derive(Debug)]
pub(crate) struct Tenure {
    log: LogId,
    pub length: Duration,
    basis: Basis,
    pub validity: Validity,
    /// Whether the lease held when it was last polled.
    pub is_valid: bool,
    /// Every member was bound then.
    is_settled: bool,
    /// This step is for an acknowledgement that changes nothing here, which the commit path should not pay for.
    is_resting: bool,
}

impl Tenure {
    pub fn new(log: LogId, length: Duration) -> Tenure {
        let (basis, validity) = (Basis::Nothing, Validity::default());
        Tenure { log, length, basis, validity, is_valid: false, is_settled: false, is_resting: false }
    }

    fn lease<'a>(&self, cx: &'a mut Context<'_>) -> &'a mut Lease {
        cx.leases.by_length.get_mut(&self.length).expect("a writer joins the lease before it opens an epoch")
    }

    pub fn begin_epoch(&mut self, cx: &mut Context<'_>, log: &LogRef, manifest: &Manifest) {
        let (task, stamp) = (cx.task, Stamp { log: self.log, epoch: manifest.epoch });
        let lease = self.lease(cx);
        self.basis = match manifest.epoch_kind() {
            EpochKind::Quorum(open) => {
                lease.use_nodes(self.log, task, &open.members);
                lease.leave_store(self.log, task);
                let bond = |member: &Member| Bond {
                    member: member.clone(),
                    incarnation: None,
                    ask_at: Instant(0),
                    backoff: Backoff::default(),
                };
                let bonds = open.members.iter().map(bond).collect();
                Basis::Nodes { stamp, nonce: open.nonce, write_quorum: open.write_quorum, bonds }
            }
            _ => {
                lease.use_nodes(self.log, task, &[]);
                lease.use_store(log, task);
                Basis::Store(stamp, manifest.holder.as_ref().and_then(|holder| holder.place.clone()))
            }
        };
        self.is_settled = false;
        cx.wake_keeper();
    }

    /// The renewals go on, so that no standby takes the writer for dead while it opens the next epoch.
    pub fn leave_epoch(&mut self) {
        if Rule::LeaseEndsWithEpoch.holds() {
            self.basis = Basis::Nothing;
            self.validity.0.store(0, SeqCst);
        }
        self.is_valid = false;
    }

    /// Ends the renewals. Ready once the lease's document has been given back, if this was its last writer.
    pub fn poll_end(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let task = cx.task;
        let Some(lease) = cx.leases.by_length.get_mut(&self.length) else { return Poll::Ready(()) };
        lease.leave_store(self.log, task);
        let posting = &lease.posting;
        if posting.is_releasing || posting.user_count == 0 && posting.granted.is_some() {
            cx.wake_keeper();
            // The keeper tells of the end, but not of a new writer that keeps the document in use.
            cx.wake_at(cx.now + BIND_FIRST);
            return Poll::Pending;
        }
        Poll::Ready(())
    }

    /// Works out whether the lease holds now, and publishes until when.
    pub fn refresh(&self, cx: &Context<'_>) -> bool {
        let granted_at = cx.leases.by_length.get(&self.length).and_then(|lease| match &self.basis {
            Basis::Nodes { stamp, write_quorum, bonds, .. } if lease.covers(*stamp, cx.task) => {
                let mut grants = [None; REPLICAS_MAX];
                grants.iter_mut().zip(bonds).for_each(|(grant, bond)| *grant = bond.granted_at(lease));
                grants.sort_unstable_by(|a, b| b.cmp(a));
                grants[if Rule::LeaseNeedsQuorum.holds() { write_quorum - 1 } else { 0 }]
            }
            Basis::Store(stamp, place) if lease.covers(*stamp, cx.task) => {
                lease.posting.granted.as_ref().filter(|(own, _)| Some(own) == place.as_ref()).map(|(_, at)| *at)
            }
            _ => None,
        });
        let until = granted_at.map_or(Instant(0), |at| runs_out_at(at, self.length));
        self.validity.0.store(until.0, SeqCst);
        cx.now < until
    }

    /// Begins a step, and takes its reply if that is about the lease. Returns whether the lease holds.
    #[inline]
    pub fn hear(&mut self, cx: &mut Context<'_>) -> bool {
        self.is_resting = self.is_settled && cx.reply_is(|body| matches!(body, Body::Ack { .. }));
        if !self.is_resting {
            if let Basis::Nodes { stamp, bonds, .. } = &mut self.basis {
                hear_bound(cx, self.length, *stamp, bonds);
            }
            let is_valid = self.refresh(cx);
            if std::mem::replace(&mut self.is_valid, is_valid) != is_valid {
                cx.notify();
            }
        }
        self.is_valid
    }

    /// Ends a step, and binds the epoch on the members that have joined it. Returns false if somebody is ending the epoch.
    pub fn poll(&mut self, cx: &mut Context<'_>, has_joined: impl Fn(NodeId) -> bool) -> bool {
        if self.is_resting {
            return true;
        }
        let task = cx.task;
        match &mut self.basis {
            Basis::Nothing => true,
            Basis::Nodes { stamp, nonce, bonds, .. } => {
                let (stamp, nonce) = (*stamp, *nonce);
                self.is_settled = true;
                for bond in bonds {
                    self.is_settled &= bond.poll(cx, self.length, (stamp, nonce), has_joined(bond.member.id));
                }
                self.lease(cx).covers(stamp, task)
            }
            Basis::Store(stamp, place) => {
                let lease = &cx.leases.by_length[&self.length];
                lease.covers(*stamp, task) && lease.posting.granted.as_ref().map(|(own, _)| own) == place.as_ref()
            }
        }
    }
}

fn hear_bound(cx: &mut Context<'_>, length: Duration, stamp: Stamp, bonds: &mut [Bond]) {
    if cx.reply_is(|body| matches!(body, Body::Bound(_)))
        && let Some(reply) = cx.take_reply(stamp).filter(|reply| reply.is_genuine)
        && let Body::Bound(incarnation) = reply.body
        && let Some(bond) = bonds.iter_mut().find(|bond| bond.member.id == reply.node)
    {
        bond.incarnation = Some(incarnation);
        let witness = cx.leases.by_length.get_mut(&length).and_then(|lease| lease.witnesses.get_mut(&reply.node));
        if let Some(witness) = witness.filter(|witness| witness.incarnation != bond.incarnation) {
            witness.ask_at = cx.now;
            cx.wake_keeper();
        }
    }
}

impl Bond {
    /// A node that has restarted has forgotten which epochs it was to report, so its grants count only after a new bond.
    fn is_current(&self, lease: &Lease) -> bool {
        let known = lease.witnesses[&self.member.id].incarnation;
        self.incarnation.is_some() && (self.incarnation == known || !Rule::GrantNeedsBond.holds())
    }

    fn granted_at(&self, lease: &Lease) -> Option<Instant> {
        lease.witnesses.get(&self.member.id).filter(|_| self.is_current(lease))?.granted_at
    }

    /// Returns whether it is bound.
    fn poll(&mut self, cx: &mut Context<'_>, length: Duration, epoch: (Stamp, Nonce), has_joined: bool) -> bool {
        let lease = &cx.leases.by_length[&length];
        let (id, is_bound, witness) = (lease.id, self.is_current(lease), &lease.witnesses[&self.member.id]);
        // The keeper tells of a node that answers again, so its writers need not all keep asking it.
        let is_down = witness.unanswered_since.is_some_and(|since| cx.now.since(since) > length);
        if witness.is_lapsed {
            cx.wake_at(cx.now + SEARCH_INTERVAL);
        }
        if is_bound {
            self.backoff.reset();
        } else if has_joined && cx.sleep_until(self.ask_at).is_ready() {
            if !is_down {
                cx.send(&self.member, epoch.0, Body::Bind { nonce: epoch.1, lease: id });
            }
            self.ask_at = cx.now + self.backoff.next(BIND_FIRST, BIND_LONGEST.min(length / 4), cx.rng);
            cx.wake_at(self.ask_at);
        }
        is_bound
    }
}

/// Where the lease of this length is renewed in the store, once it is. The writer has been waiting from `since` on.
pub(crate) fn poll_place(cx: &mut Context<'_>, length: Duration, log: &LogRef, since: Instant) -> Poll<Result<Place>> {
    let lease = cx.leases.by_length.get_mut(&length).expect("a writer joins the lease before it opens an epoch");
    let is_new = lease.use_store(log, cx.task);
    let (granted, setback) = (lease.posting.granted.clone(), lease.posting.setback.clone());
    if is_new {
        cx.wake_keeper();
    }
    let is_final = setback.as_ref().is_some_and(|error| error.kind != ErrorKind::Unavailable) && !is_new;
    match granted {
        Some((place, _)) => Poll::Ready(Ok(place)),
        None if is_final || cx.sleep_for_timeout(since).is_ready() => {
            Poll::Ready(Err(setback.unwrap_or_else(|| unanswered(None)).within("its lease cannot be written")))
        }
        None => Poll::Pending,
    }
}
