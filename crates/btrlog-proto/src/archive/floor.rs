//! Checking a node's word that records have been archived. Its store may be a copy of ours, or ours may have gone back.

use std::task::{Poll, ready};

use super::Coverage;
use crate::format::keys::LogRef;
use crate::format::manifest::{OpenEpoch, Standing};
use crate::runtime::{Call, Context, Machine};
use crate::{Epoch, Lsn, Nonce, RangeSet, Result};

/// Finds how far this store has an epoch's records without a gap, or has trimmed them.
#[derive(Debug)]
pub(crate) struct FindFloor {
    log: LogRef,
    epoch: (Epoch, Nonce),
    known: Lsn,
    claimed: Lsn,
    coverage: Coverage,
    covered: Option<RangeSet<Lsn>>,
    load: Option<Call>,
}

impl FindFloor {
    /// The store has everything up to `known`, and is said to have it up to `claimed`.
    pub fn new(log: LogRef, open: &OpenEpoch, known: Lsn, claimed: Lsn) -> FindFloor {
        let coverage = Coverage::new(&log, open.epoch, known + 1);
        FindFloor { log, epoch: (open.epoch, open.nonce), known, claimed, coverage, covered: None, load: None }
    }
}

impl Machine for FindFloor {
    type Output = Lsn;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Lsn>> {
        let covered = match &self.covered {
            Some(covered) => covered,
            None => self.covered.insert(ready!(self.coverage.poll(cx))?),
        };
        let floor = covered.first_missing(self.known + 1) - 1;
        // A key has only the epoch's number, which a manifest that was put back may have given out again.
        let manifest = ready!(cx.manifest(&mut self.load, &self.log))?;
        if manifest.standing(self.epoch.0, self.epoch.1, self.claimed) == Standing::Foreign {
            return Poll::Ready(Ok(self.known));
        }
        // A trim may have removed them. One that lies beyond the claim may be in a later epoch.
        let trim_lsn = manifest.trim_lsn.min(self.claimed + 1);
        Poll::Ready(Ok(covered.first_missing(trim_lsn.max(floor + 1)) - 1))
    }
}
