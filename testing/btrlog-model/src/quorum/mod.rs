//! Mode `quorum`, when the store is copied, goes back or loses a segment, when nodes forget, and when a disk goes back.
//!
//! | Decision | Shipped code |
//! |---|---|
//! | What a node accepts, evicts and reports | `Replica` |
//! | Whether a node joins, flushes or drops an epoch, and whether a writer goes on | `Manifest::standing` |
//! | Whether objects or nodes show that a manifest is old | `audit::Findings` |
//! | Whether the store or a disk has gone back | `Registry::is_behind`, `Identity::is_from_snapshot` |
//! | Commits, an epoch's end, and the next manifest | `commit_point`, `verdict`, `Goal::plan`, `Goal::apply` |
//!
//! The rest is modelled, with the same switches: looking at the store before a join, a close or a floor; when nodes are
//! asked; what recovery does with a floor; raising counts; what peers recall; and that an unchecked node has no vote.
//!
//! Steps are coarser than in [`takeover`](crate::takeover). A node's look and what follows from it are one step. So are
//! a client's reading of the manifest, its audit and its recovery, but not its swap. Records reach a node in order.
//! The clients of the real store begin one after the other. All three nodes are members of every epoch. A backup is
//! taken, and put back, in an instant, which makes each transition that is under way start again.

mod bounds;
mod client;
mod fault;
mod node;
mod recovery;
mod state;
mod world;

pub use bounds::{Bounds, Fault, Flaw, Role, Witness};
pub use state::State;
pub use world::{Quorum, Step};
