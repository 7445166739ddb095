//! The log node. Each of its threads drives a [`Worker`]: one socket's and one journal region's worth of logs.
//!
//! | A worker's part | Owns |
//! |---|---|
//! | `gate` | Sessions, and so who gets in |
//! | `replicas` | The logs in memory and in the journal, and the replies that are owed |
//! | `archiver` | An embedded client, whose tasks do all the work on the store |
//! | `siblings` | What passes between threads. They share nothing, and send each other requests and whole logs by [`Mail`]. |
//! | `forgetting` | The round in which closed logs are dropped |
//!
//! An append goes from [`Worker::handle_datagram`] through the gate into `replicas`, leaves as a disk write from
//! [`Worker::poll_write`], and after [`Worker::handle_written`] its acknowledgement comes out of `replies`.

mod agenda;
mod archiver;
mod capacity;
mod fair_share;
mod forgetting;
mod gate;
mod identity;
mod leases;
mod peers;
mod placement;
mod policy;
mod reassembly;
mod reclaim;
mod replay;
mod replica;
mod replicas;
mod replies;
mod schedule;
mod siblings;
mod stats;
mod storage;
mod tenants;
mod worker;

use std::time::Duration;

pub use capacity::Capacity;
pub use identity::{Identity, JournalInfo, Resize};
pub use placement::place;
pub use policy::Policy;
pub use replay::{Kept, Replay};
pub use replica::{Novelty, Replica};
pub use replies::Outboxes;
pub use siblings::{Mail, ThreadPlace};
pub use stats::{Counters, Stats};
pub use tenants::{TenantStats, Tenants};
pub use worker::Worker;

use crate::format::name::LogName;

#[derive(Clone, Debug)]
pub struct Settings {
    /// A record is archived by this age even if its segment is not full. Long, because each flush is a paid request.
    pub flush_age: Duration,
    /// The flush age while the epoch can afford no further failure.
    pub degraded_flush_age: Duration,
    /// How long each member leaves a job to the one ranked before it.
    pub stagger: Duration,
    /// How long an epoch may look abandoned before a member closes it.
    pub janitor_patience: Duration,
    /// Housekeeping follows a close by this much, so that many closes share one pass.
    pub tidy_delay: Duration,
    /// The shortest time between two of the cluster's rounds through all logs, which apply their retention.
    pub retention_pause: Duration,
    /// With more than this waiting for a thread's disk, heavy writers are refused. Clients' windows shrink long before.
    pub backlog_size_max: usize,
    /// How often the load of a node's threads is compared.
    pub balance_interval: Duration,
    /// For tests: logs move between threads all the time, whatever the load.
    pub is_restless: bool,
    /// For tests: closed logs are forgotten at once, however little room they take.
    pub is_forgetful: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            flush_age: Duration::from_secs(600),
            degraded_flush_age: Duration::from_secs(1),
            stagger: Duration::from_secs(3),
            janitor_patience: Duration::from_secs(10),
            tidy_delay: Duration::from_secs(5),
            retention_pause: Duration::from_secs(10),
            // One writer's window and its largest record.
            backlog_size_max: 12 << 20,
            balance_interval: Duration::from_millis(100),
            is_restless: false,
            is_forgetful: false,
        }
    }
}

/// Something that an operator should hear of.
#[derive(Clone, Debug)]
pub struct Alarm {
    pub log: LogName,
    pub message: String,
}
