//! One process's appends to a chain: bid for the next LSNs, and settle each bid before making another.

use std::task::{Poll, ready};
use std::time::Duration;

use super::fold::backlog;
use super::queue::{Condition, Promise, Queue};
use super::settle::{Fate, Settle};
use super::turn_taking::TurnTaking;
use super::upkeep::Upkeep;
use crate::audit::{Audit, outdated};
use crate::format::content::{Content, check_batch};
use crate::format::document::Document;
use crate::format::keys::{self, LogRef};
use crate::format::manifest::Manifest;
use crate::format::record::Marks;
use crate::limits::CHAIN_BATCH_SIZE_MAX;
use crate::rules::Rule;
use crate::runtime::{Call, Context, Task, Versioned, deleted, transfer_time, unanswered};
use crate::store::{Request, Response, Version};
use crate::{Error, ErrorKind, Instant, Lsn, Result};

const RETRY_DELAY: Duration = Duration::from_millis(500);
/// With this many folds' worth of links in the manifest, commits wait for a fold.
const BACKLOG_MAX: u64 = 16;

/// A swap that adds the first `batches` of the queue to the chain.
#[derive(Debug)]
struct Bid {
    named: Version,
    next: Manifest,
    first: Lsn,
    batches: usize,
    sent_at: Instant,
    /// An attempt got no answer.
    is_doubtful: bool,
}

#[derive(Debug)]
enum Step {
    /// Reads the manifest, perhaps to settle a bid by it.
    Load(Option<Bid>, Option<Call>),
    /// The first manifest may be one that was put back.
    Audit(Versioned<Manifest>, Box<Audit>),
    Ready,
    Swap(Bid, Call),
    Settle(Bid, Settle),
}

#[derive(Debug)]
pub struct Appender {
    log: LogRef,
    key: String,
    queue: Queue,
    /// The latest that has been seen.
    head: Option<Versioned<Manifest>>,
    step: Step,
    not_before: Instant,
    turn_taking: TurnTaking,
    upkeep: Upkeep,
    commits: u64,
    progress_at: Instant,
    setback: Option<Error>,
}

impl Appender {
    pub fn new(log: LogRef) -> Appender {
        Appender {
            key: keys::manifest(&log.name),
            upkeep: Upkeep::new(log.clone()),
            log,
            queue: Queue::default(),
            head: None,
            step: Step::Load(None, None),
            not_before: Instant(0),
            turn_taking: TurnTaking::default(),
            commits: 0,
            progress_at: Instant(0),
            setback: None,
        }
    }

    /// The swaps that have added records.
    pub fn commits(&self) -> u64 {
        self.commits
    }

    pub(crate) fn setback(&self) -> Option<&Error> {
        self.setback.as_ref()
    }

    /// Whether dropping it would leave no work half done, or that work is stuck.
    pub fn is_idle(&self) -> bool {
        self.queue.batches.is_empty() && (self.setback.is_some() || self.upkeep.is_idle())
    }

