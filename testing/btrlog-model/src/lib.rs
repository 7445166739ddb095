//! Exhaustive checks of btrlog's protocols, with [`stateright`].
//!
//! The simulator runs the whole of the shipped state machines on a sample of schedules. They hold timers and queues,
//! so their states cannot be enumerated. This crate runs only their decisions, on every schedule within small bounds.
//! `cargo test -p btrlog-model` checks each configuration, and prints its number of states.
//!
//! | Model | What it varies |
//! |---|---|
//! | [`takeover`] | Mode `quorum`: racing clients and late messages, on a sound store |
//! | [`quorum`] | Mode `quorum` in coarser steps: copies, backups, lost objects, forgetting and snapshots |
//! | [`bucket`] | Slots, seals, folding and takeover; a lost slot and an old manifest |
//! | [`chain`] | Bids, lost answers, repeated PUTs, folding and blobs; an old or lost manifest |
//!
//! Each says which of its decisions are shipped code. The last three are [`World`]s, which a [`Check`] holds to the
//! same [`Promise`]s. A run has one fault, which strikes once.
//!
//! No run has a cap on depth, states or time. The checker tells states apart by a 64-bit hash.

pub mod bucket;
pub mod chain;
pub mod quorum;
pub mod takeover;

mod audit;
mod cache;
mod check;
mod commits;
mod image;
mod ledger;
mod properties;
mod records;

pub use check::{Check, Noted, World};
pub use properties::{Promise, Sight};
