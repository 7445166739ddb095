//! What passes between the threads of one node.
//!
//! A log is on one thread, or in the mail between two. Only the first thread, which has the well-known port, starts a
//! log, and a thread that gives one away remembers to whom. So requests find any log by way of the first thread, and no
//! log is ever started twice. `balance` decides when logs should move, and `handover` moves them.

mod balance;
mod handover;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use balance::{Balancer, LoadMeter, Report};
use handover::{Invitation, MoveRequest, MovingLog};

use super::replies::Route;
use crate::journal::Mark;
use crate::wire::{Header, NodeLoad};
use crate::{Instant, LogId, Map};

/// What mail costs beyond its frames.
const MAIL_CHARGE: usize = 256;

/// A worker's place in its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThreadPlace {
    pub index: usize,
    pub count: usize,
    /// 0 for the first, which has the well-known port.
    pub port: u16,
}

impl ThreadPlace {
    pub const ONLY: ThreadPlace = ThreadPlace { index: 0, count: 1, port: 0 };
}

#[derive(Debug)]
pub struct Mail(pub(super) Message);

#[derive(Debug)]
pub(super) enum Message {
    Requests {
        route: Route,
        header: Header,
        frames: Vec<u8>,
        hops: usize,
    },
    /// A thread tells the first how loaded it is.
    Report(usize, Report),
    /// The first thread tells another to invite logs from this one.
    Relieve(usize, MoveRequest),
    Invitation(Invitation),
    /// Answers an invitation, perhaps with nothing.
    Handover(usize, Vec<MovingLog>),
    /// The logs are durable in their new region.
    Adopted,
    /// This thread has these logs, and is about to forget them. Old copies of them must go first.
    Erase(usize, Vec<LogId>),
    Erased,
    /// Tells the first thread that it may start these logs again.
    Forgotten(Vec<LogId>),
}

impl Mail {
    /// Requests may be dropped as the network would drop them. Of other mail, only a few are ever under way.
    pub fn droppable_size(&self) -> Option<usize> {
        if let Message::Requests { frames, .. } = &self.0 { Some(MAIL_CHARGE + frames.len()) } else { None }
    }
}

/// The frames of one datagram that belong to other threads.
#[derive(Debug, Default)]
pub(super) struct Forwarded(Vec<(usize, Vec<u8>)>);

impl Forwarded {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, owner: usize, frames: &[u8]) {
        match self.0.iter_mut().find(|(to, _)| *to == owner) {
            Some((_, earlier)) => earlier.extend_from_slice(frames),
            None => self.0.push((owner, frames.to_vec())),
        }
    }
}

#[derive(Debug)]
pub(super) struct Siblings {
    pub thread_place: ThreadPlace,
    pub outgoing: VecDeque<(usize, Mail)>,
    pub load_meter: LoadMeter,
    /// Where each log went that has left this thread.
    moved: Map<LogId, usize>,
    /// The thread that waits to hear that its logs are durable here, and the mark at which they are.
    adoption: Option<(usize, Mark)>,
    /// Only the first thread has one.
    balancer: Option<Balancer>,
}

impl Siblings {
    pub fn new(now: Instant, thread_place: ThreadPlace, moved: BTreeMap<LogId, usize>, interval: Duration) -> Siblings {
        let balancer = (thread_place.index == 0).then(|| Balancer::new(thread_place.count));
        let load_meter = LoadMeter::new(now, interval);
        let moved = moved.into_iter().collect();
        let mut siblings =
            Siblings { thread_place, outgoing: VecDeque::new(), load_meter, moved, adoption: None, balancer };
        siblings.note_activity(now);
        siblings
    }

    /// Something has happened that may be worth a report.
    pub fn note_activity(&mut self, now: Instant) {
        if self.thread_place.count > 1 {
            self.load_meter.note_activity(now);
        }
    }

    /// Whom to ask about a log that is not here. `None` means that the node does not have it.
    pub fn next_hop(&self, log: LogId) -> Option<usize> {
        self.moved.get(&log).copied().or((self.thread_place.index > 0).then_some(0))
    }

    pub fn other_loads(&self) -> impl Iterator<Item = NodeLoad> {
        self.balancer.iter().flat_map(Balancer::other_loads)
    }

    fn post(&mut self, to: usize, message: Message) {
        self.outgoing.push_back((to, Mail(message)));
    }

    /// Returns how many threads it has asked.
    pub fn ask_for_erasure(&mut self, logs: &[LogId]) -> usize {
        let ThreadPlace { index, count, .. } = self.thread_place;
        (0..count)
            .filter(|&other| other != index)
            .for_each(|other| self.post(other, Message::Erase(index, logs.to_vec())));
        count - 1
    }

    pub fn confirm_erasure(&mut self, owner: usize) {
        self.post(owner, Message::Erased);
    }

    pub fn announce_forgotten(&mut self, logs: Vec<LogId>) {
        if self.thread_place.index > 0 {
            self.post(0, Message::Forgotten(logs));
        }
    }

    pub fn hear_report(&mut self, now: Instant, index: usize, report: Report) {
        self.note_activity(now);
        self.balancer.iter_mut().for_each(|balancer| balancer.hear(index, report));
    }

    /// The first thread may start these logs again.
    pub fn hear_forgotten(&mut self, logs: &[LogId]) {
        logs.iter().for_each(|log| _ = self.moved.swap_remove(log));
    }

    /// Shortens the way to these logs, so that the first thread alone knows of it.
    pub fn reroute(&mut self, logs: &[LogId], owner: usize) {
        for &log in logs {
            if self.thread_place.index == 0 {
                self.moved.insert(log, owner);
            } else {
                self.moved.swap_remove(&log);
            }
        }
    }

    /// Only the mail for `receiver` carries the datagram's number.
    pub fn pass_on(
        &mut self,
        forwarded: Forwarded,
        route: &Route,
        header: Header,
        receiver: Option<usize>,
        hops: usize,
    ) {
        // Frames may chase a log that keeps moving, but not for ever.
        let is_tired = hops > 2 * self.thread_place.count;
        for (owner, frames) in forwarded.0.into_iter().filter(|_| !is_tired) {
            let header = Header { number: if receiver == Some(owner) { header.number } else { 0 }, ..header };
            self.post(owner, Message::Requests { route: route.clone(), header, frames, hops: hops + 1 });
        }
    }
}
