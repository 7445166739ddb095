//! Starting a log's background jobs when they are due, and acting on their results.

use std::time::Duration;

use super::agenda::{self, Agenda, REVIEW_INTERVAL};
use crate::archive::{FindFloor, Flush, Flushed, Tidy};
use crate::client::Client;
use crate::format::keys::LogRef;
use crate::format::record::Stamp;
use crate::journal::LogState;
use crate::node::storage::Stored;
use crate::node::{Alarm, Replica, Worker};
use crate::rules::Rule;
use crate::transition::{Goal, Transition};
use crate::wire::{Body, Frame};
use crate::{Error, Instant, LogId, Lsn, NodeId};

/// A hole is usually filled by a retransmission soon after it is noticed.
const HOLE_REVIEW_INTERVAL: Duration = Duration::from_millis(50);
/// An uploader that is stuck keeps its peers waiting for this long at most.
const FLUSH_NOTICES_MAX: Duration = Duration::from_secs(15);
const SMALL_FLUSHES_PER_TIDY: u32 = 32;

fn log_ref(state: &LogState) -> LogRef {
    LogRef { name: state.assignment.name.clone(), id: state.log }
}

fn tell_members(now: Instant, client: &mut Client, state: &LogState, body: Body<'_>) {
    let notice = Frame { task: 0, stamp: state.stamp(), body };
    for member in state.assignment.open.members.iter().filter(|member| member.id != state.member) {
        client.contacts().send(now, member, &notice);
    }
}

impl Worker {
    pub(in crate::node) fn run_reviews(&mut self, now: Instant) {
        while let Some(&(_, log)) = self.archivist.reviews.first().filter(|(at, _)| *at <= now) {
            self.archivist.reviews.pop_first();
            if let Some(agenda) = self.archivist.agendas.get_mut(&log) {
                agenda.review_at = Instant::NEVER;
                self.review(now, log);
            }
        }
        while self.archivist.untidy.front().is_some_and(|(at, _)| *at <= now)
            && let Some((_, log)) = self.archivist.untidy.pop_front()
        {
            self.archivist.untidy_logs.remove(&log);
            self.tidy(now, log);
        }
    }

    fn tidy(&mut self, now: Instant, log: LogId) {
        let Some(stored @ Stored { replica, tidy_from, .. }) = self.storage.logs.get(&log) else { return };
        let tidy = || Tidy::new(replica.state.assignment.name.clone()).resuming(log, *tidy_from);
        self.archivist.tidies.start(now, &mut self.client, stored, tidy);
    }

    /// Starts whatever is due for a log, and sets the time of its next review.
    fn review(&mut self, now: Instant, log: LogId) {
        let Some(stored) = self.storage.logs.get_mut(&log).filter(|stored| !stored.replica.state.closed) else {
            return;
        };
        if stored.is_unsaved && self.storage.space.has_room_for_state() {
            self.storage.space.save_state(stored);
        }
        let save_at = stored.is_unsaved.then_some(now + REVIEW_INTERVAL);
        self.review_floor(now, log);
        let times = [
            save_at,
            self.review_look(now, log),
            self.review_flush(now, log),
            self.announce_flush(now, log),
            self.review_retirement(now, log),
        ];
        if let Some(agenda) =
            self.archivist.agendas.get_mut(&log).filter(|it| it.small_flushes >= SMALL_FLUSHES_PER_TIDY)
        {
            agenda.small_flushes = 0;
            self.archivist.tidy_later(now + self.settings.tidy_delay, log);
        }
        self.archivist.schedule(log, times.into_iter().flatten().min().unwrap_or(Instant::NEVER));
    }

    /// Asks this node's store about the floor that a peer has announced.
    fn review_floor(&mut self, now: Instant, log: LogId) {
        let (Some(agenda), Some(stored)) = (self.archivist.agendas.get_mut(&log), self.storage.logs.get(&log)) else {
            return;
        };
        let state = &stored.replica.state;
        agenda.claimed_floor.take_if(|claimed| *claimed <= state.floor);
        if let Some(claimed) = agenda.claimed_floor.filter(|_| !self.archivist.floors.is_running(log)) {
            let find = || FindFloor::new(log_ref(state), &state.assignment.open, state.floor, claimed);
            if self.archivist.floors.start(now, &mut self.client, stored, find) {
                agenda.claimed_floor = None;
            }
        }
    }

