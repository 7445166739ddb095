//! A node as the witness of leases. It keeps them in memory only, and counts each epoch as just heard of at its start.
//!
//! A client renews once for all its logs, whichever threads have them, so the threads share this table. A renewal and a
//! seal take the same lock: either the seal's answer shows that renewal, or the renewal's answer shows that seal.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use crate::format::record::Stamp;
use crate::rules::Rule;
use crate::wire::{Renewal, Renewed};
use crate::{Instant, Map, Nonce};

/// With more ended epochs than these that its client has not noted, it has to bind the others anew.
const ENDED_MAX: usize = 4096;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A lease is here only while some open epoch is bound to it, which bounds their number.
#[derive(Debug, Default)]
pub(super) struct Leases(Mutex<Map<Nonce, Weak<Lease>>>);

#[derive(Debug)]
struct Lease {
    id: Nonce,
    table: Arc<Leases>,
    memory: Mutex<Memory>,
}

#[derive(Debug)]
struct Memory {
    incarnation: Nonce,
    renewed_at: Instant,
    /// How many epochs have ended before the first of `ended`.
    noted: u64,
    ended: VecDeque<Stamp>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut table = lock(&self.table.0);
        // Another thread may have put a new one in its place.
        if table.get(&self.id).is_some_and(|lease| lease.strong_count() == 0) {
            table.swap_remove(&self.id);
        }
    }
}

impl Leases {
    /// `now` must have been read after the request came. The answer's list of epochs is written to `ended`.
    pub fn renew<'a>(&self, now: Instant, renewal: Renewal, ended: &'a mut Vec<u8>) -> Renewed<'a> {
        let Renewal { lease: id, sent_at, .. } = renewal;
        let lease = lock(&self.0).get(&id).and_then(Weak::upgrade);
        let Some(lease) = lease else {
            return Renewed { lease: id, incarnation: None, sent_at, seen: 0, has_more: false, ended: &[] };
        };
        let mut memory = lock(&lease.memory);
        memory.renewed_at = memory.renewed_at.max(now);
        if renewal.incarnation == Some(memory.incarnation) {
            let count = renewal.seen.saturating_sub(memory.noted).min(memory.ended.len() as u64);
            memory.ended.drain(..count as usize);
            memory.noted += count;
        }
        let count = memory.ended.len().min(Renewed::ENDED_MAX);
        ended.clear();
        memory.ended.iter().take(count).for_each(|&stamp| Renewed::put_ended(ended, stamp));
        let (seen, has_more) = (memory.noted + count as u64, count < memory.ended.len());
        Renewed { lease: id, incarnation: Some(memory.incarnation), sent_at, seen, has_more, ended }
    }
}

/// What ties one open epoch to its writer's lease. Dropping it ends that.
#[derive(Debug)]
pub(super) struct Bond {
    /// No renewal that counts for the epoch is later than this, but for those that `lease` knows of.
    heard_at: Instant,
    lease: Option<(Arc<Lease>, Stamp)>,
    has_ended: bool,
}

impl Bond {
    /// Before a restart, the node may have granted a renewal up to its last moment.
    pub fn new(now: Instant, is_replayed: bool) -> Bond {
        let heard_at = if is_replayed && !Rule::RestartedNodeWaits.holds() { Instant(0) } else { now };
        Bond { heard_at, lease: None, has_ended: false }
    }

