//! How a client behaves.

use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Settings {
    /// How long an operation waits without progress before it reports that it is unavailable.
    pub timeout: Duration,
    pub datagram_size_max: usize,
    /// The bytes that a writer may have appended but not committed.
    pub window_size: usize,
    /// The bytes of committed records that a writer keeps until they are archived.
    pub tail_size: usize,
    /// With a zone, a record crosses into each other zone once, and is relayed there.
    pub zone: Option<String>,
    /// The longest that a follower of a log without nodes waits before it asks the store again.
    pub poll_interval: Duration,
    /// A `bucket` writer folds this many slots into a segment, and a chain's appender half as many links.
    pub fold_commits: usize,
    /// The least time between a `bucket` writer's swaps of the manifest. Some stores take one write a second to a key.
    pub floor_interval: Duration,
    /// A larger batch for a chain is uploaded by itself first, at the price of a second round trip.
    pub inline_size: usize,
    /// A slot has whole batches of up to this size, or one larger batch.
    pub slot_size: usize,
    /// A smaller object costs less whole than a second request for a part of it does.
    pub parted_size_min: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            timeout: Duration::from_secs(30),
            datagram_size_max: 8952,
            window_size: 16 << 20,
            tail_size: 32 << 20,
            zone: None,
            poll_interval: Duration::from_millis(200),
            fold_commits: 128,
            floor_interval: Duration::from_secs(1),
            inline_size: 64 << 10,
            slot_size: crate::limits::SLOT_SIZE_MAX,
            parted_size_min: 128 << 10,
        }
    }
}
