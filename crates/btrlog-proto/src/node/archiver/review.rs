//! Starting a log's background jobs when they are due, and acting on their results.

use std::time::Duration;

use super::Archiver;
use crate::archive::{FindFloor, Flush, Flushed};
use crate::client::Client;
use crate::format::keys::LogRef;
use crate::format::record::Stamp;
use crate::journal::LogState;
use crate::node::agenda::{self, REVIEW_INTERVAL};
use crate::node::replicas::Replicas;
use crate::node::storage::Stored;
use crate::node::{Alarm, Replica};
use crate::rules::Rule;
use crate::tidy::Tidy;
use crate::transition::{Goal, Transition};
use crate::wire::{Body, Frame};
use crate::{Error, Instant, LogId, Lsn, NodeId, TaskId};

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

impl Archiver {
    pub fn run_reviews(&mut self, replicas: &mut Replicas, now: Instant) {
        while let Some(log) = replicas.schedule.poll_review(now) {
            self.review(replicas, now, log);
        }
        while let Some(log) = replicas.schedule.poll_untidy(now) {
            self.tidy(replicas, now, log);
        }
    }

    fn tidy(&mut self, replicas: &mut Replicas, now: Instant, log: LogId) {
        let Some(stored @ Stored { replica, tidy_from, .. }) = replicas.storage.logs.get(&log) else { return };
        let tidy = || Tidy::new(replica.state.assignment.name.clone()).resuming(log, *tidy_from);
        self.tidies.start(now, &mut self.client, stored, tidy);
    }

    /// Starts whatever is due for a log, and sets the time of its next review.
    fn review(&mut self, replicas: &mut Replicas, now: Instant, log: LogId) {
        let Some(stored) = replicas.storage.logs.get_mut(&log).filter(|stored| !stored.replica.state.closed) else {
            return;
        };
        if stored.is_unsaved && replicas.storage.space.has_room_for_state() {
            replicas.storage.space.save_state(stored);
        }
        let save_at = stored.is_unsaved.then_some(now + REVIEW_INTERVAL);
        self.review_floor(replicas, now, log);
        let times = [
            save_at,
            self.review_look(replicas, now, log),
            self.review_flush(replicas, now, log),
            self.announce_flush(replicas, now, log),
            self.review_closing(replicas, now, log),
        ];
        if let Some(agenda) =
            replicas.schedule.agendas.get_mut(&log).filter(|it| it.small_flushes >= SMALL_FLUSHES_PER_TIDY)
        {
            agenda.small_flushes = 0;
            replicas.schedule.tidy_later(now + replicas.settings.tidy_delay, log);
        }
        replicas.schedule.review_at(log, times.into_iter().flatten().min().unwrap_or(Instant::NEVER));
    }

    /// Asks this node's store about the floor that a peer has announced.
    fn review_floor(&mut self, replicas: &mut Replicas, now: Instant, log: LogId) {
        let (Some(agenda), Some(stored)) = (replicas.schedule.agendas.get_mut(&log), replicas.storage.logs.get(&log))
        else {
            return;
        };
        let state = &stored.replica.state;
        agenda.claimed_floor.take_if(|claimed| *claimed <= state.floor);
        if let Some(claimed) = agenda.claimed_floor.filter(|_| !self.floors.is_running(log)) {
            let find = || FindFloor::new(log_ref(state), &state.assignment.open, state.floor, claimed);
            if self.floors.start(now, &mut self.client, stored, find) {
                agenda.claimed_floor = None;
            }
        }
    }

    /// This and the next three return when to look again.
    fn review_look(&mut self, replicas: &mut Replicas, now: Instant, log: LogId) -> Option<Instant> {
        let agenda = replicas.schedule.agendas.get_mut(&log)?;
        if agenda.look_at.take_if(|at| *at <= now).is_none() {
            return agenda.look_at;
        }
        self.look_for_close(replicas, now, log, true);
        None
    }