    /// Returns the lease's incarnation, which is `fresh` if the node did not know the lease.
    pub fn bind(&mut self, leases: &Arc<Leases>, id: Nonce, stamp: Stamp, fresh: Nonce) -> Nonce {
        self.heard_at = self.heard_at();
        let lease = {
            let mut table = lock(&leases.0);
            table.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| {
                let memory = Memory { incarnation: fresh, renewed_at: Instant(0), noted: 0, ended: VecDeque::new() };
                let lease = Arc::new(Lease { id, table: leases.clone(), memory: Mutex::new(memory) });
                table.insert(id, Arc::downgrade(&lease));
                lease
            })
        };
        let incarnation = lock(&lease.memory).incarnation;
        self.lease = Some((lease, stamp));
        incarnation
    }

    /// When the writer's client last gave a sign of life.
    pub fn heard_at(&self) -> Instant {
        self.lease.as_ref().map_or(self.heard_at, |(lease, _)| self.heard_at.max(lock(&lease.memory).renewed_at))
    }

    /// A writer that lives may leave this long between two renewals, if a few datagrams are lost.
    pub fn gap_max(&self) -> Duration {
        if self.lease.is_some() { Duration::from_secs(3) } else { Duration::ZERO }
    }

    /// For a seal's answer, only renewals before the seal count. For any other, a writer that lives is not silent.
    pub fn silence(&self, now: Instant, is_final: bool) -> Duration {
        now.since(if is_final && self.has_ended { self.heard_at } else { self.heard_at() })
    }

    /// No later renewal counts for the epoch.
    pub fn end(&mut self) {
        let Some((lease, stamp)) = self.lease.as_ref().filter(|_| !self.has_ended) else { return };
        self.has_ended = true;
        let mut memory = lock(&lease.memory);
        self.heard_at = self.heard_at.max(memory.renewed_at);
        if memory.ended.len() >= ENDED_MAX {
            memory.incarnation = Nonce(memory.incarnation.0.wrapping_add(1).max(1));
            memory.ended.clear();
        }
        memory.ended.extend(Rule::SealEndsLease.holds().then_some(*stamp));
    }
}

impl Drop for Bond {
    fn drop(&mut self) {
        self.end();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Epoch, LogId};

    const LEASE: Nonce = Nonce(7);

    fn stamp(log: u64) -> Stamp {
        Stamp { log: LogId(log), epoch: Epoch(1) }
    }

    fn bound(leases: &Arc<Leases>, log: u64) -> Bond {
        let mut bond = Bond::new(Instant(0), false);
        assert_eq!(bond.bind(leases, LEASE, stamp(log), Nonce(log)), Nonce(1));
        bond
    }

    /// The incarnation, the count to send next, whether there is more, and the logs that have ended.
    fn renew(leases: &Leases, now: u64, incarnation: u64, seen: u64) -> (Option<Nonce>, u64, bool, Vec<u64>) {
        let renewal = Renewal { lease: LEASE, incarnation: Some(Nonce(incarnation)), seen, sent_at: 0 };
        let mut ended = Vec::new();
        let renewed = leases.renew(Instant(now), renewal, &mut ended);
        (renewed.incarnation, renewed.seen, renewed.has_more, renewed.ended().map(|stamp| stamp.log.0).collect())
    }

    #[test]
    fn a_seal_is_reported_until_it_has_been_noted_and_later_renewals_do_not_count_for_it() {
        let leases = Arc::default();
        let (mut first, _second) = (bound(&leases, 1), bound(&leases, 2));
        assert_eq!(renew(&leases, 100, 1, 0), (Some(Nonce(1)), 0, false, vec![]));
        first.end();
        assert_eq!(renew(&leases, 200, 1, 0), (Some(Nonce(1)), 1, false, vec![1]));
        assert_eq!(renew(&leases, 300, 9, 1).3, [1], "a count from another incarnation notes nothing");
        assert_eq!(renew(&leases, 400, 1, 1), (Some(Nonce(1)), 1, false, vec![]));
        assert_eq!(first.silence(Instant(450), true), Duration::from_nanos(350));
        assert_eq!(first.silence(Instant(450), false), Duration::from_nanos(50));
    }

    #[test]
    fn many_ends_come_in_parts_and_too_many_make_a_new_incarnation() {
        let leases = Arc::default();
        let last = bound(&leases, 1);
        (0..ENDED_MAX as u64).for_each(|log| drop(bound(&leases, log + 2)));
        let (_, seen, has_more, ended) = renew(&leases, 1, 1, 0);
        assert_eq!((seen, has_more, ended.len()), (Renewed::ENDED_MAX as u64, true, Renewed::ENDED_MAX));
        drop(bound(&leases, 0));
        assert_eq!(renew(&leases, 2, 1, seen).0, Some(Nonce(2)));
        drop(last);
        assert_eq!(renew(&leases, 3, 2, 0).0, None);
        assert!(lock(&leases.0).is_empty());
    }
}
