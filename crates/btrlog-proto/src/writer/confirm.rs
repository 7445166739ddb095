//! Asking whether a writer still owns its log. One that appends nothing has no other way to learn of a takeover.

use std::task::{Poll, ready};

use crate::epoch::fenced_by_deletion;
use crate::format::keys::LogRef;
use crate::runtime::{Call, Context, Machine};
use crate::{Epoch, ErrorKind, Nonce, Result};

#[derive(Debug)]
pub struct Confirm {
    log: LogRef,
    owner: Nonce,
    epoch: Epoch,
    call: Option<Call>,
}

impl Confirm {
    pub(super) fn new(log: LogRef, owner: Nonce, epoch: Epoch) -> Confirm {
        Confirm { log, owner, epoch, call: None }
    }
}

impl Machine for Confirm {
    type Output = ();

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let manifest = ready!(cx.load_existing(&mut self.call, &self.log))?.ok_or_else(fenced_by_deletion)?;
        let is_own =
            if manifest.is_chain() { manifest.epoch == self.epoch } else { manifest.owner == Some(self.owner) };
        let message = "this writer was fenced, or has closed; take the log over to write again";
        Poll::Ready(if is_own { Ok(()) } else { Err(ErrorKind::Fenced.because(message)) })
    }
}
