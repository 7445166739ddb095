//! The writer: assigns LSNs, and carries a log from one epoch to the next without its application noticing.
//!
//! Its records wait in one `Tail`, whatever the mode. Each mode's own module makes them durable.

mod claim;
mod confirm;
mod opening;
mod phases;
mod standby;

use std::ops::Range;
use std::time::Duration;

pub use claim::{Claim, When};
pub use confirm::{Confirm, Ownership};
use opening::{Care, Opening};
use standby::Standby;

use crate::bucket::Pipeline;
use crate::chain::Chaining;
use crate::epoch::Tail;
use crate::format::content::{Content, check_batch};
use crate::format::keys::LogRef;
use crate::format::manifest::NextEpoch;
use crate::format::record::{self, Record};
use crate::format::settings::Retention;
use crate::lease::{Tenure, Validity};
use crate::limits::BATCH_SIZE_MAX;
use crate::net::{Contacts, Piece, REJECTION_PATIENCE, Sender};
use crate::quorum::Replication;
use crate::reader::Watermark;
use crate::runtime::{Context, Task};
use crate::tidy::Tidier;
use crate::transition::Transition;
use crate::{Backoff, Epoch, Error, ErrorKind, Instant, Lsn, NodeId, Nonce, Result, Rng};

#[derive(Debug)]
enum Phase {
    /// It has not been stepped yet.
    New,
    StandingBy(Box<Standby>),
    Opening(Transition),
    Quorum(Replication),
    Bucket(Box<Pipeline>),
    Chain(Box<Chaining>),
    /// The epoch takes no more records. The next one is opened once there is something to put in it.
    Between {
        not_before: Instant,
        patience_until: Instant,
        next: Option<NextEpoch>,
    },
    Changing(Transition),
    /// Closed, and removing its slots.
    Tidying,
    Finished(Result<()>),
}

#[derive(Debug)]
pub struct Writer {
    log: LogRef,
    owner: Nonce,
    phase: Phase,
    tail: Tail,
    claim: Claim,
    opening: Opening,
    /// It is not handed out before this time, up to which a predecessor may answer reads.
    grace_until: Instant,
    tenure: Option<Tenure>,
    care: Care,
    /// The manifest may name it as the owner.
    may_own: bool,
    /// The members of its epoch.
    members: Vec<NodeId>,
    is_closing: bool,
    /// It is closing, and waits no longer for what is pending.
    has_given_up: bool,
    /// Closing failed for want of the store or the nodes.
    may_close_again: bool,
    has_released: bool,
    /// When the commit point last moved, or a record began to wait for it to.
    progress_at: Instant,
    /// Why the last change of epoch failed.
    setback: Option<Error>,
    tidier: Tidier,
    /// The log's, as of this epoch.
    retention: Retention,
    opened_at: Instant,
    return_backoff: Backoff,
}

impl Writer {
    /// Without `take_over`, opening fails if the log has an owner.
    pub fn new(log: LogRef, take_over: bool, rng: &mut Rng) -> Writer {
        Writer::claiming(log, Claim::new(if take_over { When::Now } else { When::Free }), rng)
    }

    /// A claim with a lease, or one that waits, is not for a chain.
    pub fn claiming(log: LogRef, claim: Claim, rng: &mut Rng) -> Writer {
        Writer {
            tenure: claim.lease().map(|length| Tenure::new(log.id, length)),
            claim,
            grace_until: Instant(0),
            care: Care::Kept,
            may_own: false,
            tail: Tail::new(log.id),
            tidier: Tidier::new(log.clone()),
            retention: Retention::ALL,
            log,
            owner: Nonce(rng.word()),
            phase: Phase::New,
            opening: Opening::Pending,
            members: Vec::new(),
            is_closing: false,
            has_given_up: false,
            may_close_again: false,
            has_released: false,
            progress_at: Instant(0),
            setback: None,
            opened_at: Instant(0),
            return_backoff: Backoff::default(),
        }
    }

    pub fn log(&self) -> &LogRef {
        &self.log
    }

    pub fn lease(&self) -> Option<Duration> {
        self.tenure.as_ref().map(|tenure| tenure.length)
    }

    /// Whether no successor can have been handed out yet.
    pub fn has_lease(&self, cx: &Context<'_>) -> bool {
        self.tenure.as_ref().is_some_and(|tenure| tenure.refresh(cx))
    }

    /// Repeats what [`has_lease`](Self::has_lease) has found, for as long as that is true.
    pub fn validity(&self) -> Option<Validity> {
        self.tenure.as_ref().map(|tenure| tenure.validity.clone())
    }

    /// A machine that tells whether this is still the log's writer.
    pub fn confirmation(&self) -> Confirm {
        Confirm::new(self.log.clone(), self.ownership())
    }

    pub fn ownership(&self) -> Ownership {
        Ownership { owner: self.owner, epoch: self.epoch() }
    }

