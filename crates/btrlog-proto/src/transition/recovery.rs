//! Finding where somebody else's epoch ends: seal its members, and copy what they hold to the store.
//!
//! Recovery never writes a record to a node and never removes one, so it can stop anywhere without harm.

use std::task::{Poll, ready};
use std::time::Duration;

use super::verdict::{Verdict, verdict};
use crate::archive::{Coverage, Writes};
use crate::client::{Context, REBUFF_PATIENCE};
use crate::format::keys::LogRef;
use crate::format::manifest::{Ending, OpenEpoch, Tail};
use crate::format::record::Stamp;
use crate::reader::{Pull, Purpose};
use crate::rules::Rule;
use crate::wire::Assignment;
use crate::{ErrorKind, Instant, Lsn, Nonce, Pool, RecordBuffer, Result};

/// A member beyond the read quorum may hold a record that another lost to undetectable damage.
const LATECOMER_PATIENCE: Duration = Duration::from_millis(5);
/// While stuck, look whether somebody else has closed the epoch.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
/// How long a forced close waits for evidence before it does without.
const FORCE_PATIENCE: Duration = Duration::from_secs(3);
/// Fetching pauses while this much waits for the store.
const UPLOAD_BACKLOG_MAX: usize = 64 << 20;

#[derive(Debug)]
pub(super) struct Recovery {
    log: LogRef,
    open: OpenEpoch,
    force: bool,
    pull: Pull,
    /// Consecutive records up to the pull's position, not yet handed to `writes`.
    records: RecordBuffer,
    pub writes: Writes,
    /// A forced close's last look for records in the store.
    coverage: Option<Coverage>,
    progress_at: Instant,
    reload_at: Instant,
    absent_since: Option<Instant>,
    ending: Option<Ending>,
}

impl Recovery {
    pub fn new(cx: &Context<'_>, log: LogRef, open: &OpenEpoch, trim_lsn: Lsn, force: bool) -> Recovery {
        let purpose = Purpose::Probe(Assignment { name: log.name.clone(), open: open.clone() });
        Recovery {
            pull: Pull::new(Stamp { log: log.id, epoch: open.epoch }, purpose, &open.members, open.first.max(trim_lsn)),
            log,
            open: open.clone(),
            force,
            records: RecordBuffer::default(),
            writes: Writes::default(),
            coverage: None,
            progress_at: cx.now,
            reload_at: cx.now + RELOAD_INTERVAL,
            absent_since: None,
            ending: None,
        }
    }

    /// `None` asks the caller to read the manifest again, and to poll on if the epoch is still open.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Ending>>> {
        while self.ending.is_none() {
            let _ = self.writes.poll(cx)?;
            if self.writes.size() > UPLOAD_BACKLOG_MAX {
                self.note_progress(cx);
                return Poll::Pending;
            }
            if self.pull.poll(cx, Lsn::MAX, |run| self.records.insert(&mut Pool::default(), run)) {
                self.note_progress(cx);
                self.upload_full_segments();
                continue;
            }
            if self.pull.take_superseded() {
                return Poll::Ready(Ok(None));
            }
            match verdict(self.pull.answers(), self.pull.next(), self.open.read_quorum()) {
                Verdict::Archived(floor) => self.skip_through(cx, floor),
                Verdict::Absent => {
                    let since = *self.absent_since.get_or_insert(cx.now);
                    if !self.pull.has_heard_from_all(cx) {
                        ready!(cx.sleep_until(since + LATECOMER_PATIENCE));
                    }
                    self.conclude(cx, false)?;
                }
                Verdict::Undecided if self.force && cx.reached(self.progress_at + FORCE_PATIENCE) => {
                    // A node that turns us away is not gone, and may hold the last records.
                    self.pull.check_none_refuses(cx)?;
                    ready!(self.force(cx))?
                }
                Verdict::Held | Verdict::Undecided => return self.wait(cx),
            }
        }
        if self.writes.poll(cx)?.is_pending() && Rule::UploadBeforeSwap.holds() {
            return Poll::Pending;
        }
        Poll::Ready(Ok(self.ending))
    }

    fn note_progress(&mut self, cx: &Context<'_>) {
        (self.progress_at, self.reload_at) = (cx.now, cx.now + RELOAD_INTERVAL);
        (self.absent_since, self.coverage) = (None, None);
    }

    fn skip_through(&mut self, cx: &Context<'_>, archived: Lsn) {
        self.records = RecordBuffer::default();
        self.pull.seek(archived + 1);
        self.note_progress(cx);
    }

    /// Keeps memory bounded when the members hold a long backlog.
    fn upload_full_segments(&mut self) {
        while let Some(first) = self.records.first()
            && let Some(last) = self.records.segment_end(first).filter(|&last| last <= self.pull.commit())
        {
            self.writes.add_segments(&self.log, self.open.epoch, &self.records, first..last + 1);
            self.records.evict_through(last);
        }
    }

    fn force(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let next = self.pull.next();
        let coverage = self.coverage.get_or_insert_with(|| Coverage::new(&self.log, self.open.epoch, next));
        let archived = ready!(coverage.poll(cx))?.first_missing(next) - 1;
        if archived < next {
            return Poll::Ready(self.conclude(cx, true));
        }
        // Unlike a floor, this says nothing about earlier records. They are committed, since later ones are.
        self.writes.add_segments(&self.log, self.open.epoch, &self.records, Lsn::FIRST..next);
        self.skip_through(cx, archived);
        Poll::Ready(Ok(()))
    }

    /// Records that are known to be committed become segments. The rest count only if our swap wins.
    fn conclude(&mut self, cx: &mut Context<'_>, mut forced: bool) -> Result<()> {
        let (end, commit) = (self.pull.next() - 1, self.pull.commit());
        if commit > end && !self.force {
            return Err(ErrorKind::Corrupt.because(format!(
                "LSN {} was committed, but a quorum of nodes lacks it (was a node's disk restored from a snapshot?); \
                 bring back the other members, or accept the loss with `btrlog force-close`",
                end + 1
            )));
        }
        forced |= commit > end;
        self.writes.add_segments(&self.log, self.open.epoch, &self.records, Lsn::FIRST..commit + 1);
        self.records.evict_through(commit);
        let tail = self.records.first().map(|first| Tail { first, nonce: Nonce(cx.rng.word()) });
        if let Some(tail) = tail {
            self.writes.add_tail(&self.log, self.open.epoch, tail.nonce, &self.records, tail.first..end + 1);
        }
        self.ending = Some(Ending { end, tail, forced });
        Ok(())
    }

    fn wait(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Ending>>> {
        self.pull.check_access(cx, REBUFF_PATIENCE)?;
        if cx.timed_out(self.progress_at) && !(self.force && cx.now < self.progress_at + 2 * FORCE_PATIENCE) {
            if let Some(limit) = self.pull.limit {
                return Poll::Ready(Err(limit.error()));
            }
            let (needed, count) = (self.open.read_quorum(), self.open.members.len());
            return Poll::Ready(Err(ErrorKind::Unavailable.because(format!(
                "finding its end takes a quorum of {needed} of its {count} nodes, but {}; nothing is lost: start them \
                 and retry, or, if they are gone for good, see `btrlog force-close`",
                self.pull.describe_silence(cx)
            ))));
        }
        ready!(cx.sleep_until(self.reload_at));
        self.reload_at = cx.now + RELOAD_INTERVAL;
        Poll::Ready(Ok(None))
    }
}