    /// This and the next three return when to look again.
    fn review_look(&mut self, now: Instant, log: LogId) -> Option<Instant> {
        let agenda = self.archivist.agendas.get_mut(&log)?;
        if agenda.look_at.take_if(|at| *at <= now).is_none() {
            return agenda.look_at;
        }
        self.look_for_close(now, log, true);
        None
    }
    fn review_flush(&mut self, now: Instant, log: LogId) -> Option<Instant> {
        let stored = self.storage.logs.get(&log)?;
        let is_pressed = self.storage.space.presses_on(stored, self.archivist.agendas.len());
        let (agenda, replica @ Replica { state, records }) = (self.archivist.agendas.get_mut(&log)?, &stored.replica);
        let plan = agenda.plan_flush(now, replica, &self.peers, is_pressed, &self.settings);
        if agenda.is_flushing {
            return None;
        }
        if plan.at > now {
            let awaits_hole = plan.is_whole && records.held().first_missing(state.floor + 1) <= plan.through;
            let recheck_at = now + HOLE_REVIEW_INTERVAL.max(now.since(agenda.writer_heard_at));
            return Some(if awaits_hole { plan.at.min(recheck_at) } else { plan.at });
        }
        let flush = || {
            Flush::new(log_ref(state), &state.assignment.open, records.clone(), state.floor, plan.through, plan.lists)
        };
        agenda.is_flushing = self.archivist.flushes.start(now, &mut self.client, stored, flush);
        agenda.small_flushes += u32::from(agenda.is_flushing && !plan.is_whole);
        // After a failure, it has no claim on the others' patience.
        agenda.flushing_since = agenda.flushing_since.or(Some(now).filter(|_| !agenda.must_look));
        None
    }

    /// Keeps the other members from repeating an upload that is merely slow.
    fn announce_flush(&mut self, now: Instant, log: LogId) -> Option<Instant> {
        let since =
            self.archivist.agendas.get(&log)?.flushing_since.filter(|&since| now.since(since) < FLUSH_NOTICES_MAX)?;
        let interval = self.settings.stagger / 12;
        if now.since(since) >= interval {
            let state = &self.storage.logs.get(&log)?.replica.state;
            tell_members(now, &mut self.client, state, Body::Flushing(state.assignment.name.as_str()));
        }
        Some(now + interval.max(HOLE_REVIEW_INTERVAL))
    }

    fn review_retirement(&mut self, now: Instant, log: LogId) -> Option<Instant> {
        let (agenda, stored @ Stored { replica, .. }) =
            (self.archivist.agendas.get_mut(&log)?, self.storage.logs.get(&log)?);
        let (retire_at, stamp) =
            (agenda.plan_retirement(now, replica, &self.peers, &self.settings), replica.state.stamp());
        if agenda.is_retiring && !replica.state.sealed && retire_at.is_none_or(|at| at > now) {
            // The cause went away while the store kept the janitor waiting.
            self.archivist.retirements.cancel(&mut self.client, stamp);
            agenda.is_retiring = false;
        }
        let at = retire_at.filter(|_| !agenda.is_retiring)?;
        if at <= now {
            let (goal, nonce) = (Goal::Retire { epoch: stamp.epoch }, replica.state.assignment.open.nonce);
            let transition =
                || Transition::new(log_ref(&replica.state), goal).by_member().after(stamp.epoch, nonce, Lsn(0));
            agenda.is_retiring = self.archivist.retirements.start(now, &mut self.client, stored, transition);
        }
        (at > now).then_some(at)
    }

    /// The agenda of `stamp`, unless the log has moved on.
    fn agenda(&mut self, stamp: Stamp) -> Option<&mut Agenda> {
        self.storage.logs.get(&stamp.log).filter(|stored| stored.replica.check(stamp.epoch).is_ok())?;
        self.archivist.agendas.get_mut(&stamp.log)
    }

    pub(in crate::node) fn collect_jobs(&mut self, now: Instant) {
        while let Some(task) = self.client.poll_news() {
            if self.finish_lookup(now, task) || self.finish_forgetting_look(task) {
                continue;
            }
            if let Some((stamp, result)) = self.archivist.flushes.take_result(&mut self.client, task) {
                self.finish_flush(now, stamp, result);
            } else if let Some((stamp, result)) = self.archivist.floors.take_result(&mut self.client, task) {
                // If it has failed, this node uploads the records itself in its turn.
                self.raise_floor(now, stamp, result.unwrap_or_default());
                self.archivist.schedule(stamp.log, now);
            } else if let Some((stamp, result)) = self.archivist.retirements.take_result(&mut self.client, task) {
                let retry_at = now + self.settings.janitor_patience;
                let Some(agenda) = self.agenda(stamp) else { continue };
                (agenda.is_retiring, agenda.retire_not_before) = (false, retry_at);
                match result {
                    Ok(_) => self.look_for_close(now, stamp.log, true),
                    Err(error) => self.report(now, stamp.log, "its abandoned epoch cannot be closed", error),
                }
            } else if let Some((Stamp { log, .. }, result)) = self.archivist.tidies.take_result(&mut self.client, task)
            {
                match result {
                    Ok(tidied) => {
                        _ = self.storage.logs.entry(log).and_modify(|stored| stored.tidy_from = tidied.resume_from)
                    }
                    Err(error) => self.report(now, log, "housekeeping failed", error),
                }
            }
        }
        while let Some(log) = (self.archivist.flushes.next_queued())
            .or_else(|| self.archivist.floors.next_queued())
            .or_else(|| self.archivist.retirements.next_queued())
        {
            self.review(now, log);
        }
        while let Some(log) = self.archivist.tidies.next_queued() {
            self.tidy(now, log);
        }
    }

    fn report(&mut self, now: Instant, log: LogId, what: &str, error: Error) {
        let name = self.storage.logs[&log].replica.state.assignment.name.clone();
        self.archivist.alarm(Alarm { log: name, message: format!("{what}: {error}") });
        self.archivist.schedule(log, now);
    }

