//! How far an open `bucket` epoch reaches, found from a listing and without reading all its slots.

use std::task::{Poll, ready};

use crate::audit::Findings;
use crate::format::keys::LogRef;
use crate::format::newer;
use crate::format::record::Stamp;
use crate::format::slot::{self, Position, Slot};
use crate::runtime::{Call, Context};
use crate::store::{Request, Response};
use crate::{Epoch, Lsn, Result};

/// What follows the listing. The download comes last, since a busy writer may move the floor several times during it.
#[derive(Debug, PartialEq, Eq)]
enum Step {
    Check,
    Read,
    /// The last slot has been folded, so the floor says enough.
    Overtaken,
}

#[derive(Debug)]
pub(crate) struct Reach {
    log: LogRef,
    epoch: Epoch,
    floor: Position,

    /// The first slot that has not been seen to hold records.
    next_slot: u64,
    /// The seal in that slot, until it is known to be of a format that means what we take it to.
    seal: Option<String>,
    step: Step,
    call: Option<Call>,
}

impl Reach {
    pub fn new(log: &LogRef, epoch: Epoch, floor: Position, findings: &Findings) -> Reach {
        Reach {
            log: log.clone(),
            epoch,
            floor,
            next_slot: findings.next_slot,
            seal: findings.is_sealed.then(|| log.slot(epoch, findings.next_slot)),
            step: Step::Check,
            call: None,
        }
    }

    /// Ready with an LSN at or beyond every record that was committed before the listing. `None` if the manifest has
    /// moved on.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Lsn>>> {
        if let Some(key) = &self.seal {
            if let Response::Object(object) = ready!(cx.store(&mut self.call, || Request::get(key.clone())))? {
                newer::check_object(key, &object)?;
            }
            self.seal = None;
        }
        if self.step == Step::Check {
            // The slot that was not there may have been folded and removed.
            if ready!(self.poll_floor(cx))?.is_none_or(|floor| floor.slot > self.next_slot) {
                return Poll::Ready(Ok(None));
            }
            self.step = Step::Read;
        }
        if self.next_slot == self.floor.slot {
            return Poll::Ready(Ok(Some(self.floor.lsn - 1)));
        }
        if self.step == Step::Read {
            let (last, stamp) = (self.next_slot - 1, Stamp { log: self.log.id, epoch: self.epoch });
            let key = self.log.slot(self.epoch, last);
            if let Response::Object(object) = ready!(cx.store(&mut self.call, || Request::get(key.clone())))?
                && let Slot::Records(batch) = slot::decode(&key, &object, stamp, last)?
            {
                return Poll::Ready(Ok(Some(batch.wanted().end - 1)));
            }
            self.step = Step::Overtaken;
        }
        let floor = ready!(self.poll_floor(cx))?.filter(|floor| floor.slot >= self.next_slot);
        Poll::Ready(Ok(floor.map(|floor| floor.lsn - 1)))
    }

    /// `None` once the epoch is closed.
    fn poll_floor(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Position>>> {
        cx.manifest(&mut self.call, &self.log).map_ok(|it| it.floor.filter(|_| it.is_open(self.epoch)))
    }
}
