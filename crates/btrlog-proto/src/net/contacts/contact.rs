//! One node: its address and ports, the size of its path, and whether it answers.

use std::net::SocketAddr;

use super::{DATAGRAM_SIZE_SAFE, Lane, Rejection, SILENCE_MAX, Traffic};
use crate::format::manifest::Member;
use crate::limits::{DATAGRAM_SIZES, THREADS_MAX};
use crate::{Instant, LogId, Map, NodeId};

/// Beyond this many logs, all their ports are forgotten. Those in use are learned again with the next reply.
const PORTS_MAX: usize = 1 << 17;

#[derive(Debug)]
pub(super) struct Contact {
    pub node: NodeId,
    pub address: SocketAddr,
    /// The registry or a reply has vouched for the address.
    pub is_confirmed: bool,
    /// `None` until the driver has said.
    pub path_size: Option<usize>,
    pub cautious_until: Instant,
    /// The first is for the well-known port.
    pub lanes: Vec<Lane>,
    /// The last `reply_to` of each log that is not at the well-known port.
    pub ports: Map<LogId, u16>,
    pub unanswered_since: Option<Instant>,
    /// Another node has answered at its address.
    pub displaced: bool,
    pub rejection: Option<Rejection>,
    pub used_at: Instant,
    pub traffic: Traffic,
}

impl Contact {
    pub fn new(member: &Member) -> Contact {
        Contact {
            node: member.id,
            address: member.address,
            is_confirmed: false,
            path_size: None,
            cautious_until: Instant(0),
            lanes: vec![Lane::new(0)],
            ports: Map::default(),
            unanswered_since: None,
            displaced: false,
            rejection: None,
            used_at: Instant(0),
            traffic: Traffic::default(),
        }
    }

    pub fn datagram_size(&self, now: Instant, size_max: usize) -> usize {
        let path_size = self.path_size.unwrap_or(DATAGRAM_SIZE_SAFE).min(size_max);
        let size = if now < self.cautious_until { path_size.min(DATAGRAM_SIZE_SAFE) } else { path_size };
        size.clamp(*DATAGRAM_SIZES.start(), *DATAGRAM_SIZES.end())
    }

    pub fn is_down(&self, now: Instant) -> bool {
        self.displaced || self.unanswered_since.is_some_and(|since| now.since(since) >= SILENCE_MAX)
    }

    pub fn lane_at(&self, port: u16) -> Option<usize> {
        self.lanes.iter().position(|lane| lane.port == port)
    }

    /// The lane for requests about `log`. The well-known port passes on what no other is known to take.
    pub fn route(&self, log: LogId) -> usize {
        let lane = self.ports.get(&log).and_then(|&port| self.lane_at(port));
        lane.filter(|&lane| self.lanes[lane].is_open).unwrap_or(0)
    }

    pub fn follow_log(&mut self, now: Instant, log: LogId, port: u16) {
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
    pub fn fall_back(&mut self, now: Instant) {
        let (first, others) = self.lanes.split_first_mut().expect("the first lane stays");
        others.iter_mut().for_each(|lane| lane.close_if_silent(now, first));
    }
}
