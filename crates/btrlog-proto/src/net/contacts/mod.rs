//! The client's view of each node: where it is, whether it answers, and what waits to be sent to it.

mod access;
mod contact;
mod lane;
mod sender;

use std::net::SocketAddr;
use std::time::Duration;

use access::Rejection;
pub(crate) use access::{REJECTION_PATIENCE, denied};
use contact::Contact;
use lane::Lane;
pub(crate) use sender::Sender;

use super::flight::{Flight, Piece};
use super::{Dial, Dialer, Outbox};
use crate::format::manifest::Member;
use crate::format::registry::Registry;
use crate::wire::{Body, Direction, Frame, Header};
use crate::{Instant, LogId, NodeId, TaskId};

/// A node that leaves requests unanswered for this long is taken to be down. Safety never depends on that.
const SILENCE_MAX: Duration = Duration::from_secs(1);
/// An address from a manifest may be old, so the registry is asked after this shorter silence.
const HINT_PATIENCE: Duration = Duration::from_millis(20);
const LOOKUP_INTERVAL_MAX: Duration = Duration::from_secs(10);
const LINK_IDLE_MAX: Duration = Duration::from_secs(600);
/// Fits every IPv6 path.
const DATAGRAM_SIZE_SAFE: usize = 1200;
/// How long to stay with small datagrams after a path has swallowed large ones without a word.
const CAUTION: Duration = Duration::from_secs(10);

/// Bytes of datagrams that carried records to one node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub direct: u64,
    /// Sent to a peer in the node's zone, which passed them on.
    pub relayed: u64,
}

/// What the client knows of a node that it has sent something.
#[derive(Clone, Copy, Debug)]
pub struct ContactStats {
    pub node: NodeId,
    pub address: SocketAddr,
    pub is_down: bool,
    /// The smoothed time from records to their receipt, which waits for the node's sync. It is that of its slowest
    /// port.
    pub round_trip: Option<Duration>,
    pub traffic: Traffic,
}

#[derive(Debug)]
pub(crate) struct Contacts {
    /// They are sorted by node.
    contacts: Vec<Contact>,
    /// Nothing goes to a node that the registry has not named. A node's contacts are, since tenants choose the members.
    pub is_guarded: bool,
    dialer: Dialer,
    /// When a lane that waits for its session needs another look.
    dial_at: Instant,
    datagram_size_max: usize,
    lookup_at: Instant,
    lookup_interval: Duration,
    /// Some request went to a node that seems down.
    lookup_wanted: bool,
}

impl Contacts {
    pub fn new(datagram_size_max: usize) -> Contacts {
        let lookup_at = Instant(0);
        let lookup_interval = SILENCE_MAX;
        let dialer = Dialer::default();
        let dial_at = Instant::NEVER;
        Contacts {
            contacts: Vec::new(),
            is_guarded: false,
            dialer,
            dial_at,
            datagram_size_max,
            lookup_at,
            lookup_interval,
            lookup_wanted: false,
        }
    }

    fn index(&self, node: NodeId) -> Result<usize, usize> {
        self.contacts.binary_search_by_key(&node, |contact| contact.node)
    }

    fn get(&self, node: NodeId) -> Option<&Contact> {
        self.index(node).ok().map(|index| &self.contacts[index])
    }

    fn get_mut(&mut self, node: NodeId) -> Option<&mut Contact> {
        self.index(node).ok().map(|index| &mut self.contacts[index])
    }

    fn reach(&mut self, member: &Member) -> &mut Contact {
        let index = self.index(member.id).unwrap_or_else(|index| {
            self.contacts.insert(index, Contact::new(member));
            index
        });
        &mut self.contacts[index]
    }

    pub fn send(&mut self, now: Instant, to: &Member, frame: &Frame<'_>) {
        if self.is_stranger(to.id) {
            self.lookup_wanted = true;
            return;
        }
        let contact = self.reach(to);
        let is_answered = !matches!(frame.body, Body::Closed(_) | Body::Archived { .. } | Body::Flushing(_));
        // Nothing would show that a notice went to a port that is gone.
        let lane = if is_answered { contact.route(frame.stamp.log) } else { 0 };
        contact.lanes[lane].push_control(now, frame);
        if is_answered {
            let silence = now.since(*contact.unanswered_since.get_or_insert(now));
            self.lookup_wanted |= contact.is_down(now) || (!contact.is_confirmed && silence >= HINT_PATIENCE);
        }
    }

