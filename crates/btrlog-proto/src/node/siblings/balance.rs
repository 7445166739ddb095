//! When logs should change threads. Each thread reports to the first, which pairs the one that has most with the one
//! that has least.
//!
//! Logs stay together for as long as one thread keeps up, because then they share disk writes and datagrams.

use std::time::Duration;

use super::handover::{MoveRequest, Resource};
use super::{Message, Siblings};
use crate::node::capacity::FILL_HIGH;
use crate::node::replicas::Replicas;
use crate::wire::NodeLoad;
use crate::{Instant, Rng};

/// A thread is relieved above this share of its time, by one that is this far below it. Both are in thousandths.
const BUSY_HIGH: u64 = 600;
const BUSY_GAP_MIN: u64 = 250;
/// A thread whose room is fuller than [`FILL_HIGH`] is relieved by one that is this far below it.
const FILL_GAP_MIN: u64 = 150;
/// A move distorts the next report of both threads, so they sit out this many rounds.
const REST_ROUNDS: u32 = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::node) struct Report {
    /// The share of its time that it has worked, in thousandths like `fill`.
    busy: u64,
    fill: u64,
    /// It would accept logs.
    has_room: bool,
    load: NodeLoad,
}

/// Measures one thread. It stops when nothing happens, so that an idle node sleeps.
#[derive(Debug)]
pub(in crate::node) struct LoadMeter {
    pub report_at: Instant,
    pub busy_time: Duration,
    interval: Duration,
    /// The time of the last report, and the busy time by then.
    since: (Instant, Duration),
    last: Report,
}

impl LoadMeter {
    pub(super) fn new(now: Instant, interval: Duration) -> LoadMeter {
        LoadMeter {
            report_at: Instant::NEVER,
            busy_time: Default::default(),
            interval,
            since: (now, Duration::ZERO),
            last: Default::default(),
        }
    }

    pub(super) fn note_activity(&mut self, now: Instant) {
        if self.report_at == Instant::NEVER {
            self.report_at = now + self.interval;
        }
    }

    /// The busy share is rounded to a twentieth, so that the noise of an idle thread is no news.
    fn take_busy(&mut self, now: Instant) -> u64 {
        let (then, busy_time) = std::mem::replace(&mut self.since, (now, self.busy_time));
        let twentieths = 20 * self.busy_time.saturating_sub(busy_time).as_nanos() / now.since(then).as_nanos().max(1);
        50 * twentieths.min(20) as u64
    }
}

#[derive(Debug)]
pub(super) struct Balancer {
    /// Each thread's last report, with the rounds that it still sits out.
    threads: Vec<(Report, u32)>,
    has_news: bool,
    prefers_work: bool,
}

impl Balancer {
    pub fn new(count: usize) -> Balancer {
        Balancer { threads: vec![Default::default(); count], has_news: false, prefers_work: false }
    }

    pub fn hear(&mut self, index: usize, report: Report) {
        self.threads[index].0 = report;
        self.has_news = true;
    }

    pub fn other_loads(&self) -> impl Iterator<Item = NodeLoad> {
        self.threads[1..].iter().map(|(report, _)| report.load)
    }

    fn is_resting(&self) -> bool {
        self.threads.iter().any(|(_, rounds)| *rounds > 0)
    }

    /// A donor, a recipient, and what should pass between them.
    fn plan(&mut self) -> Option<(usize, usize, MoveRequest)> {
        let was_resting = self.is_resting();
        self.threads.iter_mut().for_each(|(_, rounds)| *rounds = rounds.saturating_sub(1));
        // Without news, a move that found nothing to take would be tried for ever.
        if !std::mem::replace(&mut self.has_news, false) {
            return None;
        }
        let room = self.pair(Resource::Room, |it| it.fill, (FILL_HIGH, FILL_GAP_MIN));
        let work = self.pair(Resource::Work, |it| it.busy, (BUSY_HIGH, BUSY_GAP_MIN));
        // In turn, because one of them may keep finding nothing that can move.
        self.prefers_work = !self.prefers_work;
        let plan = if self.prefers_work { work.or(room) } else { room.or(work) };
        match plan {
            Some((donor, recipient, _)) => [donor, recipient].iter().for_each(|&it| self.threads[it].1 = REST_ROUNDS),
            None => self.has_news = was_resting,
        }
        plan
    }

    fn pair(
        &self,
        resource: Resource,
        level: fn(&Report) -> u64,
        (high_min, gap_min): (u64, u64),
    ) -> Option<(usize, usize, MoveRequest)> {
        let rested = self.threads.iter().enumerate().filter(|(_, (_, rounds))| *rounds == 0);
        let rested = rested.map(|(index, (report, _))| (index, report));
        let (high, donor) = rested.clone().map(|(index, report)| (level(report), index)).max()?;
        let roomy = rested.filter(|(_, report)| report.has_room);
        let (low, recipient) = roomy.map(|(index, report)| (level(report), index)).min()?;
        (high >= high_min && high >= low + gap_min)
            .then(|| (donor, recipient, MoveRequest { resource, share: 500 * (high - low) / high }))
    }

    fn plan_at_random(&self, rng: &mut Rng) -> (usize, usize, MoveRequest) {
        let count = self.threads.len() as u64;
        let donor = rng.below(count);
        let recipient = (donor + 1 + rng.below(count - 1)) % count;
        (donor as usize, recipient as usize, MoveRequest { resource: Resource::Room, share: 500 + rng.below(2) * 500 })
    }
}

impl Siblings {
    pub fn report_when_due(&mut self, replicas: &mut Replicas, now: Instant, rng: &mut Rng) {
        if now < self.load_meter.report_at {
            return;
        }
        let report = Report {
            busy: self.load_meter.take_busy(now),
            fill: replicas.storage.space.fill(),
            has_room: replicas.storage.space.room_for_move().is_some(),
            load: replicas.load(now, self.thread_place.count),
        };
        let is_news = std::mem::replace(&mut self.load_meter.last, report) != report || report.busy > 0;
        let mut is_awake = is_news || report.load.throttled_log.is_some();
        if let Some(balancer) = &mut self.balancer {
            if is_news {
                balancer.hear(0, report);
            }
            let plan = if replicas.settings.is_restless { Some(balancer.plan_at_random(rng)) } else { balancer.plan() };
            is_awake |= balancer.is_resting() || (balancer.has_news && !replicas.settings.is_restless);
            plan.into_iter()
                .for_each(|(donor, recipient, request)| self.post(recipient, Message::Relieve(donor, request)));
        } else if is_news {
            self.post(0, Message::Report(self.thread_place.index, report));
        }
        // With jitter, so that a log's members seldom move it at once, and its quorum hides the pause.
        let interval = self.load_meter.interval;
        self.load_meter.report_at =
            if is_awake { now + interval + rng.duration_below(interval / 2) } else { Instant::NEVER };
    }
}
