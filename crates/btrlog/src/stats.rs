//! What a client has done, for the host's own metrics.

use std::net::SocketAddr;
use std::time::Duration;

use btrlog_proto::client::Stats;
use btrlog_proto::net::ContactStats;

use crate::Client;

/// Totals over all of a client's logs, since it connected.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ClientStats {
    /// Records that have been given an LSN.
    pub appended_records: u64,
    /// Their size.
    pub appended_bytes: u64,
    /// Those of them that are known to be durable.
    pub committed_records: u64,
    /// Batches of records that a node did not confirm in time. It rises with packet loss, and while a node is down.
    pub retransmissions: u64,
    /// How often a node had no room.
    pub busy_replies: u64,
    /// How often a node held a record back because of the tenant's limits.
    pub limited_replies: u64,
    /// How often a writer has moved to other nodes or another mode.
    pub epoch_changes: u64,
    /// Encrypted sessions that have been set up or renewed.
    pub handshakes: u64,
    /// Requests to the store that have ended, each retry included.
    pub store_requests: u64,
    /// Those of them that failed.
    pub store_failures: u64,
    /// The nodes that it has sent anything to.
    pub nodes: Vec<NodeStats>,
}

/// One node, as a client sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeStats {
    /// As the node prints it at its start.
    pub node_id: String,
    /// Where the client sends to it.
    pub address: SocketAddr,
    /// False once it has left a request unanswered for a second.
    pub up: bool,
    /// A moving average of the time from sending records until the node has synced them. `None` before the first.
    pub round_trip: Option<Duration>,
    /// Of the datagrams that carried records to it, repeats included and relayed ones not.
    pub sent_bytes: u64,
}

impl Client {
    /// Reads counters, and sends nothing.
    pub fn stats(&self) -> ClientStats {
        let Stats { counters, handshakes, nodes } = self.connection.stats();
        let node = |ContactStats { node, address, is_down, round_trip, traffic }| NodeStats {
            node_id: node.to_string(),
            address,
            up: !is_down,
            round_trip,
            sent_bytes: traffic.direct,
        };
        ClientStats {
            appended_records: counters.appended_records,
            appended_bytes: counters.appended_size,
            committed_records: counters.committed_records,
            retransmissions: counters.lost_frames,
            busy_replies: counters.busy_replies,
            limited_replies: counters.limited_replies,
            epoch_changes: counters.epoch_changes,
            handshakes,
            store_requests: counters.store_requests,
            store_failures: counters.store_failures,
            nodes: nodes.into_iter().map(node).collect(),
        }
    }
}