    fn finish_flush(&mut self, now: Instant, stamp: Stamp, result: crate::Result<Flushed>) {
        let retry_at = now + self.settings.stagger;
        self.counters.flushes += u64::from(matches!(result, Ok(Flushed::Archived { has_created: true, .. })));
        self.counters.failed_flushes += u64::from(result.is_err());
        let Some(agenda) = self.agenda(stamp) else {
            // The upload may have landed behind a trim or a delete.
            self.storage.logs.entry(stamp.log).and_modify(|stored| stored.tidy_from = Lsn(0));
            return self.archivist.tidy_later(now + self.settings.tidy_delay, stamp.log);
        };
        (agenda.is_flushing, agenda.flushing_since, agenda.flushed_at) = (false, None, now);
        // Both are lifted if the floor rises.
        (agenda.must_look, agenda.flush_not_before) = (true, retry_at);
        match result {
            Ok(Flushed::NotOpen) => {
                self.look_for_close(now, stamp.log, true);
                self.archivist.schedule(stamp.log, now);
            }
            Ok(Flushed::Archived { floor, has_created }) => {
                agenda.is_acting = has_created;
                self.raise_floor(now, stamp, floor);
                let state = &self.storage.logs[&stamp.log].replica.state;
                let name = state.assignment.name.as_str();
                tell_members(
                    now,
                    &mut self.client,
                    state,
                    Body::Archived { name, floor: state.floor, by: state.member },
                );
                self.archivist.schedule(stamp.log, now);
            }
            Err(error) => self.report(now, stamp.log, "its records cannot be archived", error),
        }
    }

    /// The store of `by` has every record up to `floor`.
    pub(in crate::node) fn hear_archived(&mut self, now: Instant, stamp: Stamp, floor: Lsn, by: NodeId) {
        let Some(replica) =
            self.storage.logs.get(&stamp.log).map(|it| &it.replica).filter(|it| it.check(stamp.epoch).is_ok())
        else {
            return;
        };
        let Some(agenda) = self.archivist.agendas.get_mut(&stamp.log) else { return };
        if agenda::ranking(replica).take_while(|&id| id != replica.state.member).any(|id| id == by) {
            agenda.is_acting = false;
        }
        if Rule::PeerFloorIsChecked.holds() {
            agenda.claimed_floor = agenda.claimed_floor.max(Some(floor));
            self.review_floor(now, stamp.log);
        } else {
            self.raise_floor(now, stamp, floor);
        }
    }

    /// Somebody's manifest has closed that epoch.
    pub(in crate::node) fn hear_closed(&mut self, now: Instant, Stamp { log, epoch }: Stamp) {
        let is_open =
            self.storage.logs.get(&log).is_some_and(|it| it.replica.epoch() <= epoch && !it.replica.state.closed);
        if is_open && !Rule::CloseNeedsOwnStore.holds() {
            self.close(now, log, None, false);
        } else if is_open || self.lookups.has(log) {
            self.look_for_close(now, log, false);
        }
    }

    /// This node's own store has every record up to `floor`.
    fn raise_floor(&mut self, now: Instant, stamp: Stamp, floor: Lsn) {
        let Some(stored) = self.storage.logs.get_mut(&stamp.log).filter(|it| it.replica.check(stamp.epoch).is_ok())
        else {
            return;
        };
        let Some(agenda) = self.archivist.agendas.get_mut(&stamp.log) else { return };
        if !stored.replica.raise_floor(&mut self.storage.space.pool, floor) {
            return;
        }
        self.storage.space.unpin(stored);
        agenda.note_archived();
        agenda.flushing_since.take_if(|_| !agenda.is_flushing);
        (agenda.must_look, agenda.flush_not_before) = (false, now);
        // The writer can let go of its copy, and need not upload it when it closes.
        if let Some(writer) = agenda.writer.as_ref().filter(|_| !stored.replica.state.sealed) {
            self.replies.owe_ack(writer);
        }
        self.archivist.schedule(stamp.log, now);
        self.tell_watchers(stamp.log);
    }

    /// This node's own store has closed the epoch that it holds of `log`, if it holds one.
    pub(in crate::node) fn close(&mut self, now: Instant, log: LogId, end: Option<Lsn>, found_out_alone: bool) {
        let (Some(stored), Some(_)) = (self.storage.logs.get_mut(&log), self.archivist.take_agenda(log)) else {
            return;
        };
        if found_out_alone || agenda::rank(&stored.replica, &self.peers) == 0 {
            self.archivist.tidy_later(now + self.settings.tidy_delay, log);
        }
        self.peers.remove(&stored.replica.state);
        let kept = (!Rule::OneEpochAtATime.holds()).then(|| stored.replica.records.clone());
        stored.replica.close(end);
        kept.into_iter().for_each(|records| stored.replica.records = records);
        self.storage.space.unpin(stored);
        if self.storage.space.has_room_for_state() {
            self.storage.space.save_state(stored);
        }
        self.tell_watchers(log);
    }
}