    /// Whether its application takes it for the log's writer, rightly or not.
    pub fn is_in_use(&self) -> bool {
        matches!(self.opening, Opening::Done)
            && (!self.is_closing || matches!(self.phase, Phase::Finished(Err(_))) && !self.has_released)
    }

    pub fn epoch(&self) -> Epoch {
        self.tail.stamp.epoch
    }

    pub fn next_lsn(&self) -> Lsn {
        self.tail.next
    }

    /// This record and all before it are durable.
    pub fn commit(&self) -> Lsn {
        self.tail.commit
    }

    /// The slots or swaps that have been acknowledged in this epoch, in the modes that have them.
    pub fn commits(&self) -> u64 {
        match &self.phase {
            Phase::Chain(chaining) => chaining.appender.commits(),
            _ => self.tail.slot.unwrap_or(0),
        }
    }

    pub fn watermark(&self) -> Watermark {
        Watermark { epoch: self.epoch(), commit: self.commit() }
    }

    /// A recent record, committed or not, with its epoch.
    pub fn recent(&self, lsn: Lsn) -> Option<(Epoch, Record<'_>)> {
        self.tail.records.record(lsn).map(|record| (self.tail.epoch_of(lsn), record))
    }

    pub fn opened(&self) -> Option<Result<()>> {
        match (&self.opening, &self.phase) {
            (Opening::Done, _) => Some(Ok(())),
            (Opening::Failed(error), Phase::Finished(_)) => Some(Err(error.clone())),
            (Opening::Pending | Opening::Joined(_), Phase::Finished(result)) => Some(result.clone()),
            _ => None,
        }
    }

