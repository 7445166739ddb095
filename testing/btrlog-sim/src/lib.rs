//! A deterministic simulator for the shipped state machines. **Internal: this crate has no stable API.**
//!
//! A [`World`] plays network, disks, store and clock for real nodes and clients, and shows everything that is
//! acknowledged, read or stored to a checker. [`simulate`] drives one with random work and random faults from a seed;
//! so does [`simulate_failover`], with leases and standbys. Tests also drive one by script.

mod checker;
mod config;
mod dice;
mod disk;
mod host;
mod ids;
mod network;
mod promises;
mod stats;
mod store;
mod trace;
mod trial;
mod world;

pub use checker::{Failure, FailureKind};
pub use config::Config;
pub use ids::{Process, WriterId};
pub use network::{Filter, Network};
pub use stats::Stats;
pub use store::Store;
pub use trial::{Simulation, simulate, simulate_failover, simulate_many};
pub use world::{Backup, ReaderId, Reading, Snapshot, SubmissionId, World};
