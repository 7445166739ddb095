//! Ending the renewals for somebody else's `bucket` epoch.

use std::task::{Poll, ready};
use std::time::Duration;

use crate::format::lease::{LeaseDocument, Place};
use crate::format::record::Stamp;
use crate::runtime::{Context, Edit, Update};
use crate::{ErrorKind, Result};

#[derive(Debug)]
pub(crate) struct Revocation {
    place: Place,
    stamp: Stamp,
    length: Duration,
    update: Update<LeaseDocument>,
}

impl Revocation {
    pub fn new(place: Place, stamp: Stamp, length: Duration) -> Revocation {
        Revocation { place, stamp, length, update: Update::default() }
    }

    /// Ready with how long the lease may still hold.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Duration>> {
        let edit = |document: Option<LeaseDocument>| {
            let mut document = document.unwrap_or_default();
            Ok(if document.revoke(self.place.id, self.stamp) { Edit::Write(document) } else { Edit::Keep(document) })
        };
        Poll::Ready(match ready!(self.update.poll(cx, &self.place.key(), edit)) {
            Ok(document) if document.is_over(self.place.id) => Ok(Duration::ZERO),
            // A document that somebody has overwritten fails its client's next swap too.
            Err(error) if error.kind != ErrorKind::Corrupt => Err(error),
            Ok(_) | Err(_) => Ok(self.length),
        })
    }
}
