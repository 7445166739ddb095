//! What a worker can say about itself, for metrics.

use std::time::Duration;

use crate::NodeId;
use crate::secure::Handshakes;
use crate::wire::NodeLoad;

/// Totals since the node started.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// Repeats are left out.
    pub appended_records: u64,
    /// The size of those records, as encoded.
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

/// What one thread says about itself.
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