    /// Queues records that commit together or not at all. `None` while the window is full, and nothing has happened.
    pub fn submit<'a>(
        &mut self,
        cx: &mut Context<'_>,
        contents: impl Iterator<Item = Content<'a>> + Clone,
        condition: Condition,
    ) -> Result<Option<Promise>> {
        self.submit_batches(cx, contents, |_| false, condition)
    }

    /// Like [`submit`](Self::submit), for several batches. `ends_batch` says so of the record at an index.
    pub fn submit_batches<'a>(
        &mut self,
        cx: &mut Context<'_>,
        contents: impl Iterator<Item = Content<'a>> + Clone,
        ends_batch: impl Fn(usize) -> bool,
        condition: Condition,
    ) -> Result<Option<Promise>> {
        let (_, size) = check_batch(contents.clone(), cx.clock(), CHAIN_BATCH_SIZE_MAX)?;
        let records = Marks::of_batch(contents).enumerate().map(|(index, (content, mut marks))| {
            marks.has_previous = marks.has_previous && !ends_batch(index - 1);
            marks.has_next = marks.has_next && !ends_batch(index);
            (content, marks)
        });
        Ok(self.enqueue(cx, records, size, condition))
    }

    /// Like [`submit`](Self::submit), for whole batches that have been checked, and take `size` bytes.
    pub(super) fn enqueue<'a>(
        &mut self,
        cx: &mut Context<'_>,
        records: impl Iterator<Item = (Content<'a>, Marks)>,
        size: usize,
        condition: Condition,
    ) -> Option<Promise> {
        self.drop_unwanted();
        if self.queue.batches.is_empty() {
            self.setback = None;
        } else if self.queue.size() >= cx.settings.window_size {
            // The size of this batch does not count, or smaller ones could keep it out for ever.
            self.step(cx);
            return None;
        }
        let promise = self.queue.push(cx, &self.log, records, size, condition);
        self.step(cx);
        Some(promise)
    }

    /// Fails if a caller who began to wait at `began_at` should give up.
    pub fn check_patience(&self, cx: &Context<'_>, began_at: Instant) -> Result<()> {
        let upload_time = if self.setback.is_none() { transfer_time(self.queue.size()) } else { Duration::ZERO };
        let timeout = cx.settings.timeout + upload_time;
        match &self.setback {
            Some(error) if error.kind != ErrorKind::Unavailable => Err(self.doubt(error.clone())),
            _ if cx.now.since(began_at.max(self.progress_at)) < timeout => Ok(()),
            _ => Err(self.doubt(self.explain()).within(format_args!("nothing committed for {timeout:?}"))),
        }
    }

    /// Before it has a manifest that it trusts, it has bid nothing.
    fn doubt(&self, cause: Error) -> Error {
        match (&self.head, cause.kind) {
            (None, _) => cause,
            (Some(_), ErrorKind::Invalid) => self.doubt(cause.with_kind(ErrorKind::Other)),
            (Some(_), _) => cause.within("the outcome of this append is unknown"),
        }
    }

    pub(crate) fn explain(&self) -> Error {
        match (&self.setback, &self.step) {
            (Some(error), _) => error.clone(),
            (None, Step::Swap(_, call) | Step::Load(_, Some(call))) if call.last_failure().is_some() => {
                unanswered(call.last_failure())
            }
            _ => ErrorKind::Unavailable
                .because("the store does not answer, or other appenders keep winning; check the store, or use shards"),
        }
    }

    /// The number of batches whose fate hangs on a bid.
    fn bidding(&self) -> usize {
        match &self.step {
            Step::Load(Some(bid), _) | Step::Swap(bid, _) | Step::Settle(bid, _) => bid.batches,
            Step::Load(None, _) | Step::Audit(..) | Step::Ready => 0,
        }
    }

    fn drop_unwanted(&mut self) {
        let bidding = self.bidding();
        let mut index = 0;
        if bidding > 0 && !self.queue.batches.iter().take(bidding).any(|batch| batch.is_wanted()) {
            self.step = Step::Load(None, None);
            return self.drop_unwanted();
        }
        self.queue.batches.retain(|batch| {
            index += 1;
            index <= bidding || batch.is_wanted()
        });
    }

    /// Ready when it has taken a step, and may be able to take another.
    fn advance(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let has_work = !self.queue.batches.is_empty() || self.upkeep.is_folding();
        if has_work {
            ready!(cx.sleep_until(self.not_before));
        }
        self.work_ahead(cx)?;
        match &mut self.step {
            Step::Load(None, None) if !has_work => return Poll::Pending,
            Step::Load(_, call) => {
                let loaded = ready!(cx.load::<Manifest>(call, &self.key))?;
                self.handle_head(cx, self.log.check_existing(loaded)?)?;
            }
            Step::Audit(head, audit) => {
                let outcome = ready!(audit.poll(cx)).map(|_| head.clone());
                self.step = if outcome.is_ok() { Step::Ready } else { Step::Load(None, None) };
                self.head = Some(outcome?);
            }
            Step::Ready => return self.bid(cx),
            Step::Swap(bid, call) => {
                let answer = ready!(cx.poll_call(call));
                bid.is_doubtful |= call.last_failure().is_some() || answer.is_err();
                let Step::Swap(bid, _) = std::mem::replace(&mut self.step, Step::Ready) else { unreachable!() };
                let round_trip = cx.now.since(bid.sent_at);
                if let Ok(Response::Swapped(version)) = answer {
                    self.turn_taking.handle_win(cx, &self.key, round_trip);
                    self.conclude(cx, &bid, Fate::Landed);
                    self.upkeep.poll_fold(cx, &bid.next);
                    self.upkeep.expire_in_turn(cx, &bid.next);
                    if self.commits > 1 && backlog(&bid.next, cx.settings) > 0 {
                        self.upkeep.fold(&bid.next);
                    }
                    self.head = Some(Versioned { document: bid.next, version });
                } else {
                    // Even a refusal may answer only the second of two attempts, if a proxy has repeated the first.
                    let is_doubtful =
                        if bid.is_doubtful { Rule::BidIsSettled.holds() } else { Rule::RefusedBidIsSettled.holds() };
                    let is_open = is_doubtful && bid.batches > 0;
                    self.step = Step::Load(Some(bid).filter(|_| is_open), None);
                    answer?;
                    self.not_before = self.turn_taking.handle_loss(cx, &self.key, round_trip);
                }
            }
            Step::Settle(_, settle) => {
                let fate = ready!(settle.poll(cx));
                let Step::Settle(bid, _) = std::mem::replace(&mut self.step, Step::Ready) else { unreachable!() };
                match fate {
                    Ok(fate) => self.conclude(cx, &bid, fate),
                    Err(error) => {
                        self.step = Step::Load(Some(bid), None);
                        return Poll::Ready(Err(error));
                    }
                }
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Uploads and folds, which go on beside the swaps.
    fn work_ahead(&mut self, cx: &mut Context<'_>) -> Result<()> {
        let bidding = self.bidding();
        let Some(Versioned { document: head, .. }) = &self.head else { return Ok(()) };
        if self.upkeep.poll_fold(cx, head) && matches!(self.step, Step::Ready) {
            self.step = Step::Load(None, None);
            self.not_before = cx.now + RETRY_DELAY / 50;
        }
        self.queue.upload(cx, &self.log, head, bidding)
    }

    fn handle_head(&mut self, cx: &mut Context<'_>, head: Option<Versioned<Manifest>>) -> Result<()> {
        let Some(head) = head else {
            self.step = Step::Load(None, None);
            self.head = None;
            self.upkeep.abandon_fold();
            cx.notify();
            while !self.queue.batches.is_empty() {
                self.queue.finish_first(cx, Err(deleted()));
            }
            return Ok(());
        };
        head.document.check_unsharded()?;
        if !head.document.is_chain() {
            return Err(ErrorKind::Corrupt.because("its manifest no longer has mode chain: restore it from a backup"));
        }
        match self.head.as_ref().map(|known| &known.document) {
            Some(known) if head.document.revision < known.revision || head.document.end() < known.end() => {
                return Err(outdated("its manifest is older than one that this process has seen"));
            }
            Some(_) => {}
            None => {
                let audit = Audit::new(&self.log, &head.document, head.document.end());
                self.step = Step::Audit(head, Box::new(audit));
                return Ok(());
            }
        }
        self.step = match std::mem::replace(&mut self.step, Step::Ready) {
            // It may land yet, and the same swap again cannot land twice.
            Step::Load(Some(bid), _) if bid.named == head.version => {
                let key = self.key.clone();
                let expected = Some(bid.named.clone());
                let call = cx.issue(Request::Swap { key, expected, body: bid.next.encode() });
                Step::Swap(bid, call)
            }
            Step::Load(Some(bid), _) => {
                let settle = Settle::new(&self.log, &head.document, bid.first, self.queue.batches[0].id);
                Step::Settle(bid, settle)
            }
            _ => Step::Ready,
        };
        self.head = Some(head);
        Ok(())
    }

    fn conclude(&mut self, cx: &mut Context<'_>, bid: &Bid, fate: Fate) {
        let mut next = bid.first;
        for _ in (0..bid.batches).filter(|_| fate != Fate::Lost) {
            let outcome = if fate == Fate::Landed { Ok(next) } else { Err(unknowable(bid.first)) };
            next = next + self.queue.finish_first(cx, outcome);
        }
        if fate == Fate::Landed {
            self.progress_at = cx.now;
            self.setback = None;
            self.commits += u64::from(bid.batches > 0);
        }
    }

    fn bid(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.drop_unwanted();
        if self.queue.batches.is_empty() && self.upkeep.folded.is_none() {
            return Poll::Pending;
        }
        ready!(cx.sleep_until(self.turn_taking.quiet_until));
        let Versioned { document: mut next, version } = self.head.clone().expect("a manifest has been read");
        let is_dropping = self.upkeep.folded.as_ref().is_some_and(|folded| next.drop_links_below(folded.end));
        // A process that appends only once would never get to finish a fold in the background.
        let limit = if self.commits == 0 { 1 } else { BACKLOG_MAX };
        if !is_dropping && backlog(&next, cx.settings) >= limit {
            if let Some(failure) = self.upkeep.failure.take() {
                self.step = Step::Load(None, None);
                return Poll::Ready(Err(failure));
            }
            return if self.upkeep.fold(&next) { Poll::Ready(Ok(())) } else { Poll::Pending };
        }
        let first = next.end();
        let mut batches = 0;
        while let Some(batch) =
            self.queue.batches.get_mut(batches).filter(|_| backlog(&next, cx.settings) < BACKLOG_MAX)
        {
            match refusal(batch.condition, &next) {
                None => {}
                // Its fate hangs on that of the batches before it.
                Some(_) if batches > 0 => break,
                Some(_) if batch.condition.lsn > Some(first) && !std::mem::replace(&mut batch.is_rechecked, true) => {
                    self.step = Step::Load(None, None);
                    return Poll::Ready(Ok(()));
                }
                Some(error) => {
                    self.queue.finish_first(cx, Err(error));
                    continue;
                }
            }
            let Some(link) = batch.link(cx.settings.inline_size, next.inherited_time(), cx.clock()) else { break };
            next.time = next.time.max(batch.time);
            next.links.push(link);
            batches += 1;
        }
        if batches == 0 && !is_dropping {
            return Poll::Pending;
        }
        let call = cx.swap(self.key.clone(), Some(version.clone()), &mut next)?;
        self.step = Step::Swap(Bid { named: version, next, first, batches, sent_at: cx.now, is_doubtful: false }, call);
        Poll::Ready(Ok(()))
    }
}

fn refusal(condition: Condition, head: &Manifest) -> Option<Error> {
    if condition.epoch.is_some_and(|epoch| epoch < head.epoch) {
        return Some(ErrorKind::Fenced.because("the log has been taken over"));
    }
    condition.lsn.filter(|&lsn| lsn != head.end()).map(|expected| unexpected(expected, head.end()))
}

pub fn unexpected(expected: Lsn, next: Lsn) -> Error {
    ErrorKind::Conflict.because(format!(
        "its next LSN is {next}, not {expected}, so these records were not appended; read its end, and try again"
    ))
}

/// No retry can find out, and one might append the records twice.
fn unknowable(first: Lsn) -> Error {
    ErrorKind::Other.because(format!(
        "the store did not say whether the records from LSN {first} on are this append's, and they have been trimmed \
         since, so its outcome is unknown"
    ))
}

impl Task for Appender {
    fn step(&mut self, cx: &mut Context<'_>) {
        while let Poll::Ready(outcome) = self.advance(cx) {
            if let Err(error) = outcome {
                // Whatever is only housekeeping is given up, so that an idle appender sends nothing.
                self.setback = Some(error);
                self.not_before = cx.now + RETRY_DELAY;
                self.upkeep.abandon_fold();
                self.drop_unwanted();
                cx.notify();
            }
        }
        self.upkeep.poll_removals(cx);
    }
}
