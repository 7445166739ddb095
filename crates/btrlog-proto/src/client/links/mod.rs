//! The client's view of each node: where it is, whether it answers, and what waits to be sent to it.

mod access;
mod lane;
mod sender;

use std::net::SocketAddr;
use std::time::Duration;

use access::Rebuff;
pub(crate) use access::{REBUFF_PATIENCE, denied};
use lane::Lane;
pub(crate) use sender::Sender;

use super::TaskId;
use super::flight::{Flight, Piece};
use crate::format::manifest::Member;
use crate::format::registry::Registry;
use crate::limits::{DATAGRAM_SIZES, THREADS_MAX};
use crate::secure::{Dial, Dialer};
use crate::wire::{Body, Direction, Frame, Header, Outbox};
use crate::{Instant, LogId, Map, NodeId};

/// A node that leaves requests unanswered for this long is taken to be down. Safety never depends on that.
const SILENCE_MAX: Duration = Duration::from_secs(1);
/// The same for an address from a manifest, which may be old: then the registry is asked early.
const HINT_PATIENCE: Duration = Duration::from_millis(20);
const LOOKUP_INTERVAL_MAX: Duration = Duration::from_secs(10);
const LINK_IDLE_MAX: Duration = Duration::from_secs(600);
/// Fits every IPv6 path.
const DATAGRAM_SIZE_SAFE: usize = 1200;
/// How long to stay with small datagrams after a path has swallowed large ones without a word.
const CAUTION: Duration = Duration::from_secs(10);
/// Beyond this many logs, all their ports are forgotten. Those in use are learned again with the next reply.
const PORTS_MAX: usize = 1 << 17;

/// Bytes of datagrams that carried records to one node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub direct: u64,
    /// Sent to a peer in the node's zone, which passed them on.
    pub relayed: u64,
}

/// Of one node that has been sent something.
#[derive(Clone, Copy, Debug)]
pub struct LinkStats {
    pub node: NodeId,
    pub address: SocketAddr,
    pub is_down: bool,
    /// Smoothed, from records to their receipt, which waits for the node's sync. That of its slowest port.
    pub round_trip: Option<Duration>,
    pub traffic: Traffic,
}

#[derive(Debug)]
struct Link {
    node: NodeId,
    address: SocketAddr,
    /// The registry or a reply has vouched for the address.
    is_confirmed: bool,
    /// `None` until the driver has said.
    path_size: Option<usize>,
    cautious_until: Instant,
    /// The first is for the well-known port.
    lanes: Vec<Lane>,
    /// The last `reply_to` of each log that is not at the well-known port.
    ports: Map<LogId, u16>,
    unanswered_since: Option<Instant>,
    /// Another node has answered at its address.
    displaced: bool,
    rebuff: Option<Rebuff>,
    used_at: Instant,
    traffic: Traffic,
}

impl Link {
    fn datagram_size(&self, now: Instant, size_max: usize) -> usize {
        let path_size = self.path_size.unwrap_or(DATAGRAM_SIZE_SAFE).min(size_max);
        let size = if now < self.cautious_until { path_size.min(DATAGRAM_SIZE_SAFE) } else { path_size };
        size.clamp(*DATAGRAM_SIZES.start(), *DATAGRAM_SIZES.end())
    }

    fn is_down(&self, now: Instant) -> bool {
        self.displaced || self.unanswered_since.is_some_and(|since| now.since(since) >= SILENCE_MAX)
    }

    fn lane_at(&self, port: u16) -> Option<usize> {
        self.lanes.iter().position(|lane| lane.port == port)
    }

    /// The lane for requests about `log`. The well-known port passes on what no other is known to take.
    fn route(&self, log: LogId) -> usize {
        let lane = self.ports.get(&log).and_then(|&port| self.lane_at(port));
        lane.filter(|&lane| self.lanes[lane].is_open).unwrap_or(0)
    }

    fn follow_log(&mut self, now: Instant, log: LogId, port: u16) {
        if port == 0 {
            self.ports.swap_remove(&log);
            return;
        }
        if self.ports.insert(log, port).is_none() && self.ports.len() > PORTS_MAX {
            self.ports.clear();
        }
        if self.lane_at(port).is_none() {
            // A node has other ports after each restart.
            self.lanes.retain(|lane| !lane.is_disused(now));
            self.lanes.extend((self.lanes.len() < 2 * THREADS_MAX).then(|| Lane::new(port)));
        }
        self.lanes.iter_mut().filter(|lane| lane.port == port).for_each(|lane| lane.hear_of(now));
    }

    /// Hands what waits for ports that have fallen silent to the well-known one.
    fn fall_back(&mut self, now: Instant) {
        let (first, others) = self.lanes.split_first_mut().expect("the first lane stays");
        others.iter_mut().for_each(|lane| lane.close_if_silent(now, first));
    }
}

