//! What each tenant has taken of a node, against its quota. A tenant's logs may be on any thread, so the counts are
//! atomic. Two threads that admit at once may overshoot by a datagram, and no safety rests on them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::format::name::{LogName, Prefix};
use crate::format::quota::{Limit, Quota};
use crate::wire::Refusal;
use crate::{Instant, Lsn};

/// How much unused rate a tenant can save up.
const BURST: Duration = Duration::from_millis(200);
const OVERDRAFT: Duration = Duration::from_secs(1);
/// So that a writer that is held back sends a batch now and then, not a record at every turn.
pub(super) const WAIT_MIN: Duration = Duration::from_millis(20);
const SECOND: u128 = 1_000_000_000;

/// A rate, as the time up to which all has been spent.
#[derive(Debug, Default)]
struct Meter(AtomicU64);

impl Meter {
    fn spent_until(at: u64, now: Instant) -> u64 {
        at.max(now.0.saturating_sub(BURST.as_nanos() as u64))
    }

    /// How many units it has now if it may owe `overdraft`, or how long until it has any.
    fn credit(&self, now: Instant, rate: Option<u64>, overdraft: Duration) -> Result<u64, Duration> {
        let Some(rate) = rate else { return Ok(u64::MAX) };
        let until = Meter::spent_until(self.0.load(Relaxed), now);
        let now = now + overdraft;
        let saved = now.0.checked_sub(until).ok_or(Instant(until).since(now).max(WAIT_MIN))?;
        Ok((u128::from(saved) * u128::from(rate) / SECOND) as u64)
    }

    fn spend(&self, now: Instant, rate: Option<u64>, units: u64) {
        let Some(rate) = rate else { return };
        let cost = u64::try_from((u128::from(units) * SECOND).div_ceil(rate.into())).unwrap_or(u64::MAX);
        let _ = self.0.fetch_update(Relaxed, Relaxed, |at| Some(Meter::spent_until(at, now).saturating_add(cost)));
    }
}

#[derive(Debug, Default)]
struct Usage {
    open_logs: AtomicU64,
    unarchived_size: AtomicU64,
    state_size: AtomicU64,
    appended_size: AtomicU64,
    refusals: [AtomicU64; Limit::ALL.len()],
}

#[derive(Debug)]
pub(super) struct Tenant {
    pub prefix: Prefix,
    quota: Quota,
    appends: Meter,
    bytes: Meter,
    /// Outlives a change of the quota, which forgives only the meters' debts.
    usage: Arc<Usage>,
}

impl Tenant {
    /// How many of `count` records may be appended now, at least one; or how long to wait.
    ///
    /// Records that other members have committed are taken on credit. Otherwise each node could lag in another log,
    /// and the tenant would get half as much again.
    pub fn allowance(&self, now: Instant, count: u64, is_committed: bool) -> Result<u64, Duration> {
        let overdraft = if is_committed { OVERDRAFT } else { Duration::ZERO };
        self.bytes.credit(now, self.quota.bytes_per_second, overdraft)?;
        Ok(self.appends.credit(now, self.quota.appends_per_second, overdraft)?.clamp(1, count))
    }

    /// The debt of a large record is left out, since it should not delay a takeover.
    pub fn allow_epoch(&self, now: Instant) -> Result<(), Duration> {
        self.appends.credit(now, self.quota.appends_per_second, 2 * OVERDRAFT).map(drop)
    }

    /// May run into debt, since a record cannot be split.
    pub fn spend(&self, now: Instant, count: u64, size: u64) {
        self.appends.spend(now, self.quota.appends_per_second, count);
        self.bytes.spend(now, self.quota.bytes_per_second, size);
        self.usage.appended_size.fetch_add(size, Relaxed);
    }

    /// Whether `size` more would be within so many quarters of the limit, plus `grace`.
    pub fn has_room_for(&self, size: u64, quarters: u64, grace: u64) -> bool {
        let used = self.usage.unarchived_size.load(Relaxed);
        self.quota.unarchived_bytes.is_none_or(|limit| used + size <= (limit / 4 * quarters).saturating_add(grace))
    }