    fn review_flush(&mut self, replicas: &mut Replicas, now: Instant, log: LogId) -> Option<Instant> {
        let stored = replicas.storage.logs.get(&log)?;
        let is_pressed = replicas.storage.space.presses_on(stored, replicas.schedule.agendas.len());
        let agenda = replicas.schedule.agendas.get_mut(&log)?;
        let replica @ Replica { state, records } = &stored.replica;
        let plan = agenda.plan_flush(now, replica, &replicas.peers, is_pressed, &replicas.settings);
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
        agenda.is_flushing = self.flushes.start(now, &mut self.client, stored, flush);
        agenda.small_flushes += u32::from(agenda.is_flushing && !plan.is_whole);
        // After a failure, it has no claim on the others' patience.
        agenda.flushing_since = agenda.flushing_since.or(Some(now).filter(|_| !agenda.must_look));
        None
    }

    /// Keeps the other members from repeating an upload that is merely slow.
    fn announce_flush(&mut self, replicas: &mut Replicas, now: Instant, log: LogId) -> Option<Instant> {
        let since = replicas
            .schedule
            .agendas
            .get(&log)?
            .flushing_since
            .filter(|&since| now.since(since) < FLUSH_NOTICES_MAX)?;
        let interval = replicas.settings.stagger / 12;
        if now.since(since) >= interval {
            let state = &replicas.storage.logs.get(&log)?.replica.state;
            tell_members(now, &mut self.client, state, Body::Flushing(state.assignment.name.as_str()));
        }
        Some(now + interval.max(HOLE_REVIEW_INTERVAL))
    }

    fn review_closing(&mut self, replicas: &mut Replicas, now: Instant, log: LogId) -> Option<Instant> {
        let agenda = replicas.schedule.agendas.get_mut(&log)?;
        let stored @ Stored { replica, .. } = replicas.storage.logs.get(&log)?;
        let close_at = agenda.plan_closing(now, replica, &replicas.peers, &replicas.settings);
        let stamp = replica.state.stamp();
        if agenda.is_closing && !replica.state.sealed && close_at.is_none_or(|at| at > now) {
            // The cause went away while the store kept the janitor waiting.
            self.closings.cancel(&mut self.client, stamp);
            agenda.is_closing = false;
        }
        let at = close_at.filter(|_| !agenda.is_closing)?;
        if at <= now {
            let (goal, nonce) = (Goal::Close { epoch: stamp.epoch }, replica.state.assignment.open.nonce);
            let transition =
                || Transition::new(log_ref(&replica.state), goal).by_member().after(stamp.epoch, nonce, Lsn(0));
            agenda.is_closing = self.closings.start(now, &mut self.client, stored, transition);
        }
        (at > now).then_some(at)
    }

    /// Acts on the result of `task`, if it has one.
    pub fn finish_job(&mut self, replicas: &mut Replicas, now: Instant, task: TaskId) {
        if self.finish_lookup(replicas, now, task) {
            return;
        }
        if let Some((stamp, result)) = self.flushes.take_result(&mut self.client, task) {
            self.finish_flush(replicas, now, stamp, result);
        } else if let Some((stamp, result)) = self.floors.take_result(&mut self.client, task) {
            // If it has failed, this node uploads the records itself in its turn.
            replicas.raise_floor(now, stamp, result.unwrap_or_default());
            replicas.schedule.review_at(stamp.log, now);
        } else if let Some((stamp, result)) = self.closings.take_result(&mut self.client, task) {
            let retry_at = now + replicas.settings.janitor_patience;
            let Some(agenda) = replicas.agenda(stamp) else { return };
            agenda.is_closing = false;
            agenda.close_not_before = retry_at;
            match result {
                Ok(_) => self.look_for_close(replicas, now, stamp.log, true),
                Err(error) => self.report(replicas, now, stamp.log, "its abandoned epoch cannot be closed", error),
            }
        } else if let Some((Stamp { log, .. }, result)) = self.tidies.take_result(&mut self.client, task) {
            match result {
                Ok(tidied) => {
                    _ = replicas.storage.logs.entry(log).and_modify(|stored| stored.tidy_from = tidied.resume_from)
                }
                Err(error) => self.report(replicas, now, log, "housekeeping failed", error),
            }
        }
    }