    /// Whether it has given the log up of its own accord, even if that was before all was committed.
    pub fn has_released(&self) -> bool {
        self.has_released
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Finished(_))
    }

    pub fn finished(&self) -> Option<Result<()>> {
        if let Phase::Finished(result) = &self.phase { Some(result.clone()) } else { None }
    }

    /// Whether the window would take a record of this size.
    pub fn has_room(&self, cx: &Context<'_>, size: usize) -> bool {
        self.tail.has_room(size.saturating_add(record::OVERHEAD), cx.settings.window_size)
    }

    /// Appends one record that has only data.
    #[inline]
    pub fn append(&mut self, cx: &mut Context<'_>, data: &[u8]) -> Result<Option<Lsn>> {
        Ok(self.append_batch(cx, std::iter::once(Content::of(data)))?.map(|lsns| lsns.start))
    }

    /// `None` while the window is full, in which case nothing has happened.
    pub fn append_batch<'a>(
        &mut self,
        cx: &mut Context<'_>,
        contents: impl Iterator<Item = Content<'a>> + Clone,
    ) -> Result<Option<Range<Lsn>>> {
        let clock = cx.clock();
        let (count, size) = check_batch(contents.clone(), clock, BATCH_SIZE_MAX)?;
        match &self.phase {
            Phase::Finished(Err(error)) if !self.may_close_again => return Err(error.clone()),
            _ if self.is_closing => return Err(ErrorKind::Invalid.because("this writer is closed: open a new one")),
            _ if !matches!(self.opening, Opening::Done) => return Ok(None),
            _ if !self.tail.has_room(size, cx.settings.window_size) => return Ok(None),
            _ => {}
        }
        if !self.tail.has_pending() {
            self.progress_at = cx.now;
        }
        let lsn = self.tail.next;
        self.tail.append(cx.pool, clock, contents);
        cx.counters.appended_records += count;
        cx.counters.appended_size += size as u64 - count * record::OVERHEAD as u64;
        match &mut self.phase {
            Phase::Quorum(replication) => replication.handle_append(cx, &self.tail, lsn),
            Phase::Between { .. } => self.step(cx),
            Phase::Bucket(_) | Phase::Chain(_) => {
                self.tail.linger(lsn, cx.now);
                // At the latest when this record is due, so that a full pipeline costs an append no step.
                let due_at = self.tail.due_at(lsn);
                if cx.sleep_until(due_at).is_ready() {
                    self.step(cx);
                }
            }
            _ => {}
        }
        Ok(Some(lsn..lsn + count))
    }

    /// Somebody is about to wait for `lsn`, so it waits no longer for company.
    #[inline]
    pub fn hurry(&mut self, cx: &mut Context<'_>, lsn: Lsn) {
        if matches!(self.phase, Phase::Bucket(_) | Phase::Chain(_)) && lsn >= self.tail.awaited {
            self.tail.awaited = self.tail.next;
            self.step(cx);
        }
    }

    /// Somebody begins to wait for `lsn`. If a close has failed, only another try can tell that record's fate.
    #[inline]
    pub fn await_outcome(&mut self, cx: &mut Context<'_>, lsn: Lsn) {
        if self.may_close_again && lsn > self.tail.commit {
            self.close(cx);
        }
    }

    /// `None` while the outcome of `lsn` is open.
    pub fn synced(&self, lsn: Lsn) -> Option<Result<()>> {
        match &self.phase {
            _ if lsn <= self.tail.commit => Some(Ok(())),
            _ if lsn >= self.tail.next => {
                Some(Err(ErrorKind::Invalid.because(format!("LSN {lsn} has not been appended: sync one that has"))))
            }
            Phase::Finished(Err(error)) => Some(Err(error.clone())),
            _ => None,
        }
    }

    fn setback(&self) -> Option<&Error> {
        match &self.phase {
            Phase::Bucket(pipeline) => pipeline.setback.as_ref(),
            Phase::Chain(chaining) => chaining.appender.setback(),
            _ => self.setback.as_ref(),
        }
    }

    /// A refusal that waiting will not end. The writer goes on trying all the same, since a key or a limit may change.
    fn obstacle(&self, cx: &Context<'_>) -> Option<Error> {
        match &self.phase {
            Phase::Quorum(_) if cx.now.since(self.progress_at) < REJECTION_PATIENCE => None,
            Phase::Quorum(replication) if self.tail.has_pending() => replication.obstacle(cx),
            _ => self.setback().filter(|setback| setback.kind != ErrorKind::Unavailable).cloned(),
        }
    }

    /// Fails if a caller who began to wait at `began_at` has seen no progress for the length of the timeout.
    pub fn check_patience(&self, cx: &Context<'_>, began_at: Instant) -> Result<()> {
        let (timeout, first) = (cx.settings.timeout, self.tail.commit + 1);
        if let Some(obstacle) = self.obstacle(cx) {
            // Its epoch has been opened, at least.
            let kind = if obstacle.kind == ErrorKind::Invalid { ErrorKind::Other } else { obstacle.kind };
            return Err(obstacle.with_kind(kind).within(format_args!("the outcome from LSN {first} on is unknown")));
        }
        if cx.now.since(began_at.max(self.progress_at)) < timeout {
            return Ok(());
        }

        let cause = match (&self.phase, self.setback()) {
            _ if !self.tail.has_pending() => {
                let message = format!("its records have not reached the store for {timeout:?}, and it holds no more");
                return Err(ErrorKind::Unavailable.because(message + "; check that the store is up"));
            }
            (Phase::Quorum(replication), _) => replication.explain(cx, &self.tail),
            (Phase::Bucket(pipeline), _) => pipeline.explain(),
            (Phase::Chain(chaining), _) => chaining.appender.explain(),
            (_, Some(setback)) => setback.clone().within("the next epoch cannot be opened"),
            _ => ErrorKind::Unavailable
                .because("the next epoch is still being opened, which needs the store and, in mode quorum, the nodes"),
        };
        Err(cause
            .within(format_args!("nothing committed for {timeout:?}, so the outcome from LSN {first} on is unknown")))
    }

    /// Commits what is pending, archives the rest of the epoch and gives up ownership. After a failure, it
    /// tries again.
    pub fn close(&mut self, cx: &mut Context<'_>) {
        self.is_closing = true;
        self.tail.awaited = self.tail.next;
        if std::mem::take(&mut self.may_close_again) {
            self.phase = Phase::Between { not_before: cx.now, patience_until: cx.now, next: None };
        }
        self.step(cx);
    }

    /// Tells the members the commit point now, because this writer is about to vanish.
    pub fn publish(&mut self, cx: &mut Context<'_>) {
        if let Phase::Quorum(replication) = &mut self.phase {
            replication.publish(cx, &self.tail);
        }
    }

    pub(crate) fn fill(&mut self, now: Instant, sender: &mut Sender<'_>) -> bool {
        let Phase::Quorum(replication) = &mut self.phase else { return false };
        replication.fill(now, sender, &self.tail)
    }

    pub(crate) fn handle_loss(&mut self, node: NodeId, piece: Piece, contacts: &mut Contacts) {
        if let Phase::Quorum(replication) = &mut self.phase
            && piece.epoch == self.tail.stamp.epoch
        {
            replication.handle_loss(node, piece, contacts);
        }
    }
}

impl Task for Writer {
    fn step(&mut self, cx: &mut Context<'_>) {
        let epoch = self.epoch();
        let commit = self.commit();
        while let Some(phase) = self.advance(cx) {
            self.enter(cx, phase);
        }
        self.hand_out(cx);
        if epoch != Epoch(0) {
            assert!(self.commit() >= commit, "an acknowledgement is never taken back");
            cx.counters.committed_records += self.commit().0 - commit.0;
            cx.counters.epoch_changes += u64::from(self.epoch() != epoch);
        }
        if matches!(self.phase, Phase::Quorum(_) | Phase::Bucket(_) | Phase::Chain(_)) {
            let again_at = self.tidier.request_expiry_in_turn(cx.now, self.retention);
            cx.wake_at(again_at);
        }
        if !matches!(self.phase, Phase::Tidying) {
            self.tidier.poll(cx);
        }
    }
}
