//! Whether there is room for an epoch or for records: on the node, at its disk, and within the tenant's quota.

use std::ops::Range;
use std::time::Duration;

use super::Replicas;
use crate::Lsn;
use crate::format::quota::Limit;
use crate::node::storage::Stored;
use crate::node::tenants::Tenant;
use crate::wire::Refusal;

/// Once half of a thread's room for the states of logs is gone, a tenant with a quota adds no more
/// if it has one part in this many. An epoch that is only to be sealed gets in until three quarters are gone.
const STATES_SHARE: u64 = 16;
/// How many epochs a tenant may have here beyond its limit, only so that they can be closed.
const SEALS_GRACE: u64 = 64;

impl Replicas {
    /// An epoch that is joined only to be sealed gets more leeway, or it could never be closed.
    pub fn admit_epoch(
        &self,
        known: Option<&Stored>,
        tenant: Option<&Tenant>,
        first: Lsn,
        is_to_seal: bool,
    ) -> Result<(), Refusal> {
        let space = &self.storage.space;
        let has_room = if is_to_seal { space.has_room_for_seal() } else { space.has_room_for_state() };
        if !has_room || (known.is_none() && !space.has_room_for_log(is_to_seal)) {
            return Err(Refusal::Busy(first));
        }
        let Some(tenant) = tenant else { return Ok(()) };
        let states_max = space.capacity.states_max();
        let is_scarce = space.state_size > states_max / 4 * if is_to_seal { 3 } else { 2 };
        if known.is_none() && is_scarce && tenant.state_size() > states_max / STATES_SHARE {
            return Err(tenant.refuse(Limit::History, first, Duration::ZERO));
        }
        let is_open = known.is_some_and(|stored| !stored.replica.state.closed);
        let may_open =
            if is_to_seal { is_open || tenant.may_open(SEALS_GRACE) } else { tenant.may_open(is_open.into()) };
        if !may_open {
            return Err(tenant.refuse(Limit::Logs, first, Duration::ZERO));
        }
        // An epoch costs the journal as much as a record.
        tenant.allow_epoch(self.now).map_err(|wait| tenant.refuse(Limit::Rate, first, wait))
    }

    /// Whether these new records of the log at `index` fit. If not, it is archived early.
    #[inline]
    pub fn admit_size(&mut self, index: usize, lsns: Range<Lsn>, size: usize) -> Result<(), Refusal> {
        let (stored, space) = (&self.storage.logs[index], &self.storage.space);
        if let Some(tenant) = stored.tenant() {
            // The last quarter is kept for the records that a commit waits for.
            let is_awaited = || lsns.start <= stored.replica.state.commit || stored.continues_oldest_batch(&lsns);
            let unblocks = |own| tenant.has_room_for(0, 4, own + space.capacity.record_size);
            let has_room = tenant.has_room_for(size as u64, 3, 0)
                || is_awaited() && tenant.has_room_for(size as u64, 4, 0)
                || stored.begun_size(&lsns, &space.capacity).is_some_and(unblocks);
            if !has_room {
                self.schedule.hurry(self.now, stored.replica.state.log);
                return Err(tenant.refuse(Limit::Unarchived, lsns.start, Duration::ZERO));
            }
        }
        if !space.admits(stored, lsns.clone(), size) {
            self.schedule.press(self.now, &stored.replica.state);
            return Err(Refusal::Busy(lsns.start));
        }
        Ok(())
    }

    /// How many of these new records may be appended now.
    #[inline]
    pub fn admit_pace(&self, stored: &Stored, lsns: Range<Lsn>) -> Result<u64, Refusal> {
        if self.storage.space.is_congested_for(stored, self.settings.backlog_size_max) {
            return Err(Refusal::Busy(lsns.start));
        }
        let count = lsns.end.0 - lsns.start.0;
        let Some(tenant) = stored.tenant() else { return Ok(count) };
        tenant
            .allowance(self.now, count, lsns.start <= stored.replica.state.commit)
            .map_err(|wait| tenant.refuse(Limit::Rate, lsns.start, wait))
    }
}
