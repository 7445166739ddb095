//! Reading an epoch's slots in order, several at a time.

use std::collections::VecDeque;
use std::task::{Poll, ready};

use crate::format::keys::LogRef;
use crate::format::record::Stamp;
use crate::format::segment::Batch;
use crate::format::slot::{self, Position, Slot};
use crate::runtime::{Call, Context};
use crate::store::{Request, Response};
use crate::{Epoch, Result};

const DEPTH_FIRST: usize = 4;
const DEPTH_MAX: usize = 32;
/// Judged by the size of the last slot.
const AHEAD_SIZE_MAX: usize = 32 << 20;

#[derive(Debug)]
pub(crate) enum Found {
    /// They are committed, since every slot before has records too.
    Records(Batch),
    /// Only the manifest can say whether the epoch ends here: the slot may have been folded and removed first.
    Seal,
    /// Not written yet, or folded and removed.
    Nothing,
}

#[derive(Debug)]
pub(crate) struct Slots {
    log: LogRef,
    epoch: Epoch,
    at: Position,
    /// A slot has been passed over, so the next LSN is not known.
    is_adrift: bool,
    reads: VecDeque<Call>,
    /// Grows with each slot that is there and halves at the end, so that an idle follower asks for one only.
    depth: usize,
    last_size: usize,
}

impl Slots {
    pub fn new(log: LogRef, epoch: Epoch, at: Position) -> Slots {
        Slots { log, epoch, at, is_adrift: false, reads: VecDeque::new(), depth: DEPTH_FIRST, last_size: 0 }
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    pub fn at(&self) -> Position {
        self.at
    }

    pub fn skip(&mut self) {
        self.at.slot += 1;
        self.is_adrift = true;
        self.reads.clear();
    }

    /// Only records move the position on.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Found>> {
        while self.reads.len() < self.depth {
            let key = self.log.slot(self.epoch, self.at.slot + self.reads.len() as u64);
            self.reads.push_back(cx.issue(Request::get(key)).awaiting((self.last_size * self.depth) as u64));
        }
        let found = ready!(cx.poll_call(&mut self.reads[0])).and_then(|response| self.judge(response));
        if let Ok(Found::Records(batch)) = &found {
            self.at = Position { slot: self.at.slot + 1, lsn: batch.wanted().end };
            self.last_size = batch.size();
            self.depth = (self.depth + 1).min(DEPTH_MAX).min(1 + AHEAD_SIZE_MAX / self.last_size.max(1));
            self.reads.pop_front();
        } else {
            self.depth = (self.depth / 2).max(1);
            self.reads.clear();
        }
        Poll::Ready(found)
    }

    fn judge(&self, response: Response) -> Result<Found> {
        let object = match response {
            Response::Object(object) => object,
            Response::Missing => return Ok(Found::Nothing),
            other => return Err(other.unexpected()),
        };
        let key = self.log.slot(self.epoch, self.at.slot);
        match slot::decode(&key, &object, Stamp { log: self.log.id, epoch: self.epoch }, self.at.slot)? {
            Slot::Seal => Ok(Found::Seal),
            Slot::Records(batch) if batch.wanted().start == self.at.lsn || self.is_adrift => Ok(Found::Records(batch)),
            Slot::Records(_) => Err(slot::damaged(&key)),
        }
    }
}