#[derive(Debug)]
pub(crate) struct Links {
    /// Sorted by node.
    links: Vec<Link>,
    /// Nothing goes to a node that the registry has not named. A node's links are, since tenants choose the members.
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

impl Links {
    pub fn new(datagram_size_max: usize) -> Links {
        let (lookup_at, lookup_interval) = (Instant(0), SILENCE_MAX);
        let (dialer, dial_at) = (Dialer::default(), Instant::NEVER);
        Links {
            links: Vec::new(),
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
        self.links.binary_search_by_key(&node, |link| link.node)
    }

    fn get(&self, node: NodeId) -> Option<&Link> {
        self.index(node).ok().map(|index| &self.links[index])
    }

    fn get_mut(&mut self, node: NodeId) -> Option<&mut Link> {
        self.index(node).ok().map(|index| &mut self.links[index])
    }

    fn reach(&mut self, member: &Member) -> &mut Link {
        let index = self.index(member.id).unwrap_or_else(|index| {
            let link = Link {
                node: member.id,
                address: member.address,
                is_confirmed: false,
                path_size: None,
                cautious_until: Instant(0),
                lanes: vec![Lane::new(0)],
                ports: Map::default(),
                unanswered_since: None,
                displaced: false,
                rebuff: None,
                used_at: Instant(0),
                traffic: Traffic::default(),
            };
            self.links.insert(index, link);
            index
        });
        &mut self.links[index]
    }

    pub fn send(&mut self, now: Instant, to: &Member, frame: &Frame<'_>) {
        if self.is_stranger(to.id) {
            self.lookup_wanted = true;
            return;
        }
        let link = self.reach(to);
        let is_answered = !matches!(frame.body, Body::Closed(_) | Body::Archived { .. } | Body::Flushing(_));
        // Nothing would show that a notice went to a port that is gone.
        let lane = if is_answered { link.route(frame.stamp.log) } else { 0 };
        link.lanes[lane].push_control(now, frame);
        if is_answered {
            let silence = now.since(*link.unanswered_since.get_or_insert(now));
            self.lookup_wanted |= link.is_down(now) || (!link.is_confirmed && silence >= HINT_PATIENCE);
        }
    }

    /// Sends `frame` by itself to the well-known port, in a datagram of exactly this size.
    pub fn send_padded(&mut self, to: &Member, frame: Frame<'static>, size: usize) {
        self.reach(to).lanes[0].padded = Some((frame, size));
    }

    /// The size that datagrams to `node` get, going by the kernel. `None` before the first has been sent.
    pub fn datagram_size(&self, node: NodeId) -> Option<usize> {
        let link = self.get(node)?;
        link.path_size.map(|_| link.datagram_size(Instant::NEVER, self.datagram_size_max))
    }

    /// Gives a writer a turn to send to `member`. It must not be waiting for one already.
    pub fn enqueue(&mut self, member: &Member, writer: TaskId, log: LogId) {
        let link = self.reach(member);
        let lane = link.route(log);
        link.lanes[lane].writers.push_back((writer, log));
    }

    pub fn is_down(&self, now: Instant, node: NodeId) -> bool {
        self.get(node).map_or(self.is_guarded, |link| link.is_down(now))
    }

    pub fn is_stranger(&self, node: NodeId) -> bool {
        self.is_guarded && self.get(node).is_none()
    }

    pub fn is_displaced(&self, node: NodeId) -> bool {
        self.get(node).is_some_and(|link| link.displaced)
    }

    /// How long an answer from `node` about `log` may take.
    pub fn patience(&self, node: NodeId, log: LogId) -> Duration {
        self.get(node)
            .map_or_else(|| Flight::default().patience(), |link| link.lanes[link.route(log)].flight.patience())
    }

    /// Where `member` is now thought to be.
    pub fn address(&self, member: &Member) -> SocketAddr {
        self.get(member.id).map_or(member.address, |link| link.address)
    }

    /// Large datagrams to or from `node` keep getting lost.
    pub fn be_cautious(&mut self, now: Instant, node: NodeId) {
        if let Some(link) = self.get_mut(node) {
            link.cautious_until = now + CAUTION;
        }
    }

    pub fn stats(&self, now: Instant) -> impl Iterator<Item = LinkStats> {
        self.links.iter().filter(|link| link.used_at != Instant(0)).map(move |link| LinkStats {
            node: link.node,
            address: link.address,
            is_down: link.is_down(now),
            round_trip: link.lanes.iter().filter(|lane| lane.is_open).filter_map(|lane| lane.flight.round_trip).max(),
            traffic: link.traffic,
        })
    }

    pub fn all_have_flight(&self) -> bool {
        self.lanes().all(|lane| lane.writers.is_empty() || !lane.flight.is_empty())
    }

    fn lanes(&self) -> impl Iterator<Item = &Lane> {
        self.links.iter().flat_map(|link| &link.lanes)
    }

    /// Takes the registry's addresses, and drops idle links to nodes that have left it.
    pub fn follow(&mut self, now: Instant, registry: &Registry) {
        self.links.retain(|link| {
            let is_idle = link.lanes.iter().all(Lane::is_idle);
            !is_idle || now.since(link.used_at) < LINK_IDLE_MAX || registry.node(link.node).is_some()
        });
        for node in &registry.nodes {
            let link = self.reach(&node.member);
            link.is_confirmed = true;
            if link.address != node.member.address {
                (link.address, link.path_size) = (node.member.address, None);
                (link.displaced, link.unanswered_since, link.rebuff) = (false, None, None);
                link.ports.clear();
            }
        }
    }

    pub fn heard_from(&mut self, node: NodeId, is_genuine: bool) {
        if let Some(link) = self.get_mut(node) {
            (link.displaced, link.rebuff) = (!is_genuine, None);
            if is_genuine {
                (link.unanswered_since, link.is_confirmed) = (None, true);
            }
        }
    }

    /// Learns from a frame of a genuine reply where the node has its log, and which of its ports can be reached.
    pub fn handle_reply(&mut self, now: Instant, header: &Header, frame: &Frame<'_>, lost: &mut Vec<(NodeId, Piece)>) {
        let Some(link) = self.get_mut(header.node) else { return };
        let port = if matches!(frame.body, Body::Receipt(_)) { frame.task as u16 } else { header.reply_to };
        if frame.stamp.log != LogId::default() {
            link.follow_log(now, frame.stamp.log, port);
        }
        let Some(lane) = link.lanes.iter_mut().find(|lane| lane.port == port) else { return };
        lane.unanswered_since = None;
        match &frame.body {
            Body::Receipt(numbers) => {
                if lane.flight.is_suspect() && lane.flight.is_cleared_by(numbers) {
                    link.cautious_until = now;
                }
                lane.flight.handle_receipt(now, numbers, link.node, lost);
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
        for link in &mut self.links {
            let is_down = link.is_down(now);
            for lane in link.lanes.iter_mut().filter(|lane| lane.flight.timeout_at() <= now) {
                lane.flight.handle_timeout(now, link.node, lost);
                if lane.flight.is_suspect() {
                    link.cautious_until = now + CAUTION;
                }
                self.lookup_wanted |= is_down;
            }
        }
    }

    pub fn poll_timeout(&self) -> Instant {
        let lookup_at = if self.lookup_wanted { self.lookup_at } else { Instant::NEVER };
        self.lanes().map(|lane| lane.flight.timeout_at()).fold(lookup_at.min(self.dial_at), Instant::min)
    }

    /// Whether to read the registry now, because a silent node may have moved.
    pub fn take_lookup_due(&mut self, now: Instant) -> bool {
        let is_due = self.lookup_wanted && now >= self.lookup_at;
        if is_due {
            let is_new_outage = now.since(self.lookup_at) > LOOKUP_INTERVAL_MAX;
            self.lookup_interval = if is_new_outage { SILENCE_MAX } else { self.lookup_interval * 5 / 4 };
            self.lookup_interval = self.lookup_interval.min(LOOKUP_INTERVAL_MAX);
            (self.lookup_at, self.lookup_wanted) = (now + self.lookup_interval, false);
        }
        is_due
    }

    pub fn poll_path(&self) -> Option<SocketAddr> {
        let is_needed = |link: &&Link| link.path_size.is_none() && link.lanes.iter().any(Lane::has_waiting);
        self.links.iter().find(is_needed).map(|link| link.address)
    }

    pub fn handle_path(&mut self, address: SocketAddr, size: Option<usize>) {
        for link in self.links.iter_mut().filter(|link| link.address == address) {
            link.path_size = Some(size.unwrap_or(DATAGRAM_SIZE_SAFE));
        }
    }

    pub fn forget_paths(&mut self) {
        self.links.iter_mut().for_each(|link| link.path_size = None);
    }

    /// `fill` lets a writer send, and returns whether it has more. Returns whether to call again at once.
    pub fn transmit(
        &mut self,
        now: Instant,
        outbox: &mut Outbox,
        mut fill: impl FnMut(TaskId, &mut Sender<'_>) -> bool,
    ) -> bool {
        let (mut has_more, mut nowhere) = (false, Outbox::default());
        self.dial_at = Instant::NEVER;
        for index in 0..self.links.len() {
            self.links[index].fall_back(now);
            // The well-known port comes last, because writers on other lanes may be sent back to it.
            for lane_index in (0..self.links[index].lanes.len()).rev() {
                let link = &mut self.links[index];
                let datagram_size = link.datagram_size(now, self.datagram_size_max);
                let lane = &mut link.lanes[lane_index];
                if !lane.has_waiting() {
                    continue;
                }
                link.used_at = now;
                let (direction, reply_to) = (Direction::Request, lane.port);
                let header = Header { direction, node: link.node, number: 0, datagram_size, reply_to };
                let address = lane.address(link.address);
                let mut packer = match self.dialer.dial(now, (link.node, lane.port), address, outbox) {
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