    /// Sends `frame` by itself to the well-known port, in a datagram of exactly this size.
    pub fn send_padded(&mut self, to: &Member, frame: Frame<'static>, size: usize) {
        self.reach(to).lanes[0].padded = Some((frame, size));
    }

    /// The size that datagrams to `node` get, going by the kernel. `None` before the first has been sent.
    pub fn datagram_size(&self, node: NodeId) -> Option<usize> {
        let contact = self.get(node)?;
        contact.path_size.map(|_| contact.datagram_size(Instant::NEVER, self.datagram_size_max))
    }

    /// Gives a writer a turn to send to `member`. It must not be waiting for one already.
    pub fn enqueue(&mut self, member: &Member, writer: TaskId, log: LogId) {
        let contact = self.reach(member);
        let lane = contact.route(log);
        contact.lanes[lane].writers.push_back((writer, log));
    }

    pub fn is_down(&self, now: Instant, node: NodeId) -> bool {
        self.get(node).map_or(self.is_guarded, |contact| contact.is_down(now))
    }

    pub fn is_stranger(&self, node: NodeId) -> bool {
        self.is_guarded && self.get(node).is_none()
    }

    pub fn is_displaced(&self, node: NodeId) -> bool {
        self.get(node).is_some_and(|contact| contact.displaced)
    }

    /// How long an answer from `node` about `log` may take.
    pub fn patience(&self, node: NodeId, log: LogId) -> Duration {
        self.get(node)
            .map_or_else(|| Flight::default().patience(), |contact| contact.lanes[contact.route(log)].flight.patience())
    }

    /// Where `member` is now thought to be.
    pub fn address(&self, member: &Member) -> SocketAddr {
        self.get(member.id).map_or(member.address, |contact| contact.address)
    }

    /// Large datagrams to or from `node` keep getting lost.
    pub fn be_cautious(&mut self, now: Instant, node: NodeId) {
        if let Some(contact) = self.get_mut(node) {
            contact.cautious_until = now + CAUTION;
        }
    }

    pub fn stats(&self, now: Instant) -> impl Iterator<Item = ContactStats> {
        self.contacts.iter().filter(|contact| contact.used_at != Instant(0)).map(move |contact| ContactStats {
            node: contact.node,
            address: contact.address,
            is_down: contact.is_down(now),
            round_trip: contact
                .lanes
                .iter()
                .filter(|lane| lane.is_open)
                .filter_map(|lane| lane.flight.round_trip)
                .max(),
            traffic: contact.traffic,
        })
    }

    pub fn is_lossy(&self, now: Instant) -> bool {
        self.lanes().any(|lane| lane.flight.is_lossy(now))
    }

    fn lanes(&self) -> impl Iterator<Item = &Lane> {
        self.contacts.iter().flat_map(|contact| &contact.lanes)
    }

    /// Takes the registry's addresses, and drops idle contacts with nodes that have left it.
    pub fn follow(&mut self, now: Instant, registry: &Registry) {
        self.contacts.retain(|contact| {
            let is_idle = contact.lanes.iter().all(Lane::is_idle);
            !is_idle || now.since(contact.used_at) < LINK_IDLE_MAX || registry.node(contact.node).is_some()
        });
        for node in &registry.nodes {
            let contact = self.reach(&node.member);
            contact.is_confirmed = true;
            if contact.address != node.member.address {
                contact.address = node.member.address;
                contact.path_size = None;
                contact.displaced = false;
                contact.unanswered_since = None;
                contact.rejection = None;
                contact.ports.clear();
            }
        }
    }

    pub fn heard_from(&mut self, node: NodeId, is_genuine: bool) {
        if let Some(contact) = self.get_mut(node) {
            contact.displaced = !is_genuine;
            contact.rejection = None;
            if is_genuine {
                contact.unanswered_since = None;
                contact.is_confirmed = true;
            }
        }
    }

    /// Learns from a frame of a genuine reply where the node has its log, and which of its ports can be reached.
    pub fn handle_reply(&mut self, now: Instant, header: &Header, frame: &Frame<'_>, lost: &mut Vec<(NodeId, Piece)>) {
        let Some(contact) = self.get_mut(header.node) else { return };
        let port = if matches!(frame.body, Body::Receipt(_)) { frame.task as u16 } else { header.reply_to };
        if frame.stamp.log != LogId::default() {
            contact.follow_log(now, frame.stamp.log, port);
        }
        let Some(lane) = contact.lanes.iter_mut().find(|lane| lane.port == port) else { return };
        lane.unanswered_since = None;
        match &frame.body {
            Body::Receipt(numbers) => {
                if lane.flight.is_suspect() && lane.flight.is_cleared_by(numbers) {
                    contact.cautious_until = now;
                }
                lane.flight.handle_receipt(now, numbers, contact.node, lost);
            }
            // No thread passes a ping on.
            Body::Load(_) => lane.open(),
            _ => {}
        }
    }

