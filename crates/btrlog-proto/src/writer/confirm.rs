//! Asking whether a writer still owns its log. One that appends nothing has no other way to learn of a takeover.

use std::task::{Poll, ready};

use crate::epoch::fenced_by_deletion;
use crate::format::keys::LogRef;
use crate::format::manifest::Manifest;
use crate::runtime::{Call, Context, Machine};
use crate::{Epoch, ErrorKind, Nonce, Result};

/// What a manifest knows a writer by. A chain has no owner, and counts its fences.
#[derive(Clone, Copy, Debug)]
pub struct Ownership {
    pub(super) owner: Nonce,
    pub(super) epoch: Epoch,
}

impl Ownership {
    pub fn check(self, manifest: &Manifest) -> Result<()> {
        let is_own =
            if manifest.is_chain() { manifest.epoch == self.epoch } else { manifest.owner == Some(self.owner) };
        let message = "this writer was fenced, or has closed; take the log over to write again";
        if is_own { Ok(()) } else { Err(ErrorKind::Fenced.because(message)) }
    }
}

#[derive(Debug)]
pub struct Confirm {
    log: LogRef,
    ownership: Ownership,
    call: Option<Call>,
}

impl Confirm {
    pub(super) fn new(log: LogRef, ownership: Ownership) -> Confirm {
        Confirm { log, ownership, call: None }
    }
}

impl Machine for Confirm {
    type Output = ();

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let manifest = ready!(cx.load_existing(&mut self.call, &self.log))?.ok_or_else(fenced_by_deletion)?;
        Poll::Ready(self.ownership.check(&manifest))
    }
}
