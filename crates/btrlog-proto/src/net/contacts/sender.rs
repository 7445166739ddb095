//! Putting a writer's frames into numbered datagrams, within the lane's window.

use super::{Contacts, Lane};
use crate::net::{Packer, Piece};
use crate::wire::{Body, Frame};
use crate::{Instant, LogId, NodeId, SessionId, TaskId};

/// What one writer sends before the next has its turn.
const TURN_SIZE: usize = 62 << 10;
/// What a lane gets before the driver sends: datagrams then leave while they are in the cache, and to all nodes alike.
const ROUND_SIZE: usize = TURN_SIZE;

/// The index of a contact, and of one of its lanes.
type Place = (usize, usize);

/// A writer's turn on one lane.
#[derive(Debug)]
pub(crate) struct Sender<'a> {
    now: Instant,
    packer: Packer<'a>,
    contacts: &'a mut Contacts,
    place: Place,
    /// The log of the writer whose turn it is.
    log: LogId,
    /// The lane that gets the current datagram by relay.
    twin: Option<Place>,
    turn_size: usize,
}

impl<'a> Sender<'a> {
    pub(super) fn new(now: Instant, packer: Packer<'a>, contacts: &'a mut Contacts, place: Place) -> Sender<'a> {
        Sender { now, packer, contacts, place, log: LogId::default(), twin: None, turn_size: 0 }
    }

    /// Gives the waiting writers turns until the window is full, or returns true at the end of a round. `fill` returns
    /// whether a writer has more.
    pub(super) fn take_turns(mut self, fill: &mut impl FnMut(TaskId, &mut Sender<'_>) -> bool) -> bool {
        let mut size = 0;
        while size < ROUND_SIZE
            && self.room().is_some()
            && let Some((writer, log)) = self.lane_mut(self.place).writers.pop_front()
        {
            self.log = log;
            if fill(writer, &mut self) {
                // Its log may have moved.
                let lane = self.contacts.contacts[self.place.0].route(log);
                self.lane_mut((self.place.0, lane)).writers.push_back((writer, log));
            }
            size += std::mem::take(&mut self.turn_size);
        }
        self.finish();
        size >= ROUND_SIZE
    }

    fn lane(&self, (contact, lane): Place) -> &Lane {
        &self.contacts.contacts[contact].lanes[lane]
    }

    fn lane_mut(&mut self, (contact, lane): Place) -> &mut Lane {
        &mut self.contacts.contacts[contact].lanes[lane]
    }

    fn place_of(&self, node: NodeId) -> Option<Place> {
        self.contacts.index(node).ok().map(|contact| (contact, self.contacts.contacts[contact].route(self.log)))
    }

    /// What the node calls our session with this lane's port.
    fn session(&self, place: Place) -> Option<SessionId> {
        self.contacts.dialer.remote_id(self.now, (self.contacts.contacts[place.0].node, self.lane(place).port))
    }

    pub fn node(&self) -> NodeId {
        self.contacts.contacts[self.place.0].node
    }

    pub fn is_suspect(&self) -> bool {
        self.lane(self.place).flight.is_suspect()
    }

    /// Whether this lane's node can be trusted to pass records on to `twin`.
    pub fn can_relay_to(&self, twin: NodeId) -> bool {
        self.lane(self.place).flight.timeouts() == 0
            && self
                .place_of(twin)
                .is_some_and(|place| self.lane(place).flight.has_room_by_relay() && self.session(place).is_some())
            && !self.contacts.is_down(self.now, twin)
    }

    /// Chooses who else gets the following frames.
    pub fn relay_to(&mut self, twin: Option<NodeId>) {
        let twin = twin.and_then(|twin| self.place_of(twin));
        if twin != self.twin {
            self.finish();
            self.twin = twin;
        }
    }

    /// The size of the largest frame that fits the current datagram. `None` ends the turn.
    pub fn room(&self) -> Option<usize> {
        if !self.packer.is_fresh() {
            return Some(self.packer.room());
        }
        (self.lane(self.place).flight.has_room() && self.turn_size < TURN_SIZE).then(|| self.room_when_fresh())
    }

    pub fn room_when_fresh(&self) -> usize {
        self.packer.room_when_fresh() - self.twin.map_or(0, |_| Body::RELAY_SIZE)
    }

    /// `frame` must fit [`room`](Self::room).
    pub fn push(&mut self, frame: &Frame<'_>, piece: Piece) {
        if self.packer.is_fresh() {
            self.packer.header.number = self.lane(self.place).flight.next_number();
            if let Some(twin) = self.twin {
                let to = self.contacts.contacts[twin.0].node;
                let lane = self.lane(twin);
                let session = self.session(twin).unwrap_or_default();
                let relay = Body::Relay { to, number: lane.flight.next_number(), port: lane.port, session };
                self.packer.push(&Frame::bare(relay));
            }
        }
        self.packer.push(frame);
        for place in self.twin.into_iter().chain([self.place]) {
            let flight = &mut self.lane_mut(place).flight;
            flight.add_piece(piece.clone());
            flight.fragmented_size = if let Body::Fragment { size, .. } = frame.body { size as usize } else { 0 };
        }
    }

    /// Ends a datagram that has no room for the next frame.
    pub fn finish_full(&mut self) {
        let size = self.packer.finish_full();
        self.count(size);
    }

    fn finish(&mut self) {
        let size = self.packer.finish();
        self.count(size);
    }

    fn count(&mut self, size: usize) {
        if size == 0 {
            return;
        }
        self.turn_size += size;
        for place in self.twin.into_iter().chain([self.place]) {
            let contact = &mut self.contacts.contacts[place.0];
            contact.lanes[place.1].flight.add_datagram(self.now, size);
            contact.unanswered_since.get_or_insert(self.now);
            *if place == self.place { &mut contact.traffic.direct } else { &mut contact.traffic.relayed } +=
                size as u64;
        }
    }
}
