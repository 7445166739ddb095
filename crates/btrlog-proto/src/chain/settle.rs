//! Finding out whether a bid landed, when the store did not say. Once the manifest has another version than the one
//! that the bid named, it cannot land any more, so the owner of its LSN gives the final answer.

use std::task::{Poll, ready};

use crate::client::{Context, Task};
use crate::format::keys::LogRef;
use crate::format::manifest::Manifest;
use crate::reader::{Extension, Reader, Selection};
use crate::{ErrorKind, Lsn, Nonce, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Landed,
    Lost,
    /// The LSN has been trimmed, and the evidence with it.
    Unknowable,
}

impl Fate {
    /// `None` if that LSN has been folded, so that only its segment can tell.
    pub fn by_links(head: &Manifest, first: Lsn, id: Nonce) -> Option<Fate> {
        let is_ours = head.placed_links().any(|(lsns, link)| lsns.start == first && link.id == id);
        (first >= head.next_lsn).then_some(if is_ours { Fate::Landed } else { Fate::Lost })
    }
}

#[derive(Debug)]
pub(super) enum Settle {
    Known(Fate),
    Reading(Box<Reader>, Nonce),
}

impl Settle {
    /// `head` is later than the version that the bid named. The bid's first link was `id`, at `first`.
    pub fn new(log: &LogRef, head: &Manifest, first: Lsn, id: Nonce) -> Settle {
        if let Some(fate) = Fate::by_links(head, first, id) {
            return Settle::Known(fate);
        }
        let selection = Selection { from: Some(first), until: first + 1, extension: Extension::Follow };
        Settle::Reading(Box::new(Reader::new(log.clone(), selection, None)), id)
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Fate>> {
        let (reader, id) = match self {
            Settle::Known(fate) => return Poll::Ready(Ok(*fate)),
            Settle::Reading(reader, id) => (reader, *id),
        };
        reader.step(cx);
        Poll::Ready(match ready!(reader.next_batch(cx)) {
            Ok(Some(batch)) => Ok(if batch.epoch().0 == id.0 { Fate::Landed } else { Fate::Lost }),
            Err(error) if error.kind != ErrorKind::Trimmed => Err(error),
            _ => Ok(Fate::Unknowable),
        })
    }
}