    pub fn handle_timeout(&mut self, now: Instant, lost: &mut Vec<(NodeId, Piece)>) {
        if self.dial_at <= now {
            self.dial_at = Instant::NEVER;
        }
        for contact in &mut self.contacts {
            let is_down = contact.is_down(now);
            for lane in contact.lanes.iter_mut().filter(|lane| lane.flight.timeout_at() <= now) {
                lane.flight.handle_timeout(now, contact.node, lost);
                if lane.flight.is_suspect() {
                    contact.cautious_until = now + CAUTION;
                }
                self.lookup_wanted |= is_down;
            }
        }
    }

    pub fn probe(&mut self, now: Instant, again: &mut Vec<(NodeId, Piece)>) {
        for contact in &mut self.contacts {
            contact.lanes.iter_mut().for_each(|lane| lane.flight.probe(now, contact.node, again));
        }
    }

    pub fn poll_timeout(&self) -> Instant {
        let lookup_at = if self.lookup_wanted { self.lookup_at } else { Instant::NEVER };
        let flights = self.lanes().map(|lane| &lane.flight);
        flights.map(|flight| flight.timeout_at().min(flight.probe_at())).fold(lookup_at.min(self.dial_at), Instant::min)
    }

    /// Whether to read the registry now, because a silent node may have moved.
    pub fn take_lookup_due(&mut self, now: Instant) -> bool {
        let is_due = self.lookup_wanted && now >= self.lookup_at;
        if is_due {
            let is_new_outage = now.since(self.lookup_at) > LOOKUP_INTERVAL_MAX;
            self.lookup_interval = if is_new_outage { SILENCE_MAX } else { self.lookup_interval * 5 / 4 };
            self.lookup_interval = self.lookup_interval.min(LOOKUP_INTERVAL_MAX);
            self.lookup_at = now + self.lookup_interval;
            self.lookup_wanted = false;
        }
        is_due
    }

    pub fn poll_path(&self) -> Option<SocketAddr> {
        let is_needed = |contact: &&Contact| contact.path_size.is_none() && contact.lanes.iter().any(Lane::has_waiting);
        self.contacts.iter().find(is_needed).map(|contact| contact.address)
    }

    pub fn handle_path(&mut self, address: SocketAddr, size: Option<usize>) {
        for contact in self.contacts.iter_mut().filter(|contact| contact.address == address) {
            contact.path_size = Some(size.unwrap_or(DATAGRAM_SIZE_SAFE));
        }
    }

    pub fn forget_paths(&mut self) {
        self.contacts.iter_mut().for_each(|contact| contact.path_size = None);
    }

    /// `fill` lets a writer send, and returns whether it has more. Returns whether to call again at once.
    pub fn transmit(
        &mut self,
        now: Instant,
        outbox: &mut Outbox,
        mut fill: impl FnMut(TaskId, &mut Sender<'_>) -> bool,
    ) -> bool {
        let mut has_more = false;
        let mut nowhere = Outbox::default();
        self.dial_at = Instant::NEVER;
        for index in 0..self.contacts.len() {
            self.contacts[index].fall_back(now);
            // The well-known port comes last, because writers on other lanes may be sent back to it.
            for lane_index in (0..self.contacts[index].lanes.len()).rev() {
                let contact = &mut self.contacts[index];
                let datagram_size = contact.datagram_size(now, self.datagram_size_max);
                let lane = &mut contact.lanes[lane_index];
                if !lane.has_waiting() {
                    continue;
                }
                contact.used_at = now;
                let (direction, reply_to) = (Direction::Request, lane.port);
                let header = Header { direction, node: contact.node, number: 0, datagram_size, reply_to };
                let address = lane.address(contact.address);
                let mut packer = match self.dialer.dial(now, (contact.node, lane.port), address, outbox) {
                    Dial::Send(session) => outbox.pack(address, header, session),
                    Dial::Lose => nowhere.pack(address, header, None),
                    Dial::Wait(until) => {
                        self.dial_at = self.dial_at.min(until);
                        continue;
                    }
                };
                lane.pack_control(&mut packer);
                has_more |= Sender::new(now, packer, self, (index, lane_index)).take_turns(&mut fill);
            }
        }
        has_more
    }
}
