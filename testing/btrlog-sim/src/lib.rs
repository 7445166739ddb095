//! A deterministic simulator for the shipped state machines. **Internal: this crate has no stable API.**
//!
//! A [`World`] plays network, disks, store and clock for real nodes and clients, and shows everything that is
//! acknowledged, read or stored to a checker. [`simulate`] drives one with random work and random faults from a seed;
//! tests also drive one by script.

mod app;
mod checker;
mod dice;
mod disk;
mod host;
mod network;
mod promises;
mod steward;
mod store;
mod submit;
mod trace;
mod trial;
mod world;

pub use app::{ReaderId, Reading, WriterId};
pub use checker::{Failure, FailureKind};
pub use network::{Filter, Network};
pub use store::Store;
pub use submit::SubmissionId;
pub use trial::{Stats, simulate, simulate_many};
pub use world::{Backup, Config, Process, Snapshot, World};