    /// Whether it would have room for another open log, if its limit were higher by `grace`.
    pub fn may_open(&self, grace: u64) -> bool {
        self.quota.logs.is_none_or(|limit| self.usage.open_logs.load(Relaxed) < limit.saturating_add(grace))
    }

    pub fn state_size(&self) -> u64 {
        self.usage.state_size.load(Relaxed)
    }

    fn is_pressed(&self) -> bool {
        !self.has_room_for(0, 2, 0)
    }

    pub fn refuse(&self, limit: Limit, lsn: Lsn, wait: Duration) -> Refusal {
        self.usage.refusals[limit as usize].fetch_add(1, Relaxed);
        Refusal::Limited { lsn, limit, wait }
    }
}

/// One log's part of its tenant's usage. Dropping it gives that back.
#[derive(Debug)]
pub(super) struct Share {
    pub tenant: Arc<Tenant>,
    open_logs: u64,
    unarchived_size: u64,
    state_size: u64,
}

impl Share {
    pub fn set(&mut self, is_open: bool, unarchived_size: u64, state_size: u64) {
        let usage = &self.tenant.usage;
        for (total, own, now) in [
            (&usage.open_logs, &mut self.open_logs, is_open.into()),
            (&usage.unarchived_size, &mut self.unarchived_size, unarchived_size),
            (&usage.state_size, &mut self.state_size, state_size),
        ] {
            if *own != now {
                total.fetch_add(now.wrapping_sub(std::mem::replace(own, now)), Relaxed);
            }
        }
    }

    /// Whether this log should be archived early, for its tenant's sake. The larger logs go first.
    pub fn is_pressed(&self) -> bool {
        let Usage { open_logs, unarchived_size, .. } = &*self.tenant.usage;
        self.tenant.is_pressed() && 2 * self.unarchived_size * open_logs.load(Relaxed) >= unarchived_size.load(Relaxed)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.set(false, 0, 0);
    }
}

/// What one tenant uses on one node. The last two are totals since the node started.
#[derive(Clone, Debug)]
pub struct TenantStats {
    pub prefix: Prefix,
    pub open_logs: u64,
    pub unarchived_size: u64,
    pub appended_size: u64,
    /// They are in the order of [`Limit::ALL`].
    pub refusals: [u64; Limit::ALL.len()],
}

#[derive(Debug, Default)]
pub struct Tenants(BTreeMap<Prefix, Arc<Tenant>>);

impl Tenants {
    pub(super) fn succeed(&self, limits: &BTreeMap<Prefix, Quota>) -> Tenants {
        let tenant = |prefix: &Prefix, quota: Quota| match self.0.get(prefix) {
            Some(tenant) if tenant.quota == quota => tenant.clone(),
            earlier => {
                let usage = earlier.map(|tenant| tenant.usage.clone()).unwrap_or_default();
                Arc::new(Tenant {
                    prefix: prefix.clone(),
                    quota,
                    appends: Meter::default(),
                    bytes: Meter::default(),
                    usage,
                })
            }
        };
        Tenants(limits.iter().map(|(prefix, &quota)| (prefix.clone(), tenant(prefix, quota))).collect())
    }

    pub(super) fn is_same(&self, other: &Tenants) -> bool {
        self.0.len() == other.0.len() && self.0.values().zip(other.0.values()).all(|(a, b)| Arc::ptr_eq(a, b))
    }

    /// An empty one, if the log has a tenant.
    pub(super) fn share(&self, log: &LogName) -> Option<Share> {
        let (_, tenant) = Prefix::longest(&self.0, log)?;
        Some(Share { tenant: tenant.clone(), open_logs: 0, unarchived_size: 0, state_size: 0 })
    }

    pub(super) fn is_any_pressed(&self) -> bool {
        self.0.values().any(|tenant| tenant.is_pressed())
    }

    pub fn stats(&self) -> impl Iterator<Item = TenantStats> {
        self.0.iter().map(|(prefix, tenant)| TenantStats {
            prefix: prefix.clone(),
            open_logs: tenant.usage.open_logs.load(Relaxed),
            unarchived_size: tenant.usage.unarchived_size.load(Relaxed),
            appended_size: tenant.usage.appended_size.load(Relaxed),
            refusals: tenant.usage.refusals.each_ref().map(|count| count.load(Relaxed)),
        })
    }
}