    /// Starts the jobs that have waited for others to end.
    pub fn start_queued(&mut self, replicas: &mut Replicas, now: Instant) {
        while let Some(log) =
            (self.flushes.next_queued()).or_else(|| self.floors.next_queued()).or_else(|| self.closings.next_queued())
        {
            self.review(replicas, now, log);
        }
        while let Some(log) = self.tidies.next_queued() {
            self.tidy(replicas, now, log);
        }
    }

    fn report(&mut self, replicas: &mut Replicas, now: Instant, log: LogId, what: &str, error: Error) {
        let name = replicas.storage.logs[&log].replica.state.assignment.name.clone();
        replicas.schedule.alarm(Alarm { log: name, message: format!("{what}: {error}") });
        replicas.schedule.review_at(log, now);
    }

    fn finish_flush(&mut self, replicas: &mut Replicas, now: Instant, stamp: Stamp, result: crate::Result<Flushed>) {
        let retry_at = now + replicas.settings.stagger;
        replicas.counters.flushes += u64::from(matches!(result, Ok(Flushed::Archived { has_created: true, .. })));
        replicas.counters.failed_flushes += u64::from(result.is_err());
        let Some(agenda) = replicas.agenda(stamp) else {
            // The upload may have landed behind a trim or a delete.
            replicas.storage.logs.entry(stamp.log).and_modify(|stored| stored.tidy_from = Lsn(0));
            return replicas.schedule.tidy_later(now + replicas.settings.tidy_delay, stamp.log);
        };
        agenda.is_flushing = false;
        agenda.flushing_since = None;
        agenda.flushed_at = now;
        // Both are lifted if the floor rises.
        agenda.must_look = true;
        agenda.flush_not_before = retry_at;
        match result {
            Ok(Flushed::NotOpen) => {
                self.look_for_close(replicas, now, stamp.log, true);
                replicas.schedule.review_at(stamp.log, now);
            }
            Ok(Flushed::Archived { floor, has_created }) => {
                agenda.is_acting = has_created;
                replicas.raise_floor(now, stamp, floor);
                let state = &replicas.storage.logs[&stamp.log].replica.state;
                let name = state.assignment.name.as_str();
                tell_members(
                    now,
                    &mut self.client,
                    state,
                    Body::Archived { name, floor: state.floor, by: state.member },
                );
                replicas.schedule.review_at(stamp.log, now);
            }
            Err(error) => self.report(replicas, now, stamp.log, "its records cannot be archived", error),
        }
    }

    /// The store of `by` has every record up to `floor`.
    pub fn hear_archived(&mut self, replicas: &mut Replicas, now: Instant, stamp: Stamp, floor: Lsn, by: NodeId) {
        let Some(replica) =
            replicas.storage.logs.get(&stamp.log).map(|it| &it.replica).filter(|it| it.check(stamp.epoch).is_ok())
        else {
            return;
        };
        let Some(agenda) = replicas.schedule.agendas.get_mut(&stamp.log) else { return };
        if agenda::ranking(replica).take_while(|&id| id != replica.state.member).any(|id| id == by) {
            agenda.is_acting = false;
        }
        if Rule::PeerFloorIsChecked.holds() {
            agenda.claimed_floor = agenda.claimed_floor.max(Some(floor));
            self.review_floor(replicas, now, stamp.log);
        } else {
            replicas.raise_floor(now, stamp, floor);
        }
    }

    /// Somebody's manifest has closed that epoch.
    pub fn hear_closed(&mut self, replicas: &mut Replicas, now: Instant, Stamp { log, epoch }: Stamp) {
        let is_open =
            replicas.storage.logs.get(&log).is_some_and(|it| it.replica.epoch() <= epoch && !it.replica.state.closed);
        if is_open && !Rule::CloseNeedsOwnStore.holds() {
            replicas.close(now, log, None, false);
        } else if is_open || self.lookups.has(log) {
            self.look_for_close(replicas, now, log, false);
        }
    }
}
