//! Mode `bucket`: slots, the window, seals, folding and takeover, with a lost slot or a backup that is put back.
//!
//! | Decision | Shipped code |
//! |---|---|
//! | Whether a client goes on, and the next manifest | `Goal::plan`, `Goal::apply` |
//! | Whether a writer may move the floor, or end its epoch | `Manifest::standing` |
//! | Whether a listing shows a lost slot or an old manifest | `audit::Findings` |
//!
//! The writer's pipeline, folding, the walk and the removal of slots are modelled, with the same switches.
//!
//! A slot has one record. Each PUT and GET of a slot is a step, and a PUT that was once sent can land at any later time
//! without an answer. A listing and the reading of the manifest after it are one step, and so are a fold's uploads.
//! A follower is taken to have read every slot from the floor up to the first without a record.

mod bounds;
mod fault;
mod state;
mod transition;
mod world;
mod writer;

pub use bounds::{Bounds, Fault, Role, Timing};
pub use state::State;
pub use world::{Bucket, Step};
