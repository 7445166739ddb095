//! The machines and settings of a world.

use std::collections::BTreeMap;
use std::time::Duration;

use btrlog_proto::format::name::Prefix;
use btrlog_proto::format::quota::Quota;
use btrlog_proto::secure::Secret;
use btrlog_proto::{node, runtime};

#[derive(Clone, Debug)]
pub struct Config {
    /// Of each node.
    pub threads: usize,
    /// Of each thread's region.
    pub journal_size: u64,
    pub record_size_max: usize,
    /// The most that one disk write carries.
    pub write_blocks: usize,
    pub disk_latency: Duration,
    /// What a datagram adds to its thread's busy time. Virtual time does not pass for it.
    pub datagram_cost: Duration,
    pub memory_only: bool,
    pub datagram_size: usize,
    /// Nodes have a secret, and clients a key. Filters and the check of promises then see no frames.
    pub is_encrypted: bool,
    pub limits: BTreeMap<Prefix, Quota>,
    pub node: node::Settings,
    pub client: runtime::Settings,
    /// Prints every event.
    pub trace: bool,
}

impl Default for Config {
    fn default() -> Self {
        Config {
            threads: 1,
            journal_size: 1 << 20,
            record_size_max: 12_000,
            write_blocks: 8,
            disk_latency: Duration::from_micros(200),
            datagram_cost: Duration::from_micros(5),
            memory_only: false,
            datagram_size: 1472,
            is_encrypted: false,
            limits: BTreeMap::new(),
            node: node::Settings::default(),
            client: runtime::Settings::default(),
            trace: false,
        }
    }
}

impl Config {
    pub fn secret(&self) -> Option<Secret> {
        self.is_encrypted.then(|| Secret::from_bytes([1; 32]))
    }
}
