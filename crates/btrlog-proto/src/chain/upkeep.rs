//! What an appender does beside its commits: folding links, and removing what that makes needless.

use std::task::Poll;

use super::fold::{Fold, Folded};
use crate::archive::Writes;
use crate::format::keys::{self, LogRef};
use crate::format::manifest::Manifest;
use crate::runtime::{Context, Event};
use crate::store::Request;
use crate::tidy::Tidier;
use crate::{Error, ErrorKind, Lsn};

/// Each fold leaves a small segment, and about one in this many is followed by a merge.
pub const FOLDS_PER_TIDY: u64 = 8;
/// Somebody else's fold can take a blob away, but after this many tries the manifest would show that fold.
const MISSES_MAX: u32 = 5;

#[derive(Debug)]
pub(super) struct Upkeep {
    log: LogRef,
    fold: Option<Fold>,
    /// Waits for a swap that drops its links.
    pub folded: Option<Folded>,
    /// Why the last fold failed. It concerns no append until commits have to wait for a fold.
    pub failure: Option<Error>,
    /// Where the last fold began, and how many from there have missed a blob.
    misses: (Lsn, u32),
    removals: Writes,
    tidier: Tidier,
}

impl Upkeep {
    pub fn new(log: LogRef) -> Upkeep {
        let tidier = Tidier::new(log.clone());
        let removals = Writes::default();
        Upkeep { log, fold: None, folded: None, failure: None, misses: (Lsn(0), 0), removals, tidier }
    }

    pub fn is_folding(&self) -> bool {
        self.fold.is_some() || self.folded.is_some()
    }

    pub fn is_idle(&self) -> bool {
        !self.is_folding() && self.removals.is_empty() && self.tidier.is_idle()
    }

    /// An idle appender sends nothing, so retention is applied after a commit.
    pub fn expire_in_turn(&mut self, cx: &Context<'_>, head: &Manifest) {
        self.tidier.request_expiry_in_turn(cx.now, head.settings.retention);
    }

    pub fn abandon_fold(&mut self) {
        self.fold = None;
        self.folded = None;
    }

    /// Returns whether it has started one.
    pub fn fold(&mut self, head: &Manifest) -> bool {
        let is_free = !self.is_folding() && self.failure.is_none();
        if is_free {
            self.fold = Some(Fold::new(&self.log, head));
            self.misses = (head.next_lsn, if self.misses.0 == head.next_lsn { self.misses.1 } else { 0 });
        }
        is_free
    }

    /// Returns true if `head` has turned out to be old.
    pub fn poll_fold(&mut self, cx: &mut Context<'_>, head: &Manifest) -> bool {
        let mut is_stale = false;
        if let Some(Poll::Ready(outcome)) = self.fold.as_mut().map(|fold| fold.poll(cx)) {
            match outcome {
                Ok(Some(folded)) => self.folded = Some(folded),
                Ok(None) if self.misses.1 < MISSES_MAX => (self.misses.1, is_stale) = (self.misses.1 + 1, true),
                Ok(None) => self.failure = Some(self.lost_blob()),
                Err(error) => self.failure = Some(error),
            }
            if let Some(error) = self.failure.clone() {
                cx.report(Event::HousekeepingFailed { log: self.log.name.clone(), error });
            }
            self.fold = None;
            cx.notify();
        }
        if let Some(folded) = self.folded.take_if(|folded| folded.end <= head.next_lsn) {
            folded.blobs.into_iter().for_each(|key| self.removals.add(Request::Delete { key }));
            if cx.rng.below(FOLDS_PER_TIDY) == 0 {
                self.tidier.request();
            }
            cx.notify();
        }
        is_stale
    }

    pub fn poll_removals(&mut self, cx: &mut Context<'_>) {
        if !self.removals.is_empty()
            && let Poll::Ready(outcome) = self.removals.poll(cx)
        {
            if let Err(error) = outcome {
                cx.report(Event::HousekeepingFailed { log: self.log.name.clone(), error });
            }
            self.removals = Writes::default();
            cx.notify();
        }
        self.tidier.poll(cx);
    }

    fn lost_blob(&self) -> Error {
        ErrorKind::Corrupt.because(format!(
            "a blob with records after LSN {} is missing from the store: restore the objects under {} from a backup, \
             or trim past the records that `btrlog verify` names",
            self.misses.0 - 1,
            keys::folder(&self.log.name)
        ))
    }
}
