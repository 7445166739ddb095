//! What passes between the threads of one node.
//!
//! A log is on one thread, or in the mail between two. Only the first thread, which has the well-known port, starts a
//! log, and a thread that gives one away remembers to whom. So requests find any log by way of the first thread, and no
//! log is ever started twice. `balance` decides when logs should move, and `handover` moves them.

mod balance;
mod handover;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use balance::{Balancer, Gauge, Report};
use handover::{Invitation, Traveller, Wish};

use super::Worker;
use super::replies::Route;
use crate::journal::Mark;
use crate::wire::{Datagram, Header, NodeLoad};
use crate::{Instant, LogId, Map};

/// What mail costs beyond its frames.
const MAIL_CHARGE: usize = 256;

/// A worker's place in its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seat {
    pub index: usize,
    pub count: usize,
    /// 0 for the first, which has the well-known port.
    pub port: u16,
}

impl Seat {
    pub const ONLY: Seat = Seat { index: 0, count: 1, port: 0 };
}

#[derive(Debug)]
pub struct Mail(Letter);

#[derive(Debug)]
enum Letter {
    Requests {
        route: Route,
        header: Header,
        frames: Vec<u8>,
        hops: usize,
    },
    /// To the first thread.
    Report(usize, Report),
    /// From the first thread: invite logs from this one.
    Relieve(usize, Wish),
    Invitation(Invitation),
    /// Answers an invitation, perhaps with nothing.
    Handover(usize, Vec<Traveller>),
    /// The logs are durable in their new region.
    Adopted,
    /// This thread has these logs, and is about to forget them. Old copies of them must go first.
    Erase(usize, Vec<LogId>),
    Erased,
    /// To the first thread, which may start them again.
    Forgotten(Vec<LogId>),
}

impl Mail {
    /// Requests may be dropped as the network would drop them. Of other mail, only a few are ever under way.
    pub fn droppable_size(&self) -> Option<usize> {
        if let Letter::Requests { frames, .. } = &self.0 { Some(MAIL_CHARGE + frames.len()) } else { None }
    }
}

/// The frames of one datagram that belong to other threads.
#[derive(Debug, Default)]
pub(super) struct Parcels(Vec<(usize, Vec<u8>)>);

impl Parcels {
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
pub(super) struct Crew {
    pub seat: Seat,
    pub outgoing: VecDeque<(usize, Mail)>,
    pub gauge: Gauge,
    /// The logs whose `work` is not 0.
    pub active: Vec<LogId>,
    /// Where each log went that has left this thread.
    moved: Map<LogId, usize>,
    /// The thread that waits to hear that its logs are durable here, and the mark at which they are.
    adoption: Option<(usize, Mark)>,
    /// Only the first thread has one.
    balancer: Option<Balancer>,
}

impl Crew {
    pub fn new(now: Instant, seat: Seat, moved: BTreeMap<LogId, usize>, interval: Duration) -> Crew {
        let balancer = (seat.index == 0).then(|| Balancer::new(seat.count));
        let (gauge, moved) = (Gauge::new(now, interval), moved.into_iter().collect());
        let mut crew =
            Crew { seat, outgoing: VecDeque::new(), gauge, active: Vec::new(), moved, adoption: None, balancer };
        crew.stir(now);
        crew
    }

    /// Something has happened that may be worth a report.
    pub fn stir(&mut self, now: Instant) {
        if self.seat.count > 1 {
            self.gauge.stir(now);
        }
    }

    /// Whom to ask about a log that is not here. `None` means that the node does not have it.
    pub fn next_hop(&self, log: LogId) -> Option<usize> {
        self.moved.get(&log).copied().or((self.seat.index > 0).then_some(0))
    }

    pub fn other_loads(&self) -> impl Iterator<Item = NodeLoad> {
        self.balancer.iter().flat_map(Balancer::other_loads)
    }

    fn post(&mut self, to: usize, letter: Letter) {
        self.outgoing.push_back((to, Mail(letter)));
    }

    /// Returns how many threads it has asked.
    pub fn ask_for_erasure(&mut self, logs: &[LogId]) -> usize {
        let Seat { index, count, .. } = self.seat;
        (0..count)
            .filter(|&other| other != index)
            .for_each(|other| self.post(other, Letter::Erase(index, logs.to_vec())));
        count - 1
    }

    pub fn confirm_erasure(&mut self, owner: usize) {
        self.post(owner, Letter::Erased);
    }

    pub fn announce_forgotten(&mut self, logs: Vec<LogId>) {
        if self.seat.index > 0 {
            self.post(0, Letter::Forgotten(logs));
        }
    }

    /// Shortens the way to these logs, so that the first thread alone knows of it.
    fn reroute(&mut self, logs: &[LogId], owner: usize) {
        for &log in logs {
            if self.seat.index == 0 {
                self.moved.insert(log, owner);
            } else {
                self.moved.swap_remove(&log);
            }
        }
    }

    /// Only the parcel for `receiver` carries the datagram's number.
    pub fn pass_on(&mut self, parcels: Parcels, route: &Route, header: Header, receiver: Option<usize>, hops: usize) {
        // Frames may chase a log that keeps moving, but not for ever.
        let is_tired = hops > 2 * self.seat.count;
        for (owner, frames) in parcels.0.into_iter().filter(|_| !is_tired) {
            let header = Header { number: if receiver == Some(owner) { header.number } else { 0 }, ..header };
            self.post(owner, Letter::Requests { route: route.clone(), header, frames, hops: hops + 1 });
        }
    }
}

impl Worker {
    pub fn handle_mail(&mut self, now: Instant, Mail(letter): Mail) {
        self.now = now;
        match letter {
            Letter::Requests { route, header, frames, hops } => {
                self.crew.stir(now);
                let is_sound = self.handle_requests(now, route, Datagram::from_parts(header, &frames), hops);
                self.counters.junk_datagrams += u64::from(!is_sound);
            }
            Letter::Report(index, report) => {
                self.crew.stir(now);
                self.crew.balancer.iter_mut().for_each(|balancer| balancer.hear(index, report));
            }
            Letter::Relieve(donor, wish) => self.invite(donor, wish),
            Letter::Invitation(invitation) => self.hand_over(now, invitation),
            Letter::Handover(donor, travellers) => self.adopt(now, donor, travellers),
            Letter::Adopted => self.storage.space.is_frozen = false,
            Letter::Erase(owner, logs) => {
                self.crew.reroute(&logs, owner);
                self.forgetting.add_erasure(owner, logs);
            }
            Letter::Erased => self.forgetting.handle_erased(),
            Letter::Forgotten(logs) => logs.iter().for_each(|log| _ = self.crew.moved.swap_remove(log)),
        }
    }
}
