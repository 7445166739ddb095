//! What a worker can say about itself, for metrics.

use std::time::Duration;

use super::Worker;
use crate::secure::Handshakes;
use crate::wire::NodeLoad;
use crate::{Instant, NodeId};

/// Totals since the node started.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// Repeats are left out.
    pub appended_records: u64,
    /// Of those records, as encoded.
    pub appended_size: u64,
    pub junk_datagrams: u64,
    pub busy_replies: u64,
    /// Frames that the sender's key did not allow.
    pub denied_requests: u64,
    pub log_moves: u64,
    /// Epochs sealed by a takeover, a fence or a janitor.
    pub seals: u64,
    /// Uploads by this node that put new records in the store.
    pub flushes: u64,
    pub failed_flushes: u64,
    pub forgotten_logs: u64,
}

/// Of one thread.
#[derive(Clone, Debug)]
pub struct Stats {
    pub counters: Counters,
    /// This thread's alone.
    pub load: NodeLoad,
    /// Appends are refused when unarchived records take this much.
    pub unarchived_size_max: u64,
    /// How long the oldest committed record has waited to be archived.
    pub unarchived_age: Duration,
    /// Closed and deleted ones included, until they are forgotten.
    pub known_logs: u64,
    /// The share of the room for logs that they take, from 0 to 1.
    pub known_logs_fill: f64,
    /// The nodes with which it shares an open epoch, and whether each answers.
    pub peers: Vec<(NodeId, bool)>,
    /// Open epochs that one more failure would stop.
    pub degraded_logs: u64,
    pub sessions: u64,
    pub handshakes: Handshakes,
}

impl Worker {
    /// Takes time in proportion to the open logs.
    pub fn stats(&self, now: Instant) -> Stats {
        let (space, logs) = (&self.storage.space, &self.storage.logs);
        let is_degraded = |log: &_| logs.get(log).is_some_and(|stored| self.peers.is_degraded(&stored.replica.state));
        Stats {
            counters: self.counters,
            load: self.own_load(now),
            unarchived_size_max: space.capacity.live_size_max(),
            unarchived_age: self.archivist.oldest_at().map_or(Duration::ZERO, |at| now.since(at)),
            known_logs: logs.len() as u64,
            known_logs_fill: space.state_size as f64 / space.capacity.states_max() as f64,
            peers: self.peers.states().collect(),
            degraded_logs: self.archivist.open_logs().filter(is_degraded).count() as u64,
            sessions: self.listener.session_count() as u64,
            handshakes: self.listener.handshakes,
        }
    }
}
