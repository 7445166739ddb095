//! When each log is next looked at for background work, and the alarms that the work has raised.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::agenda::{Agenda, REVIEW_INTERVAL};
use super::replies::Caller;
use super::storage::{Space, Stored};
use super::{Alarm, Settings};
use crate::journal::LogState;
use crate::{Error, ErrorKind, Instant, LogId, Map};

const ALARMS_MAX: usize = 64;
/// A writer that is still refused tries again well within this time.
const THROTTLE_MEMORY: Duration = Duration::from_secs(2);
const ALARM_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(super) struct Schedule {
    /// One for each open epoch.
    pub agendas: Map<LogId, Agenda>,
    reviews: BTreeSet<(Instant, LogId)>,
    /// The logs to tidy, in the order in which they are due.
    untidy: VecDeque<(Instant, LogId)>,
    untidy_logs: BTreeSet<LogId>,
    alarms: VecDeque<Alarm>,
    /// The log of the last refused append, and when that was.
    throttled: Option<(LogId, Instant)>,
}

impl Schedule {
    pub fn adopt(&mut self, now: Instant, log: LogId, is_replayed: bool) {
        self.agendas.insert(log, Agenda::new(now, is_replayed));
        self.review_at(log, now);
    }

    pub fn open_logs(&self) -> impl Iterator<Item = LogId> {
        self.agendas.keys().copied()
    }

    /// When the oldest unarchived record of any log was noticed.
    pub fn oldest_at(&self) -> Option<Instant> {
        self.agendas.values().filter_map(|agenda| agenda.oldest_at).min()
    }

    pub fn take_agenda(&mut self, log: LogId) -> Option<Agenda> {
        let mut agenda = self.agendas.swap_remove(&log)?;
        self.reviews.remove(&(std::mem::replace(&mut agenda.review_at, Instant::NEVER), log));
        Some(agenda)
    }

    pub fn put_agenda(&mut self, now: Instant, log: LogId, agenda: Agenda) {
        self.agendas.insert(log, agenda);
        self.review_at(log, now);
    }

    pub fn review_at(&mut self, log: LogId, at: Instant) {
        if let Some(agenda) = self.agendas.get_mut(&log).filter(|agenda| at < agenda.review_at) {
            self.reviews.remove(&(agenda.review_at, log));
            self.reviews.insert((at, log));
            agenda.review_at = at;
        }
    }

    /// Takes the next log whose review is due.
    pub fn poll_review(&mut self, now: Instant) -> Option<LogId> {
        loop {
            let &(_, log) = self.reviews.first().filter(|(at, _)| *at <= now)?;
            self.reviews.pop_first();
            if let Some(agenda) = self.agendas.get_mut(&log) {
                agenda.review_at = Instant::NEVER;
                return Some(log);
            }
        }
    }

    /// Takes the next log that is due to be tidied.
    pub fn poll_untidy(&mut self, now: Instant) -> Option<LogId> {
        let &(_, log) = self.untidy.front().filter(|(at, _)| *at <= now)?;
        self.untidy.pop_front();
        self.untidy_logs.remove(&log);
        Some(log)
    }

    pub fn is_untidy(&self, log: LogId) -> bool {
        self.untidy_logs.contains(&log)
    }

    pub fn review_all(&mut self, now: Instant) {
        for log in self.open_logs().collect::<Vec<_>>() {
            self.review_at(log, now);
        }
    }

    /// Only notes that a review is due, because it is on the append path.
    pub fn hear_writer(&mut self, now: Instant, caller: &Caller, stored: &Stored, space: &Space) {
        let log_count = self.agendas.len();
        let Some(agenda) = self.agendas.get_mut(&caller.stamp.log) else { return };
        if agenda.writer.as_ref() != Some(caller) {
            agenda.writer = Some(caller.clone());
        }
        agenda.writer_heard_at = now;
        let (state, records) = (&stored.replica.state, &stored.replica.records);
        let is_urgent = !agenda.is_due()
            && stored.replica.has_committed_records()
            && (records.segment_end(state.floor + 1).is_some_and(|end| end <= state.commit)
                || space.presses_on(stored, log_count));
        let at = if is_urgent { now } else { now + REVIEW_INTERVAL };
        if at < agenda.review_at {
            self.review_at(caller.stamp.log, at);
        }
    }

    pub fn hear_probe(&mut self, now: Instant, log: LogId) {
        if let Some(agenda) = self.agendas.get_mut(&log) {
            agenda.probed_at = now;
            agenda.bond.end();
            self.review_at(log, now + REVIEW_INTERVAL);
        }
    }

    pub fn hear_scan(&mut self, now: Instant, log: LogId) {
        if let Some(agenda) = self.agendas.get_mut(&log) {
            agenda.scanned_at = Some(now);
            self.review_at(log, now);
        }
    }

    /// A look at the manifest has not shown what has become of the epoch.
    pub fn look_later(&mut self, now: Instant, state: &LogState, settings: &Settings, error: &Error) {
        let Some(agenda) = self.agendas.get_mut(&state.log) else { return };
        let at = *agenda.look_at.insert(now + settings.janitor_patience);
        if error.kind != ErrorKind::Unavailable && now >= agenda.alarm_not_before {
            agenda.alarm_not_before = now + ALARM_INTERVAL;
            self.alarm(Alarm {
                log: state.assignment.name.clone(),
                message: format!("keeping its records, under the id {}: {error}", state.log),
            });
        }
        self.review_at(state.log, at);
    }

    pub fn hear_flushing(&mut self, now: Instant, log: LogId) {
        self.agendas.entry(log).and_modify(|agenda| agenda.postpone(now));
    }

    /// An append was refused, and archiving would make room for it.
    pub fn hurry(&mut self, now: Instant, log: LogId) {
        let Some(agenda) = self.agendas.get_mut(&log) else { return };
        agenda.refused_at = Some(now);
        if !std::mem::replace(&mut agenda.is_pressed, true) {
            self.review_at(log, now);
        }
    }

    /// Like [`hurry`](Self::hurry), but it is the node that lacks the room, which an operator should hear of.
    pub fn press(&mut self, now: Instant, state: &LogState) {
        self.throttled = Some((state.log, now));
        self.hurry(now, state.log);
        if let Some(agenda) = self.agendas.get_mut(&state.log).filter(|agenda| now >= agenda.alarm_not_before) {
            agenda.alarm_not_before = now + ALARM_INTERVAL;
            let message =
                "throttled until more is archived; if this lasts, check the store, or raise --journal-size".into();
            self.alarm(Alarm { log: state.assignment.name.clone(), message });
        }
    }

    pub fn throttled_log(&self, now: Instant) -> Option<LogId> {
        self.throttled.filter(|&(_, at)| now.since(at) < THROTTLE_MEMORY).map(|(log, _)| log)
    }

    pub fn tidy_later(&mut self, at: Instant, log: LogId) {
        if self.untidy_logs.insert(log) {
            self.untidy.push_back((at, log));
        }
    }

    /// The oldest alarm gives way.
    pub fn alarm(&mut self, alarm: Alarm) {
        if self.alarms.len() >= ALARMS_MAX {
            self.alarms.pop_front();
        }
        self.alarms.push_back(alarm);
    }

    pub fn poll_alarm(&mut self) -> Option<Alarm> {
        self.alarms.pop_front()
    }

    pub fn poll_timeout(&self) -> Instant {
        let review_at = self.reviews.first().map_or(Instant::NEVER, |&(at, _)| at);
        self.untidy.front().map_or(review_at, |(at, _)| review_at.min(*at))
    }
}
