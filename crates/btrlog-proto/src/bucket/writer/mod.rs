//! One open `bucket` epoch, seen from its writer: bind records to slots, create several at once, and commit in order.
//!
//! A slot's bytes never change and no slot is skipped, so a request that lands twice or late does no harm.

mod folding;

use std::collections::VecDeque;
use std::ops::Range;
use std::task::{Poll, ready};
use std::time::Duration;

use folding::Folding;

use crate::epoch::{Exit, Placement, RETRY_DELAY, Tail};
use crate::format::keys::LogRef;
use crate::format::manifest::NextEpoch;
use crate::format::settings::{LogSettings, Mode};
use crate::format::slot::{self, Position};
use crate::rules::Rule;
use crate::runtime::{Call, Context, Machine, unanswered};
use crate::store::{Request, Response};
use crate::tidy::Tidier;
use crate::{Error, Instant, Lsn, Result};

const SEARCH_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
enum State {
    Due(Instant),
    Creating(Call),
    /// The slot is taken: by an earlier attempt of ours, or by a seal.
    Checking(Call),
    Confirmed,
}

#[derive(Debug)]
struct Put {
    slot: u64,
    lsns: Range<Lsn>,
    bound_at: Instant,
    state: State,
}

#[derive(Debug)]
pub(crate) struct Pipeline {
    log: LogRef,
    settings: LogSettings,
    /// Every slot before this one is known to hold our records.
    confirmed: Position,
    /// The slots from `confirmed` on.
    puts: VecDeque<Put>,
    /// When the next slot would be bound if they all came exactly at the cap's rate.
    scheduled_at: Instant,
    /// The smoothed time that a create takes.
    latency: Duration,
    folding: Folding,
    /// While the log is here only for want of a quorum.
    search: Option<Placement>,
    search_at: Instant,
    pub setback: Option<Error>,
}

impl Pipeline {
    /// A log that has fallen back looks for nodes from `search_at` on.
    pub fn new(log: &LogRef, first: Lsn, settings: LogSettings, search_at: Instant) -> Pipeline {
        let confirmed = Position { slot: 0, lsn: first };
        Pipeline {
            log: log.clone(),
            settings,
            confirmed,
            puts: VecDeque::new(),
            scheduled_at: Instant(0),
            latency: Duration::ZERO,
            folding: Folding::new(log.clone(), settings, confirmed),
            search: None,
            search_at: if settings.mode == Mode::Quorum { search_at } else { Instant::NEVER },
            setback: None,
        }
    }

    pub fn confirmed_slots(&self) -> u64 {
        self.confirmed.slot
    }

    pub fn poll(&mut self, cx: &mut Context<'_>, tail: &mut Tail, tidier: &mut Tidier) -> Option<Exit> {
        let mut index = 0;
        while index < self.puts.len() || self.bind(cx, tail) {
            match self.poll_put(cx, index, tail) {
                Poll::Ready(Ok(Some(exit))) => return Some(exit),
                Poll::Ready(Ok(None)) => continue,
                Poll::Ready(Err(error)) => {
                    self.setback = Some(error);
                    self.puts[index].state = State::Due(cx.now + RETRY_DELAY);
                    cx.notify();
                    continue;
                }
                Poll::Pending => {}
            }
            if matches!(self.puts[index].state, State::Confirmed) && (index == 0 || !Rule::SlotsCommitInOrder.holds()) {
                let put = self.puts.drain(..=index).next_back().expect("it has just been looked at");
                self.confirmed = Position { slot: put.slot + 1, lsn: put.lsns.end };
                self.setback = None;
                index = 0;
                tail.commit_through(put.lsns.end - 1);
                self.folding.handle_confirmed(self.confirmed);
            } else {
                index += 1;
            }
        }
        self.folding.poll(cx, tail, tidier).or_else(|| self.search(cx))
    }

    /// Binds the waiting records to the next slot, if it is time to.
    fn bind(&mut self, cx: &mut Context<'_>, tail: &Tail) -> bool {
        let LogSettings { puts_in_flight: window, puts_per_second, .. } = self.settings;
        let first = self.puts.back().map_or(self.confirmed.lsn, |put| put.lsns.end);
        if first == tail.next || self.puts.len() >= window {
            return false;
        }
        // A window that is spent in one burst leaves the next records to wait a whole round trip.
        let spread_at = self.puts.back().map_or(Instant(0), |put| put.bound_at + self.latency / (2 * window as u32));
        let gap = Duration::from_secs(1) / puts_per_second;
        let capped_at = Instant(self.scheduled_at.0.saturating_sub((gap * (window as u32 - 1)).as_nanos() as u64));
        if cx.sleep_until(tail.due_at(first).max(spread_at).max(capped_at)).is_pending() {
            return false;
        }
        self.scheduled_at = self.scheduled_at.max(cx.now) + gap;
        let slot = self.confirmed.slot + self.puts.len() as u64;
        let lsns = tail.batches_from(first, cx.settings.slot_size);
        assert!(lsns.start == first && first < lsns.end, "slots hold consecutive records, and none is empty");
        self.puts.push_back(Put { slot, lsns, bound_at: cx.now, state: State::Due(cx.now) });
        true
    }

    /// Ready when the put has changed its state.
    fn poll_put(&mut self, cx: &mut Context<'_>, index: usize, tail: &Tail) -> Poll<Result<Option<Exit>>> {
        let Put { slot, lsns, bound_at, state } = &mut self.puts[index];
        let key = || self.log.slot(tail.stamp.epoch, *slot);
        let body = || slot::records(tail.stamp, lsns.clone(), tail.records.share(lsns.clone()));
        *state = match state {
            State::Confirmed => return Poll::Pending,
            State::Due(at) => {
                ready!(cx.sleep_until(*at));
                State::Creating(cx.issue(Request::Create { key: key(), body: body() }))
            }
            State::Creating(call) => match ready!(cx.poll_call(call))? {
                Response::Exists if Rule::TakenSlotIsChecked.holds() => State::Checking(cx.issue(Request::get(key()))),
                Response::Created | Response::Exists => {
                    // One stall of the store says little about the next request.
                    let sample = cx.now.since(*bound_at).min(2 * self.latency + Duration::from_millis(20));
                    self.latency = (7 * self.latency + sample) / 8;
                    State::Confirmed
                }
                other => return Poll::Ready(Err(other.unexpected())),
            },
            State::Checking(call) => match ready!(cx.poll_call(call))? {
                Response::Object(bytes) if bytes == body().concat() => State::Confirmed,
                Response::Object(bytes) if bytes == slot::seal(tail.stamp, *slot) => {
                    return Poll::Ready(Ok(Some(Exit::Sealed)));
                }
                Response::Object(_) => return Poll::Ready(Ok(Some(Exit::Fatal(slot::damaged(&key()))))),
                // Removed, so the epoch is closed.
                Response::Missing => return Poll::Ready(Ok(Some(Exit::Sealed))),
                other => return Poll::Ready(Err(other.unexpected())),
            },
        };
        Poll::Ready(Ok(None))
    }

    fn search(&mut self, cx: &mut Context<'_>) -> Option<Exit> {
        while self.search_at != Instant::NEVER && cx.sleep_until(self.search_at).is_ready() {
            match self.search.get_or_insert_with(|| Placement::thorough(self.settings)).poll(cx) {
                Poll::Ready(Ok(placed)) => return Some(Exit::Move(NextEpoch::Quorum(placed.members))),
                Poll::Ready(Err(_)) => (self.search, self.search_at) = (None, cx.now + SEARCH_INTERVAL),
                Poll::Pending => break,
            }
        }
        None
    }

    /// Why the oldest uncommitted record is not in the store.
    pub fn explain(&self) -> Error {
        let failure = self.puts.front().and_then(|put| match &put.state {
            State::Creating(call) | State::Checking(call) => call.last_failure(),
            _ => None,
        });
        self.setback.clone().unwrap_or_else(|| unanswered(failure))
    }
}
